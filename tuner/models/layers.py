"""Reads the weight matrices off a model's layers. Nothing here knows an architecture by name."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from aiter_gemm.core.errors import InputError

ROUTER, HEAD, EXPERTS = "router", "head", "experts"
_ROUTES = re.compile(r"(.*\.)?(gate|router|\w*expert_gate|router\.\w+)")
_LISTED_EXPERT = re.compile(r"(.*experts)\.(?:expert_)?\d+\.(.+)")
_PER_TOKEN = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k"
_OTHER_SENSES = "vision_config", "audio_config"
_LEAST_SIDE = 16  # of a parameter that might be a product's weights


class Matrix(NamedTuple):
    name: str  # its module; for experts that are one tensor, that parameter
    n: int
    k: int
    owner: Any  # the module around it
    bias: bool = False
    role: str = ""
    is_transposed: bool = False  # stored as [K, N]
    experts: int = 1
    is_listed: bool = False  # whether each expert is a module of its own

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


def label(name: str) -> str:
    """The name within a block, which all blocks share."""
    return re.sub(r"^.*\.\d+\.(?=\D)", "", name) if re.search(r"\.\d+\.\D", name) else name.rpartition(".")[2]


class Layers:
    """Those of the language model."""

    def __init__(self, model: Any) -> None:
        self.model, self._config = model, model.config.get_text_config()
        self.unread: list[str] = []  # parameters that look like weights, in layers of an unknown kind
        modules = dict(model.named_modules())
        kinds = {name: type(getattr(module, "config", None)) for name, module in modules.items()}
        senses = tuple(type(each) for key in _OTHER_SENSES if (each := getattr(self._config, key, None)) is not None)
        inside = tuple(f"{name}." * bool(name) for name, kind in kinds.items() if kind is type(self._config)) or ("",)
        outside = tuple(f"{name}." for name, kind in kinds.items() if kind in senses)
        self.is_whole = "" in inside and not outside
        head = model.get_output_embeddings() or modules.get("lm_head")
        self.matrices = _stacked(
            matrix._replace(role=HEAD) if module is head else matrix
            for name, module in modules.items()
            if module is head or (name.startswith(inside) and not f"{name}.".startswith(outside))
            for matrix in self._matrices_in(name, module, modules[name.rpartition(".")[0]])
        )

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        return dict(self._config.to_dict())

    def size(self, key: str) -> int | None:
        value = self._values.get(self._config.attribute_map.get(key, key))
        return value if type(value) is int and value > 0 else None

    @functools.cached_property
    def experts_per_token(self) -> int:
        routers = (getattr(module, "top_k", None) for module in self.model.modules())
        if found := next((each for each in (*map(self.size, _PER_TOKEN), *routers) if type(each) is int), None):
            return found
        raise InputError("the config does not say to how many experts a token goes; add num_experts_per_tok")

    def _matrices_in(self, name: str, module: nn.Module, owner: nn.Module) -> Iterator[Matrix]:
        kind = type(module).__name__
        if isinstance(module, nn.Embedding) or re.search(r"Conv(Transpose)?\dd|Norm|Embedding", kind):
            return
        has_bias = isinstance(getattr(module, "bias", None), Tensor)
        for key, weight in module.named_parameters(recurse=False):
            if weight.dim() < 2 or re.search("bias|A_log", key) or 0 in weight.shape:
                continue
            is_router = bool(_ROUTES.fullmatch(name) or re.search("Router|Gate$", kind))
            is_linear = isinstance(module, nn.Linear) and "Grouped" not in kind
            if weight.dim() == 2 and key == "weight" and (is_linear or is_router or kind == "Conv1D"):
                is_transposed = kind == "Conv1D"
                n, k = weight.mT.shape if is_transposed else weight.shape
                yield Matrix(name, n, k, owner, has_bias, ROUTER * is_router, is_transposed)
            elif weight.dim() == 3 and "expert" in f"{name}{kind}".lower():
                is_transposed = self._holds_transposes(module)
                count, n, k = weight.mT.shape if is_transposed else weight.shape
                where = name if key == "weight" else f"{name}.{key}"
                yield Matrix(where, n, k, owner, False, EXPERTS, is_transposed, count)
            elif min(weight.shape[-2:]) >= _LEAST_SIDE:
                self.unread.append(f"{name}.{key}".removesuffix(".weight"))

    def _holds_transposes(self, experts: nn.Module) -> bool:
        if isinstance(declared := getattr(experts, "is_transposed", None), bool):
            return declared
        # The first of several matrices takes the hidden state, and the last gives it.
        shapes = [weight.shape[1:] for weight in experts.parameters(recurse=False) if weight.dim() == 3]
        return len(shapes) > 1 and (shapes[0][1], shapes[-1][0]) != (self.size("hidden_size"),) * 2


def _stacked(matrices: Iterator[Matrix]) -> list[Matrix]:
    """Experts that are a list of modules become one matrix with a count, like those that are one tensor."""
    found: dict[object, Matrix] = {}
    for matrix in matrices:
        if listed := _LISTED_EXPERT.fullmatch(matrix.name):
            matrix = matrix._replace(name=".".join(listed.groups()), role=EXPERTS, is_listed=True)
        same = found.get(matrix[:3])
        found[matrix[:3]] = same._replace(experts=same.experts + 1) if same else matrix
    return list(found.values())
