"""The report, in Markdown. It names only what is listed here, and all text from elsewhere is scrubbed."""

import contextlib
import importlib.metadata
import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch

from aiter_gemm.core.device import identify

from ..machine import TRITON_PACKAGES, torch_platform, usable_cores
from .checks import PASSES, PRODUCTS, PUBLIC, SPEED, TRIALS, VERSIONS, Check, Outcome
from .privacy import scrubbed, without_names
from .timing import AITER

TITLE = "# aiter-gemm selftest"
_PACKAGES = "aiter-gemm", *TRITON_PACKAGES, "amd-aiter", "aiter"
# These change what runs. The report says that one is set, and never to what.
_VARIABLES = (
    "AITER_GEMM_BACKEND", "AITER_GEMM_TABLES", "AITER_CONFIG_GEMM_BF16", "HSA_OVERRIDE_GFX_VERSION", "HSA_XNACK",
    "HIPBLASLT_TUNING_OVERRIDE_FILE", "HIPBLASLT_TENSILE_LIBPATH", "ROCBLAS_TENSILE_LIBPATH", "ROCBLAS_USE_HIPBLASLT",
    "PYTORCH_TUNABLEOP_ENABLED", "TORCH_BLAS_PREFER_HIPBLASLT", "TRITON_INTERPRET",
)  # fmt: skip


def name_of(check: Check) -> str:
    way = f"{check.way} {check.kernel}".strip()
    return f"{check.subject}, {way}" if way not in ("", check.subject) else check.subject


def verdict(outcomes: Sequence[Outcome], planned: int, seconds: float) -> str:
    ours = [each for each in outcomes if each.check.way != AITER]
    counts = ", ".join(f"{count} {name}" for name, count in Counter(each.finding.verdict for each in ours).items())
    found = "Found faults" if any(each.is_fault for each in outcomes) else "Found no fault"
    stopped = f"Stopped after {len(outcomes)} of {planned} checks. " if len(outcomes) < planned else ""
    return f"{stopped}{found}: {counts or 'nothing checked'} ({seconds:.0f} s)."


def text(place: torch.device, outcomes: Sequence[Outcome], planned: int, seconds: float) -> str:
    def of(section: str) -> list[Outcome]:
        return [each for each in outcomes if each.check.section == section]

    trials = [line for each in of(TRIALS) if not each.is_fault for line in each.finding.detail.splitlines()]
    declined = [each for each in outcomes if each.finding.verdict == "declined"]
    reasons = Counter((f"{each.check.way} {each.check.kernel}", scrubbed(each.finding.detail)) for each in declined)
    sections = {
        "Machine": _table(("Part", "Value"), _machine(place, of(VERSIONS))),
        "Faults": _troubles(each for each in outcomes if each.is_fault),
        PRODUCTS: _products(of(PRODUCTS), place),
        PASSES: _table(("Function", "Result"), [(each.check.subject, _word(each)) for each in of(PASSES)]),
        SPEED: _speed(of(SPEED)),
        "aiter's own troubles": _troubles(each for each in outcomes if each.check.way == AITER),
        "Private interfaces": _table(("State", "Interface"), [scrubbed(line).split(" ", 1) for line in trials]),
        "Declined": _table(("By", "Reason", "Checks"), [(*key, count) for key, count in sorted(reasons.items())]),
    }
    parts = (
        TITLE,
        verdict(outcomes, planned, seconds),
        *(f"## {name}\n\n{body}" for name, body in sections.items() if body),
    )
    return "\n\n".join(parts) + "\n"


def _machine(place: torch.device, versions: Sequence[Outcome]) -> list[tuple[str, object]]:
    lines: list[tuple[str, object]] = [("Device", identify(place))]
    if place.type == "cuda":
        memory = torch.cuda.get_device_properties(place).total_memory
        lines.append(("GPUs", f"{torch.cuda.device_count()}; this one has {memory / 2**30:.0f} GiB"))
    release = re.match(r"[\d.]*", platform.release())  # The rest may name the machine that built it.
    lines += [
        ("System", f"{platform.system()} {release and release[0]} on {platform.machine()}, {usable_cores()} cores"),
        ("Python", platform.python_version()),
        ("torch", f"{without_names(torch.__version__)}, for {torch_platform()}"),
    ]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            lines.append((name, without_names(importlib.metadata.version(name))))
    libraries = [each.finding.detail for each in versions if each.finding.verdict == "right"]
    lines.append(("Libraries", without_names(" ".join(filter(None, libraries)))))
    lines.append(("Variables set", ", ".join(name for name in _VARIABLES if os.environ.get(name)) or "none"))
    return lines


def _troubles(outcomes: Iterable[Outcome]) -> str:
    troubled = (each for each in outcomes if each.finding.verdict not in ("right", "declined"))
    rows = [(name_of(each.check), _word(each), scrubbed(each.finding.detail)) for each in troubled]
    return _table(("Check", "Result", "Detail"), rows)


def _word(outcome: Outcome) -> str:
    word = outcome.finding.verdict
    return {"right": "right", "declined": "-"}.get(word, word.upper())


def _products(outcomes: Sequence[Outcome], place: torch.device) -> str:
    def cell(outcome: Outcome) -> str:
        route = outcome.check.way == PUBLIC and not outcome.is_fault and scrubbed(outcome.finding.detail)
        return f"{outcome.check.kernel} {_word(outcome)}{f' ({route})' if route else ''}".strip()

    again = "A replayed graph gave the same bits" if place.type == "cuda" else "A back end gave the same bits twice"
    note = f"`right`: every element is within the error allowed of an fp64 reference. {again}. `-`: declined."
    return _grid("Product (MxNxK)", outcomes, cell, note)


def _speed(outcomes: Sequence[Outcome]) -> str:
    def cell(outcome: Outcome) -> str:
        if (timing := outcome.timing) is None:
            return _word(outcome)
        return f"{timing.ratio:.2f}x: {timing.us:.1f} against {timing.torch_us:.1f} us, {scrubbed(timing.route)}"

    note = "Times as fast as torch's nearest product, with cold weights. Each column races torch by itself."
    return _grid("Product (MxNxK)", outcomes, cell, note)


def _grid(corner: str, outcomes: Sequence[Outcome], cell: Callable[[Outcome], str], note: str) -> str:
    ways = list(dict.fromkeys(each.check.way for each in outcomes))
    cells: dict[str, dict[str, list[str]]] = {}
    for each in outcomes:
        cells.setdefault(each.check.subject, {way: [] for way in ways})[each.check.way].append(cell(each))
    rows = [(subject, *map(", ".join, row.values())) for subject, row in cells.items()]
    return f"{note}\n\n{_table((corner, *ways), rows)}" if rows else ""


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = columns, ["---"] * len(columns), *rows
    escaped = ([re.sub(r"([|<*])", r"\\\1", str(cell).strip()) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped) if rows else ""
