"""What a back end must provide."""

from collections.abc import Hashable, Sequence
from typing import Protocol

import torch

from .call import Call, Plan
from .device import Device
from .problem import Solution

Parameters = dict[str, range | tuple[int, ...]]  # the values that each may take


class Backend(Protocol):
    """A source of kernels. Instances hold no state, so the tuner can send them to its workers."""

    name: str

    def runs_on(self, device: Device) -> bool:
        """False for another vendor's library, whose absence is then not worth a remark."""
        return True

    def version(self, place: torch.device) -> str:
        """One word, `name-version`, for the library that decides its speed; or empty. May raise `Declined`."""
        return ""

    def stale_on(self, tuned_on: Device, place: torch.device) -> str | None:
        """Why a solution that was tuned on that card means nothing on this one."""
        return None

    def confirm(self, call: Call, solution: Solution, libver: str) -> None:
        """Raises `Declined` if a solution that `prepare` has accepted cannot be trusted in this library's version."""
        return None

    def parameters(self, kernel: str) -> Parameters | None:
        """None if there is no such kernel."""
        return {} if kernel == "default" else None

    def invalid(self, solution: Solution) -> str | None:
        """Why no call could use this solution: an unknown kernel, or a parameter out of range."""
        if (allowed := self.parameters(solution.kernel)) is None:
            return f"{self.name} has no kernel {solution.kernel!r}"
        for name, value in solution.params:
            if (values := allowed.get(name)) is None:
                return f"{self.name} kernel {solution.kernel!r} has no parameter {name!r}"
            if value not in values:
                expected = f"{values[0]} to {values[-1]}" if isinstance(values, range) else f"one of {values}"
                return f"parameter {name} is {value}; expected {expected}"
        return None

    def declines(self, call: Call) -> str | None:
        """Why no solution could serve this call with every argument honoured."""

    def fuses(self, call: Call) -> bool:
        """Whether it applies the call's activation or residual in the same launch, so that its rows still hold."""
        return False

    def candidates(self, call: Call) -> list[Solution]:
        """What the tuner should try, for a call that is not declined. May raise `Declined`."""

    def default(self, call: Call) -> Solution:
        """A fair choice without measurements. May raise `Declined`."""

    def prepare(self, call: Call, solution: Solution) -> Plan:
        """Compile and bind, without launching the call. Raises `Declined` if the solution does not suit the call."""

    def builds(self, call: Call, solutions: Sequence[Solution] | None = None) -> dict[Solution, Hashable]:
        """Which of its default and `solutions`, or else its candidates, need compiling. One binary has one key."""
        return {}

    def build(self, call: Call, solution: Solution) -> None:
        """Compile one of `builds` into a cache on disk that other processes will find."""
        return None
