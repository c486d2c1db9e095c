"""Where tables, recordings and shipped shape lists live."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..core import environment
from ..core.errors import InputError

TABLE_VARIABLES = ("AITER_GEMM_TABLES", "AITER_CONFIG_GEMM_BF16")
_PACKAGE = Path(__file__).resolve().parents[1]


def shipped_folder() -> Path | None:
    """`configs` lies inside an installed package, and beside the package in a checkout."""
    return next((each / "configs" for each in (_PACKAGE, _PACKAGE.parent) if (each / "configs/suites").is_dir()), None)


def is_inside_package(path: Path) -> bool:
    return any(path.resolve().is_relative_to(folder) for folder in (_PACKAGE, shipped_folder()) if folder)


def user_folder(kind: str = "tables") -> Path:
    """Where `tune` writes by default. Recordings have a folder beside it."""
    base = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(base, "aiter_gemm", kind)


def recording_folder() -> Path:
    named = environment.text("AITER_GEMM_RECORD")
    is_folder = environment.is_on("AITER_GEMM_RECORD") and named.lower() not in ("1", "true", "yes", "on")
    return Path(os.path.expanduser(named)) if is_folder else user_folder("recordings")


def environment_paths() -> list[Path]:
    files = []
    for variable in TABLE_VARIABLES:
        try:
            files += expand(environment.path_list(variable))
        except InputError as error:
            raise InputError(f"{error} (named in {variable})") from None
    return list(dict.fromkeys(files))


def named_in_environment() -> list[Path]:
    """The files and folders as they are named, whether or not they exist."""
    return [Path(os.path.expanduser(each)) for variable in TABLE_VARIABLES for each in environment.path_list(variable)]


def files_in(folder: Path, suffixes: tuple[str, ...] = (".csv",)) -> list[Path]:
    found = folder.glob("*") if os.path.isdir(folder) else ()
    return sorted(path for path in found if path.suffix.lower() in suffixes and not path.name.startswith("."))


def expand(paths: Iterable[str | os.PathLike[str]], suffixes: tuple[str, ...] = (".csv",)) -> list[Path]:
    """The named files, with each folder replaced by its files in order of name."""
    files = []
    for path in (Path(os.path.expanduser(each)) for each in paths):
        if not os.path.exists(path):
            raise InputError(f"{path}: no such file or folder")
        files += files_in(path, suffixes) if path.is_dir() else [path]
    return files
