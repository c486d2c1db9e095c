"""What `shuffle_weight` returns: shuffled bytes, whose value to torch is the logical matrix.

Its address, strides and storage are those of the bytes, which is what aiter's callers take it for.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

from ..core.elements import cdiv
from ..core.operands import Operands, span
from . import marks
from .shuffled import K_MULTIPLE, USUAL, Order, Shuffled, is_marked, shuffled, unshuffled
from .tensor import FormattedTensor

_READ_IN_PLACE = ("", None, None), ("1x128/128x128", None, None), ("1x32/1x32", 1, 1)  # recipes, and fp4's pairs


class ShuffledTensor(FormattedTensor):
    """A view of the logical values of `stored`. The order only moves bytes within a group of rows."""

    stored: Tensor  # [..., N, K], contiguous
    order: Order
    start: int  # of the view within `stored`, in the view's elements
    form: tuple[Order, int, int]  # with K, and where the view starts within a group of rows
    is_new: bool = False  # straight from `shuffle_weight`

    def __new__(cls, stored: Tensor, order: Order, dtype: torch.dtype, shape: Any, strides: Any, start: int) -> Any:
        offset = stored.storage_offset() * stored.itemsize // dtype.itemsize + start
        # A view that is made in inference mode is an inference tensor only if its base is.
        with torch.inference_mode(stored.is_inference()):
            self = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=stored.device)
            if marks.has_memory(stored):
                with no_dispatch():
                    self.set_(marks.alias_of(stored.untyped_storage()), offset, shape, strides)
        self.stored, self.order, self.start = stored, order, start
        width = self._width()
        self.form = order, width, start % max(1, order.rows * width)
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    @classmethod
    def around(cls, stored: Tensor, order: Order = USUAL) -> "ShuffledTensor":
        """For bytes that are shuffled already."""
        marks.mark(stored, order)
        return cls(stored, order, stored.dtype, stored.shape, stored.stride(), 0)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["stored"], (tuple(self.order), self.dtype, self.start)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "ShuffledTensor":
        order, dtype, start = context
        marks.mark(parts["stored"], Order(*order), unless_marked=True)
        return ShuffledTensor(parts["stored"], Order(*order), dtype, shape, strides, start)

    @property
    def is_shuffled(self) -> bool | str:
        return self.order.variant or True

    @is_shuffled.setter
    def is_shuffled(self, value: Any) -> None:
        """aiter's callers say what they have written. A plain tensor was taken for values, and converted."""
        if self._was_converted(False) and value:
            raise ValueError(
                "is_shuffled is set after a plain tensor was copied in, and shuffled on the way; if that tensor held "
                "shuffled bytes, set is_shuffled = True on it and copy it again, or else leave the attribute alone"
            )
        self.is_new = self.is_new and bool(value)

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, values: Any) -> None:
        if not isinstance(values, ShuffledTensor):
            values = self._holding(values.detach(), marks.order_held(values))
        if not isinstance(values, ShuffledTensor):
            raise ValueError(
                f"a shuffled tensor cannot hold values of shape {list(values.shape)}; make a new parameter"
            )
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.stored, self.order, self.start, self.form = values.stored, values.order, values.start, values.form

    def _holding(self, values: Tensor, order: Order | None) -> Tensor:
        if not values.numel():  # which frees the weights
            return ShuffledTensor(values.new_empty(0, 0), self.order, values.dtype, values.shape, values.stride(), 0)
        if order:
            return self.around(values.contiguous(), order)
        if isinstance(converted := self._shuffled(values), ShuffledTensor):
            converted._was_converted(True)
        return converted

    def _was_converted(self, now: bool) -> bool:
        """Whether the last copy into this memory was of plain values. From here on the answer is `now`."""
        notes = vars(self.stored.untyped_storage()) if marks.has_memory(self.stored) else {}
        before, notes["was_converted"] = notes.get("was_converted", False), now
        return before

    address = Tensor.data_ptr

    def as_weights(self, operands: Operands) -> Operands | None:
        is_batch = self.dim() == 3 and bool(operands.recipe) and operands.groups is None and self.is_contiguous()
        is_whole = (self.dim() == 2 or is_batch) and self._is_in_order(self.shape, self.stride())
        kind = operands.recipe, operands.x_pairs, operands.w_pairs
        is_read = self.order == USUAL and (is_batch or kind in _READ_IN_PLACE)
        is_linear = operands.addend is None and operands.alpha == 1 and is_read
        if not (is_whole and is_linear) or operands.format or self.shape[-1] % K_MULTIPLE:
            return None
        return operands._replace(w=self.as_bytes(), format=Shuffled.name)

    def as_bytes(self) -> Tensor:
        """The same memory as a plain tensor."""
        stored = self.stored
        if (self.dtype, self.shape, self.stride()) == (stored.dtype, stored.shape, stored.stride()):
            return stored
        return self._placed(stored.view(-1).view(self.dtype), self.start)

    def for_foreign_operator(self) -> Tensor:
        """The bytes. The engines call aiter's functions inside their own operators, and say that they are shuffled."""
        memory = self.as_bytes().detach()
        memory.is_shuffled = self.is_shuffled  # type: ignore[attr-defined]
        return memory

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        groups, start = self._groups()
        return self._placed(unshuffled(groups, self.order), start).to(dtype or self.dtype)

    def write(self, values: Tensor) -> None:
        groups, start = self._groups()
        plain = torch.empty_like(groups) if self._fills(groups) else unshuffled(groups, self.order)
        self._placed(plain, start).copy_(values)
        groups.copy_(shuffled(plain, self.order))
        marks.mark(groups, self.order)

    def viewed(self, view: Any, *arguments: Any, **keywords: Any) -> Any:
        stored = self.stored
        if view is torch.ops.aten.detach.default and _is_within("_save_to_state_dict"):
            return self.read()  # A checkpoint's writer may go by the address, as safetensors does.

        def wrapped(like: Tensor) -> Tensor:
            if like.is_neg() or like.is_conj():
                raise RuntimeError(f"{view} is not offered for a shuffled tensor; use its dequantize()")
            start = like.storage_offset() - stored.storage_offset() * stored.itemsize // like.itemsize
            with torch.inference_mode(stored.is_inference()):
                alias = stored.detach()
            return ShuffledTensor(alias, self.order, like.dtype, like.shape, like.stride(), start)

        return tree_map_only(Tensor, wrapped, view(self.as_bytes(), *arguments, **keywords))

    def copied(self, make_copy: Any, **keywords: Any) -> Tensor:
        groups = self._groups()[0]
        keeps_strides = self.is_contiguous() or keywords.get("memory_format") in (None, torch.preserve_format)
        if not (
            keeps_strides and self._fills(groups) and (keywords.get("dtype") or self.dtype).itemsize == self.itemsize
        ):
            return self.alike(make_copy(self.read(), **keywords))
        marks.mark(stored := make_copy(groups, **keywords), self.order)
        return ShuffledTensor(stored, self.order, stored.dtype, self.shape, self.stride(), 0)

    def alike(self, values: Tensor) -> Tensor:
        flipped = (*self.shape[:-2], *self.shape[:-3:-1]), (*self.stride()[:-2], *self.stride()[:-3:-1])
        is_whole = self._is_in_order(self.shape, self.stride()) or self._is_in_order(*flipped)
        result = self._shuffled(values) if is_whole else values
        marks.mark_unshuffled(result)
        return result

    def note_use(self, operator: Any, others: list[Tensor], results: list[Tensor]) -> None:
        if any(map(is_marked, others)):
            raise ValueError(f"{operator} cannot mix a shuffled tensor with a plain one that is marked is_shuffled")
        for each in results:
            if each.itemsize == self.itemsize and each.numel() >= self.numel():
                marks.mark_unshuffled(each)

    def _shuffled(self, values: Tensor) -> Tensor:
        if values.dim() < 2:
            return values
        is_transposed = not values.is_contiguous() and values.mT.is_contiguous()
        rows = values.mT if is_transposed else values
        if rows.shape[-2] % self.order.rows or rows.shape[-1] * rows.itemsize % self.order.run_bytes:
            return values
        marks.mark(stored := shuffled(rows, self.order), self.order)
        like = stored.mT if is_transposed else stored
        return ShuffledTensor(stored, self.order, like.dtype, like.shape, like.stride(), 0)

    def copy_to(self, target: Tensor) -> None:
        """A plain tensor gets the bytes, as aiter's callers expect. A layer that loads a checkpoint expects values."""
        source = self if self.itemsize == target.itemsize else self.copied(torch.ops.aten._to_copy, dtype=target.dtype)
        wants_values = not is_marked(target) and _is_within("_load_from_state_dict")
        if wants_values or not (isinstance(source, ShuffledTensor) and source._fills(source._groups()[0])):
            marks.mark_unshuffled(target.copy_(self.read()))
        else:
            marks.mark(target.copy_(source.as_bytes()), self.order)

    def copy_from(self, source: Tensor) -> None:
        order = None if isinstance(source, FormattedTensor) else marks.order_held(source)
        super().copy_from(unshuffled(source, order) if order else source)
        self._was_converted(not (order or isinstance(source, FormattedTensor)))

    def _width(self) -> int:
        """K, in this view's elements."""
        return self.stored.shape[-1] * self.stored.itemsize // self.itemsize

    def _is_in_order(self, shape: Any, strides: Any) -> bool:
        width = self._width()
        if len(shape) < 2 or shape[-1] != width or shape[-2] % self.order.rows:
            return False
        group = self.order.rows * width
        return not group or (
            tuple(strides[-2:]) == (width, 1) and not any(n % group for n in (self.start, *strides[:-2]))
        )

    def _groups(self) -> tuple[Tensor, int]:
        """The stored groups of rows that the view touches, as a matrix, and where it starts in them."""
        width = self._width()
        group = max(1, self.order.rows * width)
        first, last = self.start // group, cdiv(self.start + span(self), group)
        flat = self.stored.view(-1).view(self.dtype)[first * group : last * group]
        return flat.view(flat.numel() // max(1, width), width), self.start - first * group

    def _fills(self, groups: Tensor) -> bool:
        return self.numel() == span(self) == groups.numel() and 0 not in self.stride()

    def _placed(self, memory: Tensor, start: int) -> Tensor:
        return memory.as_strided(self.shape, self.stride(), memory.storage_offset() + start)


def _is_within(method: str) -> bool:
    """A module saves and loads by the same operations as aiter's callers use, so only the caller tells them apart."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != method:
        frame = frame.f_back
    return frame is not None


torch.serialization.add_safe_globals([ShuffledTensor])
