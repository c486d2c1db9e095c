"""Makes a case's public call, and reaches the scratch memory that it used."""

from aiter_gemm.core import scratch
from aiter_gemm.tuner.benchmark.public import public_call


def held_scratch():
    return [pair for held in scratch._devices.values() for pair in held.by_stream.values()]


def spoil_workspaces():
    for workspace, _ in held_scratch():
        workspace.fill_(float("nan"))


def computed(operands):
    """The pretended card's new tensors start as NaN, as do those that a case brings."""
    out = None if operands.out is None else operands.out.clone()
    addend = out if operands.addend is operands.out else operands.addend
    tail = {"activation": operands.activation, "residual": operands.residual} if operands.activation else {}
    result = public_call(operands._replace(out=out, addend=addend))(**tail)
    return result if out is None else out
