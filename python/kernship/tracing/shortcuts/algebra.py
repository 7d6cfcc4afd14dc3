"""Makes `values`: the results of operators that are not looked into, and views of other values."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import sympy
import torch

from ...symbolic.functions import ONE, ZERO, Expr, Sizes
from .formulas import Formulas
from .values import (
    OpaqueTensor,
    Pattern,
    Ramp,
    Segment,
    Selection,
    TensorValue,
    indices,
    is_repeated,
    uniform,
    whole,
)


class Algebra:
    """Values of different traces can be compared if one `Algebra` has made them."""

    def __init__(self, formulas: Formulas) -> None:
        self.formulas = formulas
        self._made: dict[Hashable, Selection] = {}
        self._selected = functools.cache(self._select)

    def opaque(
        self, operator: Hashable, arguments: Mapping[str, Any], dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue:
        if ZERO in sizes:
            return uniform(0, sizes, dtype)
        # 2 and 2.0 are equal, but make a comparison with integers round differently.
        key = operator, (*arguments.items(),), (*map(type, arguments.values()),), dtype, sizes
        if key not in self._made:
            self._made[key] = whole(OpaqueTensor(operator, arguments, dtype, sizes))
        return self._made[key]

    def made(self) -> list[OpaqueTensor]:
        return [selection.base for selection in self._made.values()]

    def taken(self, value: TensorValue, places: Sequence[Expr], sizes: Sizes) -> TensorValue:
        """The tensor whose element at `indices` is that of `value` at `places`."""
        if ZERO in sizes:
            return uniform(0, sizes, value.dtype)
        new = dict(zip(indices(len(value.sizes)), places, strict=True))
        if isinstance(value, Ramp):
            return self.formulas.ramp(value.formula.xreplace(new), sizes)
        if isinstance(value, Pattern):
            rows = ((frozenset(t.xreplace(new) for t in tests), n) for tests, n in value.rows)
            return self.formulas.pattern(rows, sizes, value.dtype)
        if layout := self._selected(value.start, value.dims, value.sizes, (*places,), sizes):
            return Selection(value.base, *layout, sizes)
        return self.opaque("taken", {"self": value, "places": (*places,)}, value.dtype, sizes)

    @staticmethod
    def _select(
        start: Sizes, dims: Sequence[Sequence[Segment]], old: Sizes, places: Sizes, sizes: Sizes
    ) -> tuple[Sizes, tuple[tuple[Segment, ...], ...]] | None:
        """The `start` and `dims` of what is taken from a selection, if that is one too."""
        size_of, first = dict(zip(indices(len(sizes)), sizes, strict=True)), [*start]
        found: dict[Expr, tuple[Segment, ...]] = {}
        for segments, size, place in zip(dims, old, places, strict=True):
            used = [i for i, n in size_of.items() if n != ONE and place.has(i)]
            if all(segment.dim is None for segment in segments):
                continue
            if found.keys() & used:
                return None
            if size_of.get(place) == size:
                found[place] = (*segments,)
                continue
            (_, dim, step), *others = segments
            slopes = {index: place.coeff(index) for index in used}
            rest = sympy.expand(place - sum(index * slope for index, slope in slopes.items()))
            if (
                others
                or rest.has(*used)
                or not all(s.is_Integer and s > 0 for s in slopes.values())
            ):
                return None
            assert dim is not None
            first[dim] = sympy.expand(
                first[dim] + step * rest.xreplace(dict.fromkeys(size_of, ZERO))
            )
            found |= {i: (Segment(size_of[i], dim, step * slope),) for i, slope in slopes.items()}
        repeats = {i: () if n == ONE else (Segment(n, None, ZERO),) for i, n in size_of.items()}
        return (*first,), (*(repeats | found).values(),)

    def expanded(self, value: TensorValue, sizes: Sizes) -> TensorValue:
        return (
            value if value.sizes == sizes else self.taken(value, indices(len(value.sizes)), sizes)
        )

    def permuted(self, value: TensorValue, dims: Sequence[int]) -> TensorValue:
        places = [indices(len(dims))[dims.index(dim)] for dim in range(len(dims))]
        return self.taken(value, places, tuple(value.sizes[dim] for dim in dims))

    def reshaped(self, value: TensorValue, sizes: Sizes) -> TensorValue:
        if ZERO in sizes:
            return uniform(0, sizes, value.dtype)
        if isinstance(value, Selection):
            if (dims := _regrouped((*value.segments,), sizes)) is not None:
                return Selection(value.base, value.start, dims, sizes)
        elif all(is_repeated(value, dim) for dim in range(len(value.sizes))):
            return self.taken(value, [ZERO] * len(value.sizes), sizes)
        elif [n for n in value.sizes if n != ONE] == [n for n in sizes if n != ONE]:
            new = (i for i, n in zip(indices(len(sizes)), sizes, strict=True) if n != ONE)
            return self.taken(value, [ZERO if n == ONE else next(new) for n in value.sizes], sizes)
        return self.opaque("reshaped", {"self": value}, value.dtype, sizes)


@functools.lru_cache(maxsize=4096)
def _regrouped(segments: Sequence[Segment], sizes: Sizes) -> tuple[tuple[Segment, ...], ...] | None:
    """The same elements in dimensions of these sizes, unless that cuts a segment unevenly."""
    left: list[Segment] = []
    for size, dim, step in segments:
        if left and left[-1].dim == dim and left[-1].step == sympy.expand(size * step):
            left[-1] = Segment(sympy.expand(left[-1].size * size), dim, step)
        else:
            left.append(Segment(size, dim, step))
    dims: list[tuple[Segment, ...]] = []
    for wanted in reversed(sizes):
        dims.insert(0, ())
        while wanted != ONE:
            if not left:
                return None
            size, dim, step = left.pop()
            if not (rest := sympy.cancel(wanted / size)).is_integer:
                if not (outer := sympy.cancel(size / wanted)).is_integer:
                    return None
                left.append(Segment(outer, dim, sympy.expand(step * wanted)))
                size, rest = wanted, ONE
            dims[0], wanted = (Segment(size, dim, step), *dims[0]), rest
    return None if left else (*dims,)
