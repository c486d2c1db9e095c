"""The activations in torch operations, and their derivatives. `kernels.shared.activations` has the twins."""

import math

import torch
from torch import Tensor
from torch.nn import functional

SWIGLU = "swiglu"  # The weights stack gate then up, and the result has half as many columns.
ACTIVATIONS = "relu", "silu", "gelu", "gelu_tanh", SWIGLU
_CUBIC, _SLOPE = 0.044715, math.sqrt(8 / math.pi)  # gelu_tanh(x) is x * sigmoid(_SLOPE * (x + _CUBIC * x**3)).


def activated(name: str, sums: Tensor) -> Tensor:
    if name == SWIGLU:
        gate, up = _halves(sums)
        return functional.silu(gate) * up
    if name in ("relu", "silu"):
        return sums.relu() if name == "relu" else functional.silu(sums)
    return functional.gelu(sums, approximate="none" if name == "gelu" else "tanh")


def pulled_back(name: str, sums: Tensor, grad: Tensor) -> Tensor:
    """The gradient of the sums from that of `activated`. It can itself be differentiated."""
    if name == SWIGLU:
        gate, up = _halves(sums)
        return torch.cat((pulled_back("silu", gate, grad * up), grad * gate * _sigmoid(gate)), -1)
    if name == "relu":
        return torch.where(sums <= 0, 0, grad)
    if name == "gelu":
        density = torch.exp(-0.5 * sums.square()) / math.sqrt(2 * math.pi)
        return grad * (0.5 * torch.erfc(-sums * math.sqrt(0.5)) + sums * density)
    if name == "silu":
        share = _sigmoid(sums)
        return grad * share * (1 + sums * (1 - share))
    near = sums.clamp(-30, 30)  # Beyond that the slope is 0 or 1, and the cube might overflow.
    share = _sigmoid(_SLOPE * (near + _CUBIC * near**3))
    return grad * share * (1 + near * (1 - share) * _SLOPE * (1 + 3 * _CUBIC * near.square()))


def _sigmoid(x: Tensor) -> Tensor:
    """On a CPU, the bits of torch's own depend on where an element lies in the tensor."""
    return 1 / (1 + torch.exp(-x.clamp(min=-88)))


def _halves(sums: Tensor) -> tuple[Tensor, Tensor]:
    half = sums.shape[-1] // 2
    return sums[..., :half], sums[..., half:]
