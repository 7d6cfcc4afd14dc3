"""The values that the proof of shortcuts compares must stand for the right elements."""

import itertools
import random

import pytest
import sympy
import torch

from kernship._native import SymbolKind
from kernship.symbolic.domain import Domain, Variable
from kernship.symbolic.functions import ONE, product
from kernship.tracing.shortcuts.algebra import Algebra
from kernship.tracing.shortcuts.facts import Facts
from kernship.tracing.shortcuts.formulas import Formulas
from kernship.tracing.shortcuts.rules import Rules
from kernship.tracing.shortcuts.values import Pattern, Ramp, Selection, indices

aten = torch.ops.aten


class Workbench:
    """Makes values of symbolic sizes, each beside the tensor that it means at `point`."""

    def __init__(self, seed):
        self.chance, domain = random.Random(seed), Domain()
        self.n, self.m = (domain.add(Variable(name, SymbolKind.Size, 2, 6)) for name in "nm")
        self.point = {symbol: self.chance.randint(2, 6) for symbol in (self.n, self.m)}
        # The formulas are simplified at other sizes than they are checked at.
        self.algebra = Algebra(Formulas(domain, (), {self.n: 3, self.m: 3}))
        self.rules, self.sources = Rules(self.algebra, lambda value: value), {}

    def plain(self, exprs):
        return [int(sympy.sympify(expr).xreplace(self.point)) for expr in exprs]

    def source(self, *sizes):
        value = self.algebra.opaque(len(self.sources), {}, torch.int64, sympy.Tuple(*sizes).args)
        self.sources[value.base] = torch.randint(1000, self.plain(sizes))
        return value, self.sources[value.base]

    def arange(self, size, dim):
        ramp = self.rules.result(aten.arange.default, {}, torch.int64, (size,))
        sizes = (size, ONE) if dim == 0 else (ONE, size)
        return self.algebra.reshaped(ramp, sizes), torch.arange(*self.plain([size])).view(
            self.plain(sizes)
        )

    def call(self, operator, /, **operands):
        """A pointwise operator on numbers, and on pairs of a value and its tensor."""
        values, tensors = (
            {name: x[side] if isinstance(x, tuple) else x for name, x in operands.items()}
            for side in (0, 1)
        )
        shapes = zip(*(x[0].sizes for x in operands.values() if isinstance(x, tuple)), strict=True)
        sizes = tuple(next((n for n in ns if n != 1), ONE) for ns in shapes)
        tensor = operator(**tensors)
        return self.rules.result(operator, values, tensor.dtype, sizes), tensor

    def viewed(self, value, tensor):
        """A random view, or copy with another shape."""
        algebra, chance, sizes = self.algebra, self.chance, [*value.sizes]
        dim, places = chance.randrange(len(sizes)), [*indices(len(sizes))]
        kind = chance.choice(["permute", "merge", "split", "slice", "repeat"])
        if kind == "permute":
            dims = chance.sample(range(len(sizes)), len(sizes))
            return algebra.permuted(value, dims), tensor.permute(dims)
        if kind == "slice" and sizes[dim].subs({self.n: 2, self.m: 2}) > 1:
            start = chance.randint(0, 1)
            places[dim], sizes[dim] = places[dim] + start, sizes[dim] - 1
            part = tensor.narrow(dim, start, tensor.shape[dim] - 1)
            return algebra.taken(value, places, (*sizes,)), part
        if kind == "repeat" and len(sizes) < 4:
            sizes = (sympy.Integer(2), *sizes)
            return algebra.expanded(value, sizes), tensor.expand(self.plain(sizes))
        if kind == "merge":
            sizes[dim : dim + 2] = [sympy.expand(product(sizes[dim : dim + 2]))]
        elif kind == "split":
            part = chance.choice([ONE, 2 * ONE, self.n, self.m])
            if (rest := sympy.cancel(sizes[dim] / part)).is_integer:
                sizes[dim : dim + 1] = chance.sample([part, rest], 2)
        return algebra.reshaped(value, (*sizes,)), tensor.reshape(self.plain(sizes))

    def meaning(self, value):
        sizes = self.plain(value.sizes)
        grids = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")

        def at_each(formula):
            function = sympy.lambdify(indices(len(sizes)), formula.xreplace(self.point), "math")
            return torch.as_tensor(function(*grids)).expand(sizes)

        if isinstance(value, Ramp):
            return at_each(value.formula)
        if isinstance(value, Pattern):
            result, count = torch.zeros(sizes, dtype=value.dtype), torch.zeros(sizes)
            for tests, number in value.rows:
                inside = torch.ones(sizes, dtype=torch.bool)
                for test in tests:
                    inside &= at_each(test) >= 0
                result[inside], count = number, count + inside
            assert (count == 1).all()
            return result
        base = self.base(value.base)
        start = sum(map(int.__mul__, self.plain(value.start), base.stride()))
        strides = [0 if s.dim is None else s.step * base.stride(s.dim) for s in value.segments]
        extents = self.plain(segment.size for segment in value.segments)
        return base.as_strided(extents, self.plain(strides), start).reshape(sizes)

    def base(self, opaque):
        if opaque in self.sources:
            return self.sources[opaque]
        given = {
            name: self.meaning(x) if isinstance(x, Selection | Ramp | Pattern) else x
            for name, x in opaque.arguments.items()
        }
        sizes = self.plain(opaque.sizes)
        if opaque.operator == "taken":
            places = (self.meaning(Ramp(place, opaque.sizes)) for place in given["places"])
            made = given["self"][*places]
        else:
            made = given["self"] if opaque.operator == "reshaped" else opaque.operator(**given)
        return made.reshape(sizes).clone(memory_format=torch.contiguous_format)


def random_mask(bench):
    chance, row, column = bench.chance, bench.arange(bench.n, 0), bench.arange(bench.m, 1)
    distance = bench.call(aten.sub.Tensor, self=row, other=column)
    ramp = chance.choice([row, column, distance, bench.call(aten.abs.default, self=distance)])
    comparison = chance.choice([aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne]).Scalar
    if chance.random() < 0.2:
        ramp = bench.call(aten.floor_divide.Scalar, self=ramp, other=chance.randint(4, 7))
    return bench.call(comparison, self=ramp, other=chance.randint(-2, 6))


def check(bench, pair):
    assert torch.equal(bench.meaning(pair[0]), pair[1])


@pytest.mark.parametrize("seed", range(60))
def test_views_select_the_right_elements(seed):
    bench = Workbench(seed)
    pair = bench.source(bench.n, 4, bench.m)
    for _ in range(8):
        check(bench, pair := bench.viewed(*pair))


@pytest.mark.parametrize("seed", range(60))
def test_masks_have_the_right_elements(seed):
    bench = Workbench(seed)
    pair = random_mask(bench)
    for _ in range(2):
        joined = bench.chance.choice([aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor]).Tensor
        check(bench, pair := bench.call(joined, self=pair, other=random_mask(bench)))
    triangle, diagonal = (
        bench.chance.choice([aten.tril, aten.triu]).default,
        bench.chance.randint(-1, 2),
    )
    check(bench, bench.call(triangle, self=pair, diagonal=diagonal))
    x, y = (bench.source(bench.n, bench.m) for _ in range(2))
    check(bench, bench.call(aten.where.self, condition=pair, self=x, other=y))
    check(bench, bench.call(aten.mul.Tensor, self=x, other=pair))
    for _ in range(3):
        check(bench, pair := bench.viewed(*pair))


@pytest.mark.parametrize("seed", range(60))
def test_what_is_known_of_one_view_is_applied_only_where_it_holds(seed):
    bench = Workbench(seed)
    value, tensor = source = bench.source(bench.n, 4, bench.m)
    facts, tested, read = (
        Facts(bench.algebra),
        (value, torch.arange(tensor.numel()).view_as(tensor)),
        source,
    )
    for _ in range(2):
        tested = bench.viewed(*tested)
    tensor.view(-1)[tested[1]] = -1
    facts.learn(tested[0], -1)
    for _ in range(3):
        read = bench.viewed(*read)
        check(bench, (facts.applied(read[0]), read[1]))


def test_different_ways_to_the_same_elements_give_equal_values():
    bench = Workbench(0)
    algebra, n, m, (value, _) = bench.algebra, bench.n, bench.m, bench.source(bench.n, bench.m, 8)
    two, four = sympy.Integer(2), sympy.Integer(4)
    ways = itertools.permutations([(n * m, two * four), (n, m, two, four), (n, m * two, four)], 2)
    shaped = {
        algebra.reshaped(algebra.reshaped(algebra.reshaped(value, a), b), value.sizes)
        for a, b in ways
    }
    assert shaped == {value}


@pytest.mark.parametrize("seed", range(40))
def test_a_softmax_that_ignores_added_zeros_gets_the_right_elements(seed):
    bench = Workbench(seed)

    def floats(pair):
        return bench.call(aten._to_copy.default, self=pair, dtype=torch.float64)

    pair = floats(bench.source(bench.n, 4, bench.m))
    for _ in range(4):
        pair = bench.call(aten.add.Tensor, self=bench.viewed(*pair), other=0.0)
        operator = bench.chance.choice([aten.add, aten.sub, aten.mul]).Tensor
        other = bench.chance.choice([floats(bench.source(*pair[0].sizes)), 0.0, 0.5])
        pair = bench.viewed(*bench.call(operator, self=pair, other=other))
    value, tensor = pair
    result = bench.rules.result(
        aten.softmax.int, {"self": value, "dim": 0}, value.dtype, value.sizes
    )
    check(bench, (result.base.arguments["self"], tensor))
