"""The options with which `shapes`, `tune` and `report` take a model."""

import functools
from enum import Enum
from typing import Annotated

from typer import Option

from aiter_gemm.core.elements import FLOAT_NAMES
from aiter_gemm.core.errors import InputError
from aiter_gemm.tables import cells
from aiter_gemm.tables.rows import Shape

from .. import models
from ..models.engines import FUSED, SEPARATE
from .options import parsed

_MAX_TOKENS = 2**24


class Form(Enum):
    separate = SEPARATE
    fused = FUSED


Model = Annotated[
    str | None, Option("--model", metavar="NAME_OR_PATH", help="A Hugging Face model: its name, folder or config.json.")
]
Ranks = Annotated[int | None, Option("--tp", min=1, metavar="N", help="The model's tensor-parallel ranks. Default: 1.")]
WholeExperts = Annotated[bool, Option("--ep", help="Each rank has whole experts, and not a slice of every one.")]
Tokens = Annotated[
    str | None, Option("--tokens", metavar="LIST", help="Tokens in a step, as in 1,16,2048. Default: engines' sizes.")
]
Projections = Annotated[
    Form | None,
    Option("--projections", metavar="separate|fused", help="As under patch, or as in vLLM and SGLang. Default: both."),
]
Dtype = Annotated[
    str | None, Option("--dtype", metavar="TYPE", help="The model's type, if not its config's: bf16, fp16 or fp32.")
]
MayRunCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the model's own code, if transformers lacks its architecture.")
]


def model_shapes(
    model: str | None, tp: int | None, ep: bool, tokens: str | None, projections: Form | None, dtype: str | None,
    may_run_code: bool, by_tokens: bool = False,
) -> list[Shape]:  # fmt: skip
    if model is None:
        given = {
            "--tp": tp, "--ep": ep or None, "--tokens": tokens, "--projections": projections, "--dtype": dtype,
            "--trust-remote-code": may_run_code or None,
        }  # fmt: skip
        if needing := [name for name, value in given.items() if value is not None]:
            raise InputError(f"{needing[0]} describes a model, so it needs --model")
        return []
    sizes = () if tokens is None else parsed("--tokens", tokens, _sizes)
    forms = (projections.value,) if projections else (SEPARATE, FUSED)
    floats = functools.partial(cells.dtype, among=FLOAT_NAMES)
    dtype = None if dtype is None else parsed("--dtype", dtype, floats)
    return models.shapes_of(model, models.Serving(tp or 1, ep, sizes, forms, dtype, may_run_code), by_tokens)


def _sizes(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 10 and 0 < int(word) <= _MAX_TOKENS for word in words):
        raise ValueError(f"expected sizes from 1 to {_MAX_TOKENS}, as in 1,16,2048")
    return sorted(set(map(int, words)))
