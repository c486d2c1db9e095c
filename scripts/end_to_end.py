"""Times a whole transformers model with random weights, patched against unpatched, under the tables in force.

    python scripts/end_to_end.py scripts/models/llama-3-8b.json

The two models share their weights. On a GPU a decode step is a replayed graph. On a CPU it is an eager call.
"""

import argparse
import copy
import functools
import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import aiter_gemm
from aiter_gemm.core.device import identify
from aiter_gemm.testing.timer import alternating, captured, ratios

PLACE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
LEAST_ROUNDS = 6
Runs = tuple[Callable[[], Any], Callable[[], Any]]  # what to do before each timed run, and that run
Work = Callable[[Any], Runs]


def tokens_for(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0)).to(PLACE)


def decode(model: Any, batch: int, context: int, steps: int) -> Runs:
    prompt = tokens_for(model, batch, context)
    cache = transformers.StaticCache(config=model.config, max_cache_len=context + steps + 2)
    # transformers has renamed this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    forward = functools.partial(model, **{name: cache})

    def fill() -> None:
        cache.reset()
        forward(prompt, logits_to_keep=1)

    fill()  # It also keeps the prompt and the cache alive, which a graph does not.
    step: Callable[[], Any] = functools.partial(forward, prompt[:, -1:])
    if PLACE.type == "cuda":
        step = captured(step, step)[0].replay

    def run() -> None:
        for _ in range(steps):
            step()

    return fill, run


def prefill(model: Any, length: int) -> Runs:
    return lambda: None, functools.partial(model, tokens_for(model, 1, length), logits_to_keep=1)


def generate(model: Any, context: int, steps: int) -> Runs:
    prompt = tokens_for(model, 1, context)
    run = functools.partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), do_sample=False)
    return lambda: None, lambda: run(min_new_tokens=steps, max_new_tokens=steps)


def now() -> float:
    if PLACE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def race(sides: list[Runs], seconds: float) -> list[list[float]]:
    """Seconds for each side in each round. They take turns to go first, until the time is spent."""
    for prepare, run in sides:
        prepare()
        run()
    times: list[list[float]] = [[] for _ in sides]
    deadline = now() + seconds
    while len(times[0]) < LEAST_ROUNDS or now() < deadline:
        for side in alternating(len(sides), 2):
            prepare, run = sides[side]
            prepare()
            start = now()
            run()
            times[side].append(now() - start)
    return times


def interval(values: list[float]) -> tuple[float, float]:
    """The order statistics between which the true median lies, with a confidence of about 95%."""
    rank = max(0, int(len(values) / 2 - 0.98 * len(values) ** 0.5))
    return sorted(values)[rank], sorted(values)[-1 - rank]


@torch.no_grad()
def main(config: str, context: int, steps: int, length: int, seconds: float) -> None:
    with PLACE:
        settings = transformers.AutoConfig.from_pretrained(config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    patched = aiter_gemm.patch(copy.deepcopy(model, {id(each): each for each in model.parameters()}))
    works: dict[str, tuple[Work, int]] = {
        "decode step, batch 1": (lambda each: decode(each, 1, context, steps), steps),
        "decode step, batch 16": (lambda each: decode(each, 16, context, steps), steps),
        f"prefill of {length} tokens": (lambda each: prefill(each, length), 1),
        "eager generate, a token": (lambda each: generate(each, context, steps), steps),
    }
    print(f"{config} on {identify(PLACE)}; torch {torch.__version__}, transformers {transformers.__version__}")
    for name, (work, count) in works.items():
        # A replayed graph does not feel the host's noise, and so needs few rounds.
        is_graph = name.startswith("decode") and PLACE.type == "cuda"
        theirs, ours = race([work(model), work(patched)], 0 if is_graph else seconds)
        before, after = (1e3 * statistics.median(each) / count for each in (theirs, ours))
        gains = ratios(theirs, ours)
        low, high = interval(gains)
        print(
            f"{name}: {before:.3f} ms unpatched, {after:.3f} ms patched, {statistics.median(gains):.3f}x "
            f"({low:.3f}x to {high:.3f}x, from {len(gains)} rounds)"
        )
    print(f"Choices: {aiter_gemm.stats()['sources']}, {aiter_gemm.stats()['backends']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="a config.json, its folder, or a name on the Hugging Face Hub")
    parser.add_argument("--context", type=int, default=128, help="tokens before the first decode step")
    parser.add_argument("--steps", type=int, default=32, help="decode steps in a round")
    parser.add_argument("--prefill", dest="length", type=int, default=2048)
    parser.add_argument("--seconds", type=float, default=20, help="for each of the eager runs, which are noisy")
    main(**vars(parser.parse_args()))
