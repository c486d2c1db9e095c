"""Every kind of checkpoint on every kernel, against values that were worked out without the package."""

import itertools

import pytest
import torch
from checkpoints import KINDS, awq, experts, words

from aiter_gemm import grouped_mm, quantized, tgemm
from aiter_gemm.core.device import identify
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import Solution
from aiter_gemm.testing.accuracy import poisoned, same_bits
from aiter_gemm.testing.reference import reference
from support import GPU, HAS_GPU, TRITON_PLACE, Route, assert_close, column_major, padded

NEEDS_HOPPER = pytest.mark.skipif(identify(TRITON_PLACE).arch != "sm90", reason="needs a Hopper GPU")
HALVES = torch.float16, torch.bfloat16
NARROW = Solution.of("triton", "lowbit_narrow", block_m=16, block_n=32, warps=4, split=2, cluster=1)
WIDE = Solution.of("triton", "lowbit_wide", block_m=24, block_n=128, split=2, cluster=1, stages=2)
SHAPED = [
    Solution.of("triton", "lowbit_narrow", block_m=1, block_n=16, warps=8),
    Solution.of("triton", "lowbit_narrow", block_m=4, block_n=64, warps=4, split=3, cluster=1, ahead=1),
    Solution.of("triton", "lowbit_wide", block_m=8, block_n=64, block_k=256, split=3, cluster=1, stages=2),
    Solution.of("triton", "lowbit_wide", block_m=256, block_n=128),
    Solution.of("triton", "lowbit_wide", block_m=64, block_n=256, stages=3),
]
PORTABLE = [Solution("torch"), pytest.param(Solution.of("triton", "lowbit", block_n=32), marks=pytest.mark.triton)]
EACH_KERNEL = [*PORTABLE, *(pytest.param(each, marks=NEEDS_HOPPER) for each in (NARROW, WIDE))]
EACH_SHAPE = [*EACH_KERNEL, *(pytest.param(each, marks=NEEDS_HOPPER) for each in SHAPED)]
THROUGH_THE_WORKSPACE = [
    pytest.param(Solution.of("triton", "lowbit", split=3), marks=pytest.mark.triton),
    pytest.param(Solution.of("triton", "lowbit_narrow", warps=4, split=3), marks=NEEDS_HOPPER),
    pytest.param(Solution.of("triton", "lowbit_wide", block_m=48, block_k=512, split=5), marks=NEEDS_HOPPER),
]


@pytest.fixture
def solution(request):
    with Route("", TRITON_PLACE, request.param).forced():
        yield request.param


def expected(x, checkpoint, bias=None, otype=None):
    return reference(Operands(x, checkpoint.values(x.dtype).to(x.device), bias, otype or x.dtype))


def assert_right(x, checkpoint, bias=None, otype=None):
    weight = checkpoint.weight(x.device)
    out = poisoned((*x.shape[:-1], len(weight)), otype or x.dtype, x.device)
    assert tgemm.mm(x, weight, bias, out=out) is out
    first, again = (tgemm.mm(x, weight, bias, otype) for _ in range(2))
    assert type(first) is torch.Tensor and same_bits(first, again)
    for each in (out, first):
        assert_close(each, expected(x, checkpoint, bias, otype))


@pytest.mark.parametrize("solution", EACH_KERNEL, ids=str, indirect=True)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(kind, dtype, solution):
    k = 1664 if HAS_GPU else 384
    x, bias = torch.randn(19, k).to(TRITON_PLACE, dtype), torch.randn(136).to(TRITON_PLACE, dtype)
    assert_right(x, KINDS[kind](136, k, dtype), bias, torch.float32)


@pytest.mark.parametrize("solution", EACH_KERNEL, ids=str, indirect=True)
@pytest.mark.parametrize("kind", ["awq", "gptq_8_bits", "mxfp4", "nvfp4", "fp8_blocks"])
def test_each_weight_is_rounded_as_dequantize_rounds_it(kind, solution):
    checkpoint, x = KINDS[kind](32, 256, torch.float16), torch.eye(256, dtype=torch.float16, device=TRITON_PLACE)
    rows = x if HAS_GPU else x[::9]
    result = tgemm.mm(rows, checkpoint.weight(TRITON_PLACE), None, torch.float32)
    assert torch.equal(result.cpu(), (rows.cpu().double() @ checkpoint.values(torch.float16).T).float())


@pytest.mark.parametrize("solution", [*EACH_SHAPE, *THROUGH_THE_WORKSPACE], ids=str, indirect=True)
def test_ragged_shapes(solution):
    large = [(300, 520, 4192), (16, 1024, 8192)] * HAS_GPU
    for m, n, k in [(1, 8, 32), (5, 72, 416), (33, 24, 160), *large]:
        x = torch.randn(m, k).to(TRITON_PLACE, torch.float16)
        assert_right(padded(x, 16, 16), KINDS["awq_32"](n, k, torch.float16))


@pytest.mark.parametrize("solution", EACH_KERNEL, ids=str, indirect=True)
def test_padding_does_not_overflow(solution):
    packed, scales = words(torch.full((16, 32), 129), 8), torch.full((16, 1), 600.0).half()
    weight = quantized.from_compressed_tensors(packed, scales, bits=8).to(TRITON_PLACE)
    assert (tgemm.mm(torch.ones(1, 32).to(TRITON_PLACE, torch.float16), weight) == 32 * 600).all()


@pytest.mark.parametrize("solution", PORTABLE, ids=str, indirect=True)
def test_any_input(solution):
    checkpoint = KINDS["fp8_tensor"](5, 37, torch.float16)
    x = torch.randn(6, 37).to(TRITON_PLACE, torch.float16)
    for each in (column_major(x), padded(x), x.view(2, 3, 37).transpose(0, 1), x[0], x[:0]):
        assert_right(each, checkpoint)


@pytest.mark.parametrize("solution", PORTABLE, ids=str, indirect=True)
@pytest.mark.parametrize("group", [3, 8, 12, 96])
def test_any_size_of_group(group, solution):
    assert_right(torch.randn(2, 192).to(TRITON_PLACE, torch.float16), awq(24, 192, torch.float16, group))


@pytest.mark.parametrize("solution", EACH_SHAPE, ids=str, indirect=True)
@pytest.mark.parametrize("kind", ["compressed", "nvfp4"])
def test_experts(kind, solution):
    sizes, n, k = [0, 3, 37, 0, 1], 40, 1280 if HAS_GPU else 256
    each, stacked = experts(kind, len(sizes), n, k, torch.float16)
    x = torch.randn(sum(sizes) + 20, k).to(TRITON_PLACE, torch.float16)
    x[sum(sizes) :] = float("nan")
    ends = list(itertools.accumulate(sizes))
    weights, offs = stacked.weight(TRITON_PLACE).mT, torch.tensor(ends, dtype=torch.int32, device=TRITON_PLACE)
    for _ in range(2):
        poisoned((len(x), n), x.dtype, x.device)  # The result is likely to get its memory.
        y = grouped_mm(x, weights, offs)
        for checkpoint, size, end in zip(each, sizes, ends, strict=True):
            assert_close(y[end - size : end], expected(x[end - size : end], checkpoint))
        assert not y[ends[-1] :].any()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 7, 16, 40, 130, 700])
def test_defaults_use_a_kernel(m):
    checkpoint, x = KINDS["awq"](1024, 2048, torch.bfloat16), torch.randn(m, 2048).to(GPU, torch.bfloat16)
    route = tgemm.explain(x, checkpoint.weight(GPU))
    assert not route.declined
    assert route.solution.kernel.startswith("lowbit_") or identify(GPU).arch != "sm90"
    assert_right(x, checkpoint)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["awq", "gptq_act_order", "nvfp4"])
def test_a_graph_sees_reloaded_weights(kind):
    old, new = (KINDS[kind](256, 1024, torch.float16) for _ in range(2))
    x, weight, graph = torch.randn(4, 1024).to(GPU, torch.float16), old.weight(GPU), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tgemm.mm(x, weight)
    for checkpoint in (old, new):
        weight.copy_(checkpoint.weight())
        y.fill_(float("nan"))
        graph.replay()
        assert_close(y, expected(x, checkpoint))


def test_weights_are_rounded_to_the_inputs_type_on_every_route(place):
    """Their values are beyond fp16, which is their own type."""
    codes, exponents = (
        torch.full(shape, value, dtype=torch.uint8) for shape, value in (((2, 32, 16), 0x22), ((2, 32, 1), 150))
    )
    experts = quantized.from_mxfp4(codes, exponents, dtype=torch.float16).to(place)
    x = torch.ones(2, 32, dtype=torch.bfloat16, device=place, requires_grad=True)
    offs = torch.tensor([1, 2], dtype=torch.int32, device=place)
    for product in (
        lambda: tgemm.mm(x, experts[0]), lambda: tgemm.mm(x, experts[0, 1:17]),
        lambda: grouped_mm(x, experts.mT, offs), lambda: grouped_mm(x, experts[:, 1:17].mT, offs),
    ):  # fmt: skip
        y = product()
        assert (y == 2**28).all()
        assert (torch.autograd.grad(y.sum(), x)[0] == y.shape[1] * 2**23).all()
