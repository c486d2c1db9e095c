"""`tgemm.warmup`: pays for compilation and start-up before serving does."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..core import checks
from ..core.operands import Operands
from ..core.threads import in_new_thread
from ..dispatch import state
from . import linear
from .describe import adapt, call_of


def warmup(
    weights: Tensor,
    bias: Tensor | None = None,
    otype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_c: Tensor | None = None,
    *,
    m: int | Iterable[int] = 256,
) -> None:
    """Readies `mm` for these arguments and a dense input, for every M from 1 to `m`, or every M in `m`.

    Each kernel that the range needs is compiled and run once. Call it before capturing graphs. A `scale_a` of
    more than one element stands for a scale for each row, whatever M is.
    """
    if not isinstance(weights, Tensor):
        raise TypeError(f"weights is of type {type(weights).__name__}; expected a tensor")
    given = Operands(weights, weights, bias, otype, scale_a, scale_b, scale_c)
    checks.require_mm_kinds(given)
    sizes, given = sizes_of("m", m), linear.autocast(given)

    def operands_with(size: int) -> Operands:
        x = given.w.new_zeros((size, weights.shape[-1] if weights.dim() else 0))
        scales = scale_a if scale_a is None or scale_a.numel() == 1 else scale_a.new_ones(size, dtype=torch.float32)
        return linear.check(given._replace(x=x, scale_a=scales))

    # A scale for a single row counts as one for each row, and beside more rows as one for all.
    single, several = call_of(operands_with(1)), call_of(operands_with(2))
    if weights.is_meta:
        return
    launched = set()
    with torch.no_grad(), torch.autocast("cuda" if weights.is_cuda else "cpu", enabled=False):
        for size in sizes:
            like = single if size == 1 else several
            call = like._replace(problem=like.problem._replace(m=size), shape=(size, like.problem.n))
            choice = state.select_and_report(call)
            if (choice.solution, call.scales) not in launched:
                launched.add((choice.solution, call.scales))
                adapt(choice.plan, call, operands := operands_with(size))(operands)
        if weights.is_cuda:
            # torch gives each thread a BLAS handle, and cannot create one during capture. A thread that
            # ends hands its own back, ready for a new thread whose first product is captured.
            _start_torch_blas(weights.device)
            in_new_thread(lambda: _start_torch_blas(weights.device))


def sizes_of(name: str, m: int | Iterable[int]) -> Sequence[int]:
    """Every M from 1 to `m`, or every M in it."""
    sizes = list(m) if isinstance(m, Iterable) else [m]
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"{name} is {m!r}; expected a positive integer, or several")
    return sizes if isinstance(m, Iterable) else range(1, m + 1)


def _start_torch_blas(place: torch.device) -> None:
    with torch.cuda.device(place):
        square = torch.zeros((16, 16), dtype=torch.float16, device=place)
        torch.mm(square, square)
        torch.addmm(square[0], square, square)
        torch.cuda.current_stream().synchronize()
