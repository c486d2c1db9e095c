"""What the tests of batch invariance share."""

import torch

from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import reference
from support import assert_close, compute

BLOCKS = {"dtype": "fp8", "scale": "1x128/128x128"}
INT4 = {"dtype": "fp16", "wdtype": "int4", "scale": "none/1x128"}
WEIGHTS = {
    "bf16": {"bias": True},
    "fp32 sums": {"dtype": "fp16", "outdtype": "fp32"},
    "fp32": {"dtype": "fp32", "bias": True},
    "transposed": {"b_major": "mn", "outdtype": "fp32"},
    "shuffled": {"preshuffled": True, "outdtype": "fp32"},
    "fp8 tensor": {"dtype": "fp8", "scale": "tensor", "outdtype": "fp32", "bias": True},
    "fp8 rows": {"dtype": "fp8", "scale": "row", "outdtype": "fp32", "bias": True},
    "fp8 blocks": {**BLOCKS, "outdtype": "fp32"},
    "int4": {**INT4, "op": "lowbit", "bias": True},
    "mxfp4": {"wdtype": "fp4", "scale": "none/1x32", "op": "lowbit"},
    "awq": {**INT4, "op": "awq"},
    "fp8 x fp4": {"dtype": "fp8", "wdtype": "fp4", "scale": "1x128/1x32/ue8m0", "outdtype": "fp32"},
}


def rows_of(operands, rows):
    changed = {"x": operands.x.view(torch.uint8)[rows].view(operands.x.dtype)}
    for name in ("scale_a", "residual"):
        if (held := getattr(operands, name)) is not None and held.numel() > 1:
            changed[name] = held[rows]
    return operands._replace(**changed)


def assert_invariant(operands, product=compute):
    """Rows alone, reversed and shifted, and among rows of NaN and infinity."""
    m, whole = len(operands.x), product(operands)
    assert_close(whole, reference(operands))
    every = torch.arange(m, device=whole.device)
    for rows in (every[:1], every[-1:], every[1:8].flip(0), every[3:]):
        assert same_bits(product(rows_of(operands, rows)), whole[rows]), f"with {len(rows)} rows"
    spoilt = rows_of(operands, every)
    spoilt.x[::3], spoilt.x[2::3] = (whole.new_tensor(each, dtype=torch.float32) for each in (torch.nan, torch.inf))
    assert same_bits(product(spoilt)[1::3], whole[1::3])


def sizes_for(place):
    return (1210, 1024, 1536) if place.type == "cuda" else (41, 80, 1024)
