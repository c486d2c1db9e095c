"""The modules that the engines import from, the shuffling of scales, and calls that could only be guessed at."""

import pytest
import torch
from callers import CASES, E8M0, scale_bytes, weight_bytes

import aiter_gemm
from aiter_gemm.ops.shuffle import shuffle_scale, shuffle_scale_a16w4
from aiter_gemm.utility.fp4_utils import e8m0_shuffle
from support import CPU, run_python

IMPORTS = """
from aiter_gemm.ops.triton.gemm.batched.batched_gemm_bf16 import batched_gemm_bf16
from aiter_gemm.ops.triton.batched_gemm_bf16 import batched_gemm_bf16 as by_its_older_path
from aiter_gemm import gemm_a4w4, gemm_a8w8_CK, gemm_a8w8_ck, hipb_mm
from aiter_gemm.ops.batched_gemm_op_a8w8 import batched_gemm_a8w8_mxscale
from aiter_gemm.ops.gemm_op_a4w4 import gemm_a4w4
from aiter_gemm.ops.gemm_op_a8w8 import gemm_a8w8_blockscale_bpreshuffle
from aiter_gemm.ops.triton.gemm.basic.gemm_a8w8 import gemm_a8w8
from aiter_gemm.ops.triton.gemm_a16w16 import gemm_a16w16
from aiter_gemm.ops.triton.gemm_a8w8_blockscale import gemm_a8w8_blockscale, gemm_a8w8_blockscale_preshuffle
from aiter_gemm.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4, gemm_afp4wfp4_preshuffle
from aiter_gemm.deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
from aiter_gemm.deep_gemm.utils.math import ceil_div, per_block_cast_to_fp8
import aiter_gemm, importlib.util
aiter_gemm.hipb_create_extension()
assert batched_gemm_bf16 is by_its_older_path is not aiter_gemm.batched_gemm_bf16
print([bool(importlib.util.find_spec(f"aiter_gemm.ops.triton.{name}")) for name in ("gemm_a8w8", "quant")])
"""


def test_the_engines_imports_in_a_new_process():
    finished = run_python("-c", IMPORTS)
    assert finished.stdout.strip() == "[True, False]", finished.stderr


@pytest.mark.parametrize("shape", [(1, 1), (33, 11), (256, 16), (300, 8)])
def test_shuffled_scales_are_aiters_bytes_padded_with_ones(place, shape):
    scales = torch.randint(255, shape, dtype=torch.uint8, device=place)
    expected = scale_bytes(scales)
    expected[expected == 255] = 127
    assert torch.equal(shuffle_scale(scales), expected)
    assert torch.equal(shuffle_scale(scales.T.contiguous().T), expected)
    result = e8m0_shuffle(scales.view(E8M0))
    assert result.dtype == E8M0 and torch.equal(result.view(torch.uint8), expected)


@pytest.mark.parametrize("gate_up", [False, True])
def test_the_scales_of_experts(gate_up):
    scales = torch.randint(255, (3, 64, 8), dtype=torch.uint8)
    order = [*range(16), *range(32, 48), *range(16, 32), *range(48, 64)] if gate_up else [*range(64)]
    expected = scale_bytes(scales[:, order].flatten(0, 1))[:192]
    assert torch.equal(shuffle_scale_a16w4(scales.flatten(0, 1), 3, gate_up), expected)


def test_scales_that_are_not_shuffled():
    wide, narrow = torch.ones(4, 4), torch.ones(48, 8, dtype=torch.uint8)
    assert shuffle_scale(None) is None and shuffle_scale(wide) is wide
    for arguments, words in (
        ((wide.half(),), "src has dtype"), ((narrow[None],), r"expected \[R, C\]"),
        ((narrow, None, True), "experts_cnt is None"), ((narrow, 1, True), "multiple of 32"),
    ):  # fmt: skip
        with pytest.raises((TypeError, ValueError), match=words):
            shuffle_scale(*arguments)


def marked(tensor):
    tensor = tensor.clone()
    tensor.is_shuffled = True
    return tensor


@pytest.mark.parametrize(
    ("name", "at", "change", "words"),
    [
        ("a4w4-bytes", 2, lambda s: s[:40, :8], "A_scale has shape .* from shuffle_scale"),
        ("a4w4-bytes", 3, lambda s: s[:32], r"B_scale has shape \[32, 8\]; expected \[64, 8\]"),
        ("a4w4-bytes", 3, lambda s: s.T.contiguous().T, "B_scale is shuffled and has strides"),
        ("a4w4-bytes", 3, lambda s: s.float(), "B_scale has dtype"),
        ("a4w4-bytes", 1, lambda w: w.T.contiguous().T, "B is shuffled and has strides"),
        ("a4w4-bytes", 0, marked, "A is marked is_shuffled"),
        ("a4w4-bytes", "bias", lambda _: torch.ones(64), "beta is 0.0"),
        ("a4w4-bytes", "apreshuffle", lambda _: True, "apreshuffle"),
        ("a4w4-bytes", "global_B_scale", lambda _: torch.ones(1), "a global scale"),
        ("a4w4-bytes", "alpha", lambda _: "2", "alpha is of type str"),
        ("afp4wfp4-rows", 2, shuffle_scale, "x_scales has shape .* neither shuffled nor padded"),
        ("afp4wfp4-rows", 1, lambda w: w[:, :64], r"x has shape \[40, 128\]; expected \[..., 64\]"),
        ("afp4wfp4-columns", 5, lambda y: y[:3], "y has shape"),
        ("afp4wfp4_preshuffle-bytes", 1, lambda w: w.view(64, 128), r"viewed as \[N / 16, 2048\]"),
        ("afp4wfp4_preshuffle-bytes", 2, lambda s: s.view(-1, 8)[:40], r"x_scales .* expected \[2, 256\]"),
        ("batched_halves-out", 1, lambda w: w[:2], r"WQ has shape .* expected \[3, N, 256\]"),
        ("batched_halves-out", 1, marked, "WQ is marked is_shuffled"),
        ("batched_halves-out", 3, lambda bias: bias[0], r"bias has shape .* expected \[3, 1, 64\]"),
        ("batched_rows-out", 2, lambda s: s[:, :1], r"x_scale has shape .* expected \[3, 40, 1\]"),
        ("batched_rows-out", 4, lambda out: out[0], "out has shape"),
        ("mxscale-plain", 0, lambda x: x.transpose(0, 1), "wo_a has shape"),
        ("mxscale-plain", 0, lambda x: None, "x is of type NoneType"),
        ("mxscale-plain", 3, lambda s: s.float(), "w_scale has dtype"),
        (
            "mxscale-plain",
            3,
            lambda s: s.view(torch.uint8).repeat(1, 3, 4),
            "w_scale has shape .* blocks of 128x128 or",
        ),
        ("rows-hipb_bytes", 1, lambda w: w.contiguous(), r"mat2.t\(\) is shuffled and has strides"),
        ("rows-hipb_bytes", "use_gelu", lambda _: True, "use_gelu"),
        ("rows-hipb_bytes", "scaleB", lambda s: s[:, :5], "scaleB has shape"),
        ("halves-triton", "activation", lambda _: "gelu", "activation is 'gelu'"),
    ],
)
def test_a_refusal_names_the_argument(name, at, change, words):
    made = CASES[name](CPU, 40, 64, 256)
    made.run()  # A cached plan must not take the changed call.
    arguments, keywords = list(made.call.args), dict(made.call.keywords)
    if isinstance(at, int):
        arguments[at] = change(arguments[at])
    else:
        keywords[at] = change(keywords.get(at))
    with pytest.raises((TypeError, ValueError), match=words):
        made.call.func(*arguments, **keywords)


@pytest.mark.parametrize("make", [lambda w: marked(weight_bytes(w)), aiter_gemm.shuffle_weight])
def test_weights_that_say_they_are_shuffled_are_believed(make):
    made = CASES["afp4wfp4-rows"](CPU, 5, 32, 256)
    made.run()
    x, w, *others = made.call.args
    made.check(made.call.func(x, make(w), *others))


def test_shuffled_bytes_that_have_lost_their_mark_are_refused():
    made = CASES["afp4wfp4-rows"](CPU, 5, 32, 256)
    x, w, *others = made.call.args
    with pytest.raises(ValueError, match="is_shuffled"):
        made.call.func(x, w.copy_(aiter_gemm.shuffle_weight(w)), *others)
