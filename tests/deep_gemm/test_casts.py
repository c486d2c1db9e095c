"""Against the contracts' own examples, and against their rules written out one block at a time on the CPU."""

import itertools

import pytest
import torch

from aiter_gemm.deep_gemm import testing, utils
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import decoded
from support import GPU, column_major, padded

THRESHOLDS = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
CASTS = {
    "token": (utils.per_token_cast_to_fp8, lambda g: (1, g)),
    "block": (utils.per_block_cast_to_fp8, lambda g: (g, g)),
    "channel": (utils.per_channel_cast_to_fp8, lambda g: (g, 1)),
    "fp4": (utils.per_token_cast_to_fp4, lambda g: (1, g)),
}


def by_the_rules(x, block, to_fp4, ue8m0):
    x = x.cpu().float()
    peaks = torch.nn.functional.max_pool2d(x.abs()[None], block, ceil_mode=True)[0]
    scales = (peaks.clamp(min=1e-4).double() / (6 if to_fp4 else 448)).float()
    if ue8m0:
        scales = scales.double().log2().ceil().exp2().float()
    factors = (1 / scales.double()).float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    x = x * factors[: len(x), : x.shape[1]]
    if not to_fp4:
        return x.to(torch.float8_e4m3fn), scales
    sizes = torch.bucketize(x.abs().contiguous(), THRESHOLDS)
    codes = sizes + 8 * ((x < 0) & (sizes > 0))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8), scales


def check(name, x, ue8m0, g):
    cast, block = CASTS[name]
    results = cast(x, ue8m0, g)
    for result, wanted in zip(results, by_the_rules(x, block(g), name == "fp4", ue8m0), strict=True):
        assert same_bits(result.cpu(), wanted)
    assert results[0].is_contiguous() and (results[1].T if name == "token" else results[1]).is_contiguous()
    return results


def test_the_examples(pass_place):
    row = torch.tensor([[1, -2, 0.3, 3]], device=pass_place)
    values, scale = utils.per_token_cast_to_fp8(row, False)
    assert (values.float().tolist(), scale.item()) == ([[144, -288, 44, 448]], torch.tensor(3 / 448).item())
    values, scale = utils.per_token_cast_to_fp8(row, True)
    assert (values.float().tolist(), scale.item()) == ([[128, -256, 40, 384]], 2**-7)
    assert utils.per_block_cast_to_fp8(row * 0, True)[1].item() == 2**-22
    row = torch.tensor([[6, -0.5, 0.75, -0.25, 1.75, -3.5, 5, 2.5]], device=pass_place)
    values, scale = utils.per_token_cast_to_fp4(row, False)
    assert (bytes(values.view(torch.uint8)[0].tolist()).hex(), scale.item()) == ("9701d346", 1)
    powers = torch.tensor([1, 2, 0.5, 0.25], device=pass_place)
    assert utils.pack_ue8m0_to_int(powers).item() == 0x7D7E807F
    assert torch.equal(utils.unpack_ue8m0_from_int(utils.pack_ue8m0_to_int(powers)), powers)
    assert utils.ceil_to_ue8m0(torch.tensor([0, -3, 4, float("inf")])).tolist() == [2**-126, 4, 4, 2**127]


@pytest.mark.parametrize("name", CASTS)
@pytest.mark.parametrize("ue8m0", [False, True])
def test_partial_blocks_any_type_and_any_strides(pass_place, name, ue8m0):
    rows = 128 if name == "channel" else 131
    x = torch.randn(rows, 302, device=pass_place) * 10 ** torch.linspace(-7, 4, rows, device=pass_place)[:, None]
    x[:, :128] *= torch.rand(128, device=pass_place) ** 8  # Some values become subnormal.
    x[64:, 256:] = 0
    check(name, x.bfloat16(), ue8m0, 128)
    check(name, padded(x.half()), ue8m0, 32)
    check(name, column_major(x), ue8m0, 128)
    check(name, x[:96], ue8m0, 48)


def test_every_tie_and_its_neighbours(pass_place):
    fp8 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    for name, ties, top in (("token", (fp8[1:] + fp8[:-1]) / 2, 448), ("fp4", THRESHOLDS, 6)):
        near = (ties.view(torch.int32)[:, None] + torch.arange(-2, 3).int()).view(torch.float32)
        x = torch.cat([near, -near, torch.tensor([0.0, -0.0, 1e-40, top]).expand(len(ties), 4)], 1)
        check(name, x.to(pass_place), False, 128)


@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_nan_and_infinity_are_not_lost_and_spoil_only_their_block(pass_place, ue8m0, bad):
    x = torch.ones(2, 256, device=pass_place)
    x[0, 5] = float(bad)
    values, scales = utils.per_token_cast_to_fp8(x, ue8m0)
    restored = values.float() * scales.repeat_interleave(128, 1)
    assert restored[0, 5].isnan()
    torch.testing.assert_close((restored[0, 128:], restored[1]), (x[0, 128:], x[1]))
    code = utils.per_token_cast_to_fp4(x, ue8m0)[0][0, 2].item() >> 4
    assert code == (7 if ue8m0 and bad == "inf" else 0)


@pytest.mark.parametrize(("name", "g"), [("token", 128), ("fp4", 32)])
def test_packed_scales(pass_place, name, g):
    x = torch.randn(5, 8 * g - 2, device=pass_place).exp() ** 4
    values, scales = check(name, x, True, g)
    same, packed = CASTS[name][0](x, True, g, use_packed_ue8m0=True)
    assert same_bits(same, values) and packed.shape == (5, 2)
    assert torch.equal(packed.view(torch.uint8), (scales.log2() + 127).round().to(torch.uint8))


@pytest.mark.parametrize(("g", "is_packed"), [(32, False), (32, True), (128, False), (6, False), (7, False)])
def test_casting_back_from_fp4(pass_place, g, is_packed):
    codes = torch.randint(-128, 128, (9, 320), device=pass_place).to(torch.int8)
    scales = torch.randn(9, -(-640 // g), device=pass_place).exp()
    scales = utils.ceil_to_ue8m0(scales) if is_packed else scales
    wanted = decoded(codes, 1).float() * scales.repeat_interleave(g, 1)[:, :640]
    given = utils.pack_ue8m0_to_int(scales) if is_packed else scales
    for layout in (torch.clone, column_major):
        assert same_bits(utils.cast_back_from_fp4(layout(codes), layout(given), g, is_packed), wanted)


@pytest.mark.parametrize("shape", [(2, 1), (130, 67), (256, 128), (544, 272), (0, 4)])
def test_transposing_fp4(pass_place, shape):
    codes = torch.randint(-128, 128, shape, device=pass_place).to(torch.int8)
    for each in (padded(codes), codes):  # Aligned rows go through in words.
        result = utils.transpose_packed_fp4(each)
        assert result.is_contiguous() and torch.equal(decoded(result, 1), decoded(codes, 1).t())
    assert torch.equal(utils.transpose_packed_fp4(result), codes)


def test_empty_inputs(pass_place):
    for shape, scales in (((0, 256), (0, 2)), ((3, 0), (3, 0))):
        results = utils.per_token_cast_to_fp8(torch.ones(shape, device=pass_place), True)
        assert [each.shape for each in results] == [shape, scales]


@pytest.mark.gpu
def test_at_full_size():
    x = torch.randn(4096, 7168, device=GPU).bfloat16()
    for name, ue8m0 in itertools.product(CASTS, (False, True)):
        check(name, x, ue8m0, 32 if name == "fp4" else 128)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(2**18 + 128, 8192, device=GPU, dtype=torch.bfloat16)
    for cast, block in CASTS.values():
        values, scales = cast(x, True)
        tail = cast(x[-128:].clone(), True)
        assert same_bits(values[-128:], tail[0]) and same_bits(scales[-(128 // block(128)[0]) :], tail[1])


def test_a_cast_of_a_parameter_works_but_has_no_gradient():
    _, scales = utils.per_block_cast_to_fp8(torch.nn.Parameter(torch.ones(4, 4)), False)
    with pytest.raises(RuntimeError, match="a cast to them"):
        scales.sum().backward()


def test_calc_diff():
    x = torch.tensor([3.0, 4.0])
    assert testing.calc_diff(x, x) == testing.calc_diff(x * 0, x * 0) == 0
    assert testing.calc_diff(x, 2 * x.half()) == pytest.approx(1 - 2 * 50 / 125)
    assert not testing.calc_diff(x, x * float("nan")) < 1
    assert testing.get_arch_major() >= 7


X, CODES = torch.ones(3, 256), torch.ones(3, 64, dtype=torch.int8)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (utils.per_token_cast_to_fp8, (X[0], True), ValueError, r"x has shape \[256\]; expected \[R, C\]"),
        (utils.per_token_cast_to_fp8, (X.int(), True), TypeError, "x has dtype torch.int32"),
        (utils.per_token_cast_to_fp8, (X, True, 0), ValueError, "gran_k is 0"),
        (utils.per_token_cast_to_fp8, (X, False, 32, True), ValueError, "is set, but use_ue8m0 is not"),
        (utils.per_token_cast_to_fp4, (X, True, 128, True), ValueError, "has 2 scales; expected a multiple of 4"),
        (utils.per_token_cast_to_fp4, (X[:, :5], True), ValueError, "expected an even number of columns"),
        (utils.per_channel_cast_to_fp8, (X, True), ValueError, "rows that gran_k = 128 divides"),
        (utils.transpose_packed_fp4, (CODES,), ValueError, "a has shape .* expected an even number of rows"),
        (utils.cast_back_from_fp4, (CODES, X[:, :2]), ValueError, r"sf has shape \[3, 2\]; expected \[3, 1\]"),
        (utils.cast_back_from_fp4, (CODES, X[:, :1], 32, True), TypeError, "sf has dtype .* use_packed_ue8m0 is True"),
        (utils.pack_ue8m0_to_int, (X[:, :3],), ValueError, "a last dimension that 4 divides"),
    ],
)  # fmt: skip
def test_errors_name_the_argument(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
