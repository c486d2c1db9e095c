"""aiter's own test, on every element: its shapes and data, compared with torch and with fp64."""

import pytest
import torch
import torch.nn.functional as F

from aiter_gemm.core.device import identify
from aiter_gemm.testing.products import make_operands
from aiter_gemm.tuner.shapes import for_device, from_suite
from support import FP8 as DEVICE_FP8
from support import GPU, checked, checked_mm, scalar

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.
SIZES = sorted({shape.problem[:3] for shape in from_suite("aiter") if shape.problem.dtype != "fp8"})


def data(place, m, n, k, dtype):
    if place.type == "cpu" and m * n * k > 2**26:
        m, n, k = min(m, 128), max(32, n // 32), k // 8
    return torch.randn(m, k, device=place).to(dtype), torch.rand(n, k, device=place).to(dtype)


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("with_bias", [False, True])
def test_16_bit_shapes(place, m, n, k, dtype, with_bias):
    x, w = data(place, m, n, k, dtype)
    bias = torch.rand(len(w), device=place).to(dtype) if with_bias else None
    torch.testing.assert_close(checked_mm(x, w, bias), F.linear(x, w, bias), rtol=1e-2, atol=1e-2)


def test_the_fp8_shape(place):
    x, w = data(place, 128, 768, 4096, DEVICE_FP8)
    half = scalar(0.5, place)
    try:
        wanted = torch._scaled_mm(x, w.t(), half, half, out_dtype=torch.bfloat16)
    except RuntimeError:
        wanted = (F.linear(x.float(), w.float()) * 0.25).bfloat16()
    torch.testing.assert_close(checked_mm(x, w, None, torch.bfloat16, half, half), wanted, rtol=1e-2, atol=1e-2)


# `deep_gemm/test_grouped_cases.py` runs the grouped rows.
DENSE = [shape for shape in from_suite("shipped") if not shape.problem.is_grouped]


@pytest.mark.gpu
@pytest.mark.parametrize("weight", sorted({shape.problem[1:4] for shape in DENSE}), ids=str)
def test_shipped_rows_at_their_own_m_and_at_the_m_they_lend_to(weight):
    for shape in for_device([each for each in DENSE if each.problem[1:4] == weight], identify(GPU).arch):
        rows = shape.problem.m
        for m in {rows, rows // 2 + 1, max(1, rows - 1)}:
            checked(make_operands(shape._replace(problem=shape.problem._replace(m=m)), GPU, seed=3))
