"""The costs that best explain some times."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from aiter_gemm.backends.triton.cost.work import Costs, Wave, Work, microseconds

_ITERATIONS = 12
_NUDGE = 1e-4  # of a cost's logarithm, for a derivative
_NOISE = 0.03  # An error beyond this share of a time counts less than its square, as a disturbed run must not decide.
_LONGEST_STRIDE = 1.0


class Sample(NamedTuple):
    work: Work
    us: float
    weight: float


def fitted(samples: Sequence[Sample], prior: Costs, spread: float) -> Costs:
    """By Gauss-Newton, in logarithms. A cost is expected within `spread` of the prior, where it stays if unseen."""
    counts = torch.tensor([(*work[:-2], *work.full, *work.last) for work, _, _ in samples], dtype=torch.float64).T
    size = len(Wave._fields)
    work = Work._make((*counts[: -2 * size], Wave(*counts[-2 * size : -size]), Wave(*counts[-size:])))
    times, weights = torch.tensor([each[1:] for each in samples], dtype=torch.float64).T
    start = torch.tensor(prior, dtype=torch.float64).clamp(min=1e-9).log()
    identity = torch.eye(len(prior), dtype=torch.float64)
    nudges, pull = torch.cat([torch.zeros_like(start)[None], _NUDGE * identity]), (_NOISE / spread) ** 2
    logs = start.clone()
    for _ in range(_ITERATIONS):
        tried = Costs._make((logs + nudges).exp().T[:, :, None])
        errors = (microseconds(work, tried) / times).log()
        slopes = (errors[1:] - errors[0]) / _NUDGE
        weighted = slopes * weights / (errors[0].abs() / _NOISE).clamp(min=1)
        stride = torch.linalg.solve(weighted @ slopes.T + pull * identity, weighted @ errors[0] + pull * (logs - start))
        logs -= stride / max(1, float(stride.abs().max()) / _LONGEST_STRIDE)
    return Costs._make(logs.exp().tolist())
