"""aiter's shuffled order for weights, which AMD's matrix units read without a detour through shared memory.

Rows go in groups of 16. Within a group, the first 16 bytes of each row come first, then the next 16 of each, and
so on. The tensor keeps its shape.
"""

from typing import NamedTuple

import torch

from ..core.operands import Operands
from ..core.problem import Problem
from .base import Format
from .maker import Maker
from .tensor import FormattedTensor

GROUP_ROWS = 16
RUN_BYTES = 16
K_MULTIPLE = 32


class Order(NamedTuple):
    rows: int = GROUP_ROWS
    run_bytes: int = RUN_BYTES
    variant: str = ""  # the arguments of `shuffle_weight`, if they give an order that our kernels do not read


USUAL = Order()


def shuffled(weights: torch.Tensor, order: Order = USUAL) -> torch.Tensor:
    run = order.run_bytes // weights.element_size()
    return _swapped(weights, order.rows, weights.shape[-1] // run, run)


def unshuffled(weights: torch.Tensor, order: Order = USUAL) -> torch.Tensor:
    run = order.run_bytes // weights.element_size()
    return _swapped(weights, weights.shape[-1] // run, order.rows, run)


def _swapped(weights: torch.Tensor, outer: int, inner: int, run: int) -> torch.Tensor:
    if weights.element_size() == 1 and weights.dtype != torch.uint8 and not weights.requires_grad:
        return _swapped(weights.view(torch.uint8), outer, inner, run).view(weights.dtype)  # torch cannot copy fp4.
    groups = weights.numel() // max(1, outer * inner * run)
    swapped = weights.reshape(groups, outer, inner, run).transpose(1, 2)
    return swapped.clone(memory_format=torch.contiguous_format).view(weights.shape)


def is_marked(weights: torch.Tensor) -> bool:
    """Whether it is a plain tensor whose owner says that it holds shuffled bytes."""
    return not isinstance(weights, FormattedTensor) and bool(getattr(weights, "is_shuffled", False))


def checked(name: str, operands: Operands, is_promised: bool = False) -> Operands:
    """In this format if the caller has said so, or the weights are marked. A `ShuffledTensor` speaks for itself."""
    if isinstance(operands.w, FormattedTensor):
        _refuse_variants(name, operands.w)
    elif is_promised or is_marked(operands.w):
        Shuffled().check(name, operands)
        return operands._replace(format=Shuffled.name)
    return operands


def _refuse_variants(name: str, w: torch.Tensor) -> None:
    if isinstance(order := getattr(w, "is_shuffled", True), str):
        raise ValueError(f"{name} was shuffled with {order}; expected shuffle_weight's defaults")


def refuse_marks(tensors: dict[str, torch.Tensor], expected: str) -> None:
    for name, values in tensors.items():
        if is_marked(values):
            raise ValueError(f"{name} is marked is_shuffled; expected {expected}")


def transposed(values: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """The transpose of plain weights, which keeps any word on `source` that they are not shuffled."""
    view = values.mT
    if hasattr(source, "is_shuffled") and not isinstance(source, FormattedTensor):
        view.is_shuffled = False  # type: ignore[attr-defined]
    return view


def with_mark_of(source: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """A view of the weights, which keeps their owner's word on whether they are shuffled."""
    if view is not source and hasattr(source, "is_shuffled") and not isinstance(source, FormattedTensor):
        view.is_shuffled = source.is_shuffled  # type: ignore[attr-defined]
    return view


def unfolded(name: str, weights: torch.Tensor, width: int) -> torch.Tensor:
    """`[N, width]`, from shuffled weights that have each group of rows as one row."""
    if weights.dim() != 2 or weights.shape[1] != GROUP_ROWS * width or not weights.is_contiguous():
        raise ValueError(
            f"{name} has shape {list(weights.shape)} and strides {weights.stride()}; "
            f"expected shuffled weights viewed as [N / {GROUP_ROWS}, {GROUP_ROWS * width}]"
        )
    return with_mark_of(weights, weights.view(GROUP_ROWS * weights.shape[0], width))


class Shuffled(Format):
    name = "shuffled"

    def holds(self, problem: Problem) -> bool:
        return problem.preshuffled

    def check(self, name: str, operands: Operands) -> None:
        _refuse_variants(name, w := operands.w)
        rank = 3 if operands.recipe and w.dim() == operands.x.dim() == 3 else 2  # Only block scales come in batches.
        if w.dim() != rank or w.shape[-2] % GROUP_ROWS or w.shape[-1] % K_MULTIPLE:
            raise ValueError(
                f"{name} is shuffled and has shape {list(w.shape)}; "
                f"expected [N, K] with N a multiple of {GROUP_ROWS} and K of {K_MULTIPLE}"
            )
        if not w.is_contiguous():
            raise ValueError(f"{name} is shuffled and has strides {w.stride()}; expected it contiguous")

    def rows(self, operands: Operands) -> int:
        return operands.w.shape[-2]

    def problem(self, plain: Problem, operands: Operands) -> Problem:
        return plain._replace(preshuffled=True)

    def plain(self, problem: Problem) -> Problem:
        return problem._replace(preshuffled=False)

    def dequantize(self, operands: Operands) -> torch.Tensor:
        return unshuffled(operands.w)

    def with_weights(self, operands: Operands, weights: torch.Tensor) -> Operands:
        return operands._replace(w=weights, format="")  # The scales are not part of this format.

    def unsupported(self, problem: Problem) -> str | None:
        multiple = K_MULTIPLE * (2 if problem.wdtype == "fp4" else 1)
        if problem.is_grouped or (problem.batch > 1 and not problem.blocks):
            return "shuffled weights are one matrix, or a batch with block scales"
        if problem.n % GROUP_ROWS == problem.k % multiple == 0 and problem.b_major == "k":
            return None
        return f"shuffled weights are contiguous, with N a multiple of {GROUP_ROWS} and K of {multiple}"

    def make(self, make: Maker, plain: Operands) -> Operands:
        w = shuffled(plain.w)
        w.is_shuffled = True  # type: ignore[attr-defined]
        return plain._replace(w=w, format=self.name)
