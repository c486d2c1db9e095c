"""Takes whatever could identify a person or a machine out of text that others' code has written."""

import contextlib
import os
import re
import socket

from aiter_gemm.core.warning import printable

_LONGEST = 300  # characters; a compiler's message may quote whole files
_SHORTEST_VALUE = 4
_SAYS_NOTHING = re.compile(r"true|false|none|auto|default|[\d.]{1,5}", re.IGNORECASE)
_RECIPE = r"(?:\w+=)?(?:none|\d+x\d+)/\d+x\d+(?:/ue8m0)?[.,:;)]*"
_IDS = (
    r"(?:\b[a-z]+-)?\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",  # a UUID
    r"(?:\b[a-z]+-)?\b(?:0x)?[0-9a-f]{10,}\b",  # AMD's unique id, a serial number, an address in memory
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b(?::\d+)?",
    r"\b[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){2,7}(?:\.\d)?(?!\w)",  # an IPv6, MAC or PCI address
    r"\S+@\S+",
    r"(?<=serial)(?:[ _]?(?:number|no\.?))?\s*[:=#]?\s*(?=\S*\d)\S+",
)


def scrubbed(text: str) -> str:
    """For an error's text: one line with no path, name, identifier or value of an environment variable."""
    text = " ".join(printable(" ".join(text.split())).split())
    values = {" ".join(value.split()) for value in (*os.environ.values(), *_folders())}
    values = {value for value in values if len(value) >= _SHORTEST_VALUE and not _SAYS_NOTHING.fullmatch(value)}
    # A path may have spaces. Those that are known or quoted go first, and keep a slash to take the rest with them.
    text = _replaced(text, {value for value in values if "/" in value}, "/")
    text = re.sub(r"""(?<!\w)(['"`])(?:(?!\1)[^/])*/.*?\1""", "/", text)
    words = (
        "<path>" if re.search(r"[/\\]", word) and not re.fullmatch(_RECIPE, word) else word for word in text.split()
    )
    text = re.sub("|".join(_IDS), "<id>", " ".join(words), flags=re.IGNORECASE)
    text = _replaced(without_names(text), values, "<value>")
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def without_names(text: str) -> str:
    """For a version, which a private build may have marked with its maker's name or machine."""
    return _replaced(text, _names(), "<name>")


def _replaced(text: str, secrets: set[str], mark: str) -> str:
    if not secrets:
        return text
    longest_first = "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
    return re.sub(rf"(?<![a-z0-9<])(?:{longest_first})(?![a-z0-9])", mark, text, flags=re.IGNORECASE)


def _folders() -> list[str]:
    folders = [os.path.expanduser("~")]
    with contextlib.suppress(OSError):
        folders.append(os.getcwd())
    return folders


def _names() -> set[str]:
    """Of the user and the machine. Nothing is looked up on the network."""
    host = socket.gethostname()
    names = {host, host.partition(".")[0], host.partition(".")[2], os.path.basename(os.path.expanduser("~"))}
    names |= {os.environ.get(each, "") for each in ("USER", "LOGNAME", "SUDO_USER", "HOSTNAME")}
    with contextlib.suppress(ImportError, KeyError):  # A container's user may have no entry.
        import pwd

        entry = pwd.getpwuid(os.getuid())
        names |= {entry.pw_name, entry.pw_gecos.partition(",")[0]}
    return names - {""}
