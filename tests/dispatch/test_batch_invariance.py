"""A row's bits do not depend on its batch, in any kind of product."""

import pytest
import torch

from aiter_gemm import batch_invariant, gemm, grouped_mm, tgemm
from aiter_gemm.backends.pytorch import ordered
from aiter_gemm.backends.triton import backend
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.accuracy import same_bits
from invariance import WEIGHTS, assert_invariant, sizes_for
from support import CPU, GPU, column_major, compute, fused, operands_for, padded


@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_row_has_the_same_bits_in_any_batch(place, weights):
    with batch_invariant():
        assert_invariant(operands_for(place, *sizes_for(place), **WEIGHTS[weights]))


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["fp32 sums", "fp8 rows", "fp8 blocks"])
def test_narrow_weights_keep_their_parts_of_k_beyond_the_workspace(weights):
    with batch_invariant():
        assert_invariant(operands_for(GPU, 20000, 128, 4224, **WEIGHTS[weights]))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swiglu"])
def test_the_inputs_gradient_through_an_activation(activation):
    x, w = torch.randn(37, 512), torch.randn(74, 512) / 20

    def gradient(rows):
        rows = rows.clone().requires_grad_()
        return torch.autograd.grad(tgemm.mm(rows, w, activation=activation).sum(), rows)[0]

    with batch_invariant():
        assert same_bits(torch.cat([gradient(row) for row in x.split(1)]), gradient(x))


@pytest.mark.gpu
def test_a_gpu_needs_no_triton(monkeypatch):
    monkeypatch.setattr(backend, "cannot_run", lambda *arguments: "Triton cannot be imported")
    operands = operands_for(GPU, 300, 256, 1024, **WEIGHTS["fp32 sums"])
    with batch_invariant():
        assert state.select(call_of(operands)).solution == Solution("torch", "ordered")
        assert_invariant(operands)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swiglu"])
@pytest.mark.parametrize("weights", ["fp32 sums", "fp8 rows", "int4"])
def test_with_an_activation_and_a_residual(weights, activation):
    with batch_invariant():
        assert_invariant(fused(operands_for(CPU, *sizes_for(CPU), **WEIGHTS[weights]), activation, torch.float32))


@pytest.mark.parametrize("weights", ["fp32 sums", "fp8 rows", "int4"])
def test_the_layout_of_the_input_does_not_matter(place, weights):
    operands = operands_for(place, 16, *sizes_for(place)[1:], **WEIGHTS[weights])
    with batch_invariant():
        usual = compute(operands)
        for x in (padded(operands.x), column_major(operands.x)):
            assert same_bits(compute(operands._replace(x=x)), usual)


def test_a_column_major_result_and_factors(place):
    a, b, c = (torch.randn(*shape, device=place) for shape in ((37, 1024), (1024, 45), (37, 45)))

    def product(rows):
        out = column_major(torch.empty_like(c[rows]))
        return gemm(a[rows], b, c[rows], alpha=0.3, beta=0.7, out=out).contiguous()

    with batch_invariant():
        whole = product(slice(None))
        assert all(same_bits(product(rows), whole[rows]) for rows in (slice(36, 37), slice(2, 9)))
    torch.testing.assert_close(whole, torch.addmm(c, a, b, alpha=0.3, beta=0.7), atol=1e-3, rtol=1e-4)


def test_an_expert_gives_a_row_the_same_bits_whatever_the_routing(place):
    m, n, k = sizes_for(place)
    x, w = torch.randn(m, k, device=place).half(), torch.randn(3, n, k, device=place).half()

    def product(rows, *ends):
        return grouped_mm(rows, w.mT, torch.tensor(ends, dtype=torch.int32, device=place))

    with batch_invariant():
        whole = product(x, 5, m - 2, m)
        assert same_bits(product(x[7:8], 0, 1, 1), whole[7:8])
        assert same_bits(product(x[3:30], 2, 20, 27)[:20], whole[3:23])
        assert same_bits(tgemm.mm(x[5 : m - 2], w[1]), whole[5 : m - 2])
    torch.testing.assert_close(whole[:5], x[:5] @ w[0].T, atol=0.1, rtol=2e-3)


def test_a_library_that_treats_rows_unequally_gets_them_one_by_one(monkeypatch):
    def uneven(w, columns):
        sums = w @ columns
        sums[:, 1:] = w.flip(1) @ columns[:, 1:].flip(0)
        return sums

    monkeypatch.setattr(torch, "mm", uneven)
    monkeypatch.setattr(ordered, "_height", ordered._height.__wrapped__)
    with batch_invariant():
        assert_invariant(operands_for(CPU, 41, 48, 512, "fp32"))
