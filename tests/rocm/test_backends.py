"""hipBLASLt and rocBLAS as back ends: on models of the libraries, or under `scripts/check-rocm` on the real ones."""

import pytest

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.elements import native_fp8
from aiter_gemm.core.errors import Declined, TableWarning
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables.rows import Row, Shape
from aiter_gemm.testing.accuracy import poisoned
from aiter_gemm.tuner.doctor import checkup
from aiter_gemm.tuner.table_tools import check
from aiter_gemm.tuner.tuning import search
from pretend import REAL_CARD
from support import CPU, awq_operands, checked, checked_mm, inputs_for, mm_call, operands_for, row_for, write_rows

PROBLEM = Problem(16, 256, 1024)
LT, ROCBLAS = BACKENDS["hipblaslt"], BACKENDS["rocblas"]
needs_rocblas = pytest.mark.skipif(REAL_CARD[0] == "gfx1201", reason="Debian's rocBLAS has no kernels for gfx1201")
both = pytest.mark.parametrize("name", ["hipblaslt", pytest.param("rocblas", marks=needs_rocblas)])


def plain(m=16, **fields):
    return inputs_for(CPU, m, *PROBLEM[1:3], **fields)


def listed(name, inputs):
    return BACKENDS[name].candidates(mm_call(*inputs))


def index_of(solution):
    return dict(solution.params)["solidx"]


def serve(tmp_path, *rows):
    aiter_gemm.load_tables(path := write_rows(tmp_path / "table.csv", *rows))
    return path


@both
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_listed_solutions_are_the_ones_launched(gpu, name, dtype):
    inputs = plain(dtype=dtype)
    solutions = listed(name, inputs)
    assert len(solutions) > 1 and len(set(map(index_of, solutions))) == len(solutions)
    for solution in solutions[:: -(-len(solutions) // 12)]:
        assert BACKENDS[name].invalid(solution) is None
        with state.forcing(solution):
            checked_mm(*inputs)
        assert gpu.launches[-1][:2] == (name, index_of(solution))


@both
def test_padded_rows_and_sizes_that_are_not_multiples_of_8(gpu, monkeypatch, name):
    monkeypatch.setenv("AITER_GEMM_BACKEND", name)
    x, w, *_ = inputs_for(CPU, 5, 52, 100, "fp16")
    padded = [poisoned((len(each), 108), each.dtype, CPU)[:, :100].copy_(each) for each in (x, w)]
    checked_mm(*padded)
    assert tgemm.explain(*padded).backend == name


@pytest.mark.parametrize(("dtype", "outdtype"), [("bf16", "bf16"), ("fp16", "fp16"), ("fp16", "fp32"), ("fp8", "bf16")])
def test_hipblaslt_applies_bias_and_scales(gpu, monkeypatch, dtype, outdtype):
    if dtype == "fp8" and gpu.arch == "gfx90a":
        pytest.skip("gfx90a has no fp8")
    monkeypatch.setenv("AITER_GEMM_BACKEND", "hipblaslt")
    fields = {"dtype": native_fp8(gpu.arch), "scale": "tensor"} if dtype == "fp8" else {"dtype": dtype}
    for seed in range(2):  # The second call has the same plan, and other pointers.
        inputs = plain(outdtype=outdtype, bias=True, seed=seed, **fields)
        checked_mm(*inputs)
    assert tgemm.explain(*inputs).backend == "hipblaslt"
    if dtype == "fp8":
        checked_mm(*inputs._replace(scale_a=None))
        checked_mm(*inputs._replace(scale_a=None, scale_b=None))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"bias": True}, "no bias or scales"), ({"scale": "tensor"}, "no bias or scales"),
        ({"outdtype": "fp16"}, "does not take bf16 to fp16"), ({"dtype": "e4m3fnuz"}, "does not take e4m3fnuz"),
        ({"preshuffled": True}, "shuffled"), ({"dtype": "int8", "outdtype": "bf16"}, "does not take int8"),
    ],
)  # fmt: skip
def test_rocblas_declines_what_it_cannot_honour(gpu, fields, reason):
    assert reason in ROCBLAS.declines(mm_call(*plain(**fields)))


@both
def test_rows_that_overlap_and_matrices_of_4_gib_are_declined(gpu, name):
    x, w, *rest = plain()
    assert "row-major" in BACKENDS[name].declines(mm_call(x[:1].expand(16, -1), w, *rest))
    call = mm_call(x, w, *rest)
    assert "4 GiB" in BACKENDS[name].declines(call._replace(problem=call.problem._replace(m=2**21)))


@both
def test_empty_products_reach_no_library(gpu, monkeypatch, name):
    monkeypatch.setenv("AITER_GEMM_BACKEND", name)
    assert checked_mm(*plain(0)).shape == (0, 256)
    assert gpu.launches == []


@both
def test_a_row_is_replayed(gpu, tmp_path, name):
    solution = listed(name, plain())[-1]
    assert check([serve(tmp_path, row_for(PROBLEM, solution))], CPU)
    checked_mm(*plain())
    assert (tgemm.explain(*plain()).source, gpu.launches[-1].index) == ("exact", index_of(solution))


@both
@pytest.mark.parametrize("fault", ["units", "unknown", "negative", "other dtype"])
def test_a_row_that_does_not_hold_here_is_refused(gpu, tmp_path, name, fault):
    row = row_for(PROBLEM, listed(name, plain())[-1])
    row = {
        "units": row._replace(device=row.device._replace(cu_num=gpu.units - 8)),
        "unknown": row._replace(solution=Solution.of(name, solidx=2**31 - 2)),
        "negative": row._replace(solution=Solution.of(name, solidx=-624951542)),
        "other dtype": row._replace(solution=listed(name, plain(dtype="fp16"))[-1]),
    }[fault]
    path = serve(tmp_path, row)
    before = len(gpu.launches)
    with pytest.warns(TableWarning, match="table.csv:2") as warned:
        checked_mm(*plain())
    assert (len(warned), len(gpu.launches), check([path], CPU)) == (1, before, False)


@both
@pytest.mark.parametrize("libver", ["{}-1", ""])
def test_a_row_from_another_build_is_tried_once_and_then_serves(gpu, tmp_path, name, libver):
    solution = listed(name, plain())[0]
    serve(tmp_path, row_for(PROBLEM, solution)._replace(libver=libver.format(name)))
    before = len(gpu.launches)
    for m in (16, 9):
        checked_mm(*plain(m))
    assert [each[:2] for each in gpu.launches[before:]] == [(name, index_of(solution))] * 4
    assert gpu.children == 1


@both
def test_a_row_from_another_build_that_fails_its_trial_is_stale(gpu, tmp_path, name):
    solution = listed(name, plain())[-1]
    path = serve(tmp_path, row_for(PROBLEM, solution)._replace(libver=f"{name}-1"))
    gpu.loaded[BACKENDS[name].stem].mishaps[index_of(solution)] = lambda result: result.abs_()
    with pytest.warns(TableWarning, match=f"{name} .* gave a wrong result, so the row is retired"):
        checked_mm(*plain())
    assert (aiter_gemm.stats()["backends"], check([path], CPU)) == ({"torch": 2}, False)


def test_a_solution_that_has_a_new_index_is_found_by_its_name(gpu, tmp_path):
    first, *_, last = listed("hipblaslt", plain())
    serve(tmp_path, row_for(PROBLEM, last._replace(params=first.params))._replace(libver="hipblaslt-1"))
    checked_mm(*plain())
    launched = next(each for each in listed("hipblaslt", plain()) if index_of(each) == gpu.launches[-1].index)
    assert (launched.kernel, tgemm.explain(*plain()).source) == (last.kernel, "exact")


def test_an_index_that_now_means_another_kernel_is_stale(gpu, tmp_path):
    solutions = listed("hipblaslt", plain())
    renamed = [each._replace(kernel=each.kernel + "_old") for each in solutions[:2]]
    serve(tmp_path, row_for(PROBLEM, renamed[0]), row_for(PROBLEM._replace(m=40), renamed[1]))
    with pytest.warns(TableWarning, match="another build of hipblaslt") as warned:
        for m in (16, 40):
            checked_mm(*plain(m))
    assert (len(warned), aiter_gemm.stats()["stale"]) == (1, 4)


def test_a_solution_is_checked_against_the_actual_call(gpu):
    """The library would launch a kernel that has no bias, or is for a smaller M, and report success."""
    call = mm_call(*plain())
    large = call._replace(problem=call.problem._replace(m=2**15), shape=(2**15, 256))
    refused = 0
    for other in (mm_call(*plain(bias=True)), large):
        for solution in sorted(set(LT.candidates(call)) - set(LT.candidates(other)))[:20]:
            with pytest.raises(Declined, match="does not support this call"):
                LT.prepare(other, solution)
            refused += 1
    assert refused or gpu.arch == "gfx1201"  # whose kernels all take a bias, and need no workspace


@both
def test_aiters_rows_serve_when_they_validate(gpu, tmp_path, name):
    solution = listed(name, plain())[-1]
    kernel = "rocblas"
    if name == "hipblaslt":
        product, extensions = LT._product(mm_call(*plain())), LT.library.extensions
        kernel = extensions.name(product, extensions.by_index(product, index_of(solution)), "kernel")
    key = "256,1024,False,torch.bfloat16,torch.bfloat16,False"
    (tmp_path / "aiter.csv").write_text(
        "M,N,K,bias,dtype,outdtype,scaleAB,cu_num,libtype,solidx,soltimes,kernelName\n"
        f"16,{key},{gpu.units},{name},{index_of(solution)},7.5,{kernel}\n"
        f"100,{key},{gpu.units},{name},-1,7.5,\n"
        f"300,{key},{gpu.units + 1},{name},-1,7.5,\n"
    )
    aiter_gemm.load_tables(tmp_path / "aiter.csv")
    checked_mm(*plain())
    assert gpu.launches[-1][:2] == (name, index_of(solution))
    checked_mm(*plain(100))
    assert [tgemm.explain(*plain(m)).backend for m in (100, 300)] == [name, "torch"]


@both
def test_each_stream_has_its_own_handle_and_workspace(gpu, name):
    seen = []
    with state.forcing(listed(name, plain())[-1]):
        for stream in (0x10, 0x20, 0x30, 0x40, 0x10):
            with gpu.on_stream(stream):
                checked_mm(*plain())
            seen.append(gpu.launches[-1])
    assert [each.stream for each in seen] == [0x10, 0x20, 0x30, 0x40, 0x10]
    assert seen[0] == seen[4] and len({each.handle for each in seen}) == 4
    assert len({each.workspace for each in seen}) == (4 if seen[0].workspace_bytes else 1)


@both
def test_nothing_starts_during_capture_and_the_row_is_used_afterwards(gpu, tmp_path, name):
    """Creating a handle there would end the process."""
    serve(tmp_path, Row(row_for(PROBLEM, Solution("torch")).device, PROBLEM, Solution.of(name, solidx=-1), f"{name}-1"))
    with pytest.warns(TableWarning) as warned:
        with gpu.on_stream(0x10, capturing=True):
            checked_mm(*plain())
        assert gpu.launches == []
        checked_mm(*plain())
    assert any("tgemm.warmup" in str(each.message) for each in warned)
    assert gpu.launches[-1].library == name


@both
def test_after_warmup_new_streams_can_capture_an_unseen_m(gpu, tmp_path, name):
    serve(tmp_path, row_for(PROBLEM, listed(name, plain())[0]))
    tgemm.warmup(plain().weights, m=16)
    for stream in (0x10, 0x20):
        with gpu.on_stream(stream, capturing=True):
            checked_mm(*plain(9))
        assert (gpu.launches[-1].library, gpu.launches[-1].stream) == (name, stream)
    with gpu.on_stream(0x30, capturing=True), pytest.warns(TableWarning, match="no handle for this stream"):
        checked_mm(*plain(9))
    checked_mm(*plain(9))  # Outside capture, a call makes new spares.
    with gpu.on_stream(0x30, capturing=True):
        checked_mm(*plain(9))
    assert len({each.handle for each in gpu.launches}) == 4


@both
def test_no_handle_is_made_while_another_stream_captures_or_memory_is_full(gpu, name):
    with state.forcing(listed(name, plain())[0]):
        with gpu.on_stream(0x10):
            checked_mm(*plain())
        with gpu.on_stream(0x10, capturing=True), gpu.on_stream(0x20):
            checked_mm(*plain())
        gpu.free_bytes = 1 << 20
        with gpu.on_stream(0x30):
            checked_mm(*plain())
        with gpu.on_stream(0x40):
            with pytest.warns(TableWarning, match="no handle for this stream"):
                checked_mm(*plain())
            gpu.free_bytes = 1 << 30
            checked_mm(*plain())
    assert [each.stream for each in gpu.launches[-6::2]] == [0x20, 0x30, 0x40]


@both
def test_the_tuner_screens_checks_and_picks(gpu, monkeypatch, name):
    monkeypatch.setattr(search, "SCREEN_ABOVE", 1)
    monkeypatch.setattr(search, "SHORTLIST", 2)
    monkeypatch.setattr("aiter_gemm.testing.timer._MAX_COPIES", 2)
    events = list(search.search(Shape(Problem(4, 64, 256)), CPU, [BACKENDS[name]], {}))
    verdicts = [each.verdict for each in events if isinstance(each, search.Trial) and each.solution.backend == name]
    assert (verdicts.count("ok"), set(verdicts)) == (2, {"ok", "screened"})
    assert verdicts.count("screened") == len(listed(name, inputs_for(CPU, 4, 64, 256)))
    assert isinstance(events[-1], Row)


@both
def test_the_doctors_products(gpu, name):
    problems = [problem.on(gpu.arch) for problem in checkup.PROBLEMS]
    verdicts = [each.verdict for problem in problems for each in checkup.check_backend(BACKENDS[name], problem, CPU)]
    assert set(verdicts) <= {"right", "declined"} and verdicts.count("right") >= 3


@both
@pytest.mark.parametrize("majors", [("k", "k"), ("k", "mn"), ("mn", "mn"), ("mn", "k")], ids="".join)
@pytest.mark.parametrize("outdtype", ["fp16", "fp32"])
def test_any_majors_factors_and_addend(gpu, monkeypatch, name, majors, outdtype):
    monkeypatch.setenv("AITER_GEMM_BACKEND", name)
    operands = operands_for(CPU, 24, 64, 256, "fp16", outdtype, a_major=majors[0], b_major=majors[1], accumulate=True)
    for each in (operands, operands._replace(alpha=0.3, beta=-2.0), operands._replace(addend=None, alpha=4.0)):
        checked(each, served_by=name)


@pytest.mark.parametrize("majors", [("k", "k"), ("k", "mn"), ("mn", "mn"), ("mn", "k")], ids="".join)
def test_hipblaslt_lists_all_its_solutions_for_any_majors(gpu, majors):
    call = call_of(operands_for(CPU, 512, 512, 512, "fp16", a_major=majors[0], b_major=majors[1]))
    product, listed = LT._product(call), LT.candidates(call)
    assert set(listed) == set(LT._usable(product, LT._heuristic(product, 10000)))
    assert len(listed) > (16 if majors == ("k", "mn") else 0)  # which is all that `listed` asks of the heuristic


def test_batches_go_to_hipblaslt_and_not_rocblas(gpu, monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "hipblaslt")
    operands = operands_for(CPU, 24, 64, 256, batch=3, b_major="mn", accumulate=True)
    for each in (operands, operands._replace(x=operands.x[:1].expand(3, -1, -1))):
        checked(each, served_by="hipblaslt")
    assert ROCBLAS.declines(call_of(operands)) == "rocblas does not take batches"


def test_neither_library_takes_block_scales_or_awq(gpu):
    for operands in (operands_for(CPU, 16, 128, 256, "fp8", scale="1x128/128x128"), awq_operands(CPU, 16, 128, 256)):
        assert all(BACKENDS[name].declines(call_of(operands)) for name in ("hipblaslt", "rocblas"))
