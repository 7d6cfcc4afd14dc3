"""Immutable tensor values. A term has a shape but no layout, so a copy is the term it copies."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..symbolic.functions import ONE, ZERO, Sizes

VIEW_KINDS = ("reshape", "permute", "slice", "select", "expand")


@dataclass(frozen=True, eq=False)
class Term:
    """An immutable tensor value, described by the operation that makes it from its `children`.

    `kind` is one of:

    source   a model input or constant; `detail` is its Source
    empty    uninitialised memory
    full     one repeated value; `numbers` is (value,)
    compute  all results of an ONNX operator; `detail` is (position, operator, arguments)
    item     result number `detail` of a compute
    result   a buffer that a kernship node wrote, with its dimensions in memory order; `detail` is
             (the node's position, the Buffer), or after merging (position, (OpNode, output slot))
    cast     the child, converted to `dtype`

    It can also be the kind of a `Derivation` (a view), whose `dims` are then the `detail`. The
    child of "strided" is one-dimensional, and its `numbers` are the offset and the strides.

    `time` says which node or operator the value waits for last. The node at position k counts as
    2k, and the operator after it as 2k + 1. A value that waits for neither has -1.
    """

    kind: str
    dtype: torch.dtype
    sizes: Sizes
    children: tuple["Term", ...]
    detail: Any
    numbers: Sizes
    time: int

    @property
    def child(self) -> "Term":
        return self.children[0]

    @property
    def root(self) -> "Term":
        """The term that this one is a view of, through any number of views."""
        return self.child.root if self.kind in VIEW_KINDS else self

    @property
    def base(self) -> "Term":
        """Like `root`, but also through casts, bitcasts and strided views."""
        derived = self.kind in (*VIEW_KINDS, "cast", "bitcast", "strided")
        return self.child.base if derived else self


class Terms:
    """Creates and interns terms, so that equal terms are the same object."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Term] = {}

    def make(
        self,
        kind: str,
        dtype: torch.dtype,
        sizes: Sizes,
        children: Sequence[Term] = (),
        detail: Hashable = None,
        numbers: Sizes = (),
        time: int = -1,
    ) -> Term:
        key = (kind, dtype, sizes, tuple(children), detail, numbers)
        if key not in self._made:
            self._made[key] = Term(*key, max([time, *(child.time for child in children)]))
        return self._made[key]

    def reshape(self, term: Term, sizes: Sizes) -> Term:
        if term.kind in ("empty", "full"):
            return self.make(term.kind, term.dtype, sizes, numbers=term.numbers)
        term = term.child if term.kind == "reshape" else term
        return term if term.sizes == sizes else self.make("reshape", term.dtype, sizes, [term])

    def permute(self, term: Term, dims: Sequence[int]) -> Term:
        sizes = tuple(term.sizes[dim] for dim in dims)
        if term.kind in ("empty", "full"):
            return self.reshape(term, sizes)
        if term.kind == "permute":
            term, dims = term.child, [term.detail[dim] for dim in dims]
        if [*dims] == sorted(dims):
            return term
        return self.make("permute", term.dtype, sizes, [term], tuple(dims))

    def cast(self, term: Term, dtype: torch.dtype) -> Term:
        return term if term.dtype == dtype else self.make("cast", dtype, term.sizes, [term])

    def derive(
        self, kind: str, term: Term, sizes: Sizes, dims: tuple[int, ...], numbers: Sizes
    ) -> Term:
        """The view of `term` that a `Derivation` describes, or `term` if that changes nothing."""
        if kind == "reshape":
            return self.reshape(term, sizes)
        if kind == "permute":
            return self.permute(term, dims)
        if sizes == term.sizes and numbers in ((), (ZERO, ONE)):
            return term
        return self.make(kind, term.dtype, sizes, [term], dims, numbers)


def inverse(dims: Sequence[int]) -> list[int]:
    return [dims.index(dim) for dim in range(len(dims))]
