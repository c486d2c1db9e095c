"""What only the real libraries can show. `scripts/check-rocm` runs these, over `stand_in_hip.c`."""

import ctypes
import os
import struct
import subprocess
import sys

import pytest

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.errors import Declined, TableWarning
from aiter_gemm.core.libraries import loaded_path
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch import state
from aiter_gemm.tables.read import read_shapes
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.accuracy import poisoned
from pretend import REAL_CARD, REAL_LIBRARIES, kernels_of
from support import CPU, ROOT, checked_mm, child_environment, inputs_for, make_inputs, mm_call, row_for, write_rows

pytestmark = pytest.mark.skipif(not REAL_LIBRARIES, reason="needs the real libraries; run scripts/check-rocm")
# By library, the cards for which Debian builds its kernels.
HAS_KERNELS = {"hipblaslt": ("gfx90a", "gfx1201"), "rocblas": ("gfx90a",)}
working = pytest.mark.parametrize("name", [name for name, archs in HAS_KERNELS.items() if REAL_CARD[0] in archs])
lacking = pytest.mark.parametrize("name", [name for name, archs in HAS_KERNELS.items() if REAL_CARD[0] not in archs])
needs_lt = pytest.mark.skipif(REAL_CARD[0] not in HAS_KERNELS["hipblaslt"], reason="no kernels for this card")


def in_a_new_process(program, **environment):
    loader = [f"{REAL_LIBRARIES}/ld-linux-x86-64.so.2", "--library-path", REAL_LIBRARIES, sys.executable]
    opening = "import pretend, pytest\ngpu = pretend.Gpu(pytest.MonkeyPatch(), *pretend.REAL_CARD)\n"
    environment = child_environment(PYTHONPATH=f"{ROOT}/tests:{ROOT}/tests/rocm", **environment)
    done = subprocess.run(
        [*loader, "-c", opening + program], capture_output=True, text=True, env=environment, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_mapped_copies_are_the_ones_found(gpu):
    assert {str(loaded_path(BACKENDS[name].stem).parent) for name in HAS_KERNELS} == {REAL_LIBRARIES}


@needs_lt
def test_the_list_is_all_that_the_heuristic_knows(gpu):
    backend = BACKENDS["hipblaslt"]
    call = mm_call(*inputs_for(CPU, 16, 4096, 4096))
    listed = backend.candidates(call)
    product = backend._product(call)
    assert len(listed) > 500 and all(each.kernel.startswith("Cijk_Alik_Bljk_BBS_") for each in listed)
    assert set(listed) == set(backend._usable(product, backend._heuristic(product, 10000)))


@working
def test_every_listed_solution_launches_with_our_pointers_and_sizes(gpu, name):
    m, n, k, lda, ldb, ldy = 24, 208, 1088, 1104, 1120, 240
    dtype = "e4m3fn" if gpu.arch == "gfx1201" else "bf16"
    problem = Problem(m, n, k, dtype, dtype, "bf16", name == "hipblaslt", "none" if dtype == "bf16" else "tensor")
    x, w, bias, otype, a, b, _ = inputs = make_inputs(Shape(problem, lda, ldb), CPU)
    out = poisoned((m, ldy), otype, CPU)[:, :n]
    call = mm_call(*inputs, out)
    for solution in BACKENDS[name].candidates(call):
        plan = BACKENDS[name].prepare(call, solution)
        with gpu.on_stream(0x50):
            kernels = kernels_of(gpu, lambda plan=plan: plan(Operands(x, w, bias, None, a, b, None, out)))
        assert {each.stream for each in kernels} == {0x50}
        (main,) = (bytes(each.arguments[: each.size]) for each in kernels if b"_Alik_Bljk_" in each.kernel)
        everything = b"".join(bytes(each.arguments[: each.size]) for each in kernels)
        # Their A is our weights, and their sizes are N, M, one batch and K.
        assert struct.pack("2Q", w.data_ptr(), x.data_ptr()) in main
        assert struct.pack("4I", n, m, 1, k) in main
        assert 0 < main.index(struct.pack("I", ldb)) < main.index(struct.pack("I", lda))
        assert struct.pack("I", ldy) in everything
        assert all(struct.pack("Q", each.data_ptr()) in everything for each in (out, bias) if each is not None)
        assert a is None or struct.pack("2Q", b.data_ptr(), a.data_ptr()) in everything
        if len(kernels) > 1:
            assert struct.pack("Q", gpu.launches[-1].workspace) in main


@working
def test_a_row_replays_in_a_new_process(gpu, tmp_path, name):
    inputs = inputs_for(CPU, 16, 256, 1024)
    solution = BACKENDS[name].candidates(mm_call(*inputs))[-3]
    with state.forcing(solution):
        here = [each.kernel.decode() for each in kernels_of(gpu, lambda: tgemm.mm(*inputs))]
    table = write_rows(tmp_path / "table.csv", row_for(Problem(16, 256, 1024), solution))
    program = """
import support
from aiter_gemm import tgemm
from pretend import kernels_of
inputs = support.inputs_for(support.CPU, 16, 256, 1024)
support.checked_mm(*inputs)
print([each.kernel.decode() for each in kernels_of(gpu, lambda: tgemm.mm(*inputs))], tgemm.explain(*inputs).source)
"""
    assert here and in_a_new_process(program, AITER_GEMM_TABLES=str(table)).strip() == f"{here} exact"


@working
def test_a_trial_covers_a_rows_borrowers_and_keeps_a_crash_from_the_server(gpu, tmp_path, name):
    solution = BACKENDS[name].candidates(mm_call(*inputs_for(CPU, 16, 256, 1024)))[-3]
    rows = (row_for(Problem(16, n, 1024), solution) for n in (256, 512))
    aiter_gemm.load_tables(write_rows(tmp_path / "table.csv", *rows))
    mishaps = gpu.loaded[BACKENDS[name].stem].mishaps
    mishaps[dict(solution.params)["solidx"]] = lambda result: result.shape[1:] == (512, 13) and os.abort()
    with pytest.warns(TableWarning, match="in a trial of 13x512x1024"):
        checked_mm(*inputs_for(CPU, 16, 512, 1024))
    for m in (16, 13, 9):
        checked_mm(*inputs_for(CPU, m, 256, 1024))
    assert (aiter_gemm.stats()["backends"], gpu.children) == ({"torch": 2, name: 6}, 2)


@working
def test_a_captured_call_loads_no_code_and_allocates_nothing(gpu, name):
    held, loads = (
        ctypes.c_long.in_dll(gpu.hip, "stand_in_bytes_held"),
        ctypes.c_int.in_dll(gpu.hip, "stand_in_module_loads"),
    )
    at_start = held.value
    inputs = inputs_for(CPU, 16, 256, 1024)
    with state.forcing(BACKENDS[name].candidates(mm_call(*inputs))[-1]):
        tgemm.warmup(inputs.weights, m=16)
        before = held.value, loads.value
        with gpu.on_stream(0x10, capturing=True):
            assert len(kernels_of(gpu, lambda: tgemm.mm(inputs.inp[:9], inputs.weights))) > 0
    assert (held.value, loads.value) == before
    assert held.value - at_start <= (3 * 26 << 20 if name == "hipblaslt" else 0)


@needs_lt
def test_shuffled_weights_are_refused_where_no_kernel_reads_them(gpu):
    call = mm_call(*inputs_for(CPU, 16, 256, 1024))
    shuffled = call._replace(problem=call.problem._replace(preshuffled=True))
    backend = BACKENDS["hipblaslt"]
    with pytest.raises(Declined, match="does not support this call"):
        backend.launcher(shuffled, backend.default(call))
    with pytest.raises(Declined, match="no solution"):
        backend.default(shuffled)


@needs_lt
def test_the_librarys_own_log_reads_back_as_the_shape(gpu, tmp_path):
    dtype = "e4m3fn" if gpu.arch == "gfx1201" else "fp16"
    shape = Shape(
        Problem(24, 208, 1088, dtype, dtype, "fp16", True, "none" if dtype == "fp16" else "tensor"), 1104, 1120
    )
    program = f"""
from aiter_gemm import tgemm
from support import CPU, Problem, Shape, make_inputs
inputs = make_inputs({shape!r}, CPU)
for _ in range(3):
    tgemm.mm(*inputs)
"""
    log = tmp_path / "bench.log"
    in_a_new_process(program, AITER_GEMM_BACKEND="hipblaslt", HIPBLASLT_LOG_MASK="32", HIPBLASLT_LOG_FILE=str(log))
    assert shape._replace(calls=3) in [each._replace(problem=each.problem.on(gpu.arch)) for each in read_shapes(log)]


@pytest.mark.triton
def test_our_kernels_reach_the_runtimes_launch(gpu, tmp_path):
    printed = in_a_new_process("import triton_launch\ntriton_launch.check(gpu)", TRITON_CACHE_DIR=str(tmp_path))
    assert printed.split() == ["_split_k", "_tiled"]


@lacking
@pytest.mark.falls_back
def test_a_library_with_no_kernels_for_the_card_steps_aside(gpu, monkeypatch, name):
    """Left to itself, rocBLAS would abort the process."""
    monkeypatch.setenv("AITER_GEMM_BACKEND", name)
    with pytest.warns(TableWarning, match="Going on without that back end") as warned:
        for m in (1, 16):
            checked_mm(*inputs_for(CPU, m, 64, 256))
    assert len(warned) == 1
