"""Runs TVM's and TileLang's own launchers on host memory, and holds ops to what they launch.

They run in a child process, in which a library that forwards to this module precedes CUDA's.
"""

import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

import torch
from recording import EXAMPLES, Recording, Seen

import kernship as ks
from kernship import _native, emulation

CALLS = """cuCtxGetCurrent cuCtxGetDevice cuCtxSetCurrent cuDeviceGetName cuFuncSetAttribute
cuGetErrorName cuGetErrorString cuLaunchCooperativeKernel cuLaunchKernel cuLaunchKernelEx
cuModuleGetFunction cuModuleLoadData cuModuleUnload cuTensorMapEncodeTiled cudaGetDevice
cudaGetLastError cudaPeekAtLastError cudaSetDevice cudaFree""".split()  # noqa: SIM905
ARGUMENTS = 12  # all of them integers or pointers
COOPERATIVE, CLUSTER, PDL = 2, 4, 6


def run_script(script, folder):
    """Returns the lines that it printed."""
    names = [f"a{i}" for i in range(ARGUMENTS)]
    declared = ", ".join(f"long {name}" for name in names)
    source = "int (*forward)(int, long*);\n" + "".join(
        f"int {call}({declared}) {{ long all[] = {{{', '.join(names)}}};"
        f" return forward ? forward({index}, all) : 0; }}\n"
        for index, call in enumerate(CALLS)
    )
    library = folder / "libcuda.so.1"
    build = ["gcc", "-xc", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
    subprocess.run(build, input=source, text=True, check=True)
    paths = (Path(__file__).parent, Path(__file__).parents[1], EXAMPLES)
    settings = {"LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    settings["KERNSHIP_GRAPHS"] = "0"  # as in the fixture `recording.driver`
    done = subprocess.run(
        [sys.executable, script],
        env=os.environ | settings | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def read(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def write(address, layout, *values):
    ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))


def narrow(*values):
    return tuple(value & 0xFFFFFFFF for value in values)


class StandIn:
    def __init__(self):
        self.entries, self.cubins, self.launches = [], {}, []
        kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_long))
        self._forward = kind(self._call)
        self._slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "forward")

    def __enter__(self):
        self._slot.value, self.launches = ctypes.cast(self._forward, ctypes.c_void_p).value, []
        return self

    def __exit__(self, *_):
        self._slot.value = None

    def _call(self, index, arguments):
        getattr(self, CALLS[index], lambda *_: None)(*arguments[:ARGUMENTS])
        return 0

    def cudaGetDevice(self, out, *_):
        write(out, "i", 0)

    cuCtxGetDevice = cudaGetDevice

    def cuModuleLoadData(self, out, *_):
        write(out, "Q", 1)

    cuCtxGetCurrent = cuModuleLoadData

    def cuModuleGetFunction(self, out, module, name, *_):
        self.entries.append(ctypes.string_at(name).decode())
        write(out, "Q", len(self.entries))

    def cuTensorMapEncodeTiled(self, out, dtype, rank, base, sizes, strides, box, steps, *modes):
        """In the emulated driver's encoding."""
        dtype, rank, *modes = narrow(dtype, rank, *modes)
        lists = ((sizes, "Q", 5), (strides, "Q", 4), (box, "I", 5), (steps, "I", 5))
        sizes, strides, box, steps = (
            [*read(at, f"{rank - 5 + most}{kind}"), *[0] * (5 - rank)] for at, kind, most in lists
        )
        write(out, "<Q5Q4Q5II5B5B14x", base, *sizes, *strides, *box, rank, *steps, dtype, *modes)

    def _note(self, function, numbers, params, cluster=(1, 1, 1), pdl=False, cooperative=False):
        entry = self.entries[function - 1]
        widths = _native.param_bytes(self.cubins[entry], entry)
        places = read(params, f"{len(widths)}Q")
        values = [*map(ctypes.string_at, places, widths)]
        grid, block, shared = numbers[:3], numbers[3:6], numbers[6]
        self.launches.append(
            Seen(entry, grid, block, cluster, shared, pdl, cooperative, values, self.cubins[entry])
        )

    def cuLaunchKernel(self, function, *rest):
        self._note(function, narrow(*rest[:7]), rest[8])

    def cuLaunchCooperativeKernel(self, function, *rest):
        self._note(function, narrow(*rest[:7]), rest[8], cooperative=True)

    def cuLaunchKernelEx(self, config, function, params, *_):
        *numbers, _, first, count = read(config, "7IQQI")
        found = {a[0]: a[1:] for a in (read(first + 72 * i, "I4x3I") for i in range(count))}
        cluster = found.get(CLUSTER, (1, 1, 1))
        self._note(function, tuple(numbers), params, cluster, PDL in found, COOPERATIVE in found)


def on_gpu(value):
    """A tensor of TVM's that says its host memory is a GPU's."""
    import tvm_ffi

    if not isinstance(value, torch.Tensor):
        return value
    capsule, pointer = torch.utils.dlpack.to_dlpack(value), ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_char_p)
    write(pointer(capsule, b"dltensor") + 8, "ii", 2, 0)
    return tvm_ffi.from_dlpack(capsule)


def compare(name, eager, op, calls, view=lambda *a: a, adjust=lambda seen: None):
    """Each call must launch the same through the op, or be refused by both.

    `view` stands for what the op's wrapper does to the arguments.
    """
    recording, stand_in, counts = Recording(None), StandIn(), {"same": 0, "refused": 0}
    emulation.handle_launch = recording.handle
    stand_in.cubins = {b.entry: b.cubin for b in recording.learn(op)._data.binaries}
    for arguments in calls:
        with ks.emulate():
            try:
                mine = recording.of(op, *arguments)[1]
            except ks.Error as error:
                mine = error
        with stand_in:
            try:
                eager(*map(on_gpu, view(*arguments)))
                theirs = stand_in.launches
            except (RuntimeError, TypeError, ValueError) as error:
                theirs = error
        if isinstance(mine, Exception) and isinstance(theirs, Exception):
            counts["refused"] += 1
            continue
        for seen in theirs if isinstance(theirs, list) else ():
            adjust(seen)
        assert mine, name
        assert mine == theirs, f"{name}:\n{mine}\n{theirs}"
        counts["same"] += 1
    print(f"{name}: {counts['same']} same, {counts['refused']} refused")
