"""The casts, transposes and scale layouts, each against its definition."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aiter_gemm import awq_dequantize, batched_transpose, transpose
from aiter_gemm.core.errors import TableWarning
from aiter_gemm.core.problem import Problem
from aiter_gemm.core.warning import forget_warnings
from aiter_gemm.formats import awq
from aiter_gemm.formats.maker import Maker
from aiter_gemm.integrations.deep_gemm import casts, layouts
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import decoded
from aiter_gemm.testing.timer import captured

from ..doctor.checkup import Finding

_CPU = torch.device("cpu")
_BLOCK = 128


class Pass(NamedTuple):
    function: Callable[..., Any]
    inputs: Callable[[Maker], tuple[Tensor, ...]]
    is_right: Callable[..., bool]  # takes the inputs and then the results, on the CPU


def _is_transposed(x: Tensor, y: Tensor) -> bool:
    return y.is_contiguous() and same_bits(y, x.mT.contiguous())


def _is_cast(x: Tensor, values: Tensor, scales: Tensor, height: int, width: int, ue8m0: bool) -> bool:
    """Each scale is the least that its block allows, and each value is within half a step of its format."""
    (rows, columns), is_fp4 = x.shape, not values.is_floating_point()
    blocks = pad(x.double().abs(), (0, -columns % width, 0, -rows % height)).unflatten(1, (-1, width))
    least = blocks.unflatten(0, (-1, height)).amax((1, 3)) / (6 if is_fp4 else 448)
    least = least.log2().ceil().exp2() if ue8m0 else least
    if scales.shape != least.shape or not torch.allclose(scales.double(), least, rtol=1e-6, atol=0):
        return False
    scaled = x.double() / least.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :columns]
    allowed = scaled.abs().clamp(min=1) / 4 if is_fp4 else scaled.abs().clamp(min=2**-6) / 16
    return bool(((decoded(values, 1 if is_fp4 else None).double() - scaled).abs() <= 1.001 * allowed).all())


def _cast(function: Callable[..., Any], rows: int, height: int, width: int, ue8m0: bool) -> Pass:
    return Pass(
        functools.partial(function, use_ue8m0=ue8m0),
        lambda make: (make.values("bf16", rows, 600) * make.scales(rows, 1).bfloat16(),),
        functools.partial(_is_cast, height=height, width=width, ue8m0=ue8m0),
    )


def _is_packed(scales: Tensor, words: Tensor) -> bool:
    return words.stride(0) == 1 and torch.equal(words.contiguous().view(torch.uint8).float(), scales.log2() + 127)


def _awq_inputs(make: Maker) -> tuple[Tensor, ...]:
    return make.values("int4", 256, 24), make.scales(2, 192).half(), make.values("int4", 2, 24)


def _is_dequantized(qweight: Tensor, scales: Tensor, zeros: Tensor, y: Tensor) -> bool:
    return torch.equal(y, awq.weights(qweight, scales.double(), zeros).to(scales.dtype))


PASSES = {
    "transpose, bf16": Pass(transpose, lambda make: (make.values("bf16", 300, 520),), _is_transposed),
    "transpose, int8": Pass(transpose, lambda make: (make.values("int8", 257, 131),), _is_transposed),
    "batched_transpose, fp32": Pass(batched_transpose, lambda make: (make.values("fp32", 3, 70, 96),), _is_transposed),
    "transpose_packed_fp4": Pass(
        casts.transpose_packed_fp4,
        lambda make: (make.values("int8", 130, 100),),
        lambda x, y: torch.equal(decoded(y, 1), decoded(x, 1).T),
    ),
    "per_token_cast_to_fp8": _cast(casts.per_token_cast_to_fp8, 70, 1, _BLOCK, False),
    "per_token_cast_to_fp8, ue8m0": _cast(casts.per_token_cast_to_fp8, 70, 1, _BLOCK, True),
    "per_block_cast_to_fp8": _cast(casts.per_block_cast_to_fp8, 300, _BLOCK, _BLOCK, False),
    "per_channel_cast_to_fp8": _cast(casts.per_channel_cast_to_fp8, 256, _BLOCK, 1, False),
    "per_token_cast_to_fp4": _cast(casts.per_token_cast_to_fp4, 70, 1, _BLOCK, True),
    "cast_back_from_fp4": Pass(
        casts.cast_back_from_fp4,
        lambda make: (make.values("int8", 70, 192), make.scales(70, 3)),
        lambda x, scales, y: torch.equal(y, decoded(x, 1).float() * scales.repeat_interleave(_BLOCK, 1)),
    ),
    "get_mn_major_tma_aligned_tensor": Pass(
        layouts.get_mn_major_tma_aligned_tensor,
        lambda make: (make.scales(70, 12),),
        lambda scales, y: y.stride(0) == 1 and torch.equal(y, scales),
    ),
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": Pass(
        layouts.get_mn_major_tma_aligned_packed_ue8m0_tensor,
        lambda make: (make.scales(70, 12).log2().round().exp2(),),
        _is_packed,
    ),
    "awq_dequantize": Pass(awq_dequantize, _awq_inputs, _is_dequantized),
}


def check_pass(name: str, place: torch.device) -> Iterator[Finding]:
    function, make, is_right = PASSES[name]
    inputs = make(Maker(Problem(1, 1, 1), _CPU, 0))
    placed = [each.to(place) for each in inputs]

    def run() -> tuple[Tensor, ...]:
        results = function(*placed)
        return results if isinstance(results, tuple) else (results,)

    forget_warnings()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = run()
    if fell_back := [each for each in caught if each.category is TableWarning]:  # so torch did the kernel's work
        yield Finding("unavailable", str(fell_back[0].message))
    elif not is_right(*inputs, *map(_on_host, results)):
        yield Finding("wrong", "the result differs from its definition")
    elif place.type == "cuda" and not all(map(same_bits, results, _replayed(run))):
        yield Finding("wrong", "a second run in a graph gave other bits")
    else:
        yield Finding("right")


def _on_host(tensor: Tensor) -> Tensor:
    """With its strides, which are part of some results."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU).copy_(tensor)


def _replayed(run: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    graph, results = captured(run, run)
    for each in results:
        each.untyped_storage().fill_(255)
    graph.replay()
    return results
