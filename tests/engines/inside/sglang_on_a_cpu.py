"""SGLang's model runner on the CPU, without its compiled operators."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from pkgutil import resolve_name
from unittest.mock import MagicMock

import stand_ins
import torch


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Compiled packages that SGLang imports and these checks never call. To other libraries they stay missing."""

    def find_spec(self, name, path, target=None):
        caller = sys._getframe(1)
        while caller.f_globals["__name__"].endswith(("_bootstrap", "_frozen_importlib")):
            caller = caller.f_back
        is_absent = name.partition(".")[0] in ("sgl_kernel", "torchvision")
        if is_absent and caller.f_globals["__name__"].startswith("sglang"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.append(_Absent())

from sglang.srt import runtime_context as context  # noqa: E402
from sglang.srt.configs import model_execution as execution  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.distributed import bootstrap  # noqa: E402
from sglang.srt.layers.moe import initialize_moe_config  # noqa: E402
from sglang.srt.layers.quantization import fp8_utils, marlin_utils, unquant  # noqa: E402
from sglang.srt.model_executor.model_runner import ModelRunner  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402
from sglang.srt.utils.network import get_free_port  # noqa: E402


def _marlin_gemm(x, _, words, scales, overall, zeros, *unused, size_n, size_k, **more):
    return stand_ins.marlin(marlin_utils, x, words, scales, zeros, None, size_n, size_k)


def _repack(words, size_k, size_n, num_bits, perm=None):
    if len(words) == size_k:  # AWQ's
        words = stand_ins.words(stand_ins.fields(words, 4).view(-1, 8)[:, stand_ins.UNMIXED].view(size_k, -1).T).T
    return stand_ins.marlin_repack(words, size_k, size_n)


def _by_rows(x, scale=None, **unused):
    return stand_ins.to_fp8(x, x.shape[-1], scale)


def _by_groups(x, group_size, column_major_scales=False, **unused):
    values, scales = stand_ins.to_fp8(x, group_size)
    return values, scales.T.contiguous().T if column_major_scales else scales


def _block_mm(a, b, a_scales, b_scales, block, output_dtype):
    return stand_ins.scaled_mm(a, b.T, a_scales, b_scales.T, output_dtype)


# With these it chooses the kernels that it would on an H100.
_IN_TORCH = {
    "layers.quantization.fp8_utils": {
        "scaled_fp8_quant": _by_rows, "static_quant_fp8": _by_rows, "per_token_group_quant_fp8": _by_groups,
        "sglang_per_token_group_quant_fp8": _by_groups, "w8a8_block_fp8_matmul_triton": _block_mm,
    },
    "layers.quantization.marlin_utils": {
        "_is_cuda": True, "get_device_capability": lambda: (9, 0), "gptq_marlin_gemm": _marlin_gemm,
    },
    "distributed.device_communicators.pynccl": {"PyNcclCommunicator": lambda **unused: None},
    "layers.quantization.awq.awq": {"_is_cuda": True},
    "layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16": {"gptq_marlin_repack": _repack},
    "hardware_backend.gpu.quantization.awq_kernels": {"awq_marlin_repack": _repack},
    "hardware_backend.gpu.quantization.gptq_kernels": {"gptq_marlin_repack": _repack},
}  # fmt: skip
for module, functions in _IN_TORCH.items():
    vars(resolve_name(f"sglang.srt.{module}")).update(functions)
for name, bits in {"uint4": 4, "uint4b8": 4, "uint8b128": 8}.items():
    getattr(marlin_utils.scalar_types, name).size_bits = bits
torch.cuda.get_device_properties = lambda device=None: MagicMock(major=9, minor=0, multi_processor_count=132)


@contextlib.contextmanager
def runner_for(path, rank=0, port=None, attention="torch_native", **options):
    """The steps of SGLang's scheduler, up to the loading of the model."""
    arguments = ServerArgs(
        model_path=path, device="cpu", attention_backend=attention, skip_tokenizer_init=True,
        max_total_tokens=256, disable_cuda_graph=True, disable_custom_all_reduce=True, **options,
    )  # fmt: skip
    arguments.resolve_once()
    context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=rank, gpu_id=0))
    for initialize in (
        initialize_moe_config,
        fp8_utils.initialize_fp8_gemm_config,
        unquant.initialize_bf16_gemm_config,
    ):
        initialize()
    config, port, role = ModelConfig.from_server_args(arguments), port or get_free_port(), execution.ModelRole.TARGET
    if not torch.distributed.is_initialized():
        bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
    bootstrap.init_layer_runtime(model_config=config)
    context.install_model_execution_configs(execution.resolve_model_execution_configs({role: config}))
    with execution.model_role_scope(role):
        yield ModelRunner(config, 0.5, 0, port, arguments)
