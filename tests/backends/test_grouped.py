"""Each way of computing a grouped product, on ragged groups and on layouts that are wrong."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton import registry
from aiter_gemm.backends.triton.backend import describe
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED, Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import groups
from aiter_gemm.testing.accuracy import poisoned, same_bits
from grouping import checked_groups, depth_groups, row_groups, with_layout
from support import (
    CPU,
    GPU,
    HAS_GLUON,
    HAS_GPU,
    ROOT,
    TRITON_PLACE,
    Route,
    call_on,
    column_major,
    compute,
    padded,
    run_python,
)

IS_SM90 = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
needs_sm90 = pytest.mark.skipif(not IS_SM90, reason="needs a Hopper GPU")
every_layout = pytest.mark.parametrize("op", [BY_IDS, BY_ENDS, MASKED])
SIZES = [3, 0, 130, 64, 0]


def portable(name, **params):
    return pytest.param(Route(name, TRITON_PLACE, Solution.of("triton", "grouped", **params)), marks=pytest.mark.triton)


@pytest.fixture(
    params=[
        Route("torch", CPU, "torch"),
        pytest.param(Route("torch", GPU, "torch"), marks=pytest.mark.gpu),
        portable("grouped", block_m=128, block_n=64, block_k=64, blocks=1, xcds=3, widen=1),
        portable("swapped_tma", block_m=32, block_n=64, block_k=128, swap=1, tma=1),
        pytest.param(Route("default", GPU, "triton"), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def way(request):
    with request.param.forced():
        yield request.param


def unless_tma(way):
    """What must serve a call that no descriptor can describe."""
    return None if "tma" in way.name else way.target


@every_layout
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp4"])
@pytest.mark.parametrize("major", ["k", "mn"])
def test_ragged_groups_of_rows(way, op, kind, major):
    is_plain = major == "k" and kind != "fp4" and (HAS_GPU or way.place == CPU) and not torch.version.hip
    served_by = way.target if is_plain and (IS_SM90 or not HAS_GPU) else unless_tma(way)
    checked_groups(row_groups(way.place, op, SIZES, 144, 288, kind, b_major=major), served_by)


@pytest.mark.parametrize("op", [BY_IDS, BY_ENDS])
@pytest.mark.parametrize("alignment", [1, 48, 240])
def test_no_tile_need_divide_the_alignment(way, op, alignment):
    checked_groups(row_groups(way.place, op, [70, 1, 0, 150], 16, 160, "fp8", alignment))


@pytest.mark.parametrize("op", [BY_IDS, BY_ENDS])
def test_a_buffer_that_ends_within_the_last_padding(way, op):
    checked_groups(row_groups(way.place, op, [5, 9], 16, 160, rows=144))


@every_layout
def test_no_rows_at_all_and_many_groups(way, op):
    checked_groups(row_groups(way.place, op, [0, 0], 16, 160))
    checked_groups(row_groups(way.place, op, [(g % 37 == 0) * 5 for g in range(300)], 16, 160, alignment=16))


@every_layout
@pytest.mark.parametrize(
    "fields", [{"scale": "8x128/1x128", "outdtype": "fp32"}, {"dtype": "fp4", "scale": "1x32/1x128"}], ids=str
)
def test_other_recipes(way, op, fields):
    checked_groups(row_groups(way.place, op, [21, 40], 16, 160, "fp8", alignment=4, **fields))


def test_ids_in_any_order_and_out_of_range(way):
    operands = row_groups(way.place, BY_IDS, [48, 48, 48], 16, 160, alignment=1, rows=144)
    ids = torch.tensor([2, -1, 0, 0, 3, 1, -7, 2**31 - 1, 2, 1, -(2**31), 0]).repeat_interleave(12)
    ids[130:] = torch.arange(14) % 4
    result = checked_groups(with_layout(operands, ids))
    assert (result[(ids < 0) | (ids > 2)] == 0).all()


def test_counts_out_of_range_are_clamped(way):
    operands = row_groups(way.place, MASKED, [32] * 4, 16, 160, rows=32)
    checked_groups(with_layout(operands, [-1, 33, 2**31 - 1, -(2**31)]))


def test_an_end_before_its_start_gives_an_empty_group(way):
    operands = row_groups(way.place, BY_ENDS, [128] * 4, 16, 160, rows=512)
    checked_groups(with_layout(operands, [200, 7, -5, 300]))


@pytest.mark.triton
def test_many_groups_in_one_large_buffer_keep_their_kernel():
    shape = Shape(Problem(8, 7168, 2048, op=BY_ENDS, batch=512))
    call = call_of(groups.make_operands(shape, torch.device("meta"), rows=512 * 4096))
    for device in (Device("sm90", 132, ""), Device("gfx942", 304, "")):
        assert BACKENDS["triton"].default(call._replace(device=device)).kernel == "grouped"


def fenced(tensor):
    """In the middle of a buffer of NaN."""
    buffer = torch.full((3 * tensor.nbytes,), 255, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return buffer.as_strided(tensor.shape, tensor.stride(), tensor.numel()).copy_(tensor), buffer


@pytest.mark.parametrize("values", [[2**31 - 1, 5, 2**31 - 1], [-(2**31), 300, -1], [250, 3, 129], [384, 384, 384]])
@pytest.mark.parametrize("form", ["ends", "tn", "nt", "tn ends"])
def test_wrong_ends_and_lengths_reach_nothing_outside_the_tensors(way, form, values):
    if form == "ends":
        operands = row_groups(way.place, BY_ENDS, [128] * 3, 16, 160, "fp8", rows=384)
    else:
        operands = depth_groups(way.place, form[:2], [128] * 3, 16, 32, "fp8")
    held = {name: fenced(tensor) for name, tensor in operands._asdict().items() if isinstance(tensor, torch.Tensor)}
    operands = with_layout(operands, values, alignment=128 * form.endswith("ends"))
    operands = operands._replace(**{name: tensor for name, (tensor, _) in held.items()})
    operands.out.zero_()
    out, buffer = compute(operands), held["out"][1].view(3, -1)
    assert out.isfinite().all() and buffer[0].isnan().all() and buffer[2].isnan().all()


@every_layout
def test_any_strides_and_offsets(way, op):
    operands = row_groups(way.place, op, [20, 7], 24, 160, "fp8", alignment=8)
    layout = operands.layout.repeat_interleave(2)[::2]
    moved = {name: padded(getattr(operands, name)) for name in ("x", "w", "scale_a", "scale_b")}
    checked_groups(with_layout(operands._replace(out=column_major(operands.out), **moved), layout))


@every_layout
def test_weights_and_results_that_are_slices_of_larger_ones(way, op):
    operands = row_groups(way.place, op, [70, 130], 48, 160)
    whole = poisoned((*operands.out.shape[:-1], 64), operands.otype, way.place)
    checked_groups(operands._replace(w=operands.w[:, 16:32], out=whole[..., :16]))
    assert whole[..., 16:].isnan().all()
    checked_groups(operands._replace(w=operands.w[:1].expand(2, -1, -1)))


@pytest.mark.parametrize("suffix", ["tn", "nt"])
@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_ragged_groups_of_k(way, suffix, kind):
    checked_groups(depth_groups(way.place, suffix, [0, 256, 0, 128, 0], 144, 80, kind), unless_tma(way))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("bf16", {"accumulate": False}), ("bf16", {"outdtype": "fp16"}), ("fp8", {"scale": "1x32/1x32/ue8m0"})],
    ids=str,
)
def test_lengths_that_no_step_divides(way, kind, fields):
    checked_groups(depth_groups(way.place, "tn", [33, 0, 1, 190], 80, 48, kind, **fields))


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_groups_of_k_by_their_ends_skip_the_gaps(way, kind):
    operands = depth_groups(way.place, "tn", [160, 160, 160], 80, 48, kind)
    for operand in operands[:2]:
        for gap in (operand[:, 100:160], operand[:, 330:]):
            gap.copy_(torch.full(gap.shape, float("nan")))
    checked_groups(with_layout(operands, [100, 160, 330], alignment=160))


@pytest.mark.triton
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    op=st.sampled_from([BY_IDS, BY_ENDS, MASKED]), sizes=st.lists(st.integers(0, 150), min_size=1, max_size=4),
    alignment=st.integers(1, 200), block_m=st.sampled_from([32, 256]), group_m=st.integers(1, 3),
)  # fmt: skip
def test_the_scheduler_reaches_every_row(op, sizes, alignment, block_m, group_m):
    solution = Solution.of("triton", "grouped", block_m=block_m, block_n=16, blocks=1)
    with state.forcing(solution), pytest.MonkeyPatch.context() as patch:
        patch.setattr("aiter_gemm.kernels.shared.schedule.GROUP_M", group_m)
        checked_groups(row_groups(TRITON_PLACE, op, sizes, 32, 64, alignment=alignment), solution)


def test_the_torch_route_in_pieces(monkeypatch):
    monkeypatch.setattr("aiter_gemm.backends.pytorch.groups.CHUNK_ELEMENTS", 3000)
    checked_groups(row_groups(CPU, BY_ENDS, [31, 50], 48, 160, "fp4", alignment=3, b_major="mn"))
    checked_groups(depth_groups(CPU, "nt", [128, 256], 40, 30, "fp8"))


@every_layout
@pytest.mark.parametrize("kind", ["bf16", "fp8"])
@pytest.mark.parametrize("major", ["k", "mn"])
@pytest.mark.parametrize("sizes", [SIZES, [9], [0, 0]], ids=str)
def test_torchs_grouped_mm(place, monkeypatch, op, kind, major, sizes):
    monkeypatch.setattr("aiter_gemm.backends.pytorch.grouped_mm.CHUNK_ELEMENTS", 80_000)
    with Route("grouped_mm", place, "grouped_mm").forced():
        checked_groups(row_groups(place, op, sizes, 144, 288, kind, outdtype="bf16", b_major=major))


def test_grouped_mm_with_ids_in_any_order_and_with_fp4(place):
    operands = row_groups(place, BY_IDS, [48, 48, 48], 16, 160, "fp4", 1, 144, outdtype="bf16")
    with Route("grouped_mm", place, "grouped_mm").forced():
        checked_groups(with_layout(operands, torch.tensor([2, -1, 0, 3, 1, 2**31 - 1]).repeat(24)))


@pytest.mark.falls_back
def test_grouped_mm_declines_weights_that_the_groups_share(place):
    operands = row_groups(place, BY_ENDS, SIZES, 16, 16, outdtype="bf16")
    with Route("grouped_mm", place, "grouped_mm").forced():
        checked_groups(
            operands._replace(w=operands.w[:1].expand(len(SIZES), -1, -1)), "triton" if place == GPU else "torch"
        )


@pytest.mark.parametrize(("n", "block_n"), [(128, 128), (256, 128), (384, 192), (4096, 192)])
def test_the_default_tile_on_hopper_does_not_reach_far_beyond_narrow_weights(n, block_n):
    problem = Problem(512, n, 7168, "e4m3fn", "e4m3fn", scale="1x128/128x128", op=BY_IDS, batch=256)
    call = call_on(Device("sm90", 132, "any"), problem)
    assert next(registry.defaults(call)) == in_gluon(128, block_n)


@pytest.mark.triton
@pytest.mark.parametrize("rows", [1, 8, 64])
def test_decoding_starts_no_blocks_for_groups_that_must_be_empty(rows):
    shape = Shape(Problem(1, 1536, 2048, op=BY_ENDS, batch=128))
    operands = groups.make_operands(shape, torch.device("meta"), alignment=1, rows=rows)
    call = call_of(operands._replace(out=None))._replace(device=Device("sm90", 132, ""))
    solution = BACKENDS["triton"].default(call)
    assert describe(call, solution).grid[0] == rows * 1536 // dict(solution.params)["block_n"]


@pytest.mark.skipif(not HAS_GLUON or bool(torch.version.hip), reason="needs Triton 3.6 or later, built for NVIDIA")
def test_the_defaults_for_a_new_result_compile_for_hopper_without_spills():
    program = """
from compile_gluon import *
from aiter_gemm.testing.products import call_for
for m, dtype, major in (1, "bf16", "k"), (512, "bf16", "mn"), (40, "fp32", "k"), (512, "fp32", "k"):
    problem = Problem(m, 1536, 2048, b_major=major, op="m_grouped_psum", batch=128)
    call = call_for(Shape(problem), torch.device("cpu"))._replace(device=HOPPER, has_out=False)
    if dtype == "fp32":
        wide = {name: getattr(call, name)._replace(dtype=torch.float32) for name in "xwy"}
        call = call._replace(problem=problem._replace(dtype=dtype, wdtype=dtype, outdtype=dtype), **wide)
    solution = triton_gemm.TritonGemm().default(call)
    launch = triton_gemm.describe(call, solution)
    remarks = assembler_remarks(compiled(binary_of(launch, HOPPER)).asm["ptx"])
    print(solution.kernel, launch.constants["F"].clears_rest, *re.findall(r"(\\d+) bytes spill stores", remarks))
"""
    done = run_python("-c", program, cwd=ROOT / "tests/kernels")
    kernels = "grouped", "hopper_grouped", "grouped", "grouped"
    assert done.stdout.splitlines() == [f"{kernel} True 0" for kernel in kernels], done.stderr


def in_gluon(block_m, block_n):
    return Solution.of("triton", "hopper_grouped", block_m=block_m, block_n=block_n)


@needs_sm90
@every_layout
@pytest.mark.parametrize(
    ("kind", "major", "solution"),
    [
        ("bf16", "k", in_gluon(128, 256)),
        ("bf16", "mn", in_gluon(128, 128)),
        ("bf16", "k", in_gluon(64, 32)),
        ("fp8", "k", in_gluon(128, 128)),
        ("fp8", "k", in_gluon(64, 64)),
        ("bf16", "mn", in_gluon(128, 256)),
        ("bf16", "mn", in_gluon(128, 192)),
        ("fp8", "k", in_gluon(128, 192)),
        ("fp8", "k", in_gluon(128, 144)),
    ],
    ids=str,
)
def test_rows_in_gluon_where_each_block_takes_many_pieces(op, kind, major, solution):
    sizes = [(g * 97) % 420 * (g % 5 > 0) for g in range(30)]
    with state.forcing(solution):
        for alignment in (128, 48):
            operands = row_groups(GPU, op, sizes, 2320, 1344, kind, alignment, b_major=major)
            first = checked_groups(operands, solution).clone()
            assert all(same_bits(compute(operands), first) for _ in range(10))


@needs_sm90
@pytest.mark.parametrize(
    ("kind", "suffix", "solution"),
    [
        ("bf16", "tn", in_gluon(128, 256)),
        ("bf16", "tn", in_gluon(128, 128)),
        ("bf16", "nt", in_gluon(64, 64)),
        ("fp8", "nt", in_gluon(128, 128)),
        ("fp8", "nt", in_gluon(128, 64)),
        ("fp8", "nt", in_gluon(128, 96)),
    ],
    ids=str,
)
def test_k_in_gluon_where_each_block_takes_many_groups(kind, suffix, solution):
    sizes = [g * 5 % 11 * (128 if suffix == "nt" else 100) for g in range(24)]
    operands = depth_groups(GPU, suffix, sizes, 592, 1168, kind)
    with state.forcing(solution):
        first = checked_groups(operands, solution).clone()
        assert all(same_bits(compute(operands), first) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize("solution", ["triton", Solution.of("triton", "grouped")], ids=str)
def test_more_than_2_to_the_31_elements(solution):
    count, rows, size = 3, 2**20 + 2**10, 1024
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    small = row_groups(GPU, MASKED, [100] * count, size, size, rows=128)
    x, out = (torch.empty(count, rows, size, dtype=torch.bfloat16, device=GPU) for _ in range(2))
    x[:, :128], out[:, :128] = small.x, small.out
    with Route("large", GPU, solution).forced():
        compute(small._replace(x=x, out=out))
        assert same_bits(out[:, :128], checked_groups(small))
