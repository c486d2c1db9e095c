"""The plugin for vLLM, by the entry point `vllm.general_plugins`."""

import functools
import hashlib
import importlib.metadata
import math
import os
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...core import checks
from ...core.errors import Declined
from ..run import session
from . import layers, products
from .layers import Route
from .loading import Engine, Loading, take_charge, warn_of
from .products import Run

_LAYERS = "vllm.model_executor.layers"
_IN_KEYS = "AITER_GEMM_ROUTED_LAYERS"


def register() -> None:
    """vLLM calls this in each of its processes. Every executor starts its workers through the one wrapper."""
    if not session.is_enabled():
        return
    take_charge()
    try:
        wrapper = resolve_name("vllm.v1.worker.worker_base:WorkerWrapperBase")
        init_device = wrapper.init_device
    except Exception as error:
        return warn_of("vLLM", error)

    @functools.wraps(init_device)
    def with_loading(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = init_device(self, *arguments, **keywords)
        try:
            self.worker.load_model = functools.partial(_load_model, self.worker, self.worker.load_model)
        except AttributeError as error:
            warn_of("vLLM", error)
        return result

    if not hasattr(wrapper, "has_aiter_gemm"):
        wrapper.init_device, wrapper.has_aiter_gemm = with_loading, True


def _load_model(worker: Any, load: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        config, model_of, draft_of = worker.vllm_config, worker.get_model, getattr(worker, "get_draft_model", None)
        resolve_name("vllm.envs:compile_factors"), resolve_name("vllm.envs:environment_variables")
        configured = resolve_name("vllm.config:set_current_vllm_config")
        loading = Loading(engine_of(config))
    except Exception as error:
        warn_of("vLLM", error)
        return load(*arguments, **keywords)
    with loading.watching():
        result = load(*arguments, **keywords)
    with configured(config):
        loading.finish(model_of())
        if config.speculative_config is not None and draft_of and isinstance(draft := draft_of(), Module):
            loading.finish(draft, "draft.")
    key_compile_caches(config, loading.routed)
    session.serving()
    return result


def engine_of(config: Any) -> Engine:
    offload, passes = getattr(config, "offload_config", None), config.compilation_config.pass_config
    reasons = {
        "vLLM fuses products with their collectives": getattr(passes, "fuse_gemm_comms", False),
        "weights are offloaded": offload and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size),
        "weights are shared with other engines": getattr(config, "model_share_config", None),
    }
    return Engine(
        f"vLLM {resolve_name('vllm:__version__')}",
        resolve_name(f"{_LAYERS}.linear:LinearBase"),
        resolve_name(f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding"),
        resolve_name(f"{_LAYERS}.activation:SiluAndMul"),
        _route,
        config.model_config.dtype,
        str(config.load_config.load_format),
        resolve_name("vllm.distributed:get_tp_group")().cpu_group,
        next((reason for reason, holds in reasons.items() if holds), None),
        bool(resolve_name("vllm.envs").VLLM_BATCH_INVARIANT),
    )


def key_compile_caches(config: Any, routed: list[tuple[str, str]]) -> None:
    """vLLM finds a compiled graph by a hash that covers its table of variables, or in a folder that the user names."""
    variables = resolve_name("vllm.envs:environment_variables")
    variables.pop(_IN_KEYS, None)  # This process may have had another engine.
    if routed:
        about = importlib.metadata.version("aiter-gemm"), sorted(routed)
        digest = hashlib.sha256(repr(about).encode()).hexdigest()[:16]
        variables[_IN_KEYS] = lambda: digest
        if folder := config.compilation_config.cache_dir:
            config.compilation_config.cache_dir = os.path.join(folder, f"aiter_gemm_{digest}")


def _route(layer: Any, model: Module) -> Route:
    method = layer.quant_method
    if type(method).__name__ in ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"):
        if layer.weight.dim() != 2 or layer.weight.is_meta:
            raise Declined("its weights are no plain matrix")
        gemm = getattr(method, "_gemm_impl", method)
        kernel = getattr(gemm, "keywords", None) or getattr(gemm, "__name__", type(method).__name__)
        return Route(str(kernel), lambda run: layers.with_product(layer, functools.partial(products.unquantized, run)))
    for name in ("scheme", "quant_method"):
        for field, kernel in getattr(getattr(layer, name, None), "__dict__", {}).items():
            for step, product in (("apply_scaled_mm", _scaled), ("apply_block_scaled_mm", _block_scaled)):
                if hasattr(kernel, step):
                    changes = functools.partial(_with_step, layer, name, f"{field}.{step}", product, kernel)
                    gated = (
                        functools.partial(_gated_by_blocks, layer, name, field) if product is _block_scaled else None
                    )
                    return Route(type(kernel).__name__, changes, gated_changes=gated)
    raise Declined(f"we have no product for {type(getattr(layer, 'scheme', method)).__name__}")


def _with_step(layer: Module, name: str, path: str, product: Any, kernel: Any, run: Run) -> layers.Changes:
    """An fp8 kernel quantizes the input, or takes it from a fused operation, then calls the step that we replace."""
    return {name: layers.rewired(getattr(layer, name), path, functools.partial(product, run, kernel))}


def _scaled(
    run: Run, kernel: Any, *,
    A: Tensor, B: Tensor, out_dtype: torch.dtype, As: Tensor, Bs: Tensor, bias: Tensor | None, output_shape: list[int],
) -> Tensor:  # fmt: skip
    rows = math.prod(output_shape[:-1])  # For some kernels, more have been added.
    x_scale = As.narrow(0, 0, rows) if As.dim() == 2 and kernel.quant_fp8.use_per_token_if_dynamic else As
    y = products.scaled(run, A.narrow(0, 0, rows), B, x_scale, Bs, bias, out_dtype)
    return y.view(*output_shape[:-1], y.shape[-1])


def _block_scaled(run: Run, kernel: Any, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    if A.dtype not in checks.FP8_TYPES:  # The default kernel on Hopper quantizes for itself.
        A, As = getattr(kernel, "fallback", kernel).quant_fp8(A.contiguous())
    return products.block_scaled(run, A, B, As, Bs, kernel.config.out_dtype)


def _gated_by_blocks(layer: Module, name: str, field: str, run: Run) -> layers.Changes:
    """The code around such a kernel's step gives the result the weights' width, so it is replaced too."""
    holder = getattr(layer, name)
    product = functools.partial(_whole_by_blocks, run, getattr(holder, field))
    return {name: layers.rewired(holder, f"{field}.apply_weights", product)}


def _whole_by_blocks(run: Run, kernel: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
    if bias is not None or not isinstance(x, Tensor):  # The latter has been quantized by a fused operation.
        return kernel.apply_weights(layer, x, bias)
    held = kernel._get_layer_params(layer)
    y = _block_scaled(run, kernel, x.view(-1, x.shape[-1]), held.weight, held.input_scale, held.block_scale)
    return y.view(*x.shape[:-1], y.shape[-1])
