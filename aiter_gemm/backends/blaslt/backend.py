"""A BLASLt library as a back end."""

import functools
import threading

import torch

from ...core.backend import Backend, bad_parameters
from ...core.call import Call, Plan
from ...core.device import Device
from ...core.elements import FP8
from ...core.errors import Declined
from ...core.libraries import open_loaded
from ...core.problem import Solution
from ...core.scratch import WORKSPACE_BYTES
from ..plans import launching_plan
from .library import Library, Product
from .vendors import Vendor

_SUGGESTIONS = 32
_opening = threading.Lock()


@functools.cache
def _open(vendor: type[Vendor]) -> Library | str:
    """The library, or why it cannot be used."""
    dll = open_loaded(vendor.stem)
    if dll is None:
        return f"torch has not loaded {vendor.stem}"
    try:
        return Library(vendor(), dll)
    except AttributeError as missing_symbol:
        return str(missing_symbol)


class BlasLt(Backend):
    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor
        self.name = vendor.name

    def _library(self) -> Library | str:
        with _opening:
            return _open(type(self.vendor))

    def version(self, device: Device) -> str:
        library = self._library()
        return f"no {self.name}" if isinstance(library, str) else f"{self.name}-{self.vendor.version(library)}"

    def invalid(self, solution: Solution) -> str | None:
        if solution.kernel != "default":
            return f"{self.name} has no kernel {solution.kernel!r}"
        return bad_parameters(solution, self.vendor.parameters)

    def declines(self, call: Call) -> str | None:
        problem, name = call.problem, self.name
        is_fp8 = problem.dtype in FP8
        if not self.vendor.runs_on(call.device):
            return f"{name} does not run on {call.device.arch}"
        if isinstance(library := self._library(), str):
            return library
        if call.x.dtype not in self.vendor.types or problem.outdtype in FP8:
            return f"{name} is not used for {problem.dtype} to {problem.outdtype}"
        if not is_fp8 and problem.outdtype not in (problem.dtype, "fp32"):
            return f"{name} does not round {problem.dtype} products to {problem.outdtype}"
        if call.scale_c or (not is_fp8 and any(call.scales)):
            return f"{name} takes only scale_a and scale_b, and those only for fp8"
        bias_dtype = torch.bfloat16 if is_fp8 and problem.outdtype == "fp32" else call.y.dtype
        if call.bias and (call.bias.dtype, call.bias.strides) != (bias_dtype, (1,)):
            return f"{name} needs a contiguous bias of {bias_dtype} here"
        if not (call.has_aligned_matrices and all(each.aligned for each in (call.bias, *call.scales) if each)):
            return f"{name} needs row-major tensors whose rows start on 16 bytes"
        if not call.fits_blas:
            return f"{name} needs sizes below 2**31 and strides of at most 2**24"
        return None

    def candidates(self, call: Call) -> list[Solution]:
        return self._suggested(call, _SUGGESTIONS)

    def default(self, call: Call) -> Solution:
        suggested = self._suggested(call, 1)
        if not suggested:
            raise Declined(f"{self.name} has no algorithm for this call")
        return suggested[0]

    def prepare(self, call: Call, solution: Solution) -> Plan:
        with torch.cuda.device(call.place):
            product = self._product(call)
            algorithm, workspace_bytes = self.vendor.restore(product, dict(solution.params))
        if workspace_bytes > WORKSPACE_BYTES:
            raise Declined(f"the algorithm needs a workspace of {workspace_bytes} bytes")
        return launching_plan(self.name, call, product.launcher(algorithm, workspace_bytes), workspace_bytes)

    def _product(self, call: Call) -> Product:
        library = self._library()
        if isinstance(library, str):
            raise Declined(library)
        return Product(library, call)

    def _suggested(self, call: Call, wanted: int) -> list[Solution]:
        with torch.cuda.device(call.place):
            product = self._product(call)
            named = [self.vendor.name_algorithm(product.library, each) for each in product.suggestions(wanted)]
        return list(dict.fromkeys(Solution.of(self.name, "default", **params) for params in named))
