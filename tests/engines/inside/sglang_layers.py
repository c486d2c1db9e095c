"""SGLang's model runner, with the plugin loaded by its entry point, on each kind of checkpoint."""

import pytest
import tiny_llama
import torch
from sglang_on_a_cpu import runner_for

# isort: split
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from watching import NAMES, address_of, assert_invariant, check_compiled, inputs_for, is_fused, routed

from aiter_gemm.core.errors import TableWarning
from aiter_gemm.dispatch import state
from aiter_gemm.integrations.engines import sglang as plugin

load_plugins()


@pytest.mark.parametrize("kind", [kind for kind in tiny_llama.KINDS if not kind.endswith("fp4")])
def test_every_layer_is_routed_and_follows_a_reload(tmp_path, ratios, left, kind):
    # Its Llama takes the name `weight_scale_inv` for that of another format.
    first, second = (tiny_llama.write(tmp_path, kind, seed, is_qwen=kind == "fp8 per block") for seed in (0, 1))
    with runner_for(first.path) as runner:
        assert (left, routed(runner.model, first)) == ({}, NAMES)
        before = [address_of(runner.model.get_submodule(name)) for name in NAMES]
        if kind in ("fp8 per tensor", "fp8 per channel"):  # SGLang's loaders cannot load these a second time.
            with runner_for(second.path) as other:
                runner.model.load_state_dict(other.model.state_dict())
        else:
            assert runner.weight_updater.update_weights_from_disk(second.path, "auto")[0]
        assert routed(runner.model, second) == NAMES
        assert [address_of(runner.model.get_submodule(name)) for name in NAMES] == before
        assert is_fused(runner.model, second)
        if kind in ("bf16", "fp8 per channel", "fp8 per block", "awq"):
            check_compiled(runner.model, second, "aot_eager")
            assert is_fused(runner.model, second, "aot_eager")


@pytest.mark.parametrize("kind", ["awq", "gptq"])
def test_an_update_of_some_tensors_keeps_the_others(tmp_path, ratios, kind):
    first, second = (tiny_llama.write(tmp_path, kind, seed) for seed in (0, 1))
    with runner_for(first.path) as runner:
        DefaultModelLoader.restore_weights_before_loading(runner.model, torch.device("cpu"))
        with pytest.raises(ValueError, match="once the engine has finished an update"):
            runner.model.get_submodule(NAMES[0])(inputs_for(runner.model, NAMES[0], 1))
        runner.model.load_weights((name, each) for name, each in second.tensors.items() if "up_proj" in name)
        for _ in range(2):
            DefaultModelLoader.postprocess_weights(runner.model, torch.device("cpu"))
        first.matrices["model.layers.0.mlp.up_proj"] = second.matrices["model.layers.0.mlp.up_proj"]
        assert routed(runner.model, first) == NAMES


def test_the_engines_kernel_stays_where_it_is_faster(tmp_path, ratios, left):
    ratios[256] = 0.5
    with runner_for((checkpoint := tiny_llama.write(tmp_path, "gptq")).path) as runner:
        assert routed(runner.model, checkpoint) == []
    assert left == dict.fromkeys(NAMES, "the engine's kernel is faster at M = 256")


def test_a_head_in_fp32_stays(tmp_path, ratios, left):
    with runner_for(tiny_llama.write(tmp_path, "bf16").path, enable_fp32_lm_head=True):
        assert list(left) == ["lm_head"]


def test_a_version_that_cannot_be_hooked_gets_no_hook(monkeypatch):
    monkeypatch.delattr(LogitsProcessor, "_compute_lm_head")
    before = {target: len(hooks) for target, hooks in HookRegistry._hooks.items()}
    with pytest.warns(TableWarning, match="cannot hook this version of SGLang .*_compute_lm_head"):
        plugin.register()
    assert {target: len(hooks) for target, hooks in HookRegistry._hooks.items()} == before


def test_deterministic_mode_turns_on_ours_and_times_nothing(tmp_path, monkeypatch, ratios, left):
    monkeypatch.setattr("sglang.srt.batch_invariant_ops.enable_batch_invariant_mode", lambda: None)  # It needs a GPU.
    ratios.clear()
    checkpoint = tiny_llama.write(tmp_path, "awq")
    with runner_for(checkpoint.path, attention="triton", enable_deterministic_inference=True) as runner:
        assert state.is_batch_invariant()
        assert (left, routed(runner.model, checkpoint)) == ({}, NAMES) and is_fused(runner.model, checkpoint)
        assert_invariant(runner.model)
