"""What every public product offers beside its call: `explain` and `warmup`."""

import types
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from ..core.operands import Operands
from ..dispatch import state
from ..dispatch.select import Explanation
from ..formats.tensor import FormattedTensor
from . import operator
from .describe import call_of
from .warmup import Weight, budget_of, sizes_of, warm

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class Operation(Protocol[P, R]):
    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R: ...

    def explain(self, *arguments: P.args, **keywords: P.kwargs) -> Explanation:
        """How the call would be served. It may compile a kernel or start a library, but computes nothing."""

    def warmup(
        self, *arguments: Any, m: int | Iterable[int] | None = None, tune: bool = False, budget: float | None = None,
        **keywords: Any,
    ) -> None:  # fmt: skip
        """Readies calls like this one at every M, at each up to `m`, or at each in `m`. No argument is written.

        With `tune`, shapes that have no row are first tuned, for at most `budget` seconds (60 by default).
        """


def operation(function: Callable[P, R]) -> Operation[P, R]:
    """For a public function that calls `run`. It is no wrapper, which would cost each call time."""

    def explain(*arguments: Any, **keywords: Any) -> Explanation:
        return state.select(call_of(checked_operands(function, *arguments, **keywords))).explanation()

    def warmup(
        *arguments: Any, m: int | Iterable[int] | None = None, tune: bool = False, budget: float | None = None,
        **keywords: Any,
    ) -> None:  # fmt: skip
        weight = Weight.of(checked_operands(function, *arguments, **keywords))
        warm([weight], sizes_of("m", m), budget_of(tune, budget))

    vars(function).update(explain=explain, warmup=warmup)
    return cast(Operation[P, R], function)


def checked_operands(function: Any, *arguments: Any, **keywords: Any) -> Operands:
    """What a public function would multiply. A copy of it is called, in which the name `run` only takes notes."""
    found = []
    names = function.__globals__ | {"run": lambda check, given, flags=(): found.append((check, given, flags))}
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    copy(*arguments, **keywords)
    check, given, flags = found[0]
    operands = check(Operands(*given), *flags)
    return operator.unwrapped(operands) if isinstance(operands.w, FormattedTensor) else operands
