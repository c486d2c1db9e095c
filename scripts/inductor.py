"""`tgemm.mm` against Inductor's max-autotune, on the shapes of `decode` with one row. Needs a GPU."""

import statistics

import torch
from torch.nn.functional import linear

from aiter_gemm import tgemm
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import ratios, timer_for
from aiter_gemm.tuner.shapes import from_suite

SHAPES = [shape for shape in from_suite("decode") if shape.problem.m == 1]


def gain(shape: Shape) -> float:
    torch.compiler.reset()
    operands = products.make_operands(shape, torch.device("cuda", 0))
    x, w = operands[:2]
    compiled = torch.compile(lambda x, w: linear(x, w), mode="max-autotune-no-cudagraphs", dynamic=False)
    if reference(operands).error(tgemm.mm(x, w)) > 1:
        raise SystemExit(f"wrong result at {shape.problem}")
    compiled(x, w)
    timer = timer_for((w,), products.flops(shape.problem))
    theirs, ours = timer.race([timer.load(lambda w: compiled(x, w)), timer.load(lambda w: tgemm.mm(x, w))], 20)
    ratio = statistics.median(ratios(theirs, ours))
    print(f"{shape.problem}: {statistics.median(theirs):.2f} us, ours {statistics.median(ours):.2f}, {ratio:.3f}x")
    return ratio


if __name__ == "__main__":
    gains = [gain(shape) for shape in SHAPES]
    print(f"Geometric mean {statistics.geometric_mean(gains):.3f}x; worst {min(gains):.3f}x.")
