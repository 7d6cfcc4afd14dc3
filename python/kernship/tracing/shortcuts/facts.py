"""What the outcome of a test says about tensors: if `mask.all()` is true, each element is."""

import functools
import itertools
from collections.abc import Iterable

import torch

from ...symbolic.functions import ONE, ZERO, Sizes, product
from . import rules
from .algebra import Algebra
from .values import (
    ElementValue,
    OpaqueTensor,
    Ramp,
    Selection,
    TensorValue,
    formula_of,
    indices,
    only_number,
    places_of,
    uniform,
    whole,
)


class Facts:
    """The parts of opaque tensors that are known to hold one number each."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra, self._formulas = algebra, algebra.formulas
        # Each part is a box: its first element's indices, its sizes, and the number.
        self._boxes: dict[OpaqueTensor, list[tuple[Sizes, Sizes, ElementValue]]] = {}

    def applied(self, value: TensorValue) -> TensorValue:
        """`value` as a pattern, if all of its elements are known."""
        if not isinstance(value, Selection) or value.base not in self._boxes:
            return value
        places, sizes = places_of(value)
        known = uniform(None, sizes, value.dtype)
        for start, extents, number in self._boxes[value.base]:
            margins = (
                self._formulas.not_negative(margin, sizes)
                for place, first, size in zip(places, start, extents, strict=True)
                for margin in (place - first, first + size - 1 - place)
            )
            choose = functools.partial(_if_inside, number)
            known = self._formulas.combined(choose, [known, *margins], sizes, value.dtype)
        if any(number is None for _, number in known.rows):
            return value
        return self._algebra.reshaped(known, value.sizes)

    def learn(self, value: TensorValue, number: ElementValue) -> None:
        """Every element of `value` is `number`."""
        if not isinstance(value, Selection):
            return
        base, extents = value.base, [ONE] * len(value.start)
        for size, dim, step in value.segments:
            if dim is not None and step == ONE and extents[dim] == ONE:
                extents[dim] = size
            elif dim is not None or not self._formulas.is_negative(-size, ()):
                return  # it has gaps, or may repeat its elements no times
        self._boxes.setdefault(base, []).append((value.start, (*extents,), number))
        if rules.name_of(base.operator) == "cumsum":
            self._from_last_sums(base, value.start, (*extents,), number)
        elif (*extents,) == base.sizes:
            self._from_result(base, number)

    def learn_from_bounds(self, results: Iterable[OpaqueTensor]) -> bool:
        """Learn from these having been computed without an error. False if that says nothing.

        A copy to `arange(n) + start` that is as long as its target must start at 0.
        """
        known = len(self._boxes)
        for copy in (r for r in results if rules.name_of(r.operator) == "index_copy"):
            index, length = copy.arguments["index"], copy.sizes[copy.arguments["dim"] :][:1]
            if not isinstance(index, Selection) or index.sizes != length:
                continue
            total, arguments = index.base, index.base.arguments
            is_sum = rules.name_of(total.operator) == "add" and arguments["alpha"] == 1
            if is_sum and index == whole(total) and self._formulas.is_negative(-length[0], ()):
                for a, b in itertools.permutations((arguments["self"], arguments["other"])):
                    is_start = isinstance(b, Selection) and not b.sizes
                    if is_start and a == Ramp(indices(1)[0], length):
                        self.learn(b, 0)
        return len(self._boxes) > known

    def _from_last_sums(
        self, sums: OpaqueTensor, start: Sizes, extents: Sizes, number: ElementValue
    ) -> None:
        counted, dim = sums.arguments["self"], sums.arguments["dim"] % max(len(start), 1)
        ends = [first + size for first, size in zip(start, extents, strict=True)]
        starts = {first for other, first in enumerate(start) if other != dim}
        are_last = (*ends,) == sums.sizes and starts <= {ZERO} and extents[dim:][:1] == (ONE,)
        if are_last and number == 0 and _counts(sums):
            self.learn(counted, False)

    def _from_result(self, result: OpaqueTensor, number: ElementValue) -> None:
        """Learn about the operands of an operator whose results are all `number`."""
        name, arguments = rules.name_of(result.operator), result.arguments
        tensors = rules.tensors_in(arguments)
        if (name, number) in (("all", True), ("any", False)):
            self.learn(arguments["self"], number)
        elif name == "sum" and number == 0 and _counts(result):
            self.learn(arguments["self"], False)
        elif not rules.is_pointwise(result.operator):
            return
        elif all(v.dtype == torch.bool for v in tensors.values()):
            self._from_bools(result, tensors, number)
        elif name == "_to_copy" and result.dtype == torch.bool and not number:
            self._from_equality(arguments["self"], 0)
        elif (name, number) in (("eq", True), ("ne", False)):
            self._from_equality(arguments["self"], arguments["other"])

    def _from_bools(
        self, result: OpaqueTensor, tensors: dict[str, TensorValue], number: ElementValue
    ) -> None:
        if not rules.has_only_constants(result.arguments):
            return
        choices = itertools.product((False, True), repeat=len(tensors))
        fitting = [
            choice
            for choice in (dict(zip(tensors, bools, strict=True)) for bools in choices)
            if rules.on_numbers(result.operator, result.arguments, choice) == number
        ]
        for name, value in tensors.items():
            if len(found := {choice[name] for choice in fitting}) == 1:
                self.learn(value, *found)

    def _from_equality(self, value: TensorValue, other: object) -> None:
        if not isinstance(value, Selection) or getattr(other, "dtype", value.dtype) != value.dtype:
            return
        total, number = value.base, only_number(other)
        if rules.name_of(total.operator) == "sum" and not total.sizes and _counts(total):
            counted = total.arguments["self"]
            if formula_of(other) == self._formulas.size(product(counted.sizes)):
                self.learn(counted, True)
        # Every dtype holds 1 exactly, and only floats have a second 0.
        if number == 1 or (number == 0 and not value.dtype.is_floating_point):
            self.learn(value, torch.tensor(number, device="cpu").to(value.dtype).item())


def _if_inside(number: ElementValue, otherwise: ElementValue, *inside: bool) -> ElementValue:
    return number if all(inside) else otherwise


def _counts(total: OpaqueTensor) -> bool:
    """Whether a sum is the number of true elements."""
    return bool(total.arguments["self"].dtype == torch.bool and total.dtype == torch.int64)
