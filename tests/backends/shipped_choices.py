"""As on an H200, with the compiler: prints what the default rule does with calls for which Gluon matters."""

import json

import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton.backend import describe
from aiter_gemm.backends.triton.cost import choice
from aiter_gemm.backends.triton.cost.model import STEPS, loop_of
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch.rule import backends_for
from aiter_gemm.kernels.launching.compiler import binary_of, compiled, shared_bytes
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.products import call_for
from aiter_gemm.tuner.shapes import from_suite

H200, TRITON = Device("sm90", 132, "NVIDIA H200"), BACKENDS["triton"]


def call_with(problem, lda=0):
    return call_for(Shape(problem, lda), torch.device("cpu"))._replace(device=H200)


def main():
    declined, launches = [], {}
    for weight in sorted({shape.problem.on("sm90")._replace(m=1) for shape in from_suite("fit")}):
        for call in (call_with(weight._replace(m=m)) for m in STEPS):
            if (solution := TRITON.default(call)) != choice.ranked(call)[0].solution:
                declined.append(str(call.problem))
            elif loop_of(solution) not in launches:
                launches[loop_of(solution)] = describe(call, solution)
    shared = {loop: shared_bytes(compiled(binary_of(each, H200)), each.own_bytes) for loop, each in launches.items()}
    low_bit = Problem(4096, 4096, 4096, wdtype="int4", scale="none/1x128", op="lowbit")
    packed = {name: backends_for(call_with(low_bit, lda)) for name, lda in (("aligned", 0), ("odd", 4097))}
    print(json.dumps({"declined": declined, "shared": shared, "packed": packed}))


if __name__ == "__main__":
    main()
