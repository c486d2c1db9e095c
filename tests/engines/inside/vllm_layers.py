"""vLLM's model loader, linear methods and kernel classes for NVIDIA GPUs, on each kind of checkpoint."""

import functools
import json
import os

import pytest
import stand_ins
import tiny_llama
import torch
import vllm_for_nvidia  # noqa: F401
from vllm import ModelRegistry, distributed
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.compilation.counter import compilation_counter
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.linear.fp8 import flashinfer
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.models.llama import LlamaForCausalLM, LlamaMLP
from vllm.v1.worker.worker_base import WorkerWrapperBase
from watching import (
    MLP,
    NAMES,
    PLACE,
    address_of,
    assert_invariant,
    captured,
    check_compiled,
    is_fused,
    routed,
    weights_seen,
)

import aiter_gemm
from aiter_gemm.core.device import identify
from aiter_gemm.core.errors import TableWarning
from aiter_gemm.dispatch import state
from aiter_gemm.integrations.engines import vllm as plugin
from aiter_gemm.integrations.engines.loading import Loading
from aiter_gemm.integrations.engines.ranks import Ranks
from aiter_gemm.integrations.run import session
from aiter_gemm.testing import timer
from aiter_gemm.tuner import races

# vLLM's own Llama. By default it builds one from transformers' code, as it does for `vllm_generate`.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
FAMILIES = "bf16", "fp8 per channel", "fp8 per block", "awq"


def configured(checkpoint, compilation=None, **options):
    return EngineArgs(
        checkpoint.path, skip_tokenizer_init=True, attention_backend="TRITON_ATTN", max_num_batched_tokens=128,
        max_num_seqs=4, compilation_config={"mode": 0, "custom_ops": ["none", "-quant_fp8"]} | (compilation or {}),
        **options,
    ).create_engine_config()  # fmt: skip


def load(checkpoint, config=None):
    """As a worker does once it is hooked. A real one would need the compiled attention."""
    config = config or configured(checkpoint)
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{checkpoint.path}/store", 0, "gloo")
            distributed.initialize_model_parallel()
        loading = Loading(plugin.engine_of(config))
        with loading.watching():
            model = get_model(vllm_config=config)
        loading.finish(model)
    plugin.key_compile_caches(config, loading.routed)
    return model, config


def reload(model, config, checkpoint):
    with set_current_vllm_config(config):
        reload_weights(config, model, iter(checkpoint.tensors.items()), None, True)


def addresses(model):
    return {name: each.data_ptr() for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "mode"),
    [*((kind, "direct") for kind in tiny_llama.KINDS), *((kind, "layerwise") for kind in FAMILIES[2:])],
)
def test_every_layer_is_routed_and_follows_a_reload(tmp_path, monkeypatch, ratios, left, kind, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model, config = load(first := tiny_llama.write(tmp_path, kind))
    assert (left, routed(model, first)) == ({}, NAMES)
    before = addresses(model)
    reload(model, config, second := tiny_llama.write(tmp_path, kind, seed=1))
    assert (addresses(model), routed(model, second)) == (before, NAMES)
    assert is_fused(model, second)
    if kind in FAMILIES and mode == "direct":
        check_compiled(model, second, "aot_eager")
        assert is_fused(model, second, "aot_eager")


def test_an_mlp_stays_unfused_where_that_is_faster(tmp_path, monkeypatch, left):
    raced = []
    monkeypatch.setattr(races, "race", lambda *unused: raced.append(1) or (1.2 if len(raced) <= 5 * 6 else 0.99))
    model, _ = load(checkpoint := tiny_llama.write(tmp_path, "bf16"))
    assert (left, routed(model, checkpoint), len(raced)) == ({}, NAMES, 6 * 6)
    assert not is_fused(model, checkpoint)


def test_a_hook_on_a_fused_projection_sees_both_halves(tmp_path, ratios):
    (model, _), widths = load(checkpoint := tiny_llama.write(tmp_path, "bf16")), set()
    with model.get_submodule(NAMES[2]).register_forward_hook(lambda layer, x, y: widths.add(y[0].shape[-1])):
        assert not is_fused(model, checkpoint) and widths == {2 * tiny_llama.INNER}
    assert is_fused(model, checkpoint)


def _scaling_the_gate(self, x):
    x, _ = self.gate_up_proj(x)
    x[:, :8] *= 2
    return self.down_proj(self.act_fn(x))[0]


def _clamping_many_rows(self, x):
    x, _ = self.gate_up_proj(x)
    return self.down_proj(self.act_fn(x.clamp(max=7) if x.shape[0] > 64 else x))[0]


@pytest.mark.parametrize("forward", [_scaling_the_gate, _clamping_many_rows])
def test_an_mlp_that_does_more_keeps_its_forward(tmp_path, monkeypatch, ratios, forward):
    monkeypatch.setattr(LlamaMLP, "forward", forward)
    model, _ = load(checkpoint := tiny_llama.write(tmp_path, "bf16"))
    assert routed(model, checkpoint) == NAMES and model.get_submodule(MLP).forward.__func__ is forward


def test_a_repacked_layer_keeps_no_second_copy_of_its_codes(tmp_path, ratios):
    model, _ = load(checkpoint := tiny_llama.write(tmp_path, "awq"))
    held = sum(each.untyped_storage().nbytes() for each in model.get_submodule(NAMES[2]).parameters())
    assert held < 1.2 * checkpoint.of(NAMES[2])[0].numel() / 2


def test_hoppers_default_kernel_for_blocks_quantizes_with_its_fallback(tmp_path, monkeypatch, ratios, left):
    def product(x, weights, scales, group, has_exponents):
        values, x_scales = stand_ins.to_fp8(x, group)
        return stand_ins.scaled_mm(values, weights.T, x_scales, scales.T, x.dtype)

    kernel = flashinfer.FlashInferFp8DeepGemmDynamicBlockLinearKernel
    for name in ("is_supported", "can_implement"):
        monkeypatch.setattr(kernel, name, classmethod(lambda *unused: (True, None)))
    monkeypatch.setattr(flashinfer, "_dynamic_flashinfer_deepgemm_blockscale_gemm_op", product)
    model, _ = load(checkpoint := tiny_llama.write(tmp_path, "fp8 per block"))
    assert type(model.get_submodule(NAMES[0]).quant_method.fp8_linear) is kernel
    assert (left, routed(model, checkpoint)) == ({}, NAMES) and is_fused(model, checkpoint)


@pytest.mark.parametrize(
    ("kind", "slow", "reason"),
    [("bf16", {1: 0.97, 4: 1, 16: 1, 64: 1.03}, "is as fast"), ("awq", {2048: 0.9}, "is faster at M = 2048")],
)
def test_the_engines_kernel_stays_where_it_is_faster(tmp_path, ratios, left, kind, slow, reason):
    ratios |= slow
    model, _ = load(checkpoint := tiny_llama.write(tmp_path, kind))
    assert (left, routed(model, checkpoint)) == (dict.fromkeys(NAMES, f"the engine's kernel {reason}"), [])


def test_a_kernel_with_a_layout_of_its_own_stays(tmp_path, monkeypatch, ratios, left):
    def product(a, b, **others):
        return stand_ins.scaled_mm(a, b.view(torch.uint8).flip(0).view(b.dtype), **others)

    monkeypatch.setattr("vllm._custom_ops.cutlass_scaled_mm", product)
    load(tiny_llama.write(tmp_path, "fp8 per channel"))
    assert left == dict.fromkeys(NAMES[:-1], "CutlassFp8LinearKernel gives other numbers than we would")


@pytest.mark.parametrize("kind", ["bf16", "fp8 per block"])
def test_its_batch_invariant_mode_turns_on_ours_and_times_nothing(tmp_path, monkeypatch, ratios, left, kind):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    ratios.clear()
    for module in ("linear", "vocab_parallel_embedding"):  # That kernel needs a GPU.
        monkeypatch.setattr(f"vllm.model_executor.layers.{module}.linear_batch_invariant", torch.nn.functional.linear)
    model, _ = load(checkpoint := tiny_llama.write(tmp_path, kind))
    assert state.is_batch_invariant()
    assert (left, routed(model, checkpoint)) == ({}, NAMES) and is_fused(model, checkpoint)
    assert_invariant(model)


def test_a_layer_that_every_rank_computes_stays_if_their_tables_differ(tmp_path, monkeypatch, ratios, left):
    checkpoint, offers = tiny_llama.write(tmp_path, "bf16"), []
    monkeypatch.setattr(Ranks, "agree", lambda self, names: offers.append(names) or names & offers[0])
    assert routed(load(checkpoint)[0], checkpoint) == NAMES
    row = f"{identify(PLACE).arch},{identify(PLACE).cu_num},100,{tiny_llama.WORDS},{tiny_llama.WIDTH},torch,swap"
    (table := tmp_path / "of_one_rank.csv").write_text(f"gfx,cu_num,M,N,K,libtype,kernelName\n{row}")
    aiter_gemm.load_tables(table)
    assert routed(load(checkpoint)[0], checkpoint) == NAMES[:-1]
    assert "has other rows" in left["lm_head"]


def test_timings_are_kept_and_a_damaged_file_is_made_again(tmp_path, monkeypatch):
    raced, race = [], races.race
    monkeypatch.setattr(
        races, "race", lambda *sides: raced.append(1) or (race(*sides) > 0 if len(raced) <= 2 else 1) * 1.2
    )
    checkpoint = tiny_llama.write(tmp_path, "bf16")
    state = torch.get_rng_state()
    for _ in range(2):
        load(checkpoint)
    files = sorted((tmp_path / "data/aiter_gemm/engines").iterdir())
    assert (len(files), len(raced)) == (6, 6 * 6)
    assert torch.equal(torch.get_rng_state(), state)
    files[0].write_text('{"ratios": [')
    load(checkpoint)
    assert len(raced) == 7 * 6 and len(json.loads(files[0].read_text())["ratios"]) == 6


def test_each_set_of_routed_layers_has_compile_caches_of_its_own(tmp_path, monkeypatch):
    checkpoint = tiny_llama.write(tmp_path, "bf16")

    def keys(widest):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / str(widest)))
        monkeypatch.setattr(races, "race", lambda theirs, ours, x, n: 1.2 if n <= widest else 1)
        _, config = load(checkpoint, configured(checkpoint, {"cache_dir": str(tmp_path / "graphs")}))
        return compute_env_and_config_hashes(config)[0], config.compilation_config.cache_dir

    for routed_once, partly, routed_again, without in zip(*map(keys, (9999, 256, 9999, 0)), strict=True):
        assert routed_once == routed_again and without != routed_once != partly != without
    assert without == str(tmp_path / "graphs")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "speeds"), [("bf16", (0.5, 2, 0.5, 2)), ("awq", (2, 2)), ("fp8 per channel", (2, 2))])
def test_a_start_loads_only_a_graph_that_was_compiled_for_the_same_routes(tmp_path, monkeypatch, kind, speeds):
    checkpoint, results = tiny_llama.write(tmp_path, kind), []
    for start, speed in enumerate(speeds):
        torch.compiler.reset()
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / str(speed)))
        monkeypatch.setattr(races, "race", lambda *unused, speed=speed: speed)
        model, config = load(checkpoint, configured(checkpoint, {"mode": 3, "cudagraph_mode": "NONE"}))
        before, tokens = compilation_counter.num_aot_artifacts_loaded, torch.arange(9, device=PLACE)
        with (
            weights_seen() as seen,
            torch.no_grad(),
            set_current_vllm_config(config),
            set_forward_context(None, config),
        ):
            results.append(model(tokens, tokens))
            torch.testing.assert_close(results[-1], model.model.forward(tokens, tokens, None), rtol=0.05, atol=0.15)
            seen.clear()
            model(tokens[:3], tokens[:3])
        assert compilation_counter.num_aot_artifacts_loaded - before == (speed in speeds[:start])
        assert seen == {address_of(model.get_submodule(name)) for name in NAMES[:-1] if speed > 1}
    assert torch.equal(results[speeds.index(2)], results[-1])


def test_a_version_that_cannot_be_hooked_is_not_changed(monkeypatch):
    monkeypatch.setenv("AITER_GEMM_ENABLE", "1")
    monkeypatch.delattr(WorkerWrapperBase, "init_device")
    before = dict(vars(WorkerWrapperBase))
    with pytest.warns(TableWarning, match="cannot hook this version of vLLM .*init_device") as caught:
        plugin.register(), plugin.register()
    assert len(caught) == 1 and dict(vars(WorkerWrapperBase)) == before


@pytest.fixture
def few_kernels(monkeypatch):
    """Compiling for every M would take most of the time."""
    monkeypatch.setattr(session, "warm_up", functools.partial(session.warm_up, sizes=(1, 24)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "fp8 per tensor", "fp8 per channel", "fp8 per block", "awq", "gptq"])
def test_graphs_follow_a_reload(tmp_path, few_kernels, ratios, left, kind):
    model, config = load(first := tiny_llama.write(tmp_path, kind))
    assert left == {}
    checks = [captured(model, rows) for rows in (1, 24)]
    for checkpoint in (first, tiny_llama.write(tmp_path, kind, seed=1)):
        reload(model, config, checkpoint)
        for check in checks:
            check(checkpoint)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FAMILIES)
def test_inductor(tmp_path, few_kernels, ratios, kind):
    model, _ = load(checkpoint := tiny_llama.write(tmp_path, kind))
    check_compiled(model, checkpoint, "inductor")
    assert is_fused(model, checkpoint, "inductor")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FAMILIES[1:])
def test_a_race_against_its_triton_kernels(tmp_path, monkeypatch, few_kernels, left, kind):
    monkeypatch.setattr(timer, "_MAX_COPIES", 4)  # Such small weights would get hundreds, in each of 30 races.
    checkpoint = tiny_llama.write(tmp_path, kind)
    model, _ = load(checkpoint, configured(checkpoint, linear_backend="triton"))
    assert all(reason.startswith("the engine's kernel is") for reason in left.values()), left
    assert routed(model, checkpoint) == [name for name in NAMES if name not in left]
    assert len(os.listdir(tmp_path / "data/aiter_gemm/engines")) == 5 + (NAMES[2] not in left)
