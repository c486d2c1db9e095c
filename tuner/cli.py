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

from aiter_gemm import load_tables
from aiter_gemm.backends import BACKENDS, backend_named
from aiter_gemm.core.device import identify
from aiter_gemm.core.elements import ANY_FP8, FP8
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch import state
from aiter_gemm.tables import cells, sources
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Shape
from aiter_gemm.tables.write import shapes_text
from aiter_gemm.testing import linear

from . import bench, machine, shapes, table_tools, tune
from .output import require_writable, say, show

_STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
app = typer.Typer(
    help="Tune, benchmark and inspect the tables behind tgemm.mm.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    **_STYLE,
)
table_app = typer.Typer(help="Check and merge tuning tables.", **_STYLE)
app.add_typer(table_app, name="table")

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="CSV files, or folders of them.")]
Inputs = Annotated[
    list[Path] | None,
    typer.Option("-i", "--input", help="A shape list or table, or a folder of them. Repeatable."),
]
Suites = Annotated[
    list[str] | None,
    typer.Option("--suite", help=f"A shipped shape list: {', '.join(shapes.BENCHMARK_SUITES)}, demo, ... Repeatable."),
]
Tables = Annotated[list[Path] | None, typer.Option("--table", help="A table to put ahead of the rest. Repeatable.")]
DeviceName = Annotated[str | None, typer.Option("--device", help="cpu, cuda or cuda:N. Default: a GPU, if any.")]


@app.command("tune")
def tune_command(
    inputs: Inputs = None,
    suites: Suites = None,
    table: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="The table to add to. Default: one that tgemm.mm finds itself."),
    ] = None,
    device: DeviceName = None,
    libtype: Annotated[str, typer.Option(help=f"Back ends to try against torch: {','.join(BACKENDS)}.")] = "all",
    mp: Annotated[int | None, typer.Option(min=1, help="The most GPUs to use. Default: all.")] = None,
    again: Annotated[bool, typer.Option("--all", help="Also tune shapes that the table already has.")] = False,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds after which a candidate counts as hung.")] = 120,
    profile: Annotated[Path | None, typer.Option(help="A CSV file to append every candidate's result to.")] = None,
) -> None:
    """Find the fastest right kernel for each shape, and save the winners in a table."""
    if not inputs and not suites:
        raise InputError("nothing to tune; give a shape list with -i, or try --suite demo")
    wanted = shapes.gather(inputs or [], suites or [])
    names = list(BACKENDS) if libtype.strip().lower() == "all" else libtype.split(",")
    backends = list(dict.fromkeys(backend_named(name, "--libtype") for name in names))
    found = machine.places(device)
    places = [place for place in found if identify(place) == identify(found[0])]
    if len(places) < len(found):
        say(f"The GPUs differ. Tuning for {identify(found[0])}; choose another with --device cuda:N.")
    table = table or tune.default_table(identify(places[0]))
    if profile is not None and profile.resolve() == table.resolve():
        raise InputError(f"--profile {profile}: this is the table; name another file")
    _require_own_kind(profile, "--profile", ",".join(tune.PROFILE_COLUMNS))
    if not tune.tune(wanted, places[:mp], backends, table, again=again, timeout=timeout, profile=profile):
        raise typer.Exit(1)


@app.command("bench")
def bench_command(
    inputs: Inputs = None,
    suites: Suites = None,
    tables: Tables = None,
    device: DeviceName = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the report to this file.")] = None,
) -> None:
    """Time tgemm.mm against torch. By default: the five benchmark suites on a GPU, or demo on a CPU."""
    place = machine.places(device)[0]
    if not inputs and not suites:
        suites = list(shapes.BENCHMARK_SUITES) if place.type == "cuda" else ["demo"]
    lists = {name: shapes.from_suite(name) for name in suites or []}
    lists |= {str(path): shapes.from_files([path]) for path in inputs or []}
    _load_whole(tables)
    _require_own_kind(json_file, "--json", "{")
    report = bench.bench(lists, place)
    if json_file is not None:
        json_file.write_text(json.dumps(report, indent=1) + "\n")
    if not bench.is_clean(report):
        raise typer.Exit(1)


@app.command("shapes")
def shapes_command(
    files: Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="Shape lists or tables.")] = None,
    suites: Suites = None,
) -> None:
    """Print one clean shape list, with each shape once."""
    if not files and not suites:
        raise InputError("nothing to list; name a file, or try --suite demo")
    found = shapes.gather(files or [], suites or [])
    print(shapes_text(shapes.distinct(found)), end="")


@app.command("explain")
def explain_command(
    m: Annotated[int, typer.Argument(min=1, metavar="M")],
    n: Annotated[int, typer.Argument(min=1, metavar="N")],
    k: Annotated[int, typer.Argument(min=1, metavar="K")],
    dtype: Annotated[str, typer.Option(help="bf16, fp16, fp32, fp8, e4m3fn or e4m3fnuz.")] = "bf16",
    outdtype: Annotated[str | None, typer.Option(help="Default: the same, or bf16 for fp8.")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="With a bias.")] = False,
    scaled: Annotated[bool, typer.Option("--scaled", help="With scales; implied by fp8.")] = False,
    tf32: Annotated[bool, typer.Option("--tf32", help="With torch's TF32 setting on.")] = False,
    tables: Tables = None,
    device: DeviceName = None,
) -> None:
    """Show which kernel tgemm.mm would use for x[M,K] and weights[N,K], and why."""
    place = machine.places(device)[0]
    operands = _dtype(dtype, "--dtype")
    is_fp8 = operands in (*FP8, ANY_FP8)
    result = _dtype(outdtype, "--outdtype") if outdtype else "bf16" if is_fp8 else operands
    scale = "tensor" if scaled or is_fp8 else "none"
    problem = Problem(m, n, k, operands, operands, result, bias, scale, tf32=tf32 and operands == "fp32")
    problem = problem.on(identify(place).arch)
    if reason := linear.unsupported(Shape(problem), place):
        raise InputError(f"{problem}: {reason}")
    _load_whole(tables)
    choice = state.select(linear.call_for(Shape(problem), place))
    show(f"{problem} on {identify(place)}\n{choice.explanation()}")
    if choice.row is not None and choice.row.evidence.us and choice.row.evidence.torch_us:
        us, torch_us = choice.row.evidence[:2]
        show(f"measured at M = {choice.row.problem.m} on {choice.row.device.name}: {us} us, torch {torch_us} us")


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


def _dtype(name: str, option: str) -> str:
    try:
        return cells.dtype(name)
    except ValueError as error:
        raise InputError(f"{option} is {name!r}; {error}") from None


def _require_own_kind(path: Path | None, option: str, opening: str) -> None:
    """A report may replace or extend an earlier one, which starts with `opening`, but no other file."""
    if path is not None:
        require_writable(path, option)
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(opening)) not in (b"", opening.encode()):
                    raise InputError(f"{option} {path}: this file holds something else; name another")


def _load_whole(tables: list[Path] | None) -> None:
    """Serving skips a bad row, but a command stops on it."""
    for path in sources.expand(tables or []):
        read_whole_table(path)
    load_tables(*tables or [])


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Tables are UTF-8, whatever the locale.
    warnings.formatwarning = lambda message, *details, **more: f"warning: {message}\n"
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="aiter-gemm")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
