"""`torch._grouped_mm`, for bf16 rows whose groups are given by their ends.

It makes a result of its own, which is then merged into the caller's. Ids in any order and counts within a buffer are
beyond it, and it would round a weight gradient to bf16.
"""

from typing import Any

import torch

from ..core.backend import Backend
from ..core.call import GROUPS, Call, Plan
from ..core.device import Device
from ..core.problem import BY_ENDS, Solution
from ..core.torch_internals import grouped_mm
from .spans import owners, spans

_MAX_GROUPS = 1023
_WITH_A_KERNEL = ("sm90", "sm100", "gfx942", "gfx950")  # On other GPUs torch loops, and reads the ends on the host.


def runs_on(device: Device, groups: int) -> bool:
    return grouped_mm is not None and groups <= _MAX_GROUPS and (device.arch in _WITH_A_KERNEL or not device.is_gpu)


def _extent(call: Call) -> int:
    """Of one group's weights."""
    return max(call.problem.n * call.w.strides[0], call.problem.k * call.w.strides[1])


class GroupedMm(Backend):
    name = "grouped_mm"

    def declines(self, call: Call) -> str | None:
        problem, (_, n, k) = call.problem, call.sizes
        if problem.op != BY_ENDS or {problem.dtype, problem.outdtype} != {"bf16"}:
            return "grouped_mm takes only bf16 rows in the psum layout"
        if not runs_on(call.device, problem.batch):
            return f"grouped_mm does not run on {call.device.arch} with this torch, or with over {_MAX_GROUPS} groups"
        weights = call.w.transposed.has_aligned_rows(n) if problem.b_major == "mn" else call.w.has_aligned_rows(k)
        if n % 8 or k % 8 or not (weights and call.x.has_aligned_rows(k) and call.fits_blas):
            return "grouped_mm needs N and K to be multiples of 8, and dense rows that start on 16 bytes"
        if problem.batch > 1 and call.w.batch_stride < _extent(call):
            return "grouped_mm needs each group's weights to follow the last group's"
        return call.beyond(self.name, GROUPS)

    def candidates(self, call: Call) -> list[Solution]:
        return [self.default(call)]

    def default(self, call: Call) -> Solution:
        return Solution(self.name)

    def prepare(self, call: Call, solution: Solution) -> Plan:
        assert call.grouping is not None
        (m, n, k), alignment, groups = call.sizes, call.grouping.alignment, call.problem.batch
        # torch looks at the strides even of dimensions of size 1, so they must be as described.
        w_strides = call.w.batch_stride if groups > 1 else _extent(call), *call.w.strides[::-1]

        def plan(x: Any, w: Any, added: None, a: None, b: None, c: None, out: Any, layout: Any) -> torch.Tensor:
            # A group also takes the padding before it, whose results are dropped.
            ends = torch.add(*spans(layout, m, alignment)).int()
            y = grouped_mm(x.as_strided((m, k), call.x.strides), w.as_strided((groups, k, n), w_strides), ends)
            ids, padding = owners(layout, m, alignment)
            return torch.where(ids[:, None] >= 0, y, out.masked_fill_(padding[:, None], 0), out=out)

        return plan
