"""Device code that adds up a tile whose K was cut into parts.

Each block stores its partial sums in 32 bits, and the last of a tile's blocks to arrive adds them in the order of K.
No block waits for another, and the bits do not depend on timing.
"""

from typing import Any

import triton
import triton.language as tl

from ...core.call import Call
from ...core.device import Device
from ..launching.launch import Launch
from .arguments import product_launch
from .mainloop import masked_unless


@triton.jit
def part_offsets(TALL: tl.constexpr, NARROW: tl.constexpr) -> tl.tensor:
    """Where a tile's sums go within a part. The other functions take these added to the workspace, as `places`."""
    return tl.arange(0, TALL)[:, None] + tl.arange(0, NARROW)[None, :] * TALL


@triton.jit
def _hand_in(
    sums: tl.tensor, places: tl.tensor, counters: tl.tensor, tile: tl.tensor, part: tl.tensor, split: tl.tensor,
    inside: tl.tensor, DRAIN_STORES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores one part, and says whether it was its tile's last."""
    tl.store(places + (tile * split + part) * sums.numel, sums.to(tl.float32, bitcast=True), mask=inside)
    # One thread makes the atomic, and its release must cover the stores of all the others.
    if DRAIN_STORES is not None:
        tl.inline_asm_elementwise(DRAIN_STORES, "=v,~{memory}", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    return tl.atomic_add(counters + tile, 1, sem="acq_rel", scope="gpu") == split - 1


@triton.jit
def _add_parts(
    sums: tl.tensor, places: tl.tensor, counters: tl.tensor, tile: tl.tensor, split: tl.tensor, inside: tl.tensor,
    GATHER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds all of a tile's parts to `sums`, and leaves its counter at zero for the next launch."""
    places += tile * split * sums.numel
    for first in range(0, split, GATHER):
        # Loaded last to first and added first to last, so that the loads are all in flight together.
        # Otherwise the assembler saves registers by waiting for each load before it issues the next.
        parts = ()
        for offset in tl.static_range(GATHER - 1, -1, -1):
            wanted = masked_unless(first + offset < split, inside)
            parts += (tl.load(places + (first + offset) * sums.numel, wanted, 0.0, volatile=True),)  # type: ignore[assignment]
        for position in tl.static_range(GATHER - 1, -1, -1):
            sums += parts[position].to(sums.dtype, bitcast=True)  # type: ignore[misc]
    tl.store(counters + tile, 0)
    return sums


@triton.jit
def joined_parts(
    sums: tl.tensor, places: tl.tensor, counters: tl.tensor, tile: tl.tensor, part: tl.tensor, split: tl.tensor,
    inside: tl.tensor, GATHER: tl.constexpr, DRAIN_STORES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Whether this part is its tile's last, and if so the whole tile's sums."""
    is_last = _hand_in(sums, places, counters, tile, part, split, inside, DRAIN_STORES)
    sums = tl.where(False, sums, 0)  # `zeros_like` would not do for Gluon, whose tensors have layouts.
    if is_last:
        sums = _add_parts(sums, places, counters, tile, split, inside, GATHER)
    return is_last, sums


def _drain_stores(arch: str) -> str | None:
    """The instruction that waits for a wave's stores. On AMD a barrier alone does not."""
    if arch.startswith("gfx9"):
        return "s_waitcnt vmcnt(0)"
    if arch.startswith(("gfx10", "gfx11")):
        return "s_waitcnt_vscnt null, 0"
    return "s_wait_storecnt 0" if arch.startswith("gfx") else None


def part_constants(device: Device, tile_elements: int, warps: int, split: int) -> dict[str, Any]:
    registers_per_part = triton.cdiv(tile_elements, device.lanes * warps)
    gather = max(1, min(triton.next_power_of_2(split), 128 // registers_per_part, 16))
    return {"GATHER": gather, "DRAIN_STORES": _drain_stores(device.arch)}


def split_k_launch(
    kernel: Any, call: Call, block: tuple[int, int, int], split: int, warps: int, stages: int, tma: int,
    amd: dict[str, int],
) -> Launch:  # fmt: skip
    """`product_launch` with a block for each tile and part of K."""
    block_m, block_n, block_k = block
    tiles, split = call.problem.tiles(block_m, block_n), min(split, triton.cdiv(call.problem.k, block_k))
    partials = tiles * split * block_m * block_n if split > 1 else 0
    launch = product_launch(kernel, call, (tiles, split), block, warps, stages, tma, amd, partials=partials)
    launch.arguments.update(split=split)
    launch.constants.update(part_constants(call.device, block_m * block_n, warps, split))
    return launch
