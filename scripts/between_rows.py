"""How close the tables in force come to tuning, at values of M that they lack.

aiter-gemm tune --suite between -o build/between.csv
python scripts/between_rows.py build/between.csv
"""

import statistics
import sys
from pathlib import Path

import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.dispatch import state
from aiter_gemm.dispatch.select import prepare
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Row, Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.timer import ratios, timer_for
from aiter_gemm.tuner.benchmark.baseline import plan_product, torch_side
from aiter_gemm.tuner.machine import places


def compare(row: Row, place: torch.device) -> tuple[float, float]:
    """The served kernel's speed as a share of the tuned one's, and against torch."""
    shape = Shape(row.problem)
    inputs, call = products.make_operands(shape, place), products.call_for(shape, place)
    served = state.select(call)
    tuned, _ = prepare(BACKENDS[row.solution.backend], call, row.solution)
    timer = timer_for((inputs.w,), products.flops(row.problem))
    sides = plan_product(served.plan, inputs), plan_product(tuned, inputs), torch_side(inputs).product
    ours, *others = timer.race([timer.load(product) for product in sides], 12)
    share, gain = (statistics.median(ratios(other, ours)) for other in others)
    print(f"{row.problem}: {share:.3f} of tuned, {gain:.3f}x torch ({served.source}, {served.solution.backend})")
    return share, gain


def main(table: Path) -> None:
    place = places(None)[0]
    results = [compare(row, place) for row in read_whole_table(table).rows]
    for name, values in zip(("Share of tuned", "Against torch"), zip(*results, strict=True), strict=True):
        print(f"{name}: geometric mean {statistics.geometric_mean(values):.3f}, worst {min(values):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
