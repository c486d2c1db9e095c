"""The names that a checkpoint has for a layer, and the patterns by which its config picks layers out."""

import fnmatch
import re
from typing import Any

from .config import Config
from .layers import EXPERTS, Matrix

# What comes before "layers" depends on who saved the checkpoint.
_PREFIXES = "", "model.", "language_model.model.", "model.language_model."


class Names:
    def __init__(self, model: Any) -> None:
        """transformers renames many layers as it loads them, and knows the way back for when it saves them."""
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._reversals = [each.reverse_transform() for each in get_model_conversion_mapping(model, add_legacy=False)]

    def of(self, matrix: Matrix) -> list[str]:
        is_parameter = matrix.role == EXPERTS and not matrix.is_listed
        own = saved = matrix.name if is_parameter else f"{matrix.name}.weight"
        for reversal in reversed(self._reversals):
            saved = reversal.rename_source_key(saved)[0]
        names = [name.removesuffix(".weight").replace("*", "0") for name in (own, saved)]
        if matrix.role == EXPERTS:  # The first expert speaks for them all.
            names += [re.sub(r"experts\.(?!\d)", "experts.0.", name) for name in names]
        # A checkpoint may name the parts of a layer that transformers fuses.
        names += [name.replace("gate_up_proj", "gate_proj") for name in names]
        tails = [found[0] for name in names if (found := re.search(r"\blayers\.\d.*|\blm_head$", name))]
        return list(dict.fromkeys([*names, *(prefix + tail for tail in tails for prefix in _PREFIXES)]))


class Patterns:
    """A list of layers in a config: plain names, names with `*`, and regular expressions after `re:`."""

    def __init__(self, config: Config, *keys: str) -> None:
        self._plain, self._expressions, wild = set[str](), [], []
        for key in keys:
            for pattern in config.items(key, str):
                if pattern.startswith("re:"):
                    try:
                        self._expressions.append(re.compile(pattern[3:]))
                    except re.error as error:
                        raise config.error(key, f"valid patterns, but {pattern[:80]!r} is not ({error})") from None
                elif "*" in pattern:
                    wild.append(fnmatch.translate(f"*.{pattern}.*"))
                else:
                    self._plain.add(pattern)
        self._wild = re.compile("|".join(wild)) if wild else None

    def match(self, names: list[str]) -> bool:
        return any(
            not self._plain.isdisjoint(_runs_of_words(name))
            or (self._wild and self._wild.match(f".{name}."))
            or any(each.match(name) for each in self._expressions)
            for name in names
        )


def _runs_of_words(name: str) -> list[str]:
    """Whole words only, or a router's "gate" would stand for every "gate_proj"."""
    words = name.split(".")
    return [".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)]
