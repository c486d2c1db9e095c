"""DeepGEMM's products in which each row of A belongs to a group, and each group has its own B."""

from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.operands import Groups, Operands
from ...core.problem import BY_ENDS, BY_IDS, MASKED
from ...formats import shuffled
from ...ops.operation import Operation, operation
from ...ops.path import run
from .alignment import get_mk_alignment_for_contiguous_layout
from .dense import FP4_TYPES, Quantized, check_outputs, check_quantized, checked_scales, named, paired, readings_with
from .recipes import Block, blocks_for, recipe_text

_BY_IDS = Groups(BY_IDS)


def _plain_contiguous(suffix: str) -> Operation[..., None]:
    def gemm(
        a: Tensor, b: Tensor, d: Tensor, grouped_layout: Tensor, compiled_dims: str = "", use_psum_layout: bool = False,
        ensure_zero_padding: bool = True, expected_m_for_psum_layout: int | None = None,
    ) -> None:  # fmt: skip
        """`d[i] = a[i] @ B[g].T` for each row `i` of a group `g`, and zeros for padding, whatever `a` holds there.

        Args:
            a, b, d: `[M, K]`; `[G, N, K]`, or `[G, K, N]` for `nn`; and `[M, N]`.
            grouped_layout: int32. Each row's group, or -1 for padding.
            use_psum_layout: Instead it holds the row at which each group ends, and the next starts on the alignment.
                Rows beyond the last group's padding are left as they are.
            expected_m_for_psum_layout: About how many rows a group has. It affects only speed.
            compiled_dims, ensure_zero_padding: Ignored.
        """
        groups = _contiguous(use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout)
        run(_plain, Operands(a, b, out=d, layout=grouped_layout), (groups, suffix == "nn"))

    return named(gemm, f"m_grouped_bf16_gemm_{suffix}_contiguous")


def _quantized_contiguous(suffix: str) -> Operation[..., None]:
    def gemm(
        a: Quantized, b: Quantized, d: Tensor, grouped_layout: Tensor, recipe: tuple[int, int, int] | None = None,
        recipe_a: Block | None = None, recipe_b: Block | None = None, compiled_dims: str = "",
        disable_ue8m0_cast: bool = False, use_psum_layout: bool = False, ensure_zero_padding: bool = True,
        expected_m_for_psum_layout: int | None = None,
    ) -> None:  # fmt: skip
        """As `m_grouped_bf16_gemm_nt_contiguous`, with the pairs and recipes of `fp8_fp4_gemm_nt`."""
        groups = _contiguous(use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout)
        run(_quantized, paired(a, b, d, None, grouped_layout), (groups, suffix == "nn", recipe, recipe_a, recipe_b))

    return named(gemm, f"m_grouped_fp8_fp4_gemm_{suffix}_contiguous")


@operation
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = ""
) -> None:
    """`d[g, i] = a[g, i] @ b[g].T` for `i < masked_m[g]`. Later rows are left as they are.

    Only the device reads `masked_m`, so a captured graph stays right as it changes. `expected_m` affects only speed.
    """
    run(_plain, Operands(a, b, out=d, layout=masked_m), (_masked(expected_m), False))


@operation
def m_grouped_fp8_fp4_gemm_nt_masked(
    a: Quantized, b: Quantized, d: Tensor, masked_m: Tensor, expected_m: int,
    recipe: tuple[int, int, int] | None = None, recipe_a: Block | None = None, recipe_b: Block | None = None,
    compiled_dims: str = "", disable_ue8m0_cast: bool = False,
) -> None:  # fmt: skip
    """As `m_grouped_bf16_gemm_nt_masked`, with the pairs and recipes of `fp8_fp4_gemm_nt`."""
    run(_quantized, paired(a, b, d, None, masked_m), (_masked(expected_m), False, recipe, recipe_a, recipe_b))


def _contiguous(use_psum_layout: bool, zero_padding: Any, expected_m: int | None) -> Groups:
    if expected_m is None and type(zero_padding) is int and zero_padding > 1:
        expected_m = zero_padding  # The hint had this position before there was an `ensure_zero_padding`.
    if expected_m is not None:
        if not use_psum_layout:
            raise ValueError(f"expected_m_for_psum_layout is {expected_m!r}; expected None without use_psum_layout")
        expected_m = checks.positive("expected_m_for_psum_layout", expected_m)
    if use_psum_layout:
        return Groups(BY_ENDS, 0 if expected_m is None else expected_m, get_mk_alignment_for_contiguous_layout())
    return _BY_IDS


def _masked(expected_m: int) -> Groups:
    return Groups(MASKED, checks.positive("expected_m", expected_m))


def _layout_name(groups: Groups) -> str:
    return "masked_m" if groups.op == MASKED else "grouped_layout"


def _plain(given: Any, groups: Groups, is_transposed: bool) -> Operands:
    checks.require_tensors({"a": given.x, "b": given.w, "d": given.out, _layout_name(groups): given.layout})
    checks.require_dtype("a", given.x, (torch.bfloat16,))
    checks.require_dtype("b", given.w, (given.x.dtype,), ", as a has")
    w, _, _ = _check_shapes(("a", "b"), given, groups, is_transposed)
    return given._replace(w=w, otype=given.out.dtype, groups=groups)


def _quantized(given: Any, groups: Groups, is_transposed: bool, *recipes: Any) -> Operands:
    check_quantized(given, {_layout_name(groups): given.layout}, {})
    w, w_pairs, k = _check_shapes(("a[0]", "b[0]"), given, groups, is_transposed)
    of_a, of_b = blocks_for(*recipes, is_b_packed=given.scale_b.dtype == torch.int32)
    d, is_fp4 = given.out, given.x.dtype in FP4_TYPES
    return given._replace(
        x=given.x.view(torch.int8) if is_fp4 else given.x, w=w, otype=d.dtype,
        scale_a=checked_scales("a[1]", given.scale_a, False, d.shape[-2], k, of_a, tuple(d.shape[:-2])),
        scale_b=checked_scales("b[1]", given.scale_b, is_transposed, d.shape[-1], k, of_b, (w.shape[0],)),
        recipe=recipe_text(of_a, of_b), x_pairs=1 if is_fp4 else None, w_pairs=w_pairs, groups=groups,
    )  # fmt: skip


def _check_shapes(
    names: tuple[str, str], given: Any, groups: Groups, is_transposed: bool
) -> tuple[Tensor, int | None, int]:
    """The weights as `[G, N, K]`, the dimension of a matrix along which their fp4 values are paired, and K."""
    a, b, d = given.x, given.w, given.out
    rank, leading = (3, "G, M") if groups.op == MASKED else (2, "M")
    check_outputs(d, None, rank, f"[{leading}, N]")
    checks.require_rank(names[0], a, (rank,), f"[{leading}, K]")
    checks.require_shape(names[0], a, (*d.shape[:-1], a.shape[-1]), f", for d of shape {list(d.shape)}")
    checks.require_rank(names[1], b, (3,), "[G, K, N]" if is_transposed else "[G, N, K]")
    shuffled.refuse_marks({names[0]: a, names[1]: b}, "plain values in a grouped product")
    count = d.shape[0] if groups.op == MASKED else b.shape[0]
    if count == 0:
        raise ValueError(f"{'d' if groups.op == MASKED else names[1]} has no groups; expected at least one")
    name, length = _layout_name(groups), d.shape[0] if groups.op == BY_IDS else count
    checks.require_dtype(name, given.layout, (torch.int32,))
    checks.require_shape(name, given.layout, (length,), f", one for each {'row' if groups.op == BY_IDS else 'group'}")
    n, k = d.shape[-1], a.shape[-1] * (2 if a.dtype in FP4_TYPES else 1)
    for (w, pairs), depth in readings_with(shuffled.transposed(b, b) if is_transposed else b, n):
        if w.shape[0] == count and depth == k:
            return w, pairs, k
    sizes = ", ".join([f"N = {n}", f"K = {k}"][:: -1 if is_transposed else 1])
    halved = ", with N or K halved for fp4" if b.dtype in FP4_TYPES else ""
    raise ValueError(f"{names[1]} has shape {list(b.shape)}; expected [G = {count}, {sizes}]{halved}")


m_grouped_bf16_gemm_nt_contiguous, m_grouped_bf16_gemm_nn_contiguous = map(_plain_contiguous, ("nt", "nn"))
m_grouped_fp8_fp4_gemm_nt_contiguous, m_grouped_fp8_fp4_gemm_nn_contiguous = map(_quantized_contiguous, ("nt", "nn"))
