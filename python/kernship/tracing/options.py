"""Options for a trace: the operators that its target supports, how sizes vary, and layouts.

The target is what the trace will become: a standalone op, or an ONNX model.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .images import ImageSizes
from .internals import Operator


class OperatorSet(Protocol):
    """The ordinary operators that a target can compute. Every target takes views and copies."""

    holds_data: bool  # whether the target can store constant tensors

    def supports(self, operator: Operator) -> bool: ...

    def takes_variable(self, operator: Operator, position: int | str) -> bool:
        """Whether this argument may be a float that is known only at run time."""

    def why_not(self, called: Operator, operator: Operator) -> str:
        """The error message for an unsupported `operator`, which the user reached via `called`."""


class SizeRule(Protocol):
    """Which sizes and numbers may differ between calls: `DeclaredSizes` or `Around`."""

    @property
    def one_path(self) -> bool:
        """Trace only the example's path, and guard its branches. Otherwise trace every path."""

    @property
    def floats_vary(self) -> bool: ...

    @property
    def default_max(self) -> int | None:
        """The upper bound of a size that was declared without one."""

    @property
    def exact_strides(self) -> Collection[int]:
        """The example's sizes at whose dimensions the code must be told every call's true stride.

        An op otherwise takes any stride for a dimension of size 1, and any for an empty tensor.
        """

    @property
    def images(self) -> ImageSizes | None:
        """What may fix the sizes of convolved images, although they were declared to vary."""

    def declarations(
        self, function: Callable[..., Any], arguments: Mapping[str, Any], fixed: Collection[str]
    ) -> dict[str, Any]:
        """How each leaf of the arguments varies, by name. `fixed` names what must be constant."""

    def max_stride(self, example: int) -> int:
        """The upper bound of a symbolic stride, for an input with padding between its rows."""


@dataclass(frozen=True)
class Layouts:
    """How the target passes the caller's tensors to kernels."""

    # An input keeps the example's strides, including padding and overlap. Otherwise it arrives as a
    # dense tensor.
    strided: bool
    # An input may have any alignment, so a test of its address is a branch. Otherwise the alignment
    # that the code tests for is required of every call.
    any_alignment: bool
    # Arguments that are the same tensor in the example are the same tensor in the trace, and must
    # be so in every call.
    shared: bool
    # Kernels work on the caller's own memory. Otherwise the host may hand them copies.
    in_place: bool


AS_GIVEN = Layouts(strided=True, any_alignment=True, shared=True, in_place=True)
DENSE = Layouts(strided=False, any_alignment=False, shared=False, in_place=False)


@dataclass(frozen=True)
class TraceOptions:
    operators: OperatorSet
    sizes: SizeRule
    layouts: Layouts
    archs: Any = None  # GPU architectures as the user gave them; None for the local GPU
