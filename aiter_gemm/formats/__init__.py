"""How weights are stored. A format is one module, with a line in `FORMATS`."""

from collections.abc import Callable, Mapping

from torch import Tensor

from ..core.operands import Operands
from ..core.problem import Problem
from .awq import Awq
from .base import Format
from .shuffled import Shuffled

FORMATS: dict[str, Format] = {each.name: each for each in (Awq(), Shuffled())}


def format_of(problem: Problem) -> Format | None:
    return next((each for each in FORMATS.values() if each.holds(problem)), None)


def dequantized(operands: Operands, fused: Mapping[str, Callable[..., Tensor]] | None = None) -> Operands:
    """The same product with plain weights. `fused` has quicker ways to their transpose, by format."""
    if (stored := FORMATS.get(operands.format)) is None:
        return operands
    if fused and stored.name in fused:
        return stored.with_weights(operands, fused[stored.name](operands.w, operands.scale_b, operands.zeros).t())
    return stored.with_weights(operands, stored.dequantize(operands))
