"""The steps around the products of experts and of fp8 layers, in our kernels and in torch operations."""

import pytest
import torch

from aiter_gemm.backends.passes import experts, row_casts
from support import padded


@pytest.mark.parametrize(("tokens", "top_k", "groups", "width"), [(1, 8, 20, 70), (7, 3, 4, 2100), (3, 9, 11, 520)])
def test_sorting_and_mixing(pass_place, tokens, top_k, groups, width):
    x = padded(torch.randn(tokens, width, device=pass_place).half())
    ids = torch.randint(-1, groups + 1, (tokens, top_k), device=pass_place)  # Some are for other ranks.
    order = experts.sort(x, ids, groups, True)
    keys = [each if each >= 0 else groups for each in ids.flatten().tolist()]
    expected = sorted(range(len(keys)), key=keys.__getitem__)
    assert order.places[expected].tolist() == list(range(len(keys)))
    assert torch.equal(order.rows, x[[each // top_k for each in expected]])
    assert order.owners.tolist() == [min(keys[each], groups - 1) for each in expected]
    assert order.ends.tolist() == [sum(key <= group for key in keys) for group in range(groups)]

    rows, shares = torch.randn_like(order.rows), torch.rand(ids.shape, device=pass_place)
    for bias in (None, torch.randn(groups, width, device=pass_place)):
        total = torch.zeros(tokens, width, dtype=torch.float64, device=pass_place)
        for row, choice in enumerate(expected):
            if keys[choice] < groups:
                values = rows[row].double() + (0 if bias is None else bias[keys[choice]])
                total[choice // top_k] += values * shares.flatten()[choice]
        result = experts.mix(rows, order.places, ids, shares, bias, groups, True)
        torch.testing.assert_close(result, total.half(), atol=1e-4, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [65, 512, 513])
def test_long_sorts_agree_with_torchs(tokens):
    x, ids = torch.randn(tokens, 64, device="cuda").bfloat16(), torch.randint(129, (tokens, 8), device="cuda")
    assert all(map(torch.equal, experts.sort(x, ids, 128, True), experts.sort(x, ids, 128, False)))


def test_the_clamped_gate(pass_place):
    x, bias = 3 * torch.randn(3, 1100, device=pass_place).half(), torch.randn(4, 1100, device=pass_place)
    owners = torch.tensor([0, 3, 3], dtype=torch.int32, device=pass_place)
    gate, up = (x.double() + bias[owners]).unflatten(1, (-1, 2)).unbind(2)
    gate = gate.clamp(max=2.5)
    expected = (up.clamp(-2.5, 2.5) + 1) * gate / (1 + (-1.702 * gate).exp())
    result = experts.clamped_gate(x, bias, owners, 1.702, 2.5, True)
    torch.testing.assert_close(result, expected.half(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("rule", "given"), [("rows", None), ("bounded", [2.0]), ("fixed", [0.004]), ("fixed", [1, 2, 3])]
)
def test_casts_of_rows(pass_place, rule, given):
    x = padded((torch.randn(3, 4200) * torch.tensor([[0], [0.01], [9]])).half().to(pass_place))
    values, scales = row_casts.cast(x, rule, given and torch.tensor(given, dtype=torch.float32, device=pass_place))
    peaks = x.double().abs().amax(1, keepdim=True).cpu()
    if rule == "fixed":
        expected = torch.tensor(given).reshape(-1, 1).expand(3, 1)
    else:
        expected = (peaks / 448).clamp(min=1e-12) if rule == "rows" else peaks.clamp(1 / 512, 2) / 448
    assert torch.equal(scales.cpu(), expected.float())
    codes = (x.cpu().float() / scales.cpu()).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(values.cpu().float(), codes.float())
