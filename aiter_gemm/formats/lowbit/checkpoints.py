"""Each kind of checkpoint's tensors as `Parts`, and back. Every tensor may have a leading dimension of experts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core import checks
from ...core.elements import AS_INTEGERS, FLOATS, NAMES, cdiv
from .packing import SCALE_TYPES, STEP, Packing, Parts, packed, unpacked

_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # that hold a word's eight columns
_AWQ_COLUMNS = 0, 2, 4, 6, 1, 3, 5, 7
_SCALE_NAMES = {dtype: name for name, dtype in SCALE_TYPES.items()}
_BYTES = torch.uint8, torch.int8, torch.float4_e2m1fn_x2
_TOO_FINE = (
    "copy_ has given this weight finer scales than its reader's tensors can hold; use the source's to_checkpoint()"
)


class Origin(NamedTuple):
    """What is needed to give the checkpoint's tensors back."""

    reader: str
    block: tuple[int, int]  # the rows, and the elements of K, that shared a scale
    arguments: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]  # each tensor's name, shape and dtype


class Read(NamedTuple):
    stored: Tensor
    order: Tensor | None  # for each stored column, that of the matrix
    packing: Packing
    origin: Origin
    shape: tuple[int, ...]


def awq(given: dict[str, Any]) -> Read:
    qweight, scales, qzeros = _tensors(given)
    _require_matrices("qweight", qweight, (torch.int32,), "[K, N / 8]")
    *experts, k, words = qweight.shape
    groups = _count_groups("scales", scales, -2, k, (*experts, -1, 8 * words), "qweight", qweight)
    _require_words("qzeros", qzeros, (*experts, groups, words))
    codes, zeros = (_reordered(_fields(each, 4), _AWQ_NIBBLES).mT for each in (qweight, qzeros))
    return _read("awq", given, "int4", Parts(codes, scales.mT, zeros), k // groups)


def gptq(given: dict[str, Any]) -> Read:
    qweight, scales, qzeros, g_idx = _tensors(given, "g_idx")
    _require_matrices("qweight", qweight, (torch.int32,), "[K * bits / 32, N]")
    _require_matrices("qzeros", qzeros, (torch.int32,), "[K / G, N * bits / 32]")
    *experts, words, n = qweight.shape
    widths = (8, 4) if _is_of_8_bits(g_idx, words) else (4, 8)
    if (bits := next((bits for bits in widths if qzeros.shape[-1] == cdiv(n * bits, 32)), 0)) == 0:
        raise ValueError(
            f"qzeros has shape {list(qzeros.shape)}; expected {cdiv(n, 8)} columns for 4 bits or {cdiv(n, 4)} for 8, "
            f"because qweight has {n}"
        )
    k = words * 32 // bits
    groups = _count_groups("scales", scales, -2, k if g_idx is None else 0, (*experts, -1, n), "qweight", qweight)
    _require_words("qzeros", qzeros, (*experts, groups, qzeros.shape[-1]))
    # GPTQModel takes the ones from a whole word, so a zero point of 0 has borrowed from its neighbour.
    zeros = _fields(qzeros + _ones(bits), bits)[..., :n].mT
    return _in_groups("gptq", given, bits, Parts(_fields(qweight.mT, bits), scales.mT, zeros), g_idx)


def compressed_tensors(given: dict[str, Any], bits: int | None) -> Read:
    words, scales, zeros, g_idx = _tensors(given, "weight_zero_point", "g_idx")
    _require_matrices("weight_packed", words, (torch.int32,), "[N, K * bits / 32]")
    if bits is not None and not (isinstance(bits, int) and bits in (4, 8)):
        raise ValueError(f"bits is {bits!r}; expected 4 or 8")
    *experts, n, _ = words.shape
    is_packed = zeros is not None and zeros.dtype == torch.int32
    has_wide_zeros = is_packed and zeros.shape[-2:-1] == (cdiv(n, 4),) != (cdiv(n, 8),)
    bits = bits or (8 if has_wide_zeros or _is_of_8_bits(g_idx, words.shape[-1]) else 4)
    k = words.shape[-1] * 32 // bits if g_idx is None else 0
    groups = _count_groups("weight_scale", scales, -1, k, (*experts, n, -1), "weight_packed", words)
    if is_packed:
        _require_words("weight_zero_point", zeros, (*experts, cdiv(n * bits, 32), groups))
        zeros = _fields(zeros.mT, bits)[..., :n].mT
    elif zeros is not None:
        checks.require_dtype("weight_zero_point", zeros, (torch.int32, torch.int8))
        checks.require_shape("weight_zero_point", zeros, (*experts, n, groups), ", as weight_scale has")
        zeros = zeros.view(torch.uint8) + (1 << bits - 1)
        _refuse(zeros >= 16 if bits == 4 else None, "weight_zero_point has a value outside -8 to 7")
    return _in_groups("compressed_tensors", given, bits, Parts(_fields(words, bits), scales, zeros), g_idx)


def mxfp4(given: dict[str, Any]) -> Read:
    blocks, scales = _tensors(given)
    _require_matrices("scales", scales, (torch.uint8, torch.float8_e8m0fnu), "[N, K / 32]")
    checks.require_dtype("blocks", blocks, _BYTES)
    *rows, groups = scales.shape
    if blocks.shape not in ((*rows, groups, 16), (*rows, 16 * groups)):
        raise ValueError(
            f"blocks has shape {list(blocks.shape)}; expected {[*rows, groups, 16]} or {[*rows, 16 * groups]}, "
            f"because scales has shape {list(scales.shape)}"
        )
    _refuse(scales.view(torch.uint8) == 255, "scales holds NaN")
    codes = _fields(blocks.view(torch.uint8).reshape(*rows, 16 * groups), 4)
    return _read("mxfp4", given, "fp4", Parts(codes, scales.view(torch.float8_e8m0fnu)), 32)


def nvfp4(given: dict[str, Any]) -> Read:
    weight, scales, overall = _tensors(given, "weight_scale_2")
    _require_matrices("weight", weight, _BYTES, "[N, K / 2]")
    checks.require_dtype("weight_scale", scales, (torch.float8_e4m3fn,))
    *rows, pairs = weight.shape
    checks.require_shape("weight_scale", scales, (*rows, cdiv(pairs, 8)), ", a scale for each 16 weights")
    _refuse(scales.view(torch.uint8) & 127 == 127, "weight_scale holds NaN")
    of_rows = torch.ones(rows, device=weight.device, dtype=torch.float32)
    if overall is not None:
        of_rows = _by_block("weight_scale_2", overall, (*rows, 1), None)[0][..., 0]
    return _read("nvfp4", given, "fp4", Parts(_fields(weight.view(torch.uint8), 4), scales, None, of_rows), 16)


def fp8(given: dict[str, Any], block: tuple[int, int] | None) -> Read:
    weight, scale = _tensors(given)
    _require_matrices("weight", weight, checks.FP8_TYPES, "[N, K]")
    codes = weight.view(torch.uint8)
    _refuse(codes == 128 if weight.dtype == torch.float8_e4m3fnuz else codes & 127 == 127, "weight holds NaN")
    scales, height, depth = _by_block("scale", scale, tuple(weight.shape), block)
    parts = Parts(codes, scales) if scales.shape[-1] > 1 else Parts(codes, None, None, scales[..., 0])
    return _read("fp8", given, NAMES[weight.dtype], parts, depth, height)


def tensors_of(read: Read) -> dict[str, Tensor]:
    """Those that the reader was given, by its arguments' names."""
    (reader, (height, group), arguments), (n, k) = read.origin, read.shape[-2:]
    parts, bits = unpacked(read.stored, read.packing, n, k), read.packing.bits
    every = max(1, group // read.packing.depth) if group < k else cdiv(k, read.packing.depth) or 1
    codes: Any = parts.codes
    scales: Any = parts.row_scales[..., None] if parts.scales is None else _once(parts.scales, every)  # type: ignore[index]
    zeros: Any = None if parts.zeros is None else _once(parts.zeros, every)
    g_idx = (torch.arange(k, device=codes.device) // max(group, 1)).expand(*codes.shape[:-2], k)
    if read.order is not None:
        back = read.order.argsort(-1)
        codes, g_idx = codes.take_along_dim(back[..., None, :], -1), g_idx.take_along_dim(back, -1)
    is_packed = dict(each[::2] for each in arguments).get("weight_zero_point") == torch.int32
    makers: dict[str, Callable[[], Tensor]] = {
        "awq qweight": lambda: _words(_reordered(codes.mT, _AWQ_COLUMNS), 4),
        "awq qzeros": lambda: _words(_reordered(zeros.mT, _AWQ_COLUMNS), 4),
        "gptq qweight": lambda: _words(codes, bits).mT,
        "gptq qzeros": lambda: _words(zeros.mT, bits) - _ones(bits),
        "awq scales": lambda: scales.mT, "gptq scales": lambda: scales.mT, "g_idx": lambda: g_idx,
        "weight_packed": lambda: _words(codes, bits), "weight_scale": lambda: scales,
        "weight_zero_point": lambda: _words(zeros.mT, bits).mT if is_packed else zeros - (1 << bits - 1),
        "blocks": lambda: _bytes(codes, 4), "mxfp4 scales": lambda: scales, "weight": lambda: _bytes(codes, bits),
        "weight_scale_2": lambda: parts.row_scales,  # type: ignore[dict-item, return-value]
        "scale": lambda: _once(scales.mT, height).mT,
    }  # fmt: skip

    def restored(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = (makers.get(f"{reader} {name}") or makers[name])()
        if 0 < math.prod(shape) < values.numel():  # It was repeated for each row.
            values = _once(values.reshape(-1), values.numel() // math.prod(shape))
        if values.dtype == torch.float32 != dtype:
            _refuse((values.to(dtype).float() != values) & ~values.isnan(), _TOO_FINE)
        values = values.view(dtype) if values.itemsize == 1 else values.to(dtype)
        return values.reshape(shape).clone(memory_format=torch.contiguous_format)

    return {name: restored(name, *form) for name, *form in arguments}  # type: ignore[arg-type]


def _once(factors: Tensor, every: int) -> Tensor:
    """The first of each run along the last dimension, which the others must repeat."""
    bits = factors.view(AS_INTEGERS[factors.itemsize])
    firsts = torch.arange(bits.shape[-1], device=bits.device) // every * every
    _refuse(bits != bits[..., firsts] if every > 1 else None, _TOO_FINE)
    return factors[..., ::every]


def _read(
    reader: str, given: dict[str, Any], codes: str, parts: Parts, group: int, height: int = 1,
    order: Tensor | None = None,
) -> Read:  # fmt: skip
    k = parts.codes.shape[-1]
    depth = STEP if group >= k and reader not in ("mxfp4", "nvfp4") else math.gcd(group, STEP)

    def repeated(factors: Tensor | None) -> Tensor | None:
        if factors is None or group == depth:
            return factors
        return factors[..., torch.arange(0, k, depth, device=factors.device) // group]

    scales = "none" if parts.scales is None else _SCALE_NAMES[parts.scales.dtype]
    packing = Packing(codes, depth, scales, parts.zeros is not None, parts.row_scales is not None)
    stored = packed(parts._replace(scales=repeated(parts.scales), zeros=repeated(parts.zeros)), packing)
    arguments = tuple((name, tuple(each.shape), each.dtype) for name, each in given.items() if each is not None)
    return Read(stored, order, packing, Origin(reader, (height, group), arguments), tuple(parts.codes.shape))


def _in_groups(reader: str, given: dict[str, Any], bits: int, parts: Any, g_idx: Tensor | None) -> Read:
    """With the columns of each group next to each other."""
    *experts, _, k = parts.codes.shape
    groups, order = parts.scales.shape[-1], None
    group = cdiv(k, groups)
    if g_idx is not None:
        checks.require_dtype("g_idx", g_idx, (torch.int32, torch.int64))
        checks.require_shape("g_idx", g_idx, (*experts, k), f", for {bits}-bit weights")
    if g_idx is not None and g_idx.numel() and not g_idx.is_meta:
        ids, order = g_idx.sort(stable=True)
        group = max(1, int((ids.reshape(-1, k)[0] == 0).sum()))
        if cdiv(k, group) != groups or not (ids == torch.arange(k, device=ids.device) // group).all():
            raise ValueError(
                f"g_idx has values from {int(ids.min())} to {int(ids.max())}; expected each of 0 to {groups - 1}, the "
                "groups of the scales, equally often, but for a shorter last one"
            )
        if torch.equal(ids, g_idx):
            order = None
        else:
            parts = parts._replace(codes=parts.codes.take_along_dim(order[..., None, :], -1))
    return _read(reader, given, f"int{bits}", parts, group, order=order)


def _by_block(name: str, scale: Tensor, shape: tuple[int, ...], block: Any) -> tuple[Tensor, int, int]:
    """In fp32 with a row for each of the weights', and the size of a block."""
    checks.require_dtype(name, scale, checks.SCALE_TYPES)
    _refuse(scale.view(torch.uint8) == 255 if scale.itemsize == 1 else None, f"{name} holds NaN")
    if block is not None and not (isinstance(block, tuple | list) and len(block) == 2):
        raise TypeError(f"block is {block!r}; expected a pair such as (128, 128)")
    *experts, n, k = shape
    given, scale = list(scale.shape), scale.float()
    if scale.numel() == 1 or given in (experts, [*experts, 1]):
        scale = scale.reshape(-1).expand(math.prod(experts)).reshape(*experts, 1, 1)
    elif given == [*experts, n] or (given == [*experts, 1, n] and not _side(k, n, block[1] if block else 128)):
        scale = scale.reshape(*experts, n, 1)
    if scale.dim() == len(shape) and list(scale.shape[:-2]) == experts and all(scale.shape[-2:]):
        sides = [_side(*each) for each in zip((n, k), scale.shape[-2:], block or (None, None), strict=True)]
        if all(sides) and (k > 1 or scale.shape[-2] in (1, n)):
            return scale.repeat_interleave(sides[0], -2)[..., :n, :], sides[0], sides[1]
    raise ValueError(
        f"{name} has shape {given}; expected one element, one for each row as {[*experts, n, 1]}"
        + f", or one for each block, such as {[*experts, cdiv(n, 128), cdiv(k, 128)]}" * (k > 1)
    )


def _side(size: int, count: int, wanted: int | None) -> int:
    """Of `count` blocks that cover `size`, or 0."""
    if wanted is not None:
        checks.require_positive("a side of block", wanted)
    sides = [wanted] if wanted else [128, *[max(size // count, 1)] * (size % count == 0), 32, 64]
    return next((side for side in sides if max(cdiv(size, side), 1) == count), 0)


def _is_of_8_bits(g_idx: Tensor | None, words: int) -> bool:
    return g_idx is not None and g_idx.shape[-1:] == (4 * words,)


def _tensors(given: dict[str, Any], *optional: str) -> list[Any]:
    required = {name: each for name, each in given.items() if name not in optional}
    checks.require_tensors(required, {name: given[name] for name in optional})
    return [None if each is None else each.detach() for each in given.values()]


def _require_matrices(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: str) -> None:
    checks.require_dtype(name, tensor, dtypes)
    checks.require_rank(name, tensor, (2, 3), f"{shape}, or that for each expert")


def _require_words(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    checks.require_dtype(name, tensor, (torch.int32,))
    checks.require_shape(name, tensor, shape, ", to match the scales")


def _count_groups(name: str, scales: Tensor, axis: int, k: int, shape: tuple[int, ...], of: str, codes: Tensor) -> int:
    """`shape` has -1 for them. They must divide `k`."""
    checks.require_dtype(name, scales, FLOATS)
    groups = scales.shape[axis] if scales.dim() == len(shape) else 0
    if not groups or k % groups or scales.shape != tuple(groups if size < 0 else size for size in shape):
        expected = ", ".join("K / G" if size < 0 else str(size) for size in shape)
        raise ValueError(
            f"{name} has shape {list(scales.shape)}; expected [{expected}], for a group size G"
            f"{f' that divides K = {k}' * (k > 0)}, because {of} has shape {list(codes.shape)}"
        )
    return groups


def _refuse(faults: Tensor | None, message: str) -> None:
    if faults is not None and not faults.is_meta and faults.any():
        raise ValueError(message)


def _ones(bits: int) -> int:
    return (2**32 - 1) // (2**bits - 1)


def _fields(words: Tensor, bits: int) -> Tensor:
    """uint8, from the lowest of each word along the last dimension."""
    held = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], words.shape[-1] * words.itemsize)
    return torch.stack((held & 15, held >> 4), -1).flatten(-2) if bits == 4 else held


def _bytes(fields: Tensor, bits: int) -> Tensor:
    return fields[..., ::2] | fields[..., 1::2] << 4 if bits == 4 else fields


def _words(fields: Tensor, bits: int) -> Tensor:
    held = _bytes(pad(fields, (0, -fields.shape[-1] % (32 // bits))), bits)
    return held.contiguous().view(-1).view(torch.int32).view(*held.shape[:-1], held.shape[-1] // 4)


def _reordered(fields: Tensor, within_eight: tuple[int, ...]) -> Tensor:
    return torch.stack([fields[..., position::8] for position in within_eight], -1).flatten(-2)
