"""What the Hopper kernels are compiled for, and how a tile's buffers share a compute unit's memory."""

import math
from typing import NamedTuple

from triton.experimental.gluon import language as gl

from ...core.call import BYTE_SCALES, Call
from ...core.errors import CannotFuse, Declined
from ...core.operands import ALIGNMENT, Operand
from ...core.problem import K_GROUPED
from ...formats.shuffled import GROUP_ROWS, RUN_BYTES
from ..launching.launch import Axis, Descriptor
from ..shared.arguments import stacked

_SHARED_BYTES = 227 << 10
_COMPILERS_BYTES = 1024  # for its own barriers and the roles' arguments
_CONTROL_BYTES = 1024  # for ours, and for drafts of descriptors
_CHUNK = 8  # blocks of K whose scales are fetched together: a whole memory sector, if they lie along K
_REGISTERS = 200  # of a multiplying thread, for sums and scales
_FEW_REGISTERS = 128  # for those and a residual, so that two blocks can still share a compute unit
_ELEMENTS = {"e4m3fn": "e4m3", "bf16": "bf16", "fp16": "f16"}


class Config(NamedTuple):
    element: str
    result: str
    block_m: int
    block_n: int
    block_k: int
    depth: int  # elements in 128 bytes, which is what one fetch takes of K
    halves: int  # such fetches in a step
    slabs: int  # of 64 rows
    groups: int  # of warps that multiply
    overlaps: bool  # whether a group has registers for a second fp8 product
    takes_turns: bool  # whether the two groups are made to alternate at the matrix units
    width: int  # of the result's tile, which for gated weights is half of `block_n`
    strip: int  # columns of a slab that leave together
    is_direct: bool  # whether each thread stores its results itself, without TMA
    pair: int  # 2 if blocks work in pairs, one above the other, each fetching half of w for both; and else 1
    x_is_mn: bool
    w_is_mn: bool
    is_shuffled: bool
    is_gated: bool
    is_scaled: bool  # in blocks
    along_k: bool  # how the scales of A lie
    strip_scales: int  # of B, for each strip: 1, one for each column, or 0 if the whole tile has the same
    outer_bytes: int  # for scales of each column, if the matrix units multiply them by the rows'; see `outer`
    chunk: int
    helper_registers: int  # for each thread that does not multiply
    split: int
    holds_residual: bool  # whether it waits in registers from before the loop over K
    in_cluster: bool = False  # whether the parts of a split meet by `exchange`
    streams: bool = False  # see `jobs`
    adds_in_place: bool = False  # whether TMA can add to an addend that is the result
    stages: int = 0
    buffers: int = 0  # for each warp's strips on their way out
    stage_bytes: int = 0
    own_bytes: int = 0  # the stages, those buffers, and the barriers
    residents: int = 1  # blocks that fit on a compute unit

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "maxnreg": 168 if self.groups == 2 else 128}


def configured(call: Call, block: tuple[int, int, int], multicast: int = 0, split: int = 1) -> Config:
    """All but the use of memory, which `fitted` adds."""
    problem, blocks = call.problem, call.problem.blocks
    block_m, block_n, block_k = block
    if call.device.generation != 90:
        raise Declined("hopper needs an NVIDIA GPU of sm90")
    if problem.dtype not in _ELEMENTS or problem.wdtype != problem.dtype:
        raise Declined("hopper needs two operands of e4m3fn, bf16 or fp16")
    is_gated = call.epilogue.is_gated
    columns, width = problem.n >> is_gated, block_n >> is_gated
    if is_gated and (blocks or (problem.preshuffled and (width % GROUP_ROWS or columns % GROUP_ROWS))):
        raise CannotFuse("hopper pairs gate and up without block scales, and in whole groups of shuffled rows")
    if call.y.dtype.itemsize == 1 or not call.y.has_aligned_rows(columns):
        raise Declined("hopper needs a row-major result of 16 bits or more, whose rows start on 16 bytes")
    if columns * call.y.dtype.itemsize % ALIGNMENT:  # TMA would write on to the end of a row's last 16 bytes.
        raise Declined("hopper needs the result's rows to be a multiple of 16 bytes long")
    if blocks and (blocks.a_depth % 128 or blocks.b_depth % 128):
        raise Declined("hopper needs scale blocks of a multiple of 128 along K")
    if BYTE_SCALES in call.features:
        raise Declined("hopper needs block scales in fp32 or packed words")
    depth, slabs = 128 // call.x.dtype.itemsize, block_m // 64
    if block_k not in (depth, 128):
        raise Declined("hopper needs a block_k of 128 for fp8")
    if split > 1 and multicast:
        raise Declined("a split needs no multicast")
    halves, groups, is_direct = block_k // depth, min(slabs, 2), split > 1 or width % 16 > 0
    strip = math.gcd(width, 256 if is_direct else 128 // call.y.dtype.itemsize)
    strip_scales = 0 if not blocks or blocks.b_rows % block_n == 0 else 1 if blocks.b_rows % strip == 0 else strip
    is_outer = strip_scales > 1 and slabs < 4 and not call.launches.is_invariant  # It rounds as no other kernel does.
    registers = (slabs // groups + (depth == 128) + (1 if is_outer else (strip_scales > 1) / 2)) * block_n / 2
    overlaps = slabs < 4 and not is_outer and registers + block_n / 2 <= _REGISTERS
    if registers > _REGISTERS or block_n > (256 if slabs == 2 and strip_scales <= 1 else 128):
        raise Declined("the tile's sums and scales do not fit in registers")
    has_spare = slabs < 4 and registers + (overlaps and depth == 128) * block_n / 2 + width / 2 <= _FEW_REGISTERS
    if multicast and groups == 1:
        raise Declined("multicast needs a block_m of 128 or more")
    return Config(
        _ELEMENTS[problem.dtype], problem.outdtype, block_m, block_n, block_k, depth, halves, slabs, groups, overlaps,
        takes_turns=depth == 128 and groups == 2 and not overlaps and (is_outer or strip_scales <= 1),
        width=width, strip=strip, is_direct=is_direct, pair=1 + multicast, x_is_mn=problem.a_major == "mn",
        w_is_mn=problem.b_major == "mn", is_shuffled=problem.preshuffled, is_gated=is_gated, split=split,
        is_scaled=bool(blocks), along_k=problem.s_major == "k", strip_scales=strip_scales,
        outer_bytes=is_outer * 2 * _CHUNK * 8 * max(64, 1 << (block_n - 1).bit_length()),
        holds_residual=has_spare and call.epilogue.residual is not None,
        # With fewer, the warps that fetch four slabs' scales spill, and from Triton 3.9 so does the loop over K.
        chunk=_CHUNK, helper_registers=72 if depth == 64 or slabs == 4 else 56 if groups == 2 else 40,
    )  # fmt: skip


def fitted(config: Config, result_size: int, stages: int = 16) -> Config:
    """With as many of `stages` as fit, and what is left as buffers for results of `result_size` bytes."""
    strips = config.block_n // config.strip
    columns = (1 << (strips - 1).bit_length()) * config.strip_scales * (not config.outer_bytes)
    factor_bytes = 8 * config.chunk * (config.block_m + columns) * config.is_scaled
    fixed = _COMPILERS_BYTES + _CONTROL_BYTES + config.outer_bytes + -(-factor_bytes // 1024) * 1024
    buffer_bytes = config.groups * 64 * config.strip * result_size * (not config.is_direct)
    stage_bytes = (config.block_m + config.block_n) * 128 * config.halves
    turns = config.slabs // config.groups * config.width // config.strip
    # Buffers for a whole tile's results are worth more than further stages, once there are a few of those.
    beside_all, beside_one = ((_SHARED_BYTES - fixed - count * buffer_bytes) // stage_bytes for count in (turns, 1))
    stages = min(stages, beside_all if beside_all >= (3 if config.depth == 128 else 4) else beside_one)
    if stages < 2:
        raise Declined("the tile does not fit in shared memory")
    taken = fixed + stages * stage_bytes
    half = (_SHARED_BYTES - 1024) // 2  # The driver keeps 1 KiB for each block.
    residents = 2 if config.groups == 1 and taken + buffer_bytes <= half else 1
    room = (half if residents == 2 else _SHARED_BYTES) - taken
    buffers = max(count for count in range(1, turns + 1) if turns % count == 0 and count * buffer_bytes <= room)
    return config._replace(
        stages=stages, buffers=buffers, stage_bytes=stage_bytes, residents=residents,
        own_bytes=stages * stage_bytes + buffers * buffer_bytes + config.outer_bytes + _CONTROL_BYTES,
    )  # fmt: skip


def reads_once(call: Call, height: int) -> int:
    """Whether tiles of this height read the weights only a few times, and together. See `ptx.cache_policy`."""
    return int(call.problem.op != K_GROUPED and call.problem.m <= 4 * height)


def boxes(source: str, matrix: Operand, groups: int, shape: tuple[int, int], height: int, width: int = 0) -> Descriptor:
    """For TMA to move in boxes of `height` rows, by default 128 bytes wide. The kernel is compiled for any height."""
    size = matrix.dtype.itemsize
    width = width or 128 // size
    descriptor = stacked(source, matrix, groups, shape, (8, width))
    axes = tuple(map(Axis, descriptor.shape, (descriptor.row_stride, 1), (height, width)))
    return descriptor._replace(layout=gl.NVMMASharedLayout(width * size, 8 * size, 2), axes=axes)


def shuffled_boxes(source: str, w: Operand, shape: tuple[int, int], config: Config) -> Descriptor:
    """Shuffled weights as runs of K, then gate and up, then groups of rows, which is how `wgmma` reads them."""
    (n, k), run, halves = shape, RUN_BYTES // w.dtype.itemsize, 1 + config.is_gated
    axes = (
        Axis(k // run, GROUP_ROWS * run, config.depth // (run * config.pair)),
        Axis(halves, n // halves * k, halves),
        Axis(n // (halves * GROUP_ROWS), GROUP_ROWS * k, config.width // GROUP_ROWS),
        Axis(GROUP_ROWS * run, 1, GROUP_ROWS * run),
    )
    return Descriptor(source, w.dtype, shape, k, (8, run), gl.NVMMASharedLayout(0, 8 * w.dtype.itemsize, 2), axes)
