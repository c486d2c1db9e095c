"""Runs the checks one at a time in a process that may crash, while others compile ahead of it."""

import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import torch

from aiter_gemm.core.device import identify
from aiter_gemm.tables.files import write_file

from ..doctor.checkup import Finding
from ..machine import usable_cores
from ..output import say, show
from ..tuning.schedule import Compilers
from ..tuning.workers import Ended, Worker, wait_for_any
from . import page
from .checks import Check, Outcome, all_checks, in_worker
from .timing import Timing

_MAX_COMPILERS = 16
_MAX_HANGS = 2  # of one back end or kernel, after which its other checks are not worth the wait


def selftest(place: torch.device, timeout: float, target: Path) -> bool:
    """Writes the report however the run ends, and returns whether all is well."""
    started, checks, outcomes = time.monotonic(), all_checks(place), list[Outcome]()
    say(f"Running {len(checks)} checks on {identify(place)}")
    compilers, worker = Compilers(min(_MAX_COMPILERS, max(1, usable_cores() - 2)), timeout), Worker(timeout)
    try:
        for outcome in _outcomes(checks, place, compilers, worker):
            if not outcomes or outcomes[-1].check.section != outcome.check.section:
                say(f"[{len(outcomes) + 1}/{len(checks)}] {outcome.check.section}")
            outcomes.append(outcome)
            if outcome.is_fault:  # The terminal gets the whole text, and the file a scrubbed one.
                say(f"  {page.name_of(outcome.check)}: {outcome.finding.verdict}: {outcome.finding.detail}")
    finally:
        seconds = time.monotonic() - started
        try:
            write_file(target, page.text(place, outcomes, len(checks), seconds))
        finally:
            for each in (worker, *compilers.workers):
                each.stop()
        show(page.verdict(outcomes, len(checks), seconds))
        show(f"The report is {target}. It holds no name, path or variable's value, so you can attach it to an issue.")
    return not any(outcome.is_fault for outcome in outcomes)


def _outcomes(checks: Sequence[Check], place: torch.device, compilers: Compilers, worker: Worker) -> Iterator[Outcome]:
    binaries = [_requested(check, compilers) for check in checks]
    hangs = Counter[tuple[str, str]]()
    for check, keys in zip(checks, binaries, strict=True):
        if hangs[culprit := (check.way or check.section, check.kernel)] >= _MAX_HANGS:
            yield Outcome(check, Finding("skipped", f"it had hung {_MAX_HANGS} times"))
            continue
        # A compiler that has crashed will do so again in the check, which then gets the blame.
        while not all(key in compilers.results for key in keys):
            wait_for_any(compilers.workers)
            compilers.advance()
        worker.submit(check, in_worker, check.job, check.arguments, place)
        events: list[Ended | Finding | Timing] = []
        while worker.task is not None:
            compilers.advance()
            wait_for_any([worker, *compilers.workers])
            events += worker.events()
        *news, ended = events
        assert isinstance(ended, Ended)
        finding = [each for each in news if isinstance(each, Finding)][-1] if ended.verdict == "ok" else Finding(*ended)
        if finding.verdict == "failed":  # An error within a capture, for one, leaves torch unfit for the next check.
            worker.stop()
        hangs[culprit] += finding.verdict == "hung"
        yield Outcome(check, finding, next((each for each in news if isinstance(each, Timing)), None))


def _requested(check: Check, compilers: Compilers) -> list[Hashable]:
    if check.build is None:
        return []
    backend, call, solutions = check.build
    builds = {solution: key for solution, key in backend.builds(call, solutions).items() if solution in solutions}
    compilers.enqueue(backend, call, builds)
    return list(builds.values())
