"""Fills the templates. Whatever they are given is escaped, so the names in a user's files stay text."""

from typing import Any

import jinja2

from aiter_gemm.core.warning import printable
from aiter_gemm.core.wording import counted

from ..coverage import percent
from ..shapes import briefly


def duration(us: float) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e6, "s"), (1e3, "ms")) if abs(us) >= size), (1, "us"))
    return f"{us / size:,.2f} {unit}"


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: round(value, 1) if isinstance(value, float) else value,  # A tenth of a pixel is enough.
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters.update(
    briefly=briefly,
    counted=counted,
    duration=duration,
    thousands="{:,.0f}".format,
    ratio="{:.2f}x".format,
    share_of=lambda part, whole: percent(part / whole) if whole else "",
)


def render(template: str, **values: Any) -> str:
    return printable(_environment.get_template(template).render(values))
