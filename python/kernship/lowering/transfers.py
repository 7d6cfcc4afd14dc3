"""Turns a fill or a copy into a dense step where the layouts allow, and into a launch otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch

from ..errors import Site
from ..frontends import triton
from ..ir.events import Call, Copy, Fill, Launch, View
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import ONE, TRUE, ZERO, Expr, Sizes, equal, product
from .copy_kernels import raw_dtype


@dataclass(frozen=True)
class Dense:
    """A memcpy if there is a source, and otherwise a memset."""

    target: View
    source: View | None
    bytes: Expr
    pattern: bytes
    site: Site

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target,) if self.source is None else (self.target, self.source)


def lower(step: Fill | Copy, domain: Domain, region: Region, point: Point) -> Dense | Launch:
    target = step.target
    sizes, strides = _collapse(step.views, domain, region, point)
    dense = len(sizes) <= 1 and all(domain.equal(s, ONE, region) for side in strides for s in side)
    count = product(target.sizes) * target.dtype.itemsize
    if isinstance(step, Copy):
        source = step.source
        if dense and source.dtype == target.dtype:
            return Dense(target, source, count, b"\0", step.site)
        request = triton.copy_request(
            sizes,
            (target.dtype, target.offset, strides[0]),
            (source.dtype, source.offset, strides[1]),
        )
    elif step.value.free_symbols:
        where = (target.dtype, target.offset, strides[0])
        request = triton.fill_request(sizes, where, step.value, domain.is_float(step.value))
    else:
        value = domain.value(step.value, point)
        assert value is not None
        element = torch.full((1,), value, dtype=target.dtype)
        pattern = element.view(torch.uint8).numpy().tobytes()
        while len(pattern) > 1 and pattern == pattern[: len(pattern) // 2] * 2:
            pattern = pattern[: len(pattern) // 2]
        if dense and len(pattern) <= 4:
            return Dense(target, None, count, pattern, step.site)
        raw = element.view(raw_dtype(target.dtype))
        where = (raw.dtype, target.offset, strides[0])
        request = triton.fill_request(sizes, where, sympy.Integer(raw.item()), False)
    return Launch((Call(TRUE, request, step.views),), step.site)


def _collapse(
    views: Sequence[View], domain: Domain, region: Region, point: Point
) -> tuple[Sizes, list[Sizes]]:
    """Sizes and each view's strides, innermost first, with dimensions joined wherever all allow."""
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
