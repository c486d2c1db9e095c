"""Times an engine's layer against the same layer routed, and keeps the ratios beside the user's tables."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from aiter_gemm.core.device import identify
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.warning import warn_once
from aiter_gemm.tables import files, sources
from aiter_gemm.testing import timer

from . import machine

Side = tuple[Callable[..., Tensor], timer.Weights]  # product(x, *weights), and its weights
_ROUNDS = 7


def kept_or_raced(about: list[str], theirs: Side, ours: Side, inputs: dict[int, Tensor], n: int) -> dict[int, float]:
    """How many times as fast ours is, by M. `about` is what that depends on, beside the device and our libraries."""
    place = ours[1][0].device
    versions = importlib.metadata.version("aiter-gemm"), torch.__version__, *machine.library_versions(place).values()
    about = [*about, str(identify(place)), *versions]
    name = f"{hashlib.sha256(repr(about).encode()).hexdigest()[:20]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        kept = json.loads((sources.user_folder("engines") / name).read_bytes())["ratios"]
        if all(0 < kept[str(size)] < torch.inf for size in inputs):
            return {size: kept[str(size)] for size in inputs}
    ratios = {size: race(theirs, ours, x, n) for size, x in inputs.items()}
    try:
        (folder := sources.user_folder("engines")).mkdir(parents=True, exist_ok=True)
        files.replace_file(folder / name, json.dumps({"about": about, "ratios": ratios}, indent=1))
    except (OSError, InputError) as error:
        warn_once(
            race, f"cannot keep the layers' timings ({error}), so every start takes them again; set XDG_DATA_HOME"
        )
    return ratios


def race(theirs: Side, ours: Side, x: Tensor, n: int) -> float:
    clock = timer.timer_for(theirs[1], 2 * x.numel() * n)
    loaded = [clock.load(functools.partial(theirs[0], x)), clock.load(functools.partial(ours[0], x), ours[1])]
    return statistics.median(timer.ratios(*clock.race(loaded, _ROUNDS)))
