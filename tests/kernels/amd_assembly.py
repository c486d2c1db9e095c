"""What AMD assembly says of a kernel."""

import re
from collections import Counter

_LOAD = re.compile(r"^\s+((?:buffer|global|flat)_load_\w+)", re.M)
_MATRIX = re.compile(r"v_mfma\w+|v_wmma\w+")
_WIDTHS = {"dwordx4": 16, "b128": 16, "dwordx3": 12, "b96": 12, "dwordx2": 8, "b64": 8, "dword": 4, "b32": 4}


def main_loop(code):
    """The shortest loop that multiplies and loads. Without matrix instructions, the one with most loads."""
    labels = {found[1]: found.start() for found in re.finditer(r"^(\.LBB\w+):", code, re.M)}
    jumps = re.finditer(r"s_c?branch\w*\s+(\.LBB\w+)", code)
    loops = {jump[1]: code[labels[jump[1]] : jump.end()] for jump in jumps if labels[jump[1]] < jump.start()}.values()
    multiplying = [loop for loop in loops if _MATRIX.search(loop) and _LOAD.search(loop)]
    return (
        min(multiplying, key=len) if multiplying else max(loops, key=lambda loop: len(_LOAD.findall(loop)), default="")
    )


def width(load):
    return next((size for name, size in _WIDTHS.items() if name in load), 2 if re.search("short|[uib]16", load) else 1)


def facts(code):
    def number(pattern):
        return int(re.search(pattern + r":\s+(\d+)", code)[1])

    loop, by_width = main_loop(code), Counter()
    for load in _LOAD.findall(loop):
        by_width[width(load)] += width(load)
    return {
        "scratch": number(r"\.private_segment_fixed_size") + len(re.findall(r"^\s+scratch_", code, re.M)),
        "registers": number(r"\.vgpr_count"),
        "waves_per_simd": number("; Occupancy"),
        "loop_matrix": sorted(set(_MATRIX.findall(loop))),
        "loop_share_of_128_bit_loads": round(by_width[16] / max(1, by_width.total()), 2),
        "loop_loads": dict(Counter(_LOAD.findall(loop))),
    }
