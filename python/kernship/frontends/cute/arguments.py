"""Readies a call's arguments for the DSL, and reads back what it would pass to the host code."""

import copy
import ctypes
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cutlass
import torch

from ...errors import refusal
from ..data_pointer import DataPointer
from . import constants, handles, internals
from .assumptions import CuteLayout
from .datatypes import POINTER, Type
from .facts import CuteFacts
from .handles import CuteScalar, TracedTensor
from .memory import decoded

type Convert = Callable[[Any, Any], Any]  # a leaf, and its annotation

_CLASSES = {
    **dict.fromkeys((bool, torch.SymBool), cutlass.Boolean),
    **dict.fromkeys((int, torch.SymInt), cutlass.Int32),
    **dict.fromkeys((float, torch.SymFloat), cutlass.Float32),
}


def converted(
    bound: inspect.BoundArguments, function: object, convert: Convert
) -> inspect.BoundArguments:
    """With `function`, its constant parameters are among the arguments."""
    values = {}
    for index, (name, value) in enumerate(bound.arguments.items()):
        parameter = bound.signature.parameters[name]
        annotation = parameter.annotation
        if function and internals.is_constexpr(annotation, name, index, function):
            values[name] = constants.fixed(value)
        elif parameter.kind is parameter.VAR_KEYWORD:
            values[name] = {key: _walk(item, None, convert) for key, item in value.items()}
        elif function and internals.is_algebra(annotation):
            values[name] = _walk(constants.fixed(value), None, _in_algebra(convert))
        else:
            values[name] = _walk(value, annotation, convert)
    return inspect.BoundArguments(bound.signature, values)


def _in_algebra(convert: Convert) -> Convert:
    return lambda value, annotation: value if type(value) is int else convert(value, annotation)


def _walk(value: Any, annotation: Any, convert: Convert) -> Any:
    if internals.is_sequence(value):
        items = [_walk(item, None, convert) for item in value]
        return tuple(items) if isinstance(value, torch.Size) else constants.rebuilt(value, items)
    if isinstance(value, DataPointer) or (fields := internals.record_fields(value)) is None:
        return convert(value, annotation)
    record = copy.copy(value)
    for name, declared, is_constant in fields:
        item = getattr(value, name)
        item = constants.fixed(item) if is_constant else _walk(item, declared, convert)
        object.__setattr__(record, name, item)
    return record


def leaves(bound: inspect.BoundArguments, function: object) -> list[Any]:
    """Those that are passed at run time."""
    found: list[Any] = []

    def note(value: Any, _: object) -> Any:
        found.append(value)
        return value

    converted(bound, function, note)
    return found


def for_compiling(value: Any, _: object) -> Any:
    """The result must be what an eager compilation would give, so numbers keep their classes."""
    if isinstance(value, torch.Tensor):
        return handles.adapted(value)
    if isinstance(value, internals.NUMERIC_CLASSES):
        return type(value)(_example(value.value)) if handles.is_traced(value) else value
    return _example(value) if type(value) in (*_CLASSES, DataPointer) else constants.fixed(value)


def for_calling(value: Any, annotation: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return handles.adapted(value)
    check_not_stale(value)
    numeric = annotation if internals.is_numeric_class(annotation) else None
    if isinstance(value, internals.NUMERIC_CLASSES):
        handles.scalar(type(value), handles.given(value))
        numeric, value = numeric or type(value), handles.given(value)
    elif type(value) in _CLASSES:
        numeric = numeric or _CLASSES[type(value)]
    elif not isinstance(value, DataPointer):
        return constants.fixed(value)
    if numeric is None:
        return CuteScalar(POINTER, handles.place_of(value))
    passed, number = handles.scalar(numeric, value), numeric(_example(value))
    number.__c_pointers__ = passed.__c_pointers__
    return number


def check_not_stale(value: object) -> None:
    if type(value) is internals.RuntimeTensor:
        raise refusal(
            "this passes a result of from_dlpack that was made before the capture, whose address "
            "would be frozen; call from_dlpack inside the wrapper"
        )


def _example(value: Any) -> Any:
    return 0 if isinstance(value, DataPointer) else handles.example(value)


def host_arguments(
    pointers: Sequence[Any],
    kinds: Sequence[Type],
    layouts: Sequence[CuteLayout | None],
    facts: CuteFacts,
) -> list[Any]:
    """From the DSL's list of C pointers, in which ours stand for themselves."""
    if not len(pointers) == len(kinds) == len(layouts):
        raise refusal(
            f"this call passes {len(pointers)} run-time values, "
            f"and the function was compiled for {len(kinds)}"
        )
    return [
        kind.assembled(_leaves(index, pointer, kind, layout, facts))
        for index, (pointer, kind, layout) in enumerate(zip(pointers, kinds, layouts, strict=True))
    ]


def _leaves(
    index: int, pointer: Any, kind: Type, layout: CuteLayout | None, facts: CuteFacts
) -> Iterator[Any]:
    wanted = [leaf for _, leaf in kind.leaves()]
    if isinstance(pointer, TracedTensor) and layout:
        found = layout.dynamic(pointer, f"run-time argument {index}", facts)
        if [leaf.bits for leaf in wanted[1:]] == [bits for bits, _ in found]:
            return iter([pointer.place(), *(value for _, value in found)])
    elif isinstance(pointer, CuteScalar) and not layout:
        as_address = pointer.kind is POINTER and (kind.name, kind.bits) == ("int", 64)
        if wanted == [pointer.kind] or as_address:
            return iter([pointer.value])
    elif not isinstance(pointer, CuteScalar | TracedTensor) and not layout:
        address = getattr(pointer, "value", pointer)
        if address or kind is POINTER:
            data = ctypes.string_at(address, kind.size) if address else bytes(kind.size)
            return (decoded(leaf, data[at : at + leaf.size]) for at, leaf in kind.leaves())
    raise refusal(
        f"run-time argument {index} is not of the type that the function was compiled for"
    )
