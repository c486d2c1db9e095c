"""`y = x @ w.T` in fp8 on NVIDIA Hopper, in Gluon, for tiles of 64 rows or more. `hopper_loop` says how."""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..core.call import Call
from ..core.errors import Declined
from ..core.scratch import MAX_COUNTERS
from .common import grouped_tile
from .hopper_loop import allocate, configured, fetch_operands, fetch_scales, residents, sum_slabs, swizzled
from .launch import Launch
from .parts import joined_parts, part_constants
from .product import product_launch, stacked
from .result import load_factor, unrounded_result


@gluon.jit
def _locate(job: gl.tensor, sizes: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """A job's first row and column, and its range of steps."""
    M, N, K, split, group_m = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    m_tile, n_tile = grouped_tile(job // split, gl.cdiv(M, C.block_m), gl.cdiv(N, C.block_n), group_m)
    steps, part = gl.cdiv(K, C.block_k), job % split
    return m_tile * C.block_m, n_tile * C.block_n, steps * part // split, steps * (part + 1) // split


@gluon.jit
def _fetch_operands(x: gl.tensor, w: gl.tensor, stages: gl.tuple, sizes: gl.tuple, C: gl.constexpr) -> None:
    stage, phase = 0, 0
    for job in range(gl.program_id(0), sizes[5], gl.num_programs(0)):
        m_start, n_start, first_step, end_step = _locate(job, sizes, C)
        stage, phase = fetch_operands(x, w, m_start, n_start, 0, None, first_step, end_step, stages, stage, phase, C)


@gluon.jit
def _fetch_scales(
    scale_a: gl.tensor, scale_b: gl.tensor, strides: gl.tuple, factors: gl.tuple, sizes: gl.tuple,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    if A is not None:
        slot, phase = 0, 0
        for job in range(gl.program_id(0), sizes[5], gl.num_programs(0)):
            m_start, n_start, first_step, end_step = _locate(job, sizes, C)
            slot, phase = fetch_scales(
                scale_a, scale_b, strides, m_start, n_start, sizes, first_step, end_step, factors, slot, phase, A, B, C
            )


@gluon.jit
def _finish_slab(
    sums: gl.tensor, job: gl.tensor, m_start: gl.tensor, n_start: gl.tensor, staging: gl.tensor, outputs: gl.tuple,
    strides: gl.tuple, sizes: gl.tuple, SLAB: gl.constexpr, A: gl.constexpr, B: gl.constexpr, C: gl.constexpr,
    GATHER: gl.constexpr,
) -> None:  # fmt: skip
    y, added, scale_a, scale_b, scale_c, partials, counters, extra = outputs
    M, N, split = sizes[0], sizes[1], sizes[3]
    rows = gl.arange(0, 64, gl.SliceLayout(1, sums.type.layout))[:, None]
    columns = gl.arange(0, C.block_n, gl.SliceLayout(0, sums.type.layout))[None, :]
    m, n = m_start + 64 * SLAB + rows, n_start + columns
    is_last = True
    if partials is not None:
        places, unit = partials + (rows * C.block_n + columns), job // split * C.slabs + SLAB
        is_last, sums = joined_parts(sums, places, counters, unit, job % split, split, m < M, GATHER, None)
    if is_last:
        factor = load_factor(scale_a, m, M, strides.a_m, A) * load_factor(scale_b, n, N, strides.b_n, B)
        factor_c = load_factor(scale_c, 0, 1, None, None)
        result = unrounded_result(sums, 0, m, n, M, N, added, extra, strides, factor, factor_c).to(y.dtype)
        # Split jobs skip stores, so their count says nothing about which of them has read this buffer.
        tma.store_wait(C.slabs // C.groups - 1 if partials is None else 0)
        gl.thread_barrier()
        staging.index(SLAB).store(result)
        hopper.fence_async_shared()
        gl.thread_barrier()
        tma.async_copy_shared_to_global(y, [m_start + 64 * SLAB, n_start], staging.index(SLAB))


@gluon.jit
def _multiply(
    stages: gl.tuple, factors: gl.tuple, staging: gl.tensor, outputs: gl.tuple, strides: gl.tuple, sizes: gl.tuple,
    GROUP: gl.constexpr, A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, GATHER: gl.constexpr,
) -> None:  # fmt: skip
    zero = gl.to_tensor(0)
    cursors = zero, zero, zero, zero
    for job in range(gl.program_id(0), sizes[5], gl.num_programs(0)):
        m_start, n_start, first_step, end_step = _locate(job, sizes, C)
        sums, cursors = sum_slabs(first_step, end_step, stages, factors, cursors, GROUP, C)
        for own in gl.static_range(len(sums)):
            _finish_slab(
                sums[own],
                job,
                m_start,
                n_start,
                staging,
                outputs,
                strides,
                sizes,
                GROUP * len(sums) + own,
                A,
                B,
                C,
                GATHER,
            )
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "jobs", "split", "group_m"])
def _hopper(
    x: gl.tensor, w: gl.tensor, y: gl.tensor, added: gl.tensor, scale_a: gl.tensor, scale_b: gl.tensor,
    scale_c: gl.tensor, partials: gl.tensor, counters: gl.tensor, extra: gl.tuple,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, jobs: gl.tensor, split: gl.tensor, group_m: gl.tensor,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, GATHER: gl.constexpr,
) -> None:  # fmt: skip
    stages, factors = allocate(x.dtype, C)
    staging = gl.allocate_shared_memory(y.dtype, [C.slabs, 64, C.block_n], y.layout)
    hopper.fence_async_shared()
    sizes = (M, N, K, split, group_m, jobs)
    outputs = (y, added, scale_a, scale_b, scale_c, partials, counters, extra)
    HELPERS: gl.constexpr = C.helper_registers
    if C.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (stages, factors, staging, outputs, strides, sizes, 0, A, B, C, GATHER)),
                (_fetch_scales, (scale_a, scale_b, strides, factors, sizes, A, B, C)),
                (_fetch_operands, (x, w, stages, sizes, C)),
            ],
            [2, 1], [HELPERS, HELPERS],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_multiply, (stages, factors, staging, outputs, strides, sizes, 0, A, B, C, GATHER)),
                (_multiply, (stages, factors, staging, outputs, strides, sizes, 1, A, B, C, GATHER)),
                (_fetch_scales, (scale_a, scale_b, strides, factors, sizes, A, B, C)),
                (_fetch_operands, (x, w, stages, sizes, C)),
            ],
            [4, 2, 1], [252 - HELPERS // 2, HELPERS, HELPERS],
        )  # fmt: skip


def describe(
    call: Call, *, block_m: int = 128, block_n: int = 128, block_k: int = 128, group_m: int = 8, split: int = 1,
    stages: int = 16,
) -> Launch:  # fmt: skip
    m, n, k = call.sizes
    if call.x.dtype != torch.float8_e4m3fn:
        raise Declined("hopper needs fp8 operands")
    result_bytes = block_m * block_n * call.y.dtype.itemsize
    config = configured(call, (block_m, block_n, block_k), stages, result_bytes)
    tiles = call.problem.tiles(block_m, block_n)
    split = min(split, triton.cdiv(k, block_k))
    if split > 1 and tiles * config.slabs > MAX_COUNTERS:
        raise Declined(f"the partial sums of {tiles} tiles in {split} parts do not fit in the workspace")
    shared = product_launch(
        _hopper, call, (tiles, split), (64, block_n, 128), 4, 1, 0, 1, {},
        partial_sums=tiles * split * block_m * block_n if split > 1 else 0,
        sizes={"jobs": tiles * split, "split": split, "group_m": min(group_m, triton.cdiv(m, block_m))},
    )  # fmt: skip
    matrices = (call.x, (m, k), (64, 128)), (call.w, (n, k), (block_n, 128)), (call.y, (m, n), (64, block_n))
    return shared._replace(
        grid=(min(tiles * split, residents(config, result_bytes) * call.device.cu_num), 1),
        buffers=(*(swizzled(stacked(matrix, 1, *shapes)) for matrix, *shapes in matrices), *shared.buffers[3:]),
        constants={
            "A": shared.constants["A_SCALING"], "B": shared.constants["B_SCALING"], "C": config,
            "GATHER": part_constants(call.device, 64 * block_n, 4, split)["GATHER"],
        },
        options=config.options,
    )  # fmt: skip
