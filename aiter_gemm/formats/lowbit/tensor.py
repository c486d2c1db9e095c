"""What `aiter_gemm.quantized` returns: packed bytes, whose value to torch is the dequantized matrix."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...core.checks import listed
from ...core.elements import NAMES, cdiv
from ...core.operands import Operands, dense_strides, span
from ..tensor import FormattedTensor, Plain
from . import checkpoints
from .checkpoints import Origin, Read
from .format import name_of, weights
from .packing import STRIP, Packing, packed, row_scales, unpacked

_HALVES = torch.bfloat16, torch.float16
_PLAIN = *_HALVES, torch.float32, torch.float64


class QuantizedTensor(FormattedTensor):
    """A view of the dense matrices that `stored` stands for. Its values cannot be changed, only replaced by others'."""

    input_types = _HALVES
    expand_stored: ClassVar[Callable[[Tensor, str, int, torch.dtype], Tensor]] = weights  # `ops` puts a kernel here.

    stored: Tensor
    order: Tensor | None
    packing: Packing
    origin: Origin
    whole: tuple[int, ...]  # the shape of what is stored
    start: int  # of the view within that

    def __new__(cls, read: Read, dtype: torch.dtype, shape: Any = None, strides: Any = None, start: int = 0) -> Any:
        if shape is None:
            shape, strides = read.shape, dense_strides(read.shape)
        # A view that is made in inference mode is an inference tensor only if its base is.
        with torch.inference_mode(read.stored.is_inference()):
            self = Tensor._make_wrapper_subclass(cls, shape, strides, start, dtype=dtype, device=read.stored.device)
        self.stored, self.order, self.packing, self.origin, self.whole = read
        self.start = start
        self.form = read.packing, read.shape, start, read.order is None
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        context = tuple(self.packing), tuple(self.origin), self.whole, self.dtype, self.start
        return ["stored"] + ["order"] * (self.order is not None), context

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "QuantizedTensor":
        packing, origin, whole, dtype, start = context
        read = Read(parts["stored"], parts.get("order"), Packing(*packing), Origin(*origin), whole)
        return QuantizedTensor(read, dtype, shape, strides, start)

    def _stable_hash_for_caching(self) -> str:
        """For the compiler's cache on disk."""
        return repr((self.__tensor_flatten__(), self.shape, self.stride(), self.device, self.requires_grad))

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, values: Any) -> None:
        if not isinstance(values, QuantizedTensor):
            raise TypeError("a quantized weight cannot hold plain values; make a new parameter")
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.stored, self.order, self.packing, self.origin, self.whole = values._held()
        self.start, self.form = values.start, values.form

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor. In float32 none is rounded to 16 bits."""
        if dtype not in (None, *_PLAIN):
            raise TypeError(f"dtype is {dtype!r}; expected {listed(_PLAIN)}")
        values: Tensor = Plain.apply(self, torch.float32 if dtype == torch.float64 else dtype)
        return values.to(dtype or self.dtype)

    def to_checkpoint(self) -> dict[str, Tensor]:
        """The tensors that this was made from, by the names of its reader's arguments."""
        if not (self._is_whole() and self.origin.arguments):
            raise ValueError("only a whole quantized weight has a checkpoint's tensors, not a part or a transpose")
        return checkpoints.tensors_of(self._held())

    def share_memory_(self) -> Any:
        """torch's own would read the wrapper's storage, which has no memory."""
        for part in self.parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.stored.is_shared()

    def __dlpack__(self, *arguments: Any, **keywords: Any) -> Any:
        raise BufferError("DLPack cannot hold the format of a quantized weight; use its dequantize()")

    def address(self) -> int:
        stored = self.as_bytes() if self.start else None
        return (self.stored if stored is None else stored).data_ptr()

    def as_weights(self, operands: Operands) -> Operands | None:
        x, stored = operands.x, self._as_stored()
        is_linear = operands.scale_a is None and operands.scale_b is None and not (operands.recipe or operands.format)
        if stored is None or not is_linear or x.dtype not in _HALVES or (self.dim() == 3) != bool(operands.groups):
            return None
        if (order := self._own_order()) is not None:
            if order.dim() > 1:
                return None
            x = x.index_select(-1, order)
        return operands._replace(x=x, w=stored, format=name_of(self.packing, self.shape[-2]))

    def as_bytes(self) -> Tensor:
        """Of a view that `as_weights` takes, or of its transpose."""
        stored = self._as_stored()
        return self._as_stored(is_transposed=True) if stored is None else stored  # type: ignore[return-value]

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype, (n, k) = dtype or self.dtype, self.whole[-2:]
        stored, order, start = self.stored, self.order, self.start
        if stored.dim() == 3 and self.numel():  # A loop over the experts should not decode them all each time.
            first, last = start // (n * k), cdiv(start + span(self), n * k)
            stored, order, start = stored[first:last], None if order is None else order[first:last], start % (n * k)
        has_rows = self.packing.has_row_scales
        values = type(self).expand_stored(stored, name_of(self.packing, n), k, torch.float32 if has_rows else dtype)
        if has_rows:
            values = (values * row_scales(stored, n)[..., None]).to(dtype)
        if order is not None:
            values = values.take_along_dim(order.argsort(-1)[..., None, :], -1)
        return values.as_strided(self.shape, self.stride(), start)

    def write(self, values: Tensor) -> None:
        raise RuntimeError("a quantized weight cannot be changed in place, except by copy_ from another of its kind")

    def copy_from(self, source: Tensor) -> None:
        if not isinstance(source, QuantizedTensor):
            raise TypeError(f"the source is a {type(source).__name__}; expected a weight from aiter_gemm.quantized")
        if source.shape != self.shape:
            raise ValueError(f"the source has shape {list(source.shape)}; expected {list(self.shape)}")
        if self.packing.scales in ("bf16", "fp16") and source.packing.scales in ("bf16", "fp16"):
            source = source._cast(self.dtype)
        if source.packing != self.packing or (self.order is None and source.order is not None):
            raise ValueError(f"the source is {source._kind()}; expected {self._kind()}")
        is_transposed = self._as_stored() is None
        target, values = self._as_stored(is_transposed), source._as_stored(is_transposed)
        rows = 0 if target is None else self.shape[-1 if is_transposed else -2]
        if target is None or values is None or (rows != self.whole[-2] and (rows % STRIP or self.order is not None)):
            raise ValueError(
                f"copy_ takes whole quantized weights or experts, or without act-order their rows in multiples of "
                f"{STRIP}; both may be transposed, but not just one"
            )
        target.copy_(values)
        if (order := self._own_order()) is not None:
            order.copy_(order.sort().values if source.order is None else source._own_order())  # type: ignore[arg-type]

    def viewed(self, view: Any, *arguments: Any, **keywords: Any) -> Any:
        def wrapped(like: Tensor) -> Tensor:
            if like.dtype != self.dtype or like.is_neg() or like.is_conj():
                raise RuntimeError(f"{view} is not offered for a quantized weight; use its dequantize()")
            with torch.inference_mode(self.stored.is_inference()):
                read = tree_map_only(Tensor, Tensor.detach, self._held()[:2])
            held = Read(*read, *self._held()[2:])  # type: ignore[call-arg]
            return QuantizedTensor(held, self.dtype, like.shape, like.stride(), like.storage_offset())

        if view in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return wrapped(self)
        dense = torch.empty(self.whole, dtype=self.dtype, device="meta")
        result = view(dense.as_strided(self.shape, self.stride(), self.start), *arguments, **keywords)
        return tree_map_only(Tensor, wrapped, result)

    def copied(self, make_copy: Any, **keywords: Any) -> Tensor:
        dtype, order = keywords.get("dtype") or self.dtype, keywords.get("memory_format")
        if dtype not in _HALVES or not (self.is_contiguous() or order in (None, torch.preserve_format)):
            return make_copy(self.read(), **keywords)  # type: ignore[no-any-return]
        cast = self._trimmed()._cast(dtype)
        moves = {name: value for name, value in keywords.items() if name not in ("dtype", "memory_format")}
        parts = tree_map_only(Tensor, lambda part: make_copy(part, **moves), cast._held()[:2])
        return QuantizedTensor(Read(*parts, *cast._held()[2:]), dtype, cast.shape, cast.stride(), cast.start)  # type: ignore[call-arg]

    def alike(self, values: Tensor) -> Tensor:
        return values

    def _held(self) -> Read:
        return Read(self.stored, self.order, self.packing, self.origin, self.whole)

    def _kind(self) -> str:
        codes, depth, scales, has_zeros, _ = self.packing
        groups = f"with {scales} scales for each {depth}" if self.packing.scale_size else "with row scales"
        return f"{codes} {groups}{' and zero points' * has_zeros}{', in act-order' * (self.order is not None)}"

    def _cast(self, dtype: torch.dtype) -> "QuantizedTensor":
        """16-bit scales follow the type, as they do when a model that holds them as buffers is cast."""
        read = self._held()
        if read.packing.scales in ("bf16", "fp16") and read.packing.scales != NAMES[dtype]:
            parts: Any = unpacked(read.stored, read.packing, *read.shape[-2:])
            packing = read.packing._replace(scales=NAMES[dtype])
            forms = tuple((name, shape, dtype if was in _HALVES else was) for name, shape, was in self.origin.arguments)
            stored = packed(parts._replace(scales=parts.scales.to(dtype)), packing)
            read = read._replace(stored=stored, packing=packing, origin=self.origin._replace(arguments=forms))
        return QuantizedTensor(read, dtype, self.shape, self.stride(), self.start)

    def _trimmed(self) -> "QuantizedTensor":
        """With only the memory of its own rows and experts, if it is a view of some."""
        is_transposed = self._as_stored() is None
        if (stored := self._as_stored(is_transposed)) is None or stored is self.stored:
            return self
        whole = _swapped(self.shape) if is_transposed else tuple(self.shape)
        read = Read(stored, self._own_order(), self.packing, self.origin._replace(arguments=()), whole)
        strides = dense_strides(whole)
        return QuantizedTensor(read, self.dtype, self.shape, _swapped(strides) if is_transposed else strides)

    def _own_order(self) -> Tensor | None:
        """Of a view that `_as_stored` takes."""
        if self.order is None or self.order.dim() == 1:
            return self.order
        expert = self.start // max(math.prod(self.whole[-2:]), 1)
        return self.order[expert] if self.dim() == 2 else self.order[expert:][: self.shape[0]]

    def _is_whole(self) -> bool:
        return self.shape == self.whole and self.is_contiguous()

    def _as_stored(self, is_transposed: bool = False) -> Tensor | None:
        """The strips of this view, if it is whole rows of some experts, and starts a strip."""
        (n, k), shape, strides = self.whole[-2:], tuple(self.shape), self.stride()
        if is_transposed:
            shape, strides = _swapped(shape), _swapped(strides)
        dense = zip(shape[::-1], strides[::-1], (1, k, n * k), strict=False)
        if len(shape) not in (2, len(self.whole)) or not all(
            size < 2 or step == wanted for size, step, wanted in dense
        ):
            return None
        if shape == self.whole:
            return self.stored
        if not self.numel() or shape[-1] != k:
            return None
        expert, within = divmod(self.start, n * k)
        if within % (STRIP * k) or within // k + shape[-2] > n:
            return None
        strips = self.stored.narrow(-2, within // (STRIP * k), cdiv(shape[-2], STRIP))
        return strips if strips.dim() == 2 else strips[expert] if len(shape) == 2 else strips[expert:][: shape[0]]


def _swapped(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return *sizes[:-2], *sizes[:-3:-1]


torch.serialization.add_safe_globals([QuantizedTensor])
