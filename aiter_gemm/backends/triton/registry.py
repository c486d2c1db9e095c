"""Every product kernel as one record. Reading these imports neither Triton nor a kernel."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ...core.backend import Parameters
from ...core.call import Call, step_of
from ...core.problem import BY_ENDS, BY_IDS, GROUPED, MASKED, Problem, Solution
from ...formats import format_of
from .configs import amd, awq, dense, grouped, hopper, lowbit, nvidia
from .configs.common import Params, solution_of
from .cost.choice import ranked
from .modules import kernels
from .steps import STEPS

if TYPE_CHECKING:
    from ...kernels.launching.launch import Launch

Configs = Callable[[Call], Iterable[Params]]


class Trial(NamedTuple):
    """A product that a kernel must get exactly right before its first use; see `trials`."""

    problem: Problem
    params: Params


class Kernel(NamedTuple):
    name: str  # in tables
    module: str  # in `aiter_gemm.kernels`. Its `describe(call, **params)` gives a `Launch`, or raises `Declined`.
    operations: tuple[str, ...]  # "gemm", those of `GROUPED`, or a packed format's name; see `operation_of`
    parameters: Parameters
    defaults: Configs  # for a call with no table row, best first
    nvidia_candidates: Configs  # for the tuner
    amd_candidates: Configs | None = None
    trial: Trial | None = None  # A Gluon kernel has one, as Gluon changes with each release. It runs only on sm90.

    def describe(self, call: Call, **params: int) -> "Launch":
        return kernels(self.module).describe(call, **params)


_FLAG, _TILE_SIDES = (0, 1), (16, 32, 64, 128, 256)
_PIPELINE: Parameters = {"warps": (1, 2, 4, 8), "stages": range(1, 17)}
_AMD_OPTIONS: Parameters = {
    "mfma": (16, 32),  # the matrix instruction's height and width
    "kpack": (1, 2),  # matrix instructions fed by one read of shared memory
    "waves": range(1, 9),  # that the compiler should fit into one SIMD's registers
}
_MAINLOOP: Parameters = {
    **_PIPELINE,
    **_AMD_OPTIONS,
    "tma": _FLAG,
    "xcds": range(1, 9),  # AMD's chiplets to group neighbouring tiles on
    "gather": _FLAG,  # how shuffled weights are read; see `kernels.shared.mainloop`
}
# Ragged, with more than one tile, and more steps than stages.
_BLOCK_SCALED = Problem(200, 384, 1536, "e4m3fn", "e4m3fn", scale="1x128/128x128")
_AWQ = Problem(5, 384, 1536, "fp16", "int4", "fp16", scale="none/1x128", op="awq")
_LOW_BIT = _AWQ._replace(op="lowbit")
_OF_LOW_BITS = "lowbit", f"lowbit {BY_ENDS}"

# Within an operation, the earlier kernel's defaults are preferred. The last default of all should suit any call.
_KERNELS = (
    Kernel(
        "hopper", "hopper.dense", ("gemm",),
        {
            "block_m": (64, 128, 256),
            "block_n": range(16, 257, 16),
            "block_k": (64, 128),
            "group_m": range(1, 65),  # see `grouped_tile`
            "split": range(1, 17),
            "cluster": _FLAG,  # The parts of K, at most 8, meet in a cluster's shared memory.
            "stream_k": _FLAG,  # The tiles that would leave a wave part empty are cut along K, and shared out evenly.
            "multicast": _FLAG,  # Pairs of blocks share the fetching of w.
            "no_turns": _FLAG,  # The two groups of warps are not made to alternate at the matrix units.
            "stages": range(2, 17),
        },
        hopper.defaults, hopper.candidates, trial=Trial(_BLOCK_SCALED._replace(bias=True), {"multicast": 1}),
    ),
    Kernel(
        "gemv", "portable.gemv", ("gemm",),
        {
            "block_m": (1, 2, 4, 8),
            "block_n": (1, 2, 4, 8, 16),
            "block_k": (128, 256, 512, 1024, 2048, 4096, 8192),
            "warps": (1, 2, 4, 8, 16),
            "pdl": _FLAG,  # also fetches the block's weights into L2 while the previous kernel ends
            "fixed": _FLAG,  # For one dense row the sizes are compiled in, at a binary a shape. No default has it.
            "waves": _AMD_OPTIONS["waves"],
        },
        dense.gemv_defaults, nvidia.gemv, amd.gemv,
    ),
    Kernel(
        "split_k", "portable.split_k", ("gemm",),
        {
            "block_m": (8, *_TILE_SIDES),
            "block_n": _TILE_SIDES,
            "block_k": (32, 64, 128, 256, 512, 1024),
            "split": range(1, 129),
            "in_turn": _FLAG,  # One block sums all the parts, which gives the same bits with no workspace.
            "warp_k": _FLAG,  # each warp takes its own slice of a step, for tiles too small to share
            "stream": _FLAG,  # On AMD the weights, which are read once, are not kept in the caches.
            **_MAINLOOP,
        },
        dense.split_k_defaults, nvidia.split_k, amd.split_k,
    ),
    Kernel(
        "tiled", "portable.tiled", ("gemm",),
        {
            "block_m": _TILE_SIDES,
            "block_n": _TILE_SIDES,
            "block_k": (32, 64, 128, 256),
            "persistent": _FLAG,  # one block for each compute unit, which loops over tiles
            **_MAINLOOP,
        },
        dense.tiled_defaults, nvidia.tiled, amd.tiled,
    ),
    Kernel(
        "hopper_grouped", "hopper.grouped", GROUPED,
        {"block_m": (64, 128), "block_n": range(32, 257, 16)},
        grouped.hopper_defaults, grouped.on_hopper, trial=Trial(_BLOCK_SCALED._replace(op=MASKED, batch=2), {}),
    ),
    Kernel(
        "grouped", "portable.grouped", GROUPED,
        {
            "block_m": _TILE_SIDES,
            "block_n": _TILE_SIDES,
            "block_k": (32, 64, 128, 256, 512),
            "swap": _FLAG,  # The weights are the tall operand of the matrix instruction, so that few rows waste little.
            "widen": _FLAG,  # fp8 is multiplied as fp16, which NVIDIA's matrix units read in either major
            "blocks": range(1, 65),  # for each compute unit, at most; they loop over the jobs
            **_MAINLOOP,
        },
        grouped.defaults, grouped.on_nvidia, grouped.on_amd,
    ),
    Kernel(
        "awq_pairs", "hopper.awq_pairs", ("awq",),
        {
            "block_m": (8, 16, 32),
            "block_n": (64, 128),
            "block_k": (32, 64, 128, 256, 512, 1024),
            "split": range(1, 129),
            "warps": (4, 8),
            "stages": range(1, 17),
        },
        awq.pairs_defaults, awq.pairs_candidates, trial=Trial(_AWQ, {"split": 2, "stages": 2}),
    ),
    Kernel(
        "awq", "portable.awq", ("awq",),
        {
            "block_m": (16, 32, 64, 128),
            "block_n": (32, 64, 128, 256),
            "block_k": (32, 64, 128),
            "split": range(1, 129),
            **_PIPELINE,
            **_AMD_OPTIONS,
        },
        awq.defaults, awq.candidates, awq.candidates,
    ),
    Kernel(
        "lowbit_narrow", "hopper.lowbit.narrow", _OF_LOW_BITS,
        {
            "block_m": (1, 2, 4, 8, 16, 32),
            "block_n": (16, 32, 64),
            "split": range(1, 33),
            "cluster": _FLAG,  # The parts of K, at most 8, meet in a cluster's shared memory.
            "warps": (4, 8, 16, 32),
            "ahead": _FLAG,  # A warp fetches the weights of its next step into L2 beforehand.
        },
        lowbit.narrow_defaults, lowbit.narrow_candidates, trial=Trial(_LOW_BIT, {"split": 2, "cluster": 1, "warps": 4}),
    ),
    Kernel(
        "lowbit_wide", "hopper.lowbit.wide", (*_OF_LOW_BITS, f"lowbit {BY_IDS}", f"lowbit {MASKED}"),
        {
            "block_m": range(8, 257, 8),
            "block_n": (64, 128, 256),
            "block_k": (128, 256, 512),
            "split": range(1, 33),
            "cluster": _FLAG,
            "stages": range(2, 17),
            "blocks": range(1, 9),  # that should fit on a compute unit
        },
        lowbit.wide_defaults, lowbit.wide_candidates,
        trial=Trial(_LOW_BIT._replace(m=50), {"block_m": 32, "split": 2, "stages": 3}),
    ),
    Kernel(
        "lowbit", "portable.lowbit", _OF_LOW_BITS,
        {"block_m": _TILE_SIDES[:-1], "block_n": _TILE_SIDES[:-1], "split": range(1, 129), **_PIPELINE, **_AMD_OPTIONS},
        lowbit.defaults, lowbit.candidates, lowbit.candidates,
    ),
)  # fmt: skip
KERNELS = {kernel.name: kernel for kernel in _KERNELS}


def operation_of(problem: Problem) -> str:
    """Groups of packed weights are named by their format, and then their own operation."""
    stored = format_of(problem) if problem.is_grouped and problem.is_packed else None
    return f"{stored.name} {problem.op}" if stored else problem.op


def serving(call: Call) -> list[Kernel]:
    operation = operation_of(call.problem)
    return [kernel for kernel in KERNELS.values() if operation in kernel.operations]


def defaults(call: Call) -> Iterator[Solution]:
    """For a call with no table row, best first. M counts only by its step, so that a warm-up can meet them all."""
    call = call._replace(problem=call.problem._replace(m=step_of(call.problem.m)))
    if call.device.is_nvidia:
        yield from _after_steps(call, defaults)
    yield from (each.solution for each in ranked(call))
    for kernel in serving(call):
        yield from (solution_of(kernel.name, params) for params in kernel.defaults(call))


def search_space(call: Call) -> Iterator[Solution]:
    """What is worth timing."""
    if not call.grouping:
        yield from list(defaults(call))[-1:]
    for kernel in serving(call):
        if candidates := kernel.amd_candidates if call.device.is_amd else kernel.nvidia_candidates:
            yield from (solution_of(kernel.name, params) for params in candidates(call))
    yield from _after_steps(call, search_space)


def _after_steps(call: Call, solutions_for: Callable[[Call], Iterator[Solution]]) -> Iterator[Solution]:
    for name, step in STEPS.items():
        if changed := step.changed(call):
            yield from (solution_of(each.kernel, {**dict(each.params), name: 1}) for each in solutions_for(changed))
