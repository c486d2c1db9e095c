"""The products that are run. Each is small and ragged, and has the configuration of a call of a realistic size."""

from typing import NamedTuple

import torch

import grouping
import support
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED, Solution
from aiter_gemm.ops.describe import call_of, result_shape
from aiter_gemm.testing.accuracy import poisoned
from support import CPU

BLOCKS, MIXED, MICRO = "1x128/128x128", "1x128/1x32/ue8m0", "1x32/1x32/ue8m0"
DECODE, BATCH, PREFILL = (16, 2112, 7168), (128, 2112, 7168), (4096, 4096, 7168)


class Case(NamedTuple):
    make: object  # gives the operands, once the CPU passes for a card
    like: tuple | Solution | None  # the sizes whose default configuration it takes, if not its own

    def solution(self, operands):
        if isinstance(self.like, Solution):
            return self.like
        call = call_of(operands)
        sizes = dict(zip("mnk", self.like or (), strict=False))
        return BACKENDS["triton"].default(call._replace(problem=call.problem._replace(**sizes)))


def triton(kernel, **params):
    return Solution.of("triton", kernel, **params)


def dense(like, m, n, k, dtype="bf16", outdtype=None, **fields):
    def make():
        result = outdtype or (dtype if dtype in ("fp16", "fp32") else "bf16")
        operands = support.operands_for(CPU, m, n, k, dtype, result, **fields)
        if operands.addend is not None:
            return operands._replace(out=operands.addend)
        needs_out = "/" in operands.recipe and operands.format != "awq"
        return operands._replace(out=poisoned(result_shape(operands), operands.otype, CPU)) if needs_out else operands

    return Case(make, like)


def unaligned(case):
    def make():
        operands = case.make()
        return operands._replace(x=support.padded(operands.x), w=support.padded(operands.w))

    return case._replace(make=make)


def fused(case, activation):
    return case._replace(make=lambda: support.fused(case.make(), activation, torch.bfloat16))


def awq(like, m, n, k, dtype="fp16", group=128, **fields):
    return dense(like, m, n, k, dtype, wdtype="int4", scale=f"none/1x{group}", op="awq", **fields)


def low_bit(like, m, n, k, dtype, codes, group, op="lowbit", **fields):
    return dense(like, m, n, k, dtype, wdtype=codes, scale=f"none/1x{group}", op=op, **fields)


def rows(like, op, sizes, n, k, kind="bf16", **fields):
    return Case(lambda: grouping.row_groups(CPU, op, sizes, n, k, kind, outdtype="bf16", **fields), like)


def depths(like, suffix, sizes, m, n, kind="bf16"):
    return Case(lambda: grouping.depth_groups(CPU, suffix, sizes, m, n, kind), like)


def in_every_type(like, m, n, k):
    """`k` is a multiple of 64, and of no larger power of two."""
    return {
        "bf16": dense(like, m, n, k, bias=True),
        "swiglu": fused(dense(like, m, n, k, bias=True), "swiglu"),
        "gelu": fused(dense(like, m, n, k // 2), "gelu"),
        "fp16-odd": dense(like, m, n - 5, k - 27, "fp16"),
        "fp32": dense(like, m, n, k // 2, "fp32"),
        "unaligned": unaligned(dense(like, m, n, k // 2)),
        "transposed-batch-addend": dense(
            like, m + -m % 16, n, k // 2, outdtype="fp32", a_major="mn", b_major="mn", batch=2, accumulate=True
        ),
        "shuffled": dense(like, m, n, k, preshuffled=True),
        "fp8-to-fp8": dense(like, m, n, k, "fp8", "fp8", scale="tensor"),
        "fp8-rows": dense(like, m, n, k, "fp8", scale="row", bias=True),
        "fp8-rows-shuffled": dense(like, m, n, k, "fp8", scale="row", preshuffled=True),
        "fp8-blocks": dense(like, m, n, k, "fp8", scale=BLOCKS, s_major="mn"),
        "fp8-blocks-shuffled": dense(like, m, n, k + 64, "fp8", scale=BLOCKS, preshuffled=True),
        "fp8-blocks-transposed": dense(like, m, n, k, "fp8", scale=BLOCKS, b_major="mn"),
        "ocp-blocks": dense(like, m, n, k, "e4m3fn", scale=BLOCKS),
        "fnuz-blocks": dense(like, m, n, k, "e4m3fnuz", scale=BLOCKS),
        "int8-rows": dense(like, m, n, k, "int8", scale="row", bias=True),
        "int8-rows-shuffled": dense(like, m, n, k, "int8", scale="row", preshuffled=True),
        "fp8-by-fp4": dense(like, m, n, k, "e4m3fn", wdtype="fp4", scale=MIXED),
        "mxfp8-by-mxfp4": dense(like, m, n, k, "e4m3fn", wdtype="fp4", scale=MICRO),
        "mxfp8": dense(like, m, n, k, "e4m3fn", scale=MICRO),
        "mxfp4": dense(like, m, n, k, "fp4", scale=MICRO),
        "mxfp4-ragged": dense(like, m, n - 5, k - 22, "fp4", scale=MICRO),
        "transposed-odd": dense(like, m - 2, n, k // 2, a_major="mn"),
        "mxfp4-shuffled": dense(like, m, n, k, "fp4", scale=MICRO, preshuffled=True, bias=True),
        "batched-bias": dense(like, m, n, k // 2, batch=2, bias=True),
        "batched-int8-rows": dense(like, m, n, k, "int8", scale="row", batch=2, bias=True),
        "batched-bytes": dense(like, m, n, k + 64, "fp8", scale=f"{BLOCKS}/ue8m0", batch=2),
    }


_TALL = {"block_m": 64, "block_n": 64, "warps": 4, "stages": 2}
_FEW, _MANY = (20, 4096, 2048), (4096, 4096, 2048)
_SIZES = [3, 0, 130]
FAMILIES = {
    "tiled": {
        **in_every_type(PREFILL, 140, 144, 448),
        "several-tiles": dense(PREFILL, 530, 272, 80),
        "persistent": dense(triton("tiled", **_TALL, block_k=64, persistent=1, xcds=8, mfma=16), 130, 200, 208),
        "32x32-bf16": dense(triton("tiled", **_TALL, block_k=64, mfma=32), 70, 80, 208),
        "32x32-fp32": dense(triton("tiled", **_TALL, block_k=32, mfma=32), 70, 80, 80, "fp32"),
        "32x32-int8": dense(triton("tiled", **_TALL, block_k=128, mfma=32), 70, 80, 320, "int8", scale="row"),
        "32x32-fp8": dense(triton("tiled", **_TALL, block_k=128, mfma=32), 70, 80, 320, "fp8", scale=BLOCKS),
        "32x32-mxfp4": dense(triton("tiled", **_TALL, block_k=256, mfma=32), 70, 80, 576, "fp4", scale=MICRO),
        "32x32-mxfp8-by-mxfp4": dense(
            triton("tiled", **_TALL, block_k=128, mfma=32), 70, 80, 576, "e4m3fn", wdtype="fp4", scale=MICRO
        ),
    },
    "split_k": {
        **in_every_type(DECODE, 13, 80, 1600),
        "batch-bf16": dense(BATCH, 100, 80, 1088, bias=True),
        "batch-fp8-blocks": dense(BATCH, 100, 144, 1088, "fp8", scale=BLOCKS),
        "one-part": dense(triton("split_k", block_m=16, block_n=32, block_k=64), 3, 50, 312),
        "warp_k": dense(triton("split_k", block_m=16, block_n=16, block_k=256, split=3, warp_k=1), 5, 40, 1360),
    },
    "gemv": {
        "default": dense(None, 3, 21, 2320),
        "bf16": dense(triton("gemv"), 1, 37, 2320, bias=True),
        "swiglu": fused(dense(triton("gemv"), 1, 38, 2320, bias=True), "swiglu"),
        "fp16-odd": dense(triton("gemv", block_m=4, block_n=4, block_k=512), 3, 18, 601, "fp16"),
        "rows-of-tiles": dense(triton("gemv", block_m=2, block_n=2, block_k=512), 5, 18, 1040),
        "fixed": dense(triton("gemv", fixed=1), 1, 37, 2320, bias=True),
        "fp32": dense(triton("gemv", block_m=2, block_n=4, block_k=512), 2, 18, 656, "fp32"),
        "fp8-rows": dense(triton("gemv", block_m=2, block_n=4), 2, 18, 2320, "fp8", scale="row"),
        "fp8-blocks": dense(triton("gemv", block_n=8, block_k=4096), 1, 130, 4480, "fp8", scale=BLOCKS),
        "int8-rows": dense(triton("gemv", block_m=2, block_n=4), 2, 18, 2320, "int8", scale="row"),
        "shuffled": dense(triton("gemv", block_m=2, block_n=4), 2, 32, 1088, preshuffled=True),
    },
    "awq": {
        "fp16": awq(DECODE, 5, 136, 1152, bias=True),
        "bf16": awq(DECODE, 13, 128, 1152, "bf16"),
        "groups-of-32": awq(None, 3, 72, 352, group=32),
        "many-rows": awq(PREFILL, 70, 128, 384),
    },
    "lowbit": {
        "int4-fp16": low_bit(DECODE, 5, 72, 1152, "fp16", "int4", 128, bias=True),
        "swiglu": fused(low_bit(DECODE, 5, 72, 384, "bf16", "int4", 128), "swiglu"),
        "int8": low_bit(DECODE, 13, 40, 416, "bf16", "int8", 32),
        "e2m1-by-32": low_bit(BATCH, 40, 72, 384, "bf16", "fp4", 32),
        "e2m1-by-16": low_bit(None, 3, 24, 272, "fp16", "fp4", 16),
        "fp8-rows": low_bit(None, 3, 24, 300, "bf16", "e4m3fnuz", 300),
        "fp8-blocks": low_bit(None, 3, 24, 384, "bf16", "e4m3fn", 128),
        "experts": low_bit(None, 7, 40, 256, "bf16", "int4", 64, op=BY_ENDS, batch=3),
    },
    "grouped": {
        **{
            f"{name}-{kind}-{size}": rows(like, op, sizes, 80, 448, kind)
            for name, op in (("ids", BY_IDS), ("ends", BY_ENDS), ("masked", MASKED))
            for kind in ("bf16", "fp8", "fp4")
            for size, like, sizes in (("few", _FEW, [3, 0, 37]), ("many", _MANY, _SIZES))
        },
        "ids-transposed": rows(_MANY, BY_IDS, _SIZES, 80, 208, b_major="mn"),
        "ids-odd": rows(None, BY_IDS, _SIZES, 75, 201),
        "masked-mxfp4": rows(_FEW, MASKED, [3, 0, 37], 80, 448, "fp4", dtype="fp4", scale=MICRO),
        "ids-mxfp8-by-mxfp4": rows(_MANY, BY_IDS, _SIZES, 80, 448, "fp4", dtype="e4m3fn", scale=MICRO),
        **{
            f"k-{suffix}-{kind}": depths(_MANY, suffix, [128, 0, 256], 144, 48, kind)
            for suffix in ("tn", "nt")
            for kind in ("bf16", "fp8")
        },
    },
}  # fmt: skip
