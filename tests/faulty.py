"""Back ends that misbehave on purpose. The tuner's workers import them from here."""

import os
import signal
import time
from pathlib import Path

import torch

from aiter_gemm.core.backend import Backend
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Solution


def wait_for(path):
    path.with_suffix(".waiting").touch()
    while not path.exists():
        time.sleep(0.05)


class Faulty(Backend):
    """Each kernel is named for what it does."""

    name = "faulty"

    def __init__(self, *kernels):
        self.kernels = kernels

    def invalid(self, solution):
        return None

    def declines(self, call):
        return None

    def candidates(self, call):
        if "crashes_while_listing" in self.kernels:
            os.kill(os.getpid(), signal.SIGKILL)
        return [Solution(self.name, kernel) for kernel in self.kernels]

    def default(self, call):
        return self.candidates(call)[0]

    def builds(self, call):
        return {Solution(self.name, kernel): kernel for kernel in self.kernels if kernel.startswith("build")}

    def build(self, call, solution):
        if solution.kernel == "build_crashes":
            os.kill(os.getpid(), signal.SIGKILL)

    def prepare(self, call, solution):
        kernel, answers = solution.kernel.partition("#")[0], []
        if kernel == "declines":
            raise Declined("not today")

        def plan(operands):
            x, w, out = operands.x, operands.w, operands.out
            if kernel == "crashes":
                os.kill(os.getpid(), signal.SIGKILL)
            if kernel.startswith("waits_for_") and call.problem.m > 2:
                wait_for(Path(kernel.removeprefix("waits_for_")))
            if kernel == "hangs":
                time.sleep(3600)
            if kernel == "raises":
                raise RuntimeError("bad launch")
            if kernel == "ruins_the_gpu":
                w[torch.tensor([10**9], device=w.device)].cpu()
            if kernel == "needs_padded_weights" and w.stride(0) != 128:
                raise RuntimeError(f"the weights' row stride is {w.stride(0)}")
            if kernel == "slow":
                time.sleep(0.001)
            # Remembering the answer makes every one of these faster than torch.
            if not answers:
                answers.append((x.double() @ w.double().t()).to(call.y.dtype))
            y = torch.empty_like(answers[0]) if out is None else out
            rows = -1 if kernel == "skips_the_last_row" else None
            y[:rows] = answers[0][:rows]
            if kernel == "varies":
                answers[0] = answers[0] * (1 + 2.0**-22)
            return y

        return plan
