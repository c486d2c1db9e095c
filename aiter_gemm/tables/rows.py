"""What a table and a shape list hold, and the columns of format version 1."""

from collections.abc import Sequence
from typing import NamedTuple

from ..core.device import Device
from ..core.problem import GROUPED, Problem, Solution
from ..formats import FORMATS

FORMAT_VERSION = 1
COLUMNS = (
    "format", "gfx", "cu_num", "device",
    "op", "B", "M", "N", "K", "bias", "dtype", "wdtype", "outdtype", "scaleAB", "recipe",
    "amajor", "bmajor", "smajor", "tf32", "accumulate", "bpreshuffle", "lda", "ldb",
    "libtype", "kernelName", "solidx", "params", "libver", "min_M",
    "us", "torch_us", "err", "tflops", "bw",
)  # fmt: skip
OPERATIONS = ("gemm", *GROUPED, *(name for name in FORMATS if name != "shuffled"))


class Shape(NamedTuple):
    """A problem to tune, with what is known about how a model meets it."""

    problem: Problem
    lda: int = 0  # the stride between rows of A (columns, if it is MN-major); 0 when it is dense
    ldb: int = 0
    calls: int = 1
    layers: tuple[str, ...] = ()  # the names of those that have this shape, if they are known

    @classmethod
    def laid_out(cls, problem: Problem, lda: int, ldb: int) -> "Shape":
        """Keeps a stride only if it leaves gaps."""
        a_dense, b_dense = dense_strides(problem)
        return cls(problem, lda if lda > a_dense else 0, ldb if ldb > b_dense else 0)


def dense_strides(problem: Problem) -> tuple[int, int]:
    return problem.k if problem.a_major == "k" else problem.m, problem.k if problem.b_major == "k" else problem.n


class Evidence(NamedTuple):
    us: float | None = None
    torch_us: float | None = None
    err: float | None = None  # the worst element's error, as a share of the error allowed
    tflops: float | None = None
    bw: float | None = None  # GB/s

    @property
    def plausible_us(self) -> float | None:
        return _plausible(self.us)

    @property
    def gain(self) -> float | None:
        """How many times as fast as torch, if both times are known."""
        us, torch_us = _plausible(self.us), _plausible(self.torch_us)
        return torch_us / us if us and torch_us else None


def _plausible(us: float | None) -> float | None:
    """Other tools write 0, -1 or infinity where a run has failed."""
    return us if us is not None and 1e-3 <= us <= 1e12 else None


class Row(NamedTuple):
    device: Device
    problem: Problem
    solution: Solution
    libver: str = ""
    evidence: Evidence = Evidence()
    lda: int = 0
    ldb: int = 0
    min_m: int = 0
    extras: tuple[tuple[str, str], ...] = ()  # cells of the columns that this version does not know
    file: str = ""
    line: int = 0

    @property
    def key(self) -> tuple[Device, Problem]:
        return self.device, self.problem

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    def turns_away(self, problem: Problem) -> bool:
        """Such a call goes to the default rule, as a later row may have the same kernel, or one never timed there."""
        return problem.m < self.min_m


class Table(NamedTuple):
    file: str
    rows: list[Row]
    errors: Sequence[str] = ()  # one for each row that could not be read
    notes: Sequence[str] = ()  # title and comment lines
    extra_columns: Sequence[str] = ()
