"""How long a table of 10,000 and of 100,000 rows takes to read and index."""

import random
import statistics
import tempfile
import time
from pathlib import Path

import aiter_gemm
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.tables.rows import Evidence, Row, Table
from aiter_gemm.tables.write import table_text


def made_up_rows(count: int) -> list[Row]:
    """Ten values of M for each weight, a few hundred solutions, and no two measurements alike."""
    draw = random.Random(0)
    return [
        Row(
            Device("gfx000", 1, "no real card"),
            Problem(2 ** (index % 10), 64 * (1 + index // 10), 4096),
            Solution.of("triton", "split_k", block_m=16, split=draw.randint(1, 32), stages=draw.randint(2, 12)),
            "triton-3.6",
            Evidence(*(round(draw.uniform(1, 999), 2) for _ in Evidence._fields)),
        )
        for index in range(count)
    ]


def seconds_to_load(path: Path) -> float:
    state.reset()
    start = time.perf_counter()
    aiter_gemm.load_tables(path)
    aiter_gemm.stats()  # Builds the index, as the first product would.
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for count in (10_000, 100_000):
            path.write_text(table_text(Table("", made_up_rows(count), [], [], [])))
            print(f"{count:>7,} rows: {statistics.median(seconds_to_load(path) for _ in range(5)):.3f} s")


if __name__ == "__main__":
    main()
