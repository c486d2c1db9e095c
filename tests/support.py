"""Helpers that the tests share."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from aiter_gemm import tgemm
from aiter_gemm.backends import running_version
from aiter_gemm.core.device import identify
from aiter_gemm.core.elements import TORCH_TYPES, native_fp8
from aiter_gemm.core.errors import TableWarning
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops import linear, operation, path
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables.rows import Row, Shape, Table
from aiter_gemm.tables.write import table_text
from aiter_gemm.testing import products
from aiter_gemm.testing.accuracy import poisoned
from aiter_gemm.testing.reference import reference

ROOT = Path(__file__).resolve().parents[1]
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
HAS_GPU = torch.cuda.is_available()
TRITON_PLACE = GPU if HAS_GPU else CPU
IS_NVIDIA = HAS_GPU and identify(GPU).is_nvidia
IS_AMD = HAS_GPU and identify(GPU).is_amd
IS_HOPPER = IS_NVIDIA and torch.cuda.get_device_capability() >= (9, 0)
FP8_NAME = native_fp8(identify(TRITON_PLACE).arch)
FP8 = TORCH_TYPES[FP8_NAME]


def _why_no_triton():
    if importlib.util.find_spec("triton") is None:
        return "needs Triton"
    import triton

    if HAS_GPU:
        return None
    if importlib.util.find_spec("numpy") is None:
        return "Triton's interpreter needs NumPy"
    import numpy

    if _version(triton) < (3, 7) and _version(numpy) >= (2, 4):
        return "this Triton's interpreter needs numpy<2.4"
    return None


def _version(module):
    return tuple(int(part) for part in module.__version__.split(".")[:2])


# Triton reads this when it is imported. Tests that need its compiler start a process without it.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
WHY_NO_TRITON = _why_no_triton()
# What the trials must find. The library itself looks at no version.
HAS_GLUON = importlib.util.find_spec("triton") is not None and _version(importlib.import_module("triton")) >= (3, 6)


def swept(*cases):
    """Cases for `parametrize` that a GPU always runs, and a machine without one only with `--all`."""
    marks = [] if HAS_GPU else [pytest.mark.exhaustive]
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=marks) for case in cases]


class Route(NamedTuple):
    name: str
    place: torch.device
    target: Solution | str  # one solution, or a back end left to choose its own

    def __str__(self):
        return f"{self.place.type}-{self.name}"

    @property
    def backend(self):
        return self.target if isinstance(self.target, str) else self.target.backend

    @property
    def is_interpreted(self):
        return self.backend == "triton" and self.place.type == "cpu"

    @contextlib.contextmanager
    def forced(self):
        """A route may decline a call, for one of the limits in `forced`. Whatever serves it must be right too."""
        with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
            warnings.simplefilter("ignore", TableWarning)
            if isinstance(self.target, str):
                patch.setenv("AITER_GEMM_BACKEND", self.target)
                state.reset()
                yield
            else:
                with state.forcing(self.target):
                    yield


def _triton(name, kernel, **params):
    marks = [pytest.mark.triton]
    if params.get("tma") and HAS_GPU and not IS_HOPPER:
        marks.append(pytest.mark.skip(reason="needs TMA"))
    solution = Solution.of("triton", kernel, **{**params, "pdl": params.get("pdl", 0) * IS_HOPPER})
    return pytest.param(Route(name, TRITON_PLACE, solution), marks=marks)


LIBRARIES = ("hipblaslt", "rocblas") if IS_AMD else ("cublaslt",)
TRITON_ROUTES = [
    # The interpreter's time goes by the number of blocks, whatever their size.
    _triton("gemv", "gemv", block_m=4 if HAS_GPU else 8, block_n=8 if HAS_GPU else 16, block_k=256, pdl=1),
    _triton("split_k", "split_k", block_m=16, block_n=64, block_k=64, split=4, stages=3),
    _triton("warp_k", "split_k", block_m=16, block_n=16, block_k=128, split=3, warp_k=1),
    _triton("split_k_as_on_amd", "split_k", block_m=16, block_n=32, block_k=64, split=3, xcds=8, gather=1),
    _triton("split_k_tma", "split_k", block_m=32, block_n=64, block_k=128, split=2, tma=1),
    _triton("tiled", "tiled", block_m=64, block_n=64, block_k=64, xcds=3),
    _triton("tiled_tma", "tiled", block_m=64, block_n=64, block_k=64, tma=1, persistent=1),
]
ROUTES = [
    *(Route(kernel, CPU, Solution("torch", kernel)) for kernel in ("default", "fp32", "swap", "swap_fp32")),
    *(pytest.param(Route(name, GPU, name), marks=pytest.mark.gpu) for name in ("torch", "scaled_mm", *LIBRARIES)),
    *TRITON_ROUTES,
]


class Inputs(NamedTuple):
    """The arguments of `tgemm.mm`, in order."""

    inp: torch.Tensor
    weights: torch.Tensor
    bias: torch.Tensor | None = None
    otype: torch.dtype | None = None
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    scale_c: torch.Tensor | None = None

    def expected(self, tf32=False):
        return reference(Operands(*self), tf32)


def make_inputs(shape, place, seed=0):
    return Inputs(*products.make_operands(shape, place, seed)[:7])


def inputs_for(place, m, n, k, dtype="bf16", outdtype=None, seed=0, **fields):
    problem = Problem(m, n, k, dtype, dtype, outdtype or dtype, **fields)
    return make_inputs(Shape(problem), place, seed)


def mm_call(*arguments, **keywords):
    return call_of(linear.check(Operands(*arguments, **keywords)))


def call_on(device, problem):
    """As on a card that this machine need not have."""
    return products.call_for(Shape(problem), CPU)._replace(device=device)


def scalar(value, place):
    return torch.tensor([value], dtype=torch.float32, device=place)


def assert_right(result, inputs, tf32=False):
    inputs = Inputs(*inputs)
    assert result.dtype == (inputs.otype or inputs.inp.dtype)
    error = inputs.expected(tf32).error(result.detach())
    assert error <= 1, f"{error} times the error allowed"


def checked_mm(*inputs, tf32=False):
    """Runs the product into a poisoned output and into a new one, and checks every element of both."""
    inputs = Inputs(*inputs)
    x, w = inputs[:2]
    out = poisoned((*x.shape[:-1], len(w)), inputs.otype or x.dtype, x.device)
    assert tgemm.mm(*inputs, out=out) is out
    result = tgemm.mm(*inputs)
    assert result.is_contiguous()
    expected = inputs.expected(tf32)
    assert result.dtype == out.dtype
    errors = expected.error(out), expected.error(result)
    assert max(errors) <= 1, f"{errors} times the error allowed, by {tgemm.explain(*inputs)}"
    return result


def operands_for(place, m, n, k, dtype="bf16", outdtype=None, wdtype=None, seed=0, **fields):
    """By default the result of narrow operands is fp16 on a CPU, to which Triton's interpreter can round."""
    narrow = "fp16" if place.type == "cpu" else "bf16"
    outdtype = outdtype or (dtype if dtype in ("bf16", "fp16", "fp32") else narrow)
    problem = Problem(m, n, k, dtype, wdtype or dtype, outdtype, **fields).on(identify(place).arch)
    assert products.unsupported(Shape(problem), place) is None
    return products.make_operands(Shape(problem), place, seed)


def awq_operands(place, m, n, k, group=128, dtype="fp16", **fields):
    return operands_for(place, m, n, k, dtype, wdtype="int4", scale=f"none/1x{group}", op="awq", **fields)


def fused(operands, activation, residual=None):
    """With sums of about 2, where the activations bend. `residual` is its type."""
    x, n = operands.x, call_of(operands).problem.n
    if x.itemsize > 1:
        operands = operands._replace(x=x * (2 / x.shape[-1] ** 0.5))
    elif operands.scale_a is not None:
        operands = operands._replace(scale_a=operands.scale_a * (4 / x.shape[-1] ** 0.5))
    if operands.bias is not None:
        operands = operands._replace(bias=operands.bias / x.shape[-1] ** 0.5)
    shape = *x.shape[:-1], n // 2 if activation == "swiglu" else n
    return operands._replace(
        activation=activation, residual=residual and torch.randn(shape, device=x.device).to(residual)
    )


def assert_close(result, expected, about=""):
    error = expected.error(result.detach())
    assert error <= 1, f"{error} times the error allowed {about}"


def compute(operands):
    return path.run(path.as_checked, operands)


def checked(operands, served_by=None):
    """As `checked_mm` for any product, and with an addend in place too."""
    call = call_of(operands)
    route = state.select(call).explanation()
    assert served_by in (None, route.solution, route.backend), route
    expected, about = reference(operands), f"at {call.problem}, by {route}"
    result = compute(operands._replace(out=None))
    assert result.is_contiguous() and result.dtype == operands.otype
    assert_close(result, expected, about)
    written = [operands._replace(out=poisoned(result.shape, result.dtype, result.device))]
    if operands.addend is not None and operands.addend.dtype == result.dtype:
        both = operands.addend.clone(memory_format=torch.contiguous_format)
        written.append(operands._replace(addend=both, out=both))
    for each in written:
        assert_close(compute(each), expected, about)
    return result


def checked_call(function, *arguments, like, **keywords):
    """A public function that makes its own result, against the reference for the operands `like`."""
    result = function(*arguments, **keywords)
    out = poisoned(result.shape, result.dtype, result.device)
    compute(operation.checked_operands(function, *arguments, **keywords)._replace(out=out))
    assert result.dtype == like.otype
    expected = reference(like)
    for each in (result, out):
        assert_close(each, expected)
    return result


def padded(tensor, offset=1, gap=3):
    """The same values in a buffer of NaN or of set bits, off its start and with gaps between the rows."""
    shape = (*tensor.shape[:-1], tensor.shape[-1] + offset + gap)
    buffer = torch.full((*shape[:-1], shape[-1] * tensor.element_size()), 255, dtype=torch.uint8, device=tensor.device)
    return buffer.view(tensor.dtype)[..., offset : shape[-1] - gap].copy_(tensor)


def column_major(tensor):
    return tensor.mT.contiguous().mT


def row_for(problem, solution, place=CPU, **device_fields):
    return Row(identify(place)._replace(**device_fields), problem, solution, running_version(solution.backend, place))


def write_rows(path, *rows):
    """Writes rows in the order given, so that the first is on line 2."""
    texts = [table_text(Table("", [row], [], [], [])).splitlines() for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in [texts[0][0], *(text[1] for text in texts)]))
    return path


def jit_trace(*arguments, **keywords):
    """torch 2.16 has no `torch.jit.trace`, but the tracer is still there for its ONNX exporter."""
    return (getattr(torch.jit, "trace", None) or torch.jit._trace.trace)(*arguments, **keywords)


def child_environment(**extra):
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | extra


def run_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=child_environment(**environment))
