"""A whole mixture-of-experts layer on the grouped products, checked against plain torch. It runs on any device.

Prefill and training sort the tokens into one contiguous buffer. Decoding gives each expert a buffer of fixed size, so
that one captured graph serves whichever experts the router picks.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, silu

from aiter_gemm import deep_gemm
from aiter_gemm.deep_gemm.testing import calc_diff

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EXPERTS, TOP_K = 8, 2
HIDDEN, INNER, TOKENS = (2048, 1024, 4096) if DEVICE.type == "cuda" else (256, 128, 300)
Quantized = tuple[Tensor, Tensor]


class Routes(NamedTuple):
    """For each token's `TOP_K` choices in turn."""

    expert: Tensor
    share: Tensor
    position: Tensor  # among that expert's rows
    counts: Tensor  # of each expert's rows


def route(x: Tensor, router: Tensor) -> Routes:
    scores, expert = (x @ router.t()).float().topk(TOP_K)
    expert = expert.flatten()
    so_far = one_hot(expert, EXPERTS).cumsum(0)
    return Routes(expert, scores.softmax(-1).flatten(), so_far.gather(1, expert[:, None])[:, 0] - 1, so_far[-1].int())


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return silu(gate) * up


def combine(rows: Tensor, routes: Routes) -> Tensor:
    return (rows * routes.share[:, None]).view(-1, TOP_K, HIDDEN).sum(1).bfloat16()


def by_token(x: Tensor) -> Quantized:
    values, scales = deep_gemm.per_token_cast_to_fp8(x.flatten(0, -2), use_ue8m0=False)
    return values.view(x.shape), scales.view(*x.shape[:-1], -1)


def by_block(weights: Tensor) -> Quantized:
    values, scales = zip(*(deep_gemm.per_block_cast_to_fp8(each, use_ue8m0=False) for each in weights), strict=True)
    return torch.stack(values), torch.stack(scales)


def sort_tokens(x: Tensor, routes: Routes) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """The rows in the order of their experts, each row's expert or -1, where each choice went, and the padded sizes."""
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()
    sizes = [deep_gemm.align(count, alignment) for count in routes.counts.tolist()]
    starts = torch.tensor([0, *itertools.accumulate(sizes)], device=DEVICE)
    slots = starts[routes.expert] + routes.position
    rows, ids = x.new_zeros(sum(sizes), HIDDEN), routes.counts.new_full((sum(sizes),), -1)
    rows[slots], ids[slots] = x.repeat_interleave(TOP_K, 0), routes.expert.int()
    return rows, ids, slots, sizes


def prefill(x: Tensor, router: Tensor, up: Quantized, down: Quantized) -> Tensor:
    routes = route(x, router)
    rows, ids, slots, _ = sort_tokens(x, routes)
    both, out = x.new_empty(len(rows), 2 * INNER), torch.empty_like(rows)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(by_token(rows), up, both, ids)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(by_token(swiglu(both)), down, out, ids)
    return combine(out[slots], routes)


def decode(x: Tensor, router: Tensor, up: Quantized, down: Quantized) -> Tensor:
    """Nothing here reads the device's memory on the host."""
    routes, expected = route(x, router), max(len(x) * TOP_K // EXPERTS, 1)
    rows = x.new_empty(EXPERTS, len(x), HIDDEN)  # What lies beyond an expert's count never reaches the result.
    rows[routes.expert, routes.position] = x.repeat_interleave(TOP_K, 0)
    both, out = x.new_empty(EXPERTS, len(x), 2 * INNER), torch.empty_like(rows)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(by_token(rows), up, both, routes.counts, expected)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(by_token(swiglu(both)), down, out, routes.counts, expected)
    return combine(out[routes.expert, routes.position], routes)


def train(x: Tensor, router: Tensor, up: Tensor, down: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In bf16: the output, and for its gradient `grad` those of the two weights, in fp32."""
    routes = route(x, router)
    rows, ids, slots, sizes = sort_tokens(x, routes)
    both, out = x.new_empty(len(rows), 2 * INNER), torch.empty_like(rows)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(rows, up, both, ids)
    inner = swiglu(both.requires_grad_())
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(inner.detach(), down, out, ids)

    grad_out, grad_inner = torch.zeros_like(out), torch.empty_like(inner)
    grad_out[slots] = (grad.repeat_interleave(TOP_K, 0) * routes.share[:, None]).bfloat16()
    deep_gemm.m_grouped_bf16_gemm_nn_contiguous(grad_out, down, grad_inner, ids)
    (grad_both,) = torch.autograd.grad(inner, both, grad_inner)
    # The rows are now the dimension that is summed over. Their padding is zero, and adds nothing.
    grad_up, grad_down = torch.zeros_like(up, dtype=torch.float32), torch.zeros_like(down, dtype=torch.float32)
    lengths = torch.tensor(sizes, dtype=torch.int32, device=DEVICE)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(grad_both, rows, grad_up, sizes, lengths, grad_up)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(grad_out, inner.detach(), grad_down, sizes, lengths, grad_down)
    return combine(out[slots], routes), grad_up, grad_down


def in_plain_torch(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    routes, rows = route(x, router), x.repeat_interleave(TOP_K, 0).float()
    out = torch.zeros_like(rows)
    for expert in range(EXPERTS):
        own = routes.expert == expert
        out[own] = swiglu(rows[own] @ up[expert].float().t()) @ down[expert].float().t()
    return combine(out, routes)


def report(name: str, result: Tensor, wanted: Tensor, limit: float) -> None:
    difference = float(calc_diff(result.detach(), wanted.detach()))
    print(f"{name}: calc_diff {difference:.1e}")
    if not difference < limit:
        raise SystemExit(f"{name} is wrong: the limit is {limit}")


def main() -> None:
    torch.manual_seed(0)

    def normal(*shape: int, size: float = 1) -> Tensor:
        return (torch.randn(shape, device=DEVICE) * size).bfloat16()

    x, router = normal(TOKENS, HIDDEN), normal(EXPERTS, HIDDEN, size=HIDDEN**-0.5)
    up, down = normal(EXPERTS, 2 * INNER, HIDDEN, size=HIDDEN**-0.5), normal(EXPERTS, HIDDEN, INNER, size=INNER**-0.5)
    in_fp8 = by_block(up), by_block(down)
    report("prefill, fp8", prefill(x, router, *in_fp8), in_plain_torch(x, router, up, down), 5e-3)

    tokens = x[:16].clone()
    step = decode(tokens, router, *in_fp8)  # The first call compiles, so it comes before any capture.
    if DEVICE.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step = decode(tokens, router, *in_fp8)
        tokens.copy_(x[16:32])  # Other tokens pick other experts.
        graph.replay()
    report("decode, fp8", step, in_plain_torch(tokens, router, up, down), 5e-3)

    grad, weights = normal(TOKENS, HIDDEN), [each.float().requires_grad_() for each in (up, down)]
    wanted = in_plain_torch(x, router, *weights)
    names = "forward, bf16", "gradient of up", "gradient of down"
    ours, theirs = train(x, router, up, down, grad), (wanted, *torch.autograd.grad(wanted, weights, grad))
    for name, result, expected in zip(names, ours, theirs, strict=True):
        report(name, result, expected, 1e-4)


if __name__ == "__main__":
    main()
