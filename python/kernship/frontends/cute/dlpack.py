"""A DLPack tensor that claims to be on a GPU and has no memory, for the compiler to type."""

import ctypes
import functools

import torch

from ...ir.dtypes import dtype_code

type Ints = tuple[int, ...]

CUDA = 2
NOWHERE = 1 << 40  # aligned to anything, and never read


class _Managed(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset_context_deleter", ctypes.c_uint64 * 3),
    )


_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _StandIn:
    def __init__(self, dtype: torch.dtype, sizes: Ints, strides: Ints) -> None:
        array = ctypes.c_int64 * max(len(sizes), 1)
        self._managed = _Managed(
            NOWHERE, (CUDA, 0), len(sizes), *dtype_code(dtype), 1, array(*sizes), array(*strides)
        )

    def __dlpack__(self, stream: object = None) -> object:
        return _capsule(ctypes.addressof(self._managed), b"dltensor", None)


# Never freed: it has no deleter, so nothing tells when the DSL has let go of it.
stand_in = functools.cache(_StandIn)
