import pytest
import torch

from aiter_gemm import batched_transpose, transpose
from support import GPU, column_major, padded

TOKENS, HIDDEN = (0, 4032, 8064), (576, 2048, 2560, 3072, 4096, 6144, 7168)  # TileKernels' cases
RAGGED_ROWS = [rows + more for rows in (64, 4096, 16384) for more in (0, 101, 202, 303)]  # DeepGEMM's
DTYPES = [torch.float8_e4m3fn, torch.bfloat16, torch.float32]
AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random_bits(place, dtype, *shape):
    """Every pattern, NaN's among them."""
    size = shape[-1] * dtype.itemsize
    return torch.randint(256, (*shape[:-1], size), dtype=torch.uint8, device=place).view(dtype)


def check(x):
    torch.full((x.nbytes,), 255, dtype=torch.uint8, device=x.device)  # The result is likely to get this memory.
    y = (transpose if x.dim() == 2 else batched_transpose)(x)
    assert (y.dtype, y.device, y.shape) == (x.dtype, x.device, x.mT.shape) and y.is_contiguous()
    integers = AS_INTEGERS[x.element_size()]
    assert torch.equal(y.view(integers), x.view(integers).mT)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tilekernels_cases(pass_place, dtype):
    shrink = 1 if pass_place.type == "cuda" else 64
    for tokens, hidden in ((t // shrink, h // shrink) for t in TOKENS for h in HIDDEN):
        check(random_bits(pass_place, dtype, tokens, 2 * hidden)[:, :hidden])
        for experts in (8, 32) if shrink == 1 else (2,):
            check(random_bits(pass_place, dtype, experts, tokens, hidden))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ragged_rows(pass_place, dtype):
    for rows in RAGGED_ROWS if pass_place.type == "cuda" else RAGGED_ROWS[:4]:
        for columns in (128, 1024, 4096, 9984, 16384) if pass_place.type == "cuda" else (128, 156):
            check(random_bits(pass_place, dtype, rows, columns))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.int32, torch.float64], ids=str)
def test_any_strides(pass_place, dtype):
    x = random_bits(pass_place, dtype, 3, 70, 36)
    for each in (
        padded(x), column_major(x), x[::2, ::3, ::2], x.transpose(0, 1), x[:1].expand(4, 70, 36), x[0, :1], x[0, :, :1],
        x[:0], x[..., :0], x[0, :1].expand(5, 36),
    ):  # fmt: skip
        check(each)


def test_the_result_is_always_new():
    x = torch.ones(1, 5)
    assert transpose(x).data_ptr() != x.data_ptr()


def test_the_gradient_is_the_transpose(place):
    x = torch.randn(2, 3, 5, device=place, requires_grad=True)
    batched_transpose(x).backward(grad := torch.randn(2, 5, 3, device=place))
    assert torch.equal(x.grad, grad.mT)


def test_errors():
    with pytest.raises(ValueError, match=r"x has shape \[1, 2, 3\]; expected \[T, H\]"):
        transpose(torch.ones(1, 2, 3))
    with pytest.raises(ValueError, match=r"x has shape \[2, 3\]; expected \[E, T, H\]"):
        batched_transpose(torch.ones(2, 3))
    with pytest.raises(TypeError, match="x is of type list"):
        transpose([[1]])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    check(random_bits(GPU, torch.uint8, 33000, 66000))
    check(random_bits(GPU, torch.uint8, 40, 8064, 7168))
