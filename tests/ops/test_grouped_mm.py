"""`grouped_mm`: torch's conventions, its gradients, and its place in torch."""

import functools
import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import aiter_gemm
from aiter_gemm import grouped_mm
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import BY_ENDS, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops import path
from aiter_gemm.ops.grouped import grouped_op, scaled_grouped_mm
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import captured
from grouping import row_groups
from support import CPU, GPU, HAS_GPU, TRITON_PLACE, Route, assert_close, column_major, padded

IS_SM90 = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
needs_sm90 = pytest.mark.skipif(not IS_SM90, reason="needs a Hopper GPU")
ENDS = [3, 3, 70, 71, 71]  # of 90 rows
FORMS = ["rows", "depth", "columns"]
NAN = float("nan")


@pytest.fixture(autouse=True)
def new_memory_holds_nan(monkeypatch):
    """So that an element which nothing writes cannot pass for a zero. A GPU's plans do not allocate this way."""
    new_empty = torch.Tensor.new_empty

    def poisoned(tensor, *arguments, **keywords):
        made = new_empty(tensor, *arguments, **keywords)
        return made.fill_(NAN) if type(made) is torch.Tensor and made.is_floating_point() else made

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def portable(name, **params):
    return pytest.param(Route(name, TRITON_PLACE, Solution.of("triton", "grouped", **params)), marks=pytest.mark.triton)


@pytest.fixture(
    params=[
        Route("torch", CPU, "torch"),
        portable("swapped", block_m=32, block_n=64, block_k=64, swap=1, blocks=1, xcds=3),
        pytest.param(Route("default", GPU, "triton"), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def way(request):
    with request.param.forced():
        yield request.param


def small(place, *shape, dtype=torch.float16):
    """Their sums of products are exact in fp32, so a result must have the bits of the answer."""
    return torch.randint(-4, 5, shape, device=place).div(4).to(dtype)


def spoil_free_memory(place):
    if place == GPU:
        torch.cuda.empty_cache()
        blocks = [torch.full((size,), NAN, device=place) for size in (*[1 << 17] * 16, 1 << 26)]
        del blocks


def inputs(place, form="rows", ends=ENDS, size=90, sides=(24, 40), dtype=torch.float16, is_transposed=True):
    """`size` is that of the dimension which is cut. What lies beyond the last end is NaN."""
    (k, n), count = sides, len(ends)
    cut, other = small(place, size, k, dtype=dtype), small(place, size, n, dtype=dtype)
    for each in (cut, other):
        each[max(0, *ends) :] = NAN
    b = small(place, count, n, k, dtype=dtype).mT if is_transposed else small(place, count, k, n, dtype=dtype)
    a, b = {"rows": (cut, b), "depth": (cut.mT, other), "columns": (b.mT, cut.mT)}[form]
    return a, b, torch.tensor(ends, dtype=torch.int32, device=place)


def by_loop(a, b, offs):
    reached = list(itertools.accumulate(offs.tolist(), max, initial=0))
    parts = list(itertools.starmap(slice, itertools.pairwise(reached)))
    if a.dim() == 3:
        return by_loop(b.mT, a.mT, offs).mT
    if b.dim() == 2:
        return torch.stack([a[:, part] @ b[part] for part in parts])
    rest = a.new_zeros(len(a[reached[-1] :]), b.shape[-1])
    return torch.cat([*(a[part] @ each for part, each in zip(parts, b.unbind(), strict=True)), rest])


def check(a, b, offs, function=grouped_mm):
    """Twice, as the second call takes a cached plan."""
    answer = by_loop(a.double(), b.double(), offs).to(a.dtype)
    for _ in range(2):
        spoil_free_memory(a.device)
        y = function(a, b, offs)
        assert y.dtype == a.dtype and y.is_contiguous() and torch.equal(y, answer)


def check_gradients(a, b, offs, function=grouped_mm, arrange=lambda grad: grad):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    wide = [each.detach().double().requires_grad_() for each in (a, b)]
    spoil_free_memory(a.device)
    y, answer = function(a, b, offs), by_loop(*wide, offs)
    grad = small(a.device, *y.shape, dtype=y.dtype)
    if a.dim() != b.dim():
        (grad if a.dim() == 2 else grad.mT)[max(1, *offs.tolist()) :] = NAN
    grad = arrange(grad)
    expected = torch.autograd.grad(answer, wide, grad.double())
    spoil_free_memory(a.device)
    found = torch.autograd.grad(y, (a, b), grad)
    for ours, theirs in zip((y, *found), (answer, *expected), strict=True):
        assert torch.equal(ours, theirs.to(ours.dtype))
    return found


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_form_and_its_gradients(way, form, is_transposed):
    given = inputs(way.place, form, is_transposed=is_transposed)
    check(*given)
    check_gradients(*given)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_other_types(way, dtype):
    check_gradients(*inputs(way.place, dtype=dtype))


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="needs torch._grouped_mm")
@pytest.mark.parametrize("form", [*FORMS, "batch"])
def test_the_conventions_are_torchs(form):
    if form == "batch":
        given = small(CPU, 3, 8, 16, dtype=torch.bfloat16), small(CPU, 3, 16, 24, dtype=torch.bfloat16), None
    else:
        given = inputs(CPU, form, [8, 8, 40, 64], 64, dtype=torch.bfloat16)
    assert torch.equal(grouped_mm(*given), torch._grouped_mm(*given))
    assert grouped_mm.explain(*given).backend == "torch"
    keywords = {"offs": given[2], "bias": None, "out_dtype": torch.bfloat16}
    assert torch.equal(grouped_mm(*given[:2], **keywords), torch._grouped_mm(*given[:2], **keywords))


def test_sums_are_rounded_once(place):
    a, b = torch.randn(90, 520, device=place).bfloat16(), torch.randn(2, 520, 40, device=place).bfloat16()
    y = grouped_mm(a, b, torch.tensor([7, 90], dtype=torch.int32, device=place))
    assert_close(y[:7], reference(Operands(a[:7], b[0].mT)))
    assert_close(y[7:], reference(Operands(a[7:], b[1].mT)))


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize(
    "ends", [[0, 0], [90], [2**31 - 1, 5, 2**31 - 1], [-(2**31), 30, -1], [50, 3, 61], [7] * 31 + [9]], ids=str
)
def test_ends_that_are_extreme_or_wrong(way, form, ends):
    check(*inputs(way.place, form, ends, sides=(16, 16)))


@pytest.mark.triton
@pytest.mark.parametrize("tma", [0, 1])
def test_decoding_and_a_buffer_that_is_mostly_unused(tma):
    solution = Solution.of("triton", "grouped", block_m=16, block_n=32, block_k=64, swap=1, tma=tma)
    with Route("few_rows", TRITON_PLACE, solution).forced():
        check(*inputs(TRITON_PLACE, ends=[g // 20 for g in range(128)], size=6))
        check(*inputs(TRITON_PLACE, ends=[1, 2], size=150))
        check(*inputs(TRITON_PLACE, ends=[0, 1], size=1))


def test_torchs_own_kernel_as_a_back_end(place):
    with Route("grouped_mm", place, "grouped_mm").forced():
        check(*inputs(place, dtype=torch.bfloat16))


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize(("size", "sides"), [(0, (8, 16)), (5, (0, 16)), (5, (8, 0)), (1, (1, 1))])
def test_sizes_of_nothing_and_of_one(place, form, size, sides):
    check_gradients(*inputs(place, form, [0, size], size, sides))


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("arrange", [padded, column_major, lambda each: each[..., :1, :1].expand_as(each)])
def test_any_strides_of_operands_and_of_the_gradient(way, form, arrange):
    a, b, offs = inputs(way.place, form, [3, 20], 24)
    check(arrange(a), arrange(b), offs.repeat_interleave(2)[::2])
    check_gradients(a, b, offs, arrange=arrange)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_weights_gradient_lies_as_they_do(is_transposed):
    a, b, offs = inputs(CPU, is_transposed=is_transposed)
    assert check_gradients(a, b, offs)[1].stride() == b.stride()


def test_frozen_weights_and_second_derivatives():
    a, b, offs = inputs(CPU, size=71, dtype=torch.float32)
    x = a.requires_grad_().clone()
    y = grouped_mm(x, b, offs)
    x.zero_()  # It was not saved.
    assert torch.equal(*(torch.autograd.grad(each.sum(), a)[0] for each in (y, by_loop(a, b, offs))))

    def second(function):
        (first,) = torch.autograd.grad(function(a, b.requires_grad_(), offs).square().sum(), b, create_graph=True)
        return torch.autograd.grad(first.sum(), a)[0]

    assert torch.equal(second(grouped_mm), second(by_loop))


def test_a_repeated_call_is_not_checked_again(place, monkeypatch):
    a, b, offs = inputs(place)
    check(a, b, offs)
    check_gradients(a, b, offs)
    monkeypatch.setattr(path, "_miss", None)
    check(a, b, offs.clamp(max=5))
    check_gradients(a, b, offs.clamp(max=5))


def test_autocast(place):
    a, b, offs = inputs(place, dtype=torch.float32)
    check(a, b, offs)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(place.type, dtype):
            assert grouped_mm(a, b, offs).dtype == grouped_mm(a.half(), b, offs).dtype == dtype
            assert [each.dtype for each in check_gradients(a, b, offs)] == [torch.float32] * 2
    check(a, b, offs)


@pytest.mark.parametrize("form", FORMS)
def test_meta_tensors_and_flops(form):
    a, b, offs = given = inputs(CPU, form)
    y = grouped_mm(a.to("meta").requires_grad_(), b.to("meta"), offs.to("meta"))
    assert y.is_meta and y.requires_grad and y.shape == by_loop(*given).shape
    assert grouped_mm(*(each.to("meta") for each in given)).shape == y.shape
    with FlopCounterMode(display=False) as counter:
        y = grouped_mm(*given)
    assert counter.get_total_flops() == 2 * 90 * 24 * 40 and torch.equal(y, grouped_mm(*given))


@pytest.mark.parametrize("form", FORMS)
def test_one_compiled_graph_serves_every_size(place, form):
    torch.compiler.reset()
    compiled = torch.compile(
        grouped_mm, fullgraph=True, dynamic=True, backend="aot_eager" if place == CPU else "inductor"
    )
    check_gradients(*inputs(place, form), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_gradients(*inputs(place, form, [0, 9, 9, 30, 33], 33), compiled)


@pytest.mark.parametrize("form", FORMS[:2])
def test_the_operator(form):
    a, b, offs = inputs(CPU, form, size=71, dtype=torch.float32)
    torch.library.opcheck(grouped_op, (a.requires_grad_(), b.requires_grad_(), offs, None, None, a.dtype, "", ""))


def test_weights_in_a_format_count_by_their_values(place):
    a, b, offs = inputs(place, sides=(32, 48))
    weights = aiter_gemm.shuffle_weight(b.mT)
    check(a, b, offs, lambda a, b, offs: grouped_mm(a, weights.mT, offs))
    assert grouped_mm.explain(a, weights.mT, offs) == grouped_mm.explain(a, b, offs)
    weights.requires_grad_()
    grouped_mm(a, weights.mT, offs).sum().backward()
    assert torch.equal(weights.grad.mT, check_gradients(a, b, offs, arrange=torch.ones_like)[1])


def test_explain_and_warmup_take_parameters(way):
    a, b, offs = inputs(way.place)
    b = torch.nn.Parameter(b)
    assert grouped_mm.explain(a, b, offs).backend == way.backend
    grouped_mm.warmup(a, b, offs, m=[1, 64])
    assert state.stats()["plans"] == 0


def test_bad_arguments_are_named():
    a, b, offs = inputs(CPU)
    marked = b.clone()
    marked.is_shuffled = True
    for arguments, message in [
        ((a, b), "offs is of type NoneType; expected a tensor"),
        ((a, b, ENDS), "offs is of type list"),
        ((a, b, offs.long()), "offs has dtype torch.int64; expected torch.int32"),
        ((a, b, offs[1:]), r"offs has shape \[4\]; expected \[5\], an end for each matrix of b"),
        ((a, b, offs.to("meta")), "offs is on meta"),
        ((a, b[:0], offs[:0]), "offs has no groups"),
        ((a, b.mT, offs), r"b has shape \[5, 40, 24\]; expected \[\.\.\., 24, N\]"),
        ((a, b.float(), offs), "b has dtype torch.float32; expected torch.float16, as a has"),
        ((a.double(), b.double(), offs), "a has dtype torch.float64"),
        ((a[0], b, offs), r"a has shape \[24\]"),
        ((b.mT, b, offs), "offs is given; expected None"),
        ((b.mT, b[:1]), r"b has shape \[1, 24, 40\]; expected \[5, 24, 40\]"),
        ((a, b, offs, b[:, 0]), "bias is given; expected None"),
        ((a, b, offs, None, torch.float32), "out_dtype is torch.float32; expected None or torch.float16"),
        ((a, marked, offs), "b is marked is_shuffled"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            grouped_mm(*arguments)


def scaled_inputs(place, sizes, n, k, rows=None, **fields):
    made = row_groups(place, BY_ENDS, sizes, n, k, "fp8", 1, rows, **fields)
    return (made.x, made.w.mT, made.layout, made.scale_a, made.scale_b.mT, made.otype), reference(made)


def check_scaled(given, expected, function=scaled_grouped_mm):
    for _ in range(2):
        spoil_free_memory(given[0].device)
        y = function(*given)
        assert_close(y, expected)
        assert (y[~expected.rows] == 0).all()


@pytest.mark.parametrize("block", [(128, 128), (32, 64)])
def test_block_scales(way, block):
    given, expected = scaled_inputs(way.place, [3, 0, 40, 1], 144, 288, scale="1x{1}/{0}x{1}".format(*block))
    check_scaled(given, expected, functools.partial(scaled_grouped_mm, block=block))


def test_block_scales_compile_and_refuse_a_gradient_and_wrong_shapes():
    given, expected = scaled_inputs(CPU, [3, 0, 40], 144, 384)
    a, b, offs, scale_a, scale_b, _ = given
    check_scaled(given, expected, torch.compile(scaled_grouped_mm, fullgraph=True, dynamic=True, backend="aot_eager"))
    with pytest.raises(ValueError, match=r"scale_b\.mT has shape \[3, 3, 2\]; expected \[3, 2, 3\]"):
        scaled_grouped_mm(a, b, offs, scale_a, scale_b.mT)
    with pytest.raises(RuntimeError, match="there is no gradient"):
        scaled_grouped_mm(a, b, offs, scale_a.requires_grad_(), scale_b).sum().backward()


def test_block_scales_in_16_bits(way):
    (a, b, offs, *scales, otype), _ = scaled_inputs(way.place, [3, 9], 16, 160)
    narrow = [each.bfloat16() for each in scales]
    answer = scaled_grouped_mm(a, b, offs, *(each.float() for each in narrow), otype)
    assert all(same_bits(scaled_grouped_mm(a, b, offs, *narrow, otype), answer) for _ in range(2))


def kernels_of(a, b, offs):
    """Of the product and of its two gradients."""
    grad = a.new_empty(len(a), b.shape[-1])
    return [grouped_mm.explain(*each, offs).solution.kernel for each in ((a, b), (grad, b.mT), (grad.mT, a))]


@needs_sm90
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_training_on_hopper_takes_the_gluon_kernel(dtype):
    ends = list(itertools.accumulate((g * 97) % 620 * (g % 5 > 0) for g in range(30)))
    given = inputs(GPU, "rows", ends, ends[-1] + 1500, (1344, 2304), dtype)
    assert kernels_of(*given) == ["hopper_grouped"] * 3
    check_gradients(*given)


@needs_sm90
@pytest.mark.parametrize("sizes", [[g % 9 // 7 * (1 + g % 2) for g in range(128)], [300, 0, 77, 901] * 4], ids=len)
def test_block_scales_on_hopper_take_the_gluon_kernel(sizes):
    given, expected = scaled_inputs(GPU, sizes, 1536, 1024, sum(sizes) + 200, s_major="k")
    assert scaled_grouped_mm.explain(*given).solution.kernel == "hopper_grouped"
    check_scaled(given, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [8, 4000])
def test_a_graph_follows_the_ends_and_nothing_waits_for_the_device(dtype, size):
    a, b, offs = inputs(GPU, "rows", [size] * 16, size, (512, 1024), dtype)
    grad = small(GPU, size, 1024, dtype=dtype)
    assert set(kernels_of(a, b, offs)) <= {"grouped", "hopper_grouped"}

    def step(function=grouped_mm, dtype=dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in (a, b)]
        y = function(*leaves, offs)
        return y, *torch.autograd.grad(y, leaves, grad.to(dtype))

    graph, results = captured(step, step)  # A capture fails if the host reads anything.
    for _ in range(3):
        offs.copy_(torch.randint(size, (16,)).sort().values)
        graph.replay()
        for ours, answer in zip(results, step(by_loop, torch.float64), strict=True):
            assert torch.equal(ours, answer.to(dtype))
