"""The options of `aiter-gemm tune`, and what they ask for."""

import functools
import importlib.util
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, cast

from typer import Exit, Option

from aiter_gemm.backends import BACKENDS, backend_named
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import Solution
from aiter_gemm.tables import cells, sources
from aiter_gemm.tables.aiter import is_aiter_only
from aiter_gemm.tables.files import is_stream
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Shape
from aiter_gemm.tables.write import read_existing, require_updatable, update_table

from .. import machine, shapes
from ..benchmark import bench
from ..output import leaving_stdout_to, require_writable, say
from ..table_tools import load_whole
from ..tuning import compare, tune
from ..tuning.destination import default_table
from ..tuning.pool import Local, Pool
from ..tuning.progress import PROFILE_COLUMNS
from ..tuning.seeds import Seeded
from . import model_options
from .options import DeviceName, Inputs, Suites, duration, output_path, parsed


def tune_command(
    inputs: Inputs = None,
    suites: Suites = None,
    model: model_options.Model = None,
    tp: model_options.Ranks = None,
    ep: model_options.WholeExperts = False,
    tokens: model_options.Tokens = None,
    projections: model_options.Projections = None,
    dtype: model_options.Dtype = None,
    may_run_code: model_options.MayRunCode = False,
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="TABLE", help="The table to add to. Default: one that tgemm.mm finds itself."),
    ] = None,
    device: DeviceName = None,
    libtype: Annotated[
        str, Option(metavar="LIST", help=f"Back ends to try against torch, with commas between: {', '.join(BACKENDS)}.")
    ] = "all",
    mp: Annotated[int | None, Option(min=1, metavar="N", help="The most GPUs to use. Default: all.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Use the GPUs of a running Ray cluster.")] = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="Stop after this long, as in 90s, 5m or 1h. The costliest go first.")
    ] = None,
    every_m: Annotated[bool, Option("--every-m", help="Tune each M of a recording or model, not just a few.")] = False,
    again: Annotated[bool, Option("--all", help="Also tune shapes that the table already has.")] = False,
    seeds: Annotated[
        list[Path] | None,
        Option("--from", metavar="TABLE", help="Try only what this table, of any card, has for the same weights."),
    ] = None,
    timeout: Annotated[
        float, Option(min=1, metavar="SECONDS", help="Seconds after which a candidate counts as hung.")
    ] = 120,
    profile: Annotated[
        Path | None,
        Option(callback=output_path, metavar="FILE", help="A CSV file to append every candidate's result to."),
    ] = None,
    verbose: Annotated[bool, Option("-v", "--verbose", help="Print every candidate that is checked.")] = False,
    indtype: Annotated[
        str | None, Option(metavar="TYPE", help="Tune with these operands instead: bf16, f16, f32 or fp8.")
    ] = None,
    outdtype: Annotated[str | None, Option(metavar="TYPE", help="Tune with this type of result instead.")] = None,
    all_bias: Annotated[bool, Option("--all_bias", help="Tune each shape with a bias and without.")] = False,
    preshuffle: Annotated[bool, Option("--preshuffle", help="Tune for shuffled weights.")] = False,
    run_config: Annotated[
        str | None, Option("--run_config", metavar="[TABLE]", help="Only benchmark: the shapes, or this table.")
    ] = None,
    comparing: Annotated[
        bool, Option("--compare", help="Benchmark before and after; leave the table as it is.")
    ] = False,
    update: Annotated[bool, Option("--update_improved", help="With --compare, save the rows that improve.")] = False,
    least_gain: Annotated[
        float, Option("--min_improvement_pct", min=0, metavar="PERCENT", help="What counts as improving.")
    ] = 3.0,
) -> None:
    """Find the fastest right kernel for each shape, and save the winners in a table.

    With no shapes it tunes the recording made with AITER_GEMM_RECORD or AITER_TUNE_GEMM. aiter's flags are accepted.
    """
    if update and not comparing:
        raise InputError("--update_improved needs --compare")
    if ray is not None and (comparing or run_config is not None):
        raise InputError("--compare and --run_config benchmark on this machine, so they do not go with --ray")
    seconds = None if budget is None else parsed("--budget", budget, duration)
    indtype = parsed("--indtype", indtype, cells.dtype) if indtype else None
    outdtype = parsed("--outdtype", outdtype, cells.dtype) if outdtype else None
    # By steps, the largest prefill would seem to matter most, and a budget would run out before decoding.
    derived = model_options.model_shapes(model, tp, ep, tokens, projections, dtype, may_run_code, by_tokens=True)
    counted, listed = (
        shapes.overridden(each, indtype, outdtype, all_bias, preshuffle)
        for each in _shapes([Path(run_config)] if run_config else inputs or [], suites or [], derived)
    )
    wanted, backends = counted + listed, _backends(libtype)
    if seeds:
        rows = [row for path in sources.expand(seeds) for row in read_whole_table(path).rows]
        backends = [cast(Backend, Seeded(backend, rows)) for backend in backends]
    with _pool(ray, device, mp, timeout) as pool, ExitStack() as stack:
        table = _table(output, pool.device)
        if run_config is not None:
            load_whole([Path(run_config)] if run_config else [table] * table.is_file())
            report = bench.bench({run_config or "The shapes": wanted}, machine.places(device)[0])
            raise Exit(0 if bench.is_clean(report) else 1)
        if comparing and is_stream(table):
            raise InputError(f"--output {table}: --compare needs a table to compare with; name a file")
        if update or not comparing:
            require_updatable(table)
        stack.enter_context(leaving_stdout_to(table, profile))
        if profile is not None:
            if profile.resolve() == table.resolve():
                raise InputError(f"--profile {profile}: this is the table; name another file")
            require_writable(profile, "--profile", opening=",".join(PROFILE_COLUMNS))
            if is_stream(profile):  # A pipe's reader would otherwise see its end after the first shape.
                stack.enter_context(profile.open("ab"))
        tune_into = functools.partial(
            tune.tune, wanted if every_m else listed, pool, backends, counted=[] if every_m else counted,
            timeout=timeout, budget=seconds, profile=profile, verbose=verbose,
        )  # fmt: skip
        if comparing:
            is_whole = compare.compare(wanted, machine.places(device)[0], table, tune_into, least_gain / 100, update)
        else:
            is_whole = tune_into(stack.enter_context(_as_file(table)), again=again, name=str(table))
    if table.is_file() and not is_stream(table) and not _is_in_force(table):
        say(f"To serve from {table}, name it in AITER_GEMM_TABLES or pass it to aiter_gemm.load_tables.")
    raise Exit(0 if is_whole else 1)


def _shapes(inputs: list[Path], suites: list[str], derived: list[Shape]) -> tuple[list[Shape], list[Shape]]:
    """Those that come with counts of their calls, and the rest."""
    if not inputs and not suites and not derived:
        if not sources.files_in(recorded := sources.recording_folder()):
            raise InputError("nothing to tune; give shapes with -i or --model, record some, or try --suite demo")
        say(f"Reading the recording in {recorded}")
        inputs = [recorded]
    lists = shapes.lists_in(inputs)
    counted = [shape for each, has_counts in lists if has_counts for shape in each]
    listed = [shape for each, has_counts in lists if not has_counts for shape in each]
    return counted + derived, listed + shapes.gather([], suites)


def _pool(address: str | None, device: str | None, most: int | None, timeout: float) -> AbstractContextManager[Pool]:
    if address is None:
        found = machine.places(device)
        alike = [place for place in found if identify(place) == identify(found[0])]
        if len(alike) < len(found):
            say(f"The GPUs differ. Tuning for {identify(found[0])}; choose another with --device cuda:N.")
        return nullcontext(Local(alike[:most]))
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray; pip install ray, in the version that the cluster runs")
    from ..tuning import cluster

    return cluster.connected(address.strip(), device, most, timeout)


def _backends(libtype: str) -> list[Backend]:
    backends: list[Backend] = []
    for name in (each.strip().lower() for each in libtype.split(",")):
        if is_aiter_only(Solution(name)):
            say(f"Ignoring --libtype {name}: only aiter has those kernels.")
        else:
            backends += BACKENDS.values() if name == "all" else [backend_named(name, "--libtype")]
    if not backends:
        raise InputError(f"--libtype {libtype} leaves nothing to try; expected some of {', '.join(BACKENDS)}")
    return list(dict.fromkeys(backends))


def _table(output: str | None, device: Device) -> Path:
    """As in aiter, of a path list the first is written."""
    if output is None:
        table, remark = default_table(device)
        if remark:
            say(remark)
        return table
    if not output.strip(os.pathsep + " "):
        raise InputError("--output is empty; expected a file")
    listed = output.split(os.pathsep)
    first = sources.with_home(next(filter(None, listed)))
    if len(listed) > 1:
        say(f"The table is {first}, the first path of --output.")
    return first


@contextmanager
def _as_file(table: Path) -> Iterator[Path]:
    """Tuning saves its table after each shape, but a stream must get it once, however the run ends."""
    if not is_stream(table):
        yield table
        return
    require_writable(table, "--output")
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield (file := Path(folder, "table.csv"))
        finally:
            update_table(table, read_existing(file))


def _is_in_force(table: Path) -> bool:
    searched = {each.resolve() for each in (*sources.named_in_environment(), *sources.searched_folders())}
    return not searched.isdisjoint((table.resolve(), table.resolve().parent))
