"""Recognizes a gated MLP by running its `forward` on symbols. One that clamps, scales or reads a setting is none."""

import functools
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

_HARMLESS = {"F", "torch", "nn", "functional", "silu", "chunk"}  # names in a `forward`, beside its modules'


class Gating(NamedTuple):
    """The names of an MLP's modules."""

    projections: tuple[str, ...]  # gate and up, or one that stacks them
    activation: str | None  # None if it calls `F.silu`
    later: tuple[str, ...]  # those that the product goes through


class _Symbol:
    def __init__(self, *steps: Any) -> None:
        self.steps = steps

    def __mul__(self, other: Any) -> "_Symbol":
        return _Symbol("mul", self.steps, other.steps)

    def __bool__(self) -> bool:
        raise TypeError

    def chunk(self, chunks: int, dim: int = 0) -> list["_Symbol"]:
        return [_Symbol("chunk", part, (chunks, dim), self.steps) for part in range(chunks)]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, keywords: Any = None) -> Any:
        if function is torch.chunk:
            return cls.chunk(*arguments, **keywords or {})
        return cls("call", None, arguments[0].steps) if function is F.silu else NotImplemented


class _Modules:
    """Stands for `self`."""

    def __init__(self, asked: list[str]) -> None:
        vars(self)["_asked"] = asked

    def __setattr__(self, name: str, value: Any) -> None:
        raise TypeError

    def __getattr__(self, name: str) -> Any:
        self._asked.append(name)
        return lambda x: _Symbol("call", name, x.steps)


@functools.cache
def gating_of(forward: Any) -> Gating | None:
    asked: list[str] = []
    try:
        steps = forward(_Modules(asked), _Symbol("x")).steps
    except Exception:  # It does more than symbols can.
        return None
    code = getattr(forward, "__code__", None)
    if code is None or code.co_freevars or set(code.co_names) - _HARMLESS - set(asked):
        return None  # Symbols show one path, and what else it reads might choose another.
    later: tuple[str, ...] = ()
    while steps[0] == "call" and steps[1]:
        later, steps = (steps[1], *later), steps[2]
    if steps[0] != "mul":
        return None
    found = _parts(steps[1], steps[2], later) or _parts(steps[2], steps[1], later)
    used = found and [*found.projections, *filter(None, [found.activation]), *later]
    return found if used and sorted(used) == sorted(asked) else None


def _parts(activated: Any, up: Any, later: tuple[str, ...]) -> Gating | None:
    match activated, up:
        case ("call", activation, ("call", str(of_gate), ("x",))), ("call", str(of_up), ("x",)):
            return Gating((of_gate, of_up), activation, later)
        case ("call", activation, ("chunk", 0, (2, -1), both)), ("chunk", 1, (2, -1), ("call", str(name), ("x",))):
            return Gating((name,), activation, later) if both == up[3] else None
    return None
