"""Pays for compilation and start-up before serving does."""

import importlib
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.capture import is_capturing
from ..core.call import EXACT_UP_TO_M, LAST_STEP_M, M_STEP, Call
from ..core.elements import cdiv
from ..core.operands import ALIGNMENT, Operands
from ..core.problem import BY_ENDS, BY_IDS, K_GROUPED
from ..dispatch import state
from ..formats import exponents
from .describe import adapt, call_of

DEFAULT_BUDGET = 60  # seconds
_LARGEST_RUN = 2**26  # elements of input and result. For a larger call the kernel is loaded, but not run.
_META = torch.device("meta")
_TUNED_ON = "cuda", "cpu"
_warmed: dict[int, set[Call]] = {}  # for every M, by the tables' epoch


class Weight(NamedTuple):
    """Products like one call, with any number of rows."""

    operands: Operands
    sample: Call
    layers: int  # that a model has of this kind

    @classmethod
    def of(cls, checked: Operands, layers: int = 1) -> "Weight":
        return cls(_as_rows(checked), call_of(checked), layers)

    def call_at(self, size: int) -> Call:
        operands, sample, _ = self
        if sample.grouping:  # Its kernel depends on the size that is expected, and not on the buffers.
            field: Any = {"k" if sample.problem.op == K_GROUPED else "m": size}
            return sample._replace(problem=sample.problem._replace(**field))
        return _with_m_of(size, operands, sample)


class Start(NamedTuple):
    """Tuning as part of a program's start. The next start does not spend the same budget on the same shapes."""

    budget: float  # of the whole start
    own_first: bool  # Whether each weight's own M is one that the program uses.


def warm(weights: Sequence[Weight], sizes: Sequence[int] | None, budget: float | None) -> None:
    """Readies the weights at these sizes, or at all. With a budget it first tunes them, for up to so many seconds."""
    weights = [weight for weight in weights if weight.sample.place != _META]
    if budget is not None:
        if is_being_captured(weights):
            raise RuntimeError("tune=True cannot be used while a graph is being captured; warm up before the capture")
        tune(weights, sizes, budget)
    for weight in weights:
        if sizes is not None or weight.sample not in _warmed.get(state.epoch, ()):
            _ready(weight, sizes)


def tune(weights: Sequence[Weight], sizes: Sequence[int] | None, budget: float, start: Start | None = None) -> None:
    started = time.monotonic()
    tunable = [each for each in weights if all(each.sample.problem[1:3]) and each.sample.place.type in _TUNED_ON]
    importlib.import_module("..tuner.warmup.caller", __package__).tune(tunable, sizes, budget, started, start)


def is_being_captured(weights: Sequence[Weight]) -> bool:
    return any(weight.sample.place.type == "cuda" and is_capturing(weight.sample.place) for weight in weights)


def _ready(weight: Weight, sizes: Sequence[int] | None) -> None:
    (operands, sample, _), launched = weight, set()

    def ready(size: int) -> Hashable:
        call = weight.call_at(size)
        choice = state.select_and_report(call)
        kind = choice.solution, *(each and len(each.strides) for each in call.scales)
        if kind not in launched and not call.grouping and size * sum(call.problem[1:3]) <= _LARGEST_RUN:
            launched.add(kind)
            adapt(choice.plan, call, zeros := _resized(operands, size, call.place))(zeros)
        return choice.solution, choice.row

    with torch.no_grad(), torch.autocast("cuda" if operands.x.is_cuda else "cpu", enabled=False):
        if sample.problem.op in (BY_IDS, BY_ENDS):  # The scales of a single row have no major.
            state.select_and_report(_with_m_of(1, operands, sample))
        for size in sizes or ():
            ready(size)
        if sizes is None:
            _meet_every_choice(ready, state.index().sizes(sample.device, weight.call_at(2).problem))
            known = _warmed.get(state.epoch, set())
            _warmed.clear()
            _warmed[state.epoch] = known | {sample}


def sizes_of(name: str, m: int | Iterable[int] | None) -> Sequence[int] | None:
    """Every M from 1 to `m`, or every M in it."""
    if m is None:
        return None
    sizes = list(m) if isinstance(m, Iterable) else [m]
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"{name} is {m!r}; expected a positive integer, or several")
    return sizes if isinstance(m, Iterable) else range(1, m + 1)


def budget_of(tune: bool, budget: float | None) -> float | None:
    """The seconds to tune for, or None if there is to be no tuning."""
    if not isinstance(tune, bool):
        raise TypeError(f"tune is {tune!r}; expected True or False, and any limit in seconds as budget")
    if budget is None:
        return DEFAULT_BUDGET if tune else None
    if not tune:
        raise ValueError(f"budget is {budget!r}, but tune is False; expected both, as the budget is for tuning")
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise ValueError(f"budget is {budget!r}; expected a positive number of seconds")
    return budget


def _meet_every_choice(choose: Callable[[int], Hashable], of_rows: set[int]) -> None:
    """Defaults change only from step to step. A gap between two rows lies where the choices on its sides differ."""
    steps = range(EXACT_UP_TO_M, LAST_STEP_M + 1, M_STEP)
    sizes = sorted({*range(1, EXACT_UP_TO_M), *steps, *(step + 1 for step in steps), *of_rows})
    chosen = {size: choose(size) for size in (*sizes, 2 * sizes[-1])}
    gaps = list(itertools.pairwise(chosen))
    while gaps:
        low, high = gaps.pop()
        if high - low > 1 and chosen[low] != chosen[high]:
            middle = (low + high) // 2
            chosen[middle] = choose(middle)
            gaps += (low, middle), (middle, high)


def _with_m_of(size: int, operands: Operands, sample: Call) -> Call:
    call = call_of(_resized(operands, size, _META))
    return call._replace(
        problem=call.problem._replace(tf32=sample.problem.tf32), device=sample.device, place=sample.place,
        torch_sums_in_fp16=sample.torch_sums_in_fp16,
    )  # fmt: skip


def _as_rows(operands: Operands) -> Operands:
    """With all the leading dimensions of a linear layer's input as one."""
    if operands.groups or operands.w.dim() == 3 or operands.x.dim() == 2:
        return operands
    rows = math.prod(operands.x.shape[:-1])
    changes = {name: each.reshape(rows, each.shape[-1]) for name, each in _with_m(operands).items()}
    return operands._replace(**changes)  # type: ignore[arg-type]


def _with_m(operands: Operands) -> dict[str, Tensor]:
    return {name: each for name in ("x", "out", "addend", "residual") if (each := getattr(operands, name)) is not None}


def _resized(operands: Operands, m: int, place: torch.device) -> Operands:
    """With zeros for every tensor that has a row for each of M."""
    m += m % 2 * (operands.x_pairs == 0)
    changes: dict[str, Any] = {
        name: _with_rows(each, m // 2 if name == "x" and operands.x_pairs == 0 else m, place)
        for name, each in _with_m(operands).items()
    }
    if (scale := operands.scale_a) is not None:
        if exponents.are_shuffled(scale):
            changes["scale_a"] = exponents.zeros_for(m, scale, place)
        elif operands.recipe:
            changes["scale_a"] = _with_rows(scale, cdiv(m, int(operands.recipe.partition("x")[0])), place)
        elif scale.numel() > 1 or (scale.dim() > 1 and len(operands.x) == 1):
            changes["scale_a"] = torch.zeros(m, dtype=torch.float32, device=place)
    return operands._replace(**changes)


def _with_rows(tensor: Tensor, rows: int, place: torch.device) -> Tensor:
    """A matrix, or a batch of them, with the same order, alignment and kind of padding."""
    *batch, height, width = tensor.shape
    down, across = tensor.stride()[-2:]
    if down == 1 and across != 1:
        multiple = 1 if across == height else ALIGNMENT // tensor.itemsize
        across = cdiv(rows, multiple) * multiple
        size = across * width
    else:
        down = max(down, width * across) if height > 1 else width * across
        size = down * rows
    strides = *[size * bool(step) for step in tensor.stride()[:-2]], down, across
    start = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    memory = torch.zeros((start + size * max([1, *batch])) * tensor.itemsize, dtype=torch.uint8, device=place)
    return memory.view(tensor.dtype).as_strided((*batch, rows, width), strides, start)
