"""The boundary on which each group starts, in the layouts that say only where groups end.

It is one setting for the process, as in DeepGEMM. Each call reads it once, and carries it to its plan.
"""

from typing import Any

from ...core import checks

_USUAL = 128
_GREATEST = 2**20
_alignment = _USUAL


def checked_alignment(name: str, value: Any) -> int:
    if (alignment := checks.positive(name, value)) > _GREATEST:
        raise ValueError(f"{name} is {value}; expected at most {_GREATEST}")
    return alignment


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """A graph that is already captured keeps the alignment that it had."""
    global _alignment
    _alignment = checked_alignment("the alignment", new_value)


def get_mk_alignment_for_contiguous_layout() -> int:
    return _alignment


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    """128 on every device, as on Hopper. The products are right with any other."""
    return _USUAL


get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
