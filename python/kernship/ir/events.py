"""What a trace records: buffers, views of them, and what was done to those, in order."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import Site
from ..frontends import Request
from ..symbolic.domain import Point, Region
from ..symbolic.functions import Expr, Sizes, product


@dataclass(frozen=True)
class Source:
    """A tensor that existed before the call: an argument, or one that the model holds."""

    is_input: bool
    index: int


@dataclass(eq=False)
class Buffer:
    """One allocation. Unless a lone op's input, it is dense, with `order` outermost first."""

    dtype: torch.dtype
    sizes: Sizes
    order: tuple[int, ...]
    source: Source | None = None
    alignment: int = 1  # that the code has tested for, and was told that the buffer has

    @property
    def bytes(self) -> Expr:
        return product(self.sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class Derivation:
    """How a view's values follow from its parent's.

    reshape and expand: by its sizes. permute: `dims`. slice: `dims` = (dim,), `numbers` = (start,
    step). select: `dims` = (dim,), `numbers` = (index,). bitcast: by its dtype. strided: by its
    offset and strides within the buffer.
    """

    kind: str
    parent: "View"
    dims: tuple[int, ...] = ()
    numbers: Sizes = ()


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    offset: Expr  # in bytes
    sizes: Sizes
    strides: Sizes  # in elements
    derivation: Derivation | None = field(default=None, compare=False)

    @property
    def is_whole(self) -> bool:
        """Whether it reaches each element of its buffer once."""
        step = self.derivation
        return step is None or (step.kind in ("reshape", "permute") and step.parent.is_whole)


@dataclass(frozen=True)
class Call:
    """A request with its tensors, for the calls where `condition` holds."""

    condition: Expr
    request: Request
    views: tuple[View, ...]


@dataclass(frozen=True)
class Launch:
    calls: tuple[Call, ...]
    site: Site

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(view for call in self.calls for view in call.views)


@dataclass(frozen=True)
class Fill:
    target: View
    value: Expr
    site: Site

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Copy:
    """Both sides have the same sizes; the dtypes may differ."""

    target: View
    source: View
    site: Site

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target, self.source)


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor or a number in an operator's arguments."""

    is_tensor: bool
    index: int


@dataclass(frozen=True)
class Compute:
    """An ordinary operator. It reads `views` and returns new buffers."""

    operator: Any
    arguments: tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]
    views: tuple[View, ...]
    numbers: Sizes
    results: tuple[View | None, ...]
    site: Site


@dataclass(frozen=True)
class Action:
    """A call that the user's code made, with the name and view of each tensor that came back."""

    name: str
    operands: dict[str, object]
    results: tuple[tuple[object, View], ...]


type Step = Launch | Fill | Copy
type Event = Step | Compute


@dataclass(eq=False)
class Trace:
    """One path through the user's code, taken by every call in `region`."""

    point: Point
    region: Region = ()
    events: list[Event] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    result: dict[str, Any] = field(default_factory=dict)  # the tree of `outputs`
    actions: list[Action] = field(default_factory=list)
    settled: list[Any] = field(default_factory=list)
    asks_gradient_flags: bool = False  # the code reads some tensor's requires_grad
