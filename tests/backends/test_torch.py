import itertools

import pytest
import torch

from aiter_gemm import tgemm
from aiter_gemm.backends.pytorch import sums as torch_sums
from aiter_gemm.testing.accuracy import poisoned
from support import GPU, checked_mm, inputs_for


@pytest.fixture(autouse=True)
def only_torch(monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "torch")


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("majors", [("k", "k"), ("k", "mn"), ("mn", "mn")], ids="-".join)
def test_sizes_at_which_torch_alone_would_sum_in_16_bits(bias, majors):
    wrong = []
    for m, n, k in itertools.product((1, 4, 16, 128, 1000), (8, 32, 100, 257, 1024), (512, 1001, 4100, 8200)):
        inputs = inputs_for(GPU, m, n, k, bias=bias, a_major=majors[0], b_major=majors[1])
        if inputs.expected().error(tgemm.mm(*inputs)) > 1:
            wrong.append((m, n, k))
    assert wrong == []


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16])
def test_rows_with_an_odd_stride(m):
    x, w, bias, *_ = inputs_for(GPU, m, 32, 8192, bias=True)
    padded = poisoned((m, 8193), x.dtype, GPU)[:, :-1].copy_(x)
    checked_mm(padded, w, bias)
    checked_mm(padded, w)


def test_large_operands_are_widened_in_blocks(place, monkeypatch):
    monkeypatch.setattr(torch_sums, "CHUNK_ELEMENTS", 500)
    checked_mm(*inputs_for(place, 23, 37, 64, "bf16", "fp32", bias=True, scale="tensor"))


def test_for_few_rows_a_cpu_widens_the_weights_a_cacheful_at_a_time(monkeypatch):
    widened, sums = [], torch_sums.widened_sums
    monkeypatch.setattr(torch_sums, "widened_sums", lambda *each: widened.append(each[-1].numel()) or sums(*each))
    checked_mm(*inputs_for(torch.device("cpu"), 3, 1100, 2048, "bf16", "fp32", bias=True))
    assert 0 < max(widened) <= 2**20


def test_a_strided_bias_beside_a_batch_of_rows_is_rounded_once(place):
    x = torch.zeros(2, 3, 64, dtype=torch.float16, device=place)
    x[..., 0], x[..., 1] = 2048, 1
    assert (tgemm.mm(x, x.new_ones(8, 64), x.new_ones(16)[::2]) == 2050).all()
