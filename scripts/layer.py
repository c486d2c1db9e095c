"""Times one decoder layer as an engine runs it, attention aside, with and without fused epilogues.

    python scripts/layer.py [scripts/models/llama-3-8b.json]

As in vLLM and SGLang, an unfused layer has one launch for SwiGLU, and one for each norm with the residual before it.
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from aiter_gemm import tgemm
from aiter_gemm.core.device import identify
from aiter_gemm.testing import timer
from aiter_gemm.tuner import machine

PLACE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
EPSILON = 1e-5


@triton.jit
def _norm(
    x: tl.tensor, addend: tl.tensor, gains: tl.tensor, y: tl.tensor, total: tl.tensor, epsilon: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    gain, row = tl.load(gains + column, inside), tl.load(x + at, inside, 0).to(tl.float32)
    if addend is not None:
        row += tl.load(addend + at, inside, 0)
        tl.store(total + at, row, inside)
    tl.store(y + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * gain.to(tl.float32), inside)


@triton.jit
def _swiglu(x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row * WIDTH + column, column < WIDTH).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + column, column < WIDTH)
    tl.store(y + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


def norm(x: Tensor, gains: Tensor, addend: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The RMSNorm of the sum, and that sum."""
    (rows, width), y, total = x.shape, torch.empty_like(x), x if addend is None else torch.empty_like(x)
    _norm[(rows,)](x, addend, gains, y, total, EPSILON, width, triton.next_power_of_2(width), num_warps=16)
    return y, total


def swiglu(x: Tensor) -> Tensor:
    y = x.new_empty(len(x), width := x.shape[1] // 2)
    _swiglu[len(x), triton.cdiv(width, 1024)](x, y, width, 1024)
    return y


def attended(qkv: Tensor, output: Tensor) -> Tensor:
    """The queries stand in for attention's result."""
    return qkv[:, : output.shape[1]]


def unfused(mm: Callable[..., Tensor], gate: Callable[..., Tensor], x: Tensor, stream: Tensor, *weights: Tensor) -> Any:
    """It takes and gives the residual stream as two terms, which the next norm adds."""
    gate_up, qkv, output, down, first, second = weights
    x, stream = norm(x, first, stream)
    x, stream = norm(mm(attended(mm(x, qkv), output), output), second, stream)
    return mm(gate(x, gate_up), down), stream


def fused(stream: Tensor, *weights: Tensor) -> tuple[Tensor]:
    gate_up, qkv, output, down, first, second = weights
    stream = tgemm.mm(attended(tgemm.mm(norm(stream, first)[0], qkv), output), output, residual=stream)
    return (tgemm.mm(tgemm.mm(norm(stream, second)[0], gate_up, activation="swiglu"), down, residual=stream),)


def exact(stream: Tensor, *weights: Tensor) -> Tensor:
    stream, gate_up, qkv, output, down, first, second = (each.double() for each in (stream, *weights))
    stream = stream + attended(F.rms_norm(stream, first.shape, first, EPSILON) @ qkv.T, output) @ output.T
    gate, up = (F.rms_norm(stream, second.shape, second, EPSILON) @ gate_up.T).chunk(2, 1)
    return stream + F.silu(gate) * up @ down.T


def weights_of(config: dict[str, int], dtype: torch.dtype) -> tuple[Tensor, ...]:
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head, shared = config.get("head_dim", width // heads), config.get("num_key_value_heads", heads)
    shapes = (2 * inner, width), ((heads + 2 * shared) * head, width), (width, heads * head), (width, inner)
    matrices = (torch.empty(n, k, dtype=dtype, device=PLACE).normal_(std=k**-0.5) for n, k in shapes)
    return *matrices, *(0.5 + torch.rand(width, dtype=dtype, device=PLACE) for _ in range(2))


def sides_for(stream: Tensor) -> dict[str, Callable[..., Any]]:
    half = stream / 2
    return {
        "torch": functools.partial(unfused, F.linear, lambda x, w: swiglu(F.linear(x, w)), half, half),
        "unfused": functools.partial(unfused, tgemm.mm, lambda x, w: swiglu(tgemm.mm(x, w)), half, half),
        "SwiGLU": functools.partial(unfused, tgemm.mm, functools.partial(tgemm.mm, activation="swiglu"), half, half),
        "and residuals": functools.partial(fused, stream),
    }


def measure(weights: tuple[Tensor, ...], m: int, rounds: int) -> dict[str, tuple[float, float]]:
    """Each side's microseconds, and how many times as fast it is as our unfused layer."""
    stream = weights[0].new_empty(m, weights[0].shape[1]).normal_()
    sides, expected = sides_for(stream), exact(stream, *weights)
    rounding = torch.finfo(stream.dtype).eps
    for side in sides.values():  # A value has been rounded up to nine times on its way.
        result = sum(term.double() for term in side(*weights))
        torch.testing.assert_close(result, expected, rtol=2 * rounding, atol=8 * rounding)
    clock = timer.timer_for(weights, 2 * m * sum(each.numel() for each in weights))
    times = dict(zip(sides, clock.race([clock.load(side) for side in sides.values()], rounds), strict=True))
    return {
        name: (statistics.median(each), statistics.median(timer.ratios(times["unfused"], each)))
        for name, each in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", nargs="?", type=Path, default=Path(__file__).parent / "models/llama-3-8b.json")
    parser.add_argument("-m", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    print(f"{arguments.config.stem} on {identify(PLACE)}: {', '.join(machine.library_versions(PLACE).values())}")
    weights = weights_of(json.loads(arguments.config.read_text()), getattr(torch, arguments.dtype))
    rows = {m: measure(weights, m, arguments.rounds) for m in arguments.m}
    names = list(rows[arguments.m[0]])
    print(f"\n{'M':>5}", *(f"{name:>16}" for name in names))
    for m, row in rows.items():
        print(f"{m:5}", *(f"{us:9.1f}{ratio:7.3f}" for us, ratio in row.values()))
    means = (statistics.geometric_mean(row[name][1] for row in rows.values()) for name in names)
    print(f"{'mean':>5}", *(f"{each:16.3f}" for each in means))
    print("\nEach column has microseconds, and the speed against our unfused layer. The mean is geometric.")


if __name__ == "__main__":
    main()
