"""Builds the host and the plugin, and calls them."""

import ast
import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import operator
import os
import subprocess
import weakref
from pathlib import Path

import pytest
import torch

from kernship.support.installation import LIB_DIR
from kernship.tensorrt import headers, plugin

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "tensorrt-tests"
# By nvinfer1::DataType.
DTYPES = [
    *(torch.float32, torch.float16, torch.int8, torch.int32, torch.bool, torch.uint8),
    *(torch.float8_e4m3fn, torch.bfloat16, torch.int64),
]
INT32_FIELD, CHAR_FIELD = 5, 6
# By nvinfer1::DimensionOperation.
_OPERATIONS = [
    *(operator.add, operator.mul, max, min, operator.sub, operator.eq, operator.lt),
    *(operator.floordiv, lambda a, b: -(-a // b)),
]

loggers = []  # the last one hears the plugin


class RefusedError(Exception):
    """A call failed in a way that TensorRT would report."""


@functools.cache
def include_dir():
    if named := os.environ.get("TENSORRT_INCLUDE_DIR"):
        return Path(named).absolute()
    return Path(importlib.util.find_spec("kernel_lens").origin).parent / "include" / "tensorrt"


def release():
    return headers.release_of(include_dir())


@functools.cache
def built():
    """The host, and the folder of the plugin as kernship builds it. Workers share one build."""
    sources = sorted(HERE.glob("*.[ch]pp"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    folder = BUILD / str(release())
    host = folder / f"host-{digest}.so"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not host.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", "-Wno-deprecated-declarations"]
            flags += ["-I", LIB_DIR / "tensorrt", "-isystem", include_dir()]
            units = [path for path in sources if path.suffix == ".cpp"]
            subprocess.run(["g++", *flags, *units, "-ldl", "-o", folder / "partial"], check=True)
            (folder / "partial").replace(host)
        patch.setenv("KERNSHIP_CACHE_DIR", str(folder))
        patch.setenv("TENSORRT_INCLUDE_DIR", str(include_dir()))
        patch.setattr(plugin, "release", release)
        return ctypes.CDLL(str(host)), plugin.libraries()


def call(name, *arguments):
    function = getattr(built()[0], f"host_{name}")
    function.restype = ctypes.c_char_p
    result = ast.literal_eval(function(*arguments).decode())
    if isinstance(result, dict):
        assert "violation" not in result, result["violation"].decode()
        raise RefusedError(result["refusal"].decode())
    return result


@ctypes.CFUNCTYPE(None, ctypes.c_int32, ctypes.c_char_p)
def _log(severity, message):
    loggers[-1](severity, message.decode())


def load_library(path):
    return call("load", os.fsencode(path), _log)


def field_names(key):
    names = call("field_names", key.encode())
    return names and [name.decode() for name in names]


def _array(kind, items):
    items = [*items]
    return (kind * len(items))(*items)


def _described(tensors):
    """From pairs of a dtype and a shape."""
    rows = ([DTYPES.index(t), len(s), *s, *[-7] * (8 - len(s))] for t, s in tensors)
    return _array(ctypes.c_int64, (number for row in rows for number in row))


def extents(steps, results, shapes):
    """Evaluates what `Plugin.outputs` recorded, at the given shapes of the inputs."""
    values = []
    for kind, a, b in steps:
        leaf = a if kind == -1 else shapes[a][b] if kind == -2 else None
        values.append(leaf if kind < 0 else int(_OPERATIONS[kind](values[a], values[b])))
    return [tuple(values[step] for step in result) for result in results]


class Plugin:
    def __init__(self, handle):
        self._handle, self._last = ctypes.c_void_p(handle), None
        weakref.finalize(self, call, "destroy", self._handle)

    @classmethod
    def create(cls, key, fields, stored=False):
        """A field is a name, a type and bytes."""
        names, types, data = zip(*fields, strict=True) if fields else ((), (), ())
        strings = [_array(ctypes.c_char_p, column) for column in (names, data)]
        numbers = [_array(ctypes.c_int64, column) for column in (types, map(len, data))]
        columns = (strings[0], numbers[0], strings[1], numbers[1])
        return cls(call("create", key.encode(), stored, len(fields), *columns))

    def outputs(self, inputs):
        types, steps, results = call("outputs", self._handle, _described(inputs), len(inputs))
        return [DTYPES[code] for code in types], steps, results

    def configure(self, points, inputs):
        return call("configure", self._handle, *map(_described, points), len(points[0]), inputs)

    def serialize(self):
        return call("serialize", self._handle)

    def attach(self, tactic):
        return Plugin(call("attach", self._handle, tactic))

    def enqueue(self, inputs, outputs, workspace, stream):
        """An empty tensor is given as a null pointer."""
        tensors = (*inputs, *outputs)
        shapes = [(t.dtype, tuple(t.shape)) for t in tensors]
        addresses = [t.data_ptr() if t.numel() else None for t in tensors]
        last, self._last = self._last, None
        call(
            "enqueue",
            *(self._handle, _described(shapes), len(tensors), len(inputs)),
            (shapes, addresses) != last,
            _array(ctypes.c_void_p, addresses),
            ctypes.c_void_p(workspace.data_ptr() if workspace.numel() else None),
            ctypes.c_void_p(stream),
        )
        self._last = (shapes, addresses)
