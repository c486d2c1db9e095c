"""The programs that run whole models."""

import json
import os
import re

import pytest

from aiter_gemm.tables.read import read_whole_table
from support import ROOT, run_python, swept

pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("name", "is_needed_in_ci"),
    [("distilbert/distilgpt2", True), *swept(("HuggingFaceTB/SmolLM2-135M-Instruct", False))],
)
def test_the_example_keeps_a_public_models_logits(tmp_path, name, is_needed_in_ci):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except Exception as error:
        if is_needed_in_ci and os.environ.get("CI"):
            raise
        pytest.skip(f"needs {name} from the Hugging Face Hub ({type(error).__name__})")
    done = run_python(ROOT / "examples/tune_a_model.py", name, "--folder", tmp_path, "--tokens", 6)
    assert done.returncode == 0, done.stderr
    ours, theirs = map(
        float, re.search(r"logit is (\S+) from fp32's when patched, and (\S+) when", done.stdout).groups()
    )
    assert 0 < ours <= 2 * theirs
    assert re.search(r"Timed rows serve ([\d,]+) of \1 calls", done.stdout)
    assert {row.problem.m for row in read_whole_table(tmp_path / "table.csv").rows} > {1}


def test_the_end_to_end_benchmark_runs(tmp_path):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 80,
    }
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    done = run_python(
        ROOT / "scripts/end_to_end.py", tmp_path, "--context=4", "--steps=3", "--prefill=8", "--seconds=0"
    )
    assert len(re.findall(r"ms patched, \d+\.\d+x", done.stdout)) == 4, done.stderr
    assert "Choices: {'default'" in done.stdout


def test_the_end_to_end_benchmark_builds_fp8_experts():
    options = "--cases=fp8-moe", "--tiny", "--context=4", "--steps=1", "--seconds=0"
    done = run_python(ROOT / "scripts/end_to_end.py", *options)
    distances = re.findall(r"against bf16 with \w+ experts.*the logits differ by (\S+)%", done.stdout)
    assert done.returncode == 0 and len(distances) >= 2, done.stdout + done.stderr
    assert all(0 < float(each) < 15 for each in distances)


@pytest.mark.triton
def test_the_layer_benchmark_checks_and_times_every_side(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    options = tmp_path / "config.json", "-m=3", "--dtype=float16", "--rounds=1"
    done = run_python(ROOT / "scripts/layer.py", *options, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert re.search(r"mean( +\d+\.\d+){4}\n", done.stdout), done.stdout + done.stderr
