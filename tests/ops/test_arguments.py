"""Bad arguments get an error that names them, whether or not a similar call has a plan already."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from aiter_gemm import tgemm
from support import assert_right, inputs_for, jit_trace

X, W = torch.ones(2, 8), torch.ones(4, 8)
SHUFFLED = W.clone()
SHUFFLED.is_shuffled = True


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"inp": [[1.0]]}, TypeError, "inp is of type list"),
        ({"weights": None}, TypeError, "weights is of type NoneType"),
        ({"inp": X.to(torch.uint8), "weights": W.to(torch.uint8)}, TypeError, "inp has dtype torch.uint8.*view it"),
        ({"inp": X.double(), "weights": W.double()}, TypeError, "inp has dtype torch.float64"),
        ({"weights": W.half()}, TypeError, "weights has dtype torch.float16; expected torch.float32"),
        ({"inp": X.to(torch.float8_e4m3fn), "weights": W.to(torch.float8_e4m3fnuz)}, TypeError, "weights .*fnuz"),
        ({"weights": W.t()}, ValueError, r"inp has shape \[2, 8\]; expected \[..., 4\]"),
        ({"weights": W[None]}, ValueError, r"weights has shape \[1, 4, 8\]"),
        ({"inp": X[0, 0]}, ValueError, r"inp has shape \[\]"),
        ({"weights": W.to("meta")}, ValueError, "weights is on meta; expected cpu"),
        ({"weights": W.to_sparse()}, TypeError, "weights is sparse"),
        ({"weights": SHUFFLED}, ValueError, "weights is shuffled"),
        ({"bias": torch.ones(2)}, ValueError, r"bias has shape \[2\]; expected \[4\]"),
        ({"bias": torch.ones(4, dtype=torch.int32)}, TypeError, "bias has dtype torch.int32"),
        ({"otype": "bf16"}, TypeError, "otype is 'bf16'"),
        ({"otype": [torch.half]}, TypeError, "otype is"),
        ({"otype": torch.int8}, TypeError, "otype is torch.int8"),
        ({"scale_a": 0.5}, TypeError, "scale_a is of type float; expected a float32 tensor"),
        ({"scale_b": torch.ones(7)}, ValueError, r"scale_b has shape \[7\]; expected one element, or one for each"),
        ({"scale_c": torch.ones(4)}, ValueError, r"scale_c has shape \[4\]; expected one element"),
        ({"inp": X.char(), "weights": W.char()}, TypeError, "otype is None; .* because inp is int8"),
        ({"scale_c": torch.ones(1).double()}, TypeError, "scale_c has dtype torch.float64"),
        ({"out": torch.ones(4, 2)}, ValueError, r"out has shape \[4, 2\]; expected \[2, 4\]"),
        ({"out": torch.ones(2, 4), "otype": torch.half}, TypeError, "out has dtype torch.float32"),
        ({"out": torch.ones(1, 4).expand(2, 4)}, ValueError, "share memory"),
    ],
)
@pytest.mark.parametrize("function", [tgemm.mm, tgemm.explain])
def test_the_error_names_the_argument(function, changes, error, message):
    tgemm.mm(X, W)
    with pytest.raises(error, match=message):
        function(**{"inp": X, "weights": W, **changes})


def test_a_warm_call_still_notices_every_change(place):
    """From the second call on, there is an entry in the cache."""
    x, w, bias, *_ = inputs_for(place, 16, 16, 16, bias=True)
    for _ in range(3):
        tgemm.mm(x, w, bias), tgemm.mm(x, w)
    for arguments in ((x.t(), w), (x, w.t(), bias), (x.half(), w.half()), (x.view(2, 8, 16), w), (x, w, bias.float())):
        assert_right(tgemm.mm(*arguments), arguments)
    assert tgemm.mm(x, w.clone().requires_grad_()).requires_grad
    assert tgemm.mm(x, w, bias.clone().requires_grad_()).requires_grad
    assert tgemm.mm(x.to("meta"), w.to("meta")).is_meta
    assert "aiter_gemm.mm" in make_fx(lambda x, w: tgemm.mm(x, w))(x, w).code
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert "aiter_gemm::mm" in str(jit_trace(lambda x, w: tgemm.mm(x, w), (x, w)).graph)
    with torch.autocast(place.type, torch.float16):
        assert tgemm.mm(x, w).dtype == torch.float16
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        tgemm.mm(forward_ad.make_dual(x, w), w)
    with pytest.raises(TypeError, match="bias is of type int"):
        tgemm.mm(x, w, 1)
    with pytest.raises(ValueError, match="bias has shape"):
        tgemm.mm(x, w, bias[:8])
    w.is_shuffled = True
    with pytest.raises(ValueError, match="weights is shuffled"):
        tgemm.mm(x, w)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["inp", "weights", "bias"])
@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda each: torch.nested.nested_tensor([*each])]
)
def test_a_warm_call_refuses_tensors_without_strides(place, name, convert):
    arguments = dict(zip(("inp", "weights", "bias"), inputs_for(place, 4, 16, 16, bias=True), strict=False))
    for _ in range(3):
        tgemm.mm(**arguments)
    with pytest.raises(TypeError, match=f"{name} is sparse or nested"):
        tgemm.mm(**arguments | {name: convert(arguments[name].view(2, -1))})


def test_an_entry_made_without_grad_is_not_taken_with_it(place):
    x, w, *_ = inputs_for(place, 4, 16, 16)
    w = torch.nn.Parameter(w)
    with torch.no_grad():
        assert not any(tgemm.mm(x, w).requires_grad for _ in range(3))
    assert tgemm.mm(x, w).requires_grad


@pytest.mark.parametrize("m", [0, -1, [], [1, 0], 2.5, "8"])
def test_warmup_needs_positive_sizes(m):
    with pytest.raises(ValueError, match="m is"):
        tgemm.warmup(W, m=m)
