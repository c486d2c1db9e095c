"""A program for `aiter-gemm run`. The table has a row that routes bf16 4 x 32 x 64 to another of torch's kernels."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import aiter_gemm  # before torch, which the package then imports

# isort: split
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from aiter_gemm.backends.pytorch import ops
from aiter_gemm.dispatch import tally

warnings.simplefilter("ignore", FutureWarning)
warnings.simplefilter("error", torch.jit.TracerWarning)
layer = nn.Linear(64, 32, bias=False).bfloat16().requires_grad_(False)
layer.weight.random_(-2, 3)
x, w = torch.randint(-2, 3, (4, 64)).bfloat16(), layer.weight
exact = (x.double() @ w.double().T).bfloat16()  # Small whole numbers leave nothing to round.
swaps = []
swapped = ops._swapped
ops._swapped = lambda *arguments: swaps.append(1) or swapped(*arguments)


def served(call, by_the_row, counted=1):
    def calls():
        totals = tally.totals(Path(tally.folder()))
        return totals[tally.ROUTED].total() + totals[tally.LEFT].total()

    for _ in range(2):
        swaps.clear()
        before = calls()
        assert torch.equal(call(), exact[: len(call())]) and len(swaps) == 2 * by_the_row
        assert counted is None or calls() - before == 2 * counted


def plain_calls():
    served(lambda: layer(x), True)
    served(lambda: layer(x.repeat(10, 1))[:4], False)
    served(lambda: F.linear(x, w), True)
    served(lambda: F.linear(weight=w, input=x), True)
    served(lambda: F.linear(x.float(), w.float()).bfloat16(), False)
    served(lambda: F.linear(x, w, torch.zeros(()).bfloat16()), False)
    served(lambda: F.linear(x, w, out=torch.empty_like(exact)), False)
    assert torch.equal(F.linear(x, w[0]), exact[:, 0])
    for arguments, error in (
        ((x[:, :8], w), RuntimeError),
        ((x,), TypeError),
        ((x, None), TypeError),
        ((1, w), TypeError),
    ):
        try:
            F.linear(*arguments)
        except error as found:
            assert "inp " not in str(found)
        else:
            raise AssertionError


def identity():
    class Holder:
        function = F.linear

    assert F.linear is torch._C._nn.linear is not ops.linear and Holder().function is F.linear
    assert pickle.dumps(F.linear, 0).startswith(b"ctorch._C._nn\nlinear")
    assert b"aiter_gemm" not in pickle.dumps(layer) and pickle.loads(pickle.dumps(F.linear)) is F.linear
    served(lambda: copy.deepcopy(layer)(x), True)


class Doubled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is F.linear:
                left, right = arguments
                return 2 * left @ right.T
            return function(*arguments, **keywords or {})


def subclasses_and_modes():
    class Notes(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    class Annotated(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            return super().__torch_function__(function, types, arguments, keywords or {})

    halved, seen = (w / 2).as_subclass(Doubled), []
    served(lambda: F.linear(x, halved), False)
    served(lambda: F.linear(x, Annotated(w, requires_grad=False)), True)
    with Notes():
        layer(x)
    assert seen == [F.linear]
    with torch.device("cpu"):
        served(lambda: layer(x), True)
        served(lambda: aiter_gemm.tgemm.mm(x.float(), w.float()).bfloat16(), False)
    compiled = torch.compile(lambda x, w: F.linear(x, w), fullgraph=True, backend="eager")
    served(lambda: compiled(x, halved), False, None)


def computed_weights():
    class Negated(nn.Linear):
        def __getattr__(self, name):
            return -super().__getattr__(name) if name == "weight" else super().__getattr__(name)

    other, shadowed = copy.deepcopy(layer), copy.deepcopy(layer)
    other(x), shadowed(x)
    other.__class__, vars(shadowed)["weight"] = Negated, -w
    served(lambda: -other(x), True)
    served(lambda: -shadowed(x), True)


def autocast_and_gradients():
    with torch.autocast("cpu"):
        served(lambda: layer(x), True)
        served(lambda: F.linear(x.float(), w), True)
    with torch.autocast("cpu", torch.float16):
        assert layer(x).dtype == torch.float16
    leaf = x.clone().requires_grad_()
    served(lambda: layer(leaf), True)
    assert torch.equal(torch.autograd.grad(layer(leaf).sum(), leaf)[0], w.sum(0).expand(4, 64))
    served(lambda: torch.vmap(layer)(x), False)


def saved_programs_need_only_torch():
    trace = getattr(torch.jit, "trace", None) or torch.jit._trace.trace
    script = getattr(torch.jit, "script", None) or torch.jit._script.script
    for module in script(layer), trace(layer, x):
        assert "aten::linear" in str(module.graph)
        served(lambda module=module: module(x), False, 0)
    assert [node.target for node in torch.fx.symbolic_trace(layer).graph.nodes].count(F.linear) == 1
    for strict in (False, True):
        exported = torch.export.export(layer, (x,), strict=strict)
        assert "aten.linear" in str(exported.graph) and "aiter_gemm" not in str(exported.graph)
        torch.export.save(exported, io.BytesIO())


def compiled_code():
    def compiled(function, **options):
        return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)

    for function in layer, lambda x: F.linear(x, weight=w):
        served(lambda each=compiled(function): each(x), True, None)  # noqa: B008
    served(lambda each=compiled(lambda x: layer(x), dynamic=True): each(x), True, None)  # noqa: B008
    graphs = []
    compiled(lambda x: F.linear(x, w.float()), backend=lambda graph, inputs: graphs.append(graph.code) or graph)(
        x.float()
    )
    assert "torch._C._nn.linear" in graphs[0] and "aiter_gemm" not in graphs[0]
    patched = aiter_gemm.patch(copy.deepcopy(layer)).double()
    served(lambda each=compiled(lambda x: patched(x)): each(x.double()).bfloat16(), False, None)  # noqa: B008

    def given_up(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            y = layer(x)
        return y

    graphs.clear()
    served(lambda: compiled(given_up, fullgraph=False, backend=lambda *a: graphs.append(a) or a[0])(x), 2, None)
    assert not graphs, graphs[0][0].print_readable(False)


def batch_invariance():
    """What has been learnt or compiled before does not hold inside."""
    torch.compiler.reset()
    wide, rows = nn.Linear(1024, 48).requires_grad_(False), torch.randn(70, 1024)
    compiled = torch.compile(lambda x: wide(x), fullgraph=True, backend="aot_eager", dynamic=True)
    for function in wide, lambda x: F.linear(x, wide.weight, wide.bias), compiled:
        for m in (1, 1, 5, 5, 70, 70):
            function(rows[:m])
        with aiter_gemm.batch_invariant():
            whole = aiter_gemm.tgemm.mm(rows, wide.weight, wide.bias)
            assert all(torch.equal(function(rows[:m]), whole[:m]) for m in (1, 1, 5, 5, 70, 70))


def our_commands_compare_with_torch():
    from aiter_gemm.tuner.cli import app  # noqa: F401

    # isort: split
    from aiter_gemm.tuner.benchmark import baseline

    assert F.linear is baseline.linear is ops.linear and not tally.folder()


for step in (
    plain_calls, identity, computed_weights, autocast_and_gradients, saved_programs_need_only_torch,
    subclasses_and_modes, compiled_code, batch_invariance, our_commands_compare_with_torch,
):  # fmt: skip
    step()
print("all held")
