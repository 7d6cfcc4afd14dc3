"""Passes arguments as TVM-FFI does, to the entry that checks them and calls the host function."""

import dataclasses
import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch

from ...errors import refusal
from ...ir.dtypes import dtype_code
from ..data_pointer import DataPointer
from . import arguments, dlpack, handles, internals
from .datatypes import F64, I32, I64, POINTER, Type, parse
from .handles import TracedPointer, TracedTensor
from .memory import Foreign, Frame, Location, MemorySlot, holding
from .program import CuteProgram

_NONE, _INT, _BOOL, _FLOAT, _OPAQUE, _TENSOR, _ARRAY = 0, 1, 2, 3, 4, 7, 71
_ANY_BYTES = 16
_DLTENSOR = parse("struct<(ptr, i32, i32, i32, i8, i8, i16, ptr, ptr, i64)>")
_ARRAY_OBJECT = parse("struct<(i64, i64, i64, ptr, i64)>")


def signature(program: CuteProgram, declared: inspect.Signature) -> inspect.Signature:
    """Less the streams that come from the environment. Only the entry's messages list the rest."""
    texts = (text for text in program.constants.values() if text.startswith(b" when calling: "))
    names = re.findall(r"(?:\(|, )(\w+): ", next(texts, b"").decode())
    return declared.replace(parameters=[p for p in declared.parameters.values() if p.name in names])


def entry_arguments(values: Sequence[Any]) -> list[Any]:
    return [0, _packed(values), len(values), MemorySlot(Frame(_ANY_BYTES))]


def _packed(values: Sequence[Any]) -> MemorySlot:
    slot = MemorySlot(Frame(_ANY_BYTES * len(values)))
    for index, value in enumerate(values):
        code, kind, content = _any(value)
        slot.moved(index * _ANY_BYTES).store(I32, code)
        slot.moved(index * _ANY_BYTES + 8).store(kind, content)
    return slot


def _any(value: Any) -> tuple[int, Type, Any]:
    arguments.check_not_stale(value)
    if isinstance(value, internals.NUMERIC_CLASSES):
        numeric, value = type(value), handles.given(value)
        passed = handles.scalar(numeric, value).value
        if not isinstance(value, DataPointer):
            value = (
                torch.sym_float(value) if numeric.is_float else passed if numeric.signed else value
            )
    if dataclasses.is_dataclass(value) and not isinstance(value, DataPointer):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    match value:
        case None:
            return _NONE, I64, 0
        case bool() | torch.SymBool():
            return _BOOL, I64, int(bool(value))
        case int() | torch.SymInt():
            return _INT, I64, value
        case float() | torch.SymFloat():
            return _FLOAT, F64, value
        case torch.Tensor():
            return _TENSOR, POINTER, _tensor(Location(value))
        case TracedTensor():
            return _TENSOR, POINTER, _tensor(value.place())
        case TracedPointer():
            return _OPAQUE, POINTER, value.place()
        case DataPointer():
            return _INT, POINTER, handles.place_of(value)
        case tuple() | list():
            return _ARRAY, POINTER, holding(_ARRAY_OBJECT, (0, 0, 0, _packed(value), len(value)))
    if hasattr(value, "__tvm_ffi_opaque_ptr__"):
        address = value.__tvm_ffi_opaque_ptr__()
    elif hasattr(value, "__cuda_stream__"):
        address = value.__cuda_stream__()[1]
    elif hasattr(value, "cuda_stream"):
        address = value.cuda_stream
    else:
        raise refusal(f"a {type(value).__name__} cannot be passed through TVM-FFI in an op")
    return _OPAQUE, POINTER, address and Foreign(address)


def _tensor(place: Location) -> MemorySlot:
    tensor = place.tensor
    array = parse(f"array<{tensor.dim()} x i64>")
    sizes, strides = (holding(array, tuple(part)) for part in (tensor.shape, tensor.stride()))
    head = (place, dlpack.CUDA, 0, tensor.dim(), *dtype_code(tensor.dtype), 1)
    return holding(_DLTENSOR, (*head, sizes, strides, 0))
