"""A compiled module's host code and cubin, as plain data."""

import functools
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import refusal
from ..launches import Kernel
from .datatypes import Type, parse

_FATBIN, _ELF = b"\x50\xed\x55\xba", b"\x7fELF"
# The runtime sets the first two itself, and the third is only a hint.
_KERNEL_ATTRIBUTES = {
    "max_dynamic_shared_size_bytes",
    "non_portable_cluster_size_allowed",
    "preferred_shared_memory_carveout",
}


@dataclass(frozen=True, eq=False)
class Value:
    """A block's argument or an instruction's result."""

    type_text: str

    @property
    def type(self) -> Type:
        return parse(self.type_text)


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    operands: tuple[Value, ...]
    result: Value | None
    attributes: Mapping[str, Any]
    successors: tuple[int, ...]


@dataclass(frozen=True)
class Block:
    arguments: tuple[Value, ...]
    instructions: tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Function:
    blocks: tuple[Block, ...]
    alignments: tuple[int, ...]  # that its pointer parameters are declared to have

    @property
    def parameters(self) -> tuple[Value, ...]:
        return self.blocks[0].arguments

    @functools.cached_property
    def makers(self) -> dict[Value, Instruction]:
        return {i.result: i for block in self.blocks for i in block.instructions if i.result}


@dataclass(eq=False)
class CuteProgram:
    host: str  # the symbol of the @cute.jit function
    functions: dict[str, Function]
    constants: dict[str, bytes]
    handles: dict[str, frozenset[str]]  # each kernel's global, with the attributes set on it
    ptx: str = ""
    _kernels: dict[str, Kernel] = field(default_factory=dict)

    @property
    def ffi_entry(self) -> str | None:
        """The function that checks TVM-FFI's arguments and calls the host function."""
        return name if (name := f"__tvm_ffi_{self.host}") in self.functions else None

    @functools.cached_property
    def _binary(self) -> tuple[str, int, bytes] | None:
        images = [(k, v) for k, v in self.constants.items() if k.endswith("_binary")]
        if not images:
            return None
        (name, image), *others = images
        if not others and image.startswith(_FATBIN):
            kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", image, 16)
            cubin = image[16 + header :]
            if kind == 2 and len(cubin) - size in (0, 1) and cubin.startswith(_ELF):
                return name.removesuffix("binary"), arch, cubin[:size]
        raise refusal("this function was not compiled to a single, uncompressed cubin")

    @property
    def arch(self) -> int | None:
        """None if it has no kernels."""
        return self._binary and self._binary[1]

    def kernel(self, handle: str) -> Kernel:
        if handle not in self._kernels:
            if self._binary is None:
                raise refusal("this function launches a kernel whose cubin it does not hold")
            prefix, arch, cubin = self._binary
            entry = handle.removeprefix(prefix)
            name = re.split(r"_(?:tensor|ptr|Copy|Tiled|_|\d+$)", entry, maxsplit=1)[0]
            name = name.removeprefix("kernel_").removeprefix("cutlass_")[:60]
            if unknown := self.handles[handle] - _KERNEL_ATTRIBUTES:
                raise refusal(f"an op cannot set {min(unknown)} on the kernel {name}")
            self._kernels[handle] = Kernel(name, entry, arch, cubin, self.ptx)
        return self._kernels[handle]
