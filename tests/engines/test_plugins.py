"""What holds with no engine at hand."""

import importlib.metadata
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from aiter_gemm.core.errors import TableWarning
from aiter_gemm.integrations.engines import ranks
from support import run_python

GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}


def plugin_for(engine):
    (entry,) = importlib.metadata.entry_points(group=GROUPS[engine], name="aiter_gemm")
    return entry.load()


@pytest.mark.parametrize("engine", GROUPS)
def test_a_plugin_that_is_not_enabled_does_not_even_import_its_engine(engine):
    register, before = plugin_for(engine), set(sys.modules)
    register()
    assert set(sys.modules) == before


@pytest.mark.parametrize("engine", GROUPS)
def test_a_missing_engine_gets_one_warning_and_torchs_own_linear(engine):
    program = f"""
import sys, torch
from aiter_gemm.backends.pytorch.ops import linear
from aiter_gemm.integrations.engines.{engine} import register
sys.modules["{engine}"], was_hooked = None, torch.nn.functional.linear is not linear
register(), register()
print(was_hooked, torch.nn.functional.linear is linear)
"""
    done = run_python("-m", "aiter_gemm", "run", "--", sys.executable, "-c", program)
    assert done.stdout.split() == ["True", "True"]
    assert done.stderr.count("aiter_gemm: cannot hook this version") == 1


def groups(size):
    store = dist.HashStore()
    return [dist.ProcessGroup(store, rank, size) for rank in range(size)]


def test_ranks_route_only_what_all_of_them_would():
    def agree(group):
        target, draft = ranks.Ranks(group), ranks.Ranks(group)
        return target.agree({"gate", f"only on {group.rank()}"}), target.agree(set()), draft.agree({"head"})

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(agree, groups(2))) == [({"gate"}, set(), {"head"})] * 2


def test_a_rank_without_the_plugin_hangs_no_other(monkeypatch):
    monkeypatch.setattr(ranks, "TO_APPEAR", timedelta(milliseconds=10))
    alone = ranks.Ranks(groups(2)[0])
    with pytest.warns(TableWarning, match="some ranks run without the plugin"):
        assert alone.agree({"gate"}) == alone.agree({"head"}) == set()
