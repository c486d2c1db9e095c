"""`aiter-gemm fit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from aiter_gemm.backends.triton.cost import files as models
from aiter_gemm.backends.triton.cost.in_force import forget_models
from aiter_gemm.backends.triton.cost.model import BANDS
from aiter_gemm.core.errors import InputError
from aiter_gemm.tables import sources
from aiter_gemm.tables.files import write_file

from ..fitting import measurements
from ..fitting.fit import LEAST_WEIGHTS, fit
from ..output import as_ratio, leaving_stdout_to, require_writable, say, show_table
from ..tuning.destination import file_stem
from .options import output_path

_CURE = "`aiter-gemm tune --suite fit` on a GPU makes them"


def fit_command(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Measurements, or folders of them. Default: those that tune has kept."),
    ] = None,
    target: Annotated[
        Path | None,
        Option("-o", "--output", callback=output_path, metavar="FILE", help="Default: one that products find."),
    ] = None,
) -> None:
    """Fit the cost model, which chooses for shapes with no row, to the times that tune has measured."""
    paths = sources.expand(files) if files else sources.files_in(sources.user_folder(measurements.FOLDER))
    where = ", ".join(map(str, files or [sources.user_folder(measurements.FOLDER)]))
    if not (cards := measurements.read(paths)):
        raise InputError(f"{where}: no times of 16-bit or block-scaled products on a GPU; {_CURE}")
    if target is not None and len(cards) > 1:
        raise InputError(f"--output takes one card, but the times are of {', '.join(map(str, cards))}")
    written = 0
    for device, measured in cards.items():
        path = target or sources.user_folder(models.FOLDER) / f"{file_stem(device)}.json"
        require_writable(path, "--output", opening=models.OPENING if target else "")
        model, verdicts = fit(device, measured)
        if not verdicts:
            say(f"{device}: no range of M up to {BANDS[-1]} has times for the candidates of {LEAST_WEIGHTS} weights.")
            continue
        lines = [
            (*each[:3], f"{each.share_of_best:.1%}", as_ratio(each.gain), as_ratio(each.worst)) for each in verdicts
        ]
        columns = "products", ">up to M", ">weights", ">of the best config's speed", ">against torch", ">worst"
        with leaving_stdout_to(path):
            show_table(f"On weights left out of the fit, for {device}", columns, lines)
        write_file(path, models.model_text(model))
        say(f"The cost model is in {path}.")
        written += 1
    forget_models()
    if not written:
        raise InputError(f"{where}: too few times for a fit; {_CURE}")
