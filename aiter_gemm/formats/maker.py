"""Random tensors for a problem."""

import torch
from torch import Tensor

from ..core.elements import STORED_TYPES, cdiv
from ..core.problem import Problem
from .blocks import ceil_to_ue8m0, mn_major_strides, packed_ue8m0


class Maker:
    def __init__(self, problem: Problem, place: torch.device, seed: int) -> None:
        self.problem, self.place = problem, place
        self.generator = None if place.type == "meta" else torch.Generator(place).manual_seed(seed)

    def values(self, dtype: str, *shape: int, size: float = 1) -> Tensor:
        """Normal numbers of about that size, or integers with every bit random."""
        stored = STORED_TYPES[dtype]
        if stored.is_floating_point:
            return torch.randn(shape, generator=self.generator, device=self.place).mul_(size).to(stored)
        limits = torch.iinfo(stored)
        return torch.randint(limits.min, limits.max + 1, shape, generator=self.generator, device=self.place).to(stored)

    def matrix(self, dtype: str, shape: tuple[int, ...], major: str, stride: int) -> Tensor:
        """`shape` ends in the rows and K."""
        outer, inner = shape[-2:] if major == "k" else shape[:-3:-1]
        inner //= 2 if dtype == "fp4" else 1
        stored = self.values(dtype, *shape[:-2], outer, stride or inner)[..., :inner]
        return stored if major == "k" else stored.mT

    def scales(self, *shape: int, about: float = 0.5) -> Tensor:
        """Spread widely enough that one in the wrong place cannot hide."""
        return torch.rand(shape, generator=self.generator, device=self.place).mul_(4).sub_(2).exp2_().mul_(about)

    def block_scales(self, shape: tuple[int, ...], height: int, depth: int, major: str) -> Tensor:
        """For an operand of that shape."""
        scales = self.scales(*shape[:-2], cdiv(shape[-2], height), cdiv(shape[-1], depth))
        if self.problem.wdtype == "fp4" != self.problem.dtype:  # DeepGEMM has this product only for such scales.
            scales = ceil_to_ue8m0(scales)
        if height == 1 and self.problem.scale.endswith("ue8m0"):
            scales = packed_ue8m0(ceil_to_ue8m0(scales) / 2)
        if major == "k":
            return scales
        return scales.new_empty_strided(scales.shape, mn_major_strides(scales.shape)).copy_(scales)


def pairs_of(problem: Problem) -> tuple[int | None, int | None]:
    """For each operand in fp4, the dimension along which its values are paired."""
    sides = (problem.dtype, problem.a_major), (problem.wdtype, problem.b_major)
    of_x, of_w = (int(major == "k") if dtype == "fp4" else None for dtype, major in sides)
    return of_x, of_w
