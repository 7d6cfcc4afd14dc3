"""Lowers a fill or copy to a memset or memcpy where layouts allow, and otherwise to a launch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from ..errors import Site
from ..frontends.requests import LaunchRequest
from ..frontends.triton.launch import TritonCase
from ..ir.events import Copy, Event, Fill, LaunchEvent, View
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import ONE, ZERO, Expr, Sizes, equal, product
from ..tracing import internals
from .copy_kernels import copy_call, fill_call, raw_dtype


@dataclass(frozen=True)
class DenseTransfer:
    """A memcpy of contiguous bytes if there is a source, and otherwise a memset with `pattern`."""

    target: View
    source: View | None
    bytes: Expr
    pattern: bytes
    site: Site

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target,) if self.source is None else (self.target, self.source)


def is_byte_float(dtype: torch.dtype) -> bool:
    """Whether this is an 8-bit float, or a pair of 4-bit ones. Kernels take these as `uint8`."""
    return dtype.is_floating_point and dtype.itemsize == 1


def as_held(view: View) -> View:
    """The view that a generated kernel gets for a tensor."""
    return replace(view, dtype=torch.uint8) if is_byte_float(view.dtype) else view


@functools.cache
def rounds_once(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether eager rounds a float64 straight to a narrow float. Older releases go by float32."""
    if source != torch.float64 or not target.is_floating_point or target.itemsize > 2:
        return False
    with internals.unobserved():
        above_a_tie = torch.tensor(1 + 2.0**-8 + 2.0**-40, dtype=source, device="cpu")
        return above_a_tie.bfloat16().item() > 1


def needs_generated_code(event: Event) -> bool:
    """Whether this is a copy or fill with a conversion that only `builtin.casts` can make."""
    if isinstance(event, Copy):
        source, target = event.source.dtype, event.target.dtype
        has_bytes = is_byte_float(source) or is_byte_float(target)
        return source != target and (has_bytes or rounds_once(source, target))
    varies = isinstance(event, Fill) and bool(event.value.free_symbols)
    return varies and is_byte_float(event.views[0].dtype)


def bytes_of(number: float, dtype: torch.dtype) -> bytes:
    """The element that eager PyTorch fills a tensor with."""
    if dtype == torch.float4_e2m1fn_x2 and number == 0:  # PyTorch can only zero these
        return b"\0"
    with internals.unobserved():
        return bytes(torch.full((1,), number, dtype=dtype, device="cpu").view(torch.uint8).tolist())


def lower(
    step: Fill | Copy, domain: Domain, region: Region, point: Point
) -> DenseTransfer | LaunchEvent:
    target = step.target
    sizes, strides = _collapse(step.views, domain, region, point)
    dense = len(sizes) <= 1 and all(domain.equal(s, ONE, region) for side in strides for s in side)
    count = product(target.sizes) * target.dtype.itemsize
    if isinstance(step, Copy):
        source = step.source
        if dense and source.dtype == target.dtype:
            return DenseTransfer(target, source, count, b"\0", step.site)
        call = copy_call(
            sizes,
            (target.dtype, target.offset, strides[0]),
            (source.dtype, source.offset, strides[1]),
        )
    elif step.value.free_symbols:
        where = (target.dtype, target.offset, strides[0])
        call = fill_call(sizes, where, step.value, domain.is_float(step.value))
    else:
        value = domain.value(step.value, point)
        assert value is not None
        pattern = element = bytes_of(value, target.dtype)
        while len(pattern) > 1 and pattern == pattern[: len(pattern) // 2] * 2:
            pattern = pattern[: len(pattern) // 2]
        if dense and len(pattern) <= 4:
            return DenseTransfer(target, None, count, pattern, step.site)
        where = (raw_dtype(target.dtype), target.offset, strides[0])
        raw = int.from_bytes(element, "little", signed=True)
        call = fill_call(sizes, where, sympy.Integer(raw), False)
    return LaunchEvent(LaunchRequest((TritonCase(call),)), step.views, step.site)


def _collapse(
    views: Sequence[View], domain: Domain, region: Region, point: Point
) -> tuple[Sizes, list[Sizes]]:
    """Merge adjacent dimensions that are contiguous in all views, and drop those of size 1.

    Returns the remaining sizes and each view's strides, innermost dimension first.
    """
    sizes = views[0].sizes
    filled = (*region, *(sympy.Not(equal(size, ZERO)) for size in sizes))
    dims = [dim for dim in range(len(sizes)) if not domain.equal(sizes[dim], ONE, region)]
    dims.sort(key=lambda dim: (domain.value(views[0].strides[dim], point) or 0, -dim))
    joined: list[tuple[Expr, list[Expr]]] = []
    for dim in dims:
        strides = [view.strides[dim] for view in views]
        if joined and all(
            domain.equal(outer, inner * joined[-1][0], filled)
            for outer, inner in zip(strides, joined[-1][1], strict=True)
        ):
            joined[-1] = (joined[-1][0] * sizes[dim], joined[-1][1])
        else:
            joined.append((sizes[dim], strides))
    if not domain.possible(*filled):
        return (ZERO,), [(ONE,)] * len(views)
    return tuple(n for n, _ in joined), [tuple(s[i] for _, s in joined) for i in range(len(views))]


def same_elements(a: View, b: View, domain: Domain, region: Region) -> bool:
    """Whether two views of equal sizes put each element at the same offset."""
    filled = (*region, *(sympy.Not(equal(size, ZERO)) for size in a.sizes))
    return domain.equal(a.offset, b.offset, filled) and all(
        domain.equal(x, y, (*filled, sympy.Not(equal(size, ONE))))
        for size, x, y in zip(a.sizes, a.strides, b.strides, strict=True)
    )
