"""`aiter-gemm doctor`. All that runs a vendor's code does so in a child process, so a crash is only a finding."""

import contextlib
import importlib.metadata
import os
import platform
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton.cost.files import read_model
from aiter_gemm.backends.triton.cost.in_force import found_models
from aiter_gemm.backends.vendor.backend import VendorBackend
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.device import identify
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.libraries import loaded_path
from aiter_gemm.core.wording import counted
from aiter_gemm.dispatch import recording, state
from aiter_gemm.tables import sources
from aiter_gemm.tables.read import read_table

from ..machine import TRITON_PACKAGES, torch_platform
from ..output import show
from ..tuning.workers import Ended, Worker, wait_for_any
from . import checkup
from .checkup import Finding

# Only these, so that nothing secret reaches a bug tracker.
_VARIABLES = (
    "AITER_", "HIPBLASLT_", "ROCBLAS_", "TENSILE_", "PYTORCH_TUNABLEOP_", "TORCH_BLAS_", "TRITON_INTERPRET",
    "HSA_OVERRIDE_GFX_VERSION", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
    "HSA_XNACK", "GPU_ENABLE_WGP_MODE",
)  # fmt: skip


def examine(place: torch.device, timeout: float) -> bool:
    """Prints the report as it goes, and returns whether all is well."""
    _show_machine(place)
    faults = [] if _examine_settings() else ["the variables"]
    worker = Worker(timeout)
    try:
        show("\nPrivate and experimental interfaces, each by its own trial")
        faults += [] if _examine_features(worker, place) else ["the trials"]
        show(f"\nBack ends, each on {len(checkup.PROBLEMS)} products against an fp64 reference")
        faults += [name for name, backend in BACKENDS.items() if not _examine_backend(worker, backend, place)]
        show("\nTables, in order of precedence")
        faults += [] if _examine_tables(worker, place) else ["the tables"]
    finally:
        worker.stop()
    show(f"\nFound faults in {', '.join(faults)}." if faults else "\nFound no fault.")
    return not faults


def _line(name: str, text: object, depth: int = 1) -> None:
    line = f"{'  ' * depth}{name:<{15 - 2 * depth}} {text}"
    home = os.path.expanduser("~").rstrip("/")
    show(line.replace(f"{home}/", "~/") if home else line)


def _installed(*distributions: str) -> str:
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return "not installed"


def _show_machine(place: torch.device) -> None:
    hip = torch.version.hip
    show("Machine")
    _line("aiter_gemm", _installed("aiter-gemm"))
    _line("Python", f"{platform.python_version()} on {platform.platform()}")
    _line("torch", f"{torch.__version__}, for {torch_platform()}")
    _line("Triton", _installed(*TRITON_PACKAGES))
    _line("Device", identify(place))
    _line("GPUs", torch.cuda.device_count())
    if Path("/dev/kfd").exists() and not (hip and torch.cuda.is_available()):
        cure = "check that you may open /dev/kfd and /dev/dri" if hip else "install torch's ROCm build"
        _line("", f"This machine has AMD's GPU driver, but torch cannot use it; {cure}.")
    for name in sorted(name for name in os.environ if name.startswith(_VARIABLES)):
        _line("Variable", f"{name}={os.environ[name]}")


def _examine_settings() -> bool:
    """Those that would make every call raise. The tables' come later."""
    try:
        state.forced()
        if recording.asking_variable():
            recording.Recorder(sources.recording_folder())
    except InputError as error:
        _line("WRONG", error)
        return False
    return True


def _in_child(worker: Worker, job: Callable[..., Any], *arguments: Any) -> Finding:
    worker.submit(job, job, *arguments)
    events: list[Any] = []
    while worker.task is not None:
        wait_for_any([worker])
        events += worker.events()
    ended: Ended = events[-1]
    return events[0] if ended.verdict == "ok" else Finding(*ended)  # type: ignore[no-any-return]


def _examine_features(worker: Worker, place: torch.device) -> bool:
    """One that is off costs only speed. A trial that ends its process would end a server too."""
    finding = _in_child(worker, checkup.try_features, place)
    if finding.verdict != "right":
        _line(finding.verdict.upper(), finding.detail)
        return False
    for line in finding.detail.splitlines():
        switch, _, feature = line.partition(" ")
        _line(switch, feature)
    return True


def _examine_backend(worker: Worker, backend: Backend, place: torch.device) -> bool:
    device = identify(place)
    if not backend.runs_on(device):
        _line(backend.name, "not for this device")
        return True
    problems = [problem.on(device.arch) for problem in checkup.PROBLEMS]
    findings = {problem: _in_child(worker, checkup.check_backend, backend, problem, place) for problem in problems}
    if {finding.verdict for finding in findings.values()} == {"declined"}:
        _line(backend.name, f"not available: {findings[problems[0]].detail}")
        return True
    counts = Counter(finding.verdict for finding in findings.values())
    version = _in_child(worker, checkup.library_version, backend, place)
    named = f" ({version.detail})" if version.verdict == "right" and version.detail else ""
    _line(backend.name, ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + named)
    if isinstance(backend, VendorBackend) and (path := loaded_path(backend.stem)):
        _line("library", path, 2)
    by_finding: dict[Finding, list[str]] = {}
    for problem, finding in findings.items():
        if finding.verdict != "right":
            by_finding.setdefault(finding, []).append(str(problem))
    for finding, names in by_finding.items():
        # What a back end declines goes to another, and is no fault.
        is_declined = finding.verdict == "declined"
        is_many = len(names) > 1 if is_declined else len(names) == len(problems)
        which = counted(len(names), "product") if is_many else ", ".join(names)
        _line(finding.verdict if is_declined else finding.verdict.upper(), f"{which}: {finding.detail}", 2)
    return all(finding.verdict in ("right", "declined") for finding in findings.values())


def _is_absent(folder: Path) -> bool:
    try:
        return not sources.files_in(folder)
    except InputError:
        return False


def _examine_tables(worker: Worker, place: torch.device) -> bool:
    # One that cannot be looked at is a fault, unlike one that is not there.
    folders = [each for each in sources.searched_folders() if not _is_absent(each)]
    is_well, is_covered = True, False
    for entry in (*sources.named_in_environment(), *folders):
        try:
            tables = [read_table(path) for path in sources.expand([entry])]
        except InputError as error:
            _line("UNREADABLE", error)
            is_well = False
            continue
        for table in tables:
            finding = _in_child(worker, checkup.count_rows, table.rows, place)
            _line("Table", table.file)
            _line("rows" if finding.verdict == "right" else finding.verdict.upper(), finding.detail, 2)
            if table.errors:
                _line("MALFORMED", f"{counted(len(table.errors), 'row')}, such as {table.errors[0]}", 2)
            is_well = is_well and finding.verdict == "right" and not table.errors
            is_covered = is_covered or finding.usable_rows > 0
    if not is_covered:
        _line("", "No row serves this device, so the default rule chooses. `aiter-gemm tune` makes a table.")
    return _examine_models() and is_well


def _examine_models() -> bool:
    is_well = True
    for path in found_models():
        try:
            _line("Cost model", f"{path}, for {read_model(path).device}")
        except InputError as error:
            _line("UNREADABLE", error)
            is_well = False
    return is_well
