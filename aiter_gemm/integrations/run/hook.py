"""Puts the dispatcher behind `F.linear`, for the whole process."""

import functools
import os
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import has_torch_function

from ...backends.pytorch.ops import linear as torchs_linear
from ...core.imports import after_import
from ...core.torch_internals import dispatch_modes
from ...dispatch import tally
from ...ops.entry import PLAIN
from ..models import loading
from ..models.forward import check_linear, linear_verdict
from ..models.forward import linear as routed
from ..models.known_layers import make_forward
from ..models.leaving import unless_invariant
from . import compiler, first_pass, session
from .builtin import as_builtin

_NAMES = "input", "weight", "bias"
_torchs_forward = nn.Linear.forward
_arrivals = 0


def _linear(*arguments: Any, **keywords: Any) -> Any:
    global _arrivals
    if keywords or has_torch_function(arguments) or dispatch_modes() or not 1 < len(arguments) < 4:
        return _unusual(arguments, keywords)
    _arrivals += 1
    if first_pass.is_on:
        first_pass.see(*arguments)
    return routed(*arguments)


def _unusual(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A subclass or a mode gets the call first, as it was made. If it then calls the function, that call is routed."""
    names = _NAMES[len(arguments) :][: len(keywords)]
    everything = *arguments, *keywords.values()
    if dispatch_modes():
        if everything and type(everything[0]) in PLAIN:  # A compiler's fake tensors are no calls of the program's.
            tally.cell(tally.LEFT, "a dispatch mode is on")[0] += 1
        return unless_invariant(torchs_linear(*arguments, **keywords), "a dispatch mode is on")
    if has_torch_function(everything):
        before, y = _arrivals, torchs_linear(*arguments, **keywords)
        if _arrivals == before and not torch.compiler.is_compiling():
            tally.cell(tally.LEFT, "a tensor subclass or a mode took the call")[0] += 1
            return unless_invariant(y, "a tensor subclass or a mode took the call")
        return y
    if keywords.keys() == set(names) and 1 < len(everything) < 4:
        return _linear(*arguments, *map(keywords.get, names))
    tally.cell(tally.LEFT, "only torch takes such arguments")[0] += 1
    return unless_invariant(torchs_linear(*arguments, **keywords), "only torch takes such arguments")


linear = as_builtin(_linear, like=torchs_linear)
_forward = make_forward(check_linear, linear_verdict, linear, lambda: not first_pass.is_on)
functools.update_wrapper(_forward, _torchs_forward)  # So TorchScript, and whoever else asks, finds torch's source.


def install() -> None:
    """torch finds the function that it hands to `__torch_function__` by name, so both names must lead to one object."""
    torch.jit._builtins._register_builtin(linear, "aten::linear")
    F.linear = torch._C._nn.linear = linear
    nn.Linear.forward = _forward  # type: ignore[method-assign]
    after_import("torch._dynamo", lambda dynamo: compiler.teach(dynamo, linear, _linear, _restore_forward))
    after_import("aiter_gemm.tuner.cli", lambda commands: _withdraw())
    loading.install()
    if session.budget():
        first_pass.begin()


def _restore_forward() -> None:
    """The compiler treats torch's own files in another way than ours, so it gets to see torch's."""
    if nn.Linear.forward is _forward:
        nn.Linear.forward = _torchs_forward  # type: ignore[method-assign]


def _withdraw() -> None:
    """Our own commands, and their workers, compare with torch's function."""
    F.linear = torch._C._nn.linear = torchs_linear
    _restore_forward()
    first_pass.stop()
    os.environ.pop(tally.FOLDER_VARIABLE, None)
