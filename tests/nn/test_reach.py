"""How much of a public model's weights `patch` reaches, and that `aiter-gemm run` can reach them too."""

import importlib

import pytest
import torch
from tiny_models import assert_near, model_of, operations, transformers

from aiter_gemm.core.problem import BY_ENDS
from aiter_gemm.integrations.models import loading
from aiter_gemm.integrations.models.routing import route
from support import ROOT


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, None) for name in ("llama-3-8b.json", "qwen3-30b-a3b.json", "mixtral", "gpt_oss", "deepseek_v3")),
        *((name, "fp8") for name in ("qwen3-8b.json", "qwen3-30b-a3b.json", "deepseek_v3")),
        ("qwen2.5-7b.json", "awq"), ("qwen2.5-7b.json", "gptq"),
    ],
)  # fmt: skip
def test_every_matrix_but_the_embedding_waits_only_for_its_values(name, method):
    if name.endswith(".json"):
        config = transformers.AutoConfig.from_pretrained(ROOT / "scripts/models" / name)
    else:
        config = transformers.AutoConfig.for_model(name)  # The defaults are the public model's.
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if method == "fp8":
        fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
        fp8.replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    elif method:
        pytest.importorskip("gptqmodel")
        pytest.importorskip("optimum")
        settings = transformers.GPTQConfig(4) if method == "gptq" else transformers.AwqConfig()
        quantizer = transformers.quantizers.AutoHfQuantizer.from_config(settings, pre_quantized=True)
        with torch.device("meta"):
            quantizer.preprocess_model(model, device_map={"": "cpu"})
    matrices = {name: each.nbytes for name, each in model.state_dict().items() if each.dim() > 1}
    findings = route(model)
    assert {each.reason for each in findings} == {"for as long as the weights are on meta"}
    assert sum(each.size for each in findings) == sum(matrices.values()) - matrices["model.embed_tokens.weight"]


def test_a_model_is_patched_as_it_is_loaded(tmp_path, monkeypatch):
    model, tokens = model_of("mixtral"), torch.randint(64, (2, 7))
    model.save_pretrained(tmp_path)
    base = transformers.PreTrainedModel
    monkeypatch.setattr(base, "from_pretrained", vars(base)["from_pretrained"])  # So it is put back.
    loading.install()
    loaded, _ = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    result, problems = operations(loaded, tokens, folder=tmp_path)
    assert sum(each.op == BY_ENDS for each in problems) == 2 and type(loaded.lm_head) is torch.nn.Linear
    assert_near(result.logits, model(tokens).logits, 1e-5)
