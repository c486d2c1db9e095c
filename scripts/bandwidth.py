"""The transposes, casts and `awq_dequantize` on large inputs, against a copy of as many bytes. Needs a GPU.

python scripts/bandwidth.py
"""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aiter_gemm import awq_dequantize, batched_transpose, deep_gemm, transpose
from aiter_gemm.core.device import identify
from aiter_gemm.testing.timer import Weights, ratios, timer_for

GPU = torch.device("cuda", 0)
ROWS, COLUMNS = 8064, 7168


def cases() -> Iterator[tuple[str, Callable[..., Any], Weights]]:
    for dtype in (torch.float8_e4m3fn, torch.bfloat16, torch.float32):
        wide = torch.randn(ROWS, 2 * COLUMNS, device=GPU).to(dtype)
        yield f"transpose, {dtype}", transpose, (wide[:, :COLUMNS],)
        yield f"batched_transpose, {dtype}", batched_transpose, (torch.randn(8, 4032, 2560, device=GPU).to(dtype),)
    x = torch.randn(ROWS, COLUMNS, device=GPU).bfloat16()
    yield "transpose, 7963 rows of bf16", transpose, (x[:-101],)
    for cast in (deep_gemm.per_token_cast_to_fp8, deep_gemm.per_block_cast_to_fp8, deep_gemm.per_channel_cast_to_fp8):
        yield cast.__name__, lambda x, cast=cast: cast(x, False), (x,)
    yield "per_token_cast_to_fp8, packed UE8M0", lambda x: deep_gemm.per_token_cast_to_fp8(x, True, 128, True), (x,)
    yield "per_token_cast_to_fp4", lambda x: deep_gemm.per_token_cast_to_fp4(x, True, 32), (x,)
    fp4 = deep_gemm.per_token_cast_to_fp4(x, True, 32)
    yield "cast_back_from_fp4", lambda *pair: deep_gemm.cast_back_from_fp4(*pair, 32), fp4
    yield "transpose_packed_fp4", deep_gemm.transpose_packed_fp4, fp4[:1]
    qweight, zeros = (torch.randint(-(2**31), 2**31, (rows, COLUMNS // 8), device=GPU).int() for rows in (8192, 64))
    yield "awq_dequantize", awq_dequantize, (qweight, torch.rand(64, COLUMNS, device=GPU).half(), zeros)


def measure(function: Callable[..., Any], inputs: Weights) -> tuple[float, int, float]:
    """Microseconds, bytes read and written, and the share of a copy's bandwidth."""
    results = function(*inputs)
    moved = sum(each.nbytes for each in (*inputs, *(results if isinstance(results, tuple) else [results])))
    timer = timer_for(inputs, 0)
    # A copy runs well below the memory's speed at some sizes, so the faster of two, in whole MiB, is the measure.
    source = torch.rand(moved >> 21 << 18, device=GPU)
    copies = (timer.load(copy, (source,)) for copy in (torch.clone, torch.neg))
    ours, *theirs = timer.race([timer.load(function), *copies], 10)
    share = min(statistics.median(ratios(each, ours)) for each in theirs) * moved / (2 * source.nbytes)
    return statistics.median(ours), moved, share


if __name__ == "__main__":
    print(identify(GPU))
    for name, function, inputs in cases():
        us, moved, share = measure(function, inputs)
        print(f"{name:40} {us:7.1f} us {moved / us / 1e3:6.0f} GB/s {share:5.0%} of a copy")
