"""Times grouped products with the same rows in buffers of several sizes, and with hints that are wrong. Needs a GPU."""

import statistics

import torch

from aiter_gemm.core.device import identify
from aiter_gemm.core.problem import BY_ENDS, MASKED, Problem
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import groups, products
from aiter_gemm.testing.timer import timer_for
from aiter_gemm.tuner.benchmark.public import public_product

PLACE = torch.device("cuda", 0)
GROUPS, ROWS = 32, 20
CASES = ((128, ROWS), (4096, ROWS), (16384, ROWS), (4096, 1), (4096, 4096))  # a group's buffer, and the hint


def microseconds(problem: Problem, capacity: int, hint: int) -> float:
    rows = capacity * (1 if problem.op == MASKED else GROUPS)
    operands = groups.make_operands(Shape(problem), PLACE, rows=rows)
    assert operands.groups is not None
    operands = operands._replace(groups=operands.groups._replace(expected_m=hint))
    timer = timer_for(products.weights_of(operands), products.flops(problem))
    return statistics.median(timer.race([timer.load(public_product(operands))], 10)[0])


def main() -> None:
    print(torch.cuda.get_device_name(PLACE))
    for op in (MASKED, BY_ENDS):
        plain = Problem(ROWS, 4096, 2048, op=op, batch=GROUPS)
        for problem in (plain, plain._replace(dtype="fp8", wdtype="fp8", scale="1x128/128x128", s_major="mn")):
            problem = problem.on(identify(PLACE).arch)
            print(problem)
            for capacity, hint in CASES:
                print(f"  buffers of {capacity} rows, hint {hint}: {microseconds(problem, capacity, hint):.1f} us")


if __name__ == "__main__":
    main()
