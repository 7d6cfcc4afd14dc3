"""What an entry of the list is, and what it is told about a call."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...ir.events import Operand
from ...support import trees
from ...symbolic.domain import Domain, Region
from ...symbolic.functions import Expr, Sizes, at_most
from ...tracing import internals
from ..builder import cast

HALVES = (torch.float16, torch.bfloat16)
MAX_RANK = 8  # of a tensor in ONNX Runtime's CUDA kernels, and in TensorRT


@dataclass(frozen=True)
class TensorOperand:
    """A tensor among the arguments of a call."""

    dtype: torch.dtype
    sizes: Sizes
    value: Any = None  # its ONNX value, once the graph is being written
    # Whether the host could compute it before any call, and so fold it into its neighbours.
    is_constant: bool = False
    weight: torch.Tensor | None = None  # the model's own unwritten tensor that it is a view of

    @property
    def rank(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True)
class OperatorCall:
    """One call of an operator. `call["dim"]` is its argument of that name."""

    operator: Any
    arguments: dict[str, Any]
    dtype: torch.dtype  # of the first result
    domain: Domain
    region: Region
    # Makes the ONNX value of a list of sizes, once the graph is being written.
    shape: Callable[[Sequence[Expr]], Any] = list

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def proves(self, claim: Expr) -> bool:
        return self.domain.proves(claim, self.region)

    def never_zero(self, *sizes: Expr) -> bool:
        return all(self.proves(at_most(1, size)) for size in sizes)

    def same(self, a: Expr, b: Expr) -> bool:
        return self.domain.equal(a, b, self.region)

    def per_dimension(self, name: str, count: int) -> list[int]:
        """An argument such as a stride, which may give one number for all dimensions."""
        given = [self[name]] if isinstance(self[name], int) else [*self[name]]
        return given * count if len(given) == 1 else given

    def wide(self, operand: TensorOperand) -> Any:
        """The operand in the dtype in which PyTorch computes: float32 for a 16-bit float."""
        return cast(operand.value, torch.float32) if operand.dtype in HALVES else operand.value

    def narrow(self, value: Any) -> Any:
        """The inverse of `wide`, for the result."""
        return cast(value, self.dtype) if self.dtype in HALVES else value

    @property
    def wide_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype in HALVES else self.dtype


def named(
    operator: Any, arguments: Any, tensors: Sequence[TensorOperand], numbers: Sequence[Any]
) -> dict[str, Any]:
    """A `Compute` event's arguments by name, with each `Operand` replaced by its value."""

    def value(item: Any, _: trees.KeyPath) -> Any:
        if isinstance(item, Operand):
            return (tensors if item.is_tensor else numbers)[item.index]
        return item

    def filled(argument: Any) -> Any:
        return trees.fold(argument, value, lambda _, items: [*items.values()])

    positional, keywords = arguments
    return internals.named_arguments(
        operator, [*map(filled, positional)], {name: filled(item) for name, item in keywords}
    )


class Standing(enum.Enum):
    """How much is gained by leaving an operator to the host."""

    # The host's library is far faster than a kernship node, so it always stays.
    PRODUCT = enum.auto()
    # Every host folds it into the weights of a product before it, so it stays after one.
    FOLDED = enum.auto()
    # TensorRT fuses it with a product before it, so it stays after one in an export for TensorRT.
    FUSED = enum.auto()
    # It stays unless it can be fused into a kernship node next to it.
    PLAIN = enum.auto()


def always(_: OperatorCall) -> bool:
    return True


def never(_: OperatorCall) -> bool:
    return False


def in_halves(call: OperatorCall) -> bool:
    return call.dtype in HALVES


@dataclass(frozen=True)
class ListEntry:
    """Operators that may stay ONNX nodes.

    A call matches if all its tensors have one of `dtypes`, and the same one; if its numbers are
    constants; if only its first `results` results are used; and if `accepts` says so.
    """

    operators: tuple[Any, ...]
    dtypes: tuple[torch.dtype, ...]
    standing: Standing
    write: Callable[[OperatorCall], Any]  # returns the result's ONNX value, or a list of them
    accepts: Callable[[OperatorCall], bool] = always
    # Whether the faithful form takes several kernels in ONNX Runtime, where a kernship node takes
    # one. Such a form is used only in an export for TensorRT, which fuses it.
    is_compound: Callable[[OperatorCall], bool] = never
    results: int = 1
