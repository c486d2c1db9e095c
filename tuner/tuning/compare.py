"""`aiter-gemm tune --compare`: tunes into a file of candidates, and measures what they would change."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from aiter_gemm.core.device import as_current, identify
from aiter_gemm.core.wording import counted
from aiter_gemm.tables.rows import Shape, Table
from aiter_gemm.tables.write import read_existing, update_table

from ..benchmark import bench
from ..output import show, show_table
from ..shapes import for_device, layer_cell
from ..table_tools import load_whole


def compare(
    shapes: Sequence[Shape],
    place: torch.device,
    table: Path,
    tune_into: Callable[..., bool],
    least_gain: float,
    update: bool,
) -> bool:
    """Returns whether every shape was tuned. With `update`, rows that gain `least_gain` go into the table."""
    device = identify(place)
    # Not a ".csv", or a folder of tables would put it in force.
    candidates = table.with_name(f"{table.name}.candidate")
    read_existing(table)  # A fault in it should stop the command before the work is done.
    is_whole = tune_into(candidates, again=True)
    rows = {row.problem: row for row in reversed(read_existing(candidates).rows) if row.device == device}
    tuned = [shape for shape in for_device(shapes, device.arch) if shape.problem in rows]
    if not tuned:
        return False
    before, after = (_measured(tuned, place, path) for path in (table, candidates))
    lines, improved = [], []
    for shape in tuned:
        old, new = before.get(str(shape.problem)), after.get(str(shape.problem))
        if old and new:
            # Each was raced against torch, which takes out any drift between the two runs.
            gain = new["ratio"] / old["ratio"] - 1
            is_better = new["correct"] and new["solution"] != old["solution"] and gain >= least_gain
            improved += [rows[shape.problem]] * is_better
            routes = old["route"], new["route"]
            lines.append(
                (shape.problem, layer_cell(shape), old["us"], new["us"], f"{gain:+.1%}", *routes, "yes" * is_better)
            )
    columns = "shape (MxNxK)", "layer", ">before us", ">after us", ">gain", "before", "after", "improved"
    show_table(f"Before and after on {device}", columns, lines)
    summary = f"{len(improved):,} of {counted(len(tuned), 'shape')} improved by {least_gain:.1%} or more"
    if update and improved:
        update_table(table, Table("", improved))
        show(f"{summary}. {table} now has the better rows.")
    else:
        show(f"{summary}. {table} is unchanged; the new rows are in {candidates}.")
    return is_whole


def _measured(shapes: Sequence[Shape], place: torch.device, table: Path) -> dict[str, dict[str, Any]]:
    load_whole([table] if table.exists() and table.stat().st_size else [])
    with as_current(place):
        return {each["shape"]: each for each in bench.run_suite(shapes, place)["results"]}
