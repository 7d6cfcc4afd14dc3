"""Tells cuTile's compiler what it may assume of each argument."""

from collections.abc import Mapping, Sequence
from typing import Any

from cuda.tile import compilation

from . import internals
from .alternatives import TileFacts
from .arguments import Array, Group, TileArgument, TileConstant, TileScalar, passed
from .facts import MULTIPLE, Fact, Kind, stride_multiple


class TileSignature:
    """`sharing` gives a label to each array, by its number, that may overlap others so labelled."""

    def __init__(
        self, arguments: Sequence[TileArgument], facts: TileFacts, sharing: Mapping[int, int]
    ) -> None:
        self._facts, self._sharing = facts, sharing
        self._arrays = [item for item in passed(arguments) if isinstance(item, Array)]
        self.parameters = [*map(self._constraint, arguments)]
        self.passed = [*map(self._constraint, passed(arguments))]

    def named(self, function: str) -> Any:
        """In the oldest convention that fits, as eager launches are, whose cache it then shares."""
        conventions = compilation.CallingConvention
        for convention in (conventions.cutile_python_v1(), conventions.cutile_python_v2()):
            try:
                signature = compilation.KernelSignature(self.parameters, convention)
                break
            except ValueError:
                continue
        else:
            signature = compilation.KernelSignature(self.parameters, conventions.cutile_python_v3())
        return signature.with_mangled_symbol(function)

    def _constraint(self, argument: TileArgument) -> Any:
        match argument:
            case TileConstant(value):
                return compilation.ConstantConstraint(value)
            case TileScalar(dtype=dtype):
                return compilation.ScalarConstraint(internals.native_dtype(dtype))
            case Group(kind, items):
                inner = [*map(self._constraint, items)]
                if kind is tuple:
                    return compilation.TupleConstraint(inner)
                return compilation.DataclassConstraint(kind, inner)
            case Array():
                return self._array(argument)

    def _array(self, array: Array) -> Any:
        index, dims = self._arrays.index(array), range(len(array.sizes))
        kinds = {fact.kind for fact in self._facts if fact.array == index}

        def where(kind: Kind, value: int) -> dict[int, int]:
            return {dim: value for dim in dims if Fact(index, kind, (dim,)) in self._facts}

        def listed(values: dict[int, int], default: int | None) -> list[int | None]:
            return [values.get(dim, default) for dim in dims]

        return compilation.ArrayConstraint(
            array.dtype,
            len(dims),
            index_dtype=internals.native_dtype(array.index),
            stride_lower_bound_incl=0,
            alias_groups=[f"shared{self._sharing[index]}"] if index in self._sharing else [],
            may_alias_internally=Kind.DISJOINT not in kinds,
            shape_constant=listed(where(Kind.UNIT_SIZE, 1) | array.static_sizes, None),
            stride_constant=listed(where(Kind.UNIT_STRIDE, 1) | array.static_strides, None),
            shape_divisible_by=listed(where(Kind.ROUND_SIZE, MULTIPLE), 1),
            stride_divisible_by=listed(where(Kind.ROUND_STRIDE, stride_multiple(array)), 1),
            base_addr_divisible_by=MULTIPLE if Kind.ALIGNED in kinds else 1,
        )
