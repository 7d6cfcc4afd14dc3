"""Lowers a fill or copy to a memset or memcpy where layouts allow, and otherwise to a launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch

from ..errors import Site
from ..frontends.requests import LaunchRequest
from ..frontends.triton.launch import TritonCase
from ..ir.events import Copy, Fill, LaunchEvent, View
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import ONE, ZERO, Expr, Sizes, equal, product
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
        element = torch.full((1,), value, dtype=target.dtype)
        pattern = element.view(torch.uint8).numpy().tobytes()
        while len(pattern) > 1 and pattern == pattern[: len(pattern) // 2] * 2:
            pattern = pattern[: len(pattern) // 2]
        if dense and len(pattern) <= 4:
            return DenseTransfer(target, None, count, pattern, step.site)
        raw = element.view(raw_dtype(target.dtype))
        where = (raw.dtype, target.offset, strides[0])
        call = fill_call(sizes, where, sympy.Integer(raw.item()), False)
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
