"""From the bytes of a log of any length to its statements, some of which span several lines."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..core.errors import InputError
from .text import ARCHIVE_OPENINGS

MAX_LINE = 16 << 20  # characters
_BLOCK = 1 << 20
_MAX_SPAN = 500  # lines in one statement
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PAIR = re.compile(r"['\"]?\w+['\"]?:\s+[^\s{}]+(\s+#.*)?")
_FLAG = re.compile(r"--?[a-z]")
_FLOW = re.compile(r"-\s+\{")
COMMAND = r"(?:hipblaslt|rocblas)-bench(?:\.exe)?[\"']?"
_COMMAND = re.compile(COMMAND + r"(\s+[-\\^`]|\\)")


def stream(path: Path) -> Iterator[str]:
    """Entries are ASCII, while the rest of a log may be in any encoding, or in several.

    Dropping zeros leaves the ASCII of UTF-16, and closes the hole that rotation makes in a log that is in use.
    """
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("replace"), translate=True)
    rest = ""
    try:
        with path.open("rb") as file:
            if file.peek(4).startswith(ARCHIVE_OPENINGS):
                raise InputError(f"{path}: this is a workbook or an archive; save it as CSV, or unpack it")
            while block := file.read(_BLOCK):
                *lines, rest = (rest + decoder.decode(block.replace(b"\0", b"")).replace("\ufffd", " ")).split("\n")
                if len(rest) > MAX_LINE:
                    raise InputError(f"{path}: a line is longer than {MAX_LINE >> 20} MiB; is this a text file?")
                yield from lines
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    yield rest.rstrip("\x1a")


def statements(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each with its first line's number, in lower case, and without colours or comments.

    A command is joined with its continuations, and an item of a YAML list becomes `- {name: value, ...}`.
    """
    first, kind = 0, ""
    parts: list[str] = []
    for number, raw in enumerate(lines, 1):
        line = (_COLOUR.sub("", raw) if "\x1b" in raw else raw).lower().strip(" \u00a0\ufeff")
        if not line or line.lstrip()[:1] in ("#", ""):
            continue
        if parts:
            if len(parts) < _MAX_SPAN and _continues(kind, parts[-1], line.strip()):
                parts.append(line.strip())
                continue
            yield first, _joined(kind, parts)
            parts = []
        if kind := _opens(line):
            first, parts = number, [line.strip()]
        else:
            yield number, line
    if parts:
        yield first, _joined(kind, parts)


def _opens(line: str) -> str:
    if "-bench" in line and _COMMAND.search(line):
        return "command"
    if line[0] != "-":
        return ""
    if _FLOW.match(line):
        return "flow"
    return "block" if line.startswith("- ") and _PAIR.fullmatch(line[2:].strip()) else ""


def _continues(kind: str, last: str, line: str) -> bool:
    if kind == "command":
        # A line of flags belongs to the command even where copying has lost the backslash.
        return last.endswith("\\") or bool(_FLAG.match(line))
    if kind == "flow":
        return "}" not in last and not line.startswith("- ")
    return bool(_PAIR.fullmatch(line))


def _joined(kind: str, parts: list[str]) -> str:
    if kind == "block":
        return "- {" + ", ".join(part.removeprefix("- ").partition(" #")[0] for part in parts) + "}"
    return " ".join([*(part.rstrip("\\^`") for part in parts[:-1]), parts[-1]])
