import pytest
import torch

from aiter_gemm import (
    deep_gemm,
    gemm_a8w8,
    gemm_a8w8_blockscale,
    gemm_a8w8_blockscale_bpreshuffle,
    gemm_a8w8_bpreshuffle,
    shuffle_weight,
    tgemm,
)
from aiter_gemm.core.operands import Operands
from aiter_gemm.testing.accuracy import poisoned
from aiter_gemm.testing.reference import reference
from support import assert_close, checked, checked_call, checked_mm, column_major, operands_for, padded

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.
BLOCKS = "1x128/128x128"


@pytest.mark.parametrize("dtype", ["fp8", "int8", "fp16"])
@pytest.mark.parametrize(("m", "fields"), [(1, {}), (19, {"bias": True}), (8, {"preshuffled": True})], ids=str)
def test_row_scales_on_every_route(route, dtype, m, fields):
    checked(operands_for(route.place, m, 48, 288, dtype, scale="row", **fields))


def test_int8_sums_are_exact(route):
    """The running total passes 2**24, where fp32 drops odd numbers, and comes back to 1."""
    x = torch.full((16, 4096), 127, dtype=torch.int8, device=route.place)
    w = x.clone()
    w[:, 2048:] = -127
    x[:, 2047:2049], w[:, 2047], w[:, 2048] = 1, 1, 0
    one = torch.ones(1, device=route.place)
    assert (gemm_a8w8(x, w, one, one, dtype=torch.float32) == 1).all()


def test_int8_sums_beyond_int32(place):
    x = torch.full((2, 2**17 + 64), -128, dtype=torch.int8, device=place)
    assert (tgemm.mm(x, x, otype=torch.float32) == 2**14 * (2**17 + 64)).all()


def test_scales_in_any_form(route):
    x, w, _, otype, a, b = operands_for(route.place, 12, 32, 64, "fp8", scale="row")[:6]
    one = a[0]
    for scales in (
        (a.view(12), b.view(1, 32)), (padded(a), b.view(32, 1)), (one, b), (a, None), (one.expand(12), b),
        (a, b.repeat_interleave(2)[::2]),
    ):  # fmt: skip
        checked_mm(x, w, None, otype, *scales)
    apart = a.view(3, 4, 1).transpose(0, 1)  # Neither this nor the input collapses into rows.
    checked_mm(x.view(3, 4, 64).transpose(0, 1), w, None, otype, apart, b, one)


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_aiters_row_scaled_functions(place, dtype):
    like = operands_for(place, 20, 48, 96, dtype, "bf16", scale="row", bias=True)
    x, w, bias, _, a, b = like[:6]
    checked_call(gemm_a8w8, x, w, a, b[:, None], bias, torch.bfloat16, 2, like=like)
    checked_call(gemm_a8w8, x, shuffle_weight(w), a, b, bias, like=like)
    for weights in (shuffle_weight(w), shuffle_weight(w).data, shuffle_weight(w, pad_k_to=256)):
        checked_call(gemm_a8w8_bpreshuffle, XQ=x, WQ=weights, x_scale=a, w_scale=b, bias=bias, like=like)


def test_aiters_block_scaled_functions(place):
    like = operands_for(place, 5, 144, 416, "fp8", "bf16", scale=BLOCKS)
    x, w, _, _, a, b = like[:6]
    for x_scale in (a, column_major(a), padded(a)):
        checked_call(gemm_a8w8_blockscale, x, w, x_scale, b, like=like)
    checked_call(gemm_a8w8_blockscale, x, shuffle_weight(w), a, b, like=like)
    weights = shuffle_weight(w).data
    for x_scale in (column_major(a), a.t().contiguous().view(a.shape), padded(a.t()).t()):
        checked_call(gemm_a8w8_blockscale_bpreshuffle, x, weights, x_scale, b, like=like)
        checked_call(gemm_a8w8_blockscale, x, weights, x_scale, b, isBpreshuffled=True, like=like)
    out = poisoned((5, 144), torch.bfloat16, place)
    assert gemm_a8w8_blockscale_bpreshuffle(x, weights, column_major(a), b, out=out) is out
    assert_close(out, reference(like))


def test_gradients_through_row_scales(place):
    def gradients(function):
        torch.manual_seed(0)
        shapes = (2, 3, 8), (5, 8), (5,), (2, 3, 1), (5,), (1,)
        leaves = [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]
        return torch.autograd.grad(function(*leaves).square().sum(), leaves)

    ours = gradients(lambda x, w, bias, a, b, c: tgemm.mm(x, w, bias, None, a, b, c))
    torch.testing.assert_close(
        ours, gradients(lambda x, w, bias, a, b, c: c * (a * b * (x @ w.t()) + bias)), rtol=1e-4, atol=1e-4
    )


def test_warmup_takes_row_scales_for_any_m(route):
    x, w, _, otype, a, b = operands_for(route.place, 12, 32, 64, "fp8", scale="row")[:6]
    tgemm.warmup(w, None, otype, a, b, m=20)
    assert_close(tgemm.mm(x[:3], w, None, otype, a[:3], b), reference(Operands(x[:3], w, None, otype, a[:3], b)))


ROWS = {
    "XQ": torch.ones(4, 256).to(torch.float8_e4m3fn), "WQ": torch.ones(32, 256).to(torch.float8_e4m3fn),
    "x_scale": torch.ones(4, 1), "w_scale": torch.ones(32, 1),
}  # fmt: skip
BY_BLOCKS = {**ROWS, "x_scale": torch.ones(4, 2), "w_scale": torch.ones(1, 2)}


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        (gemm_a8w8, {"XQ": ROWS["XQ"].view(torch.uint8)}, TypeError, "XQ has dtype torch.uint8.*view it as"),
        (gemm_a8w8, {"WQ": ROWS["WQ"].view(torch.float8_e4m3fnuz)}, TypeError, "WQ .*fnuz; expected .*fn, as XQ"),
        (gemm_a8w8, {"x_scale": torch.ones(32)}, ValueError, r"x_scale .* \[32\]; expected .* \[4\] or \[4, 1\]"),
        (gemm_a8w8, {"w_scale": torch.ones(2, 16)}, ValueError, r"w_scale has shape \[2, 16\]; expected .* \[32\]"),
        (gemm_a8w8, {"w_scale": torch.ones(32).double()}, TypeError, "w_scale has dtype torch.float64"),
        (gemm_a8w8, {"x_scale": None}, TypeError, "x_scale is of type NoneType"),
        (gemm_a8w8, {"dtype": torch.int32}, TypeError, "dtype is torch.int32"),
        (gemm_a8w8, {"bias": torch.ones(4)}, ValueError, r"bias has shape \[4\]; expected \[32\]"),
        (gemm_a8w8_bpreshuffle, {"WQ": shuffle_weight(ROWS["WQ"], (32, 16))}, ValueError, "WQ was shuffled with"),
        (gemm_a8w8_bpreshuffle, {"WQ": padded(ROWS["WQ"])}, ValueError, "WQ is shuffled and has strides"),
        (gemm_a8w8_blockscale, {"x_scale": torch.ones(2, 4)}, ValueError, r"x_scale .* \[2, 4\]; expected \[4, 2\]"),
        (gemm_a8w8_blockscale, {"w_scale": torch.ones(32, 2)}, ValueError, r"w_scale .* \[1, 2\], for .* 128x128"),
        (gemm_a8w8_blockscale, {"XQ": ROWS["XQ"].view(torch.int8)}, TypeError, "XQ has dtype torch.int8"),
        (gemm_a8w8_blockscale_bpreshuffle, {"x_scale": padded(torch.ones(4, 2))}, ValueError, "expected column-major"),
        (gemm_a8w8_blockscale_bpreshuffle, {"out": torch.ones(4, 32)}, TypeError, "out has dtype .* as dtype says"),
    ],
)  # fmt: skip
def test_errors_name_the_argument(function, changes, error, message):
    with pytest.raises(error, match=message):
        function(**{**(BY_BLOCKS if "blockscale" in function.__name__ else ROWS), **changes})


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("m", [1, 4])
def test_our_cast_and_the_product_for_shuffled_weights_agree(place, m, packs):
    rows = torch.randn(m, 512, device=place) * 8.0 ** torch.arange(m, device=place)[:, None]
    x, a = deep_gemm.per_token_cast_to_fp8(rows, packs, use_packed_ue8m0=packs)
    w, b = deep_gemm.per_block_cast_to_fp8(torch.randn(32, 512, device=place), False)
    expected = reference(Operands(x, w, None, torch.bfloat16, a, b, recipe="1x128/128x128"))
    as_aiter_passes = a if packs else a.T.contiguous().view(a.shape)
    for scales in (a, a.clone(), a.cpu().to(place), as_aiter_passes):
        assert_close(gemm_a8w8_blockscale_bpreshuffle(x, shuffle_weight(w), scales, b), expected)
