"""The grouped functions as a user meets them: arguments, the alignment, tables, compilation, graphs and memory."""

import pytest
import torch

import aiter_gemm
from aiter_gemm import deep_gemm
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, K_GROUPED, MASKED, Problem, Solution
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables.read import read_shapes
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.accuracy import poisoned, same_bits
from aiter_gemm.testing.products import call_for, make_operands, weights_of
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import captured
from aiter_gemm.tuner.benchmark.public import public_product
from grouping import assert_written, depth_groups, row_groups, with_layout
from support import CPU, GPU, ROOT, Route, assert_close, row_for, run_python, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
FORMS = [
    *((op, kind) for op in (BY_IDS, BY_ENDS, MASKED) for kind in ("bf16", "fp8", "fp4")),
    *((suffix, kind) for suffix in ("tn", "nt") for kind in ("bf16", "fp8")),
]
every_form = pytest.mark.parametrize(("form", "kind"), FORMS)


@pytest.fixture(autouse=True)
def usual_alignment():
    yield
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


def operands_of(place, form, kind, sizes=(128, 0, 256), seed=0, **how):
    if form in ("tn", "nt"):
        return depth_groups(place, form, sizes, 144, 80, kind, seed)
    return row_groups(place, form, [max(size - 30, 0) for size in sizes], 144, 320, kind, seed=seed, **how)


def public(operands):
    product = public_product(operands)
    return lambda: product(*weights_of(operands))


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_the_example_of_a_whole_layer():
    done = run_python(ROOT / "examples/moe_layer.py")
    assert done.returncode == 0 and done.stdout.count("calc_diff") == 5, done.stdout + done.stderr


def test_the_aliases():
    for suffix in ("nt_contiguous", "nn_contiguous", "nt_masked"):
        assert getattr(deep_gemm, f"m_grouped_fp8_gemm_{suffix}") is getattr(
            deep_gemm, f"m_grouped_fp8_fp4_gemm_{suffix}"
        )
    assert deep_gemm.fp8_m_grouped_gemm_nt_masked is deep_gemm.m_grouped_fp8_gemm_nt_masked
    assert deep_gemm.bf16_m_grouped_gemm_nt_masked is deep_gemm.m_grouped_bf16_gemm_nt_masked


def test_the_worked_example_in_both_layouts(place):
    a, b = torch.ones(384, 64, dtype=BF16, device=place), torch.ones(3, 8, 64, dtype=BF16, device=place)
    b *= torch.tensor([1, 2, 3], device=place)[:, None, None]
    ids = torch.tensor([0] * 3 + [-1] * 125 + [2] * 130 + [-1] * 126, dtype=torch.int32, device=place)
    a[ids < 0] = float("nan")
    for layout, is_psum in ((ids, False), (integers(3, 128, 258).to(place), True)):
        d = poisoned((384, 8), BF16, place)
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, layout, "nk", is_psum, ensure_zero_padding=False)
        assert (d == 64 * (ids[:, None] + 1)).all()


def test_the_same_tensors_mean_other_groups_once_the_alignment_changes(place):
    operands = row_groups(place, BY_ENDS, [128, 128, 128], 16, 64, rows=384)
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 128
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(20) == 128
    for alignment in (128, 32, 240, 128):
        deep_gemm.utils.set_mk_alignment_for_contiguous_layout(alignment)
        assert deep_gemm.get_m_alignment_for_contiguous_layout() == alignment
        laid_out = with_layout(operands, [10, 250, 300] if alignment < 240 else [10, 250, 480], alignment=alignment)
        operands.out.fill_(float("nan"))
        public(laid_out)()
        assert_written(operands.out, reference(laid_out))


@pytest.mark.parametrize("value", [0, -128, 1.5, None, True, 2**40])
def test_a_bad_alignment_changes_nothing(value):
    with pytest.raises(ValueError, match="the alignment is"):
        deep_gemm.set_mk_alignment_for_contiguous_layout(value)
    assert deep_gemm.get_k_alignment_for_contiguous_layout() == 128


def test_a_hint_in_its_earlier_position(tmp_path):
    operands = row_groups(CPU, BY_ENDS, [5, 5], 16, 64)
    with aiter_gemm.record(tmp_path):
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(*operands[:2], operands.out, operands.layout, "nk", True, 7)
    assert [shape.problem.m for shape in read_shapes(*tmp_path.glob("*.csv"))] == [7]


def test_the_later_names_ends_and_no_c(place):
    operands = depth_groups(place, "tn", [128, 128], 16, 24, accumulate=False)
    a, b, d = operands.x.t(), operands.w.t(), operands.out
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, ks_cpu=[128, 128], grouped_layout=operands.layout)
    assert_written(d, reference(operands))
    by_ends = with_layout(operands, [100, 131], alignment=128)
    for ks in (None, [], [128, 128]):
        deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d.fill_(torch.nan), ks, by_ends.layout, None, "mn", True)
        assert_written(d, reference(by_ends))


def test_empty_products(place):
    def ones(*shape, dtype=BF16):
        return torch.ones(shape, dtype=dtype, device=place)

    ids, counts = ones(0, dtype=torch.int32), ones(2, dtype=torch.int32)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(ones(0, 8), ones(2, 4, 8), ones(0, 4), ids)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(ones(2, 3, 0), ones(2, 4, 0), d := ones(2, 3, 4), counts, 1)
    assert (d[:, 0] == 0).all() and (d[:, 1:] == 1).all()
    c = 3 * ones(2, 4, 8, dtype=torch.float32)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(ones(0, 4), ones(0, 8), d := 0 * c, [0, 0], 0 * counts, c)
    assert torch.equal(d, c)
    a, b = ((ones(0).to(FP8), ones(rows, 0, dtype=torch.float32)) for rows in (4, 8))
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d, [0, 0], 0 * counts, d)
    assert torch.equal(d, c)


def test_a_result_that_is_also_the_input(place):
    operands = row_groups(place, MASKED, [70, 3], 320, 320, outdtype="bf16")
    expected = reference(operands)
    public(operands._replace(out=operands.x))()
    assert_written(operands.x, expected)


@every_form
def test_a_call_is_recorded_and_its_row_serves_it(form, kind, tmp_path):
    operands = operands_of(CPU, form, kind)
    with aiter_gemm.record(tmp_path / "shapes"):
        public(operands)()
    (shape,) = read_shapes(*(tmp_path / "shapes").glob("*.csv"))
    assert call_for(shape, CPU).problem == shape.problem == call_of(operands).problem
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(shape.problem, Solution("torch"))))
    public(operands)()
    assert aiter_gemm.stats()["sources"]["exact"] == 1


def test_a_row_serves_groups_of_about_its_size_whatever_the_buffer(tmp_path):
    masked = Problem(20, 16, 64, op=MASKED, batch=2)
    along_k = Problem(16, 8, 1024, outdtype="fp32", a_major="mn", b_major="mn", op=K_GROUPED, batch=2)
    aiter_gemm.load_tables(
        write_rows(tmp_path / "t.csv", *(row_for(each, Solution("torch")) for each in (masked, along_k)))
    )
    operands = make_operands(Shape(masked), CPU)
    a, b, d, counts = operands.x, operands.w, operands.out, operands.layout
    explain = deep_gemm.m_grouped_bf16_gemm_nt_masked.explain
    assert explain(a[:, :32], b, d[:, :32], counts, 20).source == "exact"
    sources = [explain(a, b, d, counts, hint).source for hint in (4, 16, 20, 24, 64)]
    assert sources == ["default", "neighbour", "exact", "neighbour", "default"]
    explain, d = deep_gemm.k_grouped_bf16_gemm_tn_contiguous.explain, torch.empty(2, 16, 8)
    sources = [
        explain(*(torch.empty(k, size, dtype=BF16) for size in (16, 8)), d, [k, 0], integers(k, 0)).source
        for k in (512, 1792, 2048, 2560, 4096)
    ]
    assert sources == ["default", "neighbour", "exact", "neighbour", "default"]


@every_form
def test_compiled_without_a_break(place, form, kind):
    torch.compiler.reset()
    compiled = torch.compile(lambda product, *weights: product(*weights), fullgraph=True, backend="aot_eager")
    for seed, sizes in enumerate(([128, 0, 256], [256, 256, 128])):
        operands = operands_of(place, form, kind, sizes, seed)
        expected = reference(operands)
        operands = operands if operands.addend is None else operands._replace(out=operands.addend)
        compiled(public_product(operands), *weights_of(operands))
        assert_written(operands.out, expected)


def test_inductor_follows_the_alignment_and_the_hint(place):
    @torch.compile(fullgraph=True)
    def doubled(a, b, ends, hint):
        d = torch.ones(a.shape[0], b.shape[1], dtype=BF16, device=a.device)
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(
            a, b, d, ends, use_psum_layout=True, expected_m_for_psum_layout=hint
        )
        return 2 * d

    operands = row_groups(place, BY_ENDS, [128, 128], 16, 64, rows=256, outdtype="bf16")
    arguments = operands.x, operands.w, integers(10, 200).to(place)
    for hint, alignment in ((10, 128), (20, 16), (30, 64)):
        deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
        assert same_bits(doubled(*arguments, hint), doubled.__wrapped__(*arguments, hint))


def test_the_operator_is_as_torch_expects():
    operands = row_groups(CPU, MASKED, [3, 5], 16, 64)
    tensors = operands.x.nan_to_num(), operands.w, None, None, operands.out.zero_(), None
    arguments = *tensors, False, "", None, None, MASKED, operands.layout, operands.groups.expected_m, 0
    assert set(torch.library.opcheck(torch.ops.aiter_gemm.grouped_product, arguments).values()) == {"SUCCESS"}


def test_meta_tensors():
    a, b, d = (torch.empty(2, 8, 8, dtype=BF16, device="meta") for _ in range(3))
    assert deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, integers(1, 2).to("meta"), 1) is None
    with pytest.raises(ValueError, match="masked_m has shape"):
        deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, integers(1).to("meta"), 1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_parameters_work_and_a_gradient_is_refused_only_when_it_is_asked_for(place, is_compiled):
    operands = row_groups(place, BY_IDS, [3, 5], 16, 64)

    def layer(w):
        d = torch.empty_like(operands.out)
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(operands.x, w, d, operands.layout)
        return d

    d = (torch.compile(layer, fullgraph=True) if is_compiled else layer)(torch.nn.Parameter(operands.w))
    assert_written(d, reference(operands))
    with pytest.raises(RuntimeError, match=r"no gradient for .* a grouped product"):
        d.sum().backward()


def test_a_result_with_a_history_passes_no_gradient_on():
    operands = row_groups(CPU, BY_IDS, [3, 5], 16, 64)
    leaf = torch.ones_like(operands.out, requires_grad=True)
    public(operands._replace(out=(d := 2 * leaf)))()
    with pytest.raises(RuntimeError, match="no gradient"):
        d.sum().backward()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        public(operands._replace(out=leaf))()
    assert (leaf == 1).all()


def test_numpys_integers_and_symbolic_sizes():
    int64 = pytest.importorskip("numpy").int64
    operands = depth_groups(CPU, "tn", [128, 128], 16, 24, accumulate=False)
    deep_gemm.set_mk_alignment_for_contiguous_layout(int64(64))
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(
        operands.x.t(), operands.w.t(), operands.out, [int64(128)] * 2, operands.layout
    )
    assert_written(operands.out, reference(operands))

    class Layer(torch.nn.Module):
        def forward(self, a, b, counts):
            d = a.new_zeros(2, a.shape[1], 16)
            deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, counts, a.shape[1] // 2 + 1)
            return d

    small, large = (row_groups(CPU, MASKED, [3, rows], 16, 64, outdtype="bf16") for rows in (5, 70))
    sizes = {1: torch.export.Dim.AUTO}, None, None
    program = torch.export.export(Layer(), (*small[:2], small.layout), dynamic_shapes=sizes, strict=False)
    assert_close(program.module()(*large[:2], large.layout), reference(large))


@pytest.mark.parametrize(("ks", "depth"), [([512, 512], 32), ([512, 512], 512), (None, 512)])
def test_scales_that_cannot_be_those_of_the_recipe_are_refused_with_ends_too(ks, depth):
    a, d = (torch.ones(1024, 4).to(FP8), torch.ones(8, 4)), torch.empty(2, 4, 4)
    with pytest.raises(ValueError, match=r"a\[1\] has 8 rows"):
        deep_gemm.k_grouped_fp8_gemm_tn_contiguous(a, a, d, ks, integers(512, 1024), None, (1, 1, depth), "", True)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
@every_form
def test_one_graph_stays_right_as_the_groups_change(form, kind, backend):
    rows = 768 if form != MASKED else 512
    operands = operands_of(GPU, form, kind, [256, 256, 256], rows=rows)
    with Route(backend, GPU, backend).forced():
        graph, _ = captured(public(operands), public(operands))
    for seed, sizes in enumerate(([512, 0, 256], [128, 128, 512], [0, 512, 256]), 1):
        fresh = operands_of(GPU, form, kind, sizes, seed, rows=rows)
        for old, new in zip(operands, fresh, strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)
        graph.replay()
        assert_written(operands.out, reference(fresh))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_the_host_never_reads_the_counts_and_any_hint_is_right(kind, backend):
    operands = row_groups(GPU, MASKED, [700, 0, 3, 2048], 1168, 320, kind, rows=2048)
    expected = reference(operands)
    for hint in (1, 60, 700, 10**9):
        call = public(operands._replace(groups=operands.groups._replace(expected_m=hint)))
        operands.out.fill_(float("nan"))
        torch.cuda.set_sync_debug_mode("error")
        try:
            with Route(backend, GPU, backend).forced():
                call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_written(operands.out, expected)


@pytest.mark.gpu
@pytest.mark.triton
@every_form
def test_a_call_is_one_launch_and_allocates_nothing(form, kind):
    operands = operands_of(GPU, form, kind, [1280, 0, 256])
    call = public(operands)
    call()
    count = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == count
    launches = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(launches) == 1 and "grouped" in launches[0]


@pytest.mark.gpu
def test_weight_gradients_on_two_streams_at_once():
    """Each launch makes its own descriptors."""
    both = [depth_groups(GPU, "tn", sizes, 272, 144, seed=len(sizes)) for sizes in ([4096] * 8, [1024, 0, 8192])]
    streams, calls = [torch.cuda.Stream() for _ in both], list(map(public, both))
    torch.cuda.synchronize()
    for stream, call in list(zip(streams, calls, strict=True)) * 50:
        with torch.cuda.stream(stream):
            call()
    torch.cuda.synchronize()
    for operands in both:
        assert_written(operands.out, reference(operands))
