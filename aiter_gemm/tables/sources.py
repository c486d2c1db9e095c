"""Where tables and shipped shape lists live."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..core.errors import InputError


def shipped_folder() -> Path | None:
    """`configs` lies inside an installed package, and beside the package in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return next((each / "configs" for each in (package, package.parent) if (each / "configs/suites").is_dir()), None)


def user_folder() -> Path:
    """Where `tune` writes by default."""
    base = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(base, "aiter_gemm", "tables")


def environment_paths() -> list[Path]:
    named = os.environ.get("AITER_GEMM_TABLES", "").split(os.pathsep)
    try:
        return expand(entry.strip() for entry in named if entry.strip())
    except InputError as error:
        raise InputError(f"{error} (named in AITER_GEMM_TABLES)") from None


def files_in(folder: Path) -> list[Path]:
    found = folder.glob("*") if os.path.isdir(folder) else ()
    return sorted(path for path in found if path.suffix.lower() == ".csv" and not path.name.startswith("."))


def expand(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The named files, with each folder replaced by its CSV files in order of name."""
    files = []
    for path in (Path(os.path.expanduser(each)) for each in paths):
        if not os.path.exists(path):
            raise InputError(f"{path}: no such file or folder")
        files += files_in(path) if path.is_dir() else [path]
    return files
