"""Finds from a kernel's IR which elements a launch is sure to write. If unsure, it says none."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy

from ...ir.launches import Patch
from ...symbolic.functions import ONE, ZERO, Expr, Sizes, floor_div
from .binaries import TritonBinary
from .call import Role, TritonArgument, TritonCall
from .internals import Operation
from .writes import read_values

_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "arith.extsi": operator.pos,
    "tt.splat": operator.pos,
    "tt.broadcast": operator.pos,
    "tt.addptr": operator.add,
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
}
# For each comparison of a and b, the number that is negative where it holds.
_EXCESS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "slt": lambda a, b: a - b,
    "sle": lambda a, b: a - b - 1,
    "sgt": lambda a, b: b - a,
    "sge": lambda a, b: b - a - 1,
}


def sole_stores(call: TritonCall, compiled: TritonBinary) -> dict[int, list[Patch]]:
    """See `Alternative.sole_stores`."""
    operations, read = compiled.operations, read_values(compiled.operations)
    passed = {value: call.arguments[index] for index, value in compiled.values.items()}
    tensors = {value: a for value, a in passed.items() if a.slot is not None}
    others = {a.slot for value, a in tensors.items() if value in read or a.role is not Role.POINTER}
    stores: dict[Any, list[Patch]] = {a.slot: [] for a in tensors.values() if a.slot not in others}
    if any(op.name.startswith("cf.") for op in operations):  # such as an early return
        return stores
    bases = {value: sympy.Dummy(integer=True) for value in tensors}
    numbers = {
        value: a.value
        for value, a in passed.items()
        if a.role in (Role.INT, Role.SIZED_CONSTANT) and getattr(a.value, "is_integer", False)
    }
    kernel, entry = _Indices(operations, call.grid, numbers | bases), compiled.kernel.entry
    body = next(op.regions[0] for op in operations if op.name == "tt.func" and op.symbol == entry)
    for address, limits in kernel.stores(body):
        for value, pointer in tensors.items():
            index = sympy.expand(address - bases[value])
            is_own = pointer.slot in stores and not index.has(*bases.values())
            if is_own and (patch := _patch(index, limits, dict(kernel.extents), pointer)):
                stores[pointer.slot].append(patch)
    return stores


class _Indices:
    """Follows a kernel's integers, as expressions in *counters* that each run from 0 to an extent.

    A counter is a program's id, a position along an axis of a block, or the turn of a loop.
    """

    def __init__(
        self, operations: Sequence[Operation], grid: Sizes, known: dict[int, Expr]
    ) -> None:
        self._operations, self._grid, self._known = operations, grid, known
        self._masks: dict[int, list[Expr]] = {}  # each is true where all its numbers are negative
        self._lanes: dict[tuple[int, int], sympy.Symbol] = {}  # by axis and extent
        self.extents: dict[sympy.Symbol, Expr] = {}
        self._programs = dict(zip("xyz", map(self._counter, grid), strict=True))

    def stores(self, region: int) -> Iterator[tuple[Expr, list[Expr]]]:
        """The address and the mask of each store that the region always makes."""
        for op in (op for op in self._operations if op.region == region):
            if op.name == "scf.for":
                yield from self._loop(op)
            elif op.name != "tt.store":
                self._follow(op)
            elif op.operands[0] in self._known:
                limits = self._masks.get(op.operands[2]) if op.operands[2:] else []
                if limits is not None:
                    yield self._known[op.operands[0]], limits

    def _counter(self, extent: Expr) -> sympy.Symbol:
        self.extents[symbol := sympy.Dummy(integer=True)] = extent
        return symbol

    def _lane(self, axis: int, extent: int) -> sympy.Symbol:
        if (axis, extent) not in self._lanes:
            self._lanes[axis, extent] = self._counter(ZERO + extent)
        return self._lanes[axis, extent]

    def _loop(self, op: Operation) -> Iterator[tuple[Expr, list[Expr]]]:
        start, stop, step = map(self._known.get, op.operands[:3])
        if start is None or stop is None or step is None or not (step.is_Integer and step > 0):
            return
        if not (stop - start).has(*self.extents):
            turn = self._counter(floor_div(stop - start + step - 1, step))
            first = next(inner for inner in self._operations if inner.region == op.regions[0])
            self._known[first.block_args[0]] = start + step * turn
            # A store that is the same in each turn is not made if there is no turn.
            yield from (store for store in self.stores(op.regions[0]) if store[0].has(turn))

    def _follow(self, op: Operation) -> None:
        given = [self._known.get(value) for value in op.operands]
        masks = [self._masks.get(value) for value in op.operands]
        literals = [*map(int, re.findall(r"(?:= |^|^dense<)(-?\d+)(?=>? :)", op.text))]
        if op.name == "tt.expand_dims":
            lanes = [(key, lane) for key, lane in self._lanes.items() if key[0] >= literals[0]]
            moved = {lane: self._lane(axis + 1, extent) for (axis, extent), lane in lanes}
            if given[0] is not None:
                self._known[op.results[0]] = given[0].xreplace(moved)
            if masks[0] is not None:
                self._masks[op.results[0]] = [limit.xreplace(moved) for limit in masks[0]]
        elif op.name in ("arith.andi", "tt.splat", "tt.broadcast") and None not in masks:
            self._masks[op.results[0]] = [limit for mask in masks for limit in mask or ()]
        elif None in given:
            return
        elif op.name == "arith.cmpi" and (excess := _EXCESS.get(op.text[:3])):
            self._masks[op.results[0]] = [excess(*given)]
        elif op.name in _ARITHMETIC:
            self._known[op.results[0]] = _ARITHMETIC[op.name](*given)
        elif op.name == "arith.constant" and literals:
            self._known[op.results[0]] = ZERO + literals[0]
        elif op.name == "tt.make_range":
            end, start = literals
            self._known[op.results[0]] = start + self._lane(0, end - start)
        elif op.name == "tt.get_program_id":
            self._known[op.results[0]] = self._programs[op.text[0]]
        elif op.name == "tt.get_num_programs":
            self._known[op.results[0]] = self._grid["xyz".index(op.text[0])]


def _linear(
    expr: Expr, extents: Mapping[sympy.Symbol, Expr]
) -> tuple[Expr, dict[sympy.Symbol, Expr]] | None:
    """The constant term and each counter's factor, or None if counters are multiplied."""
    expr = sympy.expand(expr)
    factors = {counter: expr.coeff(counter) for counter in extents if expr.has(counter)}
    rest = sympy.expand(expr - sum(counter * factor for counter, factor in factors.items()))
    return None if any(x.has(*extents) for x in (rest, *factors.values())) else (rest, factors)


def _patch(
    index: Expr, limits: Sequence[Expr], extents: dict[sympy.Symbol, Expr], pointer: TritonArgument
) -> Patch | None:
    """The elements that `index` picks where all `limits` are negative.

    The counters in a limit must be the digits of one number, as in `program * BLOCK + lane`. That
    number then takes their place, with an extent that ends where the limit does.
    """
    conditions: list[tuple[Expr, Expr]] = []
    pending, numbers = [*limits], set[sympy.Symbol]()
    while pending:
        if (parts := _linear(pending.pop(), extents)) is None:
            return None
        rest, factors = parts
        if not all(factor.is_Integer for factor in factors.values()):
            return None
        count = ONE
        for digit in sorted(factors, key=lambda digit: (factors[digit], extents[digit] != 1)):
            if factors[digit] != count:
                return None
            count *= extents[digit]
            conditions.append((ZERO, extents[digit]))
        conditions.append((-rest, count) if factors else (rest, -ONE))
        if factors:
            number, lowest = sympy.Dummy(integer=True), min(factors, key=factors.__getitem__)
            others = sum(digit * f for digit, f in factors.items() if digit is not lowest)
            joined = {lowest: number - others}
            index, *pending = (sympy.expand(x.xreplace(joined)) for x in (index, *pending))
            if any(x.has(*factors) for x in (index, *pending)):
                return None
            extents[number], numbers = -rest, numbers - {*factors} | {number}
            if count.is_Integer and rest.is_Integer:
                extents[number], conditions[-1] = min(count, -rest), (ZERO, ZERO)
    if (parts := _linear(index, extents)) is None:
        return None
    conditions += ((ONE, extents[number]) for number in numbers - {*parts[1]})
    size = max(int(re.findall(r"\d+", pointer.type)[0]) // 8, 1)  # from a name such as *fp16
    axes = tuple((extents[counter], step * size) for counter, step in parts[1].items())
    return Patch(pointer.value + parts[0] * size, size, axes, tuple(conditions))
