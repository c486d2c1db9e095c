"""What tests written for DeepGEMM import."""

import torch

from ..core.device import identify

__all__ = ["calc_diff", "get_arch_major"]


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`sum((x - y)**2) / sum(x**2 + y**2)` in fp64, or 0 if both are all zero.

    It averages a local fault away. Test `calc_diff(x, y) < limit`, so that NaN fails.
    """
    x, y = torch.broadcast_tensors(x.double(), y.double())
    total = x.square().sum() + y.square().sum()
    return torch.where(total == 0, total, (x - y).square().sum() / total)


def get_arch_major() -> int:
    """The current NVIDIA GPU's major compute capability. Any other device gives 9, whose conventions it follows."""
    if not torch.cuda.is_available():
        return 9
    return identify(torch.device("cuda", torch.cuda.current_device())).generation // 10 or 9
