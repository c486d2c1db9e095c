"""Shuffled weights: their order, and the right answer on every route."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from aiter_gemm import shuffle_weight, tgemm
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from aiter_gemm.formats.shuffled import unshuffled
from aiter_gemm.testing.accuracy import poisoned, same_bits
from support import CPU, FP8_NAME, GPU, TRITON_PLACE, assert_right, checked_mm, inputs_for


def test_each_element_goes_where_aiter_puts_it():
    n, k = torch.arange(48)[:, None], torch.arange(96)[None, :]
    for dtype in (torch.int8, torch.float8_e4m3fnuz, torch.bfloat16, torch.float32):
        w, run = (torch.rand(48, 96) * 100).to(dtype), 16 // dtype.itemsize
        shuffled = shuffle_weight(w)
        offsets = n // 16 * 16 * 96 + k // run * 16 * run + n % 16 * run + k % run
        assert (shuffled.shape, shuffled.dtype, shuffled.is_shuffled) == (w.shape, dtype, True)
        stored = torch.empty_like(w).copy_(shuffled)
        assert torch.equal(stored.float().flatten()[offsets], w.float())
        assert same_bits(unshuffled(stored), w) and not hasattr(w, "is_shuffled")


def test_experts_strided_weights_and_padding():
    w = torch.randn(3, 64, 32).bfloat16().transpose(1, 2)
    assert same_bits(shuffle_weight(w).as_bytes(), torch.stack([shuffle_weight(each).as_bytes() for each in w]))
    padded = unshuffled(shuffle_weight(w[0, :, :40], pad_k_to=32).as_bytes())
    assert torch.equal(padded[:, :40], w[0, :, :40]) and not padded[:, 40:].any() and padded.shape == (32, 64)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 32), (5, 80, 256), (18, 48, 288)])
@pytest.mark.parametrize(
    ("dtype", "outdtype"), [("fp16", "fp16"), ("bf16", "fp32"), ("fp32", "fp32"), (FP8_NAME, "fp16")]
)
def test_the_answer_is_that_of_the_plain_weights(route, m, n, k, dtype, outdtype):
    inputs = inputs_for(
        route.place, m, n, k, dtype, outdtype, bias=True, scale="tensor" if dtype == FP8_NAME else "none"
    )
    shuffled = inputs._replace(weights=shuffle_weight(inputs.weights))
    assert_right(checked_mm(*shuffled), inputs)
    if route.backend == "triton" and not any(map(dict(route.target.params).get, ("tma", "pdl", "warp_k"))):
        assert tgemm.explain(*shuffled).backend == "triton"


@pytest.mark.triton
@pytest.mark.parametrize("gather", [0, 1])
@pytest.mark.parametrize("kernel", ["split_k", "tiled"])
def test_both_ways_of_reading_them(kernel, gather):
    """N and K both end inside a tile, and what lies beyond the weights is NaN."""
    x, w, *_ = inputs_for(TRITON_PLACE, 20, 80, 160, "fp16")
    shuffled = poisoned((144, 160), w.dtype, w.device)[:80].copy_(shuffle_weight(w))
    shuffled.is_shuffled = True
    with state.forcing(Solution.of("triton", kernel, block_n=64, block_k=64, gather=gather)):
        assert_right(checked_mm(x, shuffled), (x, w))


def test_plain_and_shuffled_weights_of_one_shape_never_share_a_plan(place):
    x, w, *_ = inputs_for(place, 4, 32, 64)
    shuffled = shuffle_weight(w)
    for weights in (shuffled, shuffled, shuffled, w, w, w, shuffled):
        assert_right(tgemm.mm(x, weights), (x, w))


def test_an_input_that_needs_a_copy_and_empty_ones(place):
    x, w = torch.randn(3, 2, 64, device=place).bfloat16().transpose(0, 1), inputs_for(place, 1, 32, 64).weights
    assert_right(tgemm.mm(x, shuffle_weight(w), otype=torch.float32), (x, w, None, torch.float32))
    assert tgemm.mm(x[:0], shuffle_weight(w)).shape == (0, 3, 32)
    assert tgemm.mm(x, shuffle_weight(w[:0])).shape == (2, 3, 0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_compiled_function_tells_them_apart(backend):
    x, w, *_ = inputs_for(GPU if backend == "inductor" else CPU, 4, 32, 64)
    parameter = torch.nn.Parameter(shuffle_weight(w), requires_grad=False)
    parameter.is_shuffled = True
    for order in ((w, shuffle_weight(w), w, parameter), (shuffle_weight(w), w)):
        torch.compiler.reset()
        compiled = torch.compile(lambda x, w: tgemm.mm(x, w), fullgraph=True, backend=backend)
        for weights in order:
            assert_right(compiled(x, weights), (x, w))


def test_gradients_and_autocast(place):
    x, w = (each.requires_grad_() for each in inputs_for(place, 4, 32, 64, "fp32")[:2])
    seed = torch.randn(4, 32, device=place)
    ours, theirs = (torch.autograd.grad(y, (x, w), seed) for y in (tgemm.mm(x, shuffle_weight(w)), x @ w.t()))
    torch.testing.assert_close(ours, theirs)
    with torch.autocast(place.type, torch.bfloat16):
        assert_right(tgemm.mm(x, shuffle_weight(w)), (x.bfloat16(), w.bfloat16()))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 100, 2000])
@pytest.mark.parametrize("dtype", ["bf16", FP8_NAME])
def test_a_gpu_makes_no_copy_of_the_weights(m, dtype):
    inputs = inputs_for(GPU, m, 4096, 8192, dtype, "bf16", preshuffled=True)
    result_bytes = checked_mm(*inputs).nbytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tgemm.mm(*inputs)
    assert torch.cuda.max_memory_allocated() - before <= result_bytes + (2 << 20)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((24, 64), {}, "N to be a multiple of 16"), ((16, 48), {}, "K of 32"), ((64,), {}, r"\[\.\.\., N, K\]"),
        ((16, 64), {"layout": 16}, "layout is 16"), ((16, 64), {"layout": (16, 3)}, "multiple of 4"),
        ((16, 64), {"pad_k_to": -1}, "pad_k_to"), ((2, 16, 64), {"is_guinterleave": True}, "only aiter's own"),
    ],
)  # fmt: skip
def test_what_cannot_be_shuffled(shape, options, message):
    with pytest.raises(ValueError, match=message):
        shuffle_weight(torch.ones(shape).bfloat16(), **options)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_right_gradient(use_reentrant):
    x, w, *_ = inputs_for(CPU, 4, 32, 64, "fp32")
    checkpoint(tgemm.mm, x.requires_grad_(), shuffle_weight(w), use_reentrant=use_reentrant).sum().backward()
    torch.testing.assert_close(x.grad, w.sum(0).expand(4, -1))


def test_weights_are_not_shuffled_twice_or_read_in_another_order():
    x, w, *_ = inputs_for(CPU, 4, 32, 64)
    with pytest.raises(ValueError, match="already shuffled"):
        shuffle_weight(shuffle_weight(w))
    tgemm.mm(x, shuffle_weight(w))
    for options in ({"layout": (32, 16)}, {"use_int4": True}):
        with pytest.raises(ValueError, match="was shuffled with layout"):
            tgemm.mm(x, shuffle_weight(w, **options))
    strided = torch.ones(32, 128).bfloat16()[:, :64]
    strided.is_shuffled = True
    with pytest.raises(ValueError, match="expected it contiguous"):
        tgemm.mm(x, strided)
