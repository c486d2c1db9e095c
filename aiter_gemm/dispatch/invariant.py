"""What may serve a call under batch invariance. The back end depends on the weights and the device, never on M."""

from collections.abc import Iterator

from ..backends import BACKENDS, running_version
from ..backends.pytorch.ops import ORDERED
from ..backends.triton import invariant as kernels
from ..core.backend import Backend
from ..core.call import Call
from ..core.problem import Solution
from ..tables.index import Index
from ..tables.rows import Row


def options(call: Call, index: Index, forced: Backend | Solution | None) -> Iterator[tuple[str, Row | None, Solution]]:
    """Each with its source, best first."""
    if isinstance(forced, Solution):
        if forced != ORDERED and not kernels.keeps_order(call, forced):
            raise refusal(call, f"the forced solution, {forced}, sums in another order")
        yield "forced", None, forced
    elif not _is_for_triton(call, forced):
        yield "forced" if forced else "default", None, ORDERED
    else:
        for source, row in index.lookup(call.device, call.problem, lambda name: running_version(name, call.place)):
            if kernels.keeps_order(call, row.solution):
                yield "forced" if forced else source, row, row.solution
        yield from (("forced" if forced else "default", None, each) for each in kernels.solutions(call))


def _is_for_triton(call: Call, forced: Backend | None) -> bool:
    if forced is None:
        one_row = call._replace(
            problem=call.problem._replace(m=1), grouping=call.grouping and call.grouping._replace(m=1)
        )
        return call.device.is_gpu and not BACKENDS["triton"].declines(one_row)
    if forced.name not in ("triton", "torch"):
        raise refusal(call, f"the forced back end, {forced.name}, chooses its order by M")
    return forced.name == "triton"


def refusal(call: Call, reason: str) -> RuntimeError:
    return RuntimeError(
        f"{call.problem} cannot be made batch-invariant: {reason}. AITER_GEMM_BACKEND=torch can do it, but slowly."
    )
