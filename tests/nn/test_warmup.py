"""`patch`'s `warmup`."""

import pytest
import torch
from torch import nn

import aiter_gemm
from aiter_gemm import patch
from aiter_gemm.dispatch import state


def test_warmup_meets_each_kind_of_layer_at_each_size(monkeypatch):
    seen, select = [], state.select_and_report
    monkeypatch.setattr(state, "select_and_report", lambda call: seen.append(call.problem[:3]) or select(call))
    patch(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)), warmup=iter([1, 5]))
    assert seen == [(1, 8, 8), (5, 8, 8), (1, 4, 8), (5, 4, 8)]


@pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.
@torch.inference_mode()
def test_after_warmup_more_sizes_than_the_cache_holds_compile_nothing_and_take_bounded_memory(place, monkeypatch):
    is_gpu = place.type == "cuda"
    n, k = (576, 7168) if is_gpu else (8, 8)  # A weight that the shipped table has rows for.
    most = 10_000 if is_gpu else 100
    if not is_gpu:
        monkeypatch.setattr(state, "MAX_PLANS", 80)
    layer = patch(nn.Linear(k, n, bias=False, device=place, dtype=torch.bfloat16), warmup=most)
    x = torch.ones(most, k, device=place, dtype=torch.bfloat16)
    if is_gpu:
        monkeypatch.setattr("triton.compile", lambda *arguments, **keywords: pytest.fail("compiled"))
        before = torch.cuda.memory_allocated()
    for m in range(1, most + 1):
        layer(x[:m])
        aiter_gemm.tgemm.mm(x[:m], layer.weight)
    assert sum(aiter_gemm.stats()["sources"].values()) == most > max(aiter_gemm.stats()["plans"], len(state.entries))
    assert not is_gpu or torch.cuda.memory_allocated() <= before
