"""`torch._grouped_mm`, for groups of rows with a result in bf16.

It takes bf16 rows that follow each other, and makes a result of its own. So block-scaled operands are dequantized,
rows with ids are sorted, and the result is merged into the caller's. The host never reads the layout. Groups of K
are beyond it, as it would round a weight gradient to bf16.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ...core.backend import Backend
from ...core.call import BLOCK_SCALES, GROUPS, Call, Plan
from ...core.device import Device
from ...core.problem import BY_ENDS, BY_IDS, K_GROUPED, MASKED, Solution
from ...core.torch_internals import grouped_mm
from ...formats.blocks import dequantize
from .dequantize import bf16_terms, in_bf16
from .groups import grouped_operands
from .spans import owners, spans
from .sums import CHUNK_ELEMENTS, cut

_MAX_GROUPS = 1023
# On other GPUs torch reads the ends on the host, which stalls the stream and cannot be captured in a graph. On ROCm
# it does so even for its optional Composable Kernel product.
_WITH_A_KERNEL = ("sm90", "sm100")


def runs_on(device: Device, groups: int) -> bool:
    return grouped_mm is not None and groups <= _MAX_GROUPS and (device.arch in _WITH_A_KERNEL or not device.is_gpu)


def _extent(call: Call) -> int:
    """Of one group's weights."""
    return max(call.problem.n * call.w.strides[0], call.problem.k * call.w.strides[1])


class GroupedMm(Backend):
    name = "grouped_mm"

    def declines(self, call: Call) -> str | None:
        problem, (_, n, k) = call.problem, call.sizes
        if not call.grouping or problem.op == K_GROUPED or problem.outdtype != "bf16":
            return "grouped_mm takes only groups of rows, with a result in bf16"
        if not runs_on(call.device, problem.batch):
            return f"grouped_mm does not run on {call.device.arch} with this torch, or with over {_MAX_GROUPS} groups"
        if n % 8 or k % 8 or not call.fits_blas:
            return "grouped_mm needs N and K to be multiples of 8, sizes below 2**31 and strides of at most 2**24"
        if problem.blocks:
            if not bf16_terms(call) or problem.blocks.a_rows > 1:
                return "grouped_mm needs fp8 or packed scales, and a scale for each row of A"
            return call.beyond(self.name, GROUPS, BLOCK_SCALES, "fp4")
        weights = call.w.transposed.has_aligned_rows(n) if problem.b_major == "mn" else call.w.has_aligned_rows(k)
        if not (weights and call.x.has_aligned_rows(k)):
            return "grouped_mm needs dense rows that start on 16 bytes"
        if problem.batch > 1 and call.w.batch_stride < _extent(call):
            return "grouped_mm needs each group's weights to follow the last group's"
        return call.beyond(self.name, GROUPS)

    def candidates(self, call: Call) -> list[Solution]:
        """The other forms are for where Triton cannot serve."""
        return [self.default(call)] if call.problem.op == BY_ENDS and not call.problem.blocks else []

    def default(self, call: Call) -> Solution:
        return Solution(self.name)

    def prepare(self, call: Call, solution: Solution) -> Plan:
        assert call.grouping is not None
        m, alignment, groups = call.sizes[0], call.grouping.alignment, call.problem.batch
        product = functools.partial(_scaled_product if call.problem.blocks else _plain_product, call)

        def by_ends(x: Any, w: Any, a: Any, b: Any, out: Any, layout: Any) -> Tensor:
            # A group also takes the padding before it, whose results are dropped.
            y = product(x, a, w, b, torch.add(*spans(layout, m, alignment)).int())
            ids, padding = owners(layout, m, alignment)
            if out is None:
                return y.masked_fill_(ids[:, None] < 0, 0)
            return torch.where(ids[:, None] >= 0, y, out.masked_fill_(padding[:, None], 0), out=out)

        def by_ids(x: Any, w: Any, a: Any, b: Any, out: Any, layout: Any) -> Tensor:
            ids, order = layout.where((layout >= 0) & (layout < groups), groups).sort(stable=True)
            ends = torch.searchsorted(ids, torch.arange(groups, device=ids.device), right=True, out_int32=True)
            rows = x[order] if a is None else x.view(torch.uint8)[order].view(x.dtype)
            y = product(rows, None if a is None else a[order], w, b, ends)
            return out.index_copy_(0, order, y.masked_fill_(ids[:, None] == groups, 0))

        def masked(x: Any, w: Any, a: Any, b: Any, out: Any, layout: Any) -> Tensor:
            counts = layout.clamp(0, m)
            is_used = torch.arange(m, device=counts.device)[:, None] < counts[:, None, None]
            for g in range(groups):
                own = slice(g, g + 1)
                y = product(x[g], None if a is None else a[g], w[own], None if b is None else b[own], counts[own])
                torch.where(is_used[g], y, out[g], out=out[g])
            return out

        multiply = {BY_ENDS: by_ends, BY_IDS: by_ids, MASKED: masked}[call.problem.op]
        return lambda operands: multiply(*grouped_operands(operands))


def _plain_product(call: Call, x: Tensor, a: None, w: Tensor, b: None, ends: Tensor) -> Tensor:
    # torch looks at the strides even of dimensions of size 1, so they must be as described.
    x = x if len(x) > 1 else x.as_strided(x.shape, call.x.strides)
    strides = call.w.batch_stride if len(w) > 1 else _extent(call), *call.w.strides[::-1]
    return grouped_mm(x, w.as_strided(w.mT.shape, strides), ends)


def _scaled_product(call: Call, x: Tensor, a: Tensor, w: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """In pieces, so that the dequantized copies stay small."""
    problem, (m, n, k), terms = call.problem, call.sizes, bf16_terms(call)
    assert problem.blocks
    x_pairs, w_pairs = "k" if problem.dtype == "fp4" else None, problem.b_major if problem.wdtype == "fp4" else None
    y = x.new_empty((m, n), dtype=torch.bfloat16)
    for i in cut(m, max(1, CHUNK_ELEMENTS // k)):
        rows = in_bf16(dequantize(x, a, i, k, *problem.blocks[:2], x_pairs), terms, False)
        own_ends = (ends - i.start).clamp_(0, len(rows))
        for j in cut(n, max(8, CHUNK_ELEMENTS // (k * len(w)) // 8 * 8)):
            columns = in_bf16(dequantize(w, b, j, k, *problem.blocks[2:], w_pairs), terms, True)
            y[i, j] = grouped_mm(rows, columns.mT, own_ends)
    return y
