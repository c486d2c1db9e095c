"""Two ways to spare the dense kernel the wait for a residual after its loop over K. `C` is a `config.Config`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.epilogue import load_residual
from . import wgmma


@gluon.jit
def load_residuals(
    epilogue: gl.tuple, m_start: gl.tensor, n_start: gl.tensor, M: gl.tensor, N: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    """A small tile's, for each strip of a slab."""
    m = m_start + gl.arange(0, 64, gl.SliceLayout(1, wgmma.strip_layout(C.strip)))[:, None]
    n = n_start + gl.arange(0, C.strip, gl.SliceLayout(0, wgmma.strip_layout(C.strip)))[None, :]
    strips = ()
    for at in gl.static_range(C.width // C.strip * C.holds_residual):
        strips += (load_residual(epilogue, m, n + at * C.strip, M, N),)  # type: ignore[assignment]
    return strips


@gluon.jit
def prefetch_residual(
    residual: gl.tuple, m_start: gl.tensor, n_start: gl.tensor, M: gl.tensor, N: gl.tensor, C: gl.constexpr
) -> None:
    """A large tile's, into L2, by the warp that has just fetched its last step. Any earlier, it might not stay there.

    `residual` is the matrix and its strides.
    """
    RUN: gl.constexpr = 512 // residual[0].dtype.element_ty.primitive_bitwidth
    RUNS: gl.constexpr = (C.width + RUN - 1) // RUN
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    for first in range(0, min(C.block_m, M - m_start) * RUNS, 32):
        m, n = m_start + (first + lanes) // RUNS, n_start + (first + lanes) % RUNS * RUN
        m, n = gl.minimum(m, M - 1), gl.minimum(n, N - 1)
        address = residual[0] + m.to(gl.int64) * residual[1] + n.to(gl.int64) * residual[2]
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], gl.int32, False, 1)
