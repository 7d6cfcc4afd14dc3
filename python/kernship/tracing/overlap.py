"""Checks the memory that an in-place or out= operator writes, as eager PyTorch does.

A trace computes such an operator's whole result and then copies it into the target. That would
hide an overlap which eager reports, and the copy would race where the target repeats an element.
"""

from collections.abc import Iterable

import sympy

from ..errors import refusal
from ..ir.events import View
from ..symbolic.functions import FALSE, ONE, ZERO, Expr, at_most, equal, product
from .memory import is_packed
from .path import TracePath

# Eager lets these write a target that repeats elements, since they store only where they are told.
_SPARSE_WRITES = {"masked_fill_", "index_fill_", "index_put_", "_index_put_impl_"}


def check_write(path: TracePath, name: str, target: View, operands: Iterable[View]) -> None:
    """Raise if the operator called `name` may not write `target` while it reads `operands`."""
    if name in _SPARSE_WRITES:
        if _happens(path, _may_repeat_elements(path, target)):
            raise refusal(f"{name} writes a tensor whose elements share memory; clone it first")
    elif _happens(path, _is_expanded(target)):
        raise RuntimeError("several elements of the written tensor share memory; clone it first")
    for operand in operands:
        if operand.buffer is target.buffer and _happens(path, _partly(path, target, operand)):
            raise RuntimeError("an operand partly overlaps the written tensor; clone it first")


def _happens(path: TracePath, condition: Expr) -> bool:
    """Whether a condition holds in this trace. It is a branch only if some call does meet it."""
    if condition is FALSE or path.domain.find([condition]) is None:
        return False
    with path.oblivious(False):
        return path.decide(condition)


def _has_elements(view: View) -> Expr:
    return sympy.And(*(at_most(1, size) for size in view.sizes))


def _order(path: TracePath, view: View) -> list[int]:
    """The view's dimensions in memory at this trace's sizes, outermost first."""
    strides = [path.domain.value(stride, path.point) or 0 for stride in view.strides]
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _is_expanded(view: View) -> Expr:
    dims = zip(view.sizes, view.strides, strict=True)
    return _has_elements(view) & sympy.Or(*(at_most(2, n) & equal(s, ZERO) for n, s in dims))


def _may_repeat_elements(path: TracePath, view: View) -> Expr:
    """The condition that some dimension's step ends within the dimensions inside it."""
    step = view.derivation
    while step and step.kind != "strided":
        step = step.parent.derivation
    if step is None:  # only as_strided and unfold make windows that overlap
        return _is_expanded(view)
    span, short = ONE, []
    for dim in reversed(_order(path, view)):
        short.append(at_most(2, view.sizes[dim]) & at_most(view.strides[dim] + 1, span))
        span += (view.sizes[dim] - 1) * view.strides[dim]
    return _has_elements(view) & sympy.Or(*short)


def _partly(path: TracePath, a: View, b: View) -> Expr:
    """The condition that two views are dense and overlap, but not element for element.

    Eager does not compare views that have gaps.
    """
    if a == b:
        return FALSE
    end_a, end_b = (v.offset + product(v.sizes) * v.dtype.itemsize for v in (a, b))
    alike = (
        at_most(n, 1) | equal(s, t)
        for n, s, t in zip(a.sizes[::-1], a.strides[::-1], b.strides[::-1], strict=False)
    )
    return sympy.And(
        *(_has_elements(v) & is_packed(v.sizes, v.strides, _order(path, v)) for v in (a, b)),
        at_most(a.offset + 1, end_b),
        at_most(b.offset + 1, end_a),
        sympy.Not(sympy.And(equal(a.offset, b.offset), equal(end_a, end_b), *alike)),
    )
