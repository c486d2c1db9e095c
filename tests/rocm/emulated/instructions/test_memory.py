"""Device memory, scratch and LDS."""

import numpy as np
import pytest

from ..assembly import M0
from ..memory import Fault, HostMemory
from .bench import SIZE, bench, run, turn_on

# Each way to reach byte 100 + 20 * lane, as a load and a store of the registers {0}.
PLACES = {
    "buffer": ("memory", *(f"buffer_{verb}_{{1}} {{0}}, v8, s[4:7], s2 offen offset:8" for verb in ("load", "store"))),
    "global": ("memory", "global_load_{1} {0}, v[8:9], off offset:100", "global_store_{1} v[8:9], {0}, off offset:100"),
    "based": ("memory", "global_load_{1} {0}, v8, s[10:11] offset:-4", "global_store_{1} v8, {0}, s[10:11] offset:-4"),
    "lds": ("lds", "ds_read_{1} {0}, v8 offset:100", "ds_write_{1} v8, {0} offset:100"),
}  # fmt: skip


def addressing(arch="gfx942", records=SIZE):
    wave = bench(arch)
    wave.v[8], wave.v[9] = 20 * wave.lane, 0
    wave.s[2], wave.s[4:8], wave.s[10:12] = 32, (60, 0, records, 0), (104, 0)
    return wave


def number_at(memory, address, size, signed=False):
    return int.from_bytes(memory.bytes[address : address + size], "little", signed=signed)


def registers(size):
    return f"v[0:{size // 4 - 1}]" if size > 4 else "v0"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("older", "newer", "size"), [
    ("ubyte", "u8", 1), ("sbyte", "i8", 1), ("ushort", "u16", 2), ("sshort", "i16", 2), ("dword", "b32", 4),
    ("dwordx2", "b64", 8), ("dwordx3", "b96", 12), ("dwordx4", "b128", 16),
])  # fmt: skip
def test_a_load_extends_its_bytes_in_the_active_lanes(place, older, newer, size):
    space, load, _ = PLACES[place]
    for suffix in (newer, newer if space == "lds" else older):
        wave, count = addressing(), -(-size // 4)
        turn_on(wave, wave.lane != 5)
        expected = run(wave, load.format(registers(size), suffix))
        for lane in np.flatnonzero(wave.active):
            value = number_at(getattr(wave, space), 100 + 20 * lane, size, newer[0] == "i")
            expected[:count, lane] = [value >> 32 * word & 0xFFFFFFFF for word in range(count)]
        assert (wave.v == expected).all()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("older", "newer", "size", "skipped"), [
    ("byte", "b8", 1, 0), ("short", "b16", 2, 0), ("byte_d16_hi", "b8_d16_hi", 1, 2),
    ("short_d16_hi", "b16_d16_hi", 2, 2), ("dword", "b32", 4, 0), ("dwordx2", "b64", 8, 0), ("dwordx4", "b128", 16, 0),
])  # fmt: skip
def test_a_store_changes_only_its_bytes(place, older, newer, size, skipped):
    (space, _, store), wave = PLACES[place], addressing()
    turn_on(wave, wave.lane != 5)
    expected = getattr(wave, space).bytes.copy()
    run(wave, store.format(registers(size), newer if space == "lds" else older))
    for lane in np.flatnonzero(wave.active):
        expected[100 + 20 * lane :][:size] = list(wave.v[:4, lane].tobytes()[skipped:][:size])
    assert (getattr(wave, space).bytes == expected).all()


@pytest.mark.parametrize(("arch", "text", "shift", "kept"), [
    ("gfx1100", "global_load_d16_b16 v0, v[8:9], off", 0, 0xFFFF0000),
    ("gfx1100", "global_load_d16_hi_b16 v0, v[8:9], off", 16, 0xFFFF),
    ("gfx942", "global_load_short_d16_hi v0, v[8:9], off", 16, 0),
])  # fmt: skip
def test_a_load_to_half_a_register(arch, text, shift, kept):
    wave = addressing(arch)
    before = run(wave, text)
    assert wave.v[0, 1] == before[0, 1] & kept | number_at(wave.memory, 20, 2) << shift


def test_a_buffers_range_is_checked_for_each_word():
    wave = addressing(records=28)
    wave.v[8, 3] = 2**31  # as Triton masks a lane
    run(wave, "buffer_load_dwordx4 v[0:3], v8, s[4:7], 0 offen")
    assert list(wave.v[:4, 1]) == [number_at(wave.memory, 80, 4), number_at(wave.memory, 84, 4), 0, 0]
    assert not wave.v[:4, 2:].any()
    before, wave.v[:4] = wave.memory.bytes.copy(), ~wave.v[:4]
    run(wave, "buffer_store_dwordx4 v[0:3], v8, s[4:7], 0 offen")
    assert list(np.flatnonzero(wave.memory.bytes != before)) == [*range(60, 76), *range(80, 88)]
    run(wave, "buffer_load_dwordx2 v[0:1], v8, s[4:7], 24 offen")
    assert list(wave.v[:2, 0]) == [number_at(wave.memory, 84, 4), 0]


@pytest.mark.parametrize(("text", "size", "start", "last"), [
    ("buffer_load_dword v8, s[4:7], 0 offen lds", 4, 60, 10),
    ("buffer_load_dwordx4 v8, s[4:7], 0 offen lds", 16, 60, 10),
    ("global_load_lds_dwordx4 v[8:9], off", 16, 0, 64),
])  # fmt: skip
def test_a_load_to_lds_packs_the_lanes_from_m0(text, size, start, last):
    wave = addressing("gfx950", records=200)
    wave.s[M0], expected = 512, wave.lds.bytes.copy()
    turn_on(wave, wave.lane != 5)
    assert (run(wave, text) == wave.v).all()
    for lane in np.flatnonzero(wave.active):
        expected[512 + size * lane :][:size] = wave.memory.bytes[start + 20 * lane :][:size] * (lane < last)
    assert (wave.lds.bytes == expected).all()


def test_each_lane_has_its_own_scratch():
    wave = bench()
    run(wave, "scratch_store_dwordx2 off, v[0:1], off offset:8")
    run(wave, "scratch_load_dword v2, off, off offset:12")
    assert (wave.v[2] == wave.v[1]).all()


def test_a_scalar_load():
    wave = addressing()
    run(wave, "s_load_dwordx4 s[20:23], s[10:11], 0x8")
    run(wave, "s_load_b32 s24, s[10:11], s2 offset:0x4")
    assert list(wave.s[20:25]) == [number_at(wave.memory, at, 4) for at in (112, 116, 120, 124, 140)]


@pytest.mark.parametrize(("text", "returns"), [
    ("global_atomic_add v0, v9, v0, s[10:11] sc0", True), ("global_atomic_add v9, v0, s[10:11]", False),
    ("global_atomic_add_u32 v0, v9, v0, s[10:11] th:TH_ATOMIC_RETURN scope:SCOPE_DEV", True),
    ("buffer_atomic_add v0, v9, s[4:7], 44 offen sc0", True),
])  # fmt: skip
def test_atomics_on_one_word_all_count(text, returns):
    wave = addressing()
    wave.memory.bytes[104:108], wave.v[0] = (7, 0, 0, 0), 2
    turn_on(wave, wave.lane < 3)
    run(wave, text)
    assert number_at(wave.memory, 104, 4) == 13 and list(wave.v[0, :4]) == ([7, 9, 11, 2] if returns else [2] * 4)


@pytest.mark.parametrize(("read", "write", "size", "unit"), [
    ("read2_b32", "write2_b32", 4, 4), ("read2_b64", "write2_b64", 8, 8), ("read2st64_b32", "write2st64_b32", 4, 256),
    ("load_2addr_stride64_b64", "store_2addr_stride64_b64", 8, 512),
])  # fmt: skip
def test_two_addresses_in_lds_count_in_elements(read, write, size, unit):
    wave, count = addressing(), size // 4
    turn_on(wave, wave.lane == 1)
    run(wave, f"ds_{read} v[0:{2 * count - 1}], v8 offset0:1 offset1:3")
    assert wave.v[: 2 * count, 1].tobytes() == b"".join(wave.lds.bytes[20 + unit * at :][:size] for at in (1, 3))
    run(wave, f"ds_{write} v8, v[20:{19 + count}], v[30:{29 + count}] offset1:2")
    for at, first in ((0, 20), (2, 30)):
        assert wave.lds.bytes[20 + unit * at :][:size].tobytes() == wave.v[first : first + count, 1].tobytes()


@pytest.mark.parametrize("size", [1, 2])
def test_a_transposing_read_gives_each_lane_a_column(size):
    wave, per_lane = bench("gfx950"), 8 // size
    matrix = wave.lds.bytes.view(f"u{size}").reshape(-1, 64)
    row, part = divmod(wave.lane, 16 // per_lane)
    wave.v[8] = (64 * row + per_lane * part) * size
    run(wave, f"ds_read_b64_tr_b{8 * size} v[0:1], v8")
    for lane in wave.lane:
        assert wave.v[:2, lane].tobytes() == matrix[lane // 16 * per_lane :][:per_lane, lane % 16].tobytes()


@pytest.mark.parametrize("text", ["ds_read_b64 v[0:1], v8", "global_store_dwordx2 v[8:9], v[0:1], off"])
def test_an_access_beyond_the_end_is_a_fault_unless_its_lane_is_off(text):
    wave = addressing()
    wave.v[8, 7] = SIZE - 4
    with pytest.raises(Fault, match="8 bytes at 0xffc are outside"):
        run(wave, text)
    turn_on(wave, wave.lane != 7)
    run(wave, text)


def test_host_memory_has_only_its_ranges():
    data = np.arange(64, dtype=np.uint8)
    start = data.ctypes.data
    memory = HostMemory([(start + 32, start + 48), (start + 8, start + 16)])
    assert memory.read(np.array([start + 14, start + 32]), 2).tolist() == [[14, 15], [32, 33]]
    for address in (-8, 0, start + 7, start + 15, start + 20, start + 47):
        with pytest.raises(Fault):
            memory.read(np.array([address]), 2)
