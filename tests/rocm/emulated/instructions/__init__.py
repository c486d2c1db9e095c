"""The instructions that tinygrad lacks or gets wrong, and every memory access, so that its bounds can be checked."""

from . import arithmetic, conversions, jumps, lanes, lds, matrix, transfers  # noqa: F401
from .registry import implementation

__all__ = ["implementation"]
