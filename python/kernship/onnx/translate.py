"""Emits the ONNX nodes for one term that is not a kernship node."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ..ir.events import Source
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import ZERO, free_symbols
from .builder import cast, constant, describe, op
from .listed import table
from .listed.calls import MAX_RANK, OperatorCall, TensorOperand, named
from .sizes import SizeGraph
from .terms import VIEW_KINDS, Term


def has_onnx_form(term: Term) -> bool:
    """Whether the list allows a view, cast or fill as an ONNX node. Other terms always pass."""
    if term.kind in ("source", "compute", "item", "result"):
        return True
    if term.dtype not in table.MOVABLE or any(
        len(tensor.sizes) > MAX_RANK for tensor in (term, *term.children)
    ):
        return False
    if term.kind == "cast":
        return (term.child.dtype, term.dtype) in table.CASTS
    if term.kind in ("full", "empty"):
        # ONNX Runtime would make any other on the CPU, and the copy would rule out CUDA graphs.
        return not free_symbols((*term.sizes, *term.numbers))
    return term.kind in VIEW_KINDS


class Translator:
    """Called with a term and the ONNX values of its children, returns the term's ONNX value.

    The nodes run only for calls in `region`.
    """

    def __init__(
        self,
        domain: Domain,
        region: Region,
        sizes: SizeGraph,
        weights: Mapping[Source, torch.Tensor],
    ) -> None:
        self._domain, self._region, self._sizes, self._weights = domain, region, sizes, weights

    def __call__(self, term: Term, children: Sequence[Any]) -> Any:
        if term.kind == "compute":
            return self._compute(term, children)
        return describe(self._value(term, *children), term.dtype, term.sizes, self._domain)

    def _value(self, term: Term, child: Any = None) -> Any:
        vector, numbers = self._sizes.vector, term.numbers
        dims = [*term.detail] if isinstance(term.detail, tuple) else []
        match term.kind:
            case "item":
                return child[term.detail]
            case "reshape":
                return op.Reshape(child, vector(term.sizes), allowzero=1)
            case "permute":
                return op.Transpose(child, perm=dims)
            case "expand":
                return op.Expand(child, vector(term.sizes))
            case "select":
                # Unlike Gather, Slice reads its index from CPU memory, where sizes are computed.
                bounds = (vector([numbers[0] + step]) for step in (0, 1))
                return op.Squeeze(op.Slice(child, *bounds, dims), dims)
            case "slice":
                end = numbers[0] + term.sizes[dims[0]] * numbers[1]
                return op.Slice(
                    child, vector(numbers[:1]), vector([end]), dims, vector(numbers[1:])
                )
            case "cast":
                return cast(child, term.dtype)
        plain = self._domain.value((*numbers, ZERO)[0], {})
        exact = torch.tensor(plain, dtype=torch.float64 if type(plain) is float else torch.int64)
        return op.Expand(constant(exact, term.dtype), vector(term.sizes))

    def _weight(self, term: Term) -> torch.Tensor | None:
        return self._weights.get(term.detail) if term.kind == "source" else None

    def _compute(self, term: Term, values: Sequence[Any]) -> Sequence[Any]:
        _, operator, arguments = term.detail
        tensors = [
            TensorOperand(child.dtype, child.sizes, value, weight=self._weight(child.root))
            for child, value in zip(term.children, values, strict=True)
        ]
        numbers = [self._domain.value(number, {}) for number in term.numbers]
        call = OperatorCall(
            operator,
            named(operator, arguments, tensors, numbers),
            term.dtype,
            self._domain,
            self._region,
            self._sizes.vector,
        )
        result = table.BY_OPERATOR[operator].write(call)
        return result if isinstance(result, list) else [result]


def keep_sums_apart(graph: ir.Graph) -> None:
    """Write an Add that feeds a Softmax or a LayerNormalization as Sum.

    ONNX Runtime would merge such an Add into a kernel that computes otherwise: one does not round
    the sum, and the other takes the variance as a difference of large squares.
    """
    passing = ("Reshape", "Transpose", "Cast", "Slice", "Expand", "Squeeze", "Unsqueeze", "Concat")
    pending = [n for n in graph.all_nodes() if n.op_type in ("Softmax", "LayerNormalization")]
    while pending:
        operand = pending.pop().inputs[0]
        producer = operand.producer() if operand else None
        if producer and producer.op_type == "Add":
            producer.op_type = "Sum"
        elif producer and producer.op_type in passing:
            pending.append(producer)
