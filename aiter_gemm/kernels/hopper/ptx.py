"""Hopper's barriers, clusters and TMA loads for Gluon kernels, as inline PTX on plain addresses.

Gluon's own forms cannot reach another block of a cluster, take only tiles that are powers of two, and make all of a
role's warps meet around each use of a barrier. The memory for these lies above the compiler's, where
`Launch.own_bytes` puts it, so the compiler neither orders accesses to it nor reuses it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _registers(count: int, first: str = "=r") -> str:
    return ",".join([first, *"r" * count, "~{memory}"])


@gluon.jit
def run(TEXT: gl.constexpr, arguments: gl.tuple) -> gl.tensor:
    """Every thread runs `TEXT`, with 32-bit `arguments` from $1 on."""
    return gl.inline_asm_elementwise(TEXT, _registers(len(arguments)), arguments, gl.int32, False, 1)


@gluon.jit
def _value(TEXT: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, True, 1)


@gluon.jit
def thread() -> gl.tensor:
    """Within the block. Triton takes a scalar to be the same in all threads, so only PTX may be under an `if` on this.

    It is not for use within a role, where the assembler would then give up its uniform registers.
    """
    return _value("mov.u32 $0, %tid.x;")


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """Shows the assembler that it is the same in the whole warp, and keeps it from being worked out again."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def rank() -> gl.tensor:
    """Of the block within its cluster."""
    return _value("mov.u32 $0, %cluster_ctarank;")


@gluon.jit
def own_memory(BYTES: gl.constexpr) -> gl.tensor:
    """Its address, a multiple of 1024."""
    return _value("mov.u32 $0, global_smem;") + _value("mov.u32 $0, %dynamic_smem_size;") - BYTES


@gluon.constexpr_function
def _initialising(count: int, arrivals: int) -> str:
    each = " ".join(f"mbarrier.init.shared::cta.b64 [$1 + {8 * at}], {arrivals};" for at in range(count))
    return f"{{ .reg .pred p; elect.sync _|p, -1; @!p bra made; {each} made: }}"


@gluon.jit
def init_barriers(first: gl.tensor, COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> None:
    """By one warp."""
    run(_initialising(COUNT, ARRIVALS), (first,))


@gluon.jit
def retire_barriers(first: gl.tensor, COUNT: gl.constexpr) -> None:
    """By the warp that will make them again, once nobody waits for them."""
    run(
        "{ .reg .pred p; setp.lt.u32 p, $2, $3; @p mbarrier.inval.shared::cta.b64 [$1]; bar.warp.sync -1; }",
        (first + 8 * thread(), thread(), gl.to_tensor(COUNT)),
    )


@gluon.jit
def publish_barriers() -> None:
    """To TMA, and to the cluster."""
    run("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta; bar.warp.sync -1;", ())


@gluon.jit
def wait(barrier: gl.tensor, phase: gl.tensor) -> None:
    run(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra again; }",
        (barrier, phase),
    )


@gluon.jit
def arrive(barrier: gl.tensor, BLOCKS: gl.constexpr = 1, is_wanted: gl.tensor = True) -> None:
    """Once for each warp, at this barrier in each of a cluster's `BLOCKS`."""
    lane = _value("mov.u32 $0, %laneid;")
    if BLOCKS == 1:
        run(
            "{ .reg .pred p; setp.lt.u32 p, $2, $3; @p mbarrier.arrive.shared::cta.b64 _, [$1]; }",
            (barrier, lane, gl.where(is_wanted, 1, 0)),
        )
    else:
        run(
            "{ .reg .pred p; .reg .b32 there; setp.lt.u32 p, $2, $3; mapa.shared::cluster.u32 there, $1, $4;"
            " @p mbarrier.arrive.shared::cluster.b64 _, [there]; }",
            (barrier, lane, gl.where(is_wanted, BLOCKS, 0), lane & BLOCKS - 1),
        )


@gluon.jit
def sync_warp() -> None:
    run("bar.warp.sync -1;", ())


@gluon.jit
def expect(barrier: gl.tensor, size: gl.tensor) -> None:
    """Arrives once for each warp, and makes the phase wait for `size` more bytes."""
    run(
        "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; }",
        (barrier, size),
    )


@gluon.jit
def load_word(address: gl.tensor) -> gl.tensor:
    return run("ld.shared.b32 $0, [$1];", (address,))


@gluon.jit
def store_word(address: gl.tensor, value: gl.tensor) -> None:
    run("st.shared.b32 [$1], $2;", (address, value))


@gluon.jit
def meet_cluster() -> None:
    """After this the other blocks' barriers can be used. Every warp calls it, once its own block's are made."""
    run("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", ())


@gluon.constexpr_function
def _parameter_address(kernel: str, position: int) -> str:
    return f"{{ .reg .b64 a; mov.b64 a, {kernel}_param_{position}; cvta.param.u64 $0, a; }}"


@gluon.jit
def given_descriptor(KERNEL: gl.constexpr, POSITION: gl.constexpr) -> gl.tensor:
    """The address of a descriptor among the kernel's parameters. Each takes five: itself, its sizes and its strides."""
    return gl.inline_asm_elementwise(_parameter_address(KERNEL, POSITION), "=l", [], gl.int64, True, 1)


@gluon.jit
def prefetch(descriptor: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.tensormap [$1];", "=r,l", [descriptor], gl.int32, False, 1)


@gluon.constexpr_function
def _describing(element_bytes: int, height: int) -> str:
    fields = [
        ("global_address", "b64", "$2"), ("rank", "b32", "1"), ("elemtype", "b32", element_bytes // 2),
        ("global_dim", "b32", "0, $4"), ("global_dim", "b32", "1, $5"), ("global_stride", "b64", "0, $6"),
        ("box_dim", "b32", f"0, {128 // element_bytes}"), ("box_dim", "b32", f"1, {height}"),
        ("element_stride", "b32", "0, 1"), ("element_stride", "b32", "1, 1"),
        ("interleave_layout", "b32", "0"), ("swizzle_mode", "b32", "3"), ("fill_mode", "b32", "0"),
    ]  # fmt: skip
    setting = " ".join(
        f"@p tensormap.replace.tile.{name}.shared::cta.b1024.{kind} [$3], {value};" for name, kind, value in fields
    )
    return (
        "{ .reg .pred p; .reg .b32 lane, word; mov.u32 lane, %laneid; mad.lo.u32 word, lane, 4, $3;"
        f" st.shared.b32 [word], 0; bar.warp.sync -1; setp.eq.u32 p, lane, 0; {setting} bar.warp.sync -1;"
        " tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [$1], [$3], 128;"
        " fence.proxy.tensormap::generic.acquire.gpu [$1], 128;"
        " cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; }"
    )


@gluon.jit
def describe(
    descriptor: gl.tensor, draft: gl.tensor, values: gl.tensor, rows: gl.tensor, columns: gl.tensor, stride: gl.tensor,
    HEIGHT: gl.constexpr,
) -> None:  # fmt: skip
    """A warp writes the descriptor of a row-major matrix to global memory, by way of 128 shared bytes at `draft`."""
    SIZE: gl.constexpr = values.dtype.element_ty.primitive_bitwidth // 8
    arguments = descriptor, values.to(gl.int64), draft, columns, rows, gl.to_tensor(stride).to(gl.int64) * SIZE
    gl.inline_asm_elementwise(_describing(SIZE, HEIGHT), "=r,l,l,r,r,r,l,~{memory}", arguments, gl.int32, False, 1)


@gluon.jit
def cache_policy(is_read_once: gl.tensor) -> gl.tensor:
    """For fetches. If weights are the first to leave L2, code and activations are still there for the next kernel."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b64 once, often; setp.ne.u32 p, $1, 0; createpolicy.fractional.L2::evict_first.b64 once;"
        " createpolicy.fractional.L2::evict_normal.b64 often; selp.b64 $0, once, often, p; }",
        "=l,r", [gl.to_tensor(is_read_once).to(gl.int32)], gl.int64, True, 1,
    )  # fmt: skip


@gluon.constexpr_function
def _fetching(axes: int, for_both: bool, has_policy: bool) -> str:
    kind, mask = (".multicast::cluster", ", both") if for_both else ("", "")
    hint, policy = (".L2::cache_hint", ", $5") if has_policy else ("", "")
    return (
        "{ .reg .pred p; .reg .b16 both; mov.b16 both, 3; elect.sync _|p, -1; and.pred p, p, $2;"
        f" @p cp.async.bulk.tensor.{axes}d.shared::cluster.global.mbarrier::complete_tx::bytes{kind}{hint}"
        f" [$3], [$1, {{{', '.join(f'${5 + axes - each}' for each in range(axes))}}}], [$4]{mask}{policy}; }}"
    )


@gluon.jit
def _or_unused(policy: gl.tensor) -> gl.tensor:
    return gl.to_tensor(0).to(gl.int64) if policy is None else policy


@gluon.jit
def fetch_at(
    descriptor: gl.tensor, indices: gl.tuple, target: gl.tensor, barrier: gl.tensor, FOR_BOTH: gl.constexpr,
    is_wanted: gl.tensor = True, policy: gl.tensor = None,
) -> None:  # fmt: skip
    """A warp fetches a box, for its own block or to the same place in both blocks of a pair."""
    gl.inline_asm_elementwise(
        _fetching(len(indices), FOR_BOTH, policy is not None), _registers(len(indices), "=r,l,b,r,r,l"),
        (descriptor, is_wanted, target, barrier, _or_unused(policy)) + indices, gl.int32, False, 1,  # noqa: RUF005
    )  # fmt: skip


@gluon.jit
def fetch(
    descriptor: gl.tensor, row: gl.tensor, column: gl.tensor, target: gl.tensor, barrier: gl.tensor,
    FOR_BOTH: gl.constexpr, is_wanted: gl.tensor = True, policy: gl.tensor = None,
) -> None:  # fmt: skip
    """From a matrix."""
    fetch_at(descriptor, (row, column), target, barrier, FOR_BOTH, is_wanted, policy)


@gluon.constexpr_function
def _fetching_bytes(has_policy: bool) -> str:
    hint, policy = (".L2::cache_hint", ", $5") if has_policy else ("", "")
    return (
        "{ .reg .pred p; elect.sync _|p, -1;"
        f" @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes{hint} [$1], [$2], $3, [$4]{policy}; }}"
    )


@gluon.jit
def fetch_bytes(
    source: gl.tensor, target: gl.tensor, size: gl.tensor, barrier: gl.tensor, policy: gl.tensor = None
) -> None:
    """A warp fetches a run of memory, which needs no descriptor. Its addresses and size are multiples of 16."""
    arguments = target, source, size, barrier, _or_unused(policy)
    gl.inline_asm_elementwise(
        _fetching_bytes(policy is not None), "=r,r,l,r,r,l,~{memory}", arguments, gl.int32, False, 1
    )
