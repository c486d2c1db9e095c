"""Work that must not see the caller's torch state, and state that a fork must not inherit."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def in_new_thread(work: Callable[[], T]) -> T:
    """Runs `work` free of this thread's torch state, and waits until that thread has ended."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        # Left in the list, it would hold the callers' frames in a cycle. A graph that is then freed by a collection,
        # during another capture, spoils that capture.
        raise errors.pop()
    return results[0]


def after_fork(renew: Callable[[], None]) -> Callable[[], None]:
    """Runs `renew` in each forked child. It has none of the other threads, so a lock that one held is never freed."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=renew)
    return renew
