"""`F.linear` under `torch.compile`.

The compiler takes the hook for torch's function, so by default it makes the graph that it would make without us.
Where our operator is faster, a handler puts that in the graph instead. There is no public form of such a handler.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends.pytorch.ops import linear as torchs_linear
from ...core.errors import cause_of
from ...core.warning import warn_once
from ...dispatch import state, tally
from ...formats.tensor import FormattedTensor
from ..models import forward, gains
from . import first_pass
from .preceding import precede
from .sketch import sketch


def teach(dynamo: Any, hook: Any, body: Callable[..., Any], on_compile: Callable[[], None]) -> None:
    """`body` is the hook's Python function. Nothing here may fail the program's import."""
    try:
        # The compiler knows torch's function by a name that now leads to the hook. `allow_in_graph` and the table of
        # handlers both import much of torch, parts of which may be in the middle of their own import.
        dynamo.trace_rules._allowed_callable_ids.add(id(torchs_linear))
        # Where the compiler has given up on a caller, it would compile the hook as a function of its own.
        skip = dynamo.types.FrameAction.SKIP
        dynamo.eval_frame.set_code_exec_strategy(body.__code__, dynamo.types.FrameExecStrategy(skip, skip))
        # A callback of the usual kind would not survive the compiler's `reset`.
        precede(dynamo.callback_handler, "run_start_callbacks", lambda details: on_compile())
        owner = dynamo.variables.TorchInGraphFunctionVariable
        owner._get_handlers = staticmethod(_with_handler(owner._get_handlers, hook))
    except Exception as error:
        warn_once("compiler", f"with this torch, compiled code keeps torch's own linear ({cause_of(error)})")


def _with_handler(table: Any, hook: Any) -> Callable[[], Any]:
    def handlers() -> Any:
        table()[hook] = _handle
        return table()

    vars(handlers)["cache_clear"] = table.cache_clear
    return handlers


def _handle(variable: Any, tracer: Any, *arguments: Any, **keywords: Any) -> Any:
    """None leaves the call to the compiler. An exported program must run without us."""
    if tracer.output.export or torch.compiler.is_exporting():
        return None
    # The graph depends on this. Asked in this way, the compiler checks it before each call.
    _inline(tracer, state.is_batch_invariant)
    named = dict(zip(("x", "weights", "bias"), arguments, strict=False))
    named |= {{"input": "x", "weight": "weights"}.get(name, name): each for name, each in keywords.items()}
    try:
        reason = _why_left(tracer, **{name: _example(each) for name, each in named.items()})
    except (TypeError, ValueError):
        reason = "only torch takes such arguments"
    tally.cell(*((tally.LEFT_COMPILED, reason) if reason else (tally.COMPILED, "")))[0] += 1
    if reason and not state.is_batch_invariant():  # Otherwise our function takes the call, or says why it cannot.
        return None
    return _inline(tracer, _routed, **named)


def _inline(tracer: Any, function: Any, **named: Any) -> Any:
    return tracer.inline_user_function_return(torch._dynamo.variables.UserFunctionVariable(function), [], named)


def _routed(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return forward.linear(x, weights, bias)


def _example(variable: Any) -> Tensor | None:
    """The fake tensor that stands for an argument."""
    if variable.is_python_constant() and variable.as_python_constant() is None:
        return None
    if not isinstance(variable, torch._dynamo.variables.TensorVariable):
        raise TypeError
    kind = variable.python_type()
    if kind not in (Tensor, torch.nn.Parameter) and not issubclass(kind, FormattedTensor):
        raise TypeError
    return variable.as_proxy().node.meta["example_value"]  # type: ignore[no-any-return]


def _why_left(tracer: Any, x: Any, weights: Any, bias: Any = None) -> str | None:
    if isinstance(weights, FormattedTensor):
        return None
    weight = sketch(x, weights, bias)
    first_pass.meet(weight)
    if (gain := gains.slack(weight.sample)) is None:
        return "nothing is known to beat torch at the size that was compiled"
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weights, bias)):
        needed = gains.OPERATOR_US
    else:
        settings: Any = getattr(tracer.output.compiler_fn, "get_compiler_config", dict)() or {}
        needed = 0 if x.is_cuda and settings.get("triton.cudagraphs") else gains.COMPILED_US
    return None if gain[1] >= needed else "our operator would cost a product this small more than it gains"
