"""`aiter-gemm run`."""

import contextlib
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from aiter_gemm.core.errors import InputError
from aiter_gemm.core.warning import printable
from aiter_gemm.dispatch import recording, tally
from aiter_gemm.integrations.run import session, startup
from aiter_gemm.ops.warmup import DEFAULT_BUDGET
from aiter_gemm.tables import sources

from ..launch.process import end_as, wait_for
from ..launch.summary import summary
from ..output import say
from .options import duration, parsed

# Whatever follows the command's name is the command's, with or without "--".
SETTINGS: dict[str, Any] = {"context_settings": {"allow_interspersed_args": False}}
_NOT_FOUND, _CANNOT_RUN = 127, 126  # as in a shell


def run_command(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The program and its arguments.")],
    record: Annotated[
        str | None, Option(metavar="DIR", help="Count the products by shape, for `aiter-gemm tune -i DIR`.")
    ] = None,
    tune: Annotated[bool, Option("--tune", help="Tune the shapes met during warm-up, and keep the rows.")] = False,
    budget: Annotated[
        str | None,
        Option(metavar="TIME", help=f"The most that --tune may take. Default: {DEFAULT_BUDGET}s."),
    ] = None,
) -> None:
    """Run any Python program with faster linear layers."""
    environment = os.environ | {session.ENABLE_VARIABLE: "1", session.BUDGET_VARIABLE: repr(_seconds(tune, budget))}
    paths = str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if recorded := _recording_folder(record):
        environment["AITER_GEMM_RECORD"] = str(recorded)  # in full, as the program may change its folder
    earlier = set(sources.files_in(recorded)) if recorded else set()
    with tempfile.TemporaryDirectory(prefix="aiter_gemm_run_", ignore_cleanup_errors=True) as folder:
        try:
            status = wait_for(command, environment | {tally.FOLDER_VARIABLE: folder}, folder)
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            say(f"error: {command[0]}: {'command not found' if is_missing else error.strerror}")
            raise Exit(_NOT_FOUND if is_missing else _CANNOT_RUN) from None
        lines = summary(Path(folder))
    with contextlib.suppress(OSError, InputError):  # The terminal may be gone, and the status still counts.
        if recorded and set(sources.files_in(recorded)) - earlier:
            lines.append(f"  To tune the recorded shapes: aiter-gemm tune -i {shlex.quote(str(recorded))}")
        elif recorded:
            lines.append(f"  No product was routed, so nothing was recorded in {recorded}.")
        if sys.stderr:
            print("aiter-gemm:", printable("\n".join(lines)), file=sys.stderr, flush=True)
    end_as(status)


def _seconds(tune: bool, budget: str | None) -> float:
    if budget is None:
        return DEFAULT_BUDGET * tune
    if not tune:
        raise InputError("--budget is for --tune; give both")
    return parsed("--budget", budget, duration)


def _recording_folder(named: str | None) -> Path | None:
    """It is made here, so that a bad one is found out before the program has loaded its model."""
    if named is None and not recording.asking_variable():
        return None
    return recording.Recorder(sources.recording_folder() if named is None else named).folder
