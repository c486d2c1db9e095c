"""`aiter-gemm explain`."""

from enum import Enum
from typing import Annotated

from typer import Argument, Option

from aiter_gemm.core.device import identify
from aiter_gemm.core.elements import FLOAT_NAMES, is_scaled_anyway
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import GROUPED, K_GROUPED, Problem
from aiter_gemm.dispatch import state
from aiter_gemm.tables import cells
from aiter_gemm.tables.rows import OPERATIONS, Shape
from aiter_gemm.testing import products

from .. import machine
from ..output import show
from ..table_tools import load_whole
from .options import DeviceName, Tables, parsed


class Major(Enum):
    k = "k"
    mn = "mn"


def explain_command(
    m: Annotated[int, Argument(min=1, metavar="M", help="The rows of the input.")],
    n: Annotated[int, Argument(min=1, metavar="N", help="The rows of the weights.")],
    k: Annotated[int, Argument(min=1, metavar="K", help="The columns of both.")],
    dtype: Annotated[
        str, Option(metavar="TYPE", help="bf16, fp16, fp32, fp8, e4m3fn, e4m3fnuz, int8 or fp4.")
    ] = "bf16",
    wdtype: Annotated[
        str | None, Option(metavar="TYPE", help="The weights', if it differs: fp4, or int4 for AWQ.")
    ] = None,
    outdtype: Annotated[
        str | None, Option(metavar="TYPE", help="Default: the same, or bf16 for narrower operands.")
    ] = None,
    bias: Annotated[bool, Option("--bias", help="With a bias.")] = False,
    scaled: Annotated[bool, Option("--scaled", help="With scales; implied by fp8.")] = False,
    recipe: Annotated[
        str | None,
        Option(metavar="RECIPE", help="Other scales: row, blocks as in 1x128/128x128, or for AWQ none/1x128."),
    ] = None,
    batch: Annotated[int, Option(min=1, metavar="N", help="The number of batches or groups.")] = 1,
    op: Annotated[
        str | None,
        Option(metavar="NAME", help=f"lowbit, or a grouped product with one group's sizes: {', '.join(GROUPED)}."),
    ] = None,
    accumulate: Annotated[bool, Option("--accumulate", help="Adding to a matrix.")] = False,
    amajor: Annotated[Major, Option(metavar="k|mn", help="The dimension along which the input is dense.")] = Major.k,
    bmajor: Annotated[Major, Option(metavar="k|mn", help="The same for the weights.")] = Major.k,
    smajor: Annotated[Major, Option(metavar="k|mn", help="The same for the input's block scales.")] = Major.k,
    tf32: Annotated[bool, Option("--tf32", help="With torch's TF32 setting on.")] = False,
    preshuffle: Annotated[bool, Option("--preshuffle", help="With shuffled weights.")] = False,
    tables: Tables = None,
    device: DeviceName = None,
) -> None:
    """Show which kernel a product of x[M,K] and weights[N,K] would use, and why."""
    place = machine.places(device)[0]
    operands, weights = parsed("--dtype", dtype, cells.dtype), parsed("--wdtype", wdtype or dtype, cells.dtype)
    result = parsed("--outdtype", outdtype or (operands if operands in FLOAT_NAMES else "bf16"), cells.dtype)
    scale = "none/1x128" if weights == "int4" else "tensor" if scaled or is_scaled_anyway(operands) else "none"
    scale = parsed("--recipe", recipe, cells.recipe) if recipe else scale
    op = parsed("--op", op or ("awq" if weights == "int4" else "gemm"), lambda text: cells.one_of(text, OPERATIONS))
    problem = Problem(
        m, n, k, operands, weights, result, bias, scale, amajor.value, bmajor.value, tf32 and operands == "fp32", op,
        batch, accumulate, preshuffle, smajor.value,
    ).on(identify(place).arch)  # fmt: skip
    if reason := products.unsupported(Shape(problem), place):
        raise InputError(f"{problem}: {reason}")
    load_whole(tables or [])
    choice = state.select(products.call_for(Shape(problem), place))
    show(f"{problem} on {identify(place)}\n{choice.explanation()}")
    if choice.row is not None and choice.row.evidence.us and choice.row.evidence.torch_us:
        us, torch_us = choice.row.evidence[:2]
        size = f"K = {choice.row.problem.k}" if op == K_GROUPED else f"M = {choice.row.problem.m}"
        show(f"measured at {size} on {choice.row.device.name}: {us} us, torch {torch_us} us")
