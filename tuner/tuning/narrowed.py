"""The base of back ends that offer only some of another's solutions."""

from typing import Any

from aiter_gemm.core.backend import Backend


class Narrowed:
    """Is `backend` in all that a subclass does not define."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        # Unpickling looks for methods before there is a back end to ask.
        return getattr(object.__getattribute__(self, "_backend"), name)
