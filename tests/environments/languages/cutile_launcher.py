"""Runs cuTile's own launcher on CPU tensors, against a driver that only takes notes.

cuTile looks its driver up once, so after `eager` it cannot use a real one in this process.
"""

import ctypes
import functools
import sys
import types
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from unittest import mock

import cuda.tile as ct
import torch
from recording import Seen

from kernship import _native

PDL, CUDA_DEVICE = 6, 2  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION and kDLCUDA
DEVICE_ATTRIBUTES = {75: 9, 76: 0, 97: 232448}  # an sm_90, and its shared memory
SUCCEED = ctypes.cast(ctypes.CDLL(None).sched_yield, c_void_p).value  # also while Python exits


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("gap", c_int), ("value", c_int * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(Attribute)),
        ("count", c_uint),
    )


class Driver:
    def __init__(self):
        self.launches, self.loaded = [], []
        handle, number = POINTER(c_void_p), POINTER(c_int)
        functions = {
            "cuGetProcAddress": (self.find, c_char_p, handle),
            "cuDriverGetVersion": (lambda out: 13050, number),
            "cuDeviceGet": (lambda out: 0, number),
            "cuDeviceGetCount": (lambda out: 1, number),
            "cuDeviceGetAttribute": (lambda out, key: DEVICE_ATTRIBUTES[key], number, c_int),
            "cuCtxGetDevice": (lambda out: 0, number),
            "cuCtxGetCurrent": (lambda out: 1, handle),
            "cuStreamGetCtx": (lambda stream, out: 1, c_void_p, handle),
            "cuKernelGetAttribute": (lambda out: 0, number),
            "cuPointerGetAttribute": (lambda out, key: int(key == 1), number, c_int),
            "cuLibraryLoadData": (lambda out: len(self.loaded), handle),
            "cuLibraryGetKernel": (lambda out, library: library, handle, c_void_p),
            "cuLaunchKernelEx": (self.launch, POINTER(Config), c_void_p, handle),
        }
        self.functions = {name: self.export(*rest) for name, rest in functions.items()}

    @staticmethod
    def export(function, *kinds):
        """What `function` returns goes to its first pointer to a number or a handle."""

        def call(*args):
            if (result := function(*args)) is not None:
                next(a for a in args if hasattr(a, "contents"))[0] = result
            return 0

        return CFUNCTYPE(c_int, *kinds)(call)

    def find(self, name, out):
        return ctypes.cast(self.functions.get(name.decode(), SUCCEED), c_void_p).value

    def launch(self, pointer, kernel, params):
        config, (cubin, entry, *_) = pointer[0], self.loaded[kernel - 1]
        attributes = {a.id: a.value[0] for a in config.attributes[: config.count]}
        pdl, widths = bool(attributes.pop(PDL, 0)), _native.param_bytes(cubin, entry)
        values = [ctypes.string_at(params[i], width) for i, width in enumerate(widths)]
        shape = (tuple(config.grid), tuple(config.block), (1, 1, 1), config.shared_bytes)
        self.launches.append((Seen(entry, *shape, pdl, False, values, cubin), attributes))


@functools.cache
def driver():
    made, loader = Driver(), types.ModuleType("cuda.tile._load_libcuda")
    loader.cuGetProcAddress_v2_ptrptr = ctypes.addressof(made.functions["cuGetProcAddress"])
    sys.modules[loader.__name__] = loader
    return made


def as_if_on_gpu(tensor, to_dlpack=torch._C._to_dlpack):
    capsule = to_dlpack(tensor)
    get = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)
    described = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    c_int.from_address(described + 8).value = CUDA_DEVICE
    return capsule


def eager(wrapper, *inputs):
    """The result of a call, and its launches."""
    notes, plain = driver(), ct.kernel._compile

    def compiled(*args):
        notes.loaded.append(plain(*args))
        return notes.loaded[-1]

    notes.launches = []
    with (
        mock.patch.object(ct.kernel, "_compile", compiled),
        mock.patch.object(torch._C, "_to_dlpack", as_if_on_gpu),
        mock.patch.object(torch.cuda, "current_stream", lambda *_: 0),
    ):
        result = wrapper(*inputs)
    assert not any(others for _, others in notes.launches), "a launch attribute is not compared"
    return result, [seen for seen, _ in notes.launches]
