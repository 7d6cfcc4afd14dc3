"""Follows the rows of a batch through one trace."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass

import sympy

from ...errors import Site
from ...ir.events import Buffer, Compute, Copy, Fill, View
from ...support import trees
from ...symbolic.functions import ONE, Expr, Sizes, cancelled, product
from ..listed.calls import TensorOperand, named
from ..terms import Term, Terms, inverse
from .operators import SHAPE_ARGUMENTS, RowUse, rule_for


@dataclass(frozen=True)
class RowAxis:
    """Where a tensor holds the rows: index i of dimension `dim` is of row (i // inner) % count.

    `inner` exceeds 1 when the rows were flattened together with a later dimension.
    """

    dim: int
    inner: Expr = ONE


@dataclass(frozen=True)
class Separate:
    """A tensor in which each row's part equals `alone`, the tensor that this row gives by itself.

    With no `axis`, the tensor is the same for every batch, as a weight is.
    """

    alone: Term
    axis: RowAxis | None


@dataclass(frozen=True)
class Mixed:
    """A tensor that may depend on other rows, or on the number of rows."""

    why: str


type RowValue = Separate | Mixed


class RowFlow:
    """The `RowValue` of each buffer, as the events of one trace are added in order.

    `count` is the symbol for the number of rows. If `single`, the trace runs only with one row, so
    nothing can mix rows, and only the terms are of interest. Terms have 1 in place of `count`, and
    of the sizes in `ones`.
    """

    def __init__(
        self, count: sympy.Symbol, single: bool, terms: Terms, site: Site, ones: Iterable[Expr]
    ) -> None:
        self._ones = dict.fromkeys((count, *ones), ONE)
        self._count, self._single, self._terms = count, single, terms
        self.site = site  # of the code that is reading tensors, for messages
        self._contents: dict[Buffer, RowValue] = {}
        self.asserted: list[RowValue] = []
        """The conditions of the trace's assertions."""

    def add(self, event: Compute | Copy | Fill) -> None:
        self.site = event.site
        if isinstance(event, Compute):
            self._compute(event)
        elif isinstance(event, Copy):
            value = self.read(event.source)
            if isinstance(value, Separate):
                value = Separate(self._terms.cast(value.alone, event.target.dtype), value.axis)
            self._write(event.target, value)
        elif self._varies([event.value]):
            self._write(event.target, self._mixed("a fill uses the number of rows"))
        else:
            self._write(event.target, self._uniform("full", event.target, (event.value,)))

    def _varies(self, numbers: Iterable[Expr]) -> bool:
        return not self._single and any(self._count in n.free_symbols for n in numbers)

    def _for_one_row(self, numbers: Iterable[Expr]) -> Sizes:
        return tuple(cancelled(number).xreplace(self._ones) for number in numbers)

    def _mixed(self, why: str) -> Mixed:
        return Mixed(f"{self.site.short}: {why}")

    def _outermost(self, sizes: Sizes) -> RowAxis | None:
        """The rows as the outermost factor of the first size that depends on their number."""
        dim = next((dim for dim, size in enumerate(sizes) if self._varies([size])), None)
        return None if dim is None else RowAxis(dim, _quotient(sizes[dim], self._count))

    def _fits(self, axis: RowAxis | None, sizes: Sizes) -> bool:
        """Whether a tensor of these sizes has a part of one fixed shape for each row."""
        if axis is None or self._single:
            return not self._varies(sizes)
        if axis.dim >= len(sizes):
            return False
        outer = _quotient(sizes[axis.dim], self._count * axis.inner)
        others = (*sizes[: axis.dim], *sizes[axis.dim + 1 :])
        whole = all(sympy.denom(factor) == 1 for factor in (outer, axis.inner))
        return whole and not self._varies((outer, axis.inner, *others))

    def _uniform(self, kind: str, like: View | Buffer, numbers: Sizes = ()) -> RowValue:
        """A tensor whose elements are all alike, so that any split into rows is right."""
        if not self._fits(axis := self._outermost(like.sizes), like.sizes):
            return self._mixed("a tensor's size is not in proportion to the number of rows")
        sizes, numbers = self._for_one_row(like.sizes), self._for_one_row(numbers)
        return Separate(self._terms.make(kind, like.dtype, sizes, numbers=numbers), axis)

    def _whole(self, buffer: Buffer) -> RowValue:
        if buffer in self._contents:
            return self._contents[buffer]
        if buffer.source is None:
            return self._uniform("empty", buffer)
        axis = RowAxis(0) if buffer.source.is_input and not self._single else None
        if not self._fits(axis, buffer.sizes):
            return self._mixed("an input has the number of rows in another dimension too")
        sizes = self._for_one_row(buffer.sizes)
        return Separate(self._terms.make("source", buffer.dtype, sizes, detail=buffer.source), axis)

    def read(self, view: View, whole: RowValue | None = None) -> RowValue:
        """The value of a view of its buffer, or of `whole` in the buffer's place."""
        if (step := view.derivation) is None:
            return whole or self._whole(view.buffer)
        value = self.read(step.parent, whole)
        if step.kind in ("strided", "bitcast", "complex"):
            return self._reinterpreted(value, view)
        return self._viewed(
            value, step.kind, step.parent.sizes, view.sizes, step.dims, step.numbers
        )

    def _reinterpreted(self, value: RowValue, view: View) -> RowValue:
        """A view of memory, which is known only for a tensor without rows."""
        assert view.derivation
        if isinstance(value, Mixed):
            return value
        layout = (view.offset, *view.strides)
        if value.axis or self._varies((*view.sizes, *layout)):
            return self._mixed("this uses rows through other strides or another dtype")
        # A strided view can reach parts of the buffer that its parent leaves out.
        whole = self._whole(view.buffer)
        assert isinstance(whole, Separate)
        sizes, layout = self._for_one_row(view.sizes), self._for_one_row(layout)
        order = view.buffer.order
        return Separate(
            self._terms.make("strided", view.dtype, sizes, [whole.alone], order, layout), None
        )

    def _viewed(
        self,
        value: RowValue,
        kind: str,
        old: Sizes,
        new: Sizes,
        dims: tuple[int, ...] = (),
        numbers: Sizes = (),
    ) -> RowValue:
        """The value after a view operation, which changes its sizes from `old` to `new`."""
        if isinstance(value, Mixed):
            return value
        axis = value.axis
        if axis is None:
            axis = self._outermost(new) if kind == "expand" else None
        elif kind == "reshape":
            after = axis.inner * product(old[axis.dim + 1 :])
            if axis := self._outermost(new):
                axis = RowAxis(axis.dim, _quotient(after, product(new[axis.dim + 1 :])))
        elif kind == "permute":
            axis = dataclasses.replace(axis, dim=dims.index(axis.dim))
        elif kind == "expand":
            axis = dataclasses.replace(axis, dim=axis.dim + len(new) - len(old))
        elif dims == (axis.dim,):
            if kind == "select" or numbers != (0, 1) or new != old:
                return self._mixed("this uses only some of the rows")
        elif kind == "select":
            axis = dataclasses.replace(axis, dim=axis.dim - (dims[0] < axis.dim))
        if self._varies(numbers) or not self._fits(axis, new) or (value.axis and not axis):
            return self._mixed(f"a {kind} that this uses does not keep the rows apart")
        sizes = self._for_one_row(new)
        moved = [dim for dim in dims if value.alone.sizes[dim] != 1]
        if kind == "permute" and moved == sorted(moved):
            kind = "reshape"  # PyTorch may take either form when there is one row
        alone = self._terms.derive(kind, value.alone, sizes, dims, self._for_one_row(numbers))
        return Separate(alone, axis)

    def _write(self, target: View, value: RowValue) -> None:
        if not target.is_whole:
            self._contents[target.buffer] = self._with_part(target, value)
            return
        while step := target.derivation:
            dims = tuple(inverse(step.dims))
            value = self._viewed(value, step.kind, target.sizes, step.parent.sizes, dims)
            target = step.parent
        self._contents[target.buffer] = value

    def _with_part(self, target: View, value: RowValue) -> RowValue:
        """The value of the target's buffer once `value` has been written to that part of it."""
        whole, old = self._whole(target.buffer), self.read(target)
        if isinstance(value, Mixed) or isinstance(old, Mixed):
            return value if isinstance(value, Mixed) else old
        if value.axis != old.axis:
            return self._mixed("this writes rows to the places of other rows")
        assert isinstance(whole, Separate)
        # The same view of a placeholder says which elements are written.
        dtype, sizes = whole.alone.dtype, whole.alone.sizes
        place = self.read(target, Separate(self._terms.make("place", dtype, sizes), whole.axis))
        assert isinstance(place, Separate)
        parts = (whole.alone, place.alone, value.alone)
        return Separate(self._terms.make("written", dtype, sizes, parts), whole.axis)

    def _compute(self, event: Compute) -> None:
        values = [*map(self.read, event.views)]
        if not event.results:
            self.asserted += values
        mixed = next((value for value in values if isinstance(value, Mixed)), None)
        given = [value for value in values if isinstance(value, Separate)]
        axes = mixed or self._axes(event, given)
        for index, view in enumerate(event.results):
            if view is None:
                continue
            if isinstance(axes, Mixed):
                self._write(view, axes)
            elif not self._fits(axes[index], view.sizes):
                self._write(view, self._mixed(f"{_name(event)} does not keep the rows apart"))
            else:
                alone = self._terms.make(
                    "item",
                    view.dtype,
                    self._for_one_row(view.sizes),
                    [value.alone for value in given],
                    (index, event.operator, event.arguments),
                    self._for_one_row(event.numbers),
                )
                self._write(view, Separate(alone, axes[index]))

    def _axes(self, event: Compute, values: list[Separate]) -> list[RowAxis | None] | Mixed:
        """Where each result of an operator has the rows."""
        results, name = event.results, _name(event)
        if not (any(value.axis for value in values) or self._varies(event.numbers)):
            return [None] * len(results)
        tensors = [
            TensorOperand(view.dtype, view.sizes, value.axis)
            for view, value in zip(event.views, values, strict=True)
        ]
        arguments = named(event.operator, event.arguments, tensors, event.numbers)
        leaves = [(key, leaf) for key, item in arguments.items() for leaf in trees.leaves(item)]
        if self._varies(
            leaf
            for key, leaf in leaves
            if isinstance(leaf, sympy.Basic) and key != SHAPE_ARGUMENTS.get(name)
        ):
            return self._mixed(f"{name} uses the number of rows")
        if (rule := rule_for(event.operator)) is None or not results or results[0] is None:
            return self._mixed(f"it is not known whether {name} keeps rows apart")
        sizes = results[0].sizes
        if name == "repeat" and not any(value.axis for value in values):
            tiled = self._outermost(sizes)  # right if there is one copy for each row
            return [tiled if tiled and arguments["repeats"][tiled.dim] == self._count else None]
        found = set()
        for key, tensor in leaves:
            if isinstance(tensor, TensorOperand) and (axis := tensor.value):
                dims = rule(RowUse(arguments, key, tensor, axis.dim, len(sizes)))
                if dims is None:
                    return self._mixed(f"{name} may work across the rows")
                dims = dims if isinstance(dims, tuple) else (dims,) * len(results)
                found.add(tuple(RowAxis(dim, axis.inner) for dim in dims))
        return [*found.pop()] if len(found) == 1 else self._mixed(f"{name} combines different rows")


def _name(event: Compute) -> str:
    return str(event.operator.overloadpacket.__name__)


@functools.lru_cache(maxsize=1024)
def _quotient(a: Expr, b: Expr) -> Expr:
    """`a / b` in lowest terms. It has a denominator unless it is a whole number at all sizes."""
    return sympy.cancel(cancelled(a) / cancelled(b))
