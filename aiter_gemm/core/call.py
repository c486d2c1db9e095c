"""An exact call: everything about the tensors but their addresses and values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .device import Device
from .elements import cdiv
from .epilogue import Epilogue
from .operands import Operand, Operands
from .problem import K_GROUPED, Problem
from .settings import Launches

# Up to this M, a GPU reads encoded weights as they lie. Beyond it, a copy in a faster form may repay itself.
NO_COPY_UP_TO_M = 128

# Up to the first, each M may have a default kernel of its own. Then come steps, and beyond the last nothing changes.
EXACT_UP_TO_M, M_STEP, LAST_STEP_M = 256, 64, 16384

BATCHES, SHUFFLED = "batches", "shuffled weights"
ROW_SCALES, BLOCK_SCALES, GROUPS = "row scales", "block scales", "groups"
PER_BATCH, BYTE_SCALES = "scales or a bias for each matrix of a batch", "block scales in single bytes"
FLAT_MULTIPLE = 128  # of the length of each group of K, where each is a matrix of its own

# The tensors may have any shapes, but their memory is always as the call describes it. The result is `out` if given.
Plan = Callable[[Operands], torch.Tensor]


def step_of(m: int) -> int:
    """The M whose default kernel serves this one."""
    return m if m <= EXACT_UP_TO_M else min(cdiv(m, M_STEP) * M_STEP, LAST_STEP_M)


class Inlined(NamedTuple):
    """A function's body, which its attribute `inlined` offers to callers that are written out themselves.

    The lines read a tensor only as `operands.NAME.data_ptr()`. `values` has their other names.
    """

    lines: tuple[str, ...]
    values: dict[str, Any]


class Grouping(NamedTuple):
    """What the host knows of a grouped call, beyond the sizes that it expects."""

    layout: Operand  # int32 on the device: ids, ends, counts or lengths. Nothing has checked its values.
    m: int  # of the tensors
    k: int
    alignment: int  # of each group's start, if the layout holds ends, and otherwise 0
    scale_columns: int  # how many scales, or words of them, lie along K


class Call(NamedTuple):
    problem: Problem
    device: Device
    place: torch.device
    shape: tuple[int, ...]  # of the result
    x: Operand
    w: Operand
    y: Operand
    scale_a: Operand | None = None
    scale_b: Operand | None = None
    epilogue: Epilogue = Epilogue()
    has_out: bool = False
    zeros: Operand | None = None
    grouping: Grouping | None = None  # With one, an operand's `batch_stride` leads from group to group, or is 0.
    torch_sums_in_fp16: bool = False  # by a global setting, which then rules out its fp16 products
    launches: Launches = Launches()
    format: str = ""  # as in `Operands`

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K of the tensors."""
        return (self.grouping.m, self.problem.n, self.grouping.k) if self.grouping else self.problem[:3]

    @property
    def features(self) -> set[str]:
        """What the call asks for beyond a linear layer with per-tensor scales, in words for a refusal."""
        problem = self.problem
        is_batched = problem.batch > 1 and not self.grouping
        asked = {
            BATCHES: is_batched, PER_BATCH: is_batched and (problem.bias or any(self.scales)), GROUPS: self.grouping,
            BYTE_SCALES: problem.blocks and any(each and each.dtype == torch.uint8 for each in self.scales),
            ROW_SCALES: problem.scale == "row", BLOCK_SCALES: problem.blocks, SHUFFLED: problem.preshuffled,
            "int8": problem.dtype == "int8", "fp4": "fp4" in (problem.dtype, problem.wdtype),
            f"{problem.wdtype if self.grouping else problem.op} weights": problem.is_packed, **self.epilogue.features,
        }  # fmt: skip
        return {feature for feature, is_asked in asked.items() if is_asked}

    def beyond(self, name: str, *features: str) -> str | None:
        """The refusal of a back end that has just these features. One that is added later is refused too."""
        lacking = sorted(self.features.difference(features))
        return f"{name} does not take {' or '.join(lacking)}" if lacking else None

    @property
    def is_microscaled(self) -> bool:
        """Whether AMD's loop for values with exponents takes these. gfx950 has instructions for it."""
        problem, blocks = self.problem, self.problem.blocks
        if not self.device.is_amd or not blocks:
            return False
        is_packed = all(each and each.dtype in (torch.int32, torch.uint8) for each in (self.scale_a, self.scale_b))
        has_runs = blocks.a_rows == blocks.b_rows == 1 and blocks.a_depth % 32 == blocks.b_depth % 32 == 0
        is_along_k = problem.a_major == problem.b_major == "k" and problem.op != K_GROUPED
        formats = {problem.dtype, problem.wdtype}
        is_wanted = self.device.arch == "gfx950" or "fp4" in formats  # Other cards widen both operands to bf16.
        return (
            is_packed
            and has_runs
            and is_along_k
            and is_wanted
            and (self.device.arch != "gfx950" or "e4m3fnuz" not in formats)
        )

    @property
    def scales(self) -> tuple[Operand | None, ...]:
        return self.scale_a, self.scale_b, self.epilogue.scale_c

    @property
    def has_aligned_operands(self) -> bool:
        return self.x.has_aligned_rows(self.problem.k) and self.w.has_aligned_rows(self.problem.k)

    @property
    def matrices(self) -> tuple[tuple[Operand, int, int], ...]:
        """The weights, the input and the result, each with its numbers of rows and columns."""
        m, n, k = self.problem[:3]
        return (self.w, n, k), (self.x, m, k), (self.y, m, n)

    @property
    def stored_matrices(self) -> tuple[tuple[Operand, int, int], ...]:
        """`matrices` and any addend or residual, with an MN-major operand as its transpose."""
        w, x, y = self.matrices
        operands = (
            (each.transposed, columns, rows) if major == "mn" else (each, rows, columns)
            for (each, rows, columns), major in ((w, self.problem.b_major), (x, self.problem.a_major))
        )
        return *operands, y, *([(added, *y[1:])] if (added := self.epilogue.added) else [])

    @property
    def fits_blas(self) -> bool:
        """Vendor libraries take 32-bit sizes, and their kernels may use 32-bit offsets within a tile."""
        strides = (stride for matrix, _, _ in self.stored_matrices for stride in matrix.strides)
        return max(*self.problem[:3], self.problem.batch) < 2**31 and max(strides) <= 2**24
