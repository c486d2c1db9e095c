"""The arguments that say how K is cut into groups, under DeepGEMM's earlier names and its later ones."""

from typing import Any

import torch
from torch import Tensor

from ...core import checks

_LATER_NAMES = {"ks": "ks_cpu", "ks_tensor": "grouped_layout"}


def either(name: str, value: Any, under_later_name: Any) -> Any:
    if value is not None and under_later_name is not None:
        raise TypeError(f"{name} and {_LATER_NAMES[name]} are both given; expected one, as they name the same argument")
    return under_later_name if value is None else value


def checked_lengths(ks: Any, layout: Tensor, holds_ends: bool) -> list[int]:
    """The host's copy. It may be missing if the device's holds ends, and is then empty."""
    checks.require_dtype("ks_tensor", layout, (torch.int32,))
    checks.require_rank("ks_tensor", layout, (1,), "[G]")
    if holds_ends and (ks is None or (isinstance(ks, (list, tuple)) and not ks)):
        return []
    lengths = [checks.as_integer(k) for k in ks] if isinstance(ks, (list, tuple)) else [None]
    if not all(k is not None and k >= 0 for k in lengths):
        raise ValueError(
            f"ks is {list(ks) if isinstance(ks, tuple) else ks!r}; expected a list of integers that are not negative"
        )
    checks.require_shape("ks_tensor", layout, (len(ks),), ", as ks has")
    return lengths  # type: ignore[return-value]


def columns_for(ks: list[int], span: int) -> int:
    """How many scales, or words of them, lie along K. Each group starts a new one."""
    return sum([(k + span - 1) // span for k in ks])
