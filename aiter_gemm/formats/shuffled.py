"""aiter's shuffled order for weights, which AMD's matrix units read without a detour through shared memory.

Rows go in groups of 16. Within a group, the first 16 bytes of each row come first, then the next 16 of each, and
so on. The tensor keeps its shape.
"""

import torch

GROUP_ROWS = 16
RUN_BYTES = 16
K_MULTIPLE = 32


def shuffled(weights: torch.Tensor, rows: int = GROUP_ROWS, run: int = 0) -> torch.Tensor:
    """A copy in that order. `rows` and `run`, in elements, give its variants."""
    run = run or RUN_BYTES // weights.element_size()
    return _swapped(weights, rows, weights.shape[-1] // run, run)


def unshuffled(weights: torch.Tensor) -> torch.Tensor:
    run = RUN_BYTES // weights.element_size()
    return _swapped(weights, weights.shape[-1] // run, GROUP_ROWS, run)


def _swapped(weights: torch.Tensor, outer: int, inner: int, run: int) -> torch.Tensor:
    groups = weights.numel() // max(1, outer * inner * run)
    swapped = weights.reshape(groups, outer, inner, run).transpose(1, 2)
    return swapped.clone(memory_format=torch.contiguous_format).view(weights.shape)
