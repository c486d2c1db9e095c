"""The two halves of a table row: what is asked, and how to compute it."""

import functools
from typing import NamedTuple

from .elements import ANY_FP8, FP8, cdiv, is_scaled_anyway, native_fp8

# The grouped operations. The first three group the rows of A: by an id for each row, by where each group ends, or in
# a buffer for each group, of which a count says how much is used.
BY_IDS, BY_ENDS, MASKED, K_GROUPED = GROUPED = "m_grouped_contiguous", "m_grouped_psum", "m_grouped_masked", "k_grouped"


class Blocks(NamedTuple):
    """How many rows, and how many elements of K, share a scale in A and in B."""

    a_rows: int
    a_depth: int
    b_rows: int
    b_depth: int


@functools.cache
def blocks_of(recipe: str) -> Blocks | None:
    """From a recipe that scales both operands in blocks, such as "1x128/128x128"."""
    sizes = [size for side in recipe.split("/")[:2] for size in side.split("x")]
    return Blocks(*map(int, sizes)) if len(sizes) == 4 else None


class Problem(NamedTuple):
    """A product of A `[M, K]` and B `[N, K]`, described coarsely enough to be a table key.

    For a grouped operation the sizes are those that the host expects of one group.
    """

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    wdtype: str = "bf16"
    outdtype: str = "bf16"
    bias: bool = False
    scale: str = "none"  # "none", "tensor", "row", or blocks. fp8 operands always count as scaled.
    a_major: str = "k"  # "k" or "mn": the dimension along which elements are adjacent
    b_major: str = "k"
    tf32: bool = False
    op: str = "gemm"
    batch: int = 1  # batches or groups
    accumulate: bool = False
    preshuffled: bool = False
    s_major: str = "k"  # of A's block scales

    @property
    def blocks(self) -> Blocks | None:
        return blocks_of(self.scale)

    @property
    def is_grouped(self) -> bool:
        return self.op in GROUPED

    @property
    def is_packed(self) -> bool:
        """Whether the weights are in a format with its own scales, whose name is then a dense operation's."""
        return self.scale.startswith("none/") if self.op in GROUPED else self.op != "gemm"

    @property
    def is_flat(self) -> bool:
        """Whether each group of K is a row-major matrix of its own, laid end to end with the others."""
        return self.op == K_GROUPED and self.a_major == "k"

    @property
    def group_size(self) -> int:
        """Of packed weights, whose recipe is such as "none/1x128"."""
        return int(self.scale.rpartition("x")[2])

    @property
    def is_encoded(self) -> bool:
        """Whether torch would in general need a decoded copy of the weights."""
        is_row_scaled_fp8 = self.scale == "row" and self.dtype in FP8
        return self.preshuffled or is_row_scaled_fp8 or self.dtype == "int8" or "/" in self.scale

    def tiles(self, height: int, width: int) -> int:
        return self.batch * cdiv(self.m, height) * cdiv(self.n, width)

    def on(self, arch: str) -> "Problem":
        """This problem with the portable name `fp8` replaced by the architecture's own format."""
        fields = {name: getattr(self, name) for name in ("dtype", "wdtype", "outdtype")}
        return self._replace(**{name: native_fp8(arch) for name, held in fields.items() if held == ANY_FP8})  # type: ignore[arg-type]

    def __str__(self) -> str:
        scaled_anyway = self.scale == "tensor" and is_scaled_anyway(self.dtype)
        words = [
            self.op != "gemm" and self.op,
            f"{self.m}x{self.n}x{self.k}",
            self.batch != 1 and f"B={self.batch}",
            self.dtype
            + (f"*{self.wdtype}" if self.wdtype != self.dtype else "")
            + (f">{self.outdtype}" if self.outdtype != self.dtype else ""),
            self.bias and "bias",
            self.scale != "none" and not scaled_anyway and f"scale={self.scale}",
            (self.a_major, self.b_major) != ("k", "k") and f"majors={self.a_major},{self.b_major}",
            self.s_major != "k" and f"smajor={self.s_major}",
            self.tf32 and "tf32",
            self.accumulate and "accumulate",
            self.preshuffled and "preshuffled",
        ]
        return " ".join(word for word in words if isinstance(word, str))


class Solution(NamedTuple):
    """A back end, one of its kernels, and that kernel's parameters sorted by name."""

    backend: str
    kernel: str = "default"
    params: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, backend: str, kernel: str = "default", **params: int) -> "Solution":
        return cls(backend, kernel, tuple(sorted(params.items())))

    @property
    def brief(self) -> str:
        """For a column of a report. A vendor's kernel names run to hundreds of characters."""
        index = dict(self.params).get("solidx")
        return f"{self.backend} {self.kernel if index is None else index}".removesuffix(" default")

    def __str__(self) -> str:
        return " ".join([self.backend, self.kernel, *(f"{name}={value}" for name, value in self.params)])
