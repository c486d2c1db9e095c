"""DeepGEMM's weight gradients: K is cut into groups, and each has its own result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.call import FLAT_MULTIPLE
from ...core.operands import Groups, Operands
from ...core.problem import K_GROUPED
from ...ops import checks
from ...ops.product import Operation
from .alignment import get_mk_alignment_for_contiguous_layout
from .dense import Quantized, check_outputs, check_quantized, named
from .lengths import checked_lengths, columns_for, either
from .recipes import recipe_text, sizes_of


def _plain(suffix: str) -> Operation[..., None]:
    def gemm(
        a: Tensor, b: Tensor, d: Tensor, ks: Sequence[int] | None = None, ks_tensor: Tensor | None = None,
        c: Tensor | None = None, compiled_dims: str = "", use_psum_layout: bool = False,
        *, ks_cpu: Sequence[int] | None = None, grouped_layout: Tensor | None = None,
    ) -> Operands:  # fmt: skip
        """`d[g] = c[g] + A[part].T @ B[part]`, where `part` is the `ks[g]` elements of K that belong to `g`.

        Args:
            a, b: For `tn`, `[K, M]` and `[K, N]`. For `nt`, the groups' `[M, ks[g]]` and `[N, ks[g]]` end to end.
            d, c: `[G, M, N]`. `c` may be `d`, or None for zeros.
            ks, ks_tensor: The lengths, on the host and as int32 on the device. Also `ks_cpu` and `grouped_layout`.
            use_psum_layout: For `tn`. The device's copy holds where each group ends, and the next starts on the
                alignment. `ks` may then be None.
            compiled_dims: Ignored.
        """
        layout = either("ks_tensor", ks_tensor, grouped_layout)
        checks.require_tensors({"a": a, "b": b, "d": d, "ks_tensor": layout}, {"c": c})
        checks.require_dtype("a", a, (torch.bfloat16,))
        checks.require_dtype("b", b, (a.dtype,), ", as a has")
        lengths = checked_lengths(either("ks", ks, ks_cpu), layout, use_psum_layout)
        return _operands({"a": a, "b": b}, d, c, lengths, layout, suffix, use_psum_layout)

    return named(gemm, f"k_grouped_bf16_gemm_{suffix}_contiguous")


def _quantized(suffix: str) -> Operation[..., None]:
    def gemm(
        a: Quantized, b: Quantized, d: Tensor, ks: Sequence[int] | None = None, ks_tensor: Tensor | None = None,
        c: Tensor | None = None, recipe: tuple[int, int, int] = (1, 1, 128), compiled_dims: str = "",
        use_psum_layout: bool = False, *, ks_cpu: Sequence[int] | None = None, grouped_layout: Tensor | None = None,
    ) -> Operands:  # fmt: skip
        """As `k_grouped_bf16_gemm_tn_contiguous`, for pairs of fp8 values and `per_channel_cast_to_fp8`'s scales.

        Those are `[S, M]` and `[S, N]`, or for `nt` their transposes, in fp32 or packed. Each group starts a new one.
        """
        layout = either("ks_tensor", ks_tensor, grouped_layout)
        check_quantized(a, b, {"d": d, "ks_tensor": layout}, {"c": c})
        checks.require_dtype("a[0]", a[0], checks.FP8_TYPES)
        checks.require_dtype("b[0]", b[0], (a[0].dtype,), ", as a[0] has")
        checks.require_dtype("a[1]", a[1], (torch.float32, torch.int32))
        checks.require_dtype("b[1]", b[1], (a[1].dtype,), ", as a[1] has")
        a_rows, b_rows, depth = sizes_of("recipe", recipe, (3,))
        if (a_rows, b_rows) != (1, 1):
            raise ValueError(f"recipe is {recipe!r}; expected (1, 1, gran_k), a scale for each row of A and of B")
        lengths = checked_lengths(either("ks", ks, ks_cpu), layout, use_psum_layout)
        plain = _operands({"a[0]": a[0], "b[0]": b[0]}, d, c, lengths, layout, suffix, use_psum_layout)
        checks.require_rank("a[1]", a[1], (2,), "a matrix")
        span = depth * (4 if a[1].dtype == torch.int32 else 1)
        columns = a[1].shape[0] if use_psum_layout else columns_for(lengths, span)
        if plain.groups is not None and plain.groups.alignment:
            _check_columns(columns, span, lengths, a[0].shape[0], d.shape[0], plain.groups.alignment)
        for name, scales, rows in (("a[1]", a[1], d.shape[1]), ("b[1]", b[1], d.shape[2])):
            checks.require_shape(name, scales, (columns, rows) if suffix == "tn" else (rows, columns), ", for these ks")
        scale_a, scale_b = (a[1].t(), b[1].t()) if suffix == "tn" else (a[1], b[1])
        return Operands(
            plain.x, plain.w, None, d.dtype, scale_a, scale_b, out=d, addend=c,
            recipe=recipe_text((1, depth), (1, depth)), groups=plain.groups,
        )  # fmt: skip

    return named(gemm, f"k_grouped_fp8_gemm_{suffix}_contiguous")


def _check_columns(columns: int, span: int, ks: list[int], k: int, groups: int, alignment: int) -> None:
    """Only the device knows where the groups end, but the host's lengths are within one alignment of theirs."""
    slack = alignment - 1
    least, most = columns_for([max(each - slack, min(each, 1)) for each in ks], span), k // span + groups
    if columns < least or columns > most:
        raise ValueError(f"a[1] has {columns} rows; expected {least} to {most}, for these groups and this recipe")


def _operands(
    values: dict[str, Tensor], d: Tensor, c: Tensor | None, ks: list[int], layout: Any, suffix: str, holds_ends: bool
) -> Operands:
    check_outputs(d, c, 3, "[G, M, N]")
    if d.shape[0] == 0:
        raise ValueError("d has no groups; expected at least one")
    checks.require_shape("ks_tensor", layout, (d.shape[0],), ", one for each group of d")
    checks.refuse_shuffled(values)
    if suffix == "nt" and holds_ends:
        raise ValueError("use_psum_layout is set; expected that only with tn, as the matrices of nt have no gaps")
    if suffix == "nt" and any(k % FLAT_MULTIPLE for k in ks):
        raise ValueError(f"ks is {ks}; expected multiples of {FLAT_MULTIPLE} for nt")
    k, why = None if holds_ends else sum(ks), f", for d of shape {list(d.shape)}{'' if holds_ends else ' and these ks'}"
    arranged = []
    for (name, each), rows in zip(values.items(), d.shape[1:], strict=False):
        if suffix == "tn":
            checks.require_rank(name, each, (2,), "[K, M] for a, and [K, N] for b")
            k = each.shape[0] if k is None else k
            checks.require_shape(name, each, (k, rows), why)
        elif each.numel() != sum(ks) * rows or not each.is_contiguous():
            raise ValueError(
                f"{name} has shape {list(each.shape)} and strides {each.stride()}; "
                f"expected {sum(ks) * rows} contiguous elements{why}"
            )
        arranged.append(checks.swapped(each, each) if suffix == "tn" else each.view(-1))
    if k is not None and sum(ks) > k:
        raise ValueError(f"ks is {ks}; expected a sum of at most K = {k}")
    groups = Groups(K_GROUPED, layout, 0, get_mk_alignment_for_contiguous_layout() if holds_ends else 0)
    return Operands(arranged[0], arranged[1], None, d.dtype, out=d, addend=c, groups=groups)


k_grouped_bf16_gemm_tn_contiguous, k_grouped_bf16_gemm_nt_contiguous = map(_plain, ("tn", "nt"))
k_grouped_fp8_gemm_tn_contiguous, k_grouped_fp8_gemm_nt_contiguous = map(_quantized, ("tn", "nt"))
