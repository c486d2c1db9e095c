"""What Debian's builds cannot show: gfx942's and gfx950's formats, other versions, and libraries that misbehave."""

import contextlib
import multiprocessing
import threading

import pytest
import torch

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.vendor import backend, binding, rocblas
from aiter_gemm.backends.vendor.backend import VendorBackend
from aiter_gemm.backends.vendor.proofs import admission, child
from aiter_gemm.core import libraries
from aiter_gemm.core.elements import native_fp8
from aiter_gemm.core.errors import Declined, Stale, TableWarning
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from support import CPU, checked, checked_mm, inputs_for, mm_call, operands_for, row_for, write_rows

LT = BACKENDS["hipblaslt"]


def fp8(gpu, m=16, **fields):
    return inputs_for(CPU, m, 64, 256, native_fp8(gpu.arch), "bf16", scale="tensor", **fields)


def test_only_the_cards_own_fp8_is_taken(gpu):
    other = "e4m3fn" if gpu.arch == "gfx942" else "e4m3fnuz"
    assert "no instructions" in LT.declines(mm_call(*inputs_for(CPU, 16, 64, 256, other, "bf16")))
    assert LT.declines(mm_call(*fp8(gpu))) is None


def test_shuffled_weights_go_to_hipblaslt_without_a_table(gpu):
    for inputs in (fp8(gpu, bias=True, preshuffled=True), inputs_for(CPU, 3, 48, 96, preshuffled=True)):
        checked_mm(*inputs)
        assert (tgemm.explain(*inputs).backend, tgemm.explain(*inputs).source) == ("hipblaslt", "default")


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_before_rocm_7_shuffled_weights_go_to_triton(gpu):
    gpu.lt.version = 1200
    inputs = inputs_for(CPU, 3, 48, 96, "fp16", preshuffled=True)
    checked_mm(*inputs)
    assert tgemm.explain(*inputs).backend == "triton"


def test_solutions_that_use_atomics_or_too_much_workspace_are_never_run(gpu):
    call = mm_call(*inputs_for(CPU, 16, 64, 256))
    assert [each.kernel.split("_")[3] for each in LT.candidates(call)] == ["plain", "unbiased", "split"]
    for index, reason in ((3, "does not support"), (4, "atomics")):
        with pytest.raises(Declined, match=reason):
            LT.prepare(call, Solution.of("hipblaslt", solidx=index))
    assert gpu.lt.allocations == set()


def test_tf32_follows_the_problem(gpu):
    call = mm_call(*inputs_for(CPU, 16, 64, 256, "fp32"))
    assert [LT._product(call._replace(problem=call.problem._replace(tf32=on))).compute for on in (False, True)] == [
        2,
        6,
    ]


def test_without_the_cpp_functions_the_heuristics_list_serves(gpu):
    gpu.lt.missing = ["getAlgosFromIndex"]
    inputs = inputs_for(CPU, 16, 64, 256, bias=True)
    solution = LT.candidates(mm_call(*inputs))[1]
    with state.forcing(solution):
        checked_mm(*inputs)
    assert gpu.launches[-1].index == dict(solution.params)["solidx"] == 2
    with pytest.raises(Declined, match="does not offer solution 1"):
        LT.prepare(mm_call(*inputs), Solution.of("hipblaslt", solidx=1))


def unload(gpu, monkeypatch):
    gpu.loaded.clear()


def lose_a_symbol(gpu, monkeypatch):
    gpu.lt.missing = gpu.blas.missing = ["MatmulAlgoGetHeuristic", "get_solutions"]


def lose_the_kernels(gpu, monkeypatch):
    gpu.lt.kernels.clear()
    monkeypatch.setenv("ROCBLAS_TENSILE_LIBPATH", "/nowhere")


def fill_memory(gpu, monkeypatch):
    gpu.free_bytes = 1 << 20


def compute_nonsense(gpu, monkeypatch):
    monkeypatch.setattr(
        "library_models.operand", lambda matrix, op: (matrix if op == 111 else matrix.mT).double().abs()
    )


@pytest.mark.parametrize("name", ["hipblaslt", "rocblas"])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (unload, "torch has not loaded lib"), (lose_a_symbol, "lacks a function .undefined symbol"),
        (lose_the_kernels, "no (solution|kernel files)"), (fill_memory, "free device memory"),
        (compute_nonsense, "failed its self-test on 32x256x512 bf16: .* elements were wrong"),
    ],
)  # fmt: skip
def test_a_broken_library_steps_aside_with_one_warning(gpu, monkeypatch, tmp_path, name, damage, reason):
    damage(gpu, monkeypatch)
    problems = [Problem(16, 64, 256), Problem(99, 64, 256, "fp16", "fp16", "fp16")]
    rows = [row_for(each, Solution("torch"))._replace(solution=Solution.of(name, solidx=-1)) for each in problems]
    aiter_gemm.load_tables(*(write_rows(tmp_path / f"{at}.csv", row) for at, row in enumerate(rows)))
    with pytest.warns(TableWarning, match=reason) as warned:
        for problem in problems:
            checked_mm(*inputs_for(CPU, *problem[:4]))
    assert (len(warned), aiter_gemm.stats()["backends"]) == (1, {"torch": 4})


@pytest.mark.parametrize("attribute", [2, 5, 6], ids=["bias", "weight scale", "input scale"])
@pytest.mark.falls_back
def test_an_argument_that_the_library_drops_in_silence_is_caught(gpu, monkeypatch, attribute):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "hipblaslt")
    gpu.lt.ignored = [attribute]
    checked_mm(*inputs_for(CPU, 16, 64, 256))
    with pytest.warns(TableWarning) as warned:
        monkeypatch.setattr(BACKENDS["scaled_mm"], "declines", lambda call: "not on a CPU")
        checked_mm(*fp8(gpu, bias=True))
    assert "failed its self-test" in str(warned[0].message)


def test_a_kind_of_call_that_has_no_kernel_leaves_the_others_alone(gpu):
    gpu.lt.kernels = [kernel for kernel in gpu.lt.kernels if kernel.dtype != torch.float32]
    with pytest.raises(Declined, match="no solution for this call"):
        LT.default(mm_call(*inputs_for(CPU, 16, 64, 256, "fp32")))
    assert LT.candidates(mm_call(*inputs_for(CPU, 16, 64, 256)))


def test_running_out_of_memory_in_a_self_test_is_no_verdict(gpu, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    call = mm_call(*inputs_for(CPU, 16, 64, 256))
    with monkeypatch.context() as patch, pytest.raises(Declined, match="too little device memory"):
        patch.setattr("aiter_gemm.backends.vendor.backend.wrong_elements", full)
        LT.default(call)
    assert LT.default(call).backend == "hipblaslt"


@pytest.mark.parametrize("build", ["widens", "rounds", "refuses"])
def test_fp32_results_avoid_copying_the_weights_where_torch_can(gpu, monkeypatch, build):
    mm, operand_types = torch.mm, []

    def rocm_mm(a, b, out_dtype=None):
        operand_types.append(b.dtype)
        if out_dtype and build == "refuses":
            raise RuntimeError("not supported for ROCm")
        return mm(a, b).float() if build == "rounds" else mm(a.float(), b.float())

    monkeypatch.setattr(torch, "mm", rocm_mm)
    checked_mm(*inputs_for(CPU, 16, 64, 256, outdtype="fp32"))
    assert operand_types[-1] == (torch.bfloat16 if build == "widens" else torch.float32)


def test_the_self_test_runs_once_for_each_kind(gpu, monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "hipblaslt")
    for m, bias in ((1, False), (7, False), (7, True), (9, True)):
        tgemm.mm(*inputs_for(CPU, m, 64, 256, bias=bias))
    assert len(gpu.launches) == 4 + 2


def test_versions(gpu):
    assert [BACKENDS[name].version(CPU) for name in ("hipblaslt", "rocblas")] == [
        "hipblaslt-100100-abc123",
        "rocblas-5.2.0.abc",
    ]


@pytest.mark.parametrize(
    ("file", "is_found"),
    [
        ("rocblas/library/TensileLibrary_lazy_gfx942.dat", True), ("rocblas/library/TensileLibrary.dat", True),
        ("rocblas/library/gfx942/TensileLibrary_gfx942.dat", True),
        ("rocblas/5.0/library/TensileLibrary_lazy_gfx942.dat", True),
        ("rocblas/library/TensileLibrary_lazy_gfx90a.dat", False), ("hipblaslt/library/TensileLibrary.dat", False),
        ("rocblas/library/gfx942-xnack-/TensileLibrary_lazy_gfx942.dat", True),
        ("rocblas/library/gfx942-xnack+/TensileLibrary_lazy_gfx942.dat", False),
        ("../Tensile/library/TensileLibrary_lazy_gfx942.dat", True),
        ("rocblas/library/gfx942-xnack-/other rocblas/library/gfx942/TensileLibrary_lazy_gfx942.dat", False),
    ],
)  # fmt: skip
def test_rocblas_kernel_files_are_looked_for_beside_the_library(monkeypatch, tmp_path, file, is_found):
    monkeypatch.delenv("ROCBLAS_TENSILE_LIBPATH", raising=False)
    monkeypatch.setattr(libraries, "loaded_path", lambda stem: tmp_path / "torch/lib/librocblas.so")
    (tmp_path / "torch/lib").mkdir(parents=True)
    for each in file.split():
        (path := tmp_path / "torch/lib" / each).parent.mkdir(parents=True)
        path.touch()
    assert (rocblas._lacks_kernels.__wrapped__("gfx942", "xnack-") is None) == is_found


def test_rocblas_kernel_files_are_looked_for_in_the_cards_own_xnack_mode(gpu, monkeypatch, tmp_path):
    (tmp_path / f"{gpu.arch}-xnack+").mkdir()
    (tmp_path / f"TensileLibrary_lazy_{gpu.arch}.dat").rename(tmp_path / f"{gpu.arch}-xnack+/TensileLibrary.dat")
    call = mm_call(*inputs_for(CPU, 16, 64, 256))
    monkeypatch.setattr(rocblas, "xnack_mode", lambda place: "xnack-")
    with pytest.raises(Declined, match="no kernel files"):
        BACKENDS["rocblas"].candidates(call)
    monkeypatch.setattr(rocblas, "xnack_mode", lambda place: "xnack+")
    assert BACKENDS["rocblas"].candidates(call)


@pytest.mark.parametrize("gpu", [("gfx942", 304), ("gfx950", 256), ("gfx1100", 96), ("gfx1201", 64)], indirect=True)
@pytest.mark.parametrize("setting", [None, "0", "1"])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_rocblas_is_used_only_where_its_indices_mean_its_own_kernels(gpu, monkeypatch, setting, dtype):
    monkeypatch.delenv("ROCBLAS_USE_HIPBLASLT")
    if setting:
        monkeypatch.setenv("ROCBLAS_USE_HIPBLASLT", setting)
    call, blas = mm_call(*inputs_for(CPU, 16, 64, 256, dtype)), BACKENDS["rocblas"]
    assert ("hands the product to hipblaslt" in str(blas.declines(call))) == (max(blas._indices(call)) > 0)


@pytest.mark.parametrize("gpu", [("gfx950", 256)], indirect=True)
def test_a_rocblas_row_cannot_reach_hipblaslts_atomics(gpu, monkeypatch, tmp_path):
    monkeypatch.delenv("ROCBLAS_USE_HIPBLASLT")
    index = next(at for at, kernel in enumerate(gpu.lt.kernels) if kernel.name.endswith("atomic")) + 1
    row = row_for(Problem(16, 64, 256), Solution.of("rocblas", solidx=index))
    aiter_gemm.load_tables(write_rows(tmp_path / "table.csv", row))
    with pytest.warns(TableWarning, match="ROCBLAS_USE_HIPBLASLT=0"):
        checked_mm(*inputs_for(CPU, 16, 64, 256))
    assert gpu.launches == []


def test_a_renumbered_solution_that_does_not_suit_one_m_is_not_stale(gpu):
    small, large = (mm_call(*inputs_for(CPU, m, 64, 256)) for m in (16, 100))
    moved = LT.candidates(small)[2]._replace(params=(("solidx", 0),))
    with pytest.raises(Declined, match="does not support this call") as raised:
        LT.prepare(large, moved)
    assert not isinstance(raised.value, Stale) and LT.prepare(small, moved)


@pytest.mark.parametrize("is_right", [True, False])
def test_a_solution_for_large_sizes_is_checked_at_one_that_it_takes(gpu, is_right):
    """This check is cuBLASLt's. The model stands in for that library."""
    gpu.lt.kernels[1] = gpu.lt.kernels[1]._replace(min_m=512)
    gpu.lt.mishaps[1] = None if is_right else torch.Tensor.abs_

    def confirm(m):
        VendorBackend.confirm(LT, mm_call(*inputs_for(CPU, m, 64, 256)), Solution.of("hipblaslt", solidx=1), "other")

    with pytest.raises(Declined, match="could not be checked") as raised:
        confirm(500)
    assert not isinstance(raised.value, Stale)
    for m in (600, 700):
        with contextlib.nullcontext() if is_right else pytest.raises(Stale, match="wrong results"):
            confirm(m)
    assert [each.index for each in gpu.launches].count(1) == 1


def test_a_forked_process_does_not_inherit_held_locks(gpu, tmp_path):
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(Problem(1, 64, 256), Solution("hipblaslt"))))
    inputs, held, forked = inputs_for(CPU, 1, 64, 256), threading.Event(), threading.Event()

    def hold():
        with binding.LOCK, backend._lock, admission._lock:
            held.set()
            forked.wait()

    def multiply():
        torch.set_num_threads(1)
        checked_mm(*inputs)
        child.stop()
        assert gpu.launches[-1].library == "hipblaslt"

    threading.Thread(target=hold).start()
    held.wait()
    process = multiprocessing.get_context("fork").Process(target=multiply)
    process.start()
    forked.set()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_row_scales_reach_hipblaslt_by_default(gpu):
    for fields in ({"bias": True}, {"preshuffled": True}):
        checked(operands_for(CPU, 24, 64, 256, "fp8", "bf16", scale="row", **fields), served_by="hipblaslt")


def test_a_hipblaslt_that_ignores_the_scale_mode_fails_its_self_test(gpu):
    gpu.lt.ignored = (31, 32)
    with pytest.warns(TableWarning) as warned:
        checked(operands_for(CPU, 24, 64, 256, "fp8", "bf16", scale="row"), served_by="torch")
    assert any("failed its self-test" in str(each.message) for each in warned)


def test_row_scales_need_hipblaslt_1(gpu):
    gpu.lt.version = 1200
    call = call_of(operands_for(CPU, 24, 64, 256, "fp8", "bf16", scale="row"))
    with pytest.raises(Declined, match="row scales from version 1"):
        BACKENDS["hipblaslt"].default(call)
