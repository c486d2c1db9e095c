"""Shapes from the keys of torch's TunableOp, in lower case. They are column-major, as in `blas`."""

import re

from ..core.problem import Problem
from . import blas, cells
from .rows import Shape

_TYPES = {
    "float": "fp32", "tf32": "fp32", "half": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3fn",
    "float8_e4m3fnuz": "e4m3fnuz", "float8_e5m2": "e5m2", "float8_e5m2fnuz": "e5m2fnuz",
}  # fmt: skip
_SIZE = r"(?:\d+|\*)"
_TYPE = r"[a-z0-9]+(?:_e\dm\d[a-z]*)?(?:_x2)?"
_KEY = re.compile(
    r"(?P<op>scaledgemm|gemm|gemmandbias|gemmstridedbatched)tunableop_(?P<types>\S{1,99}?)_(?P<ops>[nt]{2})\W+"
    rf"(?P=ops)_(?P<m>{_SIZE})_(?P<n>{_SIZE})_(?P<k>{_SIZE})(_b_(?P<batch>{_SIZE}))?"
    rf"(_ld_(?P<lda>{_SIZE})_(?P<ldb>{_SIZE})_{_SIZE})?(?P<rest>[\w*]*)",
    re.ASCII,
)
# An activation, the result's scale and the way of summing leave a table's key as it is.
_REST = re.compile(
    r"(_compute_bf16x9_r)?(_act_[a-z]+)?(_rw_(?P<rowwise>[01]))?"
    rf"(_a_(?P<a>{_TYPE})_b_(?P<b>{_TYPE})_c_(?P<c>{_TYPE})_as_(?P<a_scale>{_TYPE})_bs_{_TYPE}"
    r"_ast_(?P<a_scaling>\d+)_bst_(?P<b_scaling>\d+)_dscale_[01]_fast_[01])?"
    r"(_bias_(?P<bias>none|float|half|bfloat16))?(?P<swizzle>_swz_[a-z0-9]+_\w+)?",
    re.ASCII,
)
# By the numbers of torch's ScalingType.
_SCALINGS = {"0": "tensor", "1": "row", "3": "1x32", "4": "1x128", "5": "128x128"}


def from_key(entry: str) -> Shape:
    found = _KEY.match(entry)
    if found is None:
        raise ValueError("expected an operation and its sizes, as in GemmTunableOp_Half_TN,tn_128_4_64")
    if (rest := _REST.fullmatch(found["rest"])) is None:
        raise ValueError(f"the key ends in {found['rest'][:80]!r}, which is cut short or unknown")
    sizes = found["n"], found["m"], found["k"], found["batch"] or "1"
    if "*" in sizes:
        raise ValueError("a size is *, which stands for any")
    m, n, k, batch = (cells.integer(size, ",", 0) for size in sizes)
    names = rest.group("a", "b", "c") if rest["a"] else re.split(r"_(?!e\dm\d|x2)", found["types"])
    types = [blas.named(name, _TYPES) for name in names]
    is_scaled = found["op"] == "scaledgemm"
    if len(types) != (3 if is_scaled else 1):
        raise ValueError(f"expected {'three types' if is_scaled else 'one type'} in the operation's name")
    wdtype, dtype, outdtype = types if is_scaled else types * 3
    recipe = _recipe(rest) if is_scaled else "none"
    problem = Problem(
        m, n, k, dtype, wdtype, outdtype,
        bias=rest["bias"] != "none" if rest["bias"] else found["op"] == "gemmandbias",
        scale=recipe, tf32=found["types"] == "tf32", batch=batch,
        s_major="mn" if recipe.startswith("1x128/") else "k",  # torch takes these scales in no other layout
    )  # fmt: skip
    lda, ldb = (int((found[name] or "*").replace("*", "0")) for name in ("lda", "ldb"))
    return blas.laid_out(problem, found["ops"], lda, ldb)


def _recipe(rest: re.Match[str]) -> str:
    if not rest["a"]:
        # ROCm's key has no scaling type, but only MX scales are swizzled.
        return "row" if rest["rowwise"] == "1" else "1x32/1x32/ue8m0" if rest["swizzle"] else "tensor"
    weights, inputs = (blas.named(rest[name], _SCALINGS) for name in ("a_scaling", "b_scaling"))
    if "x" in inputs and "x" in weights:
        return f"{inputs}/{weights}" + "/ue8m0" * ("e8m0" in rest["a_scale"])
    if inputs != weights:
        raise ValueError(f"tables have no scaling {inputs}/{weights}")
    return inputs
