"""A Python function as a built-in one, through Python's C interface.

Programs can tell the two apart. In a class's body only a Python function becomes a method, and `torch.fx` looks up
the signature of a built-in in another way.
"""

import ctypes
import types
from collections.abc import Callable
from typing import Any

_ARGUMENTS_AND_KEYWORDS = 1 | 2  # METH_VARARGS and METH_KEYWORDS


class _Definition(ctypes.Structure):
    """`PyMethodDef`, which is part of the stable interface."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def as_builtin(function: Callable[..., Any], like: Callable[..., Any]) -> Any:
    """It has the name, the module and the documentation of `like`, and is pickled by that name."""
    # Such a built-in runs code(owner, arguments, keywords), and `PyObject_Call` takes just those. Unless the owner is
    # a module, the result counts as its method.
    owner = type("Owner", (types.ModuleType,), {"__call__": staticmethod(function)})(like.__module__)
    code = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p)
    definition = _Definition(like.__name__.encode(), code, _ARGUMENTS_AND_KEYWORDS, (like.__doc__ or "").encode())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # Python reads it to the very end.
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_Definition), ctypes.py_object, ctypes.py_object)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(definition, owner, like.__module__)
