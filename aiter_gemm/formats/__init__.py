"""How weights are stored. A format is one module, with a line in `FORMATS`."""

from collections.abc import Callable, Mapping

from torch import Tensor

from ..core.operands import Operands
from ..core.problem import Problem
from .awq import Awq
from .base import Format
from .lowbit import LowBit
from .shuffled import Shuffled


class _Formats(dict[str, Format]):
    def __missing__(self, name: str) -> Format:
        """In `Operands`, a format's name may go on after a space, to say how these very weights are stored."""
        if " " not in name:
            raise KeyError(name)
        return self[name.partition(" ")[0]]


FORMATS = _Formats({each.name: each for each in (Awq(), LowBit(), Shuffled())})


def format_of(problem: Problem) -> Format | None:
    return next((each for each in FORMATS.values() if each.holds(problem)), None)


def dequantized(operands: Operands, fused: Mapping[str, Callable[[Operands], Tensor]] | None = None) -> Operands:
    """The same product with plain weights. `fused` has quicker twins of `Format.dequantize`, by format."""
    if not operands.format:
        return operands
    stored = FORMATS[operands.format]
    return stored.with_weights(operands, (fused or {}).get(stored.name, stored.dequantize)(operands))
