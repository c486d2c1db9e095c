"""Checks the emulator against Triton's compiler, whose output AMD tests on cards. Every result here is exact."""

import pytest
import torch

from aiter_gemm.core.device import identify
from aiter_gemm.core.elements import TORCH_TYPES, native_fp8
from aiter_gemm.testing.reference import decoded
from support import CPU

pytest.importorskip("triton")

from aiter_gemm.kernels.launching.launch import Launch, Pointer
from aiter_gemm.kernels.launching.launcher import bind_directly

from . import small_kernels


def run(kernel, *values, blocks=1, mfma=16, **constants):
    """Returns the last tensor."""
    given = dict(zip(kernel.arg_names, values, strict=False))
    tensors = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
    pointers = {name: Pointer(name, each.dtype) for name, each in tensors.items()}
    options = {"num_warps": 2, "matrix_instr_nonkdim": mfma}
    launch = Launch(kernel, (blocks, 1), tuple(tensors), given | pointers, constants, options, is_near=True)
    bind_directly(launch, identify(CPU), 0)(0, *tensors.values())
    return [*tensors.values()][-1]


def integers(*shape):
    return torch.randint(-7, 8, shape).float()


def unset(*shape, dtype=torch.float32):
    return torch.full(shape, -99, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=str)
def test_a_copy_with_a_tail(card, dtype):
    x = integers(101).to(dtype)
    assert run(small_kernels.copy, x, unset(128, dtype=dtype), 101, SIZE=128).tolist() == x.tolist() + [-99] * 27


def test_division(card):
    x, w = torch.randn(2, 512) * torch.exp2(4 * integers(2, 512))
    assert torch.equal(run(small_kernels.divide, x, w, unset(512), SIZE=512), x / w)


@pytest.mark.parametrize("size", [32, 256])
def test_a_sum_across_lanes(card, size):
    x = integers(2, size)
    assert torch.equal(run(small_kernels.total, x, unset(2), SIZE=size), x.sum(1))


def test_an_atomic_counter(card):
    counter = torch.tensor([5], dtype=torch.int32)
    assert run(small_kernels.count, counter, unset(3), blocks=3).tolist() == [5, 6, 7] and counter == 8


@pytest.mark.parametrize("mfma", [16, 32])
@pytest.mark.parametrize("name", ["bf16", "fp8", "int8"])
def test_a_product(card, name, mfma):
    if (mfma == 32 and identify(CPU).lanes == 32) or (name == "fp8" and not identify(CPU).has_fp8_units):
        pytest.skip("it has no such instruction")
    dtype = torch.int8 if name == "int8" else TORCH_TYPES[native_fp8(card.arch) if name == "fp8" else name]
    x, w, y = integers(32, 128), integers(128, 32), unset(32, 32, dtype=torch.int32 if name == "int8" else torch.float)
    assert torch.equal(run(small_kernels.product, x.to(dtype), w.to(dtype), y, mfma=mfma, K=128).float(), x @ w)


@pytest.mark.parametrize(("card", "mfma"), [("gfx950", 16), ("gfx950", 32), ("gfx1201", 16)], indirect=["card"])
@pytest.mark.parametrize("name", ["e2m1", "e4m3"])
def test_a_scaled_product(card, name, mfma):
    x, w = torch.randint(256, (2, 32, 128), dtype=torch.uint8)
    x = x if name == "e2m1" else integers(32, 256).to(torch.float8_e4m3fn)
    scales = torch.randint(125, 130, (2, 32, 8), dtype=torch.uint8)
    a, b = (
        decoded(values, 1 if values.dtype == torch.uint8 else None).double()
        * torch.exp2(its - 127.0).repeat_interleave(32, 1)
        for values, its in zip((x, w), scales, strict=True)
    )
    y = run(
        small_kernels.scaled_product,
        x,
        scales[0],
        w,
        scales[1],
        unset(32, 32),
        mfma=mfma,
        FORMAT=name,
        BYTES=x.shape[1],
    )
    assert torch.equal(y.double(), a @ b.T)
    wanted = f"v_mfma_scale_f32_{mfma}x" if card.arch == "gfx950" else "v_wmma"
    assert any(each.startswith(wanted) for each in card.launches[0].program.executed)
