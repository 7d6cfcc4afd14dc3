"""One call of a compiled function: answers its calls of the CUDA runtime, and records launches."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...errors import refusal
from ...support.archs import ARCHS
from .. import launches
from . import addresses, reals
from .datatypes import I32, POINTER, Type, parse
from .facts import CuteFacts
from .machine import Machine
from .memory import Foreign, Frame, Location, MemorySlot, Shifted, Symbol
from .program import CuteProgram

_CONFIG = parse("struct<(array<3 x i32>, array<3 x i32>, i64, ptr, ptr, i32)>")
_ATTRIBUTE_BYTES, _ATTRIBUTE_VALUE = 72, 8
_COOPERATIVE, _CLUSTER, _PDL = 2, 4, 6
_OTHER_ATTRIBUTES = {
    7: "a programmatic event",
    11: "a preferred cluster size (fallback_cluster)",
    12: "a launch completion event",
}
_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
_INTEGERS = {1: torch.bool, 8: torch.int8, 16: torch.int16, 32: torch.int32, 64: torch.int64}
# On one device and one stream, with the module loaded by the runtime, these have nothing to do.
_IDLE = {"TVMFFIEnvGetStream", "cuda_dialect_init_library_once"}

type _Members = dict[int, tuple[Type, Any]]


class Execution:
    def __init__(
        self, program: CuteProgram, facts: CuteFacts, check: Callable[[Sequence[Any]], None]
    ) -> None:
        """`check` is shown the arguments that reach the host function."""
        self._program, self._facts, self._check = program, facts, check
        self._machine = Machine(program, facts, self._call)
        self._pending: list[tuple[launches.Kernel, list[_Members], dict[str, Any]]] = []
        self._streams: set[object] = set()

    def run(self, name: str, arguments: list[Any]) -> None:
        """Launches are recorded last, since later code may assume more about their pointers."""
        if status := self._call(name, arguments):
            raise ValueError(f"the host function fails with CUDA error {status}")
        if len(self._streams) > 1:
            raise refusal("the host function launches on several streams, and an op runs on one")
        self._guard_bases()
        for kernel, parameters, options in self._pending:
            packed = map(_argument, parameters, kernel.widths)
            named = [(f"arg{index}", argument) for index, argument in enumerate(packed)]
            launches.record(self._facts.recorder, launches.Launch(kernel, named, **options))

    def _guard_bases(self) -> None:
        """A launch guards its own pointers. These are the ones that they were derived from."""
        cells = (cell for _, params, _ in self._pending for p in params for cell in p.values())
        passed = [value for _, value in cells if isinstance(value, Location)]
        for place in passed:
            base = place.parent
            while base is not None:
                if base not in passed and base.alignment > base.tensor.dtype.itemsize:
                    self._facts.require(
                        addresses.remainder(base, base.alignment) == 0,
                        f"the host function assumes an alignment of {base.alignment} bytes",
                    )
                base = base.parent

    def _call(self, name: str, arguments: list[Any]) -> Any:
        if name.startswith("__tvm_ffi__set_error_from_parts"):
            raise ValueError("".join(map(self._text, arguments[2:])))
        if name == self._program.host:
            self._check(arguments)
        if name in self._program.functions:
            alignments = self._program.functions[name].alignments
            for argument, alignment in zip(arguments, alignments, strict=False):
                if isinstance(argument, Location):
                    argument.assume_aligned(alignment)
            return self._machine.run(name, arguments)
        match name:
            case "_cudaLaunchKernelEx":
                self._launch(*arguments)
            case "_cudaGetDevice":
                arguments[0].store(I32, 0)
            case "_cudaDeviceGetAttribute":
                arguments[0].store(I32, self._device_attribute(arguments[1]))
            case "TVMFFIErrorSetRaisedFromCStr":
                raise ValueError(self._text(arguments[1]))
            case "printf":
                text = self._text(arguments[0]).strip()
                if text.startswith("Error: "):  # the DSL's own checks of shared memory
                    raise ValueError(re.sub(r" '@\S+'| Allocated:.*", "", text[7:]))
                raise refusal("the host function prints, which an op cannot do")
            case _ if name not in _IDLE:
                raise refusal(f"the host function calls {name.lstrip('_')}, which an op cannot do")
        return 0

    def _text(self, pointer: Any) -> str:
        data = self._program.constants.get(pointer.name) if isinstance(pointer, Symbol) else None
        return (data or b"").rstrip(b"\0").decode(errors="replace")

    def _device_attribute(self, attribute: int) -> int:
        recorder = self._facts.recorder
        arch = recorder.target_arch()
        if attribute == 16:
            return recorder.multiprocessors()
        known = {10: 32, 75: arch // 10, 76: arch % 10, 97: ARCHS[arch].shared_bytes}
        if attribute not in known:
            raise refusal(f"the device attribute {attribute} is not known during capture")
        return known[attribute]

    def _launch(self, config: MemorySlot, handle: Symbol, table: MemorySlot) -> None:
        kernel = self._program.kernel(handle.name)
        grid, block, shared, stream, attributes, count = config.load(_CONFIG)
        self._streams.add(stream)
        options = {"grid": grid, "block": block, "shared_bytes": shared}
        for index in range(count):
            attribute = attributes.moved(index * _ATTRIBUTE_BYTES)
            which, value = attribute.load(I32), attribute.moved(_ATTRIBUTE_VALUE)
            if which == _CLUSTER:
                options["cluster"] = value.load(parse("array<3 x i32>"))
            elif which in (_COOPERATIVE, _PDL):
                flag = self._facts.branch(value.load(I32) != 0)
                options["pdl" if which == _PDL else "cooperative"] = flag
            else:
                what = _OTHER_ATTRIBUTES.get(which, f"the launch attribute {which}")
                raise refusal(f"{kernel.name} is launched with {what}, which an op cannot hold")
        frames: list[Frame] = [
            table.moved(at).load(POINTER).frame for at in sorted(table.frame.cells)
        ]
        if (widths := [frame.size for frame in frames]) != kernel.widths:
            raise refusal(
                f"the launch of {kernel.name} has parameters of {widths} bytes, "
                f"and its cubin takes {kernel.widths}"
            )
        self._pending.append((kernel, [dict(frame.cells) for frame in frames], options))


def _argument(cells: _Members, width: int) -> launches.Argument:
    if 0 in cells and cells[0][0].size == width:
        return _member(*cells[0])
    return launches.Struct(width, {at: _member(*cell) for at, cell in cells.items()})


def _member(kind: Type, value: Any) -> launches.Address | launches.Number | None:
    if isinstance(value, Location):
        return launches.Address(value.tensor, value.alignment, value.offset)
    if isinstance(value, Foreign | MemorySlot | Symbol | Shifted):
        raise refusal("a kernel is given an address that is not a tensor's, which would be frozen")
    if kind.name == "ptr":
        return None
    if kind.name == "bf16":
        value = reals.rounded(float(value), kind)
    return launches.Number(value, _DTYPES.get(kind.name) or _INTEGERS[kind.bits])
