"""Settings of the whole process: torch's, which nothing in the package changes, and those of our launches."""

from typing import NamedTuple

import torch

from . import environment


class Launches(NamedTuple):
    """What the user has asked of every product."""

    most_blocks: int = 0  # of a kernel whose blocks loop over their work; 0 for no limit
    pdl: bool | None = None  # in place of a solution's own `pdl`
    is_invariant: bool = False  # whether a row's bits must not depend on the other rows, nor on their number

    def blocks(self, wanted: int) -> int:
        return min(wanted, self.most_blocks or wanted)


launches = Launches()  # Whoever changes it drops the cached plans.
holds_invariant = False  # whether the program has asked for batch invariance; `dispatch.state` sets it


def launches_now() -> Launches:
    is_invariant = holds_invariant or environment.is_on("AITER_GEMM_BATCH_INVARIANT")
    return launches._replace(is_invariant=True) if is_invariant else launches


def reduces_fp32_precision(device_type: str) -> bool:
    """Whether torch may round fp32 operands of a product to TF32, or on a CPU to bf16."""
    # Once the newer setting has been used, reading `allow_tf32` raises.
    library = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


def sums_in_fp16() -> bool:
    """Whether torch's fp16 products on a GPU may keep their sums in fp16."""
    return torch.backends.cuda.matmul.allow_fp16_accumulation  # type: ignore[no-any-return]
