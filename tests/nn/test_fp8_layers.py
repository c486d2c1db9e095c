"""transformers' fp8 layers. Their own kernels need a GPU and the Hub, so the reference is their rule in fp64."""

import importlib

import pytest
import torch
from tiny_models import (
    assert_a_citizen,
    assert_near,
    assert_same_tensors,
    choices,
    config_of,
    model_of,
    operations,
    transformers,
)

from aiter_gemm import patch
from aiter_gemm.core.errors import PatchWarning
from aiter_gemm.integrations.models import fp8_products

E4M3 = torch.float8_e4m3fn
fine_grained = importlib.import_module("transformers.integrations.finegrained_fp8")


def randomized(layer, place):
    for name, each in layer.named_parameters():
        values = 0.02 + 0.02 * torch.rand(each.shape) if "scale" in name else torch.randn(each.shape)
        each.data = values.to(each.dtype)
    return layer.to(place)


def decoded(weights, scales):
    for axis in (-2, -1):
        scales = scales.double().reshape(scales.shape or (1, 1))
        side = 128 if scales.shape[axis] == -(-weights.shape[axis] // 128) > 1 else None
        scales = scales.repeat_interleave(side or weights.shape[axis] // scales.shape[axis], axis)
    return weights.double() * scales[..., : weights.shape[-2], : weights.shape[-1]]


def rounded(x, depth=None, fixed=None, bound=None, in_powers=False):
    """To fp8 and back."""
    blocks = x.float().unflatten(-1, (-1, depth or x.shape[-1]))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(max=bound or 1e30).double().div(448).float()
    scales = fixed if fixed is not None else scales.log2().ceil().exp2() if in_powers else scales
    # Blocks are cast by DeepGEMM's rule, which multiplies. That may land on the other side of a tie.
    scaled = blocks * scales.reciprocal() if depth and fixed is None else blocks / scales
    return (scaled.clamp(-448, 448).to(E4M3).double() * scales).flatten(-2)


def linear_of(case, place):
    """The layer, its weights in fp64, and what it makes of its input."""
    if case == "fbgemm":
        layer = importlib.import_module("transformers.integrations.fbgemm_fp8").FbgemmFp8Linear(256, 192, True)
        randomized(layer, place).input_scale_ub.fill_(2.0)
        return layer, decoded(layer.weight, layer.weight_scale), lambda x: rounded(x, bound=2.0)
    if case == "compressed-tensors":
        module = importlib.import_module("transformers.integrations.compressed_tensors")
        layer = randomized(module.CompressedTensorsFP8Linear(256, 192, True), place)
        return layer, decoded(layer.weight, layer.weight_scale.T), rounded
    settings, cast = {
        "blocks": ({"block_size": (128, 128)}, lambda x: rounded(x, 128)),
        "ue8m0": ({"block_size": [128, 128], "scale_fmt": "ue8m0"}, lambda x: rounded(x, 128)),
        "mxfp8": ({"block_size": (1, 32), "scale_fmt": "ue8m0"}, lambda x: rounded(x, 32, in_powers=True)),
        "static": (
            {"block_size": (128, 128), "activation_scheme": "static"},
            lambda x: rounded(x, fixed=layer.activation_scale),
        ),
        "tensor": ({}, rounded),
    }[case]  # fmt: skip
    layer = randomized(fine_grained.FP8Linear(256, 192, has_bias=True, **settings), place)
    return layer, decoded(layer.weight, layer.weight_scale_inv), cast


@pytest.fixture(params=["blocks", "ue8m0", "mxfp8", "static", "tensor", "fbgemm", "compressed-tensors"])
def case(request, monkeypatch):
    if request.param == "fbgemm":  # Its module looks FBGEMM's operator up as it is imported.
        monkeypatch.setattr(torch.ops.fbgemm, "quantize_fp8_per_row", None, raising=False)
    return request.param


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_linear_layer_keeps_its_rule_for_its_input(case, has_gradient, place, tmp_path):
    layer, weights, cast = linear_of(case, place)
    x = torch.randn(2, 5, 256, device=place).bfloat16().requires_grad_()
    with torch.set_grad_enabled(has_gradient):
        result, (problem,) = operations(patch(layer), x, folder=tmp_path)
    assert (problem.dtype, problem.wdtype, result.dtype) == ("e4m3fn", "e4m3fn", torch.bfloat16)
    assert_near(result, cast(x.detach()) @ weights.T + layer.bias, 2**-7)
    if has_gradient:
        result.backward(grad := torch.randn_like(result))
        assert_near(x.grad, grad.double() @ weights, 2**-7)
        assert layer.weight.grad is None


@pytest.mark.parametrize("case", ["blocks", "fbgemm"], indirect=True)
def test_a_linear_layer_is_saved_copied_moved_and_compiled(case, place):
    assert_a_citizen(linear_of(case, place)[0], torch.randn(3, 256, device=place).bfloat16())


def experts_of(place, dtype, **settings):
    config = config_of("qwen3_moe", hidden_size=256, moe_intermediate_size=256)
    layer = randomized(fine_grained.FP8Experts(config, **settings), place)
    return layer, torch.randn(9, 256, device=place).to(dtype), *choices(9, 2, 6, place)


@pytest.mark.parametrize(
    "settings", [{"block_size": (128, 128)}, {"block_size": (128, 128), "activation_scheme": "static"}, {}], ids=str
)
def test_experts(settings, place, tmp_path, monkeypatch):
    """The layer's own loop runs, with its product in fp64."""
    monkeypatch.setattr(fp8_products, "_MOST_DECODED", 4 * 256 * 256)
    layer, x, ids, shares = experts_of(place, torch.float32, **settings)

    def product(rows, weights, scales, activation_scale=None):
        cast = rounded(rows.detach(), layer.block_size and 128, activation_scale)
        return ((cast.detach() + rows - rows.detach()) @ decoded(weights, scales).detach().T).float()

    monkeypatch.setattr(layer, "linear", product, raising=False)
    own = fine_grained.FP8Experts.forward
    while hasattr(own, "__wrapped__"):
        own = own.__wrapped__
    expected = own(layer, x.requires_grad_(), ids, shares)
    result, problems = operations(patch(layer), x, ids, shares, folder=tmp_path)
    assert [(each.dtype, each.batch) for each in problems] == [("e4m3fn", 6)] * 2
    # A GPU's sums of fp8 are short of fp32, which tips some of the second product's inputs over to the next value.
    assert_near(result, expected, 0.02 if x.is_cuda else 1e-3)
    grad = torch.randn_like(result)
    assert_near(*(torch.autograd.grad(each, x, grad)[0] for each in (result, expected)), 5e-3)


def test_experts_are_saved_copied_moved_and_compiled(place):
    assert_a_citizen(*experts_of(place, torch.bfloat16, block_size=(128, 128)))


@pytest.mark.parametrize("has_experts", [False, True])
def test_a_compiled_layer_has_its_gradient(has_experts):
    if has_experts:
        layer, x, *others = experts_of("cpu", torch.float32, block_size=(128, 128))
    else:
        layer, x, *others = linear_of("blocks", "cpu")[0], torch.randn(3, 256)
    compiled = torch.compile(patch(layer), fullgraph=True, backend="aot_eager")
    results = [each(x.requires_grad_(), *others) for each in (compiled, layer)]
    assert_near(*(torch.autograd.grad(each.square().sum(), x)[0] for each in results), 1e-5)


def test_unknown_layouts_are_named():
    layers = torch.nn.ModuleDict({name: fine_grained.FP8Linear(256, 256, (128, 128)) for name in ("odd", "fp4")})
    layers.odd.weight_scale_inv.data = torch.ones(2, 3)
    layers.fp4.weight = torch.nn.Parameter(torch.zeros(256, 128, dtype=torch.int8), requires_grad=False)
    with pytest.warns(PatchWarning, match=r"odd .*: its scales are in an unknown layout\n.*fp4 .*are torch.int8"):
        patch(layers)
    assert "patched" not in repr(layers)


def test_a_checkpoint_is_saved_as_it_was_loaded(tmp_path, monkeypatch):
    from safetensors.torch import load_file

    # It would dequantize for want of a GPU.
    monkeypatch.setattr(
        transformers.quantizers.auto.FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: 0
    )
    model_of("qwen3_moe", torch.bfloat16).save_pretrained(tmp_path / "wide")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path / "wide", quantization_config=transformers.FineGrainedFP8Config())
    model.save_pretrained(tmp_path / "before")
    tokens = torch.randint(64, (1, 4))
    assert patch(model).generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 6)
    assert model.model.layers[0].mlp.experts.down_proj.dtype == E4M3
    model.save_pretrained(tmp_path / "after")
    assert_same_tensors(*(load_file(tmp_path / name / "model.safetensors") for name in ("after", "before")))
