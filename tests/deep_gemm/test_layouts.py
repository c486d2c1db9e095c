import itertools
import random

import pytest
import torch

from aiter_gemm import deep_gemm
from aiter_gemm.deep_gemm.utils import align, ceil_div
from support import column_major, padded, swept

transform = deep_gemm.transform_sf_into_required_layout
packed_groups = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor


def words_of(scales):
    """Along the last dimension."""
    exponents = torch.zeros((*scales.shape[:-1], align(scales.shape[-1], 4)), dtype=torch.uint8, device=scales.device)
    exponents[..., : scales.shape[-1]] = scales.log2().round() + 127
    return exponents.view(torch.int32)


def powers_of_two(place, *shape):
    return torch.randint(-120, 128, shape, device=place).double().exp2().float()


@pytest.mark.parametrize("g", [128, 32])
@pytest.mark.parametrize("layout", [torch.clone, column_major])
def test_deepgemms_cases(pass_place, g, layout):
    is_full = pass_place.type == "cuda"
    heights = (4096, 4097, 8192) if is_full else (64, 65)
    for mn, k, groups in itertools.product(heights, (128, 7168, 7296), (1, 2, 4) if is_full else (1, 2)):
        shape = (groups, mn, ceil_div(k, g))[groups == 1 :]
        plain, powers = layout(torch.rand(shape, device=pass_place)), layout(powers_of_two(pass_place, *shape))
        for result, wanted in (
            (deep_gemm.get_mn_major_tma_aligned_tensor(plain), plain),
            (deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(powers), words_of(powers)),
        ):
            assert result.dtype == wanted.dtype and torch.equal(result, wanted)
            assert result.stride() == (align(mn, 4) * wanted.shape[-1], 1, align(mn, 4))[groups == 1 :]


@pytest.mark.parametrize("g", [128, 32])
@pytest.mark.parametrize(("groups", "mean"), [(8, 4096), (72, 384), *swept((16, 2048), (128, 256), (200, 128))])
def test_k_grouped_cases(pass_place, g, groups, mean):
    draw = random.Random(groups)
    ks = [align(int(mean * draw.uniform(0.7, 1.3)), g) for _ in range(groups)]
    ks[draw.randrange(groups)] = 0
    for mn in (4096, 7168) if pass_place.type == "cuda" else (7,):
        scales = powers_of_two(pass_place, sum(ks) // g, mn)
        result = packed_groups(scales, torch.tensor(ks, dtype=torch.int32, device=pass_place), ks, g)
        wanted = torch.cat([words_of(group.t()).t() for group in scales.split([k // g for k in ks]) if len(group)])
        assert result.is_contiguous() and torch.equal(result, wanted)


@pytest.mark.parametrize(("g", "alignment"), [(32, 32), (32, 224), (128, 160)])
def test_k_grouped_by_ends_under_the_later_names(pass_place, g, alignment):
    ks, ends = [300, 0, 129, 700, 1], [0]
    for k in ks:
        ends.append(align(ends[-1], alignment) + k)
    counts = [-(-k // g) for k in ks]
    scales, layout = (
        powers_of_two(pass_place, sum(counts), 12),
        torch.tensor(ends[1:], dtype=torch.int32, device=pass_place),
    )
    wanted = torch.cat([words_of(group.t()).t() for group in scales.split(counts) if len(group)])
    assert torch.equal(packed_groups(scales, layout, ks, g, alignment, True), wanted)
    for ks_cpu in (None, [], [align(k, alignment) for k in ks]):
        result = packed_groups(
            scales, grouped_layout=layout, ks_cpu=ks_cpu, gran_k=g, k_alignment=alignment, use_psum_layout=True
        )
        assert torch.equal(result[: len(wanted)], wanted) and not result[len(wanted) :].any()


def test_wrong_lengths_on_the_device_read_nothing_outside_the_scales(pass_place):
    scales = padded(torch.ones(4, 8, device=pass_place).t(), 8, 8).t()
    for lengths in ([2**20, 128], [-1024, 2**20]):
        result = packed_groups(scales, torch.tensor(lengths, dtype=torch.int32, device=pass_place), [256, 256], 128)
        assert set(result.view(torch.uint8).flatten().tolist()) <= {0, 127}


def test_a_layout_that_is_already_right_is_not_copied():
    scales = deep_gemm.get_mn_major_tma_aligned_tensor(torch.rand(5, 3))
    assert deep_gemm.get_mn_major_tma_aligned_tensor(scales) is scales
    assert deep_gemm.get_mn_major_tma_aligned_tensor(scales[None]).data_ptr() == scales.data_ptr()
    assert [deep_gemm.get_tma_aligned_size(17, size) for size in (1, 2, 4)] == [32, 24, 20]


def test_the_required_layout():
    assert transform(torch.ones(5, 2), 5, 200, (1, 128, 128), is_sfa=True).stride() == (1, 8)
    assert transform(torch.ones(3, 5, 7), 5, 200, (1, 32), num_groups=3).stride() == (56, 1, 8)
    blocks, words = torch.ones(2, 2), torch.ones(5, 1, dtype=torch.int32)
    assert transform(blocks, 130, 200, (1, 128, 128), is_sfa=False) is blocks
    assert transform(words, 5, 200, (1, 128)) is words


KS = torch.tensor([128, 128], dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (transform, (torch.ones(5, 2), 5, 200, (1, 128, 128)), "is_sfa is None"),
        (transform, (torch.ones(5, 2), 5, 200, (1, 128), None, True), "is_sfa is True"),
        (transform, (torch.ones(5, 2), 5, 200, (1, 128), 3), r"expected \[3, 5, 2\]"),
        (deep_gemm.get_mn_major_tma_aligned_tensor, (torch.ones(5),), r"sf has shape \[5\]"),
        (deep_gemm.get_tma_aligned_size, (5, 3), "element_size is 3"),
        (packed_groups, (torch.ones(2, 4), KS, [128, -128], 128), "ks is .* not negative"),
        (packed_groups, (torch.ones(3, 4), KS, [128, 128], 128), r"sf has shape \[3, 4\]; expected \[2, 4\]"),
        (packed_groups, (torch.ones(2, 4), KS, [256], 128), r"ks_tensor has shape \[2\]; expected \[1\]"),
    ],
)  # fmt: skip
def test_errors_name_the_argument(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
