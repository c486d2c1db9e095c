"""How ranks on different cards divide the shapes: each shape has a byte of one file, which its tuner locks."""

import contextlib
import fcntl
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from aiter_gemm.core.problem import Problem
from aiter_gemm.tables.rows import Shape


class Claims:
    """The system releases those of a process that dies."""

    def __init__(self, table: Path) -> None:
        self._file: int | None = None
        with contextlib.suppress(PermissionError):  # It is another user's. The work may then be done twice.
            self._file = os.open(
                table.with_name(f".{table.name}.claims"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666
            )

    def take(
        self, shapes: Sequence[Shape], most: int, done: Callable[[], set[Problem]]
    ) -> tuple[list[Shape], list[Shape]]:
        """The first few that nobody has, and the rest. Neither has any that are done."""
        taken: list[Shape] = []
        for shape in shapes:
            if len(taken) < most and self._lock(shape, fcntl.LOCK_EX | fcntl.LOCK_NB):
                taken.append(shape)
        finished = done()  # Only now, as a rank writes its row before it lets go.
        for shape in taken:
            if shape.problem in finished:
                self.release(shape)
        wanted = [shape for shape in shapes if shape.problem not in finished]
        return [shape for shape in wanted if shape in taken], [shape for shape in wanted if shape not in taken]

    def release(self, shape: Shape) -> None:
        self._lock(shape, fcntl.LOCK_UN)

    def _lock(self, shape: Shape, how: int) -> bool:
        try:
            if self._file is not None:
                fcntl.lockf(self._file, how, 1, zlib.crc32(repr(tuple(shape.problem)).encode()) >> 1)
        except (BlockingIOError, PermissionError):
            return False
        return True
