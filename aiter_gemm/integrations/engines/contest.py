"""Whether a kind of layer goes through us: it must give the engine's numbers, and give them sooner.

Both sides run on copies of the layer with random weights. So a layout or a step that we do not know of shows as a
difference, whatever the engine's version, and even if the real weights are yet to be loaded.
"""

import hashlib
import importlib
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ...core.errors import Declined
from ...core.operands import Operands, span
from ...dispatch import recording, state
from ...ops import path
from ...ops.warmup import Weight
from . import layers
from .layers import Route

DECODE_SIZES, PREFILL_SIZES = (1, 4, 16, 64), (256, 2048)
LEAST_GAIN = 1.01  # over the decode sizes
LEAST_RATIO = 0.95  # at any size. One ratio can be off by 3%.
_TRIAL_SIZES = 4, 48  # Some engines quantize a few rows in another way than many.
_LARGEST_RESULT = 2**26  # elements


class Contest(NamedTuple):
    """Two copies of a layer that have been seen to agree."""

    kind: str
    theirs: Module
    ours: Module
    call: Callable[[Module, Tensor], Tensor]
    x: Tensor  # one row
    weight: Weight


def kind_of(layer: Module, kernel: str) -> str:
    """Equal for layers that the engine treats alike. It marks special layouts with flags."""

    def flags(holder: object) -> list[str]:
        return sorted(name for name, value in vars(holder).items() if value is True)

    parameters = [
        (name, str(each.dtype), tuple(each.shape), each.stride(), flags(each))
        for name, each in layers.parameters_of(layer).items()
    ]
    return repr((kernel, type(layer).__name__, parameters, flags(layer)))


def with_random_weights(layer: Module) -> Any:
    made = layers.twin(layer, {})
    for position, (name, given) in enumerate(layers.parameters_of(layer).items()):
        memory = given.detach().as_strided((span(given),), (1,)).clone()
        _fill(memory, "weight" if position == 0 else name, torch.Generator(memory.device).manual_seed(position + 1))
        made._parameters[name] = memory.as_strided(given.shape, given.stride()).as_subclass(type(given))
        vars(made._parameters[name]).update(vars(given))
    return made


def _fill(memory: Tensor, name: str, generator: torch.Generator) -> None:
    """With products and a bias of like size. Scales are powers of two, which every format can hold."""
    if "scale" in name and memory.dtype == torch.uint8:
        memory.random_(120, 124, generator=generator)
    elif "scale" in name and memory.is_floating_point():
        memory.copy_(torch.empty_like(memory, dtype=torch.float32).random_(-7, -3, generator=generator).exp2_())
    elif memory.is_floating_point() and memory.itemsize == 1:
        memory.copy_(torch.empty_like(memory, dtype=torch.bfloat16).normal_(generator=generator))
    elif memory.is_floating_point():
        memory.normal_(std=1 / 32 if name == "weight" else 1, generator=generator)
    elif name == "weight" or "zero" in name:
        memory.view(torch.uint8).random_(generator=generator)


def _rows(like: Tensor, size: int) -> Tensor:
    """The global generator is the engine's, which samples from it."""
    return like.new_empty(size, like.shape[1]).normal_(generator=torch.Generator(like.device).manual_seed(0))


@torch.no_grad()
def try_out(kind: str, theirs: Module, base: Module, route: Route, dtype: torch.dtype) -> Contest:
    """Raises `Declined` unless `base`, once routed, gives the results of `theirs`."""
    seen: list[Operands] = []

    def noting(check: Any, given: tuple[Any, ...], flags: tuple[Any, ...] = ()) -> Tensor:
        seen.append(check(Operands(*given), *flags))
        return path.run(check, given, flags)

    watched = layers.twin(base, route.changes(noting))
    row = next(iter(layers.parameters_of(base).values())).new_empty((1, layers.depth_of(base)), dtype=dtype)
    for size in _TRIAL_SIZES:
        expected, result = (route.call(each, _rows(row, size)) for each in (theirs, watched))
        if not seen:
            raise Declined(f"{route.kernel} has a product of its own that we cannot replace")
        if not _is_same(result, expected):
            raise Declined(f"{route.kernel} gives other numbers than we would")
    return Contest(kind, theirs, layers.twin(base, route.changes(path.run)), route.call, row, Weight.of(seen[-1]))


def _is_same(result: Tensor, expected: Tensor) -> bool:
    """But for rounding. Quantizing the input in another way moves the largest errors to 0.1 of the typical value."""
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return False
    typical = expected.float().square().mean().sqrt().item()
    return 0 < typical < torch.inf and torch.allclose(result.float(), expected.float(), 2**-6, 0.03 * typical)


@torch.no_grad()
def require_gain(engine: str, contest: Contest) -> None:
    """Raises `Declined` if the engine's kernel should stay. Tune first: a verdict holds for the solutions in force."""
    if state.forced() or recording.asking_variable():  # Only what is routed can be forced, or recorded and then tuned.
        return
    if state.is_batch_invariant():  # A timing that came out otherwise at the next start would change the bits.
        return
    width = contest.weight.sample.problem.n
    sizes = [*DECODE_SIZES, *(size for size in PREFILL_SIZES if size * width <= _LARGEST_RESULT)]
    solutions = [str(state.select(contest.weight.call_at(size)).solution) for size in sizes]

    def side(layer: Module) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
        held = {name: each for name, each in layers.parameters_of(layer).items() if each.numel()}

        def product(x: Tensor, *tensors: Any) -> Tensor:
            layer._parameters.update(zip(held, tensors, strict=True))
            return contest.call(layer, x)

        return product, tuple(map(_as_plain, held.values()))

    ratios = importlib.import_module("...tuner.races", __package__).kept_or_raced(
        [engine, contest.kind, str(contest.x.dtype), *solutions],
        side(contest.theirs), side(contest.ours), {size: _rows(contest.x, size) for size in sizes}, width,
    )  # fmt: skip
    if statistics.geometric_mean(ratios[size] for size in DECODE_SIZES) < LEAST_GAIN:
        raise Declined("the engine's kernel is as fast")
    if min(ratios.values()) < LEAST_RATIO:
        raise Declined(f"the engine's kernel is faster at M = {min(ratios, key=ratios.__getitem__)}")


def choices(contest: Contest) -> str:
    """A digest of the solutions in force at every M. Two processes with the same one give the same bits."""
    weight = contest.weight
    sizes = {*DECODE_SIZES, *PREFILL_SIZES, *state.index().sizes(weight.sample.device, weight.call_at(2).problem)}
    chosen = {size: state.select(weight.call_at(size)) for size in sorted(sizes)}
    facts = [(size, str(each.solution), each.row and each.row.min_m) for size, each in chosen.items()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _as_plain(parameter: Tensor) -> Tensor:
    made = parameter.detach().as_subclass(Tensor)
    vars(made).update(vars(parameter))
    return made
