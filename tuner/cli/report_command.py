"""`aiter-gemm report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from aiter_gemm.core.device import Device, as_current, identify
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.wording import counted
from aiter_gemm.dispatch import state
from aiter_gemm.tables.files import write_file
from aiter_gemm.tables.index import is_same_card

from .. import machine, shapes
from ..output import leaving_stdout_to, require_writable, say, show
from ..report import page
from ..report.findings import examine
from ..table_tools import load_whole
from . import model_options
from .options import DeviceName, Inputs, Tables, output_path


def report_command(
    inputs: Inputs = None,
    model: model_options.Model = None,
    tp: model_options.Ranks = None,
    ep: model_options.WholeExperts = False,
    tokens: model_options.Tokens = None,
    projections: model_options.Projections = None,
    dtype: model_options.Dtype = None,
    may_run_code: model_options.MayRunCode = False,
    tables: Tables = None,
    output: Annotated[
        Path, Option("-o", "--output", callback=output_path, metavar="FILE", help="The page to write.")
    ] = Path("report.html"),
    device: DeviceName = None,
    card: Annotated[
        str | None, Option(metavar="NAME", help="A card in the tables, such as H200, and not this machine.")
    ] = None,
) -> None:
    """Write an HTML page on the tables: their gains and, for a recording or a model, the coverage and saving."""
    place, recorded = machine.places(device)[0], shapes.from_files(inputs or [])
    recorded += model_options.model_shapes(model, tp, ep, tokens, projections, dtype, may_run_code, by_tokens=True)
    load_whole(tables or [])
    index = state.index()
    cards = sorted({row.device for table in index.tables for row in table.rows})
    chosen = identify(place) if card is None else _card_named(card, cards)
    if not any(is_same_card(each, chosen) for each in cards):
        message = f"no table has a row for {chosen}; tune first, or choose with --card from: {_listed(cards)}"
        if not recorded:
            raise InputError(message)
        say(f"warning: {message}")
    require_writable(output, "--output", page.OPENING)
    with as_current(place):
        findings = examine(index, chosen, place if card is None else None, recorded)
    write_file(output, page.page_text(findings, inputs or [], model))
    with leaving_stdout_to(output):
        show(f"{page.verdict(findings)}\nThe report is {output}.")


def _card_named(name: str, cards: list[Device]) -> Device:
    wanted = " ".join(name.lower().split())
    found = [each for each in cards if each.name.lower() == wanted] or [
        each for each in cards if wanted in str(each).lower()
    ]
    if len(found) != 1:
        matches = counted(len(found), "card")
        raise InputError(f"--card {name!r} matches {matches}; the tables have: {_listed(found or cards)}")
    return found[0]


def _listed(cards: list[Device]) -> str:
    return "; ".join(map(str, cards)) or "none"
