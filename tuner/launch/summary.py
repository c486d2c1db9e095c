"""What a run says when its command has ended."""

import contextlib
from collections import Counter
from pathlib import Path

from aiter_gemm.core.wording import counted
from aiter_gemm.dispatch import tally

_MOST_REASONS = 5


def summary(folder: Path) -> list[str]:
    totals = tally.totals(folder)
    routed, left = totals[tally.ROUTED], totals[tally.LEFT]
    lines = [f"{counted(routed.total(), 'call')} routed, {left.total():,} left alone"]
    for backend, calls in routed.most_common():
        lines.append(f"  {calls:,} to {backend}")
    lines += _reasons(left, "left alone")
    if places := totals[tally.COMPILED].total() + totals[tally.LEFT_COMPILED].total():
        lines.append(f"  torch.compile: {totals[tally.COMPILED].total():,} of {counted(places, 'product')} routed")
        lines += [f"  {line}" for line in _reasons(totals[tally.LEFT_COMPILED], "left to the compiler")]
    for reason, layers in totals[tally.LAYERS].most_common(_MOST_REASONS):
        lines.append(f"  {counted(layers, 'layer')} left alone: {reason}")
    failures: list[str] = []
    with contextlib.suppress(FileNotFoundError):
        failures = (folder / "failures").read_text(errors="replace").splitlines()
    lines += [f"  cannot route in {failure}" for failure in list(dict.fromkeys(failures))[:_MOST_REASONS]]
    if len(lines) == 1:
        lines.append("  No linear layer was seen. A Python with -E, -I, -S or a new PYTHONPATH is out of reach.")
    return lines


def _reasons(counts: Counter[str], fate: str) -> list[str]:
    shown = counts.most_common(_MOST_REASONS)
    others = counts.total() - sum(count for _, count in shown)
    return [f"  {count:,} {fate}: {reason}" for reason, count in [*shown, ("other reasons", others)] if count]
