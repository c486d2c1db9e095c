"""The command line. Exit status: 0 done, 1 something was skipped or found wrong, 2 bad input, 130 Ctrl-C."""

import io
import json
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from aiter_gemm.core.device import identify
from aiter_gemm.core.elements import FLOAT_NAMES, is_scaled_anyway
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import GROUPED, K_GROUPED, Problem
from aiter_gemm.dispatch import state
from aiter_gemm.tables import sources
from aiter_gemm.tables.rows import OPERATIONS, Shape
from aiter_gemm.tables.write import shapes_text
from aiter_gemm.testing import products

from .. import doctor, machine, shapes
from ..benchmark import bench
from ..output import say, show
from ..report import report_command
from . import aiter_flags, model_options, table_tools
from .options import (
    DeviceName,
    Files,
    Inputs,
    Major,
    Suites,
    Tables,
    dtype_named,
    load_whole,
    recipe_named,
    require_own_kind,
)
from .tune_command import tune_command

_STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
app = typer.Typer(
    help="Tune, benchmark and inspect the tables behind the products.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    **_STYLE,
)
table_app = typer.Typer(help="Check and merge tuning tables.", **_STYLE)
app.add_typer(table_app, name="table")

app.command("tune", cls=aiter_flags.TuneCommand)(tune_command)
app.command("report")(report_command)


@app.command("bench")
def bench_command(
    inputs: Inputs = None,
    suites: Suites = None,
    tables: Tables = None,
    device: DeviceName = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the report to this file.")] = None,
) -> None:
    """Time the products against torch. By default: the benchmark suites on a GPU, or demo on a CPU."""
    place = machine.places(device)[0]
    if not inputs and not suites:
        suites = list(shapes.BENCHMARK_SUITES) if place.type == "cuda" else ["demo"]
    lists = {name: shapes.from_suite(name) for name in suites or []}
    lists |= {str(path): shapes.from_files([path]) for path in inputs or []}
    load_whole(tables)
    require_own_kind(json_file, "--json", "{")
    report = bench.bench(lists, place)
    if json_file is not None:
        json_file.write_text(json.dumps(report, indent=1) + "\n")
    if not bench.is_clean(report):
        raise typer.Exit(1)


@app.command("shapes")
def shapes_command(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Shape lists, tables or logs.")
    ] = None,
    suites: Suites = None,
    model: model_options.Model = None,
    tp: model_options.Ranks = None,
    ep: model_options.WholeExperts = False,
    tokens: model_options.Tokens = None,
    projections: model_options.Projections = None,
    dtype: model_options.Dtype = None,
) -> None:
    """Print one clean shape list, with each shape once, from files or from a model's config."""
    found = shapes.gather(files or [], suites or []) + model_options.model_shapes(
        model, tp, ep, tokens, projections, dtype
    )
    if not found:
        raise InputError("nothing to list; name a file or a --model, or try --suite demo")
    print(shapes_text(shapes.distinct(found)), end="")


@app.command("explain")
def explain_command(
    m: Annotated[int, typer.Argument(min=1, metavar="M")],
    n: Annotated[int, typer.Argument(min=1, metavar="N")],
    k: Annotated[int, typer.Argument(min=1, metavar="K")],
    dtype: Annotated[str, typer.Option(help="bf16, fp16, fp32, fp8, e4m3fn, e4m3fnuz, int8 or fp4.")] = "bf16",
    wdtype: Annotated[str | None, typer.Option(help="The weights', if it differs: fp4, or int4 for AWQ.")] = None,
    outdtype: Annotated[str | None, typer.Option(help="Default: the same, or bf16 for narrower operands.")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="With a bias.")] = False,
    scaled: Annotated[bool, typer.Option("--scaled", help="With scales; implied by fp8.")] = False,
    recipe: Annotated[
        str | None, typer.Option(help="Other scales: row, blocks as in 1x128/128x128, or for AWQ none/1x128.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="The number of batches or groups.")] = 1,
    op: Annotated[
        str | None, typer.Option(help=f"A grouped product, with the sizes of one group: {', '.join(GROUPED)}.")
    ] = None,
    accumulate: Annotated[bool, typer.Option("--accumulate", help="Adding to a matrix.")] = False,
    amajor: Annotated[Major, typer.Option(help="The dimension along which the input is dense.")] = Major.k,
    bmajor: Annotated[Major, typer.Option(help="The same for the weights.")] = Major.k,
    smajor: Annotated[Major, typer.Option(help="The same for the input's block scales.")] = Major.k,
    tf32: Annotated[bool, typer.Option("--tf32", help="With torch's TF32 setting on.")] = False,
    preshuffle: Annotated[bool, typer.Option("--preshuffle", help="With shuffled weights.")] = False,
    tables: Tables = None,
    device: DeviceName = None,
) -> None:
    """Show which kernel a product of x[M,K] and weights[N,K] would use, and why."""
    place = machine.places(device)[0]
    if op is not None and op not in OPERATIONS:
        raise InputError(f"--op is {op!r}; expected one of {', '.join(OPERATIONS)}")
    operands = dtype_named(dtype, "--dtype")
    weights = dtype_named(wdtype, "--wdtype") if wdtype else operands
    is_narrow = operands not in FLOAT_NAMES
    result = dtype_named(outdtype, "--outdtype") if outdtype else "bf16" if is_narrow else operands
    scale = "none/1x128" if weights == "int4" else "tensor" if scaled or is_scaled_anyway(operands) else "none"
    problem = Problem(
        m, n, k, operands, weights, result, bias, recipe_named(recipe) if recipe else scale, amajor.value, bmajor.value,
        tf32 and operands == "fp32", op or ("awq" if weights == "int4" else "gemm"), batch, accumulate,
        preshuffle, smajor.value,
    ).on(identify(place).arch)  # fmt: skip
    if reason := products.unsupported(Shape(problem), place):
        raise InputError(f"{problem}: {reason}")
    load_whole(tables)
    choice = state.select(products.call_for(Shape(problem), place))
    show(f"{problem} on {identify(place)}\n{choice.explanation()}")
    if choice.row is not None and choice.row.evidence.us and choice.row.evidence.torch_us:
        us, torch_us = choice.row.evidence[:2]
        size = f"K = {choice.row.problem.k}" if op == K_GROUPED else f"M = {choice.row.problem.m}"
        show(f"measured at {size} on {choice.row.device.name}: {us} us, torch {torch_us} us")


@app.command("doctor")
def doctor_command(
    device: DeviceName = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds after which a check counts as hung.")] = 120,
) -> None:
    """Show the device, libraries and tables, and check every back end. The report suits a bug tracker."""
    if not doctor.examine(machine.places(device)[0], timeout):
        raise typer.Exit(1)


@table_app.command("check")
def check_command(files: Files, device: DeviceName = None) -> None:
    """Name the rows that are malformed, stale, declined, duplicated or for another card."""
    if not table_tools.check(_table_files(files), machine.places(device)[0]):
        raise typer.Exit(1)


@table_app.command("merge")
def merge_command(
    files: Files,
    target: Annotated[Path | None, typer.Option("-o", "--output", help="A table to add to. Default: stdout.")] = None,
) -> None:
    """Combine tables. Where keys are equal the earlier file wins, as in serving."""
    table_tools.merge_files(_table_files(files), target)


def _table_files(paths: list[Path]) -> list[Path]:
    files = list(dict.fromkeys(sources.expand(paths)))
    if not files:
        raise InputError(f"{', '.join(map(str, paths))}: no CSV files found")
    return files


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Tables are UTF-8, whatever the locale.
    warnings.formatwarning = lambda message, *details, **more: f"warning: {message}\n"
    state.ignore_recording_variables()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="aiter-gemm")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
