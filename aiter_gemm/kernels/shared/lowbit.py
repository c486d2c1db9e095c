"""What the kernels for low-bit weights share: how the weights are packed, and which tile a block has.

A block has one tile, of a dense product or of groups that lie end to end. For DeepGEMM's groups it has many.
`formats.lowbit.packing` has the layout.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...core.call import Call
from ...core.errors import Declined
from ...core.operands import ALIGNMENT
from ...core.problem import BY_ENDS, BY_IDS, MASKED
from ...formats.lowbit.format import parsed
from ...formats.lowbit.packing import STEP, Packing
from ..launching.launch import Launch
from . import schedule
from .arguments import product_launch
from .tiles import GROUP_M

RUN_TIME = ["M", "split", "steps", *schedule.RUN_TIME]


class Decoding(NamedTuple):
    """A `Packing` and what follows from it, as a kernel's constant `D`."""

    codes: str
    depth: int
    scales: str
    has_zeros: bool
    has_row_scales: bool
    element: str  # that the weights are rounded to
    bits: int
    groups: int
    scale_size: int
    scales_at: int
    zeros_at: int
    record_bytes: int
    lying_depth: int = 0  # Of the scales of fp4 weights that are not repacked. A record is then gathered from them.

    @classmethod
    def of(cls, packing: Packing, element: str) -> "Decoding":
        return cls(*packing, element, *(getattr(packing, name) for name in cls._fields[6:-1]))


def decoding_of(call: Call) -> Decoding:
    if call.format:
        return Decoding.of(parsed(call.format)[0], call.problem.dtype)
    # A lane's 32 weights of a row have one scale. For each lane the record has the two words that hold those.
    return Decoding.of(Packing("fp4", STEP, "bf16"), "bf16")._replace(
        record_bytes=1024 + 256, lying_depth=call.problem.group_size
    )


@triton.jit
def place_tile(
    across: tl.tensor, down: tl.tensor, layout: tl.tensor, lanes: tl.tensor, sizes: tl.tuple, steps: tl.tensor,
    C: tl.constexpr, F: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Its group, first row, end of the rows to write, first column, and steps of K. With no steps it writes zeros.

    Of groups, `across` counts all the tiles. Tiles side by side run together, as x is larger than its weights.
    """
    if F is None:
        group, first, n_start = 0, down * C.block_m, across * C.block_n
        end = min(first + C.block_m, sizes[0])
    else:
        jobs, table = schedule.read_groups(layout, lanes, sizes, F)
        group, first, end, n_start = 0, 0, 0, 0
        steps = tl.where(across < jobs, steps, 0)
        if across < jobs:
            located = schedule.locate(across, table, lanes, sizes, F)
            group, first, end, n_start = located[0], located[1], located[3], located[4]
            steps = tl.where(located[2] > first, steps, 0)
    return group, first, end, n_start, steps


@triton.jit
def strips_of(w: tl.tensor, group: tl.tensor, n: tl.tensor, N: tl.tensor, strides: tl.tuple) -> tl.tensor:
    """Where the strip of each row `n` starts. A row beyond the weights gets the last."""
    if strides.w_batch is not None:
        w += tl.cast(group, tl.int64) * strides.w_batch
    return w + (tl.minimum(n, N - 1) >> 4).to(tl.int64) * strides.w_n


@triton.jit
def row_scales(strips: tl.tensor, n: tl.tensor, K: tl.tensor, D: tl.constexpr) -> tl.tensor:
    scales = 1.0
    if D.has_row_scales:
        scales = tl.load((strips + tl.cdiv(K, 128) * D.record_bytes).to(tl.pointer_type(tl.float32)) + (n & 15))
    return scales


def lowbit_launch(
    kernel: Any, call: Call, block: tuple[int, int, int], warps: int, stages: int = 1, split: int = 1,
    amd: dict[str, int] | None = None, partial_rows: int = 0, gates: bool = True,
) -> Launch:  # fmt: skip
    """With a block for each tile and part of K. The parts meet in the workspace, by default as whole tiles."""
    (block_m, block_n, _), grouping, w = block, call.grouping, call.w
    if not (call.format or "scale_b" in kernel.arg_names):
        raise Declined("this kernel needs repacked weights")
    if not w.aligned or w.strides[1] != 1 or (w.strides[0] | w.batch_stride) % ALIGNMENT:
        raise Declined("low-bit weights must be dense, and start on 16 bytes")
    if w.strides[0] >= 2**31:
        raise Declined("16 rows of low-bit weights must take less than 2 GiB")
    if grouping and call.format and (call.problem.op != BY_ENDS or grouping.alignment != 1 or split > 1):
        raise Declined("groups of low-bit weights lie end to end, and have no split through the workspace")
    if call.problem.op == BY_IDS and block_m & block_m - 1:
        raise Declined("with ids, block_m is a power of two")
    form = schedule.form_of(call, block_m, block_n) if grouping else None
    tiles = schedule.most_jobs(call, form) if form else call.problem.tiles(block_m, block_n)
    if form and not call.format:
        tiles = call.launches.blocks(min(tiles, schedule.likely_jobs(call, form)))
    partials = tiles * split * (partial_rows or block_m) * block_n if split > 1 else 0
    grid = tiles, split
    launch = product_launch(kernel, call, grid, block, warps, stages, 0, amd or {}, partials=partials, gates=gates)
    ungrouped = {"layout": None, "groups": 1, "alignment": 0, "scale_columns": 0, "layout_stride": 1}
    launch.arguments.update(schedule.arguments(call) if grouping else ungrouped, split=split, group_m=GROUP_M)
    launch.arguments.update(steps=triton.cdiv(call.sizes[2], STEP))
    if call.problem.op != MASKED:
        launch.arguments.update(strides=launch.arguments["strides"]._replace(y_batch=None))
    launch.constants.update(D=decoding_of(call), F=form)
    return launch
