"""The tests' fork server imports this, so that each worker starts with the tuner loaded and times only a few calls."""

import importlib

from aiter_gemm.testing import timer

for name in ("aiter_gemm.tuner.tuning.schedule", "aiter_gemm.tuner.doctor.checkup", "faulty"):
    importlib.import_module(name)
timer._CPU_PASS_SECONDS, timer._MAX_COPIES = 1e-4, 2
