import inspect

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiter_gemm import gemm, shuffle_weight, tgemm
from aiter_gemm.core.elements import FLOATS
from aiter_gemm.core.operands import Operands
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.ops.operation import checked_operands
from aiter_gemm.testing.accuracy import poisoned
from aiter_gemm.testing.reference import reference
from support import GPU, assert_close, checked, column_major, operands_for, padded

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.
# InfiniCore's: alpha, beta, the batch, M, N, K, the row stride of all three, and whether B is column-major.
CASES = [
    (1, 0, (), 1, 2048, 2048, None, False),
    (1, 0, (2,), 4, 2048, 2048, None, False),
    (1, 0, (), 1, 2048, 2048, 4096, False),
    (1, 1, (), 6, 2560, 2048, None, True),
    (1 / 8, 0, (4,), 48, 6, 64, None, False),
]
RTOL = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float32: 1e-3}


def expected(a, b, c=None, alpha=1.0, beta=0.0, dtype=None):
    batch = torch.broadcast_shapes(*(each.shape[:-2] for each in (a, b, c) if each is not None))
    a, b = (each.expand(*batch, *each.shape[-2:]) for each in (a, b))
    return reference(Operands(a, b.mT, None, dtype or a.dtype, addend=c if beta else None, alpha=alpha, beta=beta))


@pytest.mark.parametrize("dtype", RTOL, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_infinicores_cases(place, case, dtype):
    alpha, beta, batch, m, n, k, stride, is_column_major = case
    a, b, c = (
        torch.rand(*batch, rows, stride or columns, device=place).to(dtype)[..., :columns]
        for rows, columns in ((m, k), (k, n), (m, n))
    )
    b = column_major(b) if is_column_major else b
    c.fill_(1)
    by_torch = (torch.baddbmm if batch else torch.addmm)(c, a, b, alpha=alpha, beta=beta)
    exact = expected(a, b, c, alpha, beta)
    assert gemm(a, b, c if beta else c.fill_(float("nan")), alpha=alpha, beta=beta) is c
    assert_close(c, exact)
    torch.testing.assert_close(c, by_torch, atol=0, rtol=RTOL[dtype])


@pytest.mark.parametrize(
    ("fields", "factors"),
    [
        ({"batch": 3, "accumulate": True, "b_major": "mn"}, (0.3, -1.7)),
        ({"accumulate": True, "outdtype": "fp32", "a_major": "mn", "b_major": "mn"}, (1.0, 1.0)),
        ({"accumulate": True}, (1.0, 0.5)),
        ({"batch": 2, "dtype": "fp32", "a_major": "mn"}, (2.5, 1.0)),
    ],
    ids=str,
)
def test_every_route(route, fields, factors):
    operands = operands_for(route.place, 35, 24, 208, **{"dtype": "fp16", **fields})
    checked(operands._replace(alpha=factors[0], beta=factors[1]))


def test_a_plan_takes_new_factors_on_every_call(route):
    operands = operands_for(route.place, 35, 24, 208, "fp16", accumulate=True)
    for alpha, beta in ((2.0, 3.0), (-0.25, 1.0), (1.0, 1.0)):
        checked(operands._replace(alpha=alpha, beta=beta))


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (2, 1), (1, -2)])
def test_the_sum_and_the_addend_are_rounded_together(route, alpha, beta):
    """2049 - 2048 is 0 if the product is rounded first."""
    a = torch.zeros(16, 64, dtype=torch.float16, device=route.place)
    a[:, 0], a[:, 1] = 2048, 1
    c = a.new_full((16, 16), -2048 * alpha / beta)
    assert (gemm(a, torch.ones_like(a).t(), c, alpha=alpha, beta=beta) == alpha).all()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_batches_layouts_and_types(place, data):
    m, n, k, count = (data.draw(st.sampled_from([0, 1, 2, 7, 16])) for _ in range(4))
    dtype, result = data.draw(st.sampled_from(FLOATS)), data.draw(st.sampled_from(FLOATS))
    layouts = st.sampled_from([torch.clone, padded, column_major, lambda each: each.repeat_interleave(2, -1)[..., ::2]])

    def matrix(rows, columns, dtype, batches=((), (1,), (count,))):
        batch = data.draw(st.sampled_from(batches))
        return data.draw(layouts)(torch.randn(*batch, rows, columns, device=place).to(dtype))

    a, b, c = matrix(m, k, dtype), matrix(k, n, dtype), matrix(m, n, data.draw(st.sampled_from(FLOATS)))
    out = matrix(m, n, result, [(count,)]).fill_(float("nan"))
    before = c.clone()
    assert gemm(a, b, c, alpha=0.7, beta=1.3, out=out) is out
    assert_close(out, expected(a.expand(count, m, k), b, c, 0.7, 1.3, result))
    assert torch.equal(c, before)
    assert_close(gemm(a, b, out_dtype=result), expected(a, b, dtype=result))


def test_a_batch_with_one_b_is_one_taller_product(place):
    a, b = torch.randn(4, 8, 32, device=place), torch.randn(32, 16, device=place)
    for x, batch in ((a, 1), (a[:, :5], 4)):
        assert call_of(checked_operands(gemm, x, b)).problem.batch == batch
        assert_close(gemm(x, b), expected(x, b))


def test_a_factor_of_zero_hides_its_operands(place):
    nan = poisoned((8, 8), torch.float16, place)
    ones = torch.ones_like(nan)
    assert (gemm(ones, ones, nan.clone()) == 8).all()
    assert (gemm(nan, nan, ones.clone(), alpha=0, beta=3) == 3).all()


def test_an_output_may_overlap_any_input(route):
    buffer = torch.randn(40, 32, device=route.place).half()
    a, b, c = buffer[:32], buffer[4:36], buffer[8:]
    exact = expected(a, b, c, beta=1.0)
    assert_close(gemm(a, b, c, beta=1, out=buffer[6:38]), exact)
    exact = expected(a, b, c.t(), beta=1.0)
    assert_close(gemm(a.clone(), b.clone(), c.t(), beta=1, out=c), exact)


@pytest.mark.parametrize(
    "shapes", [((5, 8), (8, 3), (5, 3)), ((2, 5, 8), (8, 3), (2, 5, 3)), ((5, 8), (2, 8, 3), (2, 5, 3))]
)
def test_gradients_to_second_order(place, shapes):
    def gradients(function):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    ours = gradients(lambda a, b, c: gemm(a, b, c.clone(), alpha=0.5, beta=2))
    torch.testing.assert_close(ours, gradients(lambda a, b, c: 0.5 * a @ b + 2 * c), rtol=1e-4, atol=1e-3)


def test_the_backward_pass_of_mm_is_gemms(monkeypatch):
    seen, plan_for = [], state.plan_for
    monkeypatch.setattr(state, "plan_for", lambda call: seen.append(call.problem) or plan_for(call))
    x, w = (torch.randn(rows, 16, requires_grad=True) for rows in (4, 8))
    tgemm.mm(x, w).backward(torch.ones(4, 8))
    assert [(*each[:3], each.a_major, each.b_major) for each in seen[1:]] == [
        (4, 16, 8, "k", "mn"),
        (8, 16, 4, "mn", "mn"),
    ]


def test_autocast_reaches_only_a_new_result(place):
    a = torch.randn(8, 8, device=place)
    with torch.autocast(place.type, torch.bfloat16):
        cast, kept = gemm(a, a), gemm(a, a, torch.empty_like(a))
    assert cast.dtype == torch.bfloat16
    assert_close(kept, expected(a, a))


ONES = torch.ones


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a is of type list"),
        ({"a": ONES(4, 8).double()}, TypeError, "a has dtype torch.float64"),
        ({"b": ONES(8, 2).half()}, TypeError, "b has dtype torch.float16; expected torch.float32, as a has"),
        ({"a": ONES(8)}, ValueError, r"a has shape \[8\]"),
        ({"b": ONES(2, 8)}, ValueError, r"b has shape \[2, 8\]; expected \[8, N\]"),
        ({"a": ONES(2, 4, 8), "b": ONES(3, 8, 2)}, ValueError, "b has a batch of 3; expected 2 or 1"),
        ({"a": ONES(2, 4, 8), "c": ONES(4, 2)}, ValueError, "a has a batch of 2; expected 1"),
        ({"a": ONES(2, 4, 8), "c": ONES(1, 4, 2)}, ValueError, "a has a batch of 2; expected 1"),
        ({"c": ONES(2, 4)}, ValueError, r"c has shape \[2, 4\]; expected \[4, 2\]"),
        ({"c": ONES(2).expand(4, 2)}, ValueError, "share memory"),
        ({"c": ONES(4, 2), "out_dtype": torch.half}, TypeError, "c has dtype torch.float32; .* as out_dtype says"),
        ({"out": ONES(4, 2, device="meta")}, ValueError, "out is on meta"),
        ({"beta": 1}, ValueError, "beta is 1, but there is no c"),
        ({"alpha": ONES(1)}, TypeError, "alpha is of type Tensor"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
    ],
)
def test_errors_name_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        gemm(**{"a": ONES(4, 8), "b": ONES(8, 2), **changes})


@pytest.mark.parametrize("out", [None, ONES(32, 4).t()], ids=["new", "column-major"])
def test_shuffled_weights_are_refused_until_they_are_said_to_be_plain(out):
    weights = ONES(32, 32).copy_(shuffle_weight(ONES(32, 32)))
    weights.is_shuffled = True
    for b in (weights, weights.t()):
        with pytest.raises(ValueError, match="is_shuffled"):
            gemm(ONES(4, 32), b, out=out)
    b.is_shuffled = False
    assert (gemm(ONES(4, 32), b, out=out) == 32).all()


def test_the_signature_is_the_public_one():
    signature = inspect.signature(gemm)
    assert list(signature.parameters) == ["a", "b", "c", "alpha", "beta", "out", "out_dtype"]
    assert signature.return_annotation is torch.Tensor


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("majors", [("k", "k"), ("k", "mn"), ("mn", "mn")], ids="".join)
def test_the_default_rule_rounds_once_whatever_the_alignment(dtype, batch, majors):
    """Long K and a small result, so that a library splits K."""
    for m, n, k in [(m, n, k) for m in (1, 6, 48) for n in (1, 6, 64, 250) for k in (4096, 8191, 6002)]:
        for accumulate in (False, True):
            fields = {"batch": batch, "accumulate": accumulate, "a_major": majors[0], "b_major": majors[1]}
            checked(operands_for(GPU, m, n, k, dtype, **fields)._replace(alpha=0.5 if accumulate and m > 1 else 1.0))
