"""Prints the README's plot, from the shipped table: `python scripts/readme_plot.py > docs/speed-up.svg`."""

from pathlib import Path

from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tuner.report import plots
from aiter_gemm.tuner.shapes import from_suite

weights = {shape.problem[1:] for shape in from_suite("decode")}
table = read_whole_table(Path(__file__).parents[1] / "configs/tables/h200.csv")
# Of two rows for one shape, the plot takes the later, which is to be the newer Triton's.
rows = sorted((row for row in table.rows if row.problem[1:] in weights), key=lambda row: row.libver.split()[-1:])
print(*plots.speed_ups("bf16", plots.by_kind(rows)["bf16"], rows[0].device.name))
