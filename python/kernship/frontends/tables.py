"""Writes a front end's launch into the format's tables."""

from collections.abc import Callable

from .. import _native
from .._native import ParamKind
from ..symbolic.encoding import Lowering
from ..symbolic.functions import ZERO, Expr
from . import Alternative, Pointer, TensorMap

type BufferOf = Callable[[int | None], int]  # a slot's number among the op's buffers


def alternative_table(
    launch: Alternative, lower: Lowering, guard: Expr, binary: int, buffer_of: BufferOf
) -> _native.Alternative:
    params, maps = [], list[_native.TensorMap]()
    for param in launch.params:
        value, index = param.value, 0
        if isinstance(value, TensorMap):
            maps.append(_tensor_map(value, lower, buffer_of))
            value, index = ZERO, len(maps) - 1
        elif isinstance(value, Pointer):
            value, index = value.offset, buffer_of(value.slot)
        real = param.kind in (ParamKind.Float, ParamKind.BFloat)
        lowered = (lower.real if real else lower)(ZERO if value is None else value)
        params.append(
            _native.Param(
                name=param.name,
                kind=param.kind,
                bytes=param.bytes,
                value=lowered,
                index=index,
                member_at=param.member_at,
            )
        )
    return _native.Alternative(
        label=launch.label,
        guard=lower(guard),
        binary=binary,
        grid=_native.Dim3(*map(lower, launch.grid)),
        block=_native.Dim3(*map(lower, launch.block)),
        cluster=_native.Dim3(*map(lower, launch.cluster)),
        shared_bytes=lower(launch.shared_bytes),
        cooperative=launch.cooperative,
        pdl=launch.pdl,
        params=params,
        tensor_maps=maps,
    )


def _tensor_map(source: TensorMap, lower: Lowering, buffer_of: BufferOf) -> _native.TensorMap:
    return _native.TensorMap(
        base=_native.Pointer(buffer_of(source.base.slot), lower(source.base.offset)),
        dtype=source.dtype,
        sizes=[*map(lower, source.sizes)],
        strides=[*map(lower, source.strides)],
        box=source.box,
        element_strides=source.element_strides or [1] * len(source.box),
        interleave=source.interleave,
        swizzle=source.swizzle,
        l2_promotion=source.l2_promotion,
        oob_fill=source.oob_fill,
    )
