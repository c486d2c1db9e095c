"""Calls of aiter's functions as vLLM and SGLang make them, each with its answer in fp64.

The values are small multiples of powers of two, so every sum is exact in fp32 and a result must have the answer's bits.
"""

import functools
from typing import Any, NamedTuple

import pytest
import torch

import aiter_gemm
from aiter_gemm.ops.batched_gemm_op_a8w8 import batched_gemm_a8w8_mxscale, batched_gemm_a8w8_mxscale_bpreshuffle
from aiter_gemm.ops.shuffle import shuffle_scale, shuffle_weight
from aiter_gemm.ops.triton import batched_gemm_a8w8, batched_gemm_bf16, gemm_a8w8, gemm_a8w8_blockscale, gemm_a16w16
from aiter_gemm.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4, gemm_afp4wfp4_preshuffle
from aiter_gemm.testing.accuracy import poisoned
from support import FP8

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
F16, E8M0, PAIRS = torch.float16, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2  # The interpreter rounds only to fp16.
CASES = {}


class Case(NamedTuple):
    call: functools.partial[Any]
    answer: torch.Tensor

    def check(self, result):
        assert result.dtype == F16 and result.shape == self.answer.shape
        assert torch.equal(result.cpu(), self.answer.to(F16))

    def run(self):
        """Twice, as the second call may take a cached plan. A tensor to write into is poisoned each time."""
        written = [each for each in (*self.call.args, *self.call.keywords.values()) if hasattr(each, "is_written")]
        for _ in range(2):
            for each in written:
                each.fill_(float("nan"))
            self.check(result := self.call())
            assert all(result is each for each in written)


def case(answer, function, *arguments, **keywords):
    return Case(functools.partial(function, *arguments, **keywords), answer)


def target(place, *shape, transposed=False):
    out = poisoned(shape, F16, place)
    out = out.transpose(0, 1).contiguous().transpose(0, 1) if transposed else out
    out.is_written = True
    return out


def small(place, dtype, *shape):
    values = torch.randint(-3, 4, shape)
    return values.to(dtype).to(place), values.double()


def powers(place, *shape, as_bytes=False):
    exponents = torch.randint(-3, 0, shape)
    return ((exponents + 127).to(torch.uint8) if as_bytes else exponents.exp2()).to(place), exponents.double().exp2()


def mxfp4(place, rows, k):
    codes = torch.randint(16, (rows, k), dtype=torch.uint8)
    scales, factors = powers(place, rows, k // 32, as_bytes=True)
    values = (codes[:, 0::2] | codes[:, 1::2] << 4).to(place)
    return values, scales, FP4[codes.int()] * factors.repeat_interleave(32, 1)


def weight_bytes(w):
    """aiter's order for 8-bit elements, as a plain tensor with no mark."""
    n, k = w.shape
    return w.view(torch.uint8).view(n // 16, 16, k // 16, 16).transpose(1, 2).reshape(n, k).view(w.dtype)


def scale_bytes(scales):
    """aiter's order for scales, by its offsets. aiter leaves the padding unset, so here it is NaN."""
    rows, columns = scales.shape
    height, width = -(-rows // 256) * 256, -(-columns // 8) * 8
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    offsets = r // 32 * 32 * width + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2
    memory = torch.full((height * width,), 255, dtype=torch.uint8)
    memory[offsets] = scales.cpu()
    return memory.view(height, width).to(scales.device)


def named(*variants):
    def add(make):
        for variant in variants or [None]:
            name = make.__name__ + (f"-{variant}" if variant else "")
            CASES[name] = functools.partial(make, variant=variant) if variant else make
        return make

    return add


@named("bytes", "ours", "plain_weights")
def a4w4(place, m, n, k, variant):
    (x, xs, a), (w, ws, b) = mxfp4(place, m, k), mxfp4(place, n, k)
    if variant == "ours":
        scales = shuffle_scale(xs.view(E8M0)), shuffle_scale(ws).view(E8M0)
        return case(a @ b.T, aiter_gemm.gemm_a4w4, x.view(PAIRS), shuffle_weight(w).view(PAIRS), *scales, dtype=F16)
    scales = scale_bytes(xs), scale_bytes(ws)
    if variant == "bytes":
        return case(a @ b.T, aiter_gemm.gemm_a4w4, x, weight_bytes(w), *scales, dtype=F16, bpreshuffle=True)
    bias, added = small(place, torch.float32, 1, n)
    return case(a @ b.T / 2 + added, aiter_gemm.gemm_a4w4, x, w, *scales, bias, F16, 0.5, 1.0, False)


@named("rows", "columns")
def afp4wfp4(place, m, n, k, variant):
    (x, xs, a), (w, ws, b) = mxfp4(place, m, k), mxfp4(place, n, k)
    if variant == "columns":
        return case(a @ b.T, gemm_afp4wfp4, x, w, xs.T.contiguous().T, ws.T.contiguous().T, F16, target(place, m, n))
    return case(a @ b.T, gemm_afp4wfp4, x, w, xs, ws.view(E8M0), F16)


@named("bytes", "ours")
def afp4wfp4_preshuffle(place, m, n, k, variant):
    (x, xs, a), (w, ws, b) = mxfp4(place, m, k), mxfp4(place, n, k)
    folded = [each.view(len(each) // 32, 32 * each.shape[1]) for each in (scale_bytes(xs), scale_bytes(ws))]
    w = (weight_bytes if variant == "bytes" else shuffle_weight)(w).view(n // 16, -1)
    return case(
        a @ b.T, gemm_afp4wfp4_preshuffle, x, w, xs if m < 32 else folded[0], folded[1], F16, target(place, m, n)
    )


@named("out", "CK", "triton")
def batched_halves(place, m, n, k, variant, count=3):
    (x, a), (w, b), (bias, added) = (small(place, F16, count, *each) for each in ((m, k), (n, k), (1, n)))
    if variant == "out":
        return case(a @ b.mT + added, aiter_gemm.batched_gemm_bf16, x, w, target(place, count, m, n), bias)
    if variant == "CK":
        return case(a @ b.mT, aiter_gemm.batched_gemm_bf16_CK, x, w, dtype=F16)
    x, w, y = (
        x.transpose(0, 1).contiguous().transpose(0, 1),
        w.mT.contiguous().mT,
        target(place, count, m, n, transposed=True),
    )
    return case(a @ b.mT, batched_gemm_bf16.batched_gemm_bf16, XQ=x, WQ=w, YQ=y, backend="gluon")


@named("out", "CK", "triton")
def batched_rows(place, m, n, k, variant, count=3):
    dtype = FP8 if variant == "CK" else torch.int8
    (x, a), (w, b), (bias, added) = (
        small(place, dtype, count, m, k),
        small(place, dtype, count, n, k),
        small(place, F16, count, 1, n),
    )
    (xs, of_a), (ws, of_b) = powers(place, count, m, 1), powers(place, count, 1, n)
    answer = a @ b.mT * of_a * of_b
    if variant == "out":
        return case(answer + added, aiter_gemm.batched_gemm_a8w8, x, w, xs, ws, target(place, count, m, n), bias)
    if variant == "CK":
        return case(answer, aiter_gemm.batched_gemm_a8w8_CK, x, w, xs[..., 0], ws.mT, dtype=F16)
    w, xs = w.mT.contiguous().mT, xs.transpose(0, 1).contiguous().transpose(0, 1)
    return case(answer + added, batched_gemm_a8w8.batched_gemm_a8w8, x, w, xs, ws, bias, F16)


def expanded(factors, rows, k, height, depth=128):
    return factors.repeat_interleave(height, -2)[..., :rows, :].repeat_interleave(depth, -1)[..., :k]


@named("plain", "by_rows", "bytes", "ours")
def mxscale(place, m, n, k, variant, count=3):
    height, depth = {"plain": (128, 128), "by_rows": (1, 32), "bytes": (32, 32), "ours": (128, 128)}[variant]
    (x, a), (w, b), across = small(place, FP8, m, count, k), small(place, FP8, count, n, k), -(-k // depth)
    xs, of_a = powers(place, m, count, across, as_bytes=True)
    ws, of_b = powers(place, count, -(-n // height), across, as_bytes=True)
    a, b = a * expanded(of_a, count, k, 1, depth), b * expanded(of_b, n, k, height, depth)
    function = batched_gemm_a8w8_mxscale
    if variant in ("bytes", "ours"):
        w = shuffle_weight(w) if variant == "ours" else weight_bytes(w.flatten(0, 1)).view(w.shape)
        function = batched_gemm_a8w8_mxscale_bpreshuffle
    return case(torch.einsum("mgk,gnk->mgn", a, b), function, x, w, xs, ws.view(E8M0), dtype=F16)


@named("CK", "ck", "triton", "hipb_bytes", "hipb_ours", "hipb_plain")
def rows(place, m, n, k, variant):
    (x, a), (w, b), (bias, added) = small(place, FP8, m, k), small(place, FP8, n, k), small(place, F16, n)
    (xs, of_a), (ws, of_b) = powers(place, m, 1), powers(place, 1, n)
    answer = a @ b.T * of_a * of_b + added
    if variant == "CK":
        return case(answer, aiter_gemm.gemm_a8w8_CK, x, w, xs, ws.T, bias, F16)
    if variant == "ck":
        return case(answer, aiter_gemm.gemm_a8w8_ck, x, w, xs, ws.T, target(place, m, n), bias, 0)
    if variant == "triton":
        return case(answer, gemm_a8w8.gemm_a8w8, x, w, xs[:, 0], ws[0], bias, dtype=F16, backend="triton")
    w = {"hipb_bytes": weight_bytes, "hipb_ours": shuffle_weight, "hipb_plain": torch.clone}[variant](w)
    keywords = {"bias": bias, "out_dtype": F16, "scaleA": xs, "scaleB": ws, "bpreshuffle": variant != "hipb_plain"}
    return case(answer, aiter_gemm.hipb_mm, x, torch.nn.Parameter(w.t(), False), solution_index=-1, **keywords)


@named("hipb", "triton")
def halves(place, m, n, k, variant):
    (x, a), (w, b), (bias, added) = small(place, F16, m, k), small(place, F16, n, k), small(place, F16, n)
    if variant == "triton":
        return case(a @ b.T + added, gemm_a16w16.gemm_a16w16, x, w, bias, y=target(place, m, n))
    factor = torch.tensor([0.25], device=place)
    return case((a @ b.T + added) / 4, aiter_gemm.hipb_mm, x, w.T.contiguous(), 7, bias, scaleOut=factor)


@named("plain", "transposed_scales", "strided_scales")
def blocks(place, m, n, k, variant):
    (x, a), (w, b), across = small(place, FP8, m, k), small(place, FP8, n, k), -(-k // 128)
    (xs, of_a), (ws, of_b) = powers(place, m, across), powers(place, -(-n // 128), across)
    answer = (a * expanded(of_a, m, k, 1)) @ (b * expanded(of_b, n, k, 128)).T
    if variant == "plain":
        return case(answer, gemm_a8w8_blockscale.gemm_a8w8_blockscale, x, w, xs, ws, dtype=F16)
    is_transposed = variant == "transposed_scales"
    xs = xs.T.contiguous().view(m, across) if is_transposed else xs
    w = (weight_bytes if is_transposed else shuffle_weight)(w).reshape(n // 16, 16 * k)
    function = gemm_a8w8_blockscale.gemm_a8w8_blockscale_preshuffle
    return case(answer, function, x, w, xs, ws, F16, None, None, False, is_transposed)


every_case = pytest.mark.parametrize("name", CASES)
