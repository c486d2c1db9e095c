"""`--model` on the command line: what it reads, fetches, runs and refuses."""

import json
import os
import sys
from collections import Counter

import pytest

from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import MASKED
from aiter_gemm.tables.read import read_shapes, read_whole_table
from aiter_gemm.tuner.tuning import importance
from model_configs import LLAMA, MODELS
from support import ROOT, run_python

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.modeling_utils")  # So that it looks for its optional packages before any is hidden.


def test_the_command_lists_engines_sizes_and_few_rows_cover_them(command, tmp_path):
    status, out, _ = command("shapes", "--model", MODELS / "llama-3-8b.json")
    (tmp_path / "shapes.csv").write_text(out)
    shapes = read_shapes(tmp_path / "shapes.csv")
    sizes = Counter(shape.problem.n for shape in shapes if shape.problem.k == 4096)
    assert (status, sizes) == (0, {4096: 55, 1024: 55, 6144: 55, 14336: 55, 28672: 55, 128256: 51})
    assert len({row for row, _ in importance.rows_for(shapes, [], [], Device("sm90", 132, ""))}) <= 7 * 19


def test_a_report_says_that_a_configs_calls_are_notional(command, tmp_path):
    command("report", "--card", "H200", "--model", MODELS / "llama-3-8b.json", "--tokens", "1")
    page = (tmp_path / "report.html").read_text()
    assert "its calls are notional" in page and "captured graph was counted" not in page


def test_tuning_a_model_begins_with_decoding(command, tmp_path):
    small = {**LLAMA, "hidden_size": 32, "intermediate_size": 32, "num_key_value_heads": 8, "vocab_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(small))
    options = "--projections separate --dtype fp32 --device cpu -o t.csv --model_dir . --tokens 1,64"
    status, _, err = command("tune", *options.split())
    assert status == 0 and "[1/4] 1x32x32 fp32" in err
    assert {row.problem[:2] for row in read_whole_table(tmp_path / "t.csv").rows} == {
        (1, 32),
        (1, 64),
        (64, 32),
        (64, 64),
    }


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "", "--trust-remote-code"),
        ({**LLAMA, "model_type": "mine", "architectures": ["LlamaForCausalLM"], "auto_map": {}, "latent_dim": 8}, "",
         "would ignore latent_dim"),
        ({"name": "a package"}, "", "has no model_type"),
        ([], "", "expected a JSON object"),
        ("{\n'a': 1}", "", "not JSON (Expecting property name enclosed in double quotes: line 2"),
        ("[" * 100_000, "", "not JSON"),
        ({**LLAMA, "hidden_size": "wide"}, "", 'hidden_size is "wide"; expected an integer'),
        ({**LLAMA, "num_hidden_layers": 10**9}, "", "num_hidden_layers is 1000000000; expected an integer from"),
        ({**LLAMA, "num_attention_heads": True}, "", "num_attention_heads is true"),
        ({**LLAMA, "torch_dtype": "int8"}, "", "or give --dtype"),
        ({**LLAMA, "intermediate_size": "wide"}, "", "intermediate_size"),
        ({**LLAMA, "quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "", "valid patterns"),
        ({**LLAMA, "quantization_config": {"quant_method": "awq"}}, "--dtype fp32", "an fp16 or bf16 input"),
        (LLAMA, "--tp 3", "--tp 3 does not divide num_attention_heads, which is 8"),
        (LLAMA, "--tokens 1,x", "--tokens is '1,x'"),
        (LLAMA, "--dtype fp8", "--dtype is 'fp8'"),
        (None, "", "config.json: cannot read the model's config"),
    ],
    ids=lambda value: str(value)[-24:],
)  # fmt: skip
def test_bad_input_names_its_cause(command, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
    status, out, err = command("shapes", "--model", ".", *options.split())
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved(command, tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps(LLAMA))
    (tmp_path / "b.json").write_text(json.dumps({**LLAMA, "hidden_size": 256.0}, indent=1), encoding, newline="\r\n")
    assert command("shapes", "--model", "b.json") == command("shapes", "--model", "a.json")


def test_a_name_fetches_the_configs_alone(command, tmp_path, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    files = {"config.json": MODELS / "qwen2.5-7b.json"}

    def download(name, file):
        asked.append((name, file))
        if file not in files:
            raise hub.errors.EntryNotFoundError(file)
        return files[file]

    monkeypatch.setattr(hub, "hf_hub_download", download)
    _, out, err = command("shapes", "--model", "Qwen/Qwen2.5-7B")
    assert "1,4608,3584,True,torch.bfloat16" in out and not err
    assert asked == [("Qwen/Qwen2.5-7B", "config.json"), ("Qwen/Qwen2.5-7B", "hf_quant_config.json")]
    files["hf_quant_config.json"] = tmp_path / "q.json"
    files["hf_quant_config.json"].write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert "1,4608,3584,True,fp8" in command("shapes", "--model", "Qwen/Qwen2.5-7B")[1]
    files.clear()
    assert "set HF_TOKEN" in command("shapes", "--model", "a/gated")[2]
    assert "needs --model" in command("shapes", "--suite", "demo", "--tp", "2")[2]


def test_without_transformers_the_message_has_the_cure(command, monkeypatch):
    for name in ("transformers", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, name, None)
    for model in ("a/b", MODELS / "llama-3-8b.json"):
        status, _, err = command("shapes", "--model", model)
        assert status == 2 and 'pip install "transformers>=5"' in err


OWN_CODE = """
import pathlib
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

pathlib.Path("ran").touch()

class Config(PreTrainedConfig):
    model_type = "mine"

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.experts = nn.ModuleList(
            nn.ModuleDict({"w1": nn.Linear(32, 48, False), "w3": nn.Linear(32, 48, False)}) for _ in range(4)
        )
"""


def test_a_models_own_code_runs_only_if_asked(command, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(OWN_CODE)
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "num_experts_per_tok": 2}
    for config, status in (
        ({**LLAMA, **code, "attn_implementation": "someone/kernel", "_attn_implementation_internal": "a/b"}, 0),
        ({"model_type": "llava", **code, "text_config": {**LLAMA, **code}}, 0),
        ({"model_type": "mine", **code}, 2),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert command("shapes", "--model", ".")[0] == status and not (tmp_path / "ran").exists()
    status, out, err = command("shapes", "--model", ".", "--trust-remote-code", "--tokens", "8")
    assert status == 0 and (tmp_path / "ran").exists(), err
    (tmp_path / "shapes.csv").write_text(out)
    assert {str(shape.problem): (shape.calls, shape.layers) for shape in read_shapes(tmp_path / "shapes.csv")} == {
        "4x48x32 bf16": (8, ("w1", "w3")), f"{MASKED} 4x96x32 B=4 bf16": (1, ("gate_up_proj",)),
    }  # fmt: skip


def test_building_a_model_loads_no_kernel_from_the_hub(tmp_path):
    (tmp_path / "kernels.py").write_text("raise SystemExit('kernels was imported')")
    (tmp_path / "config.json").write_text('{"model_type": "gpt_neo"}')
    search = os.pathsep.join([str(tmp_path), str(ROOT)])
    shown = run_python("-m", "aiter_gemm", "shapes", "--model", tmp_path, "--tokens", "1", PYTHONPATH=search).stdout
    assert "1,6144,2048" in shown
