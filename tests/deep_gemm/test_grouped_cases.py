"""DeepGEMM's grouped cases, by its own measure and on every element. A CPU runs them at a smaller size."""

import itertools
import random

import pytest
import torch

from aiter_gemm import deep_gemm
from aiter_gemm.core.operands import Operands
from aiter_gemm.deep_gemm import align
from aiter_gemm.deep_gemm.testing import calc_diff
from aiter_gemm.testing.accuracy import Expected, poisoned
from aiter_gemm.testing.reference import reference
from support import assert_close, swept

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.
LIMITS = {"bf16": 1e-5, "fp8": 1e-3, "fp8 ue8m0": 1e-3, "fp4": 1e-2}
BF16 = torch.bfloat16
every_format = pytest.mark.parametrize("kind", ["bf16", "fp8", "fp4"])
every_weight = pytest.mark.parametrize(("n", "k"), [(6144, 7168), *swept((7168, 3072), (4096, 4096), (4096, 2048))])


@pytest.fixture(autouse=True)
def room(place):
    if place.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 24 << 30:
            pytest.skip("needs 24 GiB of free GPU memory")


def jitter(draw, mean):
    return int(mean * draw.uniform(0.7, 1.3))


def integers(values, place):
    return torch.tensor(values, dtype=torch.int32, device=place)


def nans_like(tensor, *leading):
    """With other leading dimensions. Bits that are all set are NaN."""
    shape = *leading, tensor.shape[-1] * tensor.element_size()
    return torch.full(shape, 255, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)


class Experts:
    """Each group's weights and some rows for it, with their product before quantization and after."""

    def __init__(self, place, kind, sizes, n, k):
        self.kind, self.rows, self.wanted, self.expected = kind, [], [], []
        self.options = {"recipe_a": (1, 128), "recipe_b": (1, 32)} if kind == "fp4" else {}
        weights = []
        for size in sizes:
            a, b = (torch.randn(rows, k, dtype=BF16, device=place) for rows in (size, n))
            self.wanted.append(a @ b.t())
            if kind == "bf16":
                a, b, operands = (a,), (b,), Operands(a, b)
            else:
                a = deep_gemm.per_token_cast_to_fp8(a, kind == "fp4")
                b = (
                    deep_gemm.per_token_cast_to_fp4(b, True, 32)
                    if kind == "fp4"
                    else deep_gemm.per_block_cast_to_fp8(b, False)
                )
                recipe, pairs = ("1x128/1x32", 1) if kind == "fp4" else ("1x128/128x128", None)
                operands = Operands(a[0], b[0], None, BF16, a[1], b[1], recipe=recipe, w_pairs=pairs)
            self.rows.append(a)
            self.expected.append(reference(operands))
            weights.append(b)
        self.weights = [torch.stack(each) for each in zip(*weights, strict=True)]

    def placed(self, starts, sizes, rows):
        """The first rows of each group in a buffer of NaN."""
        buffers = [nans_like(each, rows) for each in self.rows[0]]
        for own, start, size in zip(self.rows, starts, sizes, strict=True):
            for buffer, each in zip(buffers, own, strict=True):
                buffer[start : start + size] = each[:size]
        return buffers

    def transposed(self):
        """As `nn` takes them."""
        values, *scales = self.weights
        if self.kind == "fp4":
            return [torch.stack([deep_gemm.transpose_packed_fp4(each) for each in values]), scales[0].mT]
        return [values.mT.contiguous(), *(each.mT for each in scales)]

    def run(self, suffix, a, b, *others, **keywords):
        function = getattr(deep_gemm, f"m_grouped_{'bf16' if self.kind == 'bf16' else 'fp8_fp4'}_gemm_{suffix}")
        a, b = (each[0] if self.kind == "bf16" else tuple(each) for each in (a, b))
        assert function(a, b, *others, **self.options, **keywords) is None

    def check(self, d, starts, sizes):
        for start, size, wanted, expected in zip(starts, sizes, self.wanted, self.expected, strict=True):
            rows = d[start : start + size]
            assert_close(rows, Expected(expected.value[:size], expected.bound[:size]))
            assert calc_diff(rows, wanted[:size]) < LIMITS[self.kind]

    def check_padded(self, d, starts, sizes):
        self.check(d, starts, sizes)
        assert not any(
            d[start + size : start + align(size, 128)].any() for start, size in zip(starts, sizes, strict=True)
        )


def stacked_starts(sizes):
    *starts, total = itertools.accumulate((align(size, 128) for size in sizes), initial=0)
    return starts, [start + size for start, size in zip(starts, sizes, strict=True)], total


@every_format
@every_weight
@pytest.mark.parametrize(("groups", "mean"), [(4, 8192), *swept((8, 4096))])
def test_contiguous(place, kind, groups, mean, n, k):
    if place.type == "cpu":
        mean, n, k = mean // 64, n // 128, k // 16
    draw = random.Random(groups + n + k)
    sizes = [jitter(draw, mean) for _ in range(groups)]
    experts, (starts, ends, m) = Experts(place, kind, sizes, n, k), stacked_starts(sizes)
    ids = [g if row < size else -1 for g, size in enumerate(sizes) for row in range(align(size, 128))]
    a, transposed = experts.placed(starts, sizes, m), experts.transposed()
    forms = ("nt", experts.weights), ("nn", transposed), ("nt", [each.mT for each in transposed])
    for (suffix, b), layout in itertools.product(forms, (ids, ends)):
        d = poisoned((m, n), BF16, place)
        experts.run(f"{suffix}_contiguous", a, b, d, integers(layout, place), use_psum_layout=layout is ends)
        experts.check_padded(d, starts, sizes)


@every_format
@every_weight
@pytest.mark.parametrize(("groups", "mean"), [(6, 1024), (6, 20), *swept((32, 192), (32, 20))])
def test_masked_and_as_psum(place, kind, groups, mean, n, k):
    most, draws = 4096, 8
    if place.type == "cpu":
        most, draws, mean, n, k = 256, 2, min(mean, 140 - 3 * groups), n // 128, k // 16
    experts, draw = Experts(place, kind, [int(1.3 * mean)] * groups, n, k), random.Random(groups + mean + n + k)
    hint = mean if kind == "bf16" else int(1.2 * mean)
    for _ in range(draws):
        sizes, starts = [jitter(draw, mean) for _ in range(groups)], range(0, groups * most, most)
        a = [each.view(groups, most, -1) for each in experts.placed(starts, sizes, groups * most)]
        d = poisoned((groups * most, n), BF16, place)
        experts.run("nt_masked", a, experts.weights, d.view(groups, most, n), integers(sizes, place), hint)
        experts.check(d, starts, sizes)
        starts, ends, _ = stacked_starts(sizes)
        experts.run(
            "nt_contiguous", experts.placed(starts, sizes, groups * most), experts.weights, d.fill_(float("nan")),
            integers(ends, place), use_psum_layout=True, expected_m_for_psum_layout=hint,
        )  # fmt: skip
        experts.check_padded(d, starts, sizes)


@pytest.mark.parametrize(
    ("kind", "suffix", "depth"),
    [("bf16", "tn", 128), ("fp8", "nt", 128), ("fp8 ue8m0", "tn", 128), ("fp8 ue8m0", "tn", 32)],
)
@pytest.mark.parametrize(("m", "n"), [(4096, 7168), *swept((7168, 2048))])
@pytest.mark.parametrize(("groups", "mean"), [(8, 4096), *swept((4, 8192), (16, 2048))])
def test_k_grouped(place, kind, suffix, depth, groups, mean, m, n):
    if place.type == "cpu":
        mean, m, n = mean // 16, m // 128, n // 128
    draw = random.Random(groups + m)
    drawn, emptied = [align(jitter(draw, mean), depth) for _ in range(groups)], draw.randrange(groups)
    for ks in (drawn, [k * (g != emptied) for g, k in enumerate(drawn)]):
        a, b = (torch.randn(sum(ks), size, dtype=BF16, device=place) for size in (m, n))
        c = torch.randn(groups, m, n, device=place) * 32
        d, lengths = c.clone(), integers(ks, place)
        if kind == "bf16":
            deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, ks, lengths, d)
            parts = [(x, w, None, None) for x, w in zip(a.split(ks), b.split(ks), strict=True)]
        else:
            pairs = [deep_gemm.per_channel_cast_to_fp8(each, kind == "fp8 ue8m0", depth) for each in (a, b)]
            blocks = [k // depth for k in ks]
            parts = zip(*(each.split(ks) for each, _ in pairs), *(each.split(blocks) for _, each in pairs), strict=True)
            if suffix == "nt":
                pairs = [(torch.cat([each.t().flatten() for each in x.split(ks)]), scales.t()) for x, scales in pairs]
            getattr(deep_gemm, f"k_grouped_fp8_gemm_{suffix}_contiguous")(*pairs, d, ks, lengths, d, (1, 1, depth))
        for g, (part, x, w) in enumerate(zip(parts, a.split(ks), b.split(ks), strict=True)):
            values, weights, *scales = (None if each is None else each.t() for each in part)
            recipe = "" if kind == "bf16" else f"1x{depth}/1x{depth}"
            assert_close(d[g], reference(Operands(values, weights, None, d.dtype, *scales, addend=c[g], recipe=recipe)))
            assert calc_diff(d[g], c[g] + x.t() @ w) < LIMITS[kind]
        assert ks is drawn or torch.equal(d[emptied], c[emptied])
