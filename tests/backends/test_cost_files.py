"""Cost models on disk: which is in force, and what a bad one does."""

import pytest

from aiter_gemm.backends.triton.cost import choice
from aiter_gemm.backends.triton.cost.files import FOLDER, model_text, read_model
from aiter_gemm.backends.triton.cost.model import HALF, Band, Config, Family, Model
from aiter_gemm.backends.triton.cost.work import Costs
from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import InputError, TableWarning
from aiter_gemm.core.folders import user_folder
from aiter_gemm.core.problem import Problem, Solution
from support import call_on

CARD = Device("gfx942", 304, "AMD Instinct MI300X")


def model_with(block_n, card=CARD, most=16):
    config = Config(Solution.of("triton", "gemv", block_m=1, block_n=block_n, block_k=512), Costs(), (0, 100))
    return Model(card, 4000, {HALF: Family({"gemv": Costs()}, {most: Band((config,), Costs(), 1.02)})})


def saved(name, text):
    user_folder(FOLDER).mkdir(parents=True, exist_ok=True)
    (path := user_folder(FOLDER) / name).write_text(text)
    return path


def widths(m):
    return [dict(each.solution.params)["block_n"] for each in choice.ranked(call_on(CARD, Problem(m, 512, 512)))]


def test_a_cards_own_model_comes_first_and_a_siblings_fills_its_gaps():
    sibling = CARD._replace(name="AMD Instinct MI325X")
    saved("a.json", model_text(model_with(1, sibling)))
    saved("b.json", model_text(model_with(2, sibling, most=32)))
    saved("c.json", model_text(model_with(4)))
    saved("d.json", model_text(model_with(8, CARD._replace(arch="gfx950"), most=64)))
    assert [widths(m) for m in (16, 17, 33)] == [[4], [2], []]


def test_slower_memory_raises_only_that_cost():
    family = model_with(1).at(2000).families[HALF]
    band, slower = family.bands[16], Costs(memory=2 * Costs().memory)
    assert family.loops["gemv"] == band.torch == band.configs[0].costs == slower


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("{", "", "not a cost model in JSON"), ('"cost_model"', '"model"', "it has no 'cost_model'"),
     ("{", "[" * 100_000, "not a cost model in JSON"), ("{", "{" + " " * 2**20, "larger than 1 MiB"),
     ('"cost_model": 1', '"cost_model": 2', "/cost_model is 2; expected 1"),
     ('"gfx942"', "942", "/gfx is 942; expected a string"), ('"peak_bw"', '"bw"', "an object with 'peak_bw'"),
     ('"16-bit"', '"8-bit"', "some of 16-bit, block-scaled"), ('"16":', '"17":', "some of 1, 4, 16"),
     ("[2.5,", "[NaN,", "/loops/gemv/0 is NaN; expected a number"), ("[2.5,", "[-1,", "expected a number from 0"),
     ("[2.5,", "[0,", "that of a launch"), ("[2.5,", "[", "expected a list of"),
     ('"kernel": "gemv"', '"kernel": "awq"', "expected one of gemv"), ('"block_m": 1, ', "", "with 'block_m'"),
     ('"block_k": 512', '"block_k": 0', "/configs/0/params/block_k is 0; expected one of 128"),
     ('"block_k"', '"depth"', "some of block_m"), ("1.02", "true", "/least_gain is true")],
    ids=lambda value: value[:20],
)  # fmt: skip
def test_a_bad_file_is_named_with_the_cause_and_serving_goes_on_without_it(old, new, cause):
    path = saved("a.json", model_text(model_with(1)).replace(old, new, 1))
    saved("b.json", model_text(model_with(2)))
    with pytest.raises(InputError) as error:
        read_model(path)
    assert str(error.value).startswith(str(path)) and cause in str(error.value)
    with pytest.warns(TableWarning, match="Skipping this cost model"):
        assert widths(16) == [2]
