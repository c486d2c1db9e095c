"""4- and 8-bit weights with 16-bit activations, whichever checkpoint they came from."""

from .format import LowBit, problem_for

__all__ = ["LowBit", "problem_for"]
