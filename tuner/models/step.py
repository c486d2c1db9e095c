"""From a model's config to the products of one step, at each number of tokens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from aiter_gemm.core.elements import cdiv
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import BY_IDS, MASKED, Problem
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.groups import ALIGNMENT

from ..output import say
from ..shapes import distinct
from .architectures import ARCHITECTURES, FUSED, SEPARATE, Experts, Weight, parts_of
from .config import RECORD_INSTEAD, Config, read_config
from .quantization import NoProduct, Quantization, Scheme

# The batch sizes for which vLLM captures graphs by default, and the usual chunks of a prefill.
CAPTURED = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
PREFILL = (1024, 2048, 4096, 8192)
_QUANTIZATION_KEYS = "quantization_config", "compression_config"  # The second is compressed-tensors' old one.


class Serving(NamedTuple):
    """How the model is run."""

    tp: int = 1
    has_whole_experts: bool = False
    tokens: Sequence[int] = ()
    forms: Sequence[str] = (SEPARATE, FUSED)
    dtype: str | None = None


class _Product(NamedTuple):
    kind: Problem  # at M = 1
    is_head: bool = False
    # For experts: how many the model has, how many this rank has, and to how many a token goes.
    experts: tuple[int, int, int] | None = None


def shapes_of(model: str, serving: Serving, by_tokens: bool = False) -> list[Shape]:
    """Each shape's calls are those of one step on one rank, or `by_tokens` of as many tokens at every size."""
    whole = read_config(model)
    config = _language_model(whole)
    places = [(each, key) for each in (whole, config) for key in _QUANTIZATION_KEYS if each.has(key)]
    quantization = Config.section(*places[0]) if places else Config({}, whole.origin)
    rank = _Rank(serving, serving.dtype or _dtype(config, whole), Quantization(quantization))
    counts = Counter(product for part in parts_of(config, serving.tp) for product in rank.products_of(part))
    for note in rank.notes:
        say(f"{whole.origin}: {note}")
    shapes, most = [], max(serving.tokens or PREFILL)
    for product, count in counts.items():
        if reason := _unsupported(product.kind):
            raise InputError(f"{whole.origin}: with --tp {serving.tp} a rank has {product.kind}, but {reason}")
        # Only the last token of a prompt needs logits.
        for tokens in serving.tokens or CAPTURED + PREFILL * (not product.is_head):
            problem, calls = _at(product, tokens)
            shapes.append(Shape(problem, calls=calls * count * (most // tokens if by_tokens else 1)))
    return distinct(shapes)


def _language_model(config: Config) -> Config:
    if config.text("model_type") in ARCHITECTURES:
        return config
    if (text := config.section("text_config")).text("model_type") in ARCHITECTURES:
        say(f"{config.origin}: only the language model's products are listed.")
        return text
    if not config.text("model_type"):
        raise InputError(f"{config.origin}: this has no model_type, so it is not a Hugging Face model's config")
    raise InputError(
        f"{config.origin}: the architecture {config.text('model_type')[:80]!r} is not one of "
        f"{', '.join(ARCHITECTURES)}.\n{RECORD_INSTEAD}"
    )


def _dtype(*configs: Config) -> str:
    for config in configs:
        for key in filter(config.has, ("dtype", "torch_dtype")):
            names = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": "bf16"}
            if (name := config.text(key).lower().removeprefix("torch.")) not in names:
                raise config.error(key, "bfloat16, float16 or float32; or give --dtype")
            return names[name]
    return "bf16"


class _Rank:
    def __init__(self, serving: Serving, dtype: str, quantization: Quantization) -> None:
        self._serving, self._dtype, self._quantization = serving, dtype, quantization
        self.notes: dict[str, None] = {}

    def products_of(self, part: Weight | Experts) -> Iterator[_Product]:
        try:
            if isinstance(part, Experts):
                yield from self._experts(part)
            elif part.form in ("", *self._serving.forms):
                # Engines keep routers and the head in full precision.
                scheme = None if part.role else self._quantization.scheme_of(part.name)
                yield _Product(self._kind(part.n, part.k, part.bias, scheme), part.role == "head")
        except NoProduct as error:
            self.notes[f"its quantized layers are left out, as no product here takes their format: {error}."] = None

    def _kind(self, n: int, k: int, bias: bool, scheme: Scheme | None) -> Problem:
        plain = Problem(1, n, k, self._dtype, self._dtype, self._dtype, bias)
        return scheme.applied_to(plain) if scheme else plain

    def _experts(self, experts: Experts) -> Iterator[_Product]:
        tp, scheme = self._serving.tp, self._quantization.scheme_of(f"{experts.name}.0.gate_proj")
        can_split = tp == 1 or experts.width % (tp * (scheme.depth if scheme else 1)) == 0
        count, width = experts.total, experts.width // tp
        if self._serving.has_whole_experts or not can_split:
            count, width = cdiv(experts.total, tp), experts.width
            if not self._serving.has_whole_experts:
                self.notes[f"a width of {width} does not split {tp} ways, so each rank has whole experts."] = None
        for n, k in ((2 * width, experts.hidden), (experts.hidden, width)):
            yield _Product(self._kind(n, k, False, scheme), experts=(experts.total, count, experts.per_token))


def _at(product: _Product, tokens: int) -> tuple[Problem, int]:
    """The problem, and how many times it is met."""
    if product.experts is None:
        return product.kind._replace(m=tokens), 1
    total, held, per_token = product.experts
    rows = cdiv(tokens * per_token, total)
    if tokens <= max(CAPTURED):
        grouped = product.kind._replace(op=MASKED, batch=held, m=rows)
    else:  # Here the mean includes each group's padding.
        grouped = product.kind._replace(op=BY_IDS, batch=held, m=max(ALIGNMENT, rows + ALIGNMENT // 2))
    if not _unsupported(grouped):
        return grouped, 1
    return product.kind._replace(m=rows), min(held, cdiv(tokens * per_token * held, total))


def _unsupported(problem: Problem) -> str | None:
    return products.unsupported(Shape(problem.on("")), torch.device("cpu"))
