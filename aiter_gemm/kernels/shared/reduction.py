"""Split-K: its launch, and the reduction of its partials.

Each block stores its partial sums in 32 bits, and the last of a tile's blocks to arrive adds them in the order of K.
No block waits for another, and the bits do not depend on timing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...core.call import Call
from ...core.device import Device
from ..launching.launch import Launch
from .arguments import product_launch
from .tiles import masked_unless


class Reduction(NamedTuple):
    """What it is compiled for, as a kernel's constant `R`."""

    gather: int  # partials that are loaded together
    drain_stores: str | None


@triton.jit
def partial_offsets(TALL: tl.constexpr, NARROW: tl.constexpr) -> tl.tensor:
    """Where a tile's elements go within a partial. The functions below take these added to the workspace."""
    return tl.arange(0, TALL)[:, None] + tl.arange(0, NARROW)[None, :] * TALL


@triton.jit
def _store_partial(
    strips: tl.tuple, partial: tl.tensor, counter: tl.tensor, parts: tl.tensor, inside: tl.tensor, R: tl.constexpr
) -> tl.tensor:
    """Stores one partial, and says whether it was its tile's last."""
    for at in tl.static_range(len(strips)):
        tl.store(partial + at * strips[0].numel, strips[at].to(tl.float32, bitcast=True), mask=inside)
    # One thread makes the atomic, and its release must cover the stores of all the others.
    if R.drain_stores is not None:
        tl.inline_asm_elementwise(R.drain_stores, "=v,~{memory}", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == parts - 1


@triton.jit
def _add_partials(
    strips: tl.tuple, partials: tl.tensor, counter: tl.tensor, parts: tl.tensor, inside: tl.tensor, GATHER: tl.constexpr
) -> tl.tuple:
    """Adds all of a tile's partials to `strips`, and leaves its counter at zero for the next launch."""
    for first in range(0, parts, GATHER):
        # Loaded last to first and added first to last, so that the loads are all in flight together.
        # Otherwise the assembler saves registers by waiting for each load before it issues the next.
        loaded, added = (), ()
        for offset in tl.static_range(GATHER - 1, -1, -1):
            wanted = masked_unless(first + offset < parts, inside)
            for at in tl.static_range(len(strips)):
                source = partials + ((first + offset) * len(strips) + at) * strips[0].numel
                loaded += (tl.load(source, wanted, 0.0, volatile=True),)  # type: ignore[assignment]
        for at in tl.static_range(len(strips)):
            total = strips[at]
            for position in tl.static_range(GATHER - 1, -1, -1):
                total += loaded[position * len(strips) + at].to(total.dtype, bitcast=True)  # type: ignore[misc]
            added += (total,)  # type: ignore[assignment]
        strips = added
    tl.store(counter, 0)
    return strips


@triton.jit
def reduce_strips(
    strips: tl.tuple, partials: tl.tensor, counter: tl.tensor, part: tl.tensor, parts: tl.tensor, inside: tl.tensor,
    R: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`reduce_partials` for a tile in several tensors, which has found its own partials and counter."""
    is_last = _store_partial(strips, partials + part * len(strips) * strips[0].numel, counter, parts, inside, R)
    totals = ()
    for at in tl.static_range(len(strips)):
        # `zeros_like` would not do for Gluon, whose tensors have layouts.
        totals += (tl.where(False, strips[at], 0),)  # type: ignore[assignment]
    if is_last:
        totals = _add_partials(totals, partials, counter, parts, inside, R.gather)
    return is_last, totals


@triton.jit
def reduce_partials(
    acc: tl.tensor, partials: tl.tensor, counters: tl.tensor, tile: tl.tensor, part: tl.tensor, split: tl.tensor,
    inside: tl.tensor, R: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Whether this part is its tile's last, and if so the whole tile's sums."""
    is_last, totals = reduce_strips(
        (acc,), partials + tile * split * acc.numel, counters + tile, part, split, inside, R
    )
    return is_last, totals[0]


def _drain_stores(arch: str) -> str | None:
    """The instruction that waits for a wave's stores. On AMD a barrier alone does not."""
    if arch.startswith("gfx9"):
        return "s_waitcnt vmcnt(0)"
    if arch.startswith(("gfx10", "gfx11")):
        return "s_waitcnt_vscnt null, 0"
    return "s_wait_storecnt 0" if arch.startswith("gfx") else None


def reduction_for(device: Device, tile_elements: int, warps: int, split: int) -> Reduction:
    registers_per_part = triton.cdiv(tile_elements, device.lanes * warps)
    gather = max(1, min(triton.next_power_of_2(split), 128 // registers_per_part, 16))
    return Reduction(gather, _drain_stores(device.arch))


def split_k_launch(
    kernel: Any, call: Call, block: tuple[int, int, int], split: int, warps: int, stages: int, tma: int,
    amd: dict[str, int], **traits: bool,
) -> Launch:  # fmt: skip
    """`product_launch` with a block for each tile and part of K."""
    block_m, block_n, block_k = block
    tiles, split = call.problem.tiles(block_m, block_n), min(split, triton.cdiv(call.problem.k, block_k))
    partials = tiles * split * block_m * block_n if split > 1 else 0
    grid = tiles, split
    launch = product_launch(kernel, call, grid, block, warps, stages, tma, amd, partials=partials, **traits)
    launch.arguments.update(split=split)
    launch.constants.update(R=reduction_for(call.device, block_m * block_n, warps, split))
    return launch
