"""Device code for the step from a tile's sums to the output."""

import triton
import triton.language as tl


@triton.jit
def load_factor(
    scale: tl.tensor, index: tl.tensor, size: tl.tensor, stride: tl.tensor, SCALING: tl.constexpr
) -> tl.tensor:
    """A per-tensor scale, or row scales in the shape of `index`. Block scales are applied within the loop over K.

    A kernel that has registers to spare calls this before its loop, which then hides the load's latency.
    """
    if scale is None or SCALING is not None:
        factor = 1.0
    elif stride is None:
        factor = tl.load(scale)
    else:
        factor = tl.load(scale + index.to(tl.int64) * stride, mask=index < size, other=0.0)
    return factor


@triton.jit
def unrounded_result(
    sums: tl.tensor, batch: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor,
    added: tl.tensor, factors: tl.tuple, strides: tl.tuple, factor_ab: tl.tensor, factor_c: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Scales, and adds the bias or addend. `m` and `n` are indices that broadcast to the tile."""
    result = sums.to(tl.float32) * factor_ab
    if factors is not None:
        result *= factors[0]
    if added is not None:
        added += n.to(tl.int64) * strides.added_n
        if strides.added_m is None:
            result += tl.load(added, mask=n < N, other=0.0).to(tl.float32)
        else:
            if strides.added_batch is not None:
                added += batch * strides.added_batch
            addend = tl.load(added + m.to(tl.int64) * strides.added_m, mask=(m < M) & (n < N), other=0.0).to(tl.float32)
            result += addend if factors is None else addend * factors[1]
    return result * factor_c


@triton.jit
def store_result(
    sums: tl.tensor, batch: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor,
    y: tl.tensor, added: tl.tensor, factors: tl.tuple, strides: tl.tuple,
    factor_ab: tl.tensor, factor_c: tl.tensor, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds once, saturating at `LIMIT` if there is one."""
    result = unrounded_result(sums, batch, m, n, M, N, added, factors, strides, factor_ab, factor_c)
    if LIMIT is not None:
        # Comparisons are false for NaN, which therefore passes through.
        result = tl.where(result > LIMIT, LIMIT, tl.where(result < -LIMIT, -LIMIT, result))
    if strides.y_batch is not None:
        y += batch * strides.y_batch
    y += m.to(tl.int64) * strides.y_m + n.to(tl.int64) * strides.y_n
    tl.store(y, result.to(y.dtype.element_ty), mask=(m < M) & (n < N))
