"""The `aiter-gemm` program, and its shorter commands."""

import importlib.metadata
import io
import json
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from aiter_gemm.core.errors import InputError
from aiter_gemm.core.warning import printable
from aiter_gemm.dispatch import state
from aiter_gemm.tables import sources
from aiter_gemm.tables.files import write_file
from aiter_gemm.tables.write import shapes_text

from .. import machine, shapes, table_tools
from ..benchmark import bench
from ..doctor.examine import examine
from ..output import leaving_stdout_to, require_writable, say, show
from ..selftest import page as selftest_page
from ..selftest.run import selftest
from . import aiter_flags, model_options, run_command
from .explain_command import explain_command
from .fit_command import fit_command
from .help import Group
from .options import DeviceName, Files, Inputs, Suites, Tables, output_path
from .report_command import report_command
from .tune_command import tune_command

_STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None, "cls": Group}
app = Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    **_STYLE,
)
table_app = Typer(help="Check, merge and convert tuning tables.", **_STYLE)
app.add_typer(table_app, name="table")

app.command("run", **run_command.SETTINGS)(run_command.run_command)
app.command("tune", cls=aiter_flags.TuneCommand)(tune_command)
app.command("fit")(fit_command)
app.command("report")(report_command)
app.command("explain")(explain_command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        try:
            show(f"aiter-gemm {importlib.metadata.version('aiter-gemm')}")
        except importlib.metadata.PackageNotFoundError:
            show("aiter-gemm, from a checkout that is not installed")
        raise Exit


@app.callback()
def _program(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Speed up a program's matrix products, and tune, benchmark and inspect the tables behind them."""


@app.command("bench")
def bench_command(
    inputs: Inputs = None,
    suites: Suites = None,
    tables: Tables = None,
    device: DeviceName = None,
    json_file: Annotated[
        Path | None, Option("--json", callback=output_path, metavar="FILE", help="Also write the report to this file.")
    ] = None,
) -> None:
    """Time the products against torch. By default: the benchmark suites on a GPU, or demo on a CPU."""
    place = machine.places(device)[0]
    if not inputs and not suites:
        suites = list(shapes.BENCHMARK_SUITES) if place.type == "cuda" else ["demo"]
    lists = {name: shapes.from_suite(name) for name in suites or []}
    lists |= {str(path): shapes.from_files([path]) for path in inputs or []}
    table_tools.load_whole(tables or [])
    if json_file is not None:
        require_writable(json_file, "--json", opening="{")
    with leaving_stdout_to(json_file):
        report = bench.bench(lists, place)
    if json_file is not None:
        write_file(json_file, json.dumps(report, indent=1) + "\n")
    if not bench.is_clean(report):
        raise Exit(1)


@app.command("shapes")
def shapes_command(
    files: Annotated[list[Path] | None, Argument(metavar="[FILE]...", help="Shape lists, tables or logs.")] = None,
    suites: Suites = None,
    model: model_options.Model = None,
    tp: model_options.Ranks = None,
    ep: model_options.WholeExperts = False,
    tokens: model_options.Tokens = None,
    projections: model_options.Projections = None,
    dtype: model_options.Dtype = None,
    may_run_code: model_options.MayRunCode = False,
) -> None:
    """Print one clean shape list, with each shape once, from files or from a model's config."""
    found = shapes.gather(files or [], suites or [])
    found += model_options.model_shapes(model, tp, ep, tokens, projections, dtype, may_run_code)
    if not found:
        raise InputError("nothing to list; name a file or a --model, or try --suite demo")
    print(shapes_text(shapes.distinct(found)), end="")


@app.command("doctor")
def doctor_command(
    device: DeviceName = None,
    timeout: Annotated[
        float, Option(min=1, metavar="SECONDS", help="Seconds after which a check counts as hung.")
    ] = 120,
) -> None:
    """Show the device, libraries and tables, and check every back end. The report suits a bug tracker."""
    if not examine(machine.places(device)[0], timeout):
        raise Exit(1)


@app.command("selftest")
def selftest_command(
    target: Annotated[
        Path,
        Option("-o", "--output", callback=output_path, metavar="FILE", help="The report, which holds nothing private."),
    ] = Path("aiter-gemm-selftest.md"),
    device: DeviceName = None,
    timeout: Annotated[
        float, Option(min=1, metavar="SECONDS", help="Seconds after which a check counts as hung.")
    ] = 120,
) -> None:
    """Check every operation on every back end, time a short suite, and write one file to attach to an issue."""
    place = machine.places(device)[0]
    require_writable(target, "--output", opening=selftest_page.TITLE)
    with leaving_stdout_to(target):
        is_well = selftest(place, timeout, target)
    if not is_well:
        raise Exit(1)


@table_app.command("check")
def check_command(files: Files, device: DeviceName = None) -> None:
    """Name the rows that are malformed, stale, declined, duplicated or for another card."""
    if not table_tools.check(_table_files(files), machine.places(device)[0]):
        raise Exit(1)


@table_app.command("merge")
def merge_command(
    files: Files,
    target: Annotated[
        Path | None,
        Option("-o", "--output", callback=output_path, metavar="TABLE", help="A table to add to. Default: stdout."),
    ] = None,
) -> None:
    """Combine tables. Where keys are equal the earlier file wins, as in serving."""
    table_tools.merge_files(_table_files(files), target)


@table_app.command("convert")
def convert_command(files: Files) -> None:
    """Rewrite aiter's tables in our format, which aiter cannot use. Each original is kept as NAME.bak."""
    for path in _table_files(files):
        table_tools.convert(path)


def _table_files(paths: list[Path]) -> list[Path]:
    files = list(dict.fromkeys(sources.expand(paths)))
    if not files:
        raise InputError(f"{', '.join(map(str, paths))}: no CSV files found")
    return files


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A table has the same bytes here as in a file, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    warnings.formatwarning = lambda message, *details, **more: f"warning: {printable(message)}\n"
    state.ignore_recording_variables()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="aiter-gemm")
    except (InputError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
