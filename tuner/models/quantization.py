"""How a checkpoint is quantized, as the kind of product that each of its weights needs."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from aiter_gemm.core.elements import ANY_FP8
from aiter_gemm.core.problem import Problem
from aiter_gemm.formats import lowbit

from .config import QUANTIZATION_KEYS, Config, read_modelopt_config
from .layers import EXPERTS, HEAD, ROUTER, Matrix
from .names import Names, Patterns

_EXEMPTING_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
# Small layers of sparse attention, which engines and checkpoints leave unquantized though no config says so.
_KEPT_PLAIN = re.compile(r".*\.(weights_proj|compressor\.(indexer\.)?(kv|gate)_proj)")


class Scheme(NamedTuple):
    """The input is quantized too."""

    recipe: str
    dtype: str = ANY_FP8  # of the input
    wdtype: str = ""  # if it differs
    depth: int = 1  # elements of K that share a scale of the weights, and so cannot be split between ranks

    def applied_to(self, plain: Problem) -> Problem:
        # Block-scaled products take no bias, so engines add it afterwards.
        bias = plain.bias and "/" not in self.recipe
        return plain._replace(dtype=self.dtype, wdtype=self.wdtype or self.dtype, scale=self.recipe, bias=bias)


class WeightOnly(NamedTuple):
    codes: str
    group: int | None = None  # None for a whole row

    @property
    def depth(self) -> int:
        return self.group or 1

    def applied_to(self, plain: Problem) -> Problem:
        return lowbit.problem_for(plain, self.codes, self.group)


AnyScheme = Scheme | WeightOnly


class NoProduct(Exception):
    """No function here multiplies by weights in this format."""


def _in_blocks(config: Config, key: str) -> Scheme:
    sizes = config.items(key, int)
    if len(sizes) != 2 or not all(0 < size <= 2**16 for size in sizes):
        raise config.error(key, "two sizes, such as [128, 128]")
    return Scheme(f"1x{sizes[1]}/{sizes[0]}x{sizes[1]}", depth=sizes[1])


def _fp8(config: Config) -> Scheme:
    return _in_blocks(config, "weight_block_size") if config.has("weight_block_size") else Scheme("tensor")


def _group(config: Config, default: int) -> int | None:
    return size if (size := config.size("group_size", default, low=-1)) > 0 else None


def _awq(config: Config) -> WeightOnly:
    if config.size("bits", 4) != 4 or (config.text("version") or config.text("format")).lower() not in ("", "gemm"):
        raise NoProduct("awq other than 4 bits, packed for gemm")
    return WeightOnly("int4", _group(config, 128))


def _gptq(config: Config) -> WeightOnly:
    if (bits := config.size("bits", 4)) not in (4, 8) or config.section("dynamic").values:
        raise NoProduct("gptq other than 4 or 8 bits in every layer")
    return WeightOnly(f"int{bits}", _group(config, 128))


def _compressed_tensors(group: Config) -> AnyScheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    is_float, bits = weights.text("type") == "float", weights.size("num_bits", 16)
    blocks = _in_blocks(weights, "block_structure") if weights.text("strategy") == "block" else None
    if is_float and bits == 4:
        return WeightOnly("fp4", _group(weights, 16))
    if not inputs.values and bits in (4, 8):
        return WeightOnly("e4m3fn" if is_float else f"int{bits}", blocks.depth if blocks else _group(weights, -1))
    if bits == inputs.size("num_bits", 16) == 8:
        strategies = {weights.text("strategy"), inputs.text("strategy")}
        if is_float and blocks:
            return blocks
        if strategies <= {"tensor", "channel", "token"}:
            return Scheme("tensor" if strategies == {"tensor"} else "row", ANY_FP8 if is_float else "int8")
    raise NoProduct("compressed-tensors other than 4- or 8-bit weights alone, fp4, or 8-bit weights and inputs")


def _modelopt(config: Config) -> AnyScheme:
    algorithm = config.text("quant_algo").upper()
    if algorithm not in _ALGORITHMS:
        raise NoProduct(f"Model Optimizer's {algorithm[:80]}")
    return _ALGORITHMS[algorithm]


def _quark(config: Config) -> Scheme:
    weights, inputs = map(config.section("global_quant_config").section, ("weight", "input_tensors"))
    types = {weights.text("dtype"), inputs.text("dtype")}
    schemes = {weights.text("qscheme"), inputs.text("qscheme")}
    if config.section("layer_quant_config").values:
        raise NoProduct("quark with schemes for single layers")
    if types == {"fp4"} and weights.size("group_size", 32) == 32:
        return Scheme("1x32/1x32/ue8m0", "fp4", depth=32)
    if types in ({"fp8_e4m3"}, {"int8"}) and schemes <= {"per_tensor", "per_channel"}:
        return Scheme("tensor" if schemes == {"per_tensor"} else "row", "int8" if "int8" in types else ANY_FP8)
    raise NoProduct("quark other than fp8, int8 or MXFP4 weights and inputs")


_MXFP4 = WeightOnly("fp4", 32)
_FP8_BY_FP4 = Scheme("1x128/1x32/ue8m0", ANY_FP8, "fp4", 32)
_ALGORITHMS: dict[str, AnyScheme] = {
    "FP8": Scheme("tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("row"),
    "FP8_PB_WO": Scheme("1x128/128x128", depth=128),
    "MXFP8": Scheme("1x32/1x32/ue8m0", depth=32),
    "NVFP4": WeightOnly("fp4", 16),
    "W4A16_NVFP4": WeightOnly("fp4", 16),
}
_METHODS: dict[str, Callable[[Config], AnyScheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda config: Scheme("row"),
    "awq": _awq,
    "gptq": _gptq,
    "quark": _quark,
    "modelopt": _modelopt,
}


def _section_of(config: Config) -> Config:
    """Where the checkpoint says how it is quantized. It is empty if the checkpoint is not."""
    sections = (each.section(key) for each in config.with_text_configs() for key in QUANTIZATION_KEYS if each.has(key))
    section = next(sections, Config({}, config.origin))
    is_vague = section.text("quant_method").startswith("modelopt") and not section.has("quant_algo")
    if not section.has("quantization") and (is_vague or not section.values):
        section = read_modelopt_config(config) or section
    return section.section("quantization") if section.has("quantization") else section


class Quantization:
    def __init__(self, config: Config, model: Any) -> None:
        self._config = section = _section_of(config)
        self._method = section.text("quant_method").lower()
        if self._method.startswith("modelopt") or (not self._method and "quant_algo" in section.values):
            self._method = "modelopt"
        # Model Optimizer may quantize only the cache of keys and values.
        is_on = bool(section.values) and (self._method != "modelopt" or section.has("quant_algo"))
        self._has_fp4_experts = self._method == "mxfp4" or config.values.get("expert_dtype") == "fp4"
        self._named = section.section("quantized_layers")
        # Where it has quantized some layers of an fp8 checkpoint again, its list only says which it did not touch.
        is_requantized = self._method == "fp8" and bool(self._named.values)
        self._exempt = Patterns(section, *(() if is_requantized else _EXEMPTING_KEYS))
        groups = section.section("config_groups")
        self._groups = [groups.section(name) for name in groups.values if self._method == "compressed-tensors"]
        self._targets = [Patterns(group, "targets") for group in self._groups]
        self._names = Names(model) if is_on else None

    def scheme_of(self, matrix: Matrix, is_engine: bool = True) -> AnyScheme | None:
        """None for a layer that is not quantized. Raises `NoProduct`."""
        if self._names is None:
            return None
        names = self._names.of(matrix)
        modules = (re.sub(r"(?<=experts)\..*", "", name) for name in names if matrix.role == EXPERTS)
        if named := next(filter(self._named.has, (*names, *modules)), None):
            return _modelopt(self._named.section(named))
        if self._exempt.match(names):
            return None
        for group, targets in zip(self._groups, self._targets, strict=True):
            if matrix.role != ROUTER and targets.match(names):
                return _compressed_tensors(group)
        # Unless they are named, engines keep routers and the head in full precision.
        if matrix.role in (ROUTER, HEAD) or _KEPT_PLAIN.fullmatch(matrix.name):
            return None
        return self._usual_scheme(matrix, is_engine)

    def _usual_scheme(self, matrix: Matrix, is_engine: bool) -> AnyScheme | None:
        if self._has_fp4_experts and matrix.role == EXPERTS:
            return _MXFP4 if self._method == "mxfp4" and not is_engine else _FP8_BY_FP4
        if self._groups:
            group = next((each for each in self._groups if "Linear" in each.items("targets", str)), None)
            return _compressed_tensors(group) if group else None
        if self._method == "mxfp4" or (self._method == "modelopt" and self._named.values):
            return None
        if self._method not in _METHODS:
            raise NoProduct(self._method[:80] or "a method that the config does not name")
        return _METHODS[self._method](self._config)
