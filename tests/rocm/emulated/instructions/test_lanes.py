import numpy as np
import pytest

from .bench import bench, bits, run, turn_on

ALL = "row_mask:0xf bank_mask:0xf"
KEPT, ZERO = 99, 0


def numbered(arch="gfx942"):
    """Lane i has 100 + i in v1."""
    wave = bench(arch)
    wave.v[0], wave.v[1] = KEPT, 100 + wave.lane
    return wave


@pytest.mark.parametrize(("control", "second_row"), [
    ("quad_perm:[1,0,3,3]", [17, 16, 19, 19, 21, 20, 23, 23, 25, 24, 27, 27, 29, 28, 31, 31]),
    ("row_shr:2", [None, None, *range(16, 30)]),
    ("row_shl:3", [*range(19, 32), None, None, None]),
    ("row_ror:4", [*range(28, 32), *range(16, 28)]),
    ("row_mirror", range(31, 15, -1)),
    ("row_half_mirror", [*range(23, 15, -1), *range(31, 23, -1)]),
    ("row_bcast:15", [15] * 16),
    ("row_bcast:31", [None] * 16),
    ("row_newbcast:5", [21] * 16),
    ("row_share:5", [21] * 16),
    ("row_xmask:8", [*range(24, 32), *range(16, 24)]),
])  # fmt: skip
def test_dpp_reads_another_lane(control, second_row):
    for bound, missing in (("", KEPT), (" bound_ctrl:1", ZERO)):
        wave = numbered()
        run(wave, f"v_mov_b32_dpp v0, v1 {control} {ALL}{bound}")
        assert list(wave.v[0, 16:32]) == [missing if each is None else 100 + each for each in second_row]


def test_dpps_masks_choose_the_lanes_that_write():
    wave = numbered()
    run(wave, "v_mov_b32_dpp v0, v1 row_bcast:31 row_mask:0x8 bank_mask:0x5 bound_ctrl:1")
    assert list(wave.v[0]) == [KEPT] * 48 + ([131] * 4 + [KEPT] * 4) * 2


def test_dpp_does_not_read_a_lane_that_is_off():
    wave = numbered()
    turn_on(wave, wave.lane != 1)
    run(wave, f"v_mov_b32_dpp v0, v1 row_shr:1 {ALL}")
    assert list(wave.v[0, :4]) == [KEPT, KEPT, KEPT, 102]


def test_amds_published_sequence_sums_a_wave_in_place():
    wave = bench()
    wave.v[0] = wave.v[1] = bits(wave.lane**2)
    for line in (
        f"v0, v1, v0 row_shr:1 {ALL} bound_ctrl:1", f"v0, v1, v0 row_shr:2 {ALL} bound_ctrl:1",
        f"v0, v1, v0 row_shr:3 {ALL} bound_ctrl:1", "v0, v0, v0 row_shr:4 row_mask:0xf bank_mask:0xe",
        "v0, v0, v0 row_shr:8 row_mask:0xf bank_mask:0xc", "v0, v0, v0 row_bcast:15 row_mask:0xa bank_mask:0xf",
        "v0, v0, v0 row_bcast:31 row_mask:0xc bank_mask:0xf",
    ):  # fmt: skip
        run(wave, f"v_add_f32_dpp {line}")
    assert (wave.v[0].view(np.float32) == (wave.lane**2).cumsum()).all()


def test_bpermute_fetches_by_address():
    wave = numbered()
    wave.v[2] = 4 * (63 - wave.lane)
    turn_on(wave, wave.lane != 63)
    run(wave, "ds_bpermute_b32 v0, v2, v1 offset:4")
    assert list(wave.v[0]) == [100, ZERO, *range(162, 101, -1), KEPT]


@pytest.mark.parametrize(("pattern", "from_lane_32"), [
    ("QUAD_PERM,2,2,0,1", [34, 34, 32, 33, 38]), ("SWAP,16", [48, 49, 50, 51, 52]), ("REVERSE,4", [35, 34, 33, 32, 39]),
    ("BROADCAST,4,1", [33, 33, 33, 33, 37]), ('BITMASK_PERM,"1p0ip"', [50, 51, 48, 49, 50]),
])  # fmt: skip
def test_swizzle(pattern, from_lane_32):
    wave = numbered()
    run(wave, f"ds_swizzle_b32 v0, v1 offset:swizzle({pattern})")
    assert list(wave.v[0, 32:37] - 100) == from_lane_32


@pytest.mark.parametrize(
    ("size", "first", "second"), [(16, [0, 4, 2, 6], [1, 5, 3, 7]), (32, [0, 1, 4, 5], [2, 3, 6, 7])]
)
def test_swaps_exchange_rows_of_two_registers(size, first, second):
    wave = bench("gfx950")
    rows = run(wave, f"v_permlane{size}_swap_b32_e32 v0, v1")[:2].reshape(8, 16)
    assert (wave.v[:2].reshape(8, 16) == rows[first + second]).all()


@pytest.mark.parametrize(("name", "rows"), [("v_permlane16_b32", (0, 16)), ("v_permlanex16_b32", (16, 0))])
def test_permlane16_reads_by_digits(name, rows):
    wave = numbered("gfx1100")
    wave.s[4] = 0x89ABCDEF
    run(wave, f"{name} v0, v1, s4, 0x1234567 op_sel:[1,0]")
    assert list(wave.v[0]) == [100 + row + place for row in rows for place in range(15, -1, -1)]


def test_the_first_active_lane_may_be_in_the_upper_half():
    wave = numbered()
    for lanes, expected in ((wave.lane >= 40, 140), (wave.lane < 0, 100)):
        turn_on(wave, lanes)
        run(wave, "v_readfirstlane_b32 s3, v1")
        assert wave.s[3] == expected
