"""Our launcher's arguments arrive, and the check fails when they are wrong."""

import pytest
import torch

from aiter_gemm.backends.triton import backend
from aiter_gemm.core.device import identify
from aiter_gemm.dispatch import state
from aiter_gemm.testing.reference import reference
from support import CPU

from .calls import computed, held_scratch, spoil_workspaces
from .cases import FAMILIES, dense, triton

launcher, probe = (pytest.importorskip(f"aiter_gemm.kernels.launching.{name}") for name in ("launcher", "probe"))
SMALL = triton("tiled", block_m=32, block_n=32, block_k=64, warps=2)


def error_of(case):
    operands = case.make()
    with state.forcing(case.solution(operands)):
        return reference(operands).error(computed(operands))


def describing(monkeypatch, change):
    """From here on, a launch is described for `change(call)`."""
    describe = backend._launch
    monkeypatch.setattr(backend, "_launch", lambda call, solution: describe(change(call), solution))


def with_row_stride(stride):
    return lambda call: call._replace(w=call.w._replace(strides=(stride, 1)))


def test_the_launchers_own_trial_passes(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda place: type("Stream", (), {"cuda_stream": 0}))
    launch = probe.describe(identify(CPU))
    assert probe.fault(launch, launcher.bind_directly(launch, identify(CPU), 0), CPU) is None
    assert [each.grid for each in card.launches] == [(3, 2, 1)]


def test_a_wrong_stride_gives_a_wrong_result(card, monkeypatch):
    case = dense(SMALL, 20, 48, 208)
    assert error_of(case) <= 1
    describing(monkeypatch, with_row_stride(192))
    assert error_of(case) > 100


def test_a_stride_that_leads_beyond_the_tensor_is_a_fault(card, monkeypatch):
    describing(monkeypatch, with_row_stride(224))
    with pytest.raises(RuntimeError, match="outside the kernel's tensors"):
        error_of(dense(SMALL, 20, 48, 208))


def test_the_other_fp8_format_gives_a_wrong_result(card):
    if not identify(CPU).has_fp8_units:
        pytest.skip("it has no instructions for fp8")
    operands = dense(SMALL, 20, 48, 208, "fp8", scale="row").make()
    (other,) = {torch.float8_e4m3fn, torch.float8_e4m3fnuz} - {operands.w.dtype}
    mislabelled = operands._replace(w=operands.w.float().to(other).view(operands.w.dtype))
    with state.forcing(SMALL):
        errors = [reference(operands).error(computed(each)) for each in (operands, mislabelled)]
    assert errors[0] <= 1 and errors[1] > 10 and len(card.launches) == 2


def test_too_little_lds_is_a_fault(card, monkeypatch):
    load = launcher._load

    def halved(*arguments):
        loaded = load(*arguments)
        return loaded._replace(geometry=loaded.geometry._replace(shared_bytes=loaded.geometry.shared_bytes // 2))

    monkeypatch.setattr(launcher, "_load", halved)
    with pytest.raises(RuntimeError, match="outside LDS"):
        error_of(dense(SMALL, 20, 48, 208))


def test_a_counter_that_is_not_zero_gives_a_wrong_result(card):
    case = FAMILIES["split_k"]["warp_k"]
    assert error_of(case) <= 1
    spoil_workspaces()
    ((_, counters),) = held_scratch()
    counters[0] = 1
    assert error_of(case) > 100


def test_tensors_beyond_2_gib_have_binaries_without_buffer_instructions(card, monkeypatch):
    describe = backend._launch
    monkeypatch.setattr(backend, "_launch", lambda *arguments: describe(*arguments)._replace(is_near=False))
    for family, name in (("tiled", "bf16"), ("split_k", "fp8-blocks"), ("gemv", "bf16"), ("awq", "fp16")):
        assert error_of(FAMILIES[family][name]) <= 1
        assert not any(each.startswith("buffer_load") for each in card.launches.pop().program.executed)
