"""AWQ, GPTQ, compressed-tensors and MXFP4 checkpoints, as transformers loads them, against their layers' own code."""

import copy
import gc
import importlib
import json
import weakref

import pytest
import torch
from tiny_models import assert_a_citizen, assert_near, assert_same_tensors, model_of, operations, transformers

from aiter_gemm import patch, tgemm, unpatch
from aiter_gemm.core.errors import PatchWarning

TOKENS = torch.arange(1, 11).view(2, 5)
safetensors = importlib.import_module("safetensors.torch")
load = transformers.AutoModelForCausalLM.from_pretrained


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def write_checkpoint(folder, model, settings, convert):
    """`convert` gives the tensors that stand for one of the model's, or None."""
    model.save_pretrained(folder)
    tensors = {}
    for name, each in safetensors.load_file(folder / "model.safetensors").items():
        tensors |= convert(name, each) or {name: each}
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def saved(model, folder):
    model.save_pretrained(folder)
    return safetensors.load_file(folder / "model.safetensors"), (folder / "config.json").read_text()


@torch.no_grad()
def assert_as_unpatched(make, folder, quantized, share):
    """`make` loads the model. `quantized` is the number of its products with narrow weights."""
    model, expected = make(), make()(TOKENS).logits
    tensors, config = saved(model, folder / "before")
    result, problems = operations(patch(model, warmup=2), TOKENS, folder=folder)
    assert sum(each.wdtype not in ("bf16", "fp16", "fp32") for each in problems) == quantized
    assert_near(result.logits, expected, share)
    assert torch.equal(copy.deepcopy(model)(TOKENS).logits, result.logits)
    after = saved(model, folder / "after")
    assert_same_tensors(after[0], tensors)
    assert after[1] == config and torch.equal(model(TOKENS).logits, result.logits)
    return unpatch(model), expected


def gptq_model(folder, method, bits=4, desc_act=False, **settings):
    pytest.importorskip("gptqmodel")
    pytest.importorskip("optimum" if method == "gptq" else "accelerate")

    def convert(name, weight):
        if not name.endswith("proj.weight"):
            return None
        (n, k), stem = weight.shape, name.removesuffix("weight")
        tensors = {
            "qzeros": words(k // 64, n * bits // 32),
            "scales": (1 + torch.rand(k // 64, n)).half() / 5 / 2**bits,
        }
        if method == "awq":
            tensors["qweight"] = words(k, n // 8)
        else:
            order = torch.randperm(k) if desc_act else torch.arange(k)
            tensors |= {"qweight": words(k * bits // 32, n), "g_idx": (order // 64).int()}
        return {stem + part: each for part, each in tensors.items()}

    more = {"desc_act": desc_act, "sym": False} if method == "gptq" else {"version": "gemm", "zero_point": True}
    config = {"quant_method": method, "bits": bits, "group_size": 64, **more, **settings}
    write_checkpoint(folder, model_of("llama", torch.float16), config, convert)
    return lambda **keywords: load(folder, dtype=torch.float16, device_map="cpu", **keywords)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("awq", {}), ("awq", {"backend": "torch_awq"}), ("gptq", {}), ("gptq", {"desc_act": True, "backend": "torch"}),
        ("gptq", {"bits": 8}), ("gptq", {"checkpoint_format": "gptq_v2"}),
    ],
    ids=str,
)  # fmt: skip
@torch.no_grad()
def test_awq_and_gptq_models(tmp_path, method, settings):
    model, expected = assert_as_unpatched(gptq_model(tmp_path, method, **settings), tmp_path, 7, 0.01)
    assert torch.equal(model(TOKENS).logits, expected)


def test_adapters_train_on_a_patched_model(tmp_path):
    make, peft, gradients = gptq_model(tmp_path, "awq", backend="torch_awq"), pytest.importorskip("peft"), []
    for change in (patch, unpatch):
        model = change(make())
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).train()
        model(TOKENS).logits.float().square().sum().backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert_near(*gradients, 0.02)


@pytest.fixture(params=["awq", "gptq", "autoawq"])
def layer(request):
    """With its buffers as they are after loading."""
    if request.param == "autoawq":
        layer = pytest.importorskip("awq.modules.linear.gemm").WQLinear_GEMM(4, 64, 128, 64, True, "cpu")
    else:
        module, name = ("torch_awq", "AwqTorchLinear") if request.param == "awq" else ("torch", "TorchLinear")
        kind = getattr(pytest.importorskip(f"gptqmodel.nn_modules.qlinear.{module}"), name)
        layer = kind(4, 64, False, False, 128, 64, bias=True, register_buffers=True).eval()
    layer.load_state_dict(other_values(layer))
    return layer


def other_values(layer):
    values = {name: words(*getattr(layer, name).shape) for name in ("qweight", "qzeros")}
    return layer.state_dict() | values | {"scales": torch.rand(2, 64) / 16, "bias": torch.randn(64)}


def own_product(layer, x):
    if type(layer).__name__ != "WQLinear_GEMM":
        return layer(x)
    weights = importlib.import_module("awq.utils.packing_utils").dequantize_gemm(
        layer.qweight, layer.qzeros, layer.scales, 4, 64
    )
    return x @ weights.to(x.dtype) + layer.bias  # Its forward needs a GPU.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_layer_and_its_gradient(layer, dtype, place):
    x = torch.randn(3, 128).to(dtype).requires_grad_()
    expected = own_product(copy.deepcopy(layer).to(dtype), x)
    result = patch(layer).to(place, dtype)(x.to(place)).cpu()
    share, grad = max(4 * torch.finfo(dtype).eps, 2e-3), torch.randn_like(result)
    assert result.dtype == dtype
    assert_near(result, expected, share)
    assert_near(*(torch.autograd.grad(each, x, grad.to(each.dtype))[0] for each in (result, expected)), share)


def test_a_layer_is_saved_copied_moved_and_compiled(layer, place):
    assert_a_citizen(layer.to(place), torch.randn(3, 128, device=place).half())


def test_the_weights_are_held_once_and_reloaded_in_place(layer):
    x, other, old = torch.randn(3, 128).half(), copy.deepcopy(layer), weakref.ref(layer.qweight)
    other.load_state_dict(other_values(other))
    address = patch(layer)._packed.address()
    gc.collect()
    assert old() is None and layer.qweight.numel() == 0
    with torch.inference_mode():
        layer.load_state_dict(other.state_dict())
    assert layer.to("cpu").train().eval()._packed.address() == address
    assert_near(layer(x), own_product(other, x), 2e-3)
    layer.scales = other.scales = other.scales * 2
    layer.qweight = layer.qweight
    with pytest.raises(ValueError, match="qweight of a patched layer would lose its weights"):
        layer.qweight = layer.qweight.clone()
    assert_near(layer(x), own_product(other, x), 2e-3)


def test_a_layer_that_is_patched_before_it_is_loaded(layer, tmp_path):
    x, empty = torch.randn(3, 128).half(), copy.deepcopy(layer).to("meta")
    with pytest.warns(PatchWarning, match="on meta"):
        patch(empty)
    empty.load_state_dict(layer.state_dict(), assign=True)
    result, (problem,) = operations(empty, x, folder=tmp_path)
    assert problem.wdtype != "fp16"
    assert_near(result, own_product(layer, x), 2e-3)


def test_other_layouts_are_named():
    usual = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch").TorchLinear
    int8 = importlib.import_module("gptqmodel.nn_modules.qlinear.torch_int8").TorchInt8Linear
    layers = torch.nn.Sequential(*(kind(bits, 64, False, False, 128, 64) for kind, bits in ((usual, 2), (int8, 8))))
    with pytest.warns(PatchWarning, match=r'have 2 bits\n.*a layout of its own.*GPTQConfig\(8, backend="torch"\)'):
        patch(layers)
    assert "patched" not in repr(layers)


def compressed_model(folder, schemes, family="llama"):
    """Each scheme is a preset of the library's, with the layers that it is for."""
    library = pytest.importorskip("compressed_tensors.quantization")
    compressors = importlib.import_module("compressed_tensors.compressors")
    model = model_of(family, torch.bfloat16)
    groups = {name: library.preset_name_to_scheme(name, [target]) for name, target in schemes.items()}
    library.apply_quantization_config(model, library.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, each in model.named_parameters():
        if name.endswith("global_scale"):
            each.data.fill_(3)
        elif name.endswith("scale"):
            each.data.copy_(torch.randint(-5, -3, each.shape).exp2() / (16 if "W8" in "".join(schemes) else 1))
        elif name.endswith("zero_point") and "ASYM" in "".join(schemes):
            each.data.random_(-2, 3)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return lambda: load(folder, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("scheme", "share"),
    [
        *((name, 0.03) for name in ("W4A16", "W4A16_ASYM", "W8A16", "NVFP4A16", "MXFP4A16")),
        # The library casts an input in 16-bit arithmetic, and so to other fp8 values than its kernels in engines do.
        *((name, 0.1) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")),
    ],
)
def test_compressed_tensors_models(tmp_path, scheme, share):
    model, expected = assert_as_unpatched(compressed_model(tmp_path, {scheme: "Linear"}), tmp_path, 7, share)
    weights = patch(model).model.layers[0].mlp.up_proj.weight + 0
    assert torch.equal(unpatch(model)(TOKENS).logits, expected)
    assert_near(weights, model.model.layers[0].mlp.up_proj.weight, 2**-7)


@torch.no_grad()
def test_a_stacked_low_bit_projection_is_fused_with_swiglu(tmp_path, monkeypatch):
    monkeypatch.setattr("aiter_gemm.integrations.models.gains.fusing_pays", lambda call: True)  # as on a GPU
    make = compressed_model(tmp_path, {"W4A16": "Linear"}, "phi3")
    mlp, x = patch(assert_as_unpatched(make, tmp_path, 4, 0.03)[0]).model.layers[0].mlp, torch.randn(3, 128).bfloat16()
    expected = mlp.down_proj(tgemm.mm(x, mlp.gate_up_proj.weight, activation="swiglu"))
    torch.compiler.reset()
    assert torch.equal(mlp(x), expected)
    assert torch.equal(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), expected)


@pytest.mark.parametrize("is_whole", [True, False])
@torch.no_grad()
def test_compressed_layers_are_patched_all_or_none(tmp_path, is_whole):
    make = compressed_model(tmp_path, {"W4A16": "re:.*mlp.*proj", "W8A8" if is_whole else "W8A16": "re:.*attn.*proj"})
    model, expected = make(), make()(TOKENS).logits
    with pytest.warns(PatchWarning, match="another compressed layer" if is_whole else "patch the whole model"):
        patch(model if is_whole else model.model)
    assert torch.equal(model(TOKENS).logits, expected)


@torch.no_grad()
def test_a_layer_that_only_simulates_its_scheme_keeps_doing_so(tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(3, 64)
    library.apply_quantization_config(model, library.QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}))
    model[0].weight_scale.fill_(0.01)
    expected = model(x)
    result, problems = operations(patch(model), x, folder=tmp_path)
    assert len(problems) == 1
    assert_near(result, expected, 1e-5)


@pytest.mark.parametrize("layout", ["StridedLayout", "HopperMXValueLayout"])
def test_mxfp4_models(tmp_path, monkeypatch, layout):
    kernels = pytest.importorskip("gpt_oss_triton_kernels", reason="needs kernels-community/gpt-oss-triton-kernels")
    pytest.importorskip("accelerate")
    layouts = importlib.import_module("gpt_oss_triton_kernels.tensor_details.layout")
    chosen = getattr(layouts, layout), {"mx_axis": 1} if layout.startswith("Hopper") else {}
    monkeypatch.setattr(layouts, "make_default_matmul_mxfp4_w_layout", lambda mx_axis: chosen)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: kernels)
    quantizer = transformers.quantizers.auto.Mxfp4HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)

    def convert(name, weight):
        if not name.endswith("_proj"):
            return None
        groups, k, n = weight.shape
        blocks = torch.randint(256, (groups, n, k // 32, 16), dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.randint_like(blocks[..., 0], 120, 123)}

    # transformers 5.17 takes only gpt-oss's own K and limit.
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 3, "swiglu_limit": 7.0}
    is_old = not hasattr(importlib.import_module("transformers.integrations.mxfp4"), "Mxfp4GptOssMLP")
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    write_checkpoint(tmp_path, model_of("gpt_oss", torch.bfloat16, **sizes if is_old else {}), settings, convert)
    exact = load(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True), experts_implementation="eager"
    )
    with monkeypatch.context() as loading:  # It would move the weights to a GPU, or else dequantize them.
        loading.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cpu"))
        prepare = quantizer._process_model_before_weight_loading
        loading.setattr(quantizer, prepare.__name__, lambda self, model, **_: prepare(self, model, use_kernels=True))
        model = load(tmp_path, device_map="cpu")
    block, before = model.model.layers[0].mlp, saved(model, tmp_path / "before")
    old, own = weakref.ref(block.experts.down_proj.storage.data), block.forward
    x = torch.randn(2, 3, model.config.hidden_size).bfloat16() / 4
    with torch.no_grad():
        patch(model, warmup=2)
        result, problems = operations(block, x, folder=tmp_path)
        assert old() is None and [each.wdtype for each in problems].count("bf16") == 1 == len(problems) - 2
        assert_near(result[0], exact.model.layers[0].mlp(x)[0], 0.03)
        for same in (copy.deepcopy(block).to("cpu"), torch.compile(block, fullgraph=True, backend="aot_eager")):
            assert_near(same(x)[0], result[0], 0.02)
    for change in (patch, unpatch):
        assert_same_tensors(saved(change(model), tmp_path / change.__name__)[0], before[0])
    assert block.forward == own and isinstance(block.experts.down_proj.storage.data, torch.Tensor)
