"""Whether torch's ROCm build has an fp8 product for a card.

That depends on the ROCm that torch was built for, and on the kernels that came with it. With 6.4, torch accepts a
Radeon and then refuses the only fp8 format that the card has. So each kind of product is tried.
"""

import functools

import torch

from ...core.call import Call
from ...core.device import as_current
from ...core.errors import Unavailable
from ...core.threads import in_new_thread
from ...core.torch_internals import scaled_mm
from ...core.transfers import to_device, to_host
from ...core.trials import why_fails
from ..capture import aside, is_capturing

_M, _N, _K = 32, 256, 512


def why_lacking(call: Call, is_fused: bool) -> str | None:
    """Unless the epilogue is fused, torch is asked only for sums in fp32."""
    if not call.device.is_amd:
        return None
    problem, place = call.problem, call.place
    has_bias, by_rows = is_fused and problem.bias, problem.scale == "row"
    feature = (
        f"torch's product of {problem.dtype} to {problem.outdtype if is_fused else 'fp32'}"
        f"{', with a bias' * has_bias}{', by rows' * by_rows}"
    )
    types = call.x.dtype, call.y.dtype if is_fused else torch.float32
    trial = functools.partial(_complaint, place, *types, has_bias, by_rows)

    def apart() -> str | None:
        return aside(place, trial) if place.type == "cuda" and is_capturing(place) else in_new_thread(trial)

    try:
        reason = why_fails(feature, place, apart)
    except Unavailable as error:
        return str(error)
    return reason and f"scaled_mm does not multiply {problem.dtype} with this torch ({reason})"


def _complaint(place: torch.device, dtype: torch.dtype, result: torch.dtype, bias: bool, by_rows: bool) -> str | None:
    def full(value: float, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return to_device(torch.full(shape, value, dtype=torch.float32, device="cpu").to(dtype), place)

    with as_current(place):
        x, w = full(1, dtype, _M, _K), full(1, dtype, _N, _K)
        a, b = (full(0.5, torch.float32, *shape * by_rows) for shape in ((_M, 1), (1, _N)))
        y = scaled_mm(x, w.t(), a, b, full(1, result, _N) if bias else None, None, result)
        return None if (to_host(y) == _K / 4 + bias).all() else "its result was wrong"
