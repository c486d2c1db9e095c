"""Where groups lie, in torch operations that never wait for the device. Values are clamped as the kernels do it."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def spans(layout: Tensor, limit: int, alignment: int) -> tuple[Tensor, Tensor]:
    """Each group's start and length, from ends if there is an alignment and otherwise from lengths."""
    values = layout.long().clamp(0, limit)
    if alignment:
        step = _alignment_of(layout, alignment)
        starts = (-(-pad(values, (1, -1)).cummax(0).values // step) * step).clamp_(max=limit)
        return starts, (values - starts).clamp_(min=0)
    starts = (values.cumsum(0) - values).clamp_(max=limit)
    return starts, torch.minimum(values, limit - starts)


def _alignment_of(ends: Tensor, alignment: int) -> Tensor:
    """1 if an end lies within the last group's padding, which shows that there is none."""
    ends = ends.long().clamp(0, 2**30)
    reached = pad(ends, (1, -1)).cummax(0).values
    return torch.where(((reached < ends) & (ends < -(-reached // alignment) * alignment)).any(), 1, alignment)


def owners(ends: Tensor, rows: int, alignment: int) -> tuple[Tensor, Tensor]:
    """Each row's group or -1, and whether it is padding."""
    (starts, lengths), step = spans(ends, rows, alignment), _alignment_of(ends, alignment)
    row, ends = torch.arange(rows, device=ends.device), starts + lengths
    group = torch.searchsorted(-(-ends // step) * step, row, right=True)
    is_used = group < len(ends)
    is_valid = is_used & (row < ends[group * is_used])
    return group.where(is_valid, -1), is_used & ~is_valid
