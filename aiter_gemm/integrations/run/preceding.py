"""A step in front of another package's method."""

import functools
from collections.abc import Callable
from typing import Any


def precede(owner: Any, name: str, action: Callable[[Any], object]) -> None:
    """`action` gets the first argument of each call."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def preceded(first: Any, *arguments: Any, **keywords: Any) -> Any:
        action(first)
        return method(first, *arguments, **keywords)

    setattr(owner, name, preceded)
