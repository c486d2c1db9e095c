"""The CUDA and HIP drivers' own interfaces, through ctypes: loading machine code, and starting it."""

import abc
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple, TypeVar

import torch

from ...core import libraries
from ...core.device import Device
from ...core.errors import Declined
from ...core.threads import in_new_thread

T = TypeVar("T")
TENSOR_MAP_BYTES = 128

# The same in both drivers.
_MAX_THREADS_OF_FUNCTION, _NON_BLOCKING, _RELAXED_CAPTURE, _OUT_OF_MEMORY = 0, 1, 2, 2
HIP_MAX_SHARED = 74  # an attribute of a device
# CUDA's attributes of a device, of a function and of a launch.
_MAX_SHARED = 97
_STATIC_SHARED, _MAX_DYNAMIC_SHARED = 1, 8
_CLUSTER_SIZE, _CLUSTER_POLICY, _DEPENDENT = 4, 5, 6
_SPREAD, _PREFER_SHARED, _PROMOTE_128_BYTES = 1, 1, 2
_PLAIN_SHARED_BYTES = 48 << 10  # A kernel must ask for more.
_MAP_TYPES = {torch.int16: 1, torch.int32: 3, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # else bytes, 0
_SMALL_MAP_BYTES, _LAST_DRIVER_WITH_MAP_FAULT = 128 << 10, 13010


class Geometry(NamedTuple):
    grid: tuple[int, int]
    threads: int
    shared_bytes: int
    cluster: int = 1
    is_dependent: bool = False


class Driver(abc.ABC):
    """Each method is for the current device, which is the one of that `index`."""

    prefix: str
    stream_creator: str

    def __init__(self, dll: ctypes.CDLL) -> None:
        self._dll = dll
        self._streams: dict[int, Any] = {}
        self._lock = threading.Lock()

    @abc.abstractmethod
    def explain(self, status: int) -> str: ...

    @abc.abstractmethod
    def starter(self, function: c_void_p, geometry: Geometry, stream: int, parameters: Any) -> Callable[[], int]:
        """A launch that returns its status. `parameters` holds the address of each, and is read anew every time."""

    @abc.abstractmethod
    def _allow_shared(self, function: c_void_p, size: int, index: int) -> int:
        """The most shared memory that the function can be launched with. `size` is what it wants."""

    def enter(self, index: int) -> None:  # noqa: B027
        """Readies this thread for the device."""

    def parameter_sizes(self, function: c_void_p) -> list[int] | None:
        """None where the driver cannot say."""
        return None

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._dll, self.prefix + name)(*arguments):
            kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"{self.prefix}{name} failed: {self.explain(status)}")

    def _ask(self, name: str, *arguments: Any) -> int:
        self.call(name, byref(answer := c_int()), *arguments)
        return answer.value

    def load(self, image: bytes, name: str, geometry: Geometry, index: int) -> c_void_p:
        """Raises `Declined` if the device cannot hold a block."""
        module, function = c_void_p(), c_void_p()
        self.enter(index)
        self.call("ModuleLoadData", byref(module), image)
        self.call("ModuleGetFunction", byref(function), module, name.encode())
        most_shared = self._allow_shared(function, geometry.shared_bytes, index)
        for what, wanted, limit in (
            ("bytes of shared memory", geometry.shared_bytes, most_shared),
            ("threads", geometry.threads, self._ask("FuncGetAttribute", _MAX_THREADS_OF_FUNCTION, function)),
        ):
            if wanted > limit:
                self.call("ModuleUnload", module)
                raise Declined(f"the kernel needs {wanted} {what}, and the device allows {limit}")
        return function

    def aside(self, place: torch.device, work: Callable[[], T]) -> T:
        """Runs `work` in a thread and on a stream of its own. It may allocate and wait, even during graph capture."""

        def run() -> T:
            self.enter(place.index)
            self.call("ThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED_CAPTURE)))
            with torch.cuda.device(place):
                with self._lock:
                    if place.index not in self._streams:  # One of torch's might be the one that is capturing.
                        self.call(self.stream_creator, byref(stream := c_void_p()), _NON_BLOCKING)
                        self._streams[place.index] = torch.cuda.ExternalStream(stream.value, place)
                # Leaving `torch.cuda.stream` would go back to device 0's stream, and start a context there.
                torch.cuda.set_stream(self._streams[place.index])
                return work()

        return in_new_thread(run)


class Cuda(Driver):
    prefix, stream_creator = "cu", "StreamCreate"

    def explain(self, status: int) -> str:
        self._dll.cuGetErrorString(status, byref(text := c_char_p()))
        return f"{(text.value or b'unknown error').decode()} (status {status})"

    def enter(self, index: int) -> None:
        """Unlike the runtime, the driver gives no context to a thread that has yet to use the GPU."""
        if self._dll.cuCtxGetDevice(byref(current := c_int())) or current.value != index:
            self.call("DevicePrimaryCtxRetain", byref(context := c_void_p()), index)
            self.call("CtxSetCurrent", context)

    def _allow_shared(self, function: c_void_p, size: int, index: int) -> int:
        limit = self._ask("DeviceGetAttribute", _MAX_SHARED, index)
        limit -= self._ask("FuncGetAttribute", _STATIC_SHARED, function)
        if size > _PLAIN_SHARED_BYTES:
            self.call("FuncSetCacheConfig", function, _PREFER_SHARED)
            self.call("FuncSetAttribute", function, _MAX_DYNAMIC_SHARED, limit)
        return limit

    def parameter_sizes(self, function: c_void_p) -> list[int] | None:
        if not hasattr(self._dll, "cuFuncGetParamInfo"):  # before CUDA 12.4
            return None
        sizes: list[int] = []
        offset, size = c_size_t(), c_size_t()
        while not self._dll.cuFuncGetParamInfo(function, c_size_t(len(sizes)), byref(offset), byref(size)):
            sizes.append(size.value)
        return sizes

    def starter(self, function: c_void_p, geometry: Geometry, stream: int, parameters: Any) -> Callable[[], int]:
        attributes = [(_DEPENDENT, 1, 0, 0)] * geometry.is_dependent
        if geometry.cluster > 1:
            attributes += (_CLUSTER_SIZE, geometry.cluster, 1, 1), (_CLUSTER_POLICY, _SPREAD, 0, 0)
        # A CUlaunchConfig, followed by its CUlaunchAttributes.
        head, entry = struct.Struct("7IPPI4x"), struct.Struct("i4x3I52x")
        config = ctypes.create_string_buffer(head.size + entry.size * len(attributes))
        head.pack_into(
            config, 0, *geometry.grid, 1, geometry.threads, 1, 1, geometry.shared_bytes, stream,
            ctypes.addressof(config) + head.size, len(attributes),
        )  # fmt: skip
        for position, attribute in enumerate(attributes):
            entry.pack_into(config, head.size + position * entry.size, *attribute)
        return functools.partial(self._dll.cuLaunchKernelEx, byref(config), function, byref(parameters), None)

    def tensor_map(
        self, dtype: torch.dtype, axes: Sequence[tuple[int, int, int]], swizzle: int
    ) -> Callable[[int], bytes]:
        """From a tensor's address to TMA's description of it, which keeps no memory alive. See `launch.Axis`."""
        rank, (sizes, strides, box) = len(axes), zip(*axes[::-1], strict=True)
        in_bytes = (c_uint64 * (rank - 1))(*(stride * dtype.itemsize for stride in strides[1:]))
        layout = (c_uint64 * rank)(*sizes), in_bytes, (c_uint32 * rank)(*box), (c_uint32 * rank)(*[1] * rank)
        # These drivers set a bit by which TMA may read beyond a small matrix. CUTLASS and Triton clear it too.
        is_small = sum((size - 1) * stride for size, stride, _ in axes) * dtype.itemsize + 1 < _SMALL_MAP_BYTES
        mask = ~((is_small and self._ask("DriverGetVersion") <= _LAST_DRIVER_WITH_MAP_FAULT) << 21)

        def encode(address: int) -> bytes:
            room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
            words = (c_uint64 * (TENSOR_MAP_BYTES // 8)).from_buffer(room, -ctypes.addressof(room) % TENSOR_MAP_BYTES)
            self.call(
                "TensorMapEncodeTiled", words, _MAP_TYPES.get(dtype, 0), rank, c_void_p(address), *layout,
                0, swizzle, _PROMOTE_128_BYTES, 0,
            )  # fmt: skip
            words[1] &= mask
            return bytes(words)

        return encode


class Hip(Driver):
    prefix, stream_creator = "hip", "StreamCreateWithFlags"

    def explain(self, status: int) -> str:
        describe = self._dll["hipGetErrorString"]
        describe.restype = c_char_p
        return f"{describe(status).decode()} (status {status})"

    def _allow_shared(self, function: c_void_p, size: int, index: int) -> int:
        return self._ask("DeviceGetAttribute", HIP_MAX_SHARED, index)

    def starter(self, function: c_void_p, geometry: Geometry, stream: int, parameters: Any) -> Callable[[], int]:
        sizes = map(c_uint, (*geometry.grid, 1, geometry.threads, 1, 1, geometry.shared_bytes))
        return functools.partial(self._dll.hipModuleLaunchKernel, function, *sizes, c_void_p(stream), parameters, None)


@functools.cache
def driver_for(device: Device) -> Driver:
    """Its calls release the GIL, as a launch waits whenever the device's queue is full."""
    if device.is_nvidia:
        return Cuda(ctypes.CDLL("libcuda.so.1"))
    if (dll := libraries.open_loaded("libamdhip64")) is None:
        raise OSError("torch has not loaded libamdhip64")
    return Hip(dll)
