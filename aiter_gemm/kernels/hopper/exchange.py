"""How the parts of K meet in a cluster's shared memory, which takes no round trip to the cache.

Each warp's 16 rows of a tile belong to one of the blocks. The others send their sums there, into the stages, for
which a block with just one job has no more use. The owner adds them in order. `C` is a `config.Config`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import producer, ptx
from .stores import strip_indices, warp_numbers


@gluon.constexpr_function
def _each_quad(count: int, lines: list[str]) -> str:
    """A thread moves four sums at a time, beside those of the next lane, if the argument after the address says so."""
    return (
        "{ .reg .pred p; .reg .b32 at, barrier; mov.u32 at, %laneid;"
        f" mad.lo.u32 at, at, 16, ${2 * count}; setp.ne.u32 p, ${3 * count}, 0; {' '.join(lines)} }}"
    )


@gluon.constexpr_function
def _sending(count: int) -> str:
    owner = f"${5 * count}"
    lines = [f"@!p bra sent; mapa.shared::cluster.u32 at, at, {owner};"]
    lines.append(f"mapa.shared::cluster.u32 barrier, ${4 * count}, {owner};")
    for first in range(0, count, 4):
        sums = ", ".join(f"${count + first + each}" for each in range(4))
        lines.append(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
            f" [at + {128 * first}], {{{sums}}}, [barrier];"
        )
    return _each_quad(count, [*lines, "sent:"])  # type: ignore[no-any-return]


@gluon.constexpr_function
def _receiving(count: int) -> str:
    lines = [f"mov.f32 ${each}, ${count + each};" for each in range(count)]
    for first in range(0, count, 4):
        sums = ", ".join(f"${first + each}" for each in range(4))
        lines.append(f"@p ld.shared.v4.f32 {{{sums}}}, [at + {128 * first}];")
    return _each_quad(count, lines)  # type: ignore[no-any-return]


@gluon.constexpr_function
def _registers(count: int, others: int) -> str:
    return ",".join(["=f"] * count + ["f"] * count + ["r"] * (others * count) + ["~{memory}"])


@gluon.jit
def meet(C: gl.constexpr) -> None:
    """Every role calls this, once it has no more use for the stages."""
    if C.in_cluster:
        ptx.meet_cluster()


@gluon.jit
def _place(warp: gl.tensor, part: gl.tensor, STRIP: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Where a part's sums lie in the owner's memory. Its own stay in its registers."""
    slot = warp // C.split * (C.split - 1) + part - (part > warp % C.split).to(gl.int32)
    return ptx.own_memory(C.own_bytes) + 64 * (slot * C.block_n + STRIP * C.strip)


@gluon.jit
def exchanged(strips: gl.tuple, height: gl.tensor, SLAB: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """Which of the slab's first `height` rows are this block's, and for those the whole sums."""
    COUNT: gl.constexpr = C.strip // 2
    rank, rows = gl.program_id(0) % C.split, strip_indices(strips, 0, 0, C)[0]
    warp, has_rows = 4 * SLAB + (rows >> 4), rows & -16 < height
    is_own = has_rows & (warp % C.split == rank)
    for at in gl.static_range(len(strips)):
        arguments = _place(warp, rank, at, C), (has_rows & ~is_own).to(gl.int32), producer.received(SLAB)
        gl.inline_asm_elementwise(
            _sending(COUNT), _registers(COUNT, 4), (strips[at],) + arguments + (warp % C.split,),  # noqa: RUF005
            gl.float32, False, COUNT,
        )  # fmt: skip
    warps = warp_numbers()
    waits = (16 * warps < height) & ((4 * SLAB + warps) % C.split == rank)
    ptx.expect(producer.received(SLAB), gl.where(waits, 64 * C.block_n * (C.split - 1), 0))
    ptx.wait(producer.received(SLAB), 0)  # With a barrier for each warp, the loop over K loses its uniform registers.
    totals = ()
    for at in gl.static_range(len(strips)):
        for part in gl.static_range(gl.constexpr(C.split)):
            sums = gl.inline_asm_elementwise(
                _receiving(COUNT), _registers(COUNT, 2),
                (strips[at], _place(warp, part, at, C), (is_own & (rank != part)).to(gl.int32)),
                gl.float32, False, COUNT,
            )  # fmt: skip
            total = total + sums if part else sums  # type: ignore[has-type]  # noqa: F821
        totals += (total,)  # type: ignore[assignment]
    return is_own, totals
