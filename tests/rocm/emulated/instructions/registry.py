"""Which instructions are ours."""

import functools
import re

_IMPLEMENTATIONS = []


def implements(pattern, targets="gfx"):
    """The function takes the wave, the instruction, and the groups that `pattern` finds in the instruction's name."""

    def register(function):
        _IMPLEMENTATIONS.append((re.compile(pattern), targets, function))
        return function

    return register


@functools.cache
def implementation(name, arch):
    """`run(wave, instruction)`, or None for an instruction that is left to tinygrad."""
    for pattern, targets, function in _IMPLEMENTATIONS:
        if arch.startswith(targets) and (found := pattern.fullmatch(name)):
            return lambda wave, instruction, groups=found.groups(): function(wave, instruction, *groups)  # noqa: B008
    return None
