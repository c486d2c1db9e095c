"""The plugin for SGLang, by the entry point `sglang.srt.plugins`.

SGLang finds a compiled graph only through Inductor's cache, which is keyed on the graph, so it needs no key of ours.
"""

import functools
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...core import checks
from ...core.errors import Declined
from ...dispatch import state
from ..run import session
from . import layers, products
from .layers import Route
from .loading import Engine, Loading, take_charge, warn_of
from .products import Run

_LAYERS = "sglang.srt.layers"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_FP8_METHODS = "Fp8LinearMethod", "CompressedTensorsW8A8Fp8", "ModelOptFp8LinearMethod", "W8A8Fp8LinearMethod"


def register() -> None:
    """SGLang applies hooks one by one and goes on after a failure, so all targets are looked up first."""
    if not session.is_enabled():
        return
    take_charge()
    hooks = {
        f"{_RUNNER}.initialize": _initialize,
        f"{_RUNNER}.init_cuda_graphs": _init_cuda_graphs,
        f"{_LAYERS}.logits_processor.LogitsProcessor._compute_lm_head": _compute_lm_head,
    }
    try:
        registry = resolve_name("sglang.srt.plugins.hook_registry")
        add, around = registry.HookRegistry.register, registry.HookType.AROUND
        for target in hooks:
            resolve_name(target)
    except Exception as error:
        return warn_of("SGLang", error)
    for target, hook in hooks.items():
        add(target, hook, around)


def _initialize(initialize: Any, runner: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        loading = Loading(engine_of(runner.model_config.dtype))
    except Exception as error:
        warn_of("SGLang", error)
        return initialize(runner, *arguments, **keywords)
    with loading.watching():
        result = initialize(runner, *arguments, **keywords)
    loading.finish(runner.model, "draft." if runner.is_draft_worker else "")
    return result


def _init_cuda_graphs(capture: Any, *arguments: Any, **keywords: Any) -> Any:
    session.serving()  # Any draft model has been loaded by now.
    return capture(*arguments, **keywords)


def _compute_lm_head(compute: Any, processor: Any, x: Tensor, lm_head: Any, *arguments: Any, **keywords: Any) -> Any:
    """An unquantized head never calls its method. It adds no bias, and need not write into `out`."""
    product = getattr(lm_head, "aiter_gemm_product", None)
    if product is None or processor.use_fp32_lm_head or processor.use_fp32_lm_head_output:
        return compute(processor, x, lm_head, *arguments, **keywords)
    return product(lm_head, x.to(lm_head.weight.dtype))


def engine_of(dtype: torch.dtype) -> Engine:
    context = resolve_name("sglang.srt.runtime_context")
    execution, model = context.get_exec(), context.get_model()
    reasons = {
        "SGLang must give a trainer's bits": execution.deterministic.rl_on_policy_target is not None,
        "weights are offloaded": execution.offload.cpu_offload_gb > 0 or execution.offload.offload_group_size > 0,
    }
    is_direct = not model.is_startup_weight_load_overlap and model.weight_cache_mode == "off"
    return Engine(
        f"SGLang {resolve_name('sglang:__version__')}",
        resolve_name(f"{_LAYERS}.linear:LinearBase"),
        resolve_name(f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding"),
        resolve_name(f"{_LAYERS}.activation:SiluAndMul"),
        _route,
        dtype,
        model.load_format if is_direct else "cached or overlapped",
        context.get_parallel().tp_group.cpu_group,
        next((reason for reason, holds in reasons.items() if holds), None),
        bool(execution.deterministic.enable_deterministic_inference),
    )


def _route(layer: Any, model: Module) -> Route:
    holder = getattr(layer, "scheme", None) or layer.quant_method
    name = type(holder).__name__
    if name in ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"):
        if layer.weight.dim() != 2 or layer.weight.is_meta:
            raise Declined("its weights are no plain matrix")
        if hasattr(layer, "embedding_dim"):
            return _route_head(model)
        kernel = f"{name} {resolve_name(f'{_LAYERS}.quantization.unquant').get_bf16_gemm_backend()}"
        return Route(kernel, lambda run: layers.with_product(layer, functools.partial(products.unquantized, run)))
    if name not in _FP8_METHODS or layer.weight.dtype not in checks.FP8_TYPES:
        raise Declined(f"we have no product for {name}")
    casts = resolve_name(f"{_LAYERS}.quantization.fp8_utils")
    if getattr(holder, "weight_block_size", None) is None:
        # On ROCm an input gets one scale if the weights have one, and a row would then depend on the others.
        by_rows = not torch.version.hip or layer.weight_scale.numel() > 1 or state.is_batch_invariant()
        product = functools.partial(
            _scaled, functools.partial(casts.scaled_fp8_quant, use_per_token_if_dynamic=by_rows)
        )
    else:
        linear = holder.w8a8_block_fp8_linear
        name = f"{name} {getattr(linear, 'func', linear).__name__}"
        cast = functools.partial(
            casts.sglang_per_token_group_quant_fp8, group_size=128, column_major_scales=True, scale_tma_aligned=True
        )
        if getattr(linear, "keywords", {}).get("act_scale_ue8m0"):
            cast = functools.partial(casts.sglang_per_token_group_quant_fp8, group_size=128, scale_ue8m0=True)
        product = functools.partial(_block_scaled, cast)
    own = holder.apply if holder is layer.quant_method else holder.apply_weights
    return Route(name, lambda run: layers.with_product(layer, functools.partial(_fp8, own, product, run)))


def _route_head(model: Module) -> Route:
    kind = resolve_name(f"{_LAYERS}.logits_processor:LogitsProcessor")
    processor: Any = next((each for each in model.modules() if isinstance(each, kind)), None)
    if processor is None:
        raise Declined("the model computes no logits")
    return Route(
        "LogitsProcessor",
        lambda run: {"aiter_gemm_product": functools.partial(products.unquantized, run)},
        lambda head, x: processor._compute_lm_head(x, head),
    )


def _fp8(own: Any, product: Any, run: Run, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
    """A fused operation hands over its result and scales, in a layout that only the engine's kernel knows."""
    if not isinstance(x, Tensor) or x.dtype in checks.FP8_TYPES:
        return own(layer, x, bias)
    y = product(run, layer, x.reshape(-1, x.shape[-1]).contiguous(), bias)
    return y.view(*x.shape[:-1], y.shape[-1])


def _scaled(cast: Any, run: Run, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    values, scale = cast(x, getattr(layer, "input_scale", None))
    return products.scaled(run, values, layer.weight, scale, layer.weight_scale, bias, x.dtype)


def _block_scaled(cast: Any, run: Run, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    values, scales = cast(x)
    w_scale = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    y = products.block_scaled(run, values, layer.weight, scales, w_scale, x.dtype)
    return y if bias is None else y + bias
