"""Starts the whole of vLLM on the CPU, and prints what it generates and which layers each rank routes.

The arguments are JSON: the options of `LLM`, and a list with each start's environment variables and further options.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import tiny_llama
import vllm_on_a_cpu  # noqa: F401
import watching
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.transformers import TransformersForCausalLM

from aiter_gemm.integrations.engines import gated

# These are its own entries. Given by name, each would be looked up in a new process.
for architecture in ("LlamaForCausalLM", "TransformersForCausalLM"):
    ModelRegistry.register_model(architecture, TransformersForCausalLM)

DEFAULTS = {
    "max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 2, "kv_cache_memory_bytes": 1 << 25,
    "gpu_memory_utilization": 0.1, "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False}, "worker_extension_cls": "__main__.Reporter",
}  # fmt: skip


class Reporter:
    """vLLM mixes this into its workers."""

    def watch(self):
        self.watcher = watching.weights_seen()
        self.seen = self.watcher.__enter__()

    def report(self):
        named = self.get_model().named_modules()
        return {
            name: watching.address_of(layer) in self.seen
            for name, layer in named
            if isinstance(layer, LinearBase) or name == "lm_head"
        }

    def fused(self):
        named = self.get_model().named_modules()
        return sum(each.forward.__module__ == gated.__name__ for _, each in named)


def generate(start, prompts, **options):
    os.environ.update({name: start.pop(name) for name in list(start) if name.isupper()})
    engine = LLM(**DEFAULTS | options | start)
    engine.collective_rpc("watch")
    sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    made = [each.outputs[0] for each in engine.generate(prompts, sampling, use_tqdm=False)]
    result = {
        "tokens": [each.token_ids for each in made], "texts": [each.text for each in made],
        "ranks": engine.collective_rpc("report"), "fused": engine.collective_rpc("fused"),
    }  # fmt: skip
    os.write(1, f"\nresult: {json.dumps(result)}\n".encode())
    engine.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    given, starts = map(json.loads, sys.argv[1:])
    if folder := given.pop("tiny_llama_in", None):
        path = tiny_llama.write(Path(folder), "bf16").path
        given |= {"model": path, "skip_tokenizer_init": True, "prompts": [[5, 6, 7], [9, 8]]}
    for start in starts:  # A fork spares each the time of importing.
        (process := multiprocessing.get_context("fork").Process(target=generate, args=(start,), kwargs=given)).start()
        process.join()
        assert process.exitcode == 0
