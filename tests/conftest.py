import functools
import gc
import os

import pytest
import torch
from hypothesis import settings

import forced
import interpreter
import support
from aiter_gemm.backends.passes import fused
from aiter_gemm.dispatch import layers, state

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# Reading a config hides the package `kernels`, and transformers remembers that when a later test loads a model.
os.environ["USE_HUB_KERNELS"] = "0"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked exhaustive")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("triton") and support.WHY_NO_TRITON:
            item.add_marker(pytest.mark.skip(reason=support.WHY_NO_TRITON))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all of torch and every test.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report whatever is left at exit as a leak.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with pytest.MonkeyPatch.context() as patch:
        watch = forced.Watch(patch)
        result = yield
    if not item.get_closest_marker("falls_back"):
        watch.judge()
    return result


@pytest.fixture(autouse=True, scope="session")
def spared_work():
    """Every test starts with no tables, and reading the shipped ones takes longer than most tests."""
    read, read_once = layers.read_table, functools.cache(layers.read_table)
    shipped = support.ROOT / "configs/tables"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layers, "read_table", lambda path: (read_once if path.parent == shipped else read)(path))
        if not support.HAS_GPU and not support.WHY_NO_TRITON:
            interpreter.hasten(patch)
        yield


@pytest.fixture(autouse=True)
def fresh_process_state(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AITER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr("aiter_gemm.formats.marks.any_made", False)
    monkeypatch.setattr("aiter_gemm.formats.marks.any_unshuffled", False)
    state.reset()
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2 << 30:
        torch.cuda.empty_cache()  # for tests that run beside this one


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return support.CPU if request.param == "cpu" else support.GPU


@pytest.fixture(params=support.ROUTES, ids=str)
def route(request):
    """One way of computing a product, on one device."""
    with request.param.forced():
        yield request.param


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.triton)])
def pass_place(request, monkeypatch):
    """Where casts and transposes run, either in torch operations or in our kernels."""
    runners = []

    def runner(*arguments):
        runners.append(make(*arguments) if request.param == "triton" else None)
        return runners[-1]

    make = fused._runner
    monkeypatch.setattr(fused, "_runner", runner)
    yield support.TRITON_PLACE
    assert request.param == "torch" or not runners or any(runners), "no kernel ran"
