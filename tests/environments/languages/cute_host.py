"""Runs a wrapper eagerly, through CuTe DSL's own compiled host code, and notes its launches."""

import contextlib
import ctypes
import dataclasses
import struct
import subprocess
from pathlib import Path

import pytest
import torch
import tvm_ffi
from cutlass.cute import runtime
from cutlass.cutlass_dsl import CuTeDSL, cuda_jit_executor, tvm_ffi_provider
from recording import Seen

import kernship as ks
from kernship import _native

_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


class OnGpu:
    """A CPU tensor that tells DLPack otherwise."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **_):
        capsule = torch.utils.dlpack.to_dlpack(self.tensor)
        ctypes.c_int32.from_address(_contents(capsule, b"dltensor") + 8).value = 2
        return capsule


class Host:
    def __init__(self, folder):
        self.path, self.launches = folder / "libcute_runtime.so", []
        source = Path(__file__).with_name("cute_runtime.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", self.path, source], check=True)
        self._library = ctypes.CDLL(self.path)
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(self._launch)
        hook = ctypes.c_void_p.in_dll(self._library, "on_launch")
        hook.value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _launch(self, config, kernel, parameters):
        *extents, shared, _, attributes, count = read("<6IQQQI", config)
        found = {
            which: rest
            for i in range(count)
            for which, *rest in [read("<I4x3I", attributes + 72 * i)]
        }
        assert set(found) <= {2, 4, 6}
        (image,), entry = read("<Q", kernel), ctypes.string_at(kernel + 8).decode()
        header, size = read("<IQ", image + 20)
        cubin = ctypes.string_at(image + 16 + header, size)
        widths = _native.param_bytes(cubin, entry)
        params = [*map(ctypes.string_at, read(f"<{len(widths)}Q", parameters), widths)]
        shape = (tuple(extents[:3]), tuple(extents[3:]), tuple(found.get(4, (1, 1, 1))), shared)
        self.launches.append(
            Seen(entry, *shape, bool(found[6][0]), bool(found[2][0]), params, cubin)
        )
        return 0

    @contextlib.contextmanager
    def installed(self):
        """Whatever is compiled meanwhile is linked to the stand-in."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(CuTeDSL._get_dsl().envar, "shared_libs", str(self.path))
            patch.setattr(CuTeDSL._get_dsl().envar, "disable_file_caching", True)
            patch.setattr(cuda_jit_executor.CudaDialectJitCompiledFunction, "num_devices", 1)
            patch.setattr(cuda_jit_executor.CudaDialectJitModule, "unload", lambda _: None)
            yield self

    def of(self, wrapper, *inputs):
        """The result of an eager call on what passes for an sm_90, and its launches."""

        def disguised(value):
            if isinstance(value, tuple | list):
                return tuple(map(disguised, value))
            return tvm_ffi.from_dlpack(OnGpu(value)) if isinstance(value, torch.Tensor) else value

        def make(handle, tensor, *args, **kwargs):
            plain_make(handle, OnGpu(tensor), *args, **kwargs)

        def call(compiled, *args, **kwargs):
            return plain_call(compiled, *disguised(args), **kwargs)

        kind = tvm_ffi_provider.TVMFFIJitCompiledFunctionWithKwargs
        plain_make, plain_call, self.launches = runtime._Tensor.__init__, kind.__call__, []
        with pytest.MonkeyPatch.context() as patch, ks.target("sm_90"):
            patch.setattr(CuTeDSL._get_dsl().envar, "_arch", "sm_90a")
            patch.setattr(runtime._Tensor, "__init__", make)
            patch.setattr(kind, "__call__", call)
            return wrapper(*inputs), self.launches


def masks(ops):
    """For each kernel and parameter, which bytes the op sets."""
    found = {}
    for op in ops:
        steps = (step for variant in op._data.variants for step in variant.steps)
        for launch in (each for step in steps for each in step.alternatives):
            params = found[op._data.binaries[launch.binary].entry] = []
            for param in launch.params:
                if param.member_at >= 0:
                    params[-1][param.member_at : param.member_at + param.bytes] = [1] * param.bytes
                else:
                    params.append([param.kind != _native.ParamKind.Struct] * param.bytes)
    return found


def assert_alike(ours, theirs, *ops):
    """The DSL leaves padding and the second half of a TMA descriptor unset, and an op zero."""
    assert len(ours) == len(theirs) > 0
    for mine, other in zip(ours, theirs, strict=True):
        expected = []
        for data, mask in zip(other.params, masks(ops)[other.entry], strict=True):
            assert mask.count(0) < 8 or mask == [1] * 64 + [0] * 64
            expected.append(bytes(byte * kept for byte, kept in zip(data, mask, strict=True)))
        assert mine == dataclasses.replace(other, params=expected)
