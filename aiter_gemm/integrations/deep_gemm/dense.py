"""DeepGEMM's dense products. A suffix says which of `a` and `b` come transposed: `nt` is `[M, K]` and `[N, K]`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.elements import FLOATS
from ...core.operands import Operands
from ...formats import blocks, shuffled
from ...ops.operation import Operation, operation
from ...ops.path import run
from .recipes import Block, blocks_for, recipe_text

Quantized = tuple[Tensor, Tensor]  # values and scales
Held = tuple[Tensor, int | None]  # values, and for fp4 the dimension along which they are paired
FP4_TYPES = (torch.int8, *([torch.float4_e2m1fn_x2] if hasattr(torch, "float4_e2m1fn_x2") else []))


def _plain(name: str, suffix: str, dtypes: tuple[torch.dtype, ...]) -> Operation[..., None]:
    def gemm(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "") -> None:
        """`d = c + A @ B.T`, summed in fp32 and rounded once. `compiled_dims` is ignored."""
        run(check, (a, b, None, None, None, None, None, d, c))

    def check(given: Any) -> Operands:
        a, b, d = given.x, given.w, given.out
        checks.require_tensors({"a": a, "b": b, "d": d}, {"c": given.addend})
        check_outputs(d, given.addend, 2, "[M, N]")
        checks.require_dtype("a", a, dtypes)
        checks.require_dtype("b", b, (a.dtype,), ", as a has")
        (x, _), (w, _), _ = _as_nt(("a", "b"), a, b, suffix, *d.shape)
        return shuffled.checked("b", given._replace(x=x, w=w, otype=d.dtype))

    return named(gemm, f"{name}_{suffix}")


def _quantized(suffix: str) -> Operation[..., None]:
    def gemm(
        a: Quantized, b: Quantized, d: Tensor, c: Tensor | None = None, recipe: tuple[int, int, int] | None = None,
        recipe_a: Block | None = None, recipe_b: Block | None = None, compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
    ) -> None:  # fmt: skip
        """`d = c + A @ B.T` for block-scaled fp8 or fp4, summed in fp32 and rounded once.

        Args:
            a, b: Pairs of values and scales. fp4 values are int8, two to a byte. Scales are fp32, or int32 for packed
                UE8M0, have any strides, and are transposed with their values.
            recipe: The rows of A and of B that share a scale, and the elements of K. The default is (1, 128, 128),
                or (1, 1, 128) if the scales of `b` are packed.
            recipe_a, recipe_b: Instead, each operand's rows and elements of K.
            compiled_dims, disable_ue8m0_cast: Ignored. Scales are always used as they are.
        """
        run(check, paired(a, b, d, c), (recipe, recipe_a, recipe_b))

    def check(given: Any, *recipes: Any) -> Operands:
        check_quantized(given, {}, {"c": given.addend})
        check_outputs(given.out, given.addend, 2, "[M, N]")
        m, n = given.out.shape
        (x, x_pairs), (w, w_pairs), k = _as_nt(("a[0]", "b[0]"), given.x, given.w, suffix, m, n)
        of_a, of_b = blocks_for(*recipes, is_b_packed=given.scale_b.dtype == torch.int32)
        return shuffled.checked("b[0]", given._replace(
            x=x, w=w, otype=given.out.dtype, recipe=recipe_text(of_a, of_b), x_pairs=x_pairs, w_pairs=w_pairs,
            scale_a=checked_scales("a[1]", given.scale_a, suffix[0] == "t", m, k, of_a),
            scale_b=checked_scales("b[1]", given.scale_b, suffix[1] == "n", n, k, of_b),
        ))  # fmt: skip

    return named(gemm, f"fp8_fp4_gemm_{suffix}")


def paired(a: Quantized, b: Quantized, d: Tensor, c: Tensor | None, layout: Tensor | None = None) -> tuple[Any, ...]:
    """The first fields of `Operands`."""
    if not (type(a) is type(b) is tuple and len(a) == len(b) == 2):
        checks.require_pair("a", a)
        checks.require_pair("b", b)
    return a[0], b[0], None, None, a[1], b[1], None, d, c, None, layout


def check_quantized(given: Any, required: dict[str, Any], optional: dict[str, Any]) -> None:
    """The two pairs and `d`, and that the other tensors are on their device."""
    a, b = given.x, given.w
    pairs = {"a[0]": a, "a[1]": given.scale_a, "b[0]": b, "b[1]": given.scale_b}
    checks.require_tensors({**pairs, "d": given.out, **required}, optional)
    checks.require_dtype("a[0]", a, (*checks.FP8_TYPES, *FP4_TYPES))
    formats = checks.FP8_TYPES if a.dtype in FP4_TYPES else (a.dtype,)
    checks.require_dtype("b[0]", b, (*formats, *FP4_TYPES), f", because a[0] has dtype {a.dtype}")


def named(gemm: Callable[..., None], name: str) -> Operation[..., None]:
    gemm.__name__ = gemm.__qualname__ = name
    return operation(gemm)


def check_outputs(d: Tensor, c: Tensor | None, rank: int, expected: str) -> None:
    checks.require_dtype("d", d, FLOATS)
    checks.require_rank("d", d, (rank,), expected)
    if c is not None:
        checks.require_dtype("c", c, (d.dtype,), ", as d has")
        checks.require_shape("c", c, tuple(d.shape), ", as d has")


def _as_nt(names: tuple[str, str], a: Tensor, b: Tensor, suffix: str, m: int, n: int) -> tuple[Held, Held, int]:
    """The operands as `[M, K]` and `[N, K]`, and K."""
    of_a = _readings(names[0], a, suffix[0] == "t", m, False)
    of_b = _readings(names[1], b, suffix[1] == "n", n, True)
    for x, k in of_a:
        for w, depth in of_b:
            if depth == k:
                return x, w, k
    if of_a:
        name, values, sizes = names[1], b, [f"N = {n}", f"K = {of_a[0][1]}"][:: -1 if suffix[1] == "n" else 1]
    else:
        name, values, sizes = names[0], a, [f"M = {m}", "K"][:: -1 if suffix[0] == "t" else 1]
    halved = ", with one of them halved for fp4" if values.dtype in FP4_TYPES else ""
    raise ValueError(f"{name} has shape {list(values.shape)}; expected [{', '.join(sizes)}]{halved}")


def _readings(name: str, values: Tensor, is_transposed: bool, rows: int, is_b: bool) -> list[tuple[Held, int]]:
    is_fp4 = values.dtype in FP4_TYPES
    if is_fp4 or is_transposed or not is_b:
        shuffled.refuse_marks({name: values}, "that only of an fp8 or 16-bit b of shape [N, K]")
    if values.dim() != 2:
        return []
    return readings_with(shuffled.transposed(values, values) if is_transposed else values, rows)


def readings_with(values: Tensor, rows: int) -> list[tuple[Held, int]]:
    """The ways in which the last two dimensions have that many rows, each with its K. Only empty fp4 can have two."""
    height, width = values.shape[-2:]
    if values.dtype not in FP4_TYPES:
        return [((values, None), width)] if height == rows else []
    forms = (1, height, 2 * width), (0, 2 * height, width)
    return [((values.view(torch.int8), pairs), k) for pairs, count, k in forms if count == rows]


def checked_scales(
    name: str, scales: Tensor, is_transposed: bool, rows: int, k: int, block: Block, groups: tuple[int, ...] = ()
) -> Tensor:
    """With K as their last dimension."""
    checks.require_rank(name, scales, (2 + len(groups),), "a matrix for each group" if groups else "a matrix")
    scales = scales.mT if is_transposed else scales
    shown = f"{name}.{'mT' if groups else 'T'}" if is_transposed else name
    blocks.require_scales(shown, scales, rows, k, block, groups)
    return scales


_SUFFIXES = ("nt", "nn", "tn", "tt")
bf16_gemm_nt, bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = (
    _plain("bf16_gemm", suffix, (torch.bfloat16,)) for suffix in _SUFFIXES
)
cublaslt_gemm_nt, cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = (
    _plain("cublaslt_gemm", suffix, (*FLOATS, *checks.FP8_TYPES)) for suffix in _SUFFIXES
)
fp8_fp4_gemm_nt, fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = map(_quantized, _SUFFIXES)
