"""`y = x @ w.T` on NVIDIA Hopper, in Gluon, for tiles of 64 rows or more. `producer` says how."""

import math

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.call import Call
from ...core.epilogue import Epilogue
from ...core.errors import Declined
from ...core.scratch import MAX_COUNTERS
from ..launching.launch import Descriptor, Launch
from ..shared.arguments import product_launch
from ..shared.epilogue import load_scale, preload, store_result
from ..shared.reduction import reduce_strips, reduction_for
from . import exchange, jobs, producer, ptx
from .config import Config, boxes, configured, fitted, reads_once, shuffled_boxes
from .consumer import first_cursors, sum_slabs
from .residuals import load_residuals, prefetch_residual
from .stores import of_result, slab_results, store_slab, strip_indices, strip_scales, wait_until_read

_MOST_IN_CLUSTER = 8
_STEPS_TO_ADD_A_PART = 3  # about as many take as long


@gluon.jit
def _head_start(sizes: jobs.Sizes, C: gl.constexpr) -> gl.tensor:
    """How many steps are fetched before the warps have roles, which takes them a microsecond."""
    first, end = jobs.steps_of(jobs.first_job(sizes, C), sizes, C)
    return min(end - first, min(C.stages - 1, 2 // C.halves)) if C.pair == 1 else 0


@gluon.jit
def _descriptor(NUMBER: gl.constexpr) -> gl.tensor:
    return ptx.given_descriptor("_hopper", 5 * NUMBER)


@gluon.jit
def _fetch_steps(
    m_start: gl.tensor, n_start: gl.tensor, first: gl.tensor, end: gl.tensor, stage: gl.tensor, phase: gl.tensor,
    sizes: jobs.Sizes, ARE_FREE: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    M, N = sizes.m, sizes.n
    x, w = (_descriptor(0), _descriptor(2)), (_descriptor(1), _descriptor(3))
    extent = max(min(M - m_start, C.block_m), 0), gl.to_tensor(C.width) if C.is_shuffled else min(N - n_start, C.width)
    return producer.fetch_operands(
        x,
        w,
        ptx.cache_policy(sizes.reads_once),
        m_start,
        n_start,
        N,
        extent,
        first,
        end,
        stage,
        phase,
        C,
        True,
        ARE_FREE,
    )


@gluon.jit
def _fetch_first_steps(sizes: jobs.Sizes, C: gl.constexpr) -> None:
    if ptx.thread() < 32:
        job, zero = jobs.first_job(sizes, C), gl.to_tensor(0)
        m_start, n_start = jobs.corner(job, sizes, C)
        first = jobs.steps_of(job, sizes, C)[0]
        _fetch_steps(m_start, n_start, first, first + _head_start(sizes, C), zero, zero, sizes, True, C)


@gluon.jit
def _fetch_operands(sizes: jobs.Sizes, residual: gl.tuple, C: gl.constexpr) -> None:
    producer.meet_partner(C)
    stage, phase, first_job = _head_start(sizes, C), 0, jobs.first_job(sizes, C)
    for job in range(first_job, sizes.jobs, gl.num_programs(0)):
        m_start, n_start = jobs.corner(job, sizes, C)
        first, end = jobs.steps_of(job, sizes, C)
        first += gl.where(job == first_job, stage, 0)
        stage, phase = _fetch_steps(m_start, n_start, first, end, stage, phase, sizes, False, C)
        if len(residual):
            prefetch_residual(residual, m_start, n_start, sizes.m, sizes.n, C)
    producer.outlast_partner(stage, phase, C)
    exchange.meet(C)


@gluon.jit
def _fetch_scales(
    scale_a: gl.tensor, scale_b: gl.tensor, strides: gl.tuple, factors: gl.tuple, sizes: jobs.Sizes,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    producer.meet_partner(C)
    if A is not None:
        slot, phase = 0, 0
        for job in range(jobs.first_job(sizes, C), sizes.jobs, gl.num_programs(0)):
            m_start, n_start = jobs.corner(job, sizes, C)
            first, end = jobs.steps_of(job, sizes, C)
            slot, phase = producer.fetch_scales(
                scale_a, scale_b, strides, m_start, n_start, sizes, first, end, factors, slot, phase, A, B, C
            )
    exchange.meet(C)


@gluon.jit
def _stand_by(C: gl.constexpr) -> None:
    """Warps come in fours, and a cluster would wait for ever for one that had no role."""
    producer.meet_partner(C)
    exchange.meet(C)


@gluon.jit
def _reduced(
    strips: gl.tuple, parts: gl.tuple, inside: gl.tensor, pointers: gl.tuple, C: gl.constexpr, R: gl.constexpr
) -> gl.tuple:
    """Each eight columns of a partial lie together, so that a warp moves whole lines of the cache."""
    rows, columns = strip_indices(strips, 0, 0, C)
    partials = pointers[2] + parts[1] * (64 * C.block_n) + ((columns // 8 * 64 + rows) * 8 + columns % 8)
    return reduce_strips(strips, partials, pointers[3] + parts[0], parts[2], parts[3], inside, R)


@gluon.jit
def _finish_slab(
    strips: gl.tuple, job: gl.tensor, m_start: gl.tensor, n_start: gl.tensor, y: gl.tensor, epilogue: gl.tuple,
    residuals: gl.tuple, pointers: gl.tuple, strides: gl.tuple, sizes: jobs.Sizes, SLAB: gl.constexpr,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    M, N, is_last = sizes.m, sizes.n, True
    m, n = strip_indices(strips, m_start, n_start, C)
    of_a, preloaded = load_scale(pointers[0], m, M, strides.a_m, A), preload(epilogue)
    if C.split > 1:  # The wait for the other parts hides these loads.
        scales = strip_scales(of_a, pointers[1], n, N, strides.b_n, B, C)
    if C.in_cluster:
        is_own, strips = exchange.exchanged(strips, M - m_start, SLAB, C)
        m = gl.where(is_own, m, M)
    elif C.split > 1:
        is_last, strips = _reduced(strips, jobs.parts_of(job, sizes, SLAB, C), m < M, pointers, C, R)
    elif C.streams:
        parts = jobs.parts_of(job, sizes, SLAB, C)
        if parts[3] > 1:
            wait_until_read()
            is_last, strips = _reduced(strips, parts, m < M, pointers, C, R)
    if is_last:
        if C.split == 1:
            scales = strip_scales(of_a, pointers[1], n, N, strides.b_n, B, C)
        if C.is_direct:
            for at in gl.static_range(C.width // C.strip):
                sums, scale = of_result(strips, at, C), of_result(scales, at, C)
                residual = residuals[at] if C.holds_residual else None
                store_result(sums, 0, m, n + at * C.strip, M, N, y, strides, epilogue, scale, preloaded, residual)
        elif epilogue.addend.to(gl.int64) == y.to(gl.int64) if C.adds_in_place else False:
            store_slab(strips, _descriptor(4), m_start, n_start, SLAB, True, C)
        else:
            results = slab_results(strips, 0, m, n, M, N, epilogue, C, scales, preloaded, residuals)
            store_slab(results, _descriptor(4), m_start, n_start, SLAB, False, C)


@gluon.jit
def _multiply(
    factors: gl.tuple, y: gl.tensor, epilogue: gl.tuple, pointers: gl.tuple, strides: gl.tuple, sizes: jobs.Sizes,
    GROUP: gl.constexpr, A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    OWN: gl.constexpr = C.slabs // C.groups
    producer.meet_partner(C)
    cursors = first_cursors(GROUP, C)
    for job in range(jobs.first_job(sizes, C), sizes.jobs, gl.num_programs(0)):
        first, end = jobs.steps_of(job, sizes, C)
        m_start, n_start = producer.corner(cursors[0], cursors[1], C)
        residuals = load_residuals(epilogue, m_start + 64 * GROUP, n_start, sizes.m, sizes.n, C)
        acc, cursors = sum_slabs(end - first, factors, cursors, GROUP, C)
        exchange.meet(C)
        for slab in gl.static_range(GROUP * OWN, (GROUP + 1) * OWN):
            _finish_slab(
                acc[slab % OWN], job, m_start + 64 * slab, n_start, y, epilogue, residuals, pointers, strides, sizes,
                slab, A, B, C, R,
            )  # fmt: skip
    wait_until_read()


@gluon.jit(do_not_specialize=["M", "job_count", "group_m", "streamed", "share", "reads_once"])
def _hopper(
    x: gl.tensor, w: gl.tensor, x_end: gl.tensor, w_end: gl.tensor, y_descriptor: gl.tensor, y: gl.tensor,
    epilogue: gl.tuple, scale_a: gl.tensor, scale_b: gl.tensor, workspace: gl.tensor, counters: gl.tensor,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, job_count: gl.tensor, group_m: gl.tensor,
    streamed: gl.tensor, share: gl.tensor, reads_once: gl.tensor,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    """`N` counts the result's columns."""
    for number in gl.static_range(4 if C.is_direct else 5):
        ptx.prefetch(_descriptor(number))
    factors, sizes = producer.set_up(C), jobs.Sizes(M, N, K, group_m, job_count, streamed, share, reads_once)
    if C.pair == 1:
        _fetch_first_steps(sizes, C)
    pointers = scale_a, scale_b, workspace, counters
    PREFETCHES: gl.constexpr = epilogue.residual is not None and not C.holds_residual
    residual = (epilogue.residual, epilogue.residual_m, epilogue.residual_n) if PREFETCHES else ()
    HELPERS: gl.constexpr = C.helper_registers
    if C.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (factors, y, epilogue, pointers, strides, sizes, 0, A, B, C, R)),
                (_fetch_scales, (scale_a, scale_b, strides, factors, sizes, A, B, C)),
                (_fetch_operands, (sizes, residual, C)),
                (_stand_by, (C,)),
            ],
            [2, 1, 1], [HELPERS, HELPERS, HELPERS],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_multiply, (factors, y, epilogue, pointers, strides, sizes, 0, A, B, C, R)),
                (_multiply, (factors, y, epilogue, pointers, strides, sizes, 1, A, B, C, R)),
                (_fetch_scales, (scale_a, scale_b, strides, factors, sizes, A, B, C)),
                (_fetch_operands, (sizes, residual, C)),
                (_stand_by, (C,)),
            ],
            [4, 2, 1, 1], [252 - HELPERS // 2, HELPERS, HELPERS, HELPERS],
        )  # fmt: skip


def describe(
    call: Call, *, block_m: int = 128, block_n: int = 128, block_k: int = 128, group_m: int = 8, split: int = 1,
    cluster: int = 0, stream_k: int = 0, multicast: int = 0, no_turns: int = 0, stages: int = 16,
) -> Launch:  # fmt: skip
    m, n, k = call.sizes
    if stream_k and split > 1:
        raise Declined("stream_k needs no split")
    steps = triton.cdiv(k, block_k)
    split = min(split, steps)
    config = configured(call, (block_m, block_n, block_k), multicast, split)
    config = config._replace(
        takes_turns=config.takes_turns and not no_turns, in_cluster=bool(cluster) and split > 1,
        streams=bool(stream_k), adds_in_place=_only_adds(call),
    )  # fmt: skip
    config = fitted(config, call.y.dtype.itemsize, stages)
    height, pair, columns = block_m * config.pair, config.pair, n >> config.is_gated
    tiles = call.problem.tiles(height, block_n)
    if not (room := call.launches.blocks(config.residents * call.device.cu_num) // pair):
        raise Declined("hopper needs two blocks for multicast, and set_num_sms allows one")
    count, blocks, streamed, share = tiles * split, min(tiles * split, room), None, None
    in_parts, parts = (tiles, count) if split > 1 else (0, 0)
    if config.in_cluster:
        _check_cluster(call, config, count)
        blocks, in_parts, parts = count, 0, 0
    elif stream_k:
        in_parts = streamed = tiles % room
        if room * steps >= 2**30:
            raise Declined("K is too long for stream_k")
        share = min(steps, max(triton.cdiv(streamed * steps, room), math.isqrt(_STEPS_TO_ADD_A_PART * steps)))
        sharers = triton.cdiv(streamed * steps, share)
        blocks = room if tiles >= room else sharers
        count, parts = 2 * blocks + tiles - streamed, max(sharers + streamed, 1)
    if in_parts * pair * config.slabs > MAX_COUNTERS:
        raise Declined(f"the partial sums of {in_parts} tiles do not fit in the workspace")
    plain = call._replace(problem=call.problem._replace(preshuffled=False))
    grid, partials = (max(in_parts, 1), split), parts * height * block_n
    launch = product_launch(_hopper, plain, grid, (64, 64, 128), 4, 1, 1, {}, partials=partials, gates=True)
    launch.arguments.update(
        _descriptors(call, config),
        N=columns, job_count=count * pair, group_m=min(group_m, triton.cdiv(m, height)), streamed=streamed, share=share,
        reads_once=reads_once(call, block_m),
    )  # fmt: skip
    if not (config.is_direct or config.adds_in_place):
        launch.arguments.update(y=None)
    launch.constants.update(R=reduction_for(call.device, 64 * block_n, 4, 4 if stream_k else split), C=config)
    cluster = split if config.in_cluster else pair
    return launch._replace(grid=(blocks * pair, 1), options=config.options, cluster=cluster, own_bytes=config.own_bytes)


def _descriptors(call: Call, config: Config) -> dict[str, Descriptor | None]:
    m, n, k = call.sizes
    columns, height = n >> config.is_gated, min(config.width, config.block_n // config.pair)
    x, x_end = (boxes("operands.x", call.x, 1, (m, k), each) for each in (64, m % 64 or 64))
    if config.is_shuffled:
        w = w_end = shuffled_boxes("operands.w", call.w, (n, k), config)
    else:
        w, w_end = (boxes("operands.w", call.w, 1, (n, k), each) for each in (height, columns % height or height))
    y = None if config.is_direct else boxes("y", call.y, 1, (m, columns), 16, config.strip)
    return {"x": x, "w": w, "x_end": x_end, "w_end": w_end, "y_descriptor": y}


def _only_adds(call: Call) -> bool:
    """Whether nothing follows the loop but to add an fp32 matrix that lies as the result does."""
    is_scaled_later = not call.problem.blocks and any(call.scales)
    return call.epilogue == Epilogue(addend=call.y) and call.problem.outdtype == "fp32" and not is_scaled_later


def _check_cluster(call: Call, config: Config, blocks: int) -> None:
    if config.split > _MOST_IN_CLUSTER:
        raise Declined(f"a cluster has at most {_MOST_IN_CLUSTER} blocks")
    if call.launches.blocks(blocks) < blocks or blocks >= 2**22:
        raise Declined("a cluster needs a block for each tile and part of K")
    slots = triton.cdiv(4 * config.slabs, config.split) * (config.split - 1)
    if 64 * config.block_n * slots > config.stages * config.stage_bytes:
        raise Declined("the parts' sums do not fit in the stages")
