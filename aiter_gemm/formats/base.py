"""What a weight format must provide."""

import abc

from torch import Tensor

from ..core.operands import Operands
from ..core.problem import Problem
from .maker import Maker


class Format(abc.ABC):
    """A way to store a matrix `[N, K]`. With this alone a format is served, by dequantizing; kernels are optional."""

    name: str

    def holds(self, problem: Problem) -> bool:
        return problem.op == self.name

    @abc.abstractmethod
    def check(self, name: str, operands: Operands) -> None:
        """Raises an error if the tensors do not fit the format. `name` is the caller's for the weights."""

    @abc.abstractmethod
    def rows(self, operands: Operands) -> int:
        """N."""

    @abc.abstractmethod
    def problem(self, plain: Problem, operands: Operands) -> Problem:
        """The table key, from that of the same product with plain weights."""

    @abc.abstractmethod
    def plain(self, problem: Problem) -> Problem:
        """The product that is left after `dequantize`."""

    @abc.abstractmethod
    def dequantize(self, operands: Operands) -> Tensor:
        """The matrix, in torch operations, with the major that `plain` says. This defines the format."""

    @abc.abstractmethod
    def unsupported(self, problem: Problem) -> str | None:
        """Why no tensors in this format could lead to this problem, which a table may name."""

    @abc.abstractmethod
    def make(self, make: Maker, plain: Operands) -> Operands:
        """For the tuner and the tests: these operands with random weights in the format."""

    def keeps_row_scales(self, name: str) -> bool:
        """Whether `with_weights` leaves a scale for each row as `scale_b`, for weights whose format is so named."""
        return False

    def with_weights(self, operands: Operands, weights: Tensor) -> Operands:
        """The operands with a plain matrix in place of the format's tensors."""
        return operands._replace(w=weights, scale_b=None, zeros=None, format="")
