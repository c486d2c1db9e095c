"""Bad arguments to the grouped functions are named, and nothing is written."""

import pytest
import torch

from aiter_gemm import deep_gemm, shuffle_weight

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def ones(*shape, dtype=BF16):
    return torch.ones(shape).to(dtype)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def pair(shape, scales, dtype=FP8):
    return ones(*shape, dtype=dtype), torch.ones(scales)


def marked(tensor):
    tensor.is_shuffled = shuffle_weight(ones(16, 32)).is_shuffled
    return tensor


CALLS = {
    "m_grouped_bf16_gemm_nt_contiguous": {
        "a": ones(4, 32), "b": ones(2, 16, 32), "d": ones(4, 16), "grouped_layout": integers(4),
    },
    "m_grouped_fp8_gemm_nn_contiguous": {
        "a": pair((4, 256), (4, 2)), "b": pair((2, 256, 16), (2, 2, 1)), "d": ones(4, 16),
        "grouped_layout": integers(4),
    },
    "m_grouped_bf16_gemm_nt_masked": {
        "a": ones(2, 4, 32), "b": ones(2, 16, 32), "d": ones(2, 4, 16), "masked_m": integers(2), "expected_m": 1,
    },
    "k_grouped_bf16_gemm_tn_contiguous": {
        "a": ones(256, 4), "b": ones(256, 8), "d": torch.ones(2, 4, 8), "ks": [128, 128],
        "ks_tensor": integers(2) + 128,
    },
    "k_grouped_fp8_gemm_nt_contiguous": {
        "a": pair((1024,), (4, 2)), "b": pair((2048,), (8, 2)), "d": torch.ones(2, 4, 8), "ks": [128, 128],
        "ks_tensor": integers(2) + 128,
    },
}  # fmt: skip
IDS, NN, MASKED, TN, NT = CALLS


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        (IDS, {"grouped_layout": [0, 0, 1, 1]}, TypeError, "grouped_layout is of type list"),
        (IDS, {"grouped_layout": integers(4).long()}, TypeError, "grouped_layout has dtype torch.int64"),
        (IDS, {"grouped_layout": integers(2)}, ValueError, r"expected \[4\], one for each row"),
        (IDS, {"use_psum_layout": True}, ValueError, r"expected \[2\], one for each group"),
        (IDS, {"expected_m_for_psum_layout": 2}, ValueError, "expected None without use_psum_layout"),
        (IDS, {"a": ones(5, 32)}, ValueError, r"a has shape \[5, 32\]; expected \[4, 32\]"),
        (IDS, {"a": ones(4, 32).half()}, TypeError, "a has dtype torch.float16"),
        (IDS, {"b": ones(16, 32)}, ValueError, r"b has shape \[16, 32\]; expected \[G, N, K\]"),
        (IDS, {"b": ones(2, 32, 16)}, ValueError, r"expected \[G = 2, N = 16, K = 32\]"),
        (IDS, {"b": ones(0, 16, 32)}, ValueError, "b has no groups"),
        (IDS, {"b": marked(ones(2, 16, 32))}, ValueError, "b is marked is_shuffled"),
        (IDS, {"d": ones(1, 16).expand(4, 16)}, ValueError, "share memory"),
        (IDS, {"d": ones(64).as_strided((4, 16), (2, 3))}, ValueError, "interleave"),
        (NN, {"a": ones(4, 256)}, TypeError, "a is of type Tensor; expected a pair"),
        (NN, {"b": pair((2, 256, 16), (2, 1, 2))}, ValueError, r"b\[1\].mT has shape .*; expected \[2, 1, 2\]"),
        (NN, {"b": pair((2, 256, 16), (2, 1))}, ValueError, "a matrix for each group"),
        (NN, {"b": pair((2, 256, 16), (2, 2, 1), torch.int8)}, ValueError, "halved for fp4"),
        (MASKED, {"expected_m": 0}, ValueError, "expected_m is 0"),
        (MASKED, {"expected_m": torch.tensor(2)}, ValueError, "expected_m is tensor"),
        (MASKED, {"masked_m": integers(2).to("meta")}, ValueError, "masked_m is on meta"),
        (MASKED, {"b": ones(3, 16, 32)}, ValueError, r"expected \[G = 2,"),
        (MASKED, {"d": ones(8, 16)}, ValueError, r"expected \[G, M, N\]"),
        (TN, {"ks": None}, ValueError, "ks is None"),
        (TN, {"ks": integers(2)}, ValueError, "ks is tensor"),
        (TN, {"ks": [128, 256]}, ValueError, r"a has shape \[256, 4\]; expected \[384, 4\]"),
        (TN, {"ks": [128, 256], "use_psum_layout": True}, ValueError, "a sum of at most K = 256"),
        (TN, {"ks": [256]}, ValueError, r"ks_tensor has shape \[2\]; expected \[1\]"),
        (TN, {"ks_cpu": [128, 128]}, TypeError, "ks and ks_cpu are both given"),
        (TN, {"ks_tensor": None}, TypeError, "ks_tensor is of type NoneType"),
        (TN, {"d": torch.ones(3, 4, 8)}, ValueError, "one for each group of d"),
        (TN, {"c": ones(2, 4, 8)}, TypeError, "c has dtype torch.bfloat16"),
        (NT, {"ks": [64, 192]}, ValueError, "multiples of 128 for nt"),
        (NT, {"use_psum_layout": True}, ValueError, "only with tn"),
        (NT, {"recipe": (1, 128, 128)}, ValueError, r"expected \(1, 1, gran_k\)"),
        (NT, {"a": pair((1000,), (4, 2))}, ValueError, "expected 1024 contiguous elements"),
        (NT, {"a": pair((1024,), (2, 4))}, ValueError, r"a\[1\] has shape \[2, 4\]; expected \[4, 2\]"),
        (NT, {"b": pair((2048,), (8, 2), torch.int8)}, TypeError, r"b\[0\] has dtype torch.int8"),
    ],
)  # fmt: skip
def test_errors_name_the_argument_and_write_nothing(name, changes, error, message):
    function, arguments = getattr(deep_gemm, name), {**CALLS[name], **changes}
    function(**{**CALLS[name], "d": CALLS[name]["d"].clone()})
    with pytest.raises(error, match=message):
        function(**arguments)
    assert (arguments["d"] == 1).all()
