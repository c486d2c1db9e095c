import pytest
import torch

from aiter_gemm import awq_dequantize, awq_gemm
from aiter_gemm.core.device import identify
from aiter_gemm.core.problem import Solution
from aiter_gemm.formats.awq import weights as awq_weights
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import reference
from support import (
    GPU,
    HAS_GPU,
    TRITON_PLACE,
    Route,
    assert_close,
    awq_operands,
    checked,
    checked_call,
    column_major,
    padded,
)

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.
# InfiniCore's (K, N, G).
CASES = [
    (512, 2048, 32),
    (1024, 1024, 512),
    (2048, 8192, 128),
    (4096, 4096, 1024),
    (8192, 2048, 128),
    (8192, 4096, 256),
]
NEEDS_HOPPER = pytest.mark.skipif(identify(TRITON_PLACE).arch != "sm90", reason="needs a Hopper GPU")
PAIRS = [
    Solution.of("triton", "awq_pairs", block_m=8, block_n=64, block_k=128, warps=4, stages=2),
    Solution.of("triton", "awq_pairs", block_m=16, block_n=128, block_k=128, warps=8, split=3, stages=1),
    Solution.of("triton", "awq_pairs", block_m=32, block_n=128, block_k=64, warps=4, split=2, stages=5),
]


@pytest.fixture(
    params=[
        Solution("torch"),
        pytest.param(Solution.of("triton", "awq", block_n=32, block_k=32), marks=pytest.mark.triton),
        pytest.param(Solution.of("triton", "awq", block_k=128, split=2), marks=pytest.mark.triton),
        *(pytest.param(each, marks=NEEDS_HOPPER) for each in PAIRS),
    ],
    ids=str,
)
def solution(request):
    with Route("", TRITON_PLACE, request.param).forced():
        yield request.param


def packed(operands):
    return operands.w, operands.scale_b, operands.zeros


def word(value, place):
    return torch.tensor([[value]], device=place).to(torch.int32)


@pytest.mark.parametrize(
    ("weights", "zeros", "scale", "values"),
    [
        (0x76543210, 0, 1, [0, 4, 1, 5, 2, 6, 3, 7]),
        (0x75316420, 0, 1, [0, 1, 2, 3, 4, 5, 6, 7]),
        (0xFEDCBA98, 0x88888888, 0.5, [0, 2, 0.5, 2.5, 1, 3, 1.5, 3.5]),
    ],
)
def test_the_order_within_a_word(pass_place, weights, zeros, scale, values):
    tensors = word(weights, pass_place), torch.full((1, 8), scale, device=pass_place).half(), word(zeros, pass_place)
    assert awq_dequantize(*tensors).tolist() == awq_weights(*tensors).tolist() == [values]


@pytest.mark.parametrize(("k", "n", "group"), CASES)
def test_dequantizing_is_exact(pass_place, k, n, group):
    if pass_place.type == "cpu":
        k, n = 2 * group, n // 128
    qweight, scales, zeros = packed(awq_operands(pass_place, 1, n, k, group))
    for points in (zeros, torch.zeros_like(zeros)):
        scales = torch.rand_like(scales)
        assert same_bits(awq_dequantize(qweight, scales, points), awq_weights(qweight, scales, points))


@pytest.mark.parametrize("layout", [padded, column_major])
def test_dequantizing_any_sizes_strides_and_scales(pass_place, layout):
    for dtype in ("fp16", "bf16"):
        qweight, scales, zeros = packed(awq_operands(pass_place, 1, 264, 35, 7, dtype))
        scales[0, :4] = torch.tensor([6e-8, -3e-5, 6e4, 0])
        assert torch.equal(awq_dequantize(*map(layout, (qweight, scales, zeros))), awq_weights(qweight, scales, zeros))


@pytest.mark.parametrize(("m", "n", "k", "group"), [(1, 64, 384, 128), (19, 96, 1120, 32), (40, 192, 208, 208)])
def test_products(solution, m, n, k, group):
    for dtype in ("fp16", "bf16") if HAS_GPU else ("fp16",):  # The interpreter cannot round to bf16.
        checked(awq_operands(TRITON_PLACE, m, n, k, group, dtype, bias=m > 1), served_by=solution)


@pytest.mark.parametrize("group", [32, 64])
def test_an_identity_input_gives_the_weights(solution, group):
    weights = packed(awq_operands(TRITON_PLACE, 1, 64, 128, group))
    identity = torch.eye(128, device=TRITON_PLACE).half()
    assert torch.equal(awq_gemm(identity, *weights), awq_weights(*weights))


def test_any_tensors(solution):
    like = awq_operands(TRITON_PLACE, 6, 24, 60, 20, bias=True)
    for layout in (padded, column_major):
        checked_call(awq_gemm, layout(like.x), *map(layout, packed(like)), like.bias, like=like)
    like = like._replace(x=like.x.view(2, 3, 60).transpose(0, 1))
    checked_call(awq_gemm, like.x, *packed(like), like.bias, like=like)
    assert awq_gemm(like.x[:0], *packed(like)).shape == (0, 2, 24)
    assert torch.equal(awq_gemm(like.x[0, 0, :0], *(each[:0] for each in packed(like)), like.bias), like.bias)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 33, 128, 300])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_default_rule_at_full_size(m, dtype):
    for k, n, group in CASES:
        operands = awq_operands(GPU, m, n, k, group, dtype)
        is_repacked = identify(GPU).arch == "sm90" and k % 128 == n % 16 == 0
        checked(operands, served_by="triton" if m <= 128 or is_repacked else "torch")


def test_gradients_reach_the_input_and_the_bias(place):
    like = awq_operands(place, 5, 16, 64, 32, bias=True)
    x, bias = like.x.requires_grad_(), like.bias.requires_grad_()
    y = awq_gemm(x, *packed(like), bias)
    assert_close(y, reference(like))
    y.backward(grad := torch.randn_like(y))
    torch.testing.assert_close(x.grad, (grad.float() @ awq_weights(*packed(like)).float().t()).half())
    torch.testing.assert_close(bias.grad, grad.float().sum(0).half())
    y = awq_gemm(x, like.w, like.scale_b.requires_grad_(), like.zeros)
    with pytest.raises(RuntimeError, match="no gradient for quantized values, their scales"):
        y.backward(grad)


GOOD = {"qweight": torch.ones(64, 2).int(), "scales": torch.ones(2, 16).half(), "zeros": torch.ones(2, 2).int()}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"qweight": torch.ones(64, 2).long()}, TypeError, "qweight has dtype torch.int64"),
        ({"scales": torch.ones(2, 16)}, TypeError, "scales has dtype torch.float32"),
        ({"scales": torch.ones(3, 16).half()}, ValueError, r"scales has shape \[3, 16\]; .* divides K = 64"),
        ({"scales": torch.ones(2, 2).half()}, ValueError, r"scales has shape \[2, 2\]; expected \[K / G, 16\]"),
        ({"zeros": torch.ones(2, 16).int()}, ValueError, r"zeros has shape \[2, 16\]; expected \[2, 2\]"),
        ({"scales": GOOD["zeros"], "zeros": GOOD["scales"]}, TypeError, "scales has dtype torch.int32"),
        ({"x": torch.ones(3, 64)}, TypeError, "x has dtype torch.float32; expected torch.float16"),
        ({"x": torch.ones(3, 16).half()}, ValueError, r"x has shape \[3, 16\]; expected \[..., 64\]"),
    ],
)
def test_errors_name_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        awq_gemm(**{"x": torch.ones(3, 64).half(), **GOOD, **changes})
    if "x" not in changes:
        with pytest.raises(error, match=message):
            awq_dequantize(**{**GOOD, **changes})
