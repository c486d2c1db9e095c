"""Where groups lie, in torch operations that never wait for the device. Values are clamped as the kernels do it."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def spans(layout: Tensor, limit: int, alignment: int) -> tuple[Tensor, Tensor]:
    """Each group's start and length, from ends if there is an alignment and otherwise from lengths."""
    values = layout.long().clamp(0, limit)
    if alignment:
        starts = (-(-pad(values, (1, -1)).cummax(0).values // alignment) * alignment).clamp_(max=limit)
        return starts, (values - starts).clamp_(min=0)
    starts = (values.cumsum(0) - values).clamp_(max=limit)
    return starts, torch.minimum(values, limit - starts)


def owners(ends: Tensor, rows: int, alignment: int) -> tuple[Tensor, Tensor]:
    """Each row's group or -1, and whether it is padding."""
    starts, lengths = spans(ends, rows, alignment)
    row, ends = torch.arange(rows, device=ends.device), starts + lengths
    group = torch.searchsorted(-(-ends // alignment) * alignment, row, right=True)
    is_used = group < len(ends)
    is_valid = is_used & (row < ends[group * is_used])
    return group.where(is_valid, -1), is_used & ~is_valid
