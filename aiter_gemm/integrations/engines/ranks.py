"""Lets the ranks of a tensor-parallel group route the same layers.

Each computes a replicated layer, such as an MoE layer's router, for itself, and all must get the same bits.
They talk through the group's store, because a collective would hang if one of them had been started without us.
"""

import json
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...core.warning import warn_once

TO_APPEAR = timedelta(seconds=30)
_TO_LOAD = timedelta(hours=1)


class Ranks:
    def __init__(self, group: Any) -> None:
        """Make one on every rank, before the model is loaded."""
        self._rank, self._size, self._round = group.rank(), group.size(), 0
        self._are_all_here: bool | None = None
        if self._size > 1:
            store = group.get_group_store()
            self._store = dist.PrefixStore(f"aiter_gemm/{store.add(f'aiter_gemm/models/{self._rank}', 1)}", store)
            self._store.set(f"here/{self._rank}", "")

    def agree(self, names: set[str]) -> set[str]:
        """Those that every rank names. All must call this equally often."""
        if self._size == 1:
            return names
        if self._are_all_here is None:
            self._are_all_here = self._have_all_appeared()
        self._round += 1
        self._store.set(f"{self._round}/{self._rank}", json.dumps(sorted(names if self._are_all_here else ())))
        if not self._are_all_here:
            return set()
        self._store.wait(keys := [f"{self._round}/{rank}" for rank in range(self._size)], _TO_LOAD)
        return names.intersection(*(json.loads(self._store.get(key)) for key in keys))

    def _have_all_appeared(self) -> bool:
        try:
            self._store.wait([f"here/{rank}" for rank in range(self._size)], TO_APPEAR)
        except RuntimeError:
            warn_once(
                Ranks, "some ranks run without the plugin, so none uses it; set AITER_GEMM_ENABLE=1 on every host"
            )
            return False
        return True
