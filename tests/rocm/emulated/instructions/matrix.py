"""MFMA and WMMA: D = A B + C, with each matrix spread over a wave's lanes.

The products are summed in fp64 and rounded once. A card's sums are a little less exact.
"""

import numpy as np

from .numbers import decoded
from .registry import implements

_FORMATS = {0: "fp8", 4: "fp4"}  # by cbsz for A and by blgp for B


def _factor(wave, operand, kind, size):
    """A, or B's transpose. Lane `i + size * g` holds the g-th run of K in row i."""
    values = decoded(wave.bytes_of(operand), kind, wave.arch)
    # A lane's 32 values of fp8 are two runs of 16, half of K apart.
    runs = 2 if kind == "fp8" and values.shape[1] == 32 else 1
    return values.reshape(wave.lanes // size, size, runs, -1).transpose(1, 2, 0, 3).reshape(size, -1)


def _accumulate(wave, instruction, product, run):
    """Lane `j + size * g` holds column j. The groups g take the rows in turn, `run` at a time."""
    result, _, _, addend = instruction.operands[:4]
    size = product.shape[1]
    sums = product.reshape(-1, wave.lanes // size, run, size).transpose(0, 2, 1, 3).reshape(-1, wave.lanes)
    if "_i32_" in instruction.name:
        words = (sums.astype(np.int64) + wave.read(addend)).astype(np.uint32)
    else:
        words = (sums + wave.read(addend).view(np.float32)).astype(np.float32)
    wave.write(result, words, lanes=True)  # Matrix instructions ignore EXEC.


@implements(r"v_mfma_[fi]32_(16|32)x\1x\d+_?(f32|f16|bf16|i8|fp8)(?:_fp8|_1k)?")
def mfma(wave, instruction, size, kind):
    """Where the result has several blocks, each group of lanes holds factors of its own, not a run of K."""
    if instruction.modifiers:
        raise NotImplementedError("broadcasts between lanes")
    size = int(size)
    blocks = instruction.operands[0].count * 64 // size**2
    a, b = (_factor(wave, each, kind, size).reshape(size, blocks, -1) for each in instruction.operands[1:3])
    _accumulate(wave, instruction, (a.transpose(1, 0, 2) @ b.transpose(1, 2, 0)).reshape(-1, size), 4)


@implements(r"v_mfma_(scale_)?f32_(16|32)x\2x\d+_f8f6f4")
def mfma_of_any_format(wave, instruction, is_scaled, size):
    """Lane `i + size * g` has the scale of row i's g-th 32 values, in the byte that op_sel_hi and op_sel name."""
    factors = []
    for side, field in enumerate(("cbsz", "blgp")):
        values = _factor(wave, instruction.operands[1 + side], _FORMATS[instruction.modifiers.get(field, 0)], int(size))
        if is_scaled:
            source = instruction.operands[4 + side]
            if source.kind != "vector":
                raise NotImplementedError("a scale that is not in a vector register")
            byte = instruction.bit("op_sel", side) + 2 * instruction.bit("op_sel_hi", side)
            exponents = wave.bytes_of(source)[:, byte].reshape(-1, int(size)).T
            values = values * np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127.0)).repeat(32, 1)
        factors.append(values)
    _accumulate(wave, instruction, factors[0] @ factors[1].T, 4)


@implements(r"v_wmma_[fi]32_16x16x16_(f16|bf16|iu8|fp8)(?:_fp8)?")
def wmma(wave, instruction, kind):
    """On gfx11 a lane holds a whole row, and both halves of the wave must hold the same.

    On gfx12 the halves share K. How they do has no bearing on the sums, as it is the same for A and B.
    """
    if instruction.modifiers.keys() - ({"neg_lo"} if kind == "iu8" else set()):
        raise NotImplementedError("negation and clamping")
    kinds = [("i8" if instruction.bit("neg_lo", side) else "u8") if kind == "iu8" else kind for side in (0, 1)]
    a, b = (_factor(wave, each, its, 16) for each, its in zip(instruction.operands[1:3], kinds, strict=True))
    if wave.arch.startswith("gfx12"):
        return _accumulate(wave, instruction, a @ b.T, 8)
    # Each half computes its own rows of the result, from its own copy.
    product = np.empty((16, 16))
    product[0::2], product[1::2] = a[0::2, :16] @ b[:, :16].T, a[1::2, 16:] @ b[:, 16:].T
    return _accumulate(wave, instruction, product, 1)
