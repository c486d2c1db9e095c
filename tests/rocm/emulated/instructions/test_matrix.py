"""Each element is put where AMD's rules say, one at a time, and the product is torch's."""

import itertools
import re

import numpy as np
import pytest
import torch

from .bench import bench, run

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
TYPES = {
    "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "i8": torch.int8, "u8": torch.uint8,
    "ocp": torch.float8_e4m3fn, "fnuz": torch.float8_e4m3fnuz,
}  # fmt: skip


def matrix(kind, rows, depth):
    """Its values, their codes, and the width of one."""
    if kind == "fp4":
        codes = torch.randint(16, (rows, depth))
        return torch.tensor(FP4 + [-each for each in FP4]).double()[codes].numpy(), codes.tolist(), 4
    dtype = TYPES[kind]
    values = (torch.randn(rows, depth) if dtype.is_floating_point else torch.randint(256, (rows, depth))).to(dtype)
    codes = values.view(torch.uint8).numpy().view(f"u{dtype.itemsize}")
    return values.double().numpy(), codes.tolist(), 8 * dtype.itemsize


def load(wave, first, kind, size, depth, places):
    """`places(i, k)` gives each lane that holds an element, and its position there."""
    values, codes, width = matrix(kind, size, depth)
    wave.v[first : first + 8], last = 0, 0
    for i, k in itertools.product(range(size), range(depth)):
        for lane, position in places(i, k):
            register, shift = divmod(position * width, 32)
            wave.v[first + register, lane] |= codes[i][k] << shift
            last = max(last, register)
    return values, f"v[{first}:{first + last}]"


def mfma_places(kind, size, depth):
    groups = 64 // size
    held = depth // groups
    if held == 32 and kind != "fp4":
        return lambda i, k: [(i + size * (k // 16 % groups), k % 16 + 16 * (k // 16 // groups))]
    return lambda i, k: [(i + size * (k // held), k % held)]


def mfma_result(size):
    if size == 16:
        return lambda i, j: (i % 4, j + 16 * (i // 4))
    return lambda i, j: (4 * (i // 8) + i % 4, j + 32 * (i // 4 % 2))


def check(wave, name, operands, product, place, rest=""):
    size, dtype = len(product), np.int32 if "_i32_" in name else np.float32
    count = size * size // wave.lanes
    addend = np.random.default_rng(1).integers(-99, 99, (size, size))
    for i, j in np.ndindex(size, size):
        register, lane = place(i, j)
        wave.v[40 + register, lane] = dtype(addend[i, j]).view(np.uint32)
    for source, added in ((f"v[40:{39 + count}]", addend), ("0", 0)):
        run(wave, f"{name} v[60:{59 + count}], {operands}, {source}{rest}")
        result = [[wave.v[60:].view(dtype)[place(i, j)] for j in range(size)] for i in range(size)]
        np.testing.assert_allclose(result, product + added, rtol=2**-23, atol=1e-9)


@pytest.mark.parametrize(("arch", "name", "kind"), [
    *(("gfx942", name, name.rpartition("_")[2]) for name in (
        "f32_16x16x4_f32", "f32_32x32x2_f32", "f32_16x16x16_f16", "f32_32x32x8_f16", "f32_16x16x16_bf16",
        "f32_32x32x8_bf16", "i32_16x16x32_i8", "i32_32x32x16_i8",
    )),
    *(("gfx950", name, name.rpartition("_")[2]) for name in (
        "f32_16x16x32_f16", "f32_32x32x16_f16", "f32_16x16x32_bf16", "f32_32x32x16_bf16", "i32_16x16x64_i8",
        "i32_32x32x32_i8",
    )),
    *((arch, f"f32_{shape}_fp8_fp8", kind) for shape in ("16x16x32", "32x32x16")
      for arch, kind in (("gfx942", "fnuz"), ("gfx950", "ocp"))),
    ("gfx90a", "f32_16x16x16bf16_1k", "bf16"), ("gfx90a", "f32_32x32x8f16", "f16"),
    ("gfx950", "f32_16x16x128_f8f6f4", "ocp"), ("gfx950", "f32_32x32x64_f8f6f4", "ocp"),
])  # fmt: skip
def test_mfma(arch, name, kind):
    torch.manual_seed(0)
    wave, (size, depth) = bench(arch), map(int, re.search(r"x(\d+)x(\d+)", name).groups())
    (a, first), (b, second) = (load(wave, at, kind, size, depth, mfma_places(kind, size, depth)) for at in (0, 8))
    check(wave, f"v_mfma_{name}", f"{first}, {second}", a @ b.T, mfma_result(size))


@pytest.mark.parametrize("size", [16, 32])
def test_mfma_in_blocks(size):
    torch.manual_seed(0)
    wave, count = bench("gfx90a"), size * size // 64
    (a, first), (b, second) = (load(wave, at, "bf16", 64, 4, lambda i, k: [(i, k)]) for at in (0, 8))
    run(wave, f"v_mfma_f32_{size}x{size}x4bf16_1k v[60:{59 + size}], {first}, {second}, 0")
    for block, i, j in np.ndindex(64 // size, size, size):
        result = wave.v[60 + block * count :].view(np.float32)[mfma_result(size)(i, j)]
        assert result == np.float32(a[block * size + i] @ b[block * size + j])


@pytest.mark.parametrize(("size", "depth"), [(16, 128), (32, 64)])
@pytest.mark.parametrize(("kinds", "formats", "chosen"), [
    (("ocp", "ocp"), "", (0, 3)), (("fp4", "fp4"), "cbsz:4 blgp:4", (1, 2)), (("ocp", "fp4"), "blgp:4", (2, 0)),
    (("fp4", "ocp"), "cbsz:4", (3, 1)),
])  # fmt: skip
def test_scaled_mfma(size, depth, kinds, formats, chosen):
    torch.manual_seed(0)
    wave, factors, names = bench("gfx950"), [], []
    for side, kind in enumerate(kinds):
        values, name = load(wave, 8 * side, kind, size, depth, mfma_places(kind, size, depth))
        exponents = torch.randint(120, 134, (size, depth // 32)).numpy()
        for i, block in np.ndindex(exponents.shape):
            wave.v[20 + side].view(np.uint8)[4 * (i + size * block) + chosen[side]] = exponents[i, block]
        factors.append(values * np.exp2(exponents - 127.0).repeat(32, 1))
        names.append(name)
    a, b = chosen
    rest = f", v20, v21 op_sel:[{a % 2},{b % 2},0] op_sel_hi:[{a // 2},{b // 2},0] {formats}"
    name = f"v_mfma_scale_f32_{size}x{size}x{depth}_f8f6f4"
    check(wave, name, ", ".join(names), factors[0] @ factors[1].T, mfma_result(size), rest)


@pytest.mark.parametrize(("arch", "name", "kinds", "rest"), [
    *((arch, f"f32_16x16x16_{kind}", (kind, kind), "") for arch in ("gfx1100", "gfx1201") for kind in ("f16", "bf16")),
    ("gfx1201", "f32_16x16x16_fp8_fp8", ("ocp", "ocp"), ""),
    ("gfx1100", "i32_16x16x16_iu8", ("i8", "u8"), " neg_lo:[1,0,0]"),
    ("gfx1201", "i32_16x16x16_iu8", ("i8", "i8"), " neg_lo:[1,1,0]"),
])  # fmt: skip
def test_wmma(arch, name, kinds, rest):
    def places(i, k):
        if arch == "gfx1100":
            return [(i, k), (i + 16, k)]
        return [(i + 16 * (k // 4 % 2), k % 4 + 4 * (k // 8))] if "f16" in name else [(i + 16 * (k // 8), k % 8)]

    def result(i, j):
        return (i // 2, j + 16 * (i % 2)) if arch == "gfx1100" else (i % 8, j + 16 * (i // 8))

    torch.manual_seed(0)
    wave = bench(arch)
    (a, first), (b, second) = (load(wave, 8 * side, kind, 16, 16, places) for side, kind in enumerate(kinds))
    check(wave, f"v_wmma_{name}", f"{first}, {second}", a @ b.T, result, rest)
