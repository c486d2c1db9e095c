"""A checkpoint's `quantization_config`, as the kind of product that each of its weights needs."""

import fnmatch
import re
from collections.abc import Callable
from typing import NamedTuple

from aiter_gemm.core.elements import ANY_FP8
from aiter_gemm.core.problem import Problem

from .config import Config

_EXEMPTING_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude")


class Scheme(NamedTuple):
    recipe: str
    dtype: str = ANY_FP8  # of the input; empty if that stays in the model's own type
    wdtype: str = ""  # if it differs
    depth: int = 1  # elements of K that share a scale of the weights, and so cannot be split between ranks

    def applied_to(self, plain: Problem) -> Problem:
        if self.wdtype == "int4":
            return plain._replace(wdtype="int4", scale=self.recipe, op="awq")
        # Block-scaled products take no bias, so engines add it afterwards.
        bias = plain.bias and "/" not in self.recipe
        return plain._replace(dtype=self.dtype, wdtype=self.wdtype or self.dtype, scale=self.recipe, bias=bias)


class NoProduct(Exception):
    """No function here multiplies by weights in this format."""


def _in_blocks(config: Config, key: str) -> Scheme:
    sizes = config.items(key, int)
    if len(sizes) != 2 or not all(0 < size <= 2**16 for size in sizes):
        raise config.error(key, "two sizes, such as [128, 128]")
    return Scheme(f"1x{sizes[1]}/{sizes[0]}x{sizes[1]}", depth=sizes[1])


def _fp8(config: Config) -> Scheme:
    return _in_blocks(config, "weight_block_size") if config.has("weight_block_size") else Scheme("tensor")


def _awq(config: Config) -> Scheme:
    group = config.size("group_size", 128, low=-1)
    if config.size("bits", 4) != 4 or group < 1 or config.text("version").lower() not in ("", "gemm"):
        raise NoProduct("awq other than 4 bits in groups, packed for gemm")
    return Scheme(f"none/1x{group}", "", "int4", group)


def _compressed_tensors(config: Config) -> Scheme:
    groups = config.section("config_groups")
    if len(groups.values) != 1 or groups.section(name := next(iter(groups.values))).items("targets", str) != ["Linear"]:
        raise NoProduct("compressed-tensors other than one scheme for every linear layer")
    weights, inputs = groups.section(name).section("weights"), groups.section(name).section("input_activations")
    dtype = ANY_FP8 if weights.text("type") == "float" else "int8"
    strategies = {weights.text("strategy"), inputs.text("strategy")}
    if inputs.values and weights.size("num_bits") == inputs.size("num_bits") == 8:
        if dtype == ANY_FP8 and weights.text("strategy") == "block":
            return _in_blocks(weights, "block_structure")
        if strategies <= {"tensor", "channel", "token"}:
            return Scheme("tensor" if strategies == {"tensor"} else "row", dtype)
    raise NoProduct("compressed-tensors other than 8-bit weights and inputs")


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


_METHODS: dict[str, Callable[[Config], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda config: Scheme("row"),
    "awq": _awq,
    "mxfp4": lambda config: Scheme("1x128/1x32/ue8m0", ANY_FP8, "fp4", 32),
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
}


class Quantization:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._method = config.text("quant_method").lower()
        self._exempt = [self._matcher(key, each) for key in _EXEMPTING_KEYS for each in config.items(key, str)]

    def scheme_of(self, name: str) -> Scheme | None:
        """None for a module that is not quantized. Raises `NoProduct`."""
        if not self._config.values or (self._method == "mxfp4" and ".experts." not in name):
            return None
        # A multimodal checkpoint has its text layers under one of these.
        names = name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1)
        if any(matches(each) for matches in self._exempt for each in names):
            return None
        if self._method not in _METHODS:
            raise NoProduct(self._method or "a method that the config does not name")
        return _METHODS[self._method](self._config)

    def _matcher(self, key: str, pattern: str) -> Callable[[str], object]:
        if pattern.startswith("re:"):
            try:
                return re.compile(pattern[3:]).match
            except re.error as error:
                raise self._config.error(key, f"valid patterns, but {pattern[:80]!r} is not ({error})") from None
        if "*" in pattern:
            return lambda name: fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
        # Whole words only, or a router's "gate" would exempt every "gate_proj".
        return lambda name: f".{pattern}." in f".{name}."
