"""hipBLASLt and rocBLAS for a machine with no GPU, as objects that pass for a `ctypes.CDLL`.

Each computes what its C arguments ask for, by the rules of column-major BLAS and from raw addresses. A tapped
library is the real one with that added. A model also imitates its selection, and notes what would crash it.
The numbers here are written out on purpose, and share nothing with the code under test.
"""

import ctypes
import itertools
import os
import re
from ctypes import c_float, c_int, c_int64, c_uint64, c_void_p
from typing import NamedTuple

import torch

LT_TYPES = {0: torch.float32, 2: torch.half, 14: torch.bfloat16, 28: torch.float8_e4m3fn, 1000: torch.float8_e4m3fnuz}
ROCBLAS_TYPES = {150: torch.half, 151: torch.float32, 168: torch.bfloat16}
_LIBC = ctypes.CDLL(None)
_LIBC.malloc.restype = c_void_p


class Launch(NamedTuple):
    library: str
    index: int
    handle: int
    stream: int
    workspace: int
    workspace_bytes: int


def takes(letters):
    """Marks a method as a C function of pointers (p), ints (i) and 64-bit integers (q)."""

    def mark(method):
        method.c_type = ctypes.CFUNCTYPE(c_int, *({"p": c_void_p, "i": c_int, "q": c_int64}[each] for each in letters))
        return method

    return mark


def flat(address, dtype, count):
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


def column_major(address, dtype, rows, columns, ld, batches=1, batch_stride=0):
    count = (batches - 1) * batch_stride + (columns - 1) * ld + rows
    return flat(address, dtype, count).as_strided((batches, rows, columns), (batch_stride, 1, ld))


def operand(matrix, op):
    return {111: matrix, 112: matrix.mT}[op].double()


def added(beta, matrix):
    factor = c_float.from_address(beta).value
    return factor and factor * matrix.double()


class Library:
    def __init__(self, gpu, real):
        self.gpu, self.real, self.missing = gpu, real, ()
        self.mishaps = {}  # by index: what is done with the result, a column-major matrix, after each launch

    def launched(self, result, launch):
        self.gpu.launches.append(launch)
        if mishap := self.mishaps.get(launch.index):
            mishap(result)

    def __getitem__(self, symbol):
        if any(name in symbol for name in self.missing):
            raise AttributeError(f"undefined symbol: {symbol}")
        name = re.sub(r"^(hipblasLt|rocblas_|_ZN13hipblaslt_ext\d+)|(B5cxx11)?EPv.*", "", symbol)
        method = getattr(self, name, None)
        if method is None:
            return self.real[symbol]

        def call(*arguments):
            if self.real and (status := method.c_type((symbol, self.real))(*arguments)):
                return status
            try:
                return method(*arguments) or 0
            except Exception as error:
                self.gpu.faults.append(f"{name}: {error!r}")
                return 6

        return method.c_type(call)


class TappedLt(Library):
    def __init__(self, gpu, real):
        super().__init__(gpu, real)
        self.objects, self.ignored, self._numbers = {}, (), itertools.count(0x100)

    def _created(self, out, **fields):
        if not self.real:
            c_void_p.from_address(out).value = next(self._numbers)
        self.objects[c_void_p.from_address(out).value] = fields

    @takes("piqqq")
    def MatrixLayoutCreate(self, out, code, rows, columns, ld):
        assert ld >= rows
        self._created(out, dtype=LT_TYPES[code], shape=(rows, columns, ld))

    @takes("pii")
    def MatmulDescCreate(self, out, compute, scale_type):
        assert compute in (2, 6) and scale_type == 0
        self._created(out, compute=compute)

    @takes("pipq")
    def MatmulDescSetAttribute(self, target, attribute, value, size):
        self.objects[target][attribute] = int.from_bytes(ctypes.string_at(value, size), "little")

    MatrixLayoutSetAttribute = MatmulDescSetAttribute

    @takes("p" * 14 + "qp")
    def Matmul(self, handle, desc, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
        algorithm, workspace, size, stream = rest
        described = {key: value for key, value in self.objects[desc].items() if key not in self.ignored}
        layouts = a_layout, b_layout, *_ = [self.objects[each] for each in (a_layout, b_layout, c_layout, d_layout)]
        self.check_launch(algorithm, described, a_layout, b_layout, workspace, size)
        a_matrix, b_matrix, c_matrix, result = (
            column_major(address, layout["dtype"], *layout["shape"], layout.get(0, 1), layout.get(1, 0))
            for address, layout in zip((a, b, c, d), layouts, strict=True)
        )
        if 3 in a_layout:
            run, (rows, columns, _) = {100: 16, 101: 8}[a_layout[3]], a_layout["shape"]
            k, n = torch.arange(rows)[:, None], torch.arange(columns)[None, :]
            a_matrix = a_matrix.double().mT.flatten()[
                n // 16 * 16 * rows + k // run * 16 * run + n % 16 * run + k % run
            ]
        sums = c_float.from_address(alpha).value * operand(a_matrix, described[0]) @ operand(b_matrix, described[1])
        for pointer, mode, shape in ((5, 31, (sums.shape[1], 1)), (6, 32, (1, sums.shape[2]))):
            if described.get(pointer):
                shape = {0: (1, 1), 3: shape}[described.get(mode, 0)]
                sums *= flat(described[pointer], torch.float32, max(shape)).view(shape)
        sums += added(beta, c_matrix)
        if described.get(2) == 4:
            sums += flat(described[3], LT_TYPES[described[4]], sums.shape[1]).double()[:, None]
        result.copy_(sums)
        index = c_int.from_address(algorithm).value
        self.launched(result, Launch("hipblaslt", index, handle, stream or 0, workspace or 0, size))

    def check_launch(self, *arguments):
        pass


class Kernel(NamedTuple):
    dtype: torch.dtype
    name: str
    bias: bool = True
    scaled: bool = False
    shuffled: bool = False
    workspace: int = 0
    max_m: int = 2**31
    min_m: int = 0
    ops: tuple[int, int] = (112, 111)


def _kernels(dtype):
    for scaled, shuffled in itertools.product((False, True)[: 1 + (dtype.itemsize == 1)], (False, True)):
        base = Kernel(dtype, "", scaled=scaled, shuffled=shuffled)
        yield base._replace(name="GSU1_GSUASB_plain")
        yield base._replace(name="GSU1_GSUAMB_unbiased", bias=False)
        yield base._replace(name="GSU8_GSUAMB_split", workspace=4096, max_m=64)
        yield base._replace(name="GSU8_GSUAMB_greedy", workspace=1 << 30)
        yield base._replace(name="GSU8_GSUASB_atomic")


def _kernels_for_other_majors(dtype):
    """More than the heuristic is asked for."""
    for ops, number in itertools.product([(111, 111), (111, 112), (112, 112)], range(20)):
        yield Kernel(dtype, f"GSU1_GSUAMB_tile{number}", ops=ops)


class ModelLt(TappedLt):
    def __init__(self, gpu, real):
        super().__init__(gpu, real)
        dtypes = [torch.bfloat16, torch.half, torch.float32, LT_TYPES[1000 if gpu.arch == "gfx942" else 28]]
        self.kernels = [kernel for dtype in dtypes for kernel in _kernels(dtype)]
        self.kernels += [kernel for dtype in dtypes[:3] for kernel in _kernels_for_other_majors(dtype)]
        self.version, self.handles, self.resident, self.allocations = 100100, 0, set(), set()

    @takes("p")
    def Create(self, out):
        assert not self.gpu.captures and self.gpu.free_bytes > 25 << 20, "exit(1)"
        self.handles += 1
        self._created(out)

    @takes("p")
    def MatmulPreferenceCreate(self, out):
        self._created(out)

    @takes("p")
    def MatmulDescDestroy(self, target):
        del self.objects[target]

    MatrixLayoutDestroy = MatmulPreferenceDestroy = MatmulDescDestroy
    MatmulPreferenceSetAttribute = TappedLt.MatmulDescSetAttribute

    @takes("pp")
    def GetVersion(self, handle, out):
        assert handle in self.objects
        c_int.from_address(out).value = self.version

    @takes("pp")
    def GetGitRevision(self, handle, out):
        ctypes.memmove(out, b"Abc123\0", 7)

    @takes("p" * 7 + "ipp")
    def MatmulAlgoGetHeuristic(self, handle, desc, a, b, c, d, preference, wanted, results, count):
        problem, limit = [self.objects[each] for each in (desc, a, b)], self.objects[preference].get(1, 0)
        found = [at for at, each in enumerate(self.kernels) if self._suits(each, *problem) and each.workspace <= limit]
        ctypes.memmove(results, data := self._results(found[:wanted]), len(data))
        c_int.from_address(count).value = len(found[:wanted])

    @takes("p" + "i" * 8 + "p")
    def getAllAlgos(self, handle, kind, op_a, op_b, a, b, c, d, compute, vector):
        wanted = LT_TYPES[a], (op_a, op_b)
        self._fill(vector, [at for at, kernel in enumerate(self.kernels) if (kernel.dtype, kernel.ops) == wanted])

    @takes("ppp")
    def getAlgosFromIndex(self, handle, indices, vector):
        index = c_int.from_address(c_uint64.from_address(indices).value).value
        return self._fill(vector, [index]) if 0 <= index < len(self.kernels) else 3

    @takes("p" * 10)
    def matmulIsAlgoSupported(self, handle, desc, alpha, a, b, beta, c, d, algorithm, needed):
        kernel = self._kernel(algorithm)
        c_uint64.from_address(needed).value = kernel.workspace
        fits = kernel.workspace <= c_uint64.from_address(algorithm + 16).value
        return 0 if fits and self._suits(kernel, *(self.objects[each] for each in (desc, a, b))) else 3

    @takes("ppp")
    def getSolutionNameFromAlgo(self, string, handle, algorithm):
        self._write(string, f"Cijk_{self._kernel(algorithm).name}_{c_int.from_address(algorithm).value}".encode())

    @takes("ppp")
    def getKernelNameFromAlgo(self, string, handle, algorithm):
        self._write(string, f"Cijk_{self._kernel(algorithm).name.rpartition('_')[2]}".encode())

    @takes("p")
    def _ZdlPv(self, address):
        if address:
            self.allocations.remove(address)
            _LIBC.free(c_void_p(address))

    def check_launch(self, algorithm, described, a, b, workspace, size):
        kernel = self._kernel(algorithm)
        assert self.ignored or self._suits(kernel, described, a, b), "an unsuitable kernel was launched"
        assert size >= kernel.workspace and (workspace or not kernel.workspace), "the workspace is too small"

    def _kernel(self, algorithm):
        index = c_int.from_address(algorithm).value
        assert index in self.resident, "segmentation fault"
        return self.kernels[index]

    def _suits(self, kernel, described, a, b):
        return (
            (kernel.dtype, kernel.scaled, kernel.shuffled) == (a["dtype"], any(map(described.get, (5, 6))), 3 in a)
            and (kernel.bias or 2 not in described)
            and kernel.ops == (described[0], described[1])
            and kernel.min_m <= b["shape"][described[1] == 111] <= kernel.max_m
        )

    def _results(self, indices):
        self.resident.update(indices)
        return b"".join(index.to_bytes(4, "little") + bytes(52) for index in indices)

    def _allocated(self, data):
        self.allocations.add(address := _LIBC.malloc(len(data) + 1))
        return ctypes.memmove(address, data, len(data))

    def _fill(self, vector, indices):
        begin = self._allocated(data := self._results(indices))
        (c_uint64 * 3).from_address(vector)[:] = begin, begin + len(data), begin + len(data)

    def _write(self, string, text):
        address = ctypes.memmove(string + 16, text, len(text)) if len(text) < 16 else self._allocated(text)
        (c_uint64 * 2).from_address(string)[:] = address, len(text)


_PRODUCT = "piiiiip" + "pii" * 2 + "p" + "pii" * 2 + "ii"


class TappedRocblas(Library):
    def __init__(self, gpu, real):
        super().__init__(gpu, real)
        self.streams, self.workspaces, self.atomics = {}, {}, {}

    @takes("pp")
    def set_stream(self, handle, stream):
        self.streams[handle] = stream or 0

    @takes("ppq")
    def set_workspace(self, handle, address, size):
        self.workspaces[handle] = address, size

    @takes("pi")
    def set_atomics_mode(self, handle, mode):
        self.atomics[handle] = mode

    @takes(_PRODUCT + "ii")
    def gemm_ex(self, handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, *rest):
        c, c_type, ldc, d, d_type, ldd, compute, algorithm, index, flags = rest
        assert (compute, flags, self.atomics[handle]) == (151, 0, 0)
        left = column_major(a, ROCBLAS_TYPES[a_type], *((k, m) if op_a == 112 else (m, k)), lda)
        right = column_major(b, ROCBLAS_TYPES[b_type], *((n, k) if op_b == 112 else (k, n)), ldb)
        sums = c_float.from_address(alpha).value * operand(left, op_a) @ operand(right, op_b)
        sums += added(beta, column_major(c, ROCBLAS_TYPES[c_type], m, n, ldc))
        result = column_major(d, ROCBLAS_TYPES[d_type], m, n, ldd).copy_(sums)
        launch = Launch("rocblas", index * algorithm, handle, self.streams[handle], *self.workspaces[handle])
        self.launched(result, launch)


class ModelRocblas(TappedRocblas):
    """As version 5.2, whose own kernels have negative indices. Positive ones are hipBLASLt's, plus one."""

    handles = 0

    def forwards(self, a_type):
        by_default = self.gpu.arch in ("gfx1200", "gfx1201") or (self.gpu.arch == "gfx950" and a_type != 151)
        return os.environ.get("ROCBLAS_USE_HIPBLASLT", str(int(by_default)))[:1] == "1"

    @takes("p")
    def create_handle(self, out):
        assert not self.gpu.captures
        self.handles += 1
        c_void_p.from_address(out).value = self.handles

    @takes("pq")
    def get_version_string(self, out, size):
        ctypes.memmove(out, b"5.2.0.Abc\0", 10)

    @takes(_PRODUCT + "ipp")
    def gemm_ex_get_solutions(self, handle, op_a, op_b, m, n, k, alpha, a, a_type, *rest):
        indices = [-a_type, 0, -2000 - a_type, *([-1000 - a_type] if n <= 64 else [])]
        if self.forwards(a_type):
            wanted = ROCBLAS_TYPES[a_type], (op_a, op_b), False
            kernels = enumerate(self.gpu.lt.kernels)
            indices = [at + 1 for at, each in kernels if (each.dtype, each.ops, each.shuffled) == wanted]
        if rest[-2]:
            (c_int * len(indices)).from_address(rest[-2])[:] = indices
        c_int.from_address(rest[-1]).value = len(indices)
