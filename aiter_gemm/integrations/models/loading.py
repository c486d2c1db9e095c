"""For `aiter-gemm run`, which routes linear layers itself: patches the other kinds in each model that is loaded."""

import functools
from types import ModuleType
from typing import Any

from ...core.imports import after_import
from ...dispatch import tally
from .dense import Dense
from .registry import KINDS
from .routing import route


def install() -> None:
    after_import("transformers.modeling_utils", _wrap_the_loader)


def _wrap_the_loader(module: ModuleType) -> None:
    load = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(*arguments: Any, **keywords: Any) -> Any:
        result = load(*arguments, **keywords)
        model = result[0] if isinstance(result, tuple) else result  # as with `output_loading_info`
        for each in route(model, KINDS.keys() - {Dense.name}):
            if each.reason:
                tally.cell(tally.LAYERS, each.reason)[0] += 1
        return result

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
