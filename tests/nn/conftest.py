"""A small model, plain and patched, and a count of the products that are routed."""

import copy

import pytest
import torch

import aiter_gemm
from aiter_gemm import patch
from aiter_gemm.tuner.shapes import from_files
from small_model import Model


@pytest.fixture
def plain(place):
    return Model().to(place)


@pytest.fixture
def model(plain):
    return patch(copy.deepcopy(plain))


@pytest.fixture
def tokens(place):
    return torch.randint(40, (2, 5), device=place)


@pytest.fixture
def routed(tmp_path_factory):
    """Runs a function, and gives its result and the number of products that the dispatcher saw."""

    def run(function, *arguments):
        folder = tmp_path_factory.mktemp("recording")
        with aiter_gemm.record(folder):
            result = function(*arguments)
        return result, sum(shape.calls for shape in from_files(list(folder.glob("*.csv"))))

    return run
