"""Records a Hugging Face model, tunes it, and compares the patched model's logits and speed with the original's.

    python examples/tune_a_model.py [NAME_OR_PATH] [--budget 5m] [--folder build/model]

It needs transformers, and memory for the model and for an fp32 copy, which is the reference.
"""

import argparse
import copy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiter_gemm

PROMPT = "The quickest way to multiply two matrices is"
ROUNDS = 5


def generate(model: Any, prompt: torch.Tensor, count: int, **options: Any) -> Any:
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths, **options)


def logits_of(model: Any, prompt: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """At each step of `generate`, which is held to the same tokens for every model."""
    steps = generate(
        model, prompt, tokens.shape[1] - prompt.shape[1], output_logits=True, return_dict_in_generate=True,
        prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],
    )  # fmt: skip
    return torch.cat(steps.logits).float()


def seconds_to_generate(model: Any, prompt: torch.Tensor, count: int) -> float:
    generate(model, prompt, 2)
    start = time.perf_counter()
    generate(model, prompt, count).cpu()
    return time.perf_counter() - start


def command(*arguments: object) -> None:
    """`aiter-gemm`, from the same Python as this program."""
    if status := subprocess.run([sys.executable, "-m", "aiter_gemm", *map(str, arguments)]).returncode:
        sys.exit(status)


@torch.inference_mode()
def main(name: str, folder: Path, budget: str, count: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)
    tokens = generate(model, prompt, count)
    reference, unpatched = (logits_of(each, prompt, tokens) for each in (copy.deepcopy(model).float(), model))

    aiter_gemm.patch(model)
    folder.mkdir(parents=True, exist_ok=True)
    recording = tempfile.mkdtemp(prefix="recording_", dir=folder)  # A new one, or each run would add to the counts.
    with aiter_gemm.record(recording):
        generate(model, prompt, count)
    table = folder / "table.csv"
    command("tune", "-i", recording, "-o", table, "--budget", budget)
    command("report", "-i", recording, "--table", table, "-o", folder / "report.html")
    aiter_gemm.load_tables(table)

    print(f"\n{tokenizer.decode(generate(model, prompt, count)[0])!r}")
    # Another order of summation rounds some elements the other way, and the layers that follow spread that.
    # So the fair test is that the patched model is as near to fp32 as the unpatched one.
    patched = logits_of(model, prompt, tokens)
    theirs, ours = (float((each - reference).abs().max()) for each in (unpatched, patched))
    print(f"The worst logit is {ours:.3f} from fp32's when patched, and {theirs:.3f} when not.")
    print(f"The two differ by at most {float((patched - unpatched).abs().max()):.3f}.")
    if not ours <= 2 * theirs:
        sys.exit("The patched model's logits are wrong.")

    rounds = [
        [seconds_to_generate(change(model), prompt, count) for change in (aiter_gemm.unpatch, aiter_gemm.patch)]
        for _ in range(ROUNDS)
    ]
    gains = sorted(before / after for before, after in rounds)
    card = torch.cuda.get_device_name() if device == "cuda" else "this CPU"
    print(
        f"Generating {count} tokens on {card} is {statistics.median(gains):.2f}x as fast when patched "
        f"({gains[0]:.2f}x to {gains[-1]:.2f}x in {ROUNDS} rounds)."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("build/model"), help="for the recording, table and report")
    parser.add_argument("--budget", default="5m", help="the most time to tune for")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")
    main(options.model, options.folder, options.budget, options.tokens)
