import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from aiter_gemm.backends.triton.registry import KERNELS
from support import HAS_GLUON, IS_NVIDIA, ROOT, child_environment

SANITIZER = shutil.which("compute-sanitizer")
PARTS = 7  # One process would spend minutes compiling.


@pytest.mark.triton
@pytest.mark.skipif(not (IS_NVIDIA and SANITIZER), reason="needs an NVIDIA GPU and compute-sanitizer")
def test_no_kernel_reaches_outside_its_tensors():
    # torch's cache would put a small tensor inside a large allocation, where an overrun goes unseen.
    paths = os.pathsep.join(filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH"))))
    environment = child_environment(PYTORCH_NO_CUDA_MEMORY_CACHING="1", PYTHONPATH=paths)
    command = SANITIZER, "--tool=memcheck", "--padding=4096", "--error-exitcode=9", "--report-api-errors=no"
    program = sys.executable, Path(__file__).with_name("ragged.py")

    def kernels_run_in(part):
        arguments = [*command, *program, str(part), str(PARTS)]
        done = subprocess.run(arguments, capture_output=True, text=True, env=environment)
        is_clean = done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout
        assert is_clean, done.stdout[-4000:] + done.stderr[-2000:]
        return next(line.split()[1:] for line in done.stdout.splitlines() if line.startswith("ran"))

    with ThreadPoolExecutor(PARTS) as pool:
        served = set().union(*pool.map(kernels_run_in, range(PARTS)))
    has_gluon = torch.cuda.get_device_capability() == (9, 0) and HAS_GLUON
    assert served == {name for name, kernel in KERNELS.items() if has_gluon or not kernel.trial}
