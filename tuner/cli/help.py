"""Help in a user's terms. Left alone, typer cuts summaries short and names Python's types."""

import inspect
from typing import Any

from typer.core import TyperGroup


class Group(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for command in self.commands.values():
            command.short_help = " ".join(inspect.cleandoc(command.help or "").partition("\n\n")[0].split())
            for each in command.params:
                if each.param_type_name == "argument":
                    _show_as_named(each)


def _show_as_named(argument: Any) -> None:
    """By its metavar alone, with no type after it and no brackets around it."""
    record = argument.get_help_record
    name = argument.metavar or argument.name.upper()
    argument.get_usage_pieces = lambda ctx: [name]
    argument.get_help_record = lambda ctx: (found := record(ctx)) and (name, found[1])
