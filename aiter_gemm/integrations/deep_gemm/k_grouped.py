"""DeepGEMM's weight gradients: K is cut into groups, and each has its own result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.call import FLAT_MULTIPLE
from ...core.operands import Groups, Operands
from ...core.problem import K_GROUPED
from ...core.wording import counted
from ...formats import shuffled
from ...ops.operation import Operation
from ...ops.path import run
from .alignment import get_mk_alignment_for_contiguous_layout
from .dense import Quantized, check_outputs, check_quantized, named, paired
from .lengths import checked_lengths, columns_for, either
from .recipes import recipe_text, sizes_of


def _plain(suffix: str) -> Operation[..., None]:
    def gemm(
        a: Tensor, b: Tensor, d: Tensor, ks: Sequence[int] | None = None, ks_tensor: Tensor | None = None,
        c: Tensor | None = None, compiled_dims: str = "", use_psum_layout: bool = False,
        *, ks_cpu: Sequence[int] | None = None, grouped_layout: Tensor | None = None,
    ) -> None:  # fmt: skip
        """`d[g] = c[g] + A[part].T @ B[part]`, where `part` is the `ks[g]` elements of K that belong to `g`.

        Args:
            a, b: For `tn`, `[K, M]` and `[K, N]`. For `nt`, the groups' `[M, ks[g]]` and `[N, ks[g]]` end to end.
            d, c: `[G, M, N]`. `c` may be `d`, or None for zeros.
            ks, ks_tensor: The lengths, on the host and as int32 on the device. Also `ks_cpu` and `grouped_layout`.
            use_psum_layout: For `tn`. The device's copy holds where each group ends, and the next starts on the
                alignment. `ks` may then be None.
            compiled_dims: Ignored.
        """
        given = Operands(a, b, out=d, addend=c, layout=either("ks_tensor", ks_tensor, grouped_layout))
        run(check, given, _flags(either("ks", ks, ks_cpu), use_psum_layout))

    def check(given: Any, ks: Any, alignment: int) -> Operands:
        a, b = given.x, given.w
        checks.require_tensors({"a": a, "b": b, "d": given.out, "ks_tensor": given.layout}, {"c": given.addend})
        checks.require_dtype("a", a, (torch.bfloat16,))
        checks.require_dtype("b", b, (a.dtype,), ", as a has")
        return _operands(("a", "b"), given, checked_lengths(ks, given.layout, bool(alignment)), suffix, alignment)

    return named(gemm, f"k_grouped_bf16_gemm_{suffix}_contiguous")


def _quantized(suffix: str) -> Operation[..., None]:
    def gemm(
        a: Quantized, b: Quantized, d: Tensor, ks: Sequence[int] | None = None, ks_tensor: Tensor | None = None,
        c: Tensor | None = None, recipe: tuple[int, int, int] = (1, 1, 128), compiled_dims: str = "",
        use_psum_layout: bool = False, *, ks_cpu: Sequence[int] | None = None, grouped_layout: Tensor | None = None,
    ) -> None:  # fmt: skip
        """As `k_grouped_bf16_gemm_tn_contiguous`, for pairs of fp8 values and `per_channel_cast_to_fp8`'s scales.

        Those are `[S, M]` and `[S, N]`, or for `nt` their transposes, in fp32 or packed. Each group starts a new one.
        """
        given = paired(a, b, d, c, either("ks_tensor", ks_tensor, grouped_layout))
        run(check, given, (recipe, *_flags(either("ks", ks, ks_cpu), use_psum_layout)))

    def check(given: Any, recipe: Any, ks: Any, alignment: int) -> Operands:
        d, scale_a, scale_b = given.out, given.scale_a, given.scale_b
        check_quantized(given, {"ks_tensor": given.layout}, {"c": given.addend})
        checks.require_dtype("a[0]", given.x, checks.FP8_TYPES)
        checks.require_dtype("b[0]", given.w, (given.x.dtype,), ", as a[0] has")
        checks.require_dtype("a[1]", scale_a, (*checks.SCALE_TYPES, torch.int32))
        checks.require_dtype("b[1]", scale_b, (scale_a.dtype,), ", as a[1] has")
        a_rows, b_rows, depth = sizes_of("recipe", recipe, (3,))
        if (a_rows, b_rows) != (1, 1):
            raise ValueError(f"recipe is {recipe!r}; expected (1, 1, gran_k), a scale for each row of A and of B")
        lengths = checked_lengths(ks, given.layout, bool(alignment))
        operands = _operands(("a[0]", "b[0]"), given, lengths, suffix, alignment)
        checks.require_rank("a[1]", scale_a, (2,), "a matrix")
        span = depth * (4 if scale_a.dtype == torch.int32 else 1)
        columns = scale_a.shape[0] if alignment else columns_for(lengths, span)
        if alignment:
            _check_columns(columns, span, lengths, given.x.shape[0], d.shape[0], alignment)
        for name, scales, rows in (("a[1]", scale_a, d.shape[1]), ("b[1]", scale_b, d.shape[2])):
            checks.require_shape(name, scales, (columns, rows) if suffix == "tn" else (rows, columns), ", for these ks")
        if suffix == "tn":
            scale_a, scale_b = scale_a.t(), scale_b.t()
        return operands._replace(scale_a=scale_a, scale_b=scale_b, recipe=recipe_text((1, depth), (1, depth)))

    return named(gemm, f"k_grouped_fp8_gemm_{suffix}_contiguous")


def _check_columns(columns: int, span: int, ks: list[int], k: int, groups: int, alignment: int) -> None:
    """Only the device knows where the groups end, but the host's lengths are within one alignment of theirs."""
    slack = alignment - 1
    least, most = columns_for([max(each - slack, min(each, 1)) for each in ks], span), k // span + groups
    if columns < least or columns > most:
        raise ValueError(
            f"a[1] has {counted(columns, 'row')}; expected {least} to {most}, for these groups and this recipe"
        )


def _flags(ks: Any, holds_ends: bool) -> tuple[Any, int]:
    return tuple(ks) if isinstance(ks, list) else ks, get_mk_alignment_for_contiguous_layout() if holds_ends else 0


def _operands(names: tuple[str, str], given: Any, ks: list[int], suffix: str, alignment: int) -> Operands:
    values, holds_ends = {names[0]: given.x, names[1]: given.w}, bool(alignment)
    d, c, layout = given.out, given.addend, given.layout
    check_outputs(d, c, 3, "[G, M, N]")
    if d.shape[0] == 0:
        raise ValueError("d has no groups; expected at least one")
    checks.require_shape("ks_tensor", layout, (d.shape[0],), ", one for each group of d")
    shuffled.refuse_marks(values, "plain values in a grouped product")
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
        arranged.append(shuffled.transposed(each, each) if suffix == "tn" else each.view(-1))
    if k is not None and sum(ks) > k:
        raise ValueError(f"ks is {ks}; expected a sum of at most K = {k}")
    groups = Groups(K_GROUPED, 0, alignment)
    return given._replace(x=arranged[0], w=arranged[1], otype=d.dtype, groups=groups)


k_grouped_bf16_gemm_tn_contiguous, k_grouped_bf16_gemm_nt_contiguous = map(_plain, ("tn", "nt"))
k_grouped_fp8_gemm_tn_contiguous, k_grouped_fp8_gemm_nt_contiguous = map(_quantized, ("tn", "nt"))
