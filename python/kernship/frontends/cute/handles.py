"""The DSL's run-time tensors, pointers and numbers, standing for a trace's."""

import types
from dataclasses import dataclass
from typing import Any, NoReturn

import cutlass
import torch

from ...errors import refusal
from ...runtime.internals import hint_of
from ...symbolic.numbers import SYMBOLIC
from .. import host
from ..data_pointer import DataPointer
from . import dlpack, internals, reals
from .datatypes import POINTER, Type, parse
from .memory import Location

_GIVEN = "_kernship_given"


def example(number: Any) -> Any:
    """The value in this trace, for uses on which nothing may depend."""
    return hint_of(number)


def _require(condition: Any, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _no_address(*_: object) -> NoReturn:
    raise refusal("this was made from a traced tensor, and has no address")


@dataclass(frozen=True)
class CuteScalar:
    """Takes the place of a C pointer to an argument."""

    kind: Type
    value: Any

    def __c_pointers__(self) -> list["CuteScalar"]:
        return [self]


class TracedTensor(internals.RuntimeTensor):
    """The DSL types a stand-in of this trace's sizes; what the type fixes is then fixed here."""

    def adopt(
        self,
        tensor: torch.Tensor,
        assumed_align: int | None = None,
        use_32bit_stride: bool = False,
        *,
        enable_tvm_ffi: bool = False,
    ) -> "TracedTensor":
        self.tensor, self.alignment, self.for_ffi = (
            tensor,
            host.plain(assumed_align),
            enable_tvm_ffi,
        )
        self._sizes, self._strides = [*tensor.shape], [*tensor.stride()]
        numbers = (tuple(map(example, part)) for part in (self._sizes, self._strides))
        stand_in = dlpack.stand_in(tensor.dtype, *numbers)
        super().__init__(stand_in, self.alignment, host.plain(use_32bit_stride))
        if enable_tvm_ffi:
            import tvm_ffi

            dtype = tvm_ffi.dtype(str(tensor.dtype).removeprefix("torch."))
            device = types.SimpleNamespace(type="cuda", index=0)
            self._tvm_ffi_tensor = types.SimpleNamespace(dtype=dtype, device=device)
        return self

    def mark_layout_dynamic(self, leading_dim: int | None = None) -> Any:
        """The comparisons make the trace branch wherever the DSL's choice of type would."""
        for stride in self._strides:
            bool(stride == 0)
        if leading_dim is None:
            units = [dim for dim, stride in enumerate(self._strides) if stride == 1]
            for dim in units if len(units) > 1 else ():
                bool(self._sizes[dim] > 1)
        elif -len(self._strides) <= leading_dim < len(self._strides):
            bool(self._strides[leading_dim] == 1)
        return super().mark_layout_dynamic(leading_dim)

    def mark_compact_shape_dynamic(
        self, mode: int, stride_order: tuple[int, ...] | None = None, divisibility: int = 1
    ) -> Any:
        divisibility = int(divisibility)
        if 0 <= mode < len(self._sizes) and divisibility > 1:
            complaint = f"dimension {mode} is marked as a multiple of {divisibility}"
            _require(self._sizes[mode] % divisibility == 0, complaint)
        return super().mark_compact_shape_dynamic(mode, stride_order, divisibility)

    def _fix_static(self) -> None:
        masks = (self.dynamic_shapes_mask, self.dynamic_strides_mask)
        for numbers, mask in zip((self._sizes, self._strides), masks, strict=True):
            numbers[:] = [n if varies else int(n) for n, varies in zip(numbers, mask, strict=True)]

    @property
    def mlir_type(self) -> Any:
        self._fix_static()
        return super().mlir_type

    @property
    def __cache_key__(self) -> Any:
        self._fix_static()
        return super().__cache_key__

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self._sizes)

    @property
    def stride(self) -> tuple[Any, ...]:
        return tuple(self._strides)

    @property
    def data_ptr(self) -> Any:
        return self.tensor.data_ptr()

    @property
    def iterator(self) -> "TracedPointer":
        return TracedPointer(
            Location(self.tensor), self.element_type, self.memspace, self.alignment
        )

    def place(self) -> Location:
        return Location(
            self.tensor, alignment=self.alignment or max(self.element_type.width // 8, 1)
        )

    def __c_pointers__(self) -> list[Any]:
        return [self]

    __tvm_ffi_object__ = _no_address


def become_traced(handle: Any) -> TracedTensor:
    """A run-time tensor hides its __class__ behind a property."""
    vars(object)["__class__"].__set__(handle, TracedTensor)
    traced: TracedTensor = handle
    return traced


def adapted(tensor: torch.Tensor) -> TracedTensor:
    """What the DSL makes of a PyTorch tensor that it is passed directly."""
    handle: TracedTensor = object.__new__(TracedTensor).adopt(tensor).mark_layout_dynamic()
    return handle


def place_of(address: DataPointer) -> Location:
    assert address.tensor is not None
    return Location(address.tensor, address.shift)


class TracedPointer(internals.RuntimePointer):
    def __init__(self, place: Location, dtype: Any, space: Any, alignment: int | None) -> None:
        super().__init__(dlpack.NOWHERE, dtype, space, host.plain(alignment))
        self._place, element = place, min(self._assumed_align, place.tensor.dtype.itemsize)
        _require(place.offset % element == 0, f"a pointer is not aligned to {element} bytes")
        place.assume_aligned(self._assumed_align)

    def __add__(self, count: Any) -> "TracedPointer":
        offset = count * self.dtype.width // 8
        alignment = self._assumed_align
        while offset % alignment != 0:
            alignment = alignment // 2
        return TracedPointer(self._place.moved(offset), self.dtype, self.memspace, alignment)

    def place(self) -> Location:
        return self._place

    def __c_pointers__(self) -> list[CuteScalar]:
        return [CuteScalar(POINTER, self._place)]

    __tvm_ffi_opaque_ptr__ = _no_address


def given(number: Any) -> Any:
    """What one of the DSL's numbers was made from, before it was wrapped around."""
    return vars(number).get(_GIVEN, number.value)


def remember(number: Any, value: Any) -> None:
    """Called on a number that the DSL has initialised with a plain example of `value`."""
    if isinstance(value, (*SYMBOLIC, DataPointer)):
        number.value = value
        number.__c_pointers__ = lambda: [scalar(type(number), value)]
    elif type(value) is int and number.value != value and type(number).is_integer:
        setattr(number, _GIVEN, value)


def scalar(numeric: Any, value: Any) -> CuteScalar:
    """A value as the DSL passes it to a parameter of this class, where that loses no high bits."""
    width = numeric.width
    if isinstance(value, DataPointer):
        if width != 64 or numeric.is_float:
            value.refuse()
        return CuteScalar(POINTER, place_of(value))
    if numeric is cutlass.Boolean:
        return CuteScalar(parse("i1"), bool(value))
    if numeric is cutlass.BFloat16:
        kind = parse("bf16")
        high = reals.to_bytes(float(value), parse("f32"))[2:]
        return CuteScalar(kind, reals.from_bytes(high, kind))
    if numeric.is_float:
        return CuteScalar(parse(f"f{width}"), torch.sym_float(value))
    if not isinstance(value, torch.SymInt):
        value = int(value)
    fits = host.fits(value, width, numeric.signed)
    _require(fits, f"a number does not fit its {numeric.__name__} parameter")
    if not numeric.signed and (width < 64 or isinstance(value, int)):
        value = (value + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)
    return CuteScalar(parse(f"i{width}"), value)


def is_traced(value: object) -> bool:
    if isinstance(value, internals.NUMERIC_CLASSES):
        return "__c_pointers__" in vars(value)
    return isinstance(value, TracedTensor | TracedPointer | CuteScalar)
