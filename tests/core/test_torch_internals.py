"""torch's private interfaces are used if they pass their trials, whatever the version says."""

import pytest

from aiter_gemm.core import torch_internals
from support import run_python

PROGRAM = """
import torch
{change}
from aiter_gemm import tgemm
from aiter_gemm.core.trials import verdicts
x = torch.ones(2, 8).bfloat16()
assert all((tgemm.mm(x, x) == 8).all() for _ in range(3)) and tgemm.mm(x[:1], x).shape == (1, 2)
with torch.autocast("cpu", torch.float16):
    assert tgemm.mm(x, x).dtype == torch.float16
print(*(f"{{feature}}: {{reason}}" for (feature, _), reason in verdicts.items() if reason), end="")
"""


def test_they_pass_on_this_torch():
    assert torch_internals.intercepted is torch_internals._private_intercepted
    assert torch_internals.make_guard is torch_internals._private_guard
    assert torch_internals.compiles_callees is not bool


@pytest.mark.parametrize(
    ("change", "turned_off"),
    [
        ("torch.__version__ = type(torch.__version__)('9.1.0')", ""),
        ("torch._C._is_any_autocast_enabled = bool", "transforms: wrong about autocast"),
        ("del torch._C._dynamo.guards.TensorGuards", "tensor guards: AttributeError"),
        (
            "torch._C._dynamo.guards.TensorGuards = lambda *a, **k: type('Lax', (), {'check': lambda *a: True})",
            "tensor guards: wrong about sizes",
        ),
    ],
    ids=["a version never seen", "a changed meaning", "a missing class", "a guard that passes anything"],
)
def test_only_what_fails_is_turned_off(change, turned_off):
    done = run_python("-c", PROGRAM.format(change=change))
    assert done.returncode == 0, done.stderr
    assert turned_off in done.stdout and bool(done.stdout) == bool(turned_off)
