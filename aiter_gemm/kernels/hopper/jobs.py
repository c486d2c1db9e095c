"""The dense kernel's jobs: each is a tile and some steps of K. A block takes every job that is a grid apart.

With a split, each tile is that many jobs. With stream-K, the steps of the tiles that would leave a wave part empty
are laid end to end, and each block gets an equal share. A share touches at most two tiles, which are the block's
first two jobs. Whole tiles follow.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.tiles import grouped_tile


class Sizes(NamedTuple):
    """Two blocks of a pair, and their tiles, count as one."""

    m: gl.tensor
    n: gl.tensor
    k: gl.tensor
    group_m: gl.tensor
    jobs: gl.tensor
    streamed: gl.tensor  # tiles
    share: gl.tensor  # of their steps, for each block
    reads_once: gl.tensor


@gluon.jit
def _share(sizes: Sizes, C: gl.constexpr) -> gl.tuple:
    """A tile's steps, and where this block's share begins and ends."""
    steps, begin = gl.cdiv(sizes.k, C.block_k), gl.program_id(0) // C.pair * sizes.share
    return steps, begin, min(begin + sizes.share, sizes.streamed * steps)


@gluon.jit
def first_job(sizes: Sizes, C: gl.constexpr) -> gl.tensor:
    job = gl.program_id(0)
    if C.streams:
        steps, begin, end = _share(sizes, C)
        job += gl.where(begin < end, 1 + begin // steps - (end - 1) // steps, 2) * gl.num_programs(0)
    return job


@gluon.jit
def _tile(job: gl.tensor, sizes: Sizes, C: gl.constexpr) -> gl.tensor:
    """The jobs of a pair, or of a split tile, are neighbours."""
    tile = job // (C.pair * C.split)
    if C.streams:
        steps, begin, _ = _share(sizes, C)
        whole = tile - 2 * gl.num_programs(0) // C.pair
        tile = gl.where(whole < 0, begin // steps + (job < gl.num_programs(0)).to(gl.int32), sizes.streamed + whole)
    return tile


@gluon.jit
def corner(job: gl.tensor, sizes: Sizes, C: gl.constexpr) -> gl.tuple:
    """A job's first row and column."""
    M, N, group_m = sizes.m, sizes.n, sizes.group_m
    HEIGHT: gl.constexpr = C.block_m * C.pair
    tile, m_tiles = _tile(job, sizes, C), gl.cdiv(M, HEIGHT)
    m_tile, n_tile = tile & m_tiles - 1, tile >> m_tiles - 1
    if m_tiles > 2:  # Small products are spared its divisions.
        m_tile, n_tile = grouped_tile(tile, m_tiles, gl.cdiv(N, C.width), group_m)
    return m_tile * HEIGHT + job % 2 * (HEIGHT - C.block_m), n_tile * C.width


@gluon.jit
def steps_of(job: gl.tensor, sizes: Sizes, C: gl.constexpr) -> gl.tuple:
    if C.streams:
        steps, begin, end = _share(sizes, C)
        is_shared, before = job < 2 * gl.num_programs(0), _tile(job, sizes, C) * steps
        first = gl.where(is_shared, max(begin - before, 0), 0)
        end = gl.where(is_shared, min(end - before, steps), steps)
    else:
        steps, part = gl.cdiv(sizes.k, C.block_k), job % C.split
        first, end = steps * part // C.split, steps * (part + 1) // C.split
    return first, end


@gluon.jit
def parts_of(job: gl.tensor, sizes: Sizes, SLAB: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """The number of a slab's counter and of its first partial sum, this job's part, and how many there are."""
    tile, UNITS = _tile(job, sizes, C), C.pair * C.slabs
    unit = job % C.pair * C.slabs + SLAB
    if C.streams:
        steps, share = gl.cdiv(sizes.k, C.block_k), sizes.share
        first_block = tile * steps // share
        parts = gl.where(tile < sizes.streamed, ((tile + 1) * steps - 1) // share - first_block + 1, 1)
        earlier, part = first_block + tile, gl.program_id(0) // C.pair - first_block
    else:
        earlier, part, parts = tile * C.split, job % C.split, C.split
    return tile * UNITS + unit, earlier * UNITS + unit * parts, part, parts
