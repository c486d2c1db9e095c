"""Bad arguments get an error that names them, whether or not a similar call has a plan already."""

import pytest
import torch

from aiter_gemm import tgemm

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
        ({"weights": SHUFFLED}, ValueError, "is_shuffled"),
        ({"bias": torch.ones(2)}, ValueError, r"bias has shape \[2\]; expected \[4\]"),
        ({"bias": torch.ones(4, dtype=torch.int32)}, TypeError, "bias has dtype torch.int32"),
        ({"otype": "bf16"}, TypeError, "otype is 'bf16'"),
        ({"otype": [torch.half]}, TypeError, "otype is"),
        ({"otype": torch.int8}, TypeError, "otype is torch.int8"),
        ({"scale_a": 0.5}, TypeError, "scale_a is of type float; expected a one-element float32 tensor"),
        ({"scale_b": torch.ones(4)}, ValueError, r"scale_b has shape \[4\]; expected one element"),
        ({"scale_c": torch.ones(1).half()}, TypeError, "scale_c has dtype torch.float16"),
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


@pytest.mark.parametrize("m", [0, -1, [], [1, 0], 2.5, "8"])
def test_warmup_needs_positive_sizes(m):
    with pytest.raises(ValueError, match="m is"):
        tgemm.warmup(W, m=m)
