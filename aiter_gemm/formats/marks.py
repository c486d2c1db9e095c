"""Notes on a storage that say where shuffled bytes were put, for the plain tensors that come to share it.

Plain values may since have been loaded there, unseen. So such a tensor is read as its caller says, or refused.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.operands import span
from .shuffled import USUAL, Order, is_marked, unshuffled

any_made = False  # Until then, plain weights need no watching.
any_unshuffled = False  # Likewise weights that are said to be shuffled.
before_first: list[Callable[[], None]] = []
_ATTRIBUTE, _UNSHUFFLED = "shuffled_ranges", "holds_unshuffled_values"
_PERIOD = 256  # bytes


class _Mark(NamedTuple):
    order: Order
    row_bytes: int
    checksum: Tensor | None


def has_memory(tensor: Tensor) -> bool:
    try:
        return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.data_ptr() != 0
    except RuntimeError:  # It is one of `vmap`'s.
        return False


def mark(tensor: Tensor, order: Order, unless_marked: bool = False) -> None:
    global any_made
    if not has_memory(tensor) or (unless_marked and _marks_under(tensor)):
        return
    vars(tensor.untyped_storage()).pop(_UNSHUFFLED, None)
    known, (start, end) = notes_of(tensor.untyped_storage()), _range_of(tensor)
    for each in [each for each in known if start <= each[0] and each[1] <= end]:
        del known[each]
    row_bytes = max(tensor.stride()[-2:]) * tensor.itemsize
    is_whole = tensor.dim() > 1 and not (
        start % 4 or row_bytes % order.run_bytes or (end - start) % (order.rows * row_bytes)
    )
    known[start, end] = _Mark(order, row_bytes, _checksum(_memory(tensor, start, end)) if is_whole else None)
    if not any_made:
        any_made = True
        _tell_watchers()


def notes_of(storage: Any) -> dict[tuple[int, int], _Mark]:
    return vars(storage).setdefault(_ATTRIBUTE, {})  # type: ignore[no-any-return]


def alias_of(storage: Any) -> Any:
    """Another storage for the same memory and notes. torch's compiler cannot take a wrapper that shares its part's."""
    alias = storage[0 : storage.nbytes()]
    setattr(alias, _ATTRIBUTE, notes_of(storage))
    return alias


def mark_unshuffled(tensor: Any) -> None:
    """For plain values that came from shuffled ones. A caller who thinks in bytes would take them for shuffled."""
    global any_unshuffled
    if has_memory(tensor):
        setattr(tensor.untyped_storage(), _UNSHUFFLED, True)
        if not any_unshuffled:
            any_unshuffled = True
            _tell_watchers()


def refuse_unshuffled(w: Tensor) -> None:
    """For a plain tensor that is about to be read as shuffled."""
    if has_memory(w) and hasattr(w.untyped_storage(), _UNSHUFFLED):
        raise ValueError(
            "the weights are said to be shuffled, but an operation on a shuffled tensor gave them as plain values; "
            "call shuffle_weight on them, or do that operation before shuffling"
        )


def is_all_marked(tensor: Tensor) -> bool:
    reach, end = _range_of(tensor)
    for low, high in sorted(_marks_under(tensor)):
        reach = max(reach, high) if low <= reach else reach
    return reach >= end


def order_held(tensor: Tensor) -> Order | None:
    """If this plain tensor is said to be shuffled, or its memory still has what was shuffled into it."""
    if is_marked(tensor):
        refuse_unshuffled(tensor)
        return next((each.order for each in _marks_under(tensor).values()), USUAL)
    for (start, end), (order, row_bytes, checksum) in _marks_under(tensor).items():
        if checksum is not None and torch.equal(_checksum(memory := _memory(tensor, start, end)), checksum):
            plain = unshuffled(memory.view(-1, row_bytes), order)
            if not torch.equal(_checksum(plain), checksum):  # With weights such as all ones, it cannot tell.
                return order
    return None


def refuse_lost_mark(w: Tensor) -> None:
    """For weights that are about to be read as plain."""
    if not hasattr(w.untyped_storage(), _ATTRIBUTE) or not (found := _marks_under(w)):
        return
    if not hasattr(w, "is_shuffled"):
        raise ValueError(
            "weights is a plain tensor in which a result of shuffle_weight was put, and lacks the attribute "
            "is_shuffled; on the tensor that you pass, set that to True, or to False if plain weights were loaded since"
        )
    if order_held(w):
        raise ValueError("weights has is_shuffled = False, but still holds a result of shuffle_weight; set it to True")
    for each in found:
        getattr(w.untyped_storage(), _ATTRIBUTE).pop(each, None)


def _tell_watchers() -> None:
    for each in before_first:
        each()


def _range_of(tensor: Any) -> tuple[int, int]:
    return (start := tensor.storage_offset() * tensor.itemsize), start + span(tensor) * tensor.itemsize


def _marks_under(tensor: Tensor) -> dict[tuple[int, int], _Mark]:
    known = dict(getattr(tensor.untyped_storage(), _ATTRIBUTE, {})) if has_memory(tensor) else {}
    start, end = _range_of(tensor) if known else (0, 0)
    return {(low, high): each for (low, high), each in known.items() if low < end and start < high}


def _memory(tensor: Tensor, start: int, end: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())[start:end]


def _checksum(memory: Tensor) -> Tensor:
    words = memory.view(-1)[: memory.numel() // _PERIOD * _PERIOD].view(torch.int32)
    return words.view(-1, _PERIOD // 4).sum(0, dtype=torch.int32)
