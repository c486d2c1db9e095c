"""Makes a test of a kernel or back end fail unless that kernel or back end ran.

Torch answers whatever the others decline, so a right result alone shows nothing. Every call made while a solution or
a back end is forced must be served by it, or declined for one of the limits below. A test in which it serves no call
at all is skipped, with that limit as the reason.
"""

import re

import pytest

from aiter_gemm.backends.triton import modules as triton_modules
from aiter_gemm.core.errors import NotBuilt
from aiter_gemm.dispatch import state

LIMITS = re.compile("|".join([
    "Triton's interpreter (needs CPU tensors, and rounds only to fp16|cannot read fnuz)",
    "has no instructions for e4m3",
    "tma needs two plain row-major matrices",
    "pdl needs row-major weights",
    "warp_k needs 32 elements of K for each warp",
    "triton needs scale blocks of a multiple of 32",
    "the grid is too large|parts do not fit in the workspace",
    "gemv reads only values that the device can convert",
    "grouped needs a scale for each row of A",
    "the swap kernel takes only a linear layer",
    "hopper(_grouped)? needs (?!an NVIDIA GPU)",
    "the tile's sums and scales do not fit in registers",
    "awq_pairs needs row-major tensors|a warp's slice must be",
    "the scales of so many groups do not fit|the input must be row-major, with rows that start and end on 16 bytes",
    "grouped_mm does not run on",
    # The vendors' products take far fewer kinds of call than ours, and say so before they try.
    "^(scaled_mm|cublaslt|hipblaslt|rocblas) (needs|takes|does not (take|multiply|round)|is not used for|has no bias)",
]))  # fmt: skip


class Watch:
    def __init__(self, patch):
        self.served, self.declined, self.not_built = set(), {}, []
        select_and_report, warn_once = state.select_and_report, triton_modules.warn_once

        def selecting(call):
            choice = select_and_report(call)
            if (forced := state.forced()) is not None and 0 not in call.shape and call.problem.k:
                name = getattr(forced, "name", str(forced))
                if choice.source == "forced":
                    self.served.add(name)
                else:
                    self.declined.setdefault(name, set()).update(str(miss.error) for miss in choice.misses[:1])
            return choice

        def warning(topic, message):
            if topic is NotBuilt:
                self.not_built.append(message)
            warn_once(topic, message)

        patch.setattr(state, "select_and_report", selecting)
        patch.setattr(triton_modules, "warn_once", warning)

    def judge(self):
        assert not self.not_built, self.not_built[0]
        for name, reasons in self.declined.items():
            assert all(map(LIMITS.search, reasons)), f"{name} did not run: {reasons}"
        if self.declined and not self.served:
            pytest.skip("; ".join(sorted(set().union(*self.declined.values()))))
