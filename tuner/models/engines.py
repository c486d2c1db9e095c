"""What serving engines do to a model's layers: split them between ranks, and fuse those with one input."""

import fnmatch
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aiter_gemm.core.elements import cdiv
from aiter_gemm.core.errors import InputError

from .layers import EXPERTS, HEAD, Layers, Matrix, label

SEPARATE, FUSED = "separate", "fused"
_VOCABULARY_MULTIPLE = 64  # Engines pad to this before they split.

# By the end of a layer's name. The first that fits says what a rank has: all of it, some of its rows, or some of K.
_WHOLE = re.compile(
    r".*\.((indexer|compressor)\..*|\w*_a_proj\w*|kv_proj|\w*latent_proj|per_layer_(input_gate|projection))"
)
_KEYS_OR_VALUES = re.compile(r".*\.(k_proj|v_proj|key|value|k|v|wk|wv)")
_PACKED_QKV = re.compile(r".*\.(qkv_proj|query_key_value|c_attn|Wqkv|wqkv|qkv|W_pack)")
_BY_ROWS = re.compile(
    r".*\.((q|g|b|gate|up|gate_up|dt|in|q_b|kv_b|f_b|g_b)_proj|in_proj_\w+|query|q|wq|w1|w3|wi(_\d)?|fc1|c_fc|fc_in"
    r"|dense_h_to_4h|input_linear|intermediate\.dense)"
)
_BY_DEPTH = re.compile(
    r".*\.((o|o_b|out|down|c|x)_proj|o|wo|w2|fc2|fc_out|dense_4h_to_h|output_linear|(output|\w*att\w*)\.dense)"
)
_FUSIONS = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("query", "key", "value"): "qkv_proj",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
    ("q_a_proj", "kv_a_proj_with_mqa"): "qkv_a_proj",
    ("q_a_proj", "kv_proj"): "qkv_a_proj",
    ("kv_proj", "gate_proj"): "kv_gate_proj",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("in_proj_b", "in_proj_a"): "in_proj_ba",
}


class Weight(NamedTuple):
    """One rank's part of a matrix. Experts are not yet split, as how they can be depends on their quantization."""

    matrix: Matrix  # A fused one has the name of its first part, by which the checkpoint says how it is quantized.
    label: str
    form: str = ""  # SEPARATE or FUSED, if it exists only where projections are so

    @property
    def stacks_gate_and_up(self) -> bool:
        return self.form == FUSED and not self.matrix.role and self.label.endswith("gate_up_proj")


def is_split_by_depth(matrix: Matrix) -> bool:
    return bool(_BY_DEPTH.fullmatch(matrix.name))


class Rank:
    def __init__(self, layers: Layers, tp: int) -> None:
        self._layers, self._tp = layers, tp
        self._plan = dict(getattr(layers.model, "tp_plan", None) or {})
        self.unsplit: list[str] = []  # layers of which nothing says whether engines split them

    def weights(self) -> Iterator[Weight]:
        if heads := self._layers.size("num_attention_heads"):
            self._share("num_attention_heads", heads)
        blocks: dict[str, list[Matrix]] = {}
        for matrix in self._layers.matrices:
            if matrix.role == HEAD:
                yield from self._head(matrix)
            else:
                blocks.setdefault(matrix.parent, []).append(matrix)
        for block in blocks.values():
            for weight in _with_fusions([self._split(matrix, block) for matrix in block]):
                yield weight
                matrix = weight.matrix
                if (
                    self._tp > 1 and matrix.bias and not matrix.role and is_split_by_depth(matrix)
                ):  # Only the first rank adds it.
                    yield weight._replace(matrix=matrix._replace(bias=False))

    def _head(self, head: Matrix) -> Iterator[Weight]:
        padded = cdiv(head.n, _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        for form, n in ({"": head.n} if padded == head.n else {SEPARATE: head.n, FUSED: padded}).items():
            yield Weight(head._replace(n=cdiv(n, self._tp)), label(head.name), form)

    def _share(self, what: str, size: int) -> int:
        if size % self._tp:
            raise InputError(f"--tp {self._tp} does not divide {what}, which is {size}")
        return size // self._tp

    def _heads_held(self, what: str, heads: int) -> int:
        """With more ranks than heads, several hold each head."""
        return 1 if self._tp % heads == 0 else self._share(what, heads)

    def _split(self, matrix: Matrix, block: Sequence[Matrix]) -> Matrix:
        name = matrix.name
        if self._tp == 1 or matrix.role or _WHOLE.fullmatch(name):
            return matrix
        # transformers' own plan is for the names that are not known here. It gathers what engines leave split.
        style = next((style for pattern, style in self._plan.items() if fnmatch.fnmatchcase(name, pattern)), "")
        is_by_rows = any(each.fullmatch(name) for each in (_KEYS_OR_VALUES, _PACKED_QKV, _BY_ROWS))
        if is_split_by_depth(matrix) or (not is_by_rows and style == "rowwise"):
            return matrix._replace(k=self._share(f"the inputs of {label(name)}", matrix.k))
        if is_by_rows or style == "colwise":
            return matrix._replace(n=self._rows_held(matrix, block))
        self.unsplit.append(name)
        return matrix

    def _rows_held(self, matrix: Matrix, block: Sequence[Matrix]) -> int:
        owner, heads = matrix.owner, self._layers.size("num_attention_heads")
        width = getattr(owner, "head_dim", None) or getattr(owner, "head_size", None)
        if width and _KEYS_OR_VALUES.fullmatch(matrix.name):
            # The keys count the heads, as values may have another width.
            keys = next((each for each in block if each.leaf in ("k_proj", "key", "k", "wk")), matrix)
            if keys.n % width == 0:
                return matrix.n // (keys.n // width) * self._heads_held("num_key_value_heads", keys.n // width)
        if width and heads and _PACKED_QKV.fullmatch(matrix.name):
            pairs, rest = divmod(matrix.n - heads * width, 2 * width)
            if pairs > 0 and not rest:
                return (heads // self._tp + 2 * self._heads_held("num_key_value_heads", pairs)) * width
        if matrix.leaf == "in_proj" and (groups := getattr(owner, "n_groups", None)):
            # Mamba-2 shares its B and C between heads, as attention shares keys.
            state = 2 * owner.ssm_state_size
            rest = self._share(f"the outputs of {label(matrix.name)} other than its groups'", matrix.n - groups * state)
            return rest + state * self._heads_held("n_groups", groups)
        return self._share(f"the outputs of {label(matrix.name)}", matrix.n)


def _with_fusions(block: Sequence[Matrix]) -> Iterator[Weight]:
    """The layers of one module, and what engines make of those that they fuse."""
    by_leaf = {matrix.leaf: matrix for matrix in block}
    if "k_proj" in by_leaf and getattr(block[0].owner, "v_proj", True) is None:
        by_leaf["v_proj"] = by_leaf["k_proj"]  # Where keys serve as values too, engines hold them twice.
    fused = []
    for leaves, name in _FUSIONS.items():
        parts = [by_leaf[leaf] for leaf in leaves if leaf in by_leaf]
        if len(parts) == len(leaves) and len({(part.k, part.role) for part in parts}) == 1:
            whole = parts[0]._replace(n=sum(part.n for part in parts), bias=any(part.bias for part in parts))
            fused.append((Weight(whole._replace(is_transposed=False), label(f"{whole.parent}.{name}"), FUSED), parts))
    taken = {part.name for part in itertools.chain.from_iterable(parts for _, parts in fused)}
    for matrix in block:
        weight = Weight(matrix, label(matrix.name))
        if matrix.name in taken:
            yield weight._replace(form=SEPARATE)
        elif matrix.is_transposed and matrix.role != EXPERTS:  # Engines hold every weight as [N, K].
            yield weight._replace(form=SEPARATE)
            yield weight._replace(matrix=matrix._replace(is_transposed=False), form=FUSED)
        else:
            yield weight
    yield from (weight for weight, _ in fused)
