"""Lets `tune` take the command lines of aiter's tuners."""

from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand

from ..output import say

_SYNONYMS = {
    "--untune_file": "--input", "--input_file": "--input", "--tune_file": "--output", "--tuned_file": "--output",
    "-o2": "--profile", "--profile_file": "--profile", "--model_dir": "--model",
}  # fmt: skip
# Flags with no meaning here: whether each takes a value, and why it has none.
_MEANINGLESS = {
    "--with-hipblaslt": (False, "hipblaslt is tried unless --libtype leaves it out"),
    "-k": (False, "split-K candidates are always tried"),
    "--splitK": (False, "split-K candidates are always tried"),
    "--shape_grouped": (False, "a shape's candidates always share one GPU"),
    "--errRatio": (True, "every element must be right"),
    "--batch": (True, "each row is saved as soon as it is tuned"),
    "--sort": (True, "tables are always sorted"),
    "--warmup": (True, "the timer chooses its own number of calls"),
    "--iters": (True, "the timer chooses its own number of calls"),
    "--blockPerCu": (True, "it is for kernels that only aiter has"),
    **dict.fromkeys(("--batch_size", "--nsets"), (True, "--tokens gives a model's values of M")),
}


def translated(arguments: Sequence[str]) -> list[str]:
    """The arguments in our own spelling. Says which of them have no meaning here, and leaves those out."""
    ours, rest = [], list(arguments)
    while rest:
        name, equals, value = rest.pop(0).partition("=")
        has_bare_value = not equals and bool(rest) and not rest[0].startswith("-")
        if name in _MEANINGLESS:
            takes_value, reason = _MEANINGLESS[name]
            say(f"Ignoring {name}, which has no meaning here: {reason}.")
            while takes_value and not equals and rest and not rest[0].startswith("-"):
                rest.pop(0)
        elif _SYNONYMS.get(name) == "--profile" and (value if equals else next(iter(rest), None)) == "":
            del rest[: not equals]  # aiter's way to ask for no profile
        elif name == "--run_config" and not equals:  # Its value is optional.
            ours.append(f"{name}={rest.pop(0) if has_bare_value else ''}")
        else:
            ours.append(_SYNONYMS.get(name, name) + equals + value)
    return ours


class TuneCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, translated(args))
