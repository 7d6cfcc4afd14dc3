"""The values that operators give. Most are opaque; the rules here follow masks and positions."""

import contextlib
import operator as python
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from ...symbolic.functions import ONE, ZERO, Expr, Sizes, product
from . import attention_rule
from .algebra import Algebra
from .values import (
    NEGATIVE_ZERO,
    ElementValue,
    Pattern,
    Ramp,
    Selection,
    TensorValue,
    formula_of,
    indices,
    is_repeated,
    only_number,
    opposite,
    uniform,
)
from .zero_signs import PASSING_IT_ON, ZeroSigns

aten = torch.ops.aten

type NamedValues = Mapping[str, Any]  # by name, with a `TensorValue` for each tensor

_ARITHMETIC = {"add": python.add, "sub": python.sub, "mul": python.mul, "rsub": lambda a, b: b - a}
_OF_ONE = {"neg": python.neg, "abs": sympy.Abs}
# The formulas that are all at least 0 where `a - b` makes the comparison true.
_COMPARISONS: dict[str, Callable[[Expr], list[Expr]]] = {
    "ge": lambda d: [d],
    "gt": lambda d: [d - 1],
    "le": lambda d: [-d],
    "lt": lambda d: [opposite(d)],
    "eq": lambda d: [d, -d],
    "ne": lambda d: [d, -d],  # and then negated
}
# The operand that leaves the other one as it is. Those of the second table are for bools.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}
_NEUTRAL_BOOL = {
    f"{kind}_{name}": number
    for kind in ("bitwise", "logical")
    for name, number in (("and", True), ("or", False))
}


def name_of(operator: Any) -> str:
    is_aten = getattr(operator, "namespace", None) == "aten"
    return str(operator.overloadpacket.__name__) if is_aten else ""


def is_pointwise(operator: Any) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(operator, "tags", ())
    return is_tagged or name_of(operator) in ("_to_copy", "floor_divide")


def tensors_in(arguments: NamedValues) -> dict[str, TensorValue]:
    return {k: v for k, v in arguments.items() if isinstance(v, Selection | Ramp | Pattern)}


def on_numbers(operator: Any, arguments: NamedValues, numbers: Mapping[str, Any]) -> ElementValue:
    """What a pointwise operator gives if its tensors hold these numbers."""
    given = {
        name: torch.full([1] * len(value.sizes), numbers[name], dtype=value.dtype, device="cpu")
        for name, value in tensors_in(arguments).items()
    }
    number: ElementValue = operator(**{**arguments, **given}).item()
    return number


def has_only_constants(arguments: NamedValues) -> bool:
    return not any(isinstance(argument, sympy.Basic) for argument in arguments.values())


class Rules:
    """A method named `_aten_<name>` is the rule for that operator, or returns None to pass.

    `known` puts a pattern in the place of a value whose elements are known.
    """

    def __init__(self, algebra: Algebra, known: Callable[[TensorValue], TensorValue]) -> None:
        self._algebra, self._formulas, self._known = algebra, algebra.formulas, known
        self._signs = ZeroSigns(algebra)

    def result(
        self, operator: Any, arguments: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue:
        """The value of an operator that has one result."""
        if ZERO in sizes:
            return uniform(0, sizes, dtype)
        if is_pointwise(operator):
            return self._pointwise(operator, arguments, dtype, sizes)
        rule = getattr(self, f"_aten_{name_of(operator)}", None)
        found: TensorValue | None = rule(operator, arguments, dtype, sizes) if rule else None
        return found or self._algebra.opaque(operator, arguments, dtype, sizes)

    def cast(self, value: TensorValue, dtype: torch.dtype) -> TensorValue:
        if value.dtype == dtype:
            return value
        arguments = {"self": value, "dtype": dtype}
        return self._known(self.result(aten._to_copy.default, arguments, dtype, value.sizes))

    def _pointwise(
        self, operator: Any, given: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue:
        # An operand with no dimensions keeps them, since it counts for less in type promotion.
        wide = {
            k: self._algebra.expanded(v, sizes) for k, v in tensors_in(given).items() if v.sizes
        }
        repeated = [all(is_repeated(v, dim) for v in wide.values()) for dim in range(len(sizes))]
        small = tuple(ONE if is_same else n for n, is_same in zip(sizes, repeated, strict=True))
        arguments = {**given, **{k: self._algebra.expanded(v, small) for k, v in wide.items()}}
        name = name_of(operator)
        found = (
            self._folded(operator, arguments, dtype, small)
            or self._of_ramps(name, arguments, dtype, small)
            or self._as_truth(name, arguments, dtype)
            or self._unchanged(name, arguments, dtype, NEGATIVE_ZERO)
            or self._computed(operator, arguments, dtype, small)
        )
        return self._algebra.expanded(found, sizes)

    def _computed(
        self, operator: Any, arguments: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue:
        """A pointwise result that no rule simplifies, unless the sign of zeros is ignored."""
        result, name = self._algebra.opaque(operator, arguments, dtype, sizes), name_of(operator)
        if name in PASSING_IT_ON and dtype.is_floating_point and isinstance(result, Selection):
            signless = {k: self._signs.ignored(v) for k, v in tensors_in(arguments).items()}
            signless = {**arguments, **signless}
            if kept := self._unchanged(name, signless, dtype, 0.0):
                self._signs.note(result.base, kept)
            elif signless != arguments:
                self._signs.note(result.base, self._pointwise(operator, signless, dtype, sizes))
        return result

    def _folded(
        self, operator: Any, arguments: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue | None:
        def function(*numbers: ElementValue) -> ElementValue:
            return on_numbers(operator, arguments, dict(zip(tensors, numbers, strict=True)))

        tensors = tensors_in(arguments)
        patterns = [value for value in tensors.values() if isinstance(value, Pattern)]
        if len(patterns) == len(tensors) and has_only_constants(arguments):
            with contextlib.suppress(RuntimeError):  # the CPU lacks some dtypes
                return self._formulas.combined(function, patterns, sizes, dtype)
        return None

    def _of_ramps(
        self, name: str, arguments: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue | None:
        a, b = (formula_of(arguments.get(key)) for key in ("self", "other"))
        is_wide = all(value.dtype == torch.int64 for value in tensors_in(arguments).values())
        if a is None or not is_wide:
            return None
        if name in _OF_ONE:
            return self._formulas.ramp(_OF_ONE[name](a), sizes)
        if b is None:
            return None
        if name in _ARITHMETIC and dtype == torch.int64 and arguments.get("alpha", 1) == 1:
            return self._formulas.ramp(_ARITHMETIC[name](a, b), sizes)
        if name == "floor_divide" and self._is_below(a, b, sizes) and dtype == torch.int64:
            return uniform(0, sizes, dtype)
        if name in _COMPARISONS:
            masks = [self._formulas.not_negative(f, sizes) for f in _COMPARISONS[name](a - b)]
            return self._formulas.combined(lambda *m: all(m) != (name == "ne"), masks, sizes, dtype)
        return None

    def _is_below(self, formula: Expr, limit: Expr, sizes: Sizes) -> bool:
        """Whether all elements are from 0 to `limit - 1`."""
        outside = opposite(formula), formula - limit
        return all(self._formulas.is_negative(test, sizes) for test in outside)

    def _as_truth(
        self, name: str, arguments: NamedValues, dtype: torch.dtype
    ) -> TensorValue | None:
        """`x != 0` and `x == 0`, in terms of `x.bool()`."""
        value, other = arguments.get("self"), arguments.get("other")
        if name not in ("eq", "ne") or not isinstance(value, Selection) or other != 0:
            return None
        truth = self.cast(value, torch.bool)
        negated = aten.bitwise_not.default, {"self": truth}, dtype, truth.sizes
        return truth if name == "ne" else self.result(*negated)

    def _unchanged(
        self, name: str, arguments: NamedValues, dtype: torch.dtype, zero: float
    ) -> TensorValue | None:
        """The operand that an operator passes on, as when it multiplies by ones, or adds `zero`."""
        a, b, kept = arguments.get("self"), arguments.get("other"), None
        neutral: float | None = (_NEUTRAL_BOOL if dtype == torch.bool else _NEUTRAL).get(name)
        if name == "add" and dtype.is_floating_point:
            neutral = zero
        if name == "where" and (taken := only_number(arguments["condition"])) is not None:
            kept = a if taken else b
        elif name == "masked_fill" and only_number(arguments["mask"]) is False:
            kept = a
        elif neutral is not None and arguments.get("alpha", 1) == 1:
            is_second = name != "sub" and only_number(a) == neutral
            kept = a if only_number(b) == neutral else b if is_second else None
        return self.cast(kept, dtype) if isinstance(kept, Selection | Ramp | Pattern) else None

    def _aten_arange(
        self, _: Any, arguments: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue | None:
        start, step = formula_of(arguments.get("start", 0)), formula_of(arguments.get("step", 1))
        if start is None or step is None or dtype != torch.int64:
            return None
        return self._formulas.ramp(start + step * indices(1)[0], sizes)

    def _aten_tril(
        self, operator: Any, arguments: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue | None:
        value, diagonal = arguments["self"], formula_of(arguments["diagonal"])
        if not isinstance(value, Pattern) or diagonal is None:
            return None
        above = indices(2)[1] - indices(2)[0] - diagonal
        kept = self._formulas.not_negative(-above if name_of(operator) == "tril" else above, sizes)
        zero = torch.zeros((), dtype=dtype, device="cpu").item()
        return self._formulas.combined(lambda x, k: x if k else zero, [value, kept], sizes, dtype)

    _aten_triu = _aten_tril

    def _aten_index(
        self, _: Any, arguments: NamedValues, __: Any, sizes: Sizes
    ) -> TensorValue | None:
        """Indices that are formulas, and follow each other, select as a view does."""
        value, given = arguments["self"], arguments["indices"]
        used = [dim for dim, index in enumerate(given) if index is not None]
        if used != [*range(used[0], used[-1] + 1)]:
            return None
        own, after = indices(len(sizes)), len(value.sizes) - used[-1] - 1
        moved = dict(zip(reversed(own), reversed(own[: len(own) - after]), strict=False))
        places: list[Expr] = []
        for index in (given[dim] for dim in used):
            place = formula_of(index) if index.dtype == torch.int64 else None
            # A negative index counts from the end, and one that is too large is an error.
            if place is None or not self._is_below(
                place, value.sizes[used[len(places)]], index.sizes
            ):
                return None
            places.append(place.xreplace(moved))
        return self._algebra.taken(
            value, [*own[: used[0]], *places, *own[len(own) - after :]], sizes
        )

    def _aten_sum(
        self, _: Any, arguments: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue | None:
        value = arguments["self"]
        if dtype != torch.int64 or not isinstance(number := only_number(value), int):
            return None
        dims = arguments.get("dim") or range(len(value.sizes))
        count = product(value.sizes[dim] for dim in dims) if value.sizes else ONE
        return self._formulas.ramp(int(number) * count, sizes)

    def _aten_cumsum(
        self, _: Any, arguments: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue | None:
        number = only_number(arguments["self"])
        if dtype != torch.int64 or not isinstance(number, int) or not sizes:
            return None
        return self._formulas.ramp(int(number) * (indices(len(sizes))[arguments["dim"]] + 1), sizes)

    def _aten_all(
        self, operator: Any, arguments: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue | None:
        value, if_empty = self.cast(arguments["self"], torch.bool), name_of(operator) == "all"
        number = if_empty if ZERO in value.sizes else only_number(value)
        has_elements = all(self._formulas.is_negative(-n, ()) for n in value.sizes)
        if number == if_empty or (number is not None and has_elements):
            return uniform(number, sizes, dtype)
        return self._algebra.opaque(operator, {**arguments, "self": value}, dtype, sizes)

    _aten_any = _aten_all

    def _aten_softmax(
        self, operator: Any, given: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue:
        arguments = {**given, "self": self._signs.ignored(given["self"])}
        return self._algebra.opaque(operator, arguments, dtype, sizes)

    _aten__softmax = _aten_log_softmax = _aten__log_softmax = _aten_softmax

    def _aten_scaled_dot_product_attention(
        self, operator: Any, given: NamedValues, dtype: torch.dtype, sizes: Sizes
    ) -> TensorValue:
        if mask := given["attn_mask"]:
            given = {**given, "attn_mask": self._signs.ignored(mask)}
        arguments = {**given, **attention_rule.respelled(self._algebra, given, sizes)}
        return self._algebra.opaque(operator, arguments, dtype, sizes)
