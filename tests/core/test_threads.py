import contextlib
import gc
import weakref

import torch

from aiter_gemm.core.threads import in_new_thread


def test_an_error_in_a_new_thread_keeps_no_caller_alive():
    def caller():
        held = torch.ones(1)
        with contextlib.suppress(KeyError):
            in_new_thread(lambda: {}[0])
        return weakref.ref(held)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
