"""Copies and waits for start-up work, which happens once.

The caller may be under `torch.cuda.set_sync_debug_mode("error")`, to find the waits of every step. That setting is
for all threads, so these use only what it allows.
"""

import time

import torch
from torch import Tensor


def wait_for_stream(place: torch.device) -> None:
    if place.type == "cuda":
        done = torch.cuda.current_stream(place).record_event()
        while not done.query():
            time.sleep(1e-4)


def to_device(values: Tensor, place: torch.device) -> Tensor:
    values = values.contiguous()
    copy = values.to(place, non_blocking=True)
    wait_for_stream(place)
    return copy


def to_host(values: Tensor) -> Tensor:
    copy = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values.contiguous(), non_blocking=True)
    wait_for_stream(values.device)
    return copy
