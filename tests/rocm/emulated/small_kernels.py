"""Kernels of a few lines, with none of the package's code. If one is wrong, the fault is the emulator's or Triton's."""

import triton
import triton.language as tl


@triton.jit
def copy(x, y, size, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(y + at, tl.load(x + at, at < size), at < size)


@triton.jit
def divide(x, w, y, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(y + at, tl.div_rn(tl.load(x + at), tl.load(w + at)))


@triton.jit
def total(x, y, SIZE: tl.constexpr):
    rows, columns = tl.arange(0, 2), tl.arange(0, SIZE)
    tl.store(y + rows, tl.sum(tl.load(x + rows[:, None] * SIZE + columns[None, :]), 1))


@triton.jit
def count(counter, y):
    tl.store(y + tl.program_id(0), tl.atomic_add(counter, 1, sem="acq_rel"))


@triton.jit
def _matrix(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def product(x, w, y, K: tl.constexpr):
    a, b = tl.load(_matrix(x, 32, K)), tl.load(_matrix(w, K, 32))
    tl.store(_matrix(y, 32, 32), tl.dot(a, b, out_dtype=y.dtype.element_ty))


@triton.jit
def scaled_product(x, x_scales, w, w_scales, y, FORMAT: tl.constexpr, BYTES: tl.constexpr):
    a, b = tl.load(_matrix(x, 32, BYTES)), tl.load(_matrix(w, 32, 128)).T
    a_scales, b_scales = tl.load(_matrix(x_scales, 32, 8)), tl.load(_matrix(w_scales, 32, 8))
    tl.store(_matrix(y, 32, 32), tl.dot_scaled(a, a_scales, FORMAT, b, b_scales, "e2m1"))
