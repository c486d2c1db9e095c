"""A weight in a format, as a tensor whose value is the logical matrix. No move or copy parts bytes and meaning."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core.operands import Operands

aten = torch.ops.aten
_COPIES = aten.clone, aten._to_copy, aten._pin_memory
_JOINS = aten.cat, aten.stack, aten.index, aten.index_select
_ON_VALUES = "aten", "prim", "c10d", "_c10d", "_dtensor", "fsdp", "inductor", "quantized", "mkl", "onednn", "aiter_gemm"
_ABOUT_MEMORY = aten.record_stream, aten.is_pinned


class FormattedTensor(Tensor):
    """Views and copies keep the format, and what is written is converted. Any other operation gets plain values.

    Autograd sees only the logical matrix, so gradients are plain. A subclass has torch's `__tensor_flatten__` and
    `__tensor_unflatten__`, and the methods that raise `NotImplementedError` here.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    input_types: ClassVar[tuple[torch.dtype, ...]] = ()  # that it is multiplied with, whatever its own dtype is
    form: Any  # equal for two tensors of the same shape and strides only if `as_weights` treats them alike

    @property
    def _dynamo_static_indices(self) -> set[int]:
        """As `torch._dynamo.mark_static` leaves it, for a view.

        torch's compiler replays the view on its base. A size that was given as -1 then has a symbol with no source,
        and whether its guards can be written depends on the process's hash seed.
        """
        return set() if self._base is None else set(range(self.dim()))

    def dequantize(self) -> Tensor:
        """The values as a plain tensor, which shares no memory with this one."""
        return Plain.apply(self, None)  # type: ignore[no-any-return]

    def address(self) -> int:
        """Of `as_bytes`, but quicker."""
        raise NotImplementedError

    def as_bytes(self) -> Tensor:
        """The plain tensor that `as_weights` gives for `w`."""
        raise NotImplementedError

    def as_weights(self, operands: Operands) -> Operands | None:
        """`operands`, whose `w` this is, with the stored tensors and their format. None if no kernel reads it so."""
        raise NotImplementedError

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        """`dequantize`, unseen by autograd."""
        raise NotImplementedError

    def write(self, values: Tensor) -> None:
        raise NotImplementedError

    def viewed(self, view: Any, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def copied(self, make_copy: Any, **keywords: Any) -> Tensor:
        raise NotImplementedError

    def alike(self, values: Tensor) -> Tensor:
        """Values that were joined or picked from such tensors: in this format, if it can hold them."""
        raise NotImplementedError

    def note_use(self, operator: Any, others: list[Tensor], results: list[Tensor]) -> None:
        """Sees the plain tensors that an operation has read beside this one's values, and those that it gave."""

    def for_foreign_operator(self) -> Tensor:
        """What an operator gets whose namespace starts with none of `_ON_VALUES`."""
        return self.read()

    def copy_to(self, target: Tensor) -> None:
        target.copy_(self.read())

    def copy_from(self, source: Tensor) -> None:
        self.write(source.read() if isinstance(source, FormattedTensor) else source)

    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.__tensor_flatten__()[0]]  # type: ignore[attr-defined]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        keywords, kind, first = keywords or {}, operator.overloadpacket, arguments[0] if arguments else None
        if torch.Tag.inplace_view in operator.tags and kind is not aten.detach_:
            raise RuntimeError(f"{operator} would part a {cls.__name__} from its memory; use its dequantize()")
        # In inference mode, operations such as `reshape` and `to` arrive whole.
        if (result := operator.decompose(*arguments, **keywords)) is not NotImplemented:
            return result
        if not operator.namespace.startswith(_ON_VALUES):
            others, named = tree_map_only(FormattedTensor, lambda t: t.for_foreign_operator(), (arguments, keywords))
            return operator(*others, **named)
        if kind is aten.copy_:
            source: Any = arguments[1]
            first.copy_from(source) if isinstance(first, FormattedTensor) else source.copy_to(first)
            return first
        if kind is aten._foreach_copy_:
            for target, source in zip(arguments[0], arguments[1], strict=True):
                aten.copy_.default(target, source)
            return None
        if isinstance(first, FormattedTensor):
            if operator.is_view or kind is aten._unsafe_view:
                return first.viewed(operator, *arguments[1:], **keywords)
            if kind in _COPIES:
                return first.copied(operator, **keywords)
            if kind in _ABOUT_MEMORY:
                return [operator(part, *arguments[1:], **keywords) for part in first.parts()][0]  # noqa: RUF015
            if kind is aten.detach_:
                return first
        result = _on_values(operator, arguments, keywords)
        if kind in _JOINS and "out" not in keywords:
            model = next((each for each in tree_leaves(first) if isinstance(each, FormattedTensor)), None)
            return result if model is None else model.alike(result)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        made = memo[id(self)] = Tensor.detach(self).clone().requires_grad_(self.requires_grad)
        vars(made).update(copy.deepcopy({name: vars(self)[name] for name in vars(self).keys() - vars(made)}, memo))
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        names, context = self.__tensor_flatten__()  # type: ignore[attr-defined]
        parts, is_parameter = {name: getattr(self, name) for name in names}, isinstance(self, torch.nn.Parameter)
        return restored, (
            type(self),
            parts,
            context,
            tuple(self.shape),
            self.stride(),
            self.requires_grad,
            is_parameter,
        )

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        raise RuntimeError(f"NumPy cannot hold the format of a {type(self).__name__}; use its dequantize()")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def restored(
    cls: Any, parts: dict[str, Tensor], context: Any, shape: Any, strides: Any, requires_grad: bool, is_parameter: bool
) -> Tensor:
    """Users' pickles name this function, and the class."""
    tensor: Tensor = cls.__tensor_unflatten__(parts, context, shape, strides)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([restored])


class Plain(torch.autograd.Function):
    """`read`, with a gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: FormattedTensor, dtype: torch.dtype | None) -> Tensor:
        return tensor.read(dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


def _on_values(operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Runs the operator on plain copies, and stores those that it changes."""
    given = {id(each): each for each in tree_leaves((arguments, keywords)) if isinstance(each, FormattedTensor)}
    plain = {key: each.read() for key, each in given.items()}
    others, named = tree_map_only(FormattedTensor, lambda each: plain[id(each)], (arguments, keywords))
    result = operator(*others, **named)
    for position, declared in enumerate(operator._schema.arguments):
        if declared.alias_info is not None and declared.alias_info.is_write:
            for each in tree_leaves(arguments[position] if position < len(arguments) else keywords.get(declared.name)):
                if isinstance(each, FormattedTensor):
                    each.write(plain[id(each)])
    sources = {id(plain[key]): each for key, each in given.items()}
    read, made = (
        [each for each in tree_leaves(some) if isinstance(each, Tensor) and id(each) not in sources]
        for some in ((others, named), result)
    )
    next(iter(given.values())).note_use(operator, read, made)
    return tree_map_only(Tensor, lambda each: sources.get(id(each), each), result)
