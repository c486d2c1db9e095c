"""The package's folder of data, and the user's."""

import os
from pathlib import Path

from .errors import InputError

PACKAGE = Path(__file__).resolve().parents[1]


def shipped_folder() -> Path | None:
    """`configs` lies inside an installed package, and beside the package in a checkout."""
    return next((each / "configs" for each in (PACKAGE, PACKAGE.parent) if (each / "configs/suites").is_dir()), None)


def with_home(path: str | os.PathLike[str]) -> Path:
    """Expands "~", and refuses one that stands for nothing, which would become a folder of that name."""
    given, expanded = Path(path), Path(os.path.expanduser(path))
    first = "".join(given.parts[:1])
    if first == "~" and (expanded == given or os.environ.get("HOME") == ""):
        raise InputError(f"{path}: there is no home folder; set HOME, or give a full path")
    if first.startswith("~") and expanded == given and len(given.parts) > 1 and not os.path.isdir(first):
        raise InputError(f"{path}: there is no user {first[1:]}")
    return expanded


def user_folder(kind: str = "tables") -> Path:
    """Where `tune` writes by default. Recordings, measurements and cost models have folders beside it."""
    try:
        return with_home(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "aiter_gemm" / kind
    except InputError:
        raise InputError(f"there is no home folder for your {kind}; set HOME or XDG_DATA_HOME") from None


def files_in(folder: Path, suffixes: tuple[str, ...] = (".csv",)) -> list[Path]:
    """Less hidden files, the "~$" that a spreadsheet leaves beside an open one, and subfolders or pipes."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"{folder}: cannot read this folder ({error.strerror})") from None
    found = (folder / name for name in names if not name.startswith((".", "~$")))
    # A broken link stays, so that reading names it.
    return sorted(
        path for path in found if path.suffix.lower() in suffixes and (os.path.isfile(path) or not os.path.exists(path))
    )
