"""Putting text into a user's file, so that it stays the same kind of file with the same owner and access."""

import contextlib
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path


def encoded(text: str) -> bytes:
    """UTF-8, but for the bytes that were not UTF-8 when they were read."""
    return text.encode("utf-8", "surrogateescape")


def descriptor_named(path: Path) -> int | None:
    """The open file that a name such as /dev/stdout or /dev/fd/3 stands for."""
    name = os.path.abspath(path)
    for _ in range(8):  # Links can form a loop.
        if found := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name):
            return int(found[1])
        if not os.path.islink(name):
            break
        name = os.path.normpath(os.path.join(os.path.dirname(name), os.readlink(name)))
    return None


def is_stream(path: Path) -> bool:
    """A pipe, a device or a redirection, which must be neither read back nor replaced."""
    return descriptor_named(path) is not None or (path.exists() and not path.is_file() and not path.is_dir())


def write_file(path: Path, text: str) -> None:
    """Sends `text` to a stream, or makes it the content of the file that `path` leads to."""
    if not is_stream(path):
        return replace_file(path.resolve(), text)
    # Opening a redirection by its name would start at the file's beginning, over what the shell has put there.
    descriptor = descriptor_named(path)
    with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
        stream.write(encoded(text))


def replace_file(target: Path, text: str) -> None:
    """A reader sees the old content or the new, never a part."""
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                _give_to(file.fileno(), target.stat())
                shutil.copystat(target, temporary)  # with access lists; writing then renews the time
            file.write(encoded(text))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _give_to(descriptor: int, model: os.stat_result) -> None:
    """Only root may give a file away, but any member may set its group."""
    for owner, group in ((-1, model.st_gid), (model.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)


@contextlib.contextmanager
def locked(target: Path) -> Iterator[None]:
    """Makes the writers of `target` take turns. Whoever may write in its folder can take the lock."""
    import fcntl  # Serving imports this module too, on any system.

    path = target.with_name(f".{target.name}.lock")
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        # Only NFS needs a lock's file to be open for writing.
        descriptor = os.open(path, (os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY) | os.O_NOFOLLOW)
    else:
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            folder = target.parent.stat()
            _give_to(descriptor, folder)
            os.fchmod(descriptor, stat.S_IMODE(folder.st_mode) & 0o666 | 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
