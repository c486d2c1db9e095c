"""aiter's `checkAllclose`. It is far looser than `accuracy`, which is what the tuner and our tests use."""

import torch


def checkAllclose(
    a: torch.Tensor,
    b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    tol_err_ratio: float = 0.05,
    msg: str = "",
    printNum: int = 8,
    printLog: bool = True,
    max_abs_delta: float | None = None,
    catastrophic_check: bool = False,
) -> float:
    """The share of elements of `a` that are not close to the reference `b`. A mismatch alone raises nothing.

    It is a catastrophe if an element that is not close is off by more than `max_abs_delta`. Without that limit,
    `catastrophic_check` makes one of any NaN or infinity, and of an error above half of `b`'s largest magnitude.
    A catastrophe raises `AssertionError`. With `printLog` off it instead turns a share below `tol_err_ratio` into 1.
    """
    common = _comparable(a.dtype, b.dtype)
    a, b = torch.broadcast_tensors(a.detach().to(common), b.detach().to(common))
    apart = ~torch.isclose(a, b, rtol=rtol, atol=atol)
    count = int(apart.sum())
    heading = f"{msg}[checkAllclose atol={atol} rtol={rtol}]"
    if not count:
        if printLog:
            print(f"{heading} passed")
        return 0
    share = count / apart.numel()
    got, wanted = a[apart].double(), b[apart].double()
    worst = float((got - wanted).abs().max())
    is_catastrophe = _is_catastrophe(a, b, worst, max_abs_delta, catastrophic_check)
    if not printLog:
        return 1.0 if is_catastrophe and share < tol_err_ratio else share
    summary = f"{count} of {apart.numel()} elements ({share:.1%}) differ, by up to {worst:.4g}"
    verdict = "catastrophic" if is_catastrophe else "failed" if share > tol_err_ratio else "warning"
    print(f"{heading} {verdict}: {summary}")
    if verdict != "warning":
        print(f"    a: {got[:printNum].tolist()}\n    b: {wanted[:printNum].tolist()}")
    if is_catastrophe:
        raise AssertionError(f"{msg}catastrophic error: {summary}")
    return share


def _comparable(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """torch has no arithmetic in fp8."""
    first, second = (
        torch.float32 if each.is_floating_point and each.itemsize == 1 else each for each in (first, second)
    )
    return torch.promote_types(first, second)


def _is_catastrophe(a: torch.Tensor, b: torch.Tensor, worst: float, limit: float | None, by_magnitude: bool) -> bool:
    if limit is not None:
        return not worst <= limit  # A NaN is beyond any limit.
    if not (by_magnitude and b.is_floating_point()):
        return False
    return not (a.isfinite().all() and b.isfinite().all()) or worst > max(1.0, float(b.abs().max())) / 2
