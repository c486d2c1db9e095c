"""Times whole transformers models with random weights, patched against unpatched, under the tables in force.

    python scripts/end_to_end.py                                  # the usual cases, which need 70 GiB of GPU memory
    python scripts/end_to_end.py scripts/models/llama-3-8b.json   # every phase of one model

On a GPU a decode step is a replayed graph. On a CPU it is an eager call. Each case has a process of its own. They all
get ready at once, and are then timed one by one.

An fp8 model is timed against the same model in bf16, and against transformers' fp8 kernels if they load. Without a
network, put the package `finegrained_fp8` of the Hub's kernels-community/finegrained-fp8 on PYTHONPATH.
"""

import argparse
import contextlib
import copy
import functools
import importlib
import inspect
import io
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import aiter_gemm
from aiter_gemm.core.device import identify
from aiter_gemm.testing.timer import alternating, captured, ratios

PLACE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
LEAST_ROUNDS = 6
MODELS = Path(__file__).parent / "models"
TINY = {
    "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 64,
    "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 80, "num_experts": 16,
}  # fmt: skip
Runs = tuple[Callable[[], Any], Callable[[], Any]]  # what to do before each timed run, and that run


class Case(NamedTuple):
    config: str
    phases: tuple[str, ...]
    layers: int | None = None  # if not all
    is_fp8: bool = False


CASES = {
    "llama": Case(str(MODELS / "llama-3-8b.json"), ("decode",)),
    "small": Case(str(MODELS / "qwen2.5-0.5b.json"), ("prefill",)),
    "moe": Case(str(MODELS / "qwen3-30b-a3b.json"), ("decode", "prefill"), 8),
    "fp8": Case(str(MODELS / "qwen3-8b.json"), ("decode",), 18, is_fp8=True),
    "fp8-moe": Case(str(MODELS / "qwen3-30b-a3b.json"), ("decode",), 8, is_fp8=True),
}


def tokens_for(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0)).to(PLACE)


def decode(model: Any, filler: Any, batch: int, context: int, steps: int) -> Runs:
    """`filler` is the model that reads the prompt."""
    prompt = tokens_for(model, batch, context)
    cache = transformers.StaticCache(config=model.config, max_cache_len=context + steps + 2)
    # transformers has renamed this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def fill() -> None:
        cache.reset()
        filler(prompt, logits_to_keep=1, **{name: cache})

    fill()
    eager = functools.partial(model, prompt[:, -1:], **{name: cache})
    graph, result = captured(eager, eager) if PLACE.type == "cuda" else (None, None)

    def step() -> Any:
        """Through `eager` it keeps the model, the prompt and the cache alive, which a graph does not."""
        if graph is None:
            return eager()
        graph.replay()
        return result

    return fill, lambda: [step() for _ in range(steps)][-1]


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


def sharing(model: Any) -> Any:
    """A copy with the same weights."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def in_fp8(wide: Any) -> Any:
    """With transformers' own layers for blocks of 128 by 128."""
    model, fp8 = sharing(wide), importlib.import_module("transformers.integrations.finegrained_fp8")
    fp8.replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    tensors = wide.state_dict()
    for name in [name for name in model.state_dict() if name.endswith("_scale_inv")]:
        weights = tensors[stem := name.removesuffix("_scale_inv")]
        values, scales = aiter_gemm.deep_gemm.per_block_cast_to_fp8(weights.flatten(0, -2), use_ue8m0=False)
        tensors |= {stem: values.view(weights.shape), name: scales.view(*weights.shape[:-2], -1, scales.shape[1])}
    model.load_state_dict(tensors, assign=True)
    return model.eval()


def fp8_kernels() -> str | None:
    """Those that serve transformers' fp8 layers."""
    fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
    if PLACE.type != "cuda":
        print("  transformers' fp8 kernels need a GPU, so only bf16 is compared")
        return None
    try:
        fp8.load_finegrained_fp8_kernel()
    except Exception as error:
        try:
            local = importlib.import_module("finegrained_fp8")
            fp8._FINEGRAINED_FP8 = fp8.FineGrainedFP8(local.matmul_2d, local.matmul_batched, local.matmul_grouped)
        except Exception as second:  # They may be for another Triton.
            print(f"  transformers' fp8 kernels do not load, so only bf16 is compared: {error}; {second!r}")
            return None
    return "fp8 in Triton" + (" and DeepGEMM" if fp8.is_deepgemm_loadable() else ", without DeepGEMM")


def as_in_generate(model: Any) -> Any:
    """transformers 5.17 changes to other experts once the prompt is read."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


def contests(case: Case, options: Any) -> Iterator[tuple[str, int, Callable[[], list[Runs]]]]:
    """Each one's name, the steps in a run, and what makes its two sides."""
    settings = transformers.AutoConfig.from_pretrained(case.config)
    whole, changes = settings.num_hidden_layers, {"num_hidden_layers": case.layers} if case.layers else {}
    settings.update(
        {name: value for name, value in (TINY if options.tiny else changes).items() if hasattr(settings, name)}
    )
    if getattr(settings, "layer_types", None):
        settings.layer_types = settings.layer_types[: settings.num_hidden_layers]
    print(f"{Path(case.config).name}{' in block fp8' * case.is_fp8}, {settings.num_hidden_layers} of {whole} layers")
    with PLACE:
        wide = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    model = in_fp8(wide) if case.is_fp8 else wide
    patched = aiter_gemm.patch(sharing(model))
    rivals = {"bf16": wide} | ({kernels: model} if case.is_fp8 and (kernels := fp8_kernels()) else {})
    has_experts = any(name.endswith(".experts") for name, _ in wide.named_modules())
    context, steps = options.context, options.steps

    def named(label: str, rival: Any) -> str:
        return f"against {label}" + f" with {rival.config._experts_implementation} experts" * has_experts

    @functools.cache
    def ours(batch: int) -> Runs:
        return decode(patched, filler, batch, context, steps)

    def decoding(rival: Any, batch: int) -> list[Runs]:
        return [decode(rival, filler, batch, context, steps), ours(batch)]

    filler = sharing(wide)  # Its experts stay as they are.
    for label, rival in rivals.items() if "decode" in case.phases else ():
        seen = set()
        for manner in (as_in_generate, contextlib.nullcontext)[: 1 if label != "bf16" else 2]:
            with manner(rival):
                for batch in (1, 16) if (name := named(label, rival)) not in seen else ():
                    yield f"decode step, batch {batch}, {name}", steps, functools.partial(decoding, rival, batch)
                seen.add(name)
    both = wide, patched
    if "prefill" in case.phases:
        name = f"eager prefill of {options.prefill} tokens, {named('bf16', wide)}"
        yield name, 1, lambda: [prefill(each, options.prefill) for each in both]
    if "generate" in case.phases:
        yield "eager generate, a token", steps, lambda: [generate(each, context, steps) for each in both]


def distance(sides: list[Runs]) -> str:
    results = [(prepare(), run())[1] for prepare, run in sides]
    if not hasattr(results[0], "logits"):
        return ""
    theirs, ours = (each.logits.float() for each in results)
    return f"; the logits differ by {((ours - theirs).norm() / theirs.norm()).item():.1%}"


@torch.no_grad()
def serve(case: Case, options: Any, parent: Any) -> None:
    """Gets ready, waits for its turn, and times. All that it prints waits too."""
    ready = []
    with contextlib.redirect_stdout(text := io.StringIO()):
        for name, count, make in contests(case, options):
            try:
                ready.append((name, count, sides := make(), distance(sides)))
            except Exception:
                print(f"  {name}: FAILED\n{traceback.format_exc()}")
    parent.send("ready")
    parent.recv()
    print(text.getvalue(), end="", flush=True)
    for name, count, sides, agreement in ready:
        # A replayed graph does not feel the host's noise, and so needs few rounds.
        theirs, ours = race(sides, 0 if name.startswith("decode") and PLACE.type == "cuda" else options.seconds)
        before, after = (1e3 * statistics.median(each) / count for each in (theirs, ours))
        gains = ratios(theirs, ours)
        low, high = interval(gains)
        print(
            f"  {name}: {before:.3f} ms unpatched, {after:.3f} ms patched, {statistics.median(gains):.3f}x "
            f"({low:.3f}x to {high:.3f}x, from {len(gains)} rounds){agreement}",
            flush=True,
        )
    print(f"  Choices: {aiter_gemm.stats()['sources']}, {aiter_gemm.stats()['backends']}", flush=True)
    sys.exit("FAILED" in text.getvalue())


def main(options: Any) -> bool:
    """Whether every case ran."""
    cases = {name: CASES[name] for name in options.cases}
    if options.config:
        cases = {options.config: Case(options.config, ("decode", "prefill", "generate"))}
    spawn, workers = multiprocessing.get_context("spawn"), {}
    for name, case in cases.items():
        near, far = spawn.Pipe()
        workers[name] = spawn.Process(target=serve, args=(case, options, far), daemon=True), near
        workers[name][0].start()
        far.close()
    print(f"{identify(PLACE)}; torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    deadline = time.monotonic() + options.patience
    for worker, pipe in workers.values():
        if not pipe.poll(max(0, deadline - time.monotonic())):  # The end of a pipe counts too.
            worker.kill()
    for name, (worker, pipe) in workers.items():
        with contextlib.suppress(EOFError, OSError):
            pipe.send(pipe.recv())
        worker.join(options.patience)
        if worker.exitcode != 0:
            worker.kill()
            print(f"{name}: FAILED, or took more than {options.patience:g} s", flush=True)
    return all(worker.exitcode == 0 for worker, _ in workers.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", nargs="?", help="a config.json, its folder, or a name on the Hugging Face Hub")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="to run if there is no config")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the script")
    parser.add_argument("--context", type=int, default=128, help="tokens before the first decode step")
    parser.add_argument("--steps", type=int, default=32, help="decode steps in a round")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens in the prefill")
    parser.add_argument("--seconds", type=float, default=6, help="for each of the eager runs, which are noisy")
    parser.add_argument("--patience", type=float, default=600, help="seconds for getting ready, and to time a case")
    sys.exit(not main(parser.parse_args()))
