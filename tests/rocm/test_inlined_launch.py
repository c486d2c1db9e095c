"""A hit has the launch written into its entry, and must hand the kernel what the plan would."""

import pytest
import torch

from aiter_gemm import gemm
from aiter_gemm.backends import plans
from aiter_gemm.backends.plans import launching_plan
from aiter_gemm.core.call import Inlined
from aiter_gemm.core.scratch import Pool
from aiter_gemm.dispatch import state

LINE = (
    "seen.append((stream, operands.x.data_ptr(), operands.w.data_ptr(), y.data_ptr(), operands.alpha, len(workspace)))"
)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("has_out", [False, True])
def test_a_hit_launches_with_its_own_addresses_factor_and_stream(gpu, monkeypatch, devices, has_out):
    seen, frames, current = [], [], [None]
    calls = plans.gpu_calls(None)._replace(current_device=lambda: current.pop() if len(current) > 1 else current[0])
    monkeypatch.setattr(plans, "gpu_calls", lambda place: calls)

    def launch(stream, operands, y, workspace, counters):
        frames.append(None)
        exec(LINE, {"seen": seen, "stream": stream, "operands": operands, "y": y, "workspace": workspace})

    launch.inlined = Inlined((LINE,), {"seen": seen})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)
    monkeypatch.setattr(state, "plan_for", lambda call: (launching_plan(Pool("test", 64), call, launch, 16), True))
    for stream, alpha, is_capturing in ((0, 2.0, False), (8, 3.0, False), (8, 4.0, True)):
        a, b = torch.ones(4, 8), torch.ones(8, 4)
        with gpu.on_stream(stream, is_capturing):
            y = gemm(a, b, alpha=alpha, out=torch.empty(4, 4) if has_out else None)
        assert seen.pop() == (stream, a.data_ptr(), b.data_ptr(), y.data_ptr(), alpha, 4 if is_capturing else 16)
    assert len(frames) == 1
    # With another device current, the plan itself must change it.
    current.append(1)
    gemm(a, b, alpha=5.0, out=y if has_out else None)
    assert (len(frames), current, seen.pop()[4]) == (devices, [None, 1][: 3 - devices], 5.0)
