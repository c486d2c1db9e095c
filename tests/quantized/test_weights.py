"""The readers, and what they return as a tensor."""

import copy
import io
import re

import pytest
import torch
from checkpoints import KINDS, awq, compressed, experts, fp8, gptq, mxfp4
from torch import nn

import aiter_gemm
from aiter_gemm import grouped_mm, quantized, tgemm
from aiter_gemm.core.operands import Operands
from aiter_gemm.quantized import QuantizedTensor
from aiter_gemm.testing.reference import reference
from support import assert_close

HALF = torch.float16


def exact(checkpoint, dtype=HALF):
    return (checkpoint.grouped * checkpoint.of_rows).float().to(dtype)


def assert_multiplies(weight, values, product=tgemm.mm, m=3):
    x = torch.randn(m, weight.shape[-1]).to(weight.device, HALF)
    assert_close(product(x, weight), reference(Operands(x, values.to(x.device))))


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_the_way_back(kind, pass_place):
    checkpoint = KINDS[kind](136, 384, HALF)
    weight = checkpoint.weight(pass_place)
    assert type(weight) is QuantizedTensor and weight.shape == (136, 384)
    assert type(weight.dequantize()) is torch.Tensor
    assert torch.equal(weight.dequantize(torch.float32).cpu(), exact(checkpoint, torch.float32))
    assert torch.equal(weight.dequantize().cpu(), exact(checkpoint, weight.dtype))
    restored = weight.to_checkpoint()
    assert restored.keys() == checkpoint.tensors.keys()
    for name, each in checkpoint.tensors.items():
        assert restored[name].dtype == each.dtype and torch.equal(restored[name].cpu().double(), each.double()), name


@pytest.mark.parametrize("kind", KINDS)
def test_experts_are_their_matrices(kind):
    each, stacked = experts(kind, 3, 24, 256, HALF)
    weights = stacked.weight()
    assert torch.equal(weights.dequantize(), torch.stack([exact(one, weights.dtype) for one in each]))
    assert_multiplies(weights[1], each[1].values(HALF))
    assert all(
        torch.equal(weights.to_checkpoint()[name].double(), one.double()) for name, one in stacked.tensors.items()
    )
    x, offs = torch.randn(5, 256).half(), torch.tensor([2, 2, 5], dtype=torch.int32)
    assert_close(grouped_mm(x, weights.mT, offs)[2:], reference(Operands(x[2:], each[2].values(HALF))))


@pytest.mark.parametrize("kind", ["awq", "compressed", "gptq_8_bits", "mxfp4", "nvfp4", "fp8_blocks"])
def test_it_is_about_as_large_as_the_checkpoint(kind):
    checkpoint = KINDS[kind](64, 1024, HALF)
    held = sum(part.untyped_storage().nbytes() for part in checkpoint.weight().parts())
    assert held <= 1.04 * sum(each.nbytes for each in checkpoint.tensors.values())


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def layer_of(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False, dtype=HALF)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


@pytest.mark.parametrize("kind", ["awq", "gptq_act_order", "nvfp4"])
def test_copies_keep_the_format(kind, place):
    checkpoint, other = (KINDS[kind](48, 512, HALF) for _ in range(2))
    weight, loaded = checkpoint.weight(), layer_of(other.weight(place))
    loaded.load_state_dict(through_a_file(layer_of(weight).state_dict()))
    copies = [
        weight.clone(), weight.detach(), weight.contiguous(), weight.t().t(), weight.to(place), copy.deepcopy(weight),
        through_a_file(weight), loaded.weight, layer_of(weight.clone()).to(place).weight, nn.Parameter(weight).data,
    ]  # fmt: skip
    with torch.inference_mode():
        copies += weight.clone(), checkpoint.weight().to(place)
    for each in copies:
        assert isinstance(each, QuantizedTensor)
        assert_multiplies(each, checkpoint.values(HALF))
        assert tgemm.explain(torch.ones(1, 512, dtype=HALF, device=each.device), each)
    weight.copy_(other.weight())
    assert_multiplies(weight, other.values(HALF))
    assert_multiplies(copies[0], checkpoint.values(HALF))


@pytest.mark.parametrize("kind", ["awq", "gptq_act_order", "nvfp4"])
def test_a_copy_of_a_part_holds_only_that(kind, place):
    weights = experts(kind, 4, 64, 512, HALF)[1].weight()
    values = weights.dequantize()
    for part, share in [(lambda w: w[2], 4), (lambda w: w[1:3].mT, 2), (lambda w: w[1:3, 16:43], 4)]:
        for each in (part(weights).clone(), part(weights).to(place, copy=True), copy.deepcopy(part(weights))):
            assert each.stored.untyped_storage().nbytes() * share == weights.stored.nbytes
            assert torch.equal(each.dequantize().cpu(), part(values))
            with pytest.raises(ValueError, match="only a whole quantized weight"):
                each.to_checkpoint()


@pytest.mark.parametrize("kind", ["mxfp4", "gptq_act_order"])
def test_experts_are_reloaded_transposed_or_one_at_a_time(kind):
    (_, old), (each, new) = (experts(kind, 3, 24, 512, HALF) for _ in range(2))
    weights = old.weight().mT
    weights.copy_(new.weight().mT)
    assert torch.equal(weights.dequantize(), new.weight().dequantize().mT)
    weights.mT[2].copy_(each[0].weight())
    for expert, checkpoint in enumerate([each[0], each[1], each[0]]):
        assert_multiplies(weights.mT[expert], checkpoint.values(HALF))
        assert_multiplies(weights.mT[expert], checkpoint.values(HALF))


def test_the_way_back_never_drops_scales():
    codes = torch.ones(32, 256).to(torch.float8_e4m3fn)
    for coarse, fine in [
        (awq(16, 512, HALF, 256).weight(), awq(16, 512, HALF, 128).weight()),
        *(
            (quantized.from_fp8(codes, scale), quantized.from_fp8(codes, torch.rand(32, scale.shape[1])))
            for scale in (torch.ones(1, 1), torch.ones(1, 2), torch.ones(32, 1).bfloat16())
        ),
    ]:
        assert torch.equal(coarse.copy_(fine).dequantize(), fine.dequantize())
        with pytest.raises(ValueError, match="finer scales"):
            coarse.to_checkpoint()


def test_it_can_be_shared_between_processes():
    checkpoint = gptq(16, 256, HALF, act_order=True)
    layer = layer_of(checkpoint.weight())
    assert not layer.weight.is_shared() and layer.share_memory().weight.is_shared()
    assert_multiplies(layer.weight, checkpoint.values(HALF))


def test_it_exports_no_pointer():
    with pytest.raises(BufferError, match="use its dequantize"):
        torch.from_dlpack(awq(16, 128, HALF).weight())


def test_each_type_that_it_is_dequantized_to(pass_place):
    checkpoint = awq(16, 128, HALF)
    weight = nn.Parameter(checkpoint.weight(pass_place))
    values = weight.dequantize(torch.float64)
    values.sum().backward()
    assert torch.equal(values.cpu(), checkpoint.grouped) and (weight.grad == 1).all()
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        weight.dequantize(torch.int8)


def test_g_idx_shows_the_width():
    checkpoint = gptq(4, 64, HALF, 32, bits=8)  # Its zero points fill one word at either width.
    assert torch.equal(checkpoint.weight().dequantize(), exact(checkpoint))
    checkpoint = compressed(16, 256, HALF, bits=8)
    weight = quantized.from_compressed_tensors(**checkpoint.tensors, g_idx=torch.arange(256) // 128)
    assert torch.equal(weight.dequantize(), exact(checkpoint))


def test_a_cast_keeps_the_format_in_16_bits():
    checkpoint = awq(16, 256, HALF)
    cast = layer_of(checkpoint.weight()).bfloat16().weight
    rounded = quantized.from_awq(**checkpoint.tensors | {"scales": checkpoint.tensors["scales"].bfloat16()})
    assert isinstance(cast, QuantizedTensor) and torch.equal(cast.dequantize(), rounded.dequantize())
    assert torch.equal(checkpoint.weight().float(), exact(checkpoint).float())


def test_other_operations_get_the_values():
    checkpoint = awq(48, 256, HALF)
    weight, values = checkpoint.weight(), exact(checkpoint)
    for operation in (
        lambda w: w * 2,
        lambda w: w[3:9, ::2] + 0,
        lambda w: torch.cat([w, w]),
        lambda w: w.t().contiguous(),
    ):
        assert torch.equal(operation(weight), operation(values))
    assert torch.equal(torch.empty_like(values).copy_(weight), values)
    for rows in (slice(16, 43), slice(3, 20)):
        assert_multiplies(weight[rows], values[rows])
        assert_multiplies(weight[rows], values[rows])
    assert_multiplies(weight.t(), values.t())
    assert_multiplies(weight, values, lambda x, w: aiter_gemm.gemm(x, w.t()))
    assert_multiplies(weight, values * 2, lambda x, w: tgemm.mm(x, w, scale_a=torch.tensor([2.0])))


def test_it_cannot_be_changed_by_halves():
    checkpoint = awq(32, 256, HALF)
    weight = checkpoint.weight()
    for change, message in [
        (lambda: weight.mul_(2), "cannot be changed in place"),
        (lambda: weight.copy_(torch.ones(32, 256)), "expected a weight from aiter_gemm.quantized"),
        (lambda: weight.copy_(awq(16, 256, HALF).weight()), r"expected \[32, 256\]"),
        (lambda: weight.copy_(mxfp4(32, 256, HALF).weight()), "the source is fp4"),
        (lambda: weight.copy_(gptq(32, 256, HALF, act_order=True).weight()), "in act-order"),
        (lambda: weight[:8].copy_(awq(8, 256, HALF).weight()), "multiples of 16"),
        (lambda: tgemm.mm(torch.ones(1, 256), weight), "inp has dtype torch.float32"),
        (lambda: tgemm.mm(torch.ones(1, 128, dtype=HALF), weight), r"inp has shape \[1, 128\]"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            change()
    assert torch.equal(weight.dequantize(), exact(checkpoint))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", ["gptq_act_order", "fp8_tensor"])
def test_the_input_has_a_gradient(kind, is_compiled, place):
    checkpoint = KINDS[kind](32, 512, HALF)
    weight, bias = checkpoint.weight(place), torch.randn(32).to(place, HALF).requires_grad_()
    torch.compiler.reset()
    product = torch.compile(tgemm.mm, fullgraph=True, dynamic=True, backend="aot_eager") if is_compiled else tgemm.mm
    for m in (3, 5):
        x, grad = torch.randn(m, 512).to(place, HALF).requires_grad_(), torch.randn(m, 32).to(place, HALF)
        y = product(x, weight, bias)
        y.backward(grad)
        assert_close(y, reference(Operands(x, checkpoint.values(HALF).to(place), bias)))
        assert_close(x.grad, reference(Operands(grad, exact(checkpoint).t().to(place))))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_experts_give_a_gradient(is_compiled, place):
    each, stacked = experts("mxfp4", 2, 32, 128, HALF)
    weights, offs = stacked.weight(place), torch.tensor([0, 4], dtype=torch.int32, device=place)

    def product(x):
        return grouped_mm(x, weights.transpose(-2, -1), offs)

    torch.compiler.reset()
    x, grad = torch.randn(4, 128).to(place, HALF).requires_grad_(), torch.randn(4, 32).to(place, HALF)
    y = (torch.compile(product, fullgraph=True, backend="aot_eager") if is_compiled else product)(x)
    y.backward(grad)
    values = exact(each[1]).to(place)
    assert_close(y, reference(Operands(x, values)))
    assert_close(x.grad, reference(Operands(grad, values.t())))


def test_a_compiled_layer_sees_reloaded_weights(place):
    old, new = (awq(32, 256, HALF) for _ in range(2))
    layer = aiter_gemm.patch(layer_of(old.weight(place)), warmup=[3])
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    for checkpoint in (old, new):
        layer.weight.copy_(checkpoint.weight())
        assert_multiplies(layer.weight, checkpoint.values(HALF), lambda x, _: compiled(x))


def test_autocast_leaves_the_weight_as_it_is():
    checkpoint, x = awq(16, 128, HALF), torch.randn(2, 128)
    with torch.autocast("cpu", torch.bfloat16):
        y = tgemm.mm(x, checkpoint.weight())
    assert_close(y, reference(Operands(x.bfloat16(), checkpoint.values(torch.bfloat16))))


def test_meta_tensors():
    weight = gptq(16, 256, HALF).weight("meta")
    assert tgemm.mm(torch.empty(3, 256, dtype=HALF, device="meta"), weight).shape == (3, 16)


def _broken():
    for kind in ("awq", "gptq_act_order", "compressed_zero_points", "mxfp4", "nvfp4", "fp8_blocks"):
        for name in KINDS[kind](32, 512, HALF).tensors:
            yield kind, name


@pytest.mark.parametrize(("kind", "name"), list(_broken()))
def test_an_error_names_the_argument(kind, name):
    checkpoint = KINDS[kind](32, 512, HALF)
    tensor = checkpoint.tensors[name]
    for wrong in (tensor.double(), tensor.tolist(), tensor.new_zeros(2, 3, 5, 7, 1), tensor.new_zeros(3, 3)):
        with pytest.raises((TypeError, ValueError)) as caught:
            checkpoint.reader(**checkpoint.tensors | {name: wrong})
        assert re.search(rf"\b{name}\b", str(caught.value)) or wrong.shape == (3, 3)


def test_values_that_the_format_cannot_hold_are_refused():
    tensors = gptq(16, 256, HALF).tensors
    with pytest.raises(ValueError, match="g_idx has values from 0 to 1"):
        quantized.from_gptq(**tensors | {"g_idx": (torch.arange(256) >= 100).int()})
    tensors = fp8(16, 128, HALF).tensors
    tensors["weight"].view(torch.uint8)[3, 4] = 255
    with pytest.raises(ValueError, match="weight holds NaN"):
        quantized.from_fp8(**tensors)
    with pytest.raises(ValueError, match="scale holds NaN"):
        quantized.from_fp8(tensors["weight"][:3], torch.tensor(float("nan")).to(torch.float8_e8m0fnu))
    with pytest.raises(ValueError, match=r"weight_scale_2 has shape \[2, 1\]"):
        quantized.from_nvfp4(**KINDS["nvfp4"](192, 32, HALF).tensors | {"weight_scale_2": torch.ones(2, 1)})
    with pytest.raises(ValueError, match=r"bits is 4\.0"):
        quantized.from_compressed_tensors(**compressed(16, 128, HALF).tensors, bits=4.0)


def test_each_shape_of_an_fp8_scale():
    weight = torch.ones(192, 320).to(torch.float8_e4m3fn)
    rows, blocks = torch.arange(192.0), torch.arange(6.0).view(2, 3)
    for scale, values in [
        (torch.tensor([3.0]), torch.tensor(3.0)), (rows, rows[:, None]), (rows[None], rows[:, None]),
        (blocks, blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192, :320]),
    ]:  # fmt: skip
        assert torch.equal(quantized.from_fp8(weight, scale).dequantize(torch.float32), values.expand(192, 320))
    assert quantized.from_fp8(weight, blocks, block=(96, 128)).dequantize()[100, 0] == 3
    assert quantized.from_fp8(weight[:5], rows[None, :5], block=(5, 64)).dequantize()[0, 319] == 4
