"""Grouped products in plain torch operations, a group at a time.

Where the host may not read the layout, which is so of `masked_m` on a GPU and of any layout during capture, every
group takes the whole buffer and keeps what is its own. So that the bits are the same either way, a GPU always works in
the same parts of the buffer, and only skips some.
"""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor

from ...core.call import Call, Grouping, Plan
from ...core.elements import cdiv
from ...core.operands import Operands
from ...core.problem import BY_ENDS, K_GROUPED, MASKED
from ...formats.blocks import dequantize, unpacked_ue8m0
from .spans import owners, spans
from .sums import CHUNK_ELEMENTS, Sums, cut

_PARTS = 8
grouped_operands = operator.attrgetter("x", "w", "scale_a", "scale_b", "out", "layout")


def grouped_plan(call: Call, sums_of: Sums) -> Plan:
    grouping = call.grouping
    assert grouping is not None
    plan = (_by_depth if call.problem.op == K_GROUPED else _by_rows)(call, grouping, sums_of)

    def into_zeros(operands: Operands) -> Tensor:
        out = operands.x.new_zeros(call.shape, dtype=call.y.dtype)
        return plan(operands._replace(out=out)) if grouping.k else out

    return plan if call.has_out else into_zeros


def _may_read(call: Call) -> bool:
    return call.place.type != "cuda" or (call.problem.op != MASKED and not torch.cuda.is_current_stream_capturing())


def _parts(call: Call, size: int, first: int, end: int) -> list[slice]:
    """Of a dimension, to cover that range of it."""
    if call.place.type != "cuda":
        return [slice(first, end)] * (first < end)
    return [part for part in cut(size, cdiv(size, _PARTS) or 1) if part.start < end and first < part.stop]


def _tiles(rows: slice, n: int, k: int) -> list[tuple[slice, slice]]:
    """Small enough to widen. Their sides are even, so that no pair of fp4 values is cut."""
    side = max(2, min(CHUNK_ELEMENTS // max(k, 1), 8192) // 2 * 2)
    pieces = (slice(rows.start + each.start, rows.start + each.stop) for each in cut(rows.stop - rows.start, side))
    return list(itertools.product(pieces, cut(n, side)))


def _by_rows(call: Call, grouping: Grouping, sums_of: Sums) -> Plan:
    problem, (m, n, k) = call.problem, call.sizes
    is_masked = problem.op == MASKED

    def sums(x: Tensor, w: Tensor, a: Any, b: Any, i: slice, j: slice) -> Tensor:
        if not (blocks := problem.blocks):
            unscaled = sums_of(x[i], w[j])
            return unscaled if b is None else unscaled * b[j]  # Low-bit weights may leave a scale for each row.
        x = dequantize(x, a, i, k, *blocks[:2], "k" if problem.dtype == "fp4" else None)
        w = dequantize(w, b, j, k, *blocks[2:], problem.b_major if problem.wdtype == "fp4" else None)
        return sums_of(x, w)

    def plan(operands: Operands) -> Tensor:
        x, w, a, b, out, layout = grouped_operands(operands)
        if not is_masked:
            padding = (layout < 0) | (layout >= problem.batch)
            ids, padding = owners(layout, m, grouping.alignment) if problem.op == BY_ENDS else (layout, padding)
            out.masked_fill_(padding[:, None], 0)
        for g in range(problem.batch):
            own = torch.arange(m, device=call.place) < layout[g] if is_masked else ids == g
            first, end = 0, m
            if _may_read(call):
                found = own.nonzero()
                first, end = (int(found[0]), int(found[-1]) + 1) if len(found) else (0, 0)
            rows, of_rows, target = (each[g] if is_masked and each is not None else each for each in (x, a, out))
            for i, j in (tile for part in _parts(call, m, first, end) for tile in _tiles(part, n, k)):
                result = sums(rows, w[g], of_rows, None if b is None else b[g], i, j).to(out.dtype)
                target[i, j] = result.where(own[i, None], target[i, j])
        return out

    return plan


def _by_depth(call: Call, grouping: Grouping, sums_of: Sums) -> Plan:
    problem, (m, n, total) = call.problem, call.sizes
    depth = problem.blocks.a_depth if problem.blocks else 1
    per_column = 4 if problem.scale.endswith("ue8m0") else 1

    def part(values: Tensor, scales: Any, height: int, rows: slice, k: Tensor, *span: Tensor) -> Tensor:
        """Some rows of one group, with zeros where `k` runs past its end."""
        start, length, first_column = span
        inside, codes = k < length, values.view(torch.uint8) if problem.blocks else values
        if problem.is_flat:
            row = torch.arange(rows.start, rows.stop, device=k.device)[:, None]
            values = codes[(start * height + row * length + k) * inside].view(values.dtype)
        else:
            values = codes[rows][:, (start + k) * inside].view(values.dtype)
        if scales is not None:
            scales = unpacked_ue8m0(scales[rows]) if per_column > 1 else scales[rows]
            values = values.float() * scales[:, (first_column * per_column + k // depth) * inside]
        return values.where(inside, 0)

    def plan(operands: Operands) -> Tensor:
        x, w, a, b, out, layout = grouped_operands(operands)
        starts, lengths = spans(layout, total, grouping.alignment)
        first_columns, reach = starts, total
        if problem.blocks:
            span, columns = depth * per_column, grouping.scale_columns
            first_columns = spans(-(-lengths // span), columns, 0)[0]
            lengths, reach = torch.minimum(lengths, (columns - first_columns) * span), min(total, columns * span)
        for g, longest in enumerate(lengths.tolist() if _may_read(call) else [reach] * problem.batch):
            for i, j in _tiles(slice(0, m), n, total):
                sums = out.new_zeros((i.stop - i.start, j.stop - j.start), dtype=torch.float32)
                for k in _parts(call, reach, 0, longest):
                    where = torch.arange(k.start, k.stop, device=call.place), starts[g], lengths[g], first_columns[g]
                    sums += sums_of(part(x, a, m, i, *where), part(w, b, n, j, *where))
                out[g, i, j] = sums if operands.addend is None else sums.add_(operands.addend[g, i, j])
        return out

    return plan
