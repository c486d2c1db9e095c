"""The plugin in the real vLLM."""

import json

import pytest

ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}  # fmt: skip
WITH_US = {"AITER_GEMM_ENABLE": "1", "AITER_GEMM_BACKEND": "torch"}  # A forced back end routes without a race.


@pytest.fixture
def generate(python_with):
    def run(options, *starts):
        """One result for each start, which is given by its variables and any options of its own."""
        output = python_with("vllm", "-m", "vllm_generate", json.dumps(options), json.dumps(starts), **ON_A_CPU)
        return [
            json.loads(line.removeprefix("result: ")) for line in output.splitlines() if line.startswith("result: ")
        ]

    return run


def test_its_layers(run_checks):
    run_checks("vllm", "not gpu and not exhaustive")


@pytest.mark.gpu
def test_its_layers_on_a_gpu(run_checks):
    run_checks("vllm", "gpu")


@pytest.mark.triton
def test_a_public_model_gives_the_same_tokens_with_every_layer_routed(generate):
    hub, name = pytest.importorskip("huggingface_hub"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        path = hub.hf_hub_download(name, "model.safetensors").removesuffix("model.safetensors")
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            hub.hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"needs {name} from the Hugging Face Hub ({type(error).__name__})")
    without, routed = generate(
        {"model": path, "prompts": ["The capital of France is", "One, two, three,"]}, {}, WITH_US
    )
    assert routed["tokens"] == without["tokens"]
    assert routed["texts"][0].startswith(" Paris")
    assert list(without["ranks"][0].values()) == [False] * 121
    assert list(routed["ranks"][0].values()) == [True] * 121 and routed["fused"] == [30]


@pytest.mark.triton
@pytest.mark.exhaustive
def test_two_routed_ranks_give_the_tokens_of_one_without_us(generate, tmp_path):
    without, routed = generate({"tiny_llama_in": str(tmp_path)}, {}, WITH_US | {"tensor_parallel_size": 2})
    assert routed["tokens"] == without["tokens"]
    assert [list(rank.values()) for rank in routed["ranks"]] == [[True] * 5] * 2


@pytest.mark.exhaustive
def test_its_compiler_and_its_cache(run_checks):
    run_checks("vllm", "exhaustive")
