"""A linear layer's `forward`, which knows the sizes that torch serves best.

Between two layers of a model the processor's caches go cold, and each question to a tensor then takes most of a
microsecond. So this asks few, keeps to plain tuples and dicts, and wins time back by not going through the module's
`__getattr__`.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing
from torch.nn import Linear, Parameter
from torch.nn import functional as F  # TorchScript reads torch's own source for the run's `forward`, with these names.
from torch.overrides import has_torch_function_unary

from ...backends.pytorch.ops import linear
from ...core.call import Call
from ...core.checks import autocast_type
from ...core.elements import FLOATS
from ...core.operands import ALIGNMENT, Operands
from ...core.settings import sums_in_fp16
from ...core.torch_internals import compiles_callees
from ...dispatch import state, tally
from ...dispatch.state import known_layers
from ...dispatch.tally import unsaved
from ...formats import marks
from ...formats.shuffled import is_marked
from ...ops.describe import call_of
from ...ops.entry import is_in_memory
from ...ops.linear import check as check_mm
from ...ops.path import Check, run
from .leaving import ToTorch

# The plan for a call that goes to torch, or None for one that needs the call path.
Verdict = Callable[[Call], ToTorch | None]
# Whether a call goes to torch. Where it does so only outside a capture, a function that gives the current stream.
_Route = bool | Callable[[], int]


def make_forward(
    check: Check, verdict: Verdict, hook: Callable[..., Tensor] | None = None, may_learn: Callable[[], bool] = bool
) -> Callable[..., Tensor]:
    """For a patched layer. Or with `hook`, for `nn.Linear` itself for as long as `F.linear` is that function."""

    def forward(self: Any, input: Tensor) -> Tensor:
        if is_dynamo_compiling():
            return F.linear(input, self.weight, self.bias) if hook else run(check, (input, self.weight, self.bias))
        known, own = known_layers.get(id(self)), self.__dict__
        if known and type(input) is Tensor and not has_torch_function_unary(input):
            kind, address, bias_kind, routes, sample, _ = known
            held = own["_parameters"]
            weights, bias = held.get("weight"), held.get("bias", self)
            try:  # The address changes when the weights are moved or cast.
                is_same = type(weights) is Parameter and weights.data_ptr() == address and type(bias) is bias_kind
                is_dense = hook or (input.is_contiguous() and not input.data_ptr() % ALIGNMENT)
            except RuntimeError:  # Sparse tensors have none, nor has an input under `vmap`.
                is_same = False
            if is_same and type(self) is kind and "weight" not in own and "bias" not in own:
                if hook:
                    if F.linear is not hook:
                        return F.linear(input, weights, bias)
                # A patched layer also minds the rows of its gradients, rounds once, and reads shuffled bytes.
                elif (
                    is_grad_enabled() or not is_dense or "is_shuffled" in vars(weights)
                    or (sample.x.dtype is torch.float16 and sums_in_fp16())
                ):  # fmt: skip
                    return run(check, (input, weights, bias))
                if (route := routes.get(elements := input.numel())) is None:
                    route = _decide(routes, elements, sample, verdict)
                # torch never captures the default stream, and asking is a driver call.
                if route is True or (route and not (route() and is_current_stream_capturing())):
                    unsaved[0] += 1
                    if unsaved[0] >= unsaved[1]:
                        tally.save()
                    return linear(input, weights, bias)
                return run(check, (input, weights, bias))
        weights, bias = self.weight, self.bias
        is_linear = (type(self) if hook else type(self).__base__) is Linear  # Another class may compute its weights.
        if is_linear and not compiles_callees() and (may_learn() if hook else _is_uncast(input)):
            _learn(self, Operands(input, weights, bias), verdict)
        return F.linear(input, weights, bias) if hook else run(check, (input, weights, bias))

    return forward


def _is_uncast(x: Any) -> bool:
    return type(x) is Tensor and not autocast_type(x)


def _decide(routes: dict[int, _Route], elements: int, sample: Call, verdict: Verdict) -> _Route:
    if type(elements) is not int or compiles_callees():  # A tracer or the compiler is watching.
        return False
    if len(routes) >= state.MAX_PLANS:
        routes.clear()
    plan = verdict(sample._replace(problem=sample.problem._replace(m=elements // sample.problem.k)))
    routes[elements] = route = False if plan is None else plan.stream if plan.in_graphs else True
    return route


def _learn(layer: Any, given: Operands, verdict: Verdict) -> None:
    """All layers of a kind share their routes, which are by the number of the input's elements."""
    began, (x, weights, bias) = state.epoch, given[:3]
    if type(x) is not Tensor or type(weights) is not Parameter or not (bias is None or type(bias) is Parameter):
        return
    if layer._parameters.get("weight") is not weights or marks.any_made or has_torch_function_unary(x):
        return
    if is_marked(weights) or weights.dtype not in FLOATS or not (weights.is_cuda or weights.is_cpu):
        return
    if not (is_in_memory([x, weights]) and x.is_contiguous() and x.numel() and weights.numel()):
        return
    address, of_bias = weights.data_ptr(), bias is not None and (bias.dtype, bias.stride(), bias.data_ptr() % ALIGNMENT)
    key = verdict, weights.shape, weights.stride(), weights.dtype, weights.device, address % ALIGNMENT, of_bias, x.dtype
    if (shared := state.shortcuts.get(key)) is None:
        try:
            with torch.no_grad():
                shared = {}, call_of(check_mm(given))
        except (TypeError, ValueError):  # The call itself says what is wrong.
            return
        state.keep_shortcut(key, shared, began)
    name, forget = id(layer), known_layers.pop
    watch = weakref.ref(layer, lambda _: forget(name, None))  # Another layer may get its id.
    state.keep_layer(name, (type(layer), address, type(bias), *shared, watch), began)
