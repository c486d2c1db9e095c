"""DeepGEMM's dense cases, by its own measure and on every element."""

import pytest
import torch

from aiter_gemm import deep_gemm, shuffle_weight
from aiter_gemm.core.operands import Operands
from aiter_gemm.deep_gemm.testing import calc_diff
from aiter_gemm.testing.accuracy import poisoned
from aiter_gemm.testing.reference import reference
from support import assert_close, checked, column_major, operands_for, padded, swept

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.
WEIGHTS = [(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
LIMITS = {"bf16": 1e-5, "fp8": 1e-3, "fp8 ue8m0": 1e-3, "fp4": 1e-2}
SUFFIXES = {("k", "k"): "nt", ("k", "mn"): "nn", ("mn", "mn"): "tn", ("mn", "k"): "tt"}
BF16, FP32 = torch.bfloat16, torch.float32


def roles(n, k, tokens, forward_type):
    yield from ((m, n, k, "k", "k", False, forward_type) for m in (1, 128, tokens))
    yield tokens, k, n, "k", "mn", False, BF16
    yield n, tokens, k, "mn", "mn", True, FP32
    yield n, tokens, k, "mn", "mn", False, BF16


def quantized(x, kind, block, major):
    """The operand as `nt` takes it, and the dimension along which fp4 values are paired."""
    if kind == "fp4":
        values, scales = deep_gemm.per_token_cast_to_fp4(x, True, block[1])
        return (values, scales, 1) if major == "k" else (deep_gemm.transpose_packed_fp4(values).t(), scales, 0)
    cast = deep_gemm.per_token_cast_to_fp8 if block[0] == 1 else deep_gemm.per_block_cast_to_fp8
    values, scales = cast(x, kind == "fp8 ue8m0")
    return values if major == "k" else column_major(values), scales, None


@pytest.mark.parametrize(
    ("kind", "n", "k"),
    [
        *((kind, *WEIGHTS[0]) for kind in LIMITS), ("bf16", 256, 7168),
        *swept(*((kind, *each) for kind in LIMITS for each in WEIGHTS[1:]), ("bf16", 129280, 7168)),
    ],
)  # fmt: skip
def test_deepgemms_cases(place, kind, n, k):
    forward_type, tokens = BF16 if (n, k) in WEIGHTS else FP32, 4096
    if place.type == "cpu":
        n, k, tokens = 128 + n % 128 + n // 4096 * 2, 256 + k // 1024 * 2, 160
    for rows, columns, depth, a_major, b_major, accumulates, dtype in roles(n, k, tokens, forward_type):
        a, b = (torch.randn(size, depth, device=place, dtype=BF16) for size in (rows, columns))
        c = torch.randn(rows, columns, device=place) * 32 if accumulates else None
        wanted = (a.float() @ b.float().t() + (0 if c is None else c)).to(dtype)
        if kind == "bf16":
            a, b = (each if major == "k" else column_major(each) for each, major in ((a, a_major), (b, b_major)))
            name, keywords, operands, flip = "bf16_gemm", {}, Operands(a, b, None, dtype, addend=c), torch.t
        else:
            of_b = (1, 32) if kind == "fp4" else (1, 128) if accumulates else (128, 128)
            x, scale_a, _ = quantized(a, "fp8 ue8m0" if kind == "fp4" else kind, (1, 128), a_major)
            w, scale_b, pairs = quantized(b, kind, of_b, b_major)
            a, b, name, flip = (x, scale_a), (w, scale_b), "fp8_fp4_gemm", lambda pair: (pair[0].t(), pair[1].t())
            keywords = {"recipe_a": (1, 128), "recipe_b": of_b} if kind == "fp4" else {"recipe": (1, of_b[0], 128)}
            recipe = "1x128/{}x{}".format(*of_b)
            operands = Operands(x, w, None, dtype, scale_a, scale_b, addend=c, recipe=recipe, w_pairs=pairs)
        expected = reference(operands)
        for suffix in {"nt", SUFFIXES[a_major, b_major]}:
            d = poisoned((rows, columns), dtype, place) if c is None else c.clone()
            arguments = (
                flip(a) if suffix[0] == "t" else a,
                flip(b) if suffix[1] == "n" else b,
                d,
                None if c is None else d,
            )
            assert getattr(deep_gemm, f"{name}_{suffix}")(*arguments, **keywords) is None
            assert_close(d, expected)
            # One short row is too small a sample for a limit that quantization alone nearly fills.
            assert calc_diff(d, wanted) < LIMITS[kind] * (2 if d.numel() < 500 else 1)


@pytest.mark.parametrize(
    ("m", "fields"),
    [
        (1, {"scale": "1x128/128x128"}),
        (18, {"scale": "1x128/128x128", "s_major": "mn"}),
        (7, {"scale": "1x128/1x128/ue8m0", "accumulate": True, "outdtype": "fp32"}),
        (4, {"scale": "1x32/1x32", "a_major": "mn", "b_major": "mn", "accumulate": True}),
        (4, {"scale": "1x128/128x128", "preshuffled": True}),
        (4, {"scale": "3x256/48x64", "dtype": "e4m3fnuz"}),
        (4, {"scale": "1x128/1x32/ue8m0", "wdtype": "fp4"}),
        (4, {"scale": "1x32/1x128", "dtype": "fp4", "a_major": "mn"}),
        (5, {"scale": "2x5/7x9"}),
    ],
    ids=str,
)
def test_every_recipe_on_every_route(route, m, fields):
    # Packed scales need five blocks to reach a second word.
    k = 352 if route.is_interpreted and not fields["scale"].endswith("x128/ue8m0") else 608
    checked(operands_for(route.place, m, 144, k, **{"dtype": "e4m3fn", **fields}))


def test_neither_a_split_nor_a_tile_cuts_a_scale_block(route):
    ones = torch.ones(16, 384, device=route.place).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1.0, 2, 4]], device=route.place)
    d = poisoned((16, 16), FP32, route.place)
    deep_gemm.fp8_gemm_nt((ones, scales.expand(16, 3)), (ones, torch.ones_like(scales)), d)
    assert (d == 896).all()


def test_a_ragged_last_tile_of_rows_that_share_a_scale(route):
    checked(operands_for(route.place, 50, 16, 128, "e4m3fn", scale="32x128/128x128"))


def test_scales_are_read_by_their_strides(route):
    operands = operands_for(route.place, 4, 256, 256, "e4m3fn", scale="1x128/128x128")
    results = [
        checked(operands._replace(scale_a=layout(operands.scale_a), scale_b=layout(operands.scale_b)))
        for layout in (torch.clone, column_major, padded)
    ]
    assert route.backend != "triton" or all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_every_code_is_decoded_by_its_own_format(route, dtype):
    codes = torch.zeros(256, 32, dtype=torch.uint8, device=route.place)
    codes[:, 0] = torch.arange(256)
    fp4 = torch.zeros(16, 16, dtype=torch.int8, device=route.place)
    fp4[:, 0] = torch.arange(16)
    d, one = poisoned((256, 16), FP32, route.place), torch.ones(1, 1, device=route.place)
    deep_gemm.fp8_fp4_gemm_nt((codes.view(dtype), one), (fp4, one), d, recipe=(256, 16, 32))
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=route.place)
    wanted = codes.view(dtype)[:, :1].float() * torch.cat([sizes, -sizes])
    torch.testing.assert_close(d, wanted, rtol=0, atol=0, equal_nan=True)


def test_tt_packed_scales_and_a_separate_c(place):
    operands = operands_for(place, 6, 40, 520, "e4m3fn", "fp32", scale="1x128/1x128/ue8m0", accumulate=True)
    x, w, _, _, a, b, _, _, c = operands[:9]
    d, before = padded(poisoned((6, 40), FP32, place)), c.clone()
    deep_gemm.fp8_gemm_tt((x.t(), a.t()), (w, b), d, c, compiled_dims="mn", disable_ue8m0_cast=True)
    assert_close(d, reference(operands))
    assert torch.equal(c, before)


def test_the_plain_functions(place):
    operands = operands_for(place, 24, 48, 64, accumulate=True)
    x, w, c = operands.x, operands.w, operands.addend
    for function, a, b in (
        (deep_gemm.bf16_gemm_tt, x.t(), w), (deep_gemm.bf16_gemm_nt, x, shuffle_weight(w)),
        (deep_gemm.cublaslt_gemm_nt, x, w), (deep_gemm.cublaslt_gemm_nn, x, w.t()),
        (deep_gemm.cublaslt_gemm_tn, x.t(), w.t()), (deep_gemm.cublaslt_gemm_tt, x.t(), w),
    ):  # fmt: skip
        d = poisoned((24, 48), BF16, place)
        function(a, b, d, c)
        assert_close(d, reference(operands))
        assert calc_diff(d, (x.float() @ w.float().t() + c).bfloat16()) < 6e-7


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_empty_products(place, dtype):
    def operand(rows, k):
        values = torch.zeros(rows, k // 2 if dtype == torch.int8 else k, device=place).to(dtype)
        return values, torch.ones(rows, -(-k // 128), device=place)

    for m, n in ((0, 4), (4, 0)):
        deep_gemm.fp8_gemm_nt(operand(m, 128), operand(n, 128), torch.ones(m, n, device=place), recipe=(1, 1, 128))
    if dtype == torch.int8:
        values, scales = operand(0, 128)
        b = deep_gemm.transpose_packed_fp4(values), scales.t()
        deep_gemm.fp8_gemm_nn(operand(4, 128), b, torch.ones(4, 0, device=place), recipe=(1, 1, 128))
        deep_gemm.fp8_gemm_tt(b, operand(4, 128), torch.ones(0, 4, device=place), recipe=(1, 1, 128))
    c = torch.randn(4, 6, device=place)
    for addend, wanted in ((None, c * 0), (c, c)):
        d = poisoned((4, 6), FP32, place)
        deep_gemm.fp8_gemm_nt(operand(4, 0), operand(6, 0), d, addend, (1, 1, 128))
        assert torch.equal(d, wanted)


ONES = torch.ones
A, B = (ONES(4, 256).to(torch.float8_e4m3fn), ONES(4, 2)), (ONES(6, 256).to(torch.float8_e4m3fn), ONES(1, 2))
FP4 = {"recipe_a": (1, 128), "recipe_b": (1, 32)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": A[0]}, TypeError, "a is of type Tensor; expected a pair"),
        ({"a": (A[0].view(torch.uint8), A[1])}, TypeError, r"a\[0\] has dtype torch.uint8"),
        ({"b": (B[0].view(torch.float8_e4m3fnuz), B[1])}, TypeError, r"b\[0\] has dtype .*fnuz; .* because a\[0\]"),
        ({"a": (A[0], ONES(2, 4))}, ValueError, r"a\[1\] has shape \[2, 4\]; expected \[4, 2\], for blocks of 1x128"),
        ({"b": (B[0], ONES(6, 2))}, ValueError, r"b\[1\] has shape \[6, 2\]; expected \[1, 2\], for blocks of 128x128"),
        ({"b": (B[0], B[1].double())}, TypeError, r"b\[1\] has dtype torch.float64"),
        ({"b": (B[0], B[1].int())}, ValueError, r"expected \[6, 1\], for packed blocks of 1x128"),
        ({"b": (B[0], B[1].int()), "recipe": (1, 128, 128)}, ValueError, r"b\[1\] is packed UE8M0, but"),
        ({"b": (B[0][:, :128], B[1])}, ValueError, r"b\[0\] has shape \[6, 128\]; expected \[N = 6, K = 256\]"),
        ({"b": (ONES(6, 256).char(), ONES(6, 8)), **FP4}, ValueError, "with one of them halved for fp4"),
        ({"d": ONES(5, 6)}, ValueError, r"a\[0\] has shape \[4, 256\]; expected \[M = 5, K\]"),
        ({"d": ONES(4, 6).int()}, TypeError, "d has dtype torch.int32"),
        ({"c": ONES(4, 6).bfloat16()}, TypeError, "c has dtype torch.bfloat16; expected torch.float32, as d has"),
        ({"recipe": (1, 128)}, ValueError, r"recipe is \(1, 128\); expected 3 positive integers"),
        ({"recipe": (1, 128, 128), **FP4}, ValueError, "one form or the other"),
        ({"recipe_a": (1, 128)}, ValueError, "recipe_b is None"),
    ],
)  # fmt: skip
def test_errors_name_the_argument_and_write_nothing(changes, error, message):
    arguments = {"a": A, "b": B, "d": ONES(4, 6), **changes}
    with pytest.raises(error, match=message):
        deep_gemm.fp8_gemm_nt(**arguments)
    assert (arguments["d"] == 1).all()
