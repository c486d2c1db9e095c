"""cuBLASLt with what a trial asks of a back end, so that a real card can show the child process at work."""

from aiter_gemm.backends.vendor.cublaslt import CublasLt
from aiter_gemm.backends.vendor.rocm import RocmBackend


class Tried(CublasLt):
    start = RocmBackend.start
    build_on = RocmBackend.build_on
