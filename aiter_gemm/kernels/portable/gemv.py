"""`y = x @ w.T` for a few rows, without matrix instructions.

A block takes a few weight rows through all of K. That fills the device even when N is small, and needs no
sum across blocks, which is what a short split-K launch spends most of its time on.
"""

from typing import Any

import triton
import triton.language as tl

from ...core.call import Call
from ...core.errors import Declined
from ..launching.launch import Launch, like
from ..shared.arguments import gates_plainly, must_decode, product_launch
from ..shared.block_scales import load_block_scales
from ..shared.epilogue import load_residual, load_scale, preload, store_tile
from ..shared.tiles import enter_batch, load_k, shuffled_offsets, weight_rows, zero_acc

_MAX_PRODUCTS_PER_THREAD = 512
_REGISTERS = 65536  # of a block


@triton.jit
def _prefetch_rows(w: tl.tensor, n: tl.tensor, N: tl.tensor, stride_w_n: tl.tensor, K: tl.tensor) -> None:
    """Starts weights on their way to L2. It reads no value, so the previous kernel need not have ended."""
    LINE: tl.constexpr = 1024 // w.dtype.element_ty.primitive_bitwidth
    LINES: tl.constexpr = 256 // n.numel
    rows = w + tl.minimum(n, N - 1)[:, None].to(tl.int64) * stride_w_n
    for k in range(0, K, LINES * LINE):
        addresses = rows + tl.minimum(k + tl.arange(0, LINES) * LINE, K - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def _by_position(runs: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """From `[count, length]`, a tensor in `SHAPE` for each position within a run."""
    parts = (runs,)
    for level in tl.static_range(1, 5):
        if runs.shape[1] >> level:
            halves = ()
            for at in tl.static_range(len(parts)):
                halves += tl.split(parts[at].reshape(runs.shape[0], runs.shape[1] >> level, 2))  # type: ignore[assignment]
            parts = halves  # type: ignore[assignment]
    shaped = ()
    for at in tl.static_range(len(parts)):
        shaped += (parts[at].reshape(SHAPE),)  # type: ignore[assignment]
    return shaped


@triton.jit
def _add_runs(acc: tl.tensor, x_tile: tl.tensor, w_tile: tl.tensor) -> tl.tensor:
    """A chain of fused multiply-adds. From Triton 3.8 `tl.sum` makes a tree, which takes half as many again."""
    of_x = _by_position(x_tile.to(acc.dtype), (acc.shape[0], 1, acc.shape[2]))
    of_w = _by_position(w_tile.to(acc.dtype), (1, acc.shape[1], acc.shape[2]))
    for at in tl.static_range(len(of_x)):
        acc += of_x[at] * of_w[at]
    return acc


@triton.jit
def _run_scales(
    scales: tl.tensor, first: tl.tensor, rows: tl.tensor, stride_row: tl.tensor, start: tl.tensor, K: tl.tensor,
    stride_k: tl.tensor, ROWS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, SCALING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[ROWS, RUNS]`, or a single row if the tile's rows share their scales."""
    COUNT: tl.constexpr = 1 if SCALING.rows % ROWS == 0 else ROWS
    at = tl.arange(0, COUNT * RUNS)
    found = load_block_scales(
        scales, first + at // RUNS, rows, stride_row, start + at % RUNS * RUN, K, stride_k, SCALING
    )
    return found.reshape(COUNT, RUNS)


@triton.jit(do_not_specialize=["M"])
def _gemv(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, epilogue: tl.tuple, scale_a: tl.tensor, scale_b: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, strides: tl.tuple,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, RUN: tl.constexpr, PDL: tl.constexpr, IS_FLAT: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_M: tl.constexpr = C.block_m
    BLOCK_N: tl.constexpr = C.block_n
    m_tiles = 1 if IS_FLAT else tl.cdiv(M, BLOCK_M)  # Dividing by it delays the first load by 0.1 us.
    batch, tile, x, w = enter_batch(tl.program_id(0), m_tiles * tl.cdiv(N, BLOCK_N), x, w, strides)
    if strides.a_batch is not None:
        scale_a, scale_b = scale_a + batch * strides.a_batch, scale_b + batch * strides.b_batch
    m_start, n_start = tile % m_tiles * BLOCK_M, tile // m_tiles * BLOCK_N
    rows, columns = m_start + tl.arange(0, BLOCK_M), weight_rows(n_start, tl.arange(0, BLOCK_N), N, BLOCK_N, C.is_gated)
    if PDL:
        _prefetch_rows(w, columns, N, strides.w_n, K)
    # A run is one wide load of one thread. The runs of all rows lie along one axis, so that the threads take
    # neighbouring runs. Given an axis for each, which of them the threads follow differs between releases of Triton.
    RUNS: tl.constexpr = C.block_k // RUN
    x_run, w_run = tl.arange(0, BLOCK_M * RUNS)[:, None], tl.arange(0, BLOCK_N * RUNS)[:, None]
    m, x_k = m_start + x_run // RUNS, x_run % RUNS * RUN + tl.arange(0, RUN)[None, :]
    n, w_k = (
        weight_rows(n_start, w_run // RUNS, N, BLOCK_N, C.is_gated),
        w_run % RUNS * RUN + tl.arange(0, RUN)[None, :],
    )
    x += m.to(tl.int64) * strides.x_m + x_k.to(tl.int64) * strides.x_k
    if C.shuffle is not None:
        w += shuffled_offsets(n, w_k, K, RUN)
    else:
        w += n.to(tl.int64) * strides.w_n + w_k.to(tl.int64) * strides.w_k

    if PDL:  # A dependent launch starts before the previous kernel has ended, so this precedes every access.
        tl.extra.cuda.gdc_wait()
    of_a = load_scale(scale_a, rows[:, None], M, strides.a_m, A)
    of_b = load_scale(scale_b, columns[None, :], N, strides.b_n, B)
    preloaded, residual = preload(epilogue), None
    if not C.is_gated:
        residual = load_residual(epilogue, rows[:, None], columns[None, :], M, N)
    nothing = zero_acc(w.dtype.element_ty, (BLOCK_M, BLOCK_N, RUNS))
    acc = nothing
    for start in range(0, K, C.block_k):
        w_tile = load_k(w, n < N, w_k < K - start, C.even_k, tl.constexpr(C.streams))
        x_tile = load_k(x, m < M, x_k < K - start, C.even_k)
        if A is not None:
            of_x = _run_scales(scale_a, m_start, M, strides.a_m, start, K, strides.a_k, BLOCK_M, RUNS, RUN, A)
            of_w = _run_scales(scale_b, n_start, N, strides.b_n, start, K, strides.b_k, BLOCK_N, RUNS, RUN, B)
            acc += _add_runs(nothing, x_tile, w_tile) * (of_x[:, None, :] * of_w[None, :, :])
        else:
            acc = _add_runs(acc, x_tile, w_tile)
        x += C.block_k * tl.cast(strides.x_k, tl.int64)
        w += C.block_k * tl.cast(strides.w_k if C.shuffle is None else 16, tl.int64)
    total = tl.sum(acc, 2)
    store_tile(total, batch, rows[:, None], n_start, M, N, y, strides, epilogue, 1, of_a * of_b, preloaded, residual)


def _is_one_dense_row(call: Call) -> bool:
    """Other sizes and strides may change with every call, and each would then need a binary."""
    m, _, k = call.sizes
    return m == call.problem.batch == call.y.strides[1] == 1 and call.x.strides == call.w.strides == (k, 1)


def _fixed(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return like(argument, map(_fixed, argument))
    return tl.constexpr(argument) if type(argument) is int else argument


def describe(
    call: Call, *, block_m: int = 1, block_n: int = 2, block_k: int = 1024, warps: int = 4,
    pdl: int = 0, fixed: int = 0, **amd: int,
) -> Launch:  # fmt: skip
    has_plain_rows = call.w.strides[1] == 1 and not call.problem.preshuffled
    if call.launches.pdl is not None:
        pdl = call.launches.pdl and call.device.has_hopper_features and has_plain_rows
    if pdl and not call.device.has_hopper_features:
        raise Declined("pdl needs an NVIDIA GPU of sm90 or later")
    if pdl and not has_plain_rows:
        raise Declined("pdl needs row-major weights")
    if must_decode(call):
        raise Declined("gemv reads only values that the device can convert")
    if gates := gates_plainly(call):
        block_n = max(block_n, 2)
    if block_m * block_n * block_k > _MAX_PRODUCTS_PER_THREAD * call.device.lanes * warps:
        raise Declined("the tile is too large for this many warps")
    tiles = call.problem.tiles(block_m, block_n)
    block = block_m, block_n, block_k
    launch = product_launch(_gemv, call, (tiles, 1), block, warps, 1, 0, amd, gates=gates, reads_once=True)
    launch.constants.update(RUN=16 // call.x.dtype.itemsize, PDL=bool(pdl), IS_FLAT=call.problem.m <= block_m)
    if fixed and _is_one_dense_row(call):
        launch.arguments.update({name: _fixed(launch.arguments[name]) for name in ("M", "N", "K", "strides")})
    if pdl:
        launch.options.update(launch_pdl=True)
    if call.device.is_nvidia:
        # Given no limit, the assembler sets a low one, and keeps to it by waiting for a load before it issues the next.
        launch.options.update(maxnreg=min(255, _REGISTERS // (call.device.lanes * warps)))
    return launch
