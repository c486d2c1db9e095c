"""From a call to the arguments that all product kernels share."""

import math
import operator
from typing import Any, NamedTuple

import torch

from ...core.call import BATCHES, Call
from ...core.device import Device
from ...core.errors import CannotFuse, Declined
from ...core.operands import Operand
from ...core.problem import K_GROUPED
from ...core.scratch import MAX_COUNTERS, WORKSPACE_BYTES
from ..launching.launch import INTERPRETED, Descriptor, Launch, Pointer, Varying, pointer
from .epilogue import epilogue_argument, epilogue_tensors

_AMD_OPTIONS = {"mfma": "matrix_instr_nonkdim", "kpack": "kpack", "waves": "waves_per_eu"}
WORKSPACE, COUNTERS = Pointer("workspace", torch.float32), Pointer("counters", torch.int32)


class Config(NamedTuple):
    """What every portable kernel is compiled for, as its constant `C`."""

    block_m: int
    block_n: int
    block_k: int
    even_k: bool  # whether `block_k` divides K
    precision: str  # of `tl.dot`
    tma: bool
    shuffle: str | None  # how shuffled weights are read; see `mainloop`
    xcds: int
    streams: str  # How the loop's first operand, which for `split_k` is the weights, spares the caches; see `load_k`.
    is_gated: bool  # see `tiles.weight_rows`
    m_multiple: int  # a known factor of M, where that lets an MN-major input's loads be wide


class Strides(NamedTuple):
    """In stored elements. `a` and `b` are the scales. A tensor that lacks an axis has None for it."""

    x_m: int
    x_k: int
    w_n: int
    w_k: int
    y_m: int
    y_n: int
    a_m: int | None
    a_k: int | None
    b_n: int | None
    b_k: int | None
    x_batch: int | None
    w_batch: int | None
    y_batch: int | None
    a_batch: int | None
    b_batch: int | None


class Scaling(NamedTuple):
    """How a kernel reads a block-scaled operand, as its constants `A` and `B`."""

    rows: int  # that share a scale
    depth: int  # elements of K that share a scale
    stretch: int  # elements of K multiplied at a time, within both operands' blocks; if microscaled, a factor of K
    order: str  # "strided", "tma", "microscaled", or for fp4 "k_pairs" or "mn_pairs"
    decode: str | None  # the format of values that arrive as bytes, or "native" to widen fp8 all the same
    stages: int
    shuffled_values: bool = False
    shuffled_scales: bool = False


def must_decode(call: Call) -> bool:
    """Whether block-scaled values are read as bytes, to be widened or left to the scaled matrix instructions."""
    problem = call.problem
    is_native = problem.dtype == "e4m3fn" if INTERPRETED else call.device.multiplies_fp8(problem.dtype)
    return bool(problem.blocks) and (call.is_microscaled or not (is_native and problem.wdtype == problem.dtype))


def gates_plainly(call: Call) -> bool:
    """Whether the portable loops can pair gate and up. They then use no TMA, whose boxes are runs of rows."""
    return call.epilogue.is_gated and not (call.problem.preshuffled or call.problem.blocks)


def product_launch(
    kernel: Any, call: Call, grid: tuple[int, int], block: tuple[int, int, int],
    warps: int, stages: int, tma: int, amd: dict[str, int], *,
    partials: int = 0, gates: bool = False, reads_once: bool = False,
) -> Launch:  # fmt: skip
    """With what any product kernel may name. The caller adds its own. `partials` counts the elements of split-K's.

    `gates` says that the kernel can pair the rows of gate and up, and `reads_once` that few blocks read each weight.
    """
    if call.epilogue.is_gated and not gates:
        raise CannotFuse("this kernel cannot pair gate and up")
    m, n, k = call.sizes
    block_m, block_n, block_k = block
    if max(grid[0] * call.device.lanes * warps, call.problem.tiles(block_m, block_n)) >= 2**31:
        raise Declined("the grid is too large")
    if partials and (grid[0] > MAX_COUNTERS or 4 * partials > WORKSPACE_BYTES):
        raise Declined(f"the partial sums of {grid[0]} tiles in {grid[1]} parts do not fit in the workspace")
    a_scaling, b_scaling = _scalings(call, block_k, stages, tma)
    values = {
        name: pointer(f"operands.{name}", matrix._replace(dtype=torch.uint8) if must_decode(call) else matrix)
        for name, matrix in (("x", call.x), ("w", call.w))
    }
    arguments: dict[str, Any] = {
        **values,
        "y": pointer("y", call.y),
        "epilogue": epilogue_argument(call),
        "scale_a": pointer("operands.scale_a", call.scale_a),
        "scale_b": pointer("operands.scale_b", call.scale_b),
        "zeros": pointer("operands.zeros", call.zeros),
        "workspace": WORKSPACE if partials else None,
        "counters": COUNTERS if partials else None,
        "M": m, "N": n, "K": k, "strides": _strides(call),
    }  # fmt: skip
    if tma:
        if not (call.device.has_hopper_features or INTERPRETED):
            raise Declined("tma needs an NVIDIA GPU of sm90 or later")
        is_plain = not (call.problem.preshuffled or BATCHES in call.features or must_decode(call))
        if not (is_plain and call.has_aligned_operands) or call.problem.op == K_GROUPED:
            raise Declined("tma needs two plain row-major matrices whose rows start on 16 bytes")
        depth = a_scaling.stretch if a_scaling else block_k
        arguments["x"] = stacked("operands.x", call.x, call.problem.batch, (m, k), (block_m, depth))
        arguments["w"] = stacked("operands.w", call.w, call.problem.batch, (n, k), (block_n, depth))
    shuffle = ("gather" if amd.get("gather") else "stretch") if call.problem.preshuffled else None
    is_wanted = call.device.is_amd and call.problem.a_major == "mn" and not call.grouping
    m_multiple = 16 if is_wanted and m % 16 == 0 else 1
    streams = ".cg" if amd.get("stream") else "evict_first" if reads_once and call.device.is_nvidia else ""
    config = Config(
        *block, k % block_k == 0, _precision(call), bool(tma), shuffle, amd.get("xcds", 1), streams,
        call.epilogue.is_gated, m_multiple,
    )  # fmt: skip
    return Launch(
        kernel, grid, ("operands", "y", "workspace", "counters"), arguments,
        constants={"C": config, "A": a_scaling, "B": b_scaling},
        options={"num_warps": warps, "num_stages": stages, **_amd_options(call.device, amd)},
        workspace_bytes=4 * partials, is_near=_is_near(call),
    )  # fmt: skip


def rows_apart(matrix: Operand) -> int:
    """How many rows lie between the starts of two groups' matrices."""
    return matrix.batch_stride // max(matrix.strides[0], 1)


def stacked(source: str, matrix: Operand, groups: int, shape: tuple[int, int], block: tuple[int, int]) -> Descriptor:
    """The row-major matrices of all groups as a single tall one."""
    rows = (groups - 1) * rows_apart(matrix) + shape[0]
    if rows_apart(matrix) * matrix.strides[0] != matrix.batch_stride or rows >= 2**31:
        raise Declined("tma needs the groups' matrices to be whole rows apart, with fewer than 2**31 rows in all")
    return Descriptor(source, matrix.dtype, (rows, shape[1]), matrix.strides[0], block)


def _is_near(call: Call) -> bool:
    m, n, k = call.sizes
    of_w = (k, n) if call.zeros else (n, k)  # AWQ's tensors are stored the other way round.
    shapes = (
        (call.x, (m, k)), (call.scale_a, (m, k)), (call.y, (m, n)), *epilogue_tensors(call),
        (call.w, of_w), (call.scale_b, of_w), (call.zeros, of_w),
        (call.grouping and call.grouping.layout, (max(m, call.problem.batch),)),
    )  # fmt: skip
    for operand, shape in shapes:
        if operand:
            reach = call.problem.batch * operand.batch_stride + sum(map(operator.mul, shape, operand.strides))
            if max(reach, math.prod(shape)) * operand.dtype.itemsize >= 2**31:
                return False
    return True


def _strides(call: Call) -> Strides:
    a, b = ((*(scale.strides if scale else ()), None, None)[:2] for scale in call.scales[:2])
    if call.problem.blocks and call.scale_a and (a[0] == 1 or call.sizes[0] == 1):
        a = 1, Varying(call.scale_a.strides[1])  # Columns of scales are as long as M, or a little longer.
    matrices = call.x, call.w, call.y, call.scale_a, call.scale_b
    has_batches = call.problem.batch > 1 or call.grouping
    batch = [each.batch_stride if each and has_batches else None for each in matrices]
    if call.scale_a and BATCHES in call.features:
        batch[3] = Varying(call.scale_a.batch_stride)
    return Strides._make((*call.x.strides, *call.w.strides, *call.y.strides, *a, *b, *batch))


def _scalings(call: Call, block_k: int, stages: int, tma: int) -> tuple[Scaling, Scaling] | tuple[None, None]:
    problem = call.problem
    if (blocks := problem.blocks) is None:
        return None, None
    if call.is_microscaled:
        if block_k % 128 or tma:
            raise Declined("the scaled matrix instructions need a block_k that 128 divides")
        names = {"fp4": "e2m1", "e4m3fn": "e4m3"} if call.device.arch == "gfx950" else {}  # as `tl.dot_scaled` has them
        a, b = (
            Scaling(1, depth, math.gcd(call.sizes[2], 32), "microscaled", names.get(dtype, dtype), stages)
            for depth, dtype in ((blocks.a_depth, problem.dtype), (blocks.b_depth, problem.wdtype))
        )
        return _with_orders(call, a, b)
    stretch = math.gcd(blocks.a_depth, blocks.b_depth, block_k, 128)

    def scaling(rows: int, depth: int, dtype: str, major: str) -> Scaling:
        order = f"{major}_pairs" if dtype == "fp4" else "tma" if tma else "strided"
        return Scaling(rows, depth, stretch, order, dtype if must_decode(call) else None, stages)

    a, b = scaling(*blocks[:2], problem.dtype, problem.a_major), scaling(*blocks[2:], problem.wdtype, problem.b_major)
    return _with_orders(call, a, b)


def _with_orders(call: Call, a: Scaling, b: Scaling) -> tuple[Scaling, Scaling]:
    of_a, of_b = (bool(each and each.is_shuffled) for each in call.scales[:2])
    return a._replace(shuffled_scales=of_a), b._replace(shuffled_scales=of_b, shuffled_values=call.problem.preshuffled)


def _amd_options(device: Device, params: dict[str, int]) -> dict[str, int]:
    options = {option: params[name] for name, option in _AMD_OPTIONS.items() if name in params}
    if (options or params.get("stream")) and not device.is_amd:
        raise Declined("mfma, kpack, waves and stream need an AMD GPU")
    if params.get("kpack", 1) > 1 and not device.has_kpack:
        raise Declined(f"{device.arch} has no kpack")
    return options


def _precision(call: Call) -> str:
    if INTERPRETED:
        return "interpreter"
    return "tf32" if call.problem.tf32 and (call.device.is_nvidia or call.device.arch == "gfx942") else "ieee"
