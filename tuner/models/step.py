"""From a model's config to the products of one step, at each number of tokens."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from aiter_gemm.core.elements import cdiv
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED, Problem
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.groups import ALIGNMENT

from ..output import say
from ..shapes import briefly, distinct
from .building import build
from .config import Config, read_config
from .engines import FUSED, SEPARATE, Rank, Weight, is_split_by_depth
from .layers import EXPERTS, HEAD, Layers, Matrix, label
from .quantization import NoProduct, Quantization

# The batch sizes for which vLLM captures graphs by default, and the usual chunks of a prefill.
CAPTURED = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
PREFILL = (1024, 2048, 4096, 8192)


class Serving(NamedTuple):
    """How the model is run."""

    tp: int = 1
    has_whole_experts: bool = False
    tokens: Sequence[int] = ()
    forms: Sequence[str] = (SEPARATE, FUSED)
    dtype: str | None = None
    may_run_code: bool = False


class _Experts(NamedTuple):
    total: int
    held: int  # by this rank
    per_token: int
    kinds: tuple[tuple[str, Problem], ...]  # in each form
    is_transposed: bool  # in transformers
    is_listed: bool


class _Product(NamedTuple):
    kind: Problem  # at M = 1
    label: str
    is_head: bool = False
    experts: _Experts | None = None


def shapes_of(model: str, serving: Serving, by_tokens: bool = False) -> list[Shape]:
    """Each shape's calls are those of one step on one rank, or `by_tokens` of as many tokens at every size."""
    config = read_config(model)
    dtype = serving.dtype or _dtype(*reversed(config.with_text_configs()))
    layers = Layers(build(config, serving.may_run_code))
    step = _Step(layers, serving, dtype, Quantization(config, layers.model))
    try:
        counts = Counter(step.products())
    except InputError as error:
        raise InputError(str(error) if config.origin in str(error) else f"{config.origin}: {error}") from None
    for note in step.notes():
        say(f"{config.origin}: {note}")
    shapes, most = [], max(serving.tokens or PREFILL)
    for product, count in counts.items():
        if reason := _unsupported(product.kind):
            raise InputError(
                f"{config.origin}: with --tp {serving.tp} a rank has {product.kind} for {product.label}, but {reason}"
            )
        # Only the last token of a prompt needs logits.
        for tokens in serving.tokens or CAPTURED + PREFILL * (not product.is_head):
            times = count * (most // tokens if by_tokens else 1)
            for problem, calls in _at(product, tokens):
                shapes.append(Shape(problem, calls=calls * times, layers=(product.label,)))
    if not shapes:
        raise InputError(f"{config.origin}: this model has no layer that a product here serves")
    return distinct(shapes)


def _dtype(*configs: Config) -> str:
    for config in configs:
        for key in filter(config.has, ("dtype", "torch_dtype")):
            names = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": "bf16"}
            if (name := config.text(key).lower().removeprefix("torch.")) not in names:
                raise config.error(key, "bfloat16, float16 or float32; or give --dtype")
            return names[name]
    return "bf16"


class _Step:
    def __init__(self, layers: Layers, serving: Serving, dtype: str, quantization: Quantization) -> None:
        self._layers, self._serving, self._dtype, self._quantization = layers, serving, dtype, quantization
        self._rank = Rank(layers, serving.tp)
        # Of experts: the K of the last matrix.
        self._widths = {each.parent: each.k for each in layers.matrices if is_split_by_depth(each)}
        self._notes: list[str] = []

    def products(self) -> Iterator[_Product]:
        for weight in self._rank.weights():
            if weight.form not in ("", *self._serving.forms):
                yield from self._as_patched(weight)
                continue
            try:
                yield self._experts(weight) if weight.matrix.role == EXPERTS else self._dense(weight)
            except NoProduct as error:
                self._notes.append(
                    f"its quantized layers are left out, as no product here takes their format: {error}."
                )

    def notes(self) -> Iterator[str]:
        if not self._layers.is_whole:
            yield "only the language model's products are listed."
        if self._layers.unread:
            yield f"these are no linear layers, and are left out: {_listed(self._layers.unread)}."
        if self._rank.unsplit:
            yield f"nothing says how ranks split these, so each is listed whole: {_listed(self._rank.unsplit)}."
        yield from dict.fromkeys(self._notes)

    def _kind(self, matrix: Matrix, form: str = FUSED) -> Problem:
        plain = Problem(1, matrix.n, matrix.k, self._dtype, self._dtype, self._dtype, matrix.bias)
        scheme = self._quantization.scheme_of(matrix, is_engine=form == FUSED)
        return scheme.applied_to(plain) if scheme else plain

    def _dense(self, weight: Weight) -> _Product:
        kind = self._kind(weight.matrix)
        if weight.matrix.is_transposed and kind.scale == "none":
            kind = kind._replace(b_major="mn")
        return _Product(kind, weight.label, weight.matrix.role == HEAD)

    def _as_patched(self, weight: Weight) -> Iterator[_Product]:
        """`patch` too runs gate and up as one product, unless they are quantized."""
        with contextlib.suppress(NoProduct):
            if weight.stacks_gate_and_up and (product := self._dense(weight)).kind.scale == "none":
                yield product

    def _experts(self, weight: Weight) -> _Product:
        matrix, tp = weight.matrix, self._serving.tp
        scheme, width = self._quantization.scheme_of(matrix), self._widths.get(matrix.parent, matrix.k)
        can_split = tp == 1 or (matrix.parent in self._widths and width % (tp * (scheme.depth if scheme else 1)) == 0)
        held = matrix.experts
        if self._serving.has_whole_experts or not can_split:
            held = cdiv(matrix.experts, tp)
            if not self._serving.has_whole_experts:
                self._notes.append(f"a width of {width} does not split {tp} ways, so each rank has whole experts.")
        else:
            matrix = (
                matrix._replace(k=matrix.k // tp) if is_split_by_depth(matrix) else matrix._replace(n=matrix.n // tp)
            )
        forms = (weight.form,) if weight.form else self._serving.forms
        kinds = tuple((form, self._kind(matrix._replace(bias=False), form)) for form in forms)
        per_token = self._layers.experts_per_token
        experts = _Experts(matrix.experts, held, per_token, kinds, matrix.is_transposed, matrix.is_listed)
        return _Product(kinds[0][1], weight.label, experts=experts)


def _listed(names: Sequence[str]) -> str:
    return briefly(list(dict.fromkeys(map(label, names))), most=6)


def _at(product: _Product, tokens: int) -> list[tuple[Problem, int]]:
    """The problems, and how many times each is met."""
    if (experts := product.experts) is None:
        return [(product.kind._replace(m=tokens), 1)]
    return list(dict.fromkeys(_of_experts(kind, experts, tokens, form) for form, kind in experts.kinds))


def _of_experts(kind: Problem, experts: _Experts, tokens: int, form: str) -> tuple[Problem, int]:
    rows = cdiv(tokens * experts.per_token, experts.total)
    grouped = kind._replace(batch=experts.held, m=rows)
    if form == SEPARATE or kind.is_packed:  # as `grouped_mm` has it
        grouped = grouped._replace(op=BY_ENDS, b_major="mn" if experts.is_transposed and kind.scale == "none" else "k")
    elif tokens <= max(CAPTURED):
        grouped = grouped._replace(op=MASKED)
    else:  # Here the mean includes each group's padding.
        grouped = grouped._replace(op=BY_IDS, m=max(ALIGNMENT, rows + ALIGNMENT // 2))
    if not _unsupported(grouped) and not (form == SEPARATE and experts.is_listed):
        return grouped, 1
    return kind._replace(m=rows), min(experts.held, cdiv(tokens * experts.per_token * experts.held, experts.total))


def _unsupported(problem: Problem) -> str | None:
    return products.unsupported(Shape(problem.on("")), torch.device("cpu"))
