"""Traces a run into an FX graph of the operators that Inductor and our primitives know."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from ...errors import root_cause, summary
from ...ir.events import Operand
from ...support import trees
from ...symbolic.functions import Expr
from ...tracing import internals
from ..builtin import casts, needless_copies, row_products
from ..primitives import (
    DECOMPOSITIONS,
    NAMED_DECOMPOSITIONS,
    STORED_STRIDES,
    TF32,
    CannotLowerError,
)
from ..runs import OperatorRun, RunValue
from ..supported import TENSOR_OVERLOADS
from ..transfers import is_byte_float
from .shapes import DEVICE, Shapes

aten, prims = torch.ops.aten, torch.ops.prims

_AUTOGRAD = torch.DispatchKey.Autograd
_HALVES = (torch.float16, torch.bfloat16)
# With a 16-bit tensor, these keep a number operand in float32.
_ARITHMETIC = {aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.floor_divide}
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}


class ValueLoweringError(Exception):
    """A run cannot be lowered. `index` is that of the value to blame, if one is known."""

    def __init__(self, reason: str, index: int | None = None) -> None:
        super().__init__(reason)
        self.index = index


@dataclass
class TracedRun:
    """A run as a graph, whose inputs are its symbols, its float scalars and then its tensors."""

    module: torch.fx.GraphModule
    inputs: list[Any]
    symbols: list[Expr]
    floats: list[Expr]
    origins: dict[str, int]  # for each operator in the graph, the first value that it is part of


def _floats(run: OperatorRun, shapes: Shapes) -> list[tuple[Expr, torch.dtype]]:
    """The run-time floats that the run uses, in the precisions in which it may need them."""
    numbers = dict.fromkeys(n for value in run.values for n in value.numbers)
    floats = [n for n in numbers if n.free_symbols and shapes.domain.is_float(n)]
    return [(n, dtype) for n in floats for dtype in (torch.float32, torch.float64)]


def trace(
    run: OperatorRun, shapes: Shapes, decompositions: dict[Any, Callable[..., Any]]
) -> TracedRun:
    symbols, floats = shapes.integers, _floats(run, shapes)
    given = (value for value in run.values if value.kind == "input")
    tensors = [shapes.empty(casts.held_as(v.dtype), v.sizes, v.numbers) for v in given]
    origins: dict[str, int] = {}

    def function(*inputs: Any) -> tuple[torch.Tensor, ...]:
        evaluator = _Evaluator(run, shapes, dict(zip(floats, inputs[len(symbols) :], strict=False)))
        return evaluator.run(inputs[len(symbols) + len(floats) :], origins)

    with shapes.mode:
        # Inductor passes a 0-d CPU tensor to a kernel by value.
        scalars = [torch.empty((), dtype=dtype, device="cpu") for _, dtype in floats]
        inputs = [*shapes.numbers(symbols), *scalars, *tensors]
        module = make_fx(function, decompositions, tracing_mode="symbolic")(*inputs)
    casts.cancel_bit_casts(module.graph)
    needless_copies.drop(module.graph)
    module.graph.eliminate_dead_code()
    row_products.merge_siblings(module.graph)
    _update_in_place(module.graph)
    for cast in module.graph.find_nodes(
        op="call_function", target=prims.convert_element_type.default
    ):
        # Inductor computes in float32, and really rounds to 16 bits only at nodes with this mark.
        cast.meta["low_precision_pointwise_barrier"] = True
    return TracedRun(module, inputs, symbols, [expr for expr, _ in floats], origins)


def _update_in_place(graph: torch.fx.Graph) -> None:
    """Let a scatter write into an input, in place of copying the input there and back."""
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, scatter = copy.args[:2]
        if (
            scatter.target in _IN_PLACE
            and set(target.users) == {scatter, copy}
            and [item is target for item in trees.leaves(scatter.args)].count(True) == 1
            and scatter.args[0] is target
        ):
            scatter.target = _IN_PLACE[scatter.target]
            copy.replace_all_uses_with(scatter)
            graph.erase_node(copy)


class _Evaluator:
    """Computes a run's values with PyTorch, on the fake tensors that are being traced.

    A value whose dtype is an 8-bit float is a tensor of `uint8`.
    """

    def __init__(
        self, run: OperatorRun, shapes: Shapes, floats: dict[tuple[Expr, torch.dtype], torch.Tensor]
    ) -> None:
        self._run, self._shapes, self._floats = run, shapes, floats
        self._made: dict[int, Any] = {}
        self._from_inputs: set[int] = set()  # the values that depend on a tensor from outside
        for index, value in enumerate(run.values):
            if value.kind == "input" or self._from_inputs.intersection(value.operands):
                self._from_inputs.add(index)

    def run(self, inputs: Sequence[Any], origins: dict[str, int]) -> tuple[torch.Tensor, ...]:
        run, made, given = self._run, self._made, iter(inputs)
        mode: Any = get_proxy_mode()
        needed, seen = self._needed(), len(mode.tracer.graph.nodes)
        stored = {
            item.operands[0]: self._shapes.numbers(strides)
            for index, strides in run.outputs
            if (item := run.values[index]).kind == "item" and item.detail == 0
        }
        for index, value in enumerate(run.values):
            if value.kind == "input":
                made[index] = next(given)
            elif index in needed:
                STORED_STRIDES.set(stored.get(index))
                TF32.set(value.tf32)
                try:
                    made[index] = self._evaluate(value, *(made[i] for i in value.operands))
                except Exception as failure:
                    cause = root_cause(failure)
                    ours = isinstance(cause, CannotLowerError)
                    reason = str(cause) if ours else f"cannot be lowered: {summary(failure)}"
                    raise ValueLoweringError(reason, index) from failure
                nodes = mode.tracer.graph.nodes
                for node, _ in zip(reversed(nodes), range(len(nodes) - seen), strict=False):
                    origins.setdefault(str(node.target), index)
                seen = len(nodes)
        STORED_STRIDES.set(None)
        TF32.set(False)
        # A result that is a view of an input would change when that input is updated.
        held = {internals.storage_id(tensor) for tensor in inputs}

        def own(index: int) -> Any:
            return made[index].clone() if internals.storage_id(made[index]) in held else made[index]

        outputs = tuple(own(index) for index, _ in run.outputs)
        for target, new in [(made[target], own(index)) for target, index in run.updates]:
            target.copy_(new)
        return outputs

    def _needed(self) -> set[int]:
        """The values that are stored, the assertions, and all that they are made from."""
        run = self._run
        needed = {index for index, _ in run.outputs} | {index for _, index in run.updates}
        operands = {i for value in run.values for i in value.operands}
        for index, value in reversed([*enumerate(run.values)]):
            if index in needed or (value.kind == "compute" and index not in operands):
                needed.update((index, *value.operands))
        return needed

    def _evaluate(self, value: RunValue, *operands: Any) -> Any:
        if value.kind == "compute":
            return self._compute(value, operands)
        sizes, dtype = self._shapes.numbers(value.sizes), value.dtype
        if value.kind == "full":
            return self._full(value.numbers[0], sizes, dtype)
        (parent,) = operands
        source = self._run.values[value.operands[0]]
        assert dtype is not None
        if value.kind in ("reshape", "expand") and source.sizes == value.sizes:
            return parent
        match value.kind:
            case "item":
                # A decomposition may leave its result in the dtype that it computed in.
                item = parent[value.detail] if isinstance(parent, tuple | list) else parent
                if [*item.shape] != sizes:
                    raise CannotLowerError("gives another shape on a GPU than in the trace")
                if item.itemsize == 1 and is_byte_float(dtype):
                    return item.view(torch.uint8)
                return casts.convert(item, item.dtype, dtype)
            case "cast":
                assert source.dtype is not None
                return casts.convert(parent, source.dtype, dtype)
            case "reshape":
                return parent.clone(memory_format=torch.contiguous_format).view(sizes)
            case "permute":
                return parent.permute(value.detail)
            case "expand":
                return parent.expand(sizes)
            case "bitcast":
                return casts.reinterpreted(parent, casts.held_as(dtype))
        (dim,), (start, *step) = value.detail, self._shapes.numbers(value.numbers)
        if value.kind == "select":
            return parent.select(dim, start)
        end = start + (sizes[dim] - 1) * step[0] + 1 if sizes[dim] != 0 else start
        return aten.slice(parent, dim, start, end, step[0])

    def _is_variable(self, number: Expr) -> bool:
        return (number, torch.float32) in self._floats

    def _full(self, number: Expr, sizes: list[Any], dtype: Any) -> Any:
        if not self._is_variable(number):
            return casts.full(sizes, self._shapes.number(number), dtype, DEVICE)
        exact = torch.float32 if dtype in (*_HALVES, torch.float32) else torch.float64
        ones = torch.ones(sizes, dtype=exact, device=DEVICE)
        return casts.convert(ones * self._floats[number, exact], exact, dtype)

    def _compute(self, value: RunValue, tensors: Sequence[Any]) -> Any:
        operator, (args, kwargs) = value.detail
        packet, dtype = operator.overloadpacket, tensors[0].dtype if tensors else None
        # A scalar such as torch.tensor(1e5) lives on the CPU, where it acts as a number.
        shaped = [
            x
            for x, index in zip(tensors, value.operands, strict=True)
            if x.dim() or len(tensors) == 1 or index in self._from_inputs
        ]
        widens = packet in _ARITHMETIC and len(shaped) == 1 and shaped[0].dtype in _HALVES
        if widens:
            dtype = tensors[0].dtype if len(tensors) == 1 else torch.result_type(*tensors)
            tensors = [x.to(torch.promote_types(dtype, torch.float32)) for x in tensors]
        variable = any(map(self._is_variable, value.numbers))
        if variable:
            named = dict(kwargs)
            operator = (
                aten.div.Tensor_mode if "rounding_mode" in named else TENSOR_OVERLOADS[packet]
            )

        def operand(item: Any, path: trees.KeyPath) -> Any:
            if not isinstance(item, Operand):
                return DEVICE if isinstance(item, torch.device) else item
            if item.is_tensor:
                return tensors[item.index]
            number = value.numbers[item.index]
            if variable and path[0] == 0 and (packet not in _ARITHMETIC or path[1] < 2):
                wide = torch.float64 if dtype == torch.float64 else torch.float32
                return self._full(number, [], wide)
            return self._shapes.number(number)

        positional, keywords = trees.fold(
            (args, [item for _, item in kwargs]), operand, lambda _, items: [*items.values()]
        )
        named = dict(zip((name for name, _ in kwargs), keywords, strict=True))
        if "device" in internals.named_arguments(operator, (), {}):
            named["device"] = DEVICE
        operands = zip(tensors, value.operands, strict=True)
        dtypes: dict[int, Any] = {id(x): self._run.values[i].dtype for x, i in operands}
        if any(map(is_byte_float, dtypes.values())):
            named = internals.named_arguments(operator, positional, named)
            return casts.call_with_byte_floats(operator, named, dtypes)
        # The dispatcher would take some operators apart before our decomposition saw them.
        early = internals.is_composite(operator) or _AUTOGRAD in operator.py_kernels
        ours = NAMED_DECOMPOSITIONS.get(operator.name()) or (early and DECOMPOSITIONS.get(operator))
        result = (ours or operator)(*positional, **named)
        return result.to(dtype) if widens else result
