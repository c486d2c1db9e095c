"""Where tables, recordings and shipped shape lists live."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from ..core import environment
from ..core.errors import InputError
from ..core.folders import PACKAGE, files_in, shipped_folder, user_folder, with_home
from .rewriting import is_aiters

TABLE_VARIABLES = ("AITER_GEMM_TABLES", "AITER_CONFIG_GEMM_BF16")


def is_inside_package(path: Path) -> bool:
    return any(path.resolve().is_relative_to(folder) for folder in (PACKAGE, shipped_folder()) if folder)


def searched_folders() -> list[Path]:
    """Those whose tables are in force though nobody names them: the user's, if there is a home, and the shipped one."""
    folders = []
    with contextlib.suppress(InputError):
        folders.append(user_folder())
    return [*folders, shipped / "tables"] if (shipped := shipped_folder()) else folders


def named_recording_folder() -> Path | None:
    named = environment.text("AITER_GEMM_RECORD")
    is_folder = environment.is_on("AITER_GEMM_RECORD") and named.lower() not in ("1", "true", "yes", "on")
    return with_home(named) if is_folder else None


def recording_folder() -> Path:
    return named_recording_folder() or user_folder("recordings")


def environment_paths() -> tuple[list[Path], list[Path]]:
    """The files that go ahead of the user's folder, and those that go behind it.

    Tuning cannot add to a table of aiter's, so one that only aiter's variable names must not hide the rows it makes.
    """
    is_behind: dict[Path, bool] = {}
    for variable in TABLE_VARIABLES:
        try:
            for path in expand(environment.path_list(variable)):
                is_behind.setdefault(path, variable != TABLE_VARIABLES[0] and _is_aiters(path))
        except InputError as error:
            raise InputError(f"{error} (named in {variable})") from None
    return [path for path in is_behind if not is_behind[path]], [path for path in is_behind if is_behind[path]]


def _is_aiters(path: Path) -> bool:
    try:
        return is_aiters(path)
    except InputError:  # Reading it as a table says what is wrong.
        return False


def named_in_environment() -> list[Path]:
    """The files and folders as they are named, whether or not they exist."""
    return [Path(os.path.expanduser(each)) for variable in TABLE_VARIABLES for each in environment.path_list(variable)]


def expand(paths: Iterable[str | os.PathLike[str]], suffixes: tuple[str, ...] = (".csv",)) -> list[Path]:
    """The named files, with each folder replaced by its files in order of name."""
    files = []
    paths = list(paths)
    for path in map(with_home, paths):
        try:
            path.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{path}: no such file or folder") from None
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        if path.is_dir():
            files += files_in(path, suffixes)
        elif not (path.name.startswith("~$") and len(paths) > 1):  # The shell's *.csv takes these in too.
            files.append(path)
    return files
