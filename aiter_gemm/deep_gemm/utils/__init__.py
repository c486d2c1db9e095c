"""All of `layout` and `math`, as in DeepGEMM."""

from . import layout, math
from .layout import *  # noqa: F403
from .math import *  # noqa: F403

__all__: list[str] = []
__all__ += layout.__all__
__all__ += math.__all__
