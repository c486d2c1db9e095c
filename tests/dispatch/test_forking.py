from support import run_python

PROGRAM = """
import gc, os, signal, threading, torch
from aiter_gemm import tgemm
from aiter_gemm.core import trials, warning
from aiter_gemm.dispatch import layers, recording, state

loading, forked, read = threading.Event(), threading.Event(), layers._read_found
def slowly():
    with state._lock, warning._lock, recording._lock, trials._lock:
        loading.set()
        forked.wait()
    return read()
layers._read_found = slowly
threading.Thread(target=state.index).start()
loading.wait()
if not os.fork():
    signal.alarm(60)
    layers._read_found = read
    with state.record("shapes"):
        warning.warn_once("topic", "message")
        print(tgemm.mm(torch.ones(1, 64), torch.ones(1, 64)).item(), gc.isenabled(), flush=True)
    os._exit(0)
forked.set()
os.wait()
"""


def test_a_process_that_is_forked_while_tables_load_loads_its_own(tmp_path):
    done = run_python("-c", PROGRAM.replace('"shapes"', repr(str(tmp_path))), OMP_NUM_THREADS="1")
    assert done.stdout == "64.0 True\n", done.stderr
