"""Emits the ONNX nodes for one term that is not a kernship node."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from ..errors import UnsupportedError
from ..ir.events import Operand
from ..support import trees
from ..symbolic.domain import Domain
from ..symbolic.functions import ONE, ZERO, Expr
from . import torchlib
from .sizes import SizeGraph, constant
from .terms import Term
from .torchlib import onnx_dtype
from .torchlib import opset as op

_HALVES = (torch.float16, torch.bfloat16)
_ARITHMETIC = {
    getattr(torch.ops.aten, name) for name in ("add", "sub", "rsub", "mul", "div", "pow")
}


def describe(value: Any, dtype: torch.dtype, sizes: Sequence[Expr], domain: Domain) -> Any:
    """Set the dtype and shape of an ONNX value, and return the value.

    A dynamic dimension is named by its expression, so that equal names mean equal sizes.
    """
    value.dtype = onnx_dtype(dtype)
    value.shape = ir.Shape([int(size) if size.is_Integer else domain.text(size) for size in sizes])
    return value


class Translator:
    """Called with a term and the ONNX values of its children, returns the term's ONNX value."""

    def __init__(self, domain: Domain, sizes: SizeGraph) -> None:
        self._domain, self._sizes = domain, sizes

    def __call__(self, term: Term, children: Sequence[Any]) -> Any:
        if term.kind == "compute":
            return self._compute(term, children)
        return describe(self._value(term, *children), term.dtype, term.sizes, self._domain)

    def _value(self, term: Term, child: Any = None) -> Any:
        vector, numbers = self._sizes.vector, term.numbers
        dims = [*term.detail] if isinstance(term.detail, tuple) else []
        match term.kind:
            case "item":
                result = child[term.detail]
                known = result.dtype is not None and result.dtype != onnx_dtype(term.dtype)
                # The result may be the operator's own input. Identity makes a new value, so that
                # `describe` does not overwrite that input's dtype and shape.
                return op.Cast(result, to=onnx_dtype(term.dtype)) if known else op.Identity(result)
            case "reshape":
                return op.Reshape(child, vector(term.sizes), allowzero=1)
            case "permute":
                return op.Transpose(child, perm=dims)
            case "expand":
                return op.Expand(child, vector(term.sizes))
            case "select":
                # Unlike Gather, Slice reads its index from CPU memory, where sizes are computed.
                bounds = (vector([numbers[0] + step]) for step in (0, 1))
                return op.Squeeze(op.Slice(child, *bounds, constant(dims)), constant(dims))
            case "slice":
                end = numbers[0] + term.sizes[dims[0]] * numbers[1]
                return op.Slice(
                    child, vector(numbers[:1]), vector([end]), constant(dims), vector(numbers[1:])
                )
            case "cast":
                return op.Cast(child, to=onnx_dtype(term.dtype))
            case "full" | "empty":
                return op.Expand(
                    self._number(numbers[0] if numbers else ZERO, term.dtype), vector(term.sizes)
                )
            case "strided":
                index = self._sizes.scalar(numbers[0])
                for size, stride in zip(term.sizes, numbers[1:], strict=True):
                    steps = op.Range(*map(self._sizes.scalar, (ZERO, size, ONE)))
                    index = op.Add(
                        op.Unsqueeze(index, [-1]), op.Mul(steps, self._sizes.scalar(stride))
                    )
                return op.Gather(child, index, axis=0)
        raise UnsupportedError(
            f"ONNX cannot view {term.child.dtype} as {term.dtype}; clone() the view first"
        )

    def _number(self, expr: Expr, dtype: torch.dtype) -> Any:
        if expr.free_symbols:
            value = self._sizes.scalar(expr)
            if not self._domain.is_float(expr):
                # Copying a size from the CPU to the GPU would rule out CUDA graphs. Range creates
                # the value on the GPU without a copy.
                value = op.Squeeze(op.Range(value, self._sizes.scalar(expr + 1), constant(1)))
            return describe(op.Cast(value, to=onnx_dtype(dtype)), dtype, (), self._domain)
        plain = self._domain.value(expr, {})
        exact = torch.tensor(
            plain, dtype=torch.float64 if isinstance(plain, float) else torch.int64
        )
        return describe(op.Constant(value=ir.tensor(exact.to(dtype))), dtype, (), self._domain)

    def _compute(self, term: Term, tensors: Sequence[Any]) -> Sequence[Any]:
        """Call an operator's torchlib function, after applying PyTorch's type promotion."""
        _, operator, (args, kwargs) = term.detail
        slots = {**dict(enumerate(args)), **dict(kwargs)}

        def fill(argument: Any, tensor: Any, number: Any) -> Any:
            def value(item: Any, _: trees.KeyPath) -> Any:
                if not isinstance(item, Operand):
                    return item
                return tensor(item.index) if item.is_tensor else number(term.numbers[item.index])

            return trees.fold(argument, value, lambda _, items: [*items.values()])

        def example(index: int) -> torch.Tensor:
            child = term.children[index]
            return torch.empty([1] * len(child.sizes), dtype=child.dtype, device="meta")

        def split(values: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
            return [values[i] for i in range(len(args))], {name: values[name] for name, _ in kwargs}

        kinds = {
            k: fill(v, example, lambda e: 1.0 if self._domain.is_float(e) else 1)
            for k, v in slots.items()
        }
        dtypes = torchlib.promoted_dtypes(operator, *split(kinds))
        if operator.overloadpacket in _ARITHMETIC and not all(
            self._fits(n, term.dtype) for n in term.numbers
        ):
            dtypes = dict.fromkeys(dtypes, torch.float32)

        def convert(position: int | str, item: Any) -> Any:
            dtype = dtypes.get(position)

            def tensor(index: int) -> Any:
                child = term.children[index]
                if dtype in (None, child.dtype):
                    return tensors[index]
                return describe(
                    op.Cast(tensors[index], to=onnx_dtype(dtype)), dtype, child.sizes, self._domain
                )

            def number(expr: Expr) -> Any:
                if dtype and (expr.free_symbols or torchlib.takes_tensor(operator, position)):
                    return self._number(expr, dtype)
                if expr.free_symbols:
                    return self._sizes.scalar(expr)
                plain = self._domain.value(expr, {})
                return (
                    float(plain or 0)
                    if dtype and dtype.is_floating_point and type(plain) is int
                    else plain
                )

            return torchlib.plain_argument(position, fill(item, tensor, number))

        call_args, call_kwargs = split({k: convert(k, v) for k, v in slots.items()})
        result = torchlib.function_for(operator)(*call_args, **call_kwargs)
        results = [*result] if isinstance(result, tuple | list) else [result]
        if set(dtypes.values()) == {torch.float32} and term.dtype in _HALVES:
            results[0] = op.Cast(results[0], to=onnx_dtype(term.dtype))
        return results

    def _fits(self, number: Expr, dtype: torch.dtype) -> bool:
        """Whether a scalar operand is known to be within the range of a 16-bit float `dtype`.

        PyTorch keeps the scalar operand of such a tensor in float32, whereas ONNX would round it to
        the tensor's dtype. Always true for other dtypes.
        """
        if dtype not in _HALVES:
            return True
        value = None if number.free_symbols else self._domain.value(number, {})
        limits = torch.finfo(dtype)
        return value is not None and (value == 0 or limits.tiny <= abs(value) <= limits.max)
