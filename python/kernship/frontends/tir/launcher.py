"""Runs a program's launcher on a trace's tensors. Its checks become the launches' assumptions."""

import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import refusal
from ...ir.dtypes import dtype_code
from .. import launches
from ..cuda.arguments import Mapped
from ..recorder import Recorder
from . import calls
from .calls import TirDescriptor, TirPointer
from .expressions import Evaluator, Real, torch_dtype
from .nodes import NOTHING, TirNode, TirParameter
from .program import TirProgram

# TVM's numbers for the fields of a DLTensor and of a packed argument, and for an argument's type.
_DATA, _SHAPE, _STRIDES, _RANK, _CODE, _BITS, _LANES, _OFFSET, _DEVICE, _DEVICE_TYPE = range(1, 11)
_TYPE_INDEX, _CONTENT, _ELEMENT = 13, 15, 17
_NONE, _INT, _BOOL, _FLOAT, _OPAQUE, _DLTENSOR = 0, 1, 2, 3, 4, 7
_CUDA = 2
_HINTS = ("__tvm_set_device", "__tvm_cuda_stream_reset_access_policy_window")


@dataclass(frozen=True)
class _Packed:
    type_index: int
    content: Any


class _Returned(Exception):
    pass


def run(recorder: Recorder, program: TirProgram, arguments: Sequence[Any]) -> None:
    if len(arguments) != len(program.parameters):
        names = ", ".join(parameter.name for parameter in program.parameters)
        raise refusal(
            f"{program.name} takes {len(program.parameters)} arguments ({names}), "
            f"got {len(arguments)}"
        )
    launcher = _Launcher(recorder, program)
    packed = [*map(_packed, program.parameters, arguments)]
    for parameter, value in zip(program.packed, (None, packed, len(packed), None), strict=True):
        launcher.variables[parameter.variable.value] = value
    try:
        launcher.execute(program.body)
    except _Returned:
        pass
    except Exception:
        # A real launcher would have stopped at the check, before it met a missing dimension.
        for holds, wording in launcher.assumed:
            if holds is False:
                raise refusal(f"{program.name}: it assumes that {wording}") from None
        raise


def _packed(parameter: TirParameter, value: Any) -> _Packed:
    if value is None:
        return _Packed(_NONE, None)
    if isinstance(value, torch.Tensor):
        if parameter.shape is None and parameter.dtype == "handle":
            return _Packed(_OPAQUE, TirPointer(value))
        return _Packed(_DLTENSOR, value)
    if isinstance(value, Mapped):
        return _Packed(_OPAQUE, calls.described(value))
    if isinstance(value, bool | torch.SymBool):
        return _Packed(_BOOL, value)
    if isinstance(value, numbers.Integral | torch.SymInt) and parameter.dtype != "handle":
        return _Packed(_INT, value if isinstance(value, torch.SymInt) else int(value))
    if isinstance(value, numbers.Real | torch.SymFloat) and parameter.dtype != "handle":
        return _Packed(_FLOAT, Real(value, torch.float64))
    raise refusal(
        f"{parameter.name} is given as {type(value).__name__}; a captured kernel takes PyTorch "
        "tensors, numbers, None and kernship.tensor_map(...)"
    )


class _Launcher(Evaluator):
    def __init__(self, recorder: Recorder, program: TirProgram) -> None:
        super().__init__()
        self._recorder, self._program = recorder, program

    def execute(self, node: TirNode) -> None:
        operands = node.operands
        match node.kind:
            case "SeqStmt":
                for statement in operands:
                    self.execute(statement)
            case "Bind":
                self.variables[operands[0].value] = self.value(operands[1])
            case "AssertStmt":
                message = re.sub(r"\s*when calling:\s*`[^`]*`|\s(?=\s)", "", node.value)
                self.assume(self.value(operands[0]), f"its launcher will not say: {message}")
            case "IfThenElse" if operands[1].kind == "AssertStmt" and operands[2] is NOTHING:
                if (condition := self.value(operands[0])) is not False:
                    with self.where(condition):
                        self.execute(operands[1])
            case "IfThenElse":
                self.execute(operands[1 if self.value(operands[0]) else 2])
            case "For":
                self._loop(*operands)
            case "AllocBuffer":
                self.variables[operands[0].value] = self._allocate(node)
            case "Store":
                memory, index = self._place(operands[1:])
                memory[index] = self.value(operands[0])
            case "Evaluate":
                self.value(operands[0])
            case _:
                self.value(node)

    def _loop(
        self, variable: TirNode, start: TirNode, extent: TirNode, step: TirNode, body: TirNode
    ) -> None:
        first, stride = self.value(start), 1 if step is NOTHING else int(self.value(step))
        for offset in range(0, int(self.value(extent)), stride):
            self.variables[variable.value] = first + offset
            self.execute(body)

    def _allocate(self, node: TirNode) -> object:
        count = math.prod(map(self.value, node.operands[1:]))
        if node.value == "global":
            return TirPointer(torch.empty(count, dtype=torch_dtype(node.dtype), device="cuda"))
        return [None] * int(count)

    def _place(self, operands: Sequence[TirNode]) -> tuple[list[Any], int]:
        memory = self.value(operands[0])
        if not isinstance(memory, list) or len(operands) != 2:
            raise refusal(
                f"the kernel's launcher reads or writes {operands[0].value[1]} on the host, "
                "which an op cannot"
            )
        return memory, int(self.value(operands[1]))

    def intrinsic(self, node: TirNode) -> Any:
        if node.kind == "Load":
            memory, index = self._place(node.operands)
            return memory[index]
        if node.kind == "Return":
            raise _Returned
        values = [*map(self.value, node.operands)]
        match node.kind, values:
            case "tvm_struct_get", [holder, index, field]:
                return _field(holder, index, field, node.dtype)
            case "isnullptr", [handle]:
                return handle is None
            case "reinterpret" | "buffer_data", [handle] if (
                node.dtype == "handle" and not isinstance(handle, int | torch.SymInt)
            ):
                return handle
            case "reinterpret", [int(0)] if node.dtype == "handle":
                return None
            case "handle_add_byte_offset", [TirPointer(tensor, offset), more]:
                return TirPointer(tensor, offset + more)
            case "tvm_stack_alloca", _:
                return TirDescriptor()
            case "tensormap_encode_tiled", _:
                return calls.encode_with_attributes(values, node.value)
            case "call_ffi_kernel", [name, *rest]:
                return self._launch(name, rest, [*map(str, node.value["launch_params"])])
            case "tvm_call_packed", [name, *rest]:
                return self._call(name, rest)
        raise self.unknown(node)

    def _call(self, name: str, values: list[Any]) -> int:
        if name in self._program.devices:
            return self._launch(name, values, self._program.devices[name].tags)
        if name in calls.ENCODERS:
            return calls.ENCODERS[name](values)
        if name == "__tvm_cuda_stream_set_access_policy_window":
            self._recorder.note(f"{self._program.name} runs without its hint for the L2 cache")
        elif name not in _HINTS:
            raise refusal(f"the launcher of {self._program.name} calls {name}, which an op cannot")
        return 0

    def _launch(self, name: str, values: list[Any], tags: Sequence[str]) -> int:
        device, skips = self._program.devices[name], self._program.skips_empty
        launches.record(self._recorder, calls.launch(device, values, tags, skips, self.assumed))
        return 0


def _field(holder: Any, index: int, field: int, dtype: str) -> Any:
    if field == _TYPE_INDEX:
        return holder[index].type_index
    if field == _CONTENT:
        content = holder[index].content
        if isinstance(content, bool | torch.SymBool):
            return torch.sym_ite(content, 1, 0)
        return 0 if content is None and dtype != "handle" else content
    if field == _ELEMENT:
        return holder[index]
    code, bits = dtype_code(holder.dtype)
    return {
        _DATA: TirPointer(holder),
        _SHAPE: [*holder.shape],
        _STRIDES: [*holder.stride()],
        _RANK: holder.dim(),
        _CODE: code,
        _BITS: bits,
        _LANES: 1,
        _OFFSET: 0,
        _DEVICE: 0,
        _DEVICE_TYPE: _CUDA,
    }[field]
