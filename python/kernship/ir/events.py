"""What a trace records: buffers, views of them, and the events that use those views, in order."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import Site
from ..support.trees import KeyPath
from ..symbolic.domain import Point, Region
from ..symbolic.functions import Expr, Sizes, product
from .launches import Request


@dataclass(frozen=True)
class Source:
    """A tensor that existed before the call: an argument, or one that the model holds."""

    is_input: bool
    index: int  # among the input tensors if `is_input`, and otherwise among the held tensors


@dataclass(eq=False)
class Buffer:
    """One allocation, which any number of views may share.

    It is dense, and `order` lists its dimensions from outermost to innermost in memory. Only an
    input of a standalone op may have other strides.
    """

    dtype: torch.dtype
    sizes: Sizes
    order: tuple[int, ...]
    source: Source | None = None  # None if the traced code allocated the buffer
    # In bytes. The user's code tested the address for this alignment and was told that it holds,
    # so calls must provide it.
    alignment: int = 1
    # Inputs with the same number here may overlap even if one is written. None for other buffers.
    storage: int | None = None
    made_like: "Buffer | None" = None  # the one whose strides it copies, as by `empty_like`
    # The very tensor that it was made like. `made_like` skips to the first in a chain of these.
    template: "View | None" = field(default=None, compare=False, repr=False)

    @property
    def bytes(self) -> Expr:
        return product(self.sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class Derivation:
    """The view operation that made a view from its parent.

    Each `kind` takes its parameters from a different place:
    - reshape, expand: the view's own sizes.
    - permute: `dims`.
    - slice: `dims` = (dim,) and `numbers` = (start, step).
    - select: `dims` = (dim,) and `numbers` = (index,).
    - bitcast: the view's own dtype.
    - strided: the view's own offset and strides within the buffer.
    - complex: nothing. The parent is real, and holds the two parts along its last dimension.
    """

    kind: str
    parent: "View"
    dims: tuple[int, ...] = ()
    numbers: Sizes = ()


@dataclass(frozen=True)
class View:
    """A tensor in a trace: a dtype and a symbolic layout over a buffer."""

    buffer: Buffer
    dtype: torch.dtype
    offset: Expr  # in bytes
    sizes: Sizes
    strides: Sizes  # in elements
    derivation: Derivation | None = field(default=None, compare=False)

    @property
    def is_whole(self) -> bool:
        """Whether the view is known to cover each element of its buffer exactly once."""
        step = self.derivation
        return step is None or (step.kind in ("reshape", "permute") and step.parent.is_whole)

    def comes_from(self, other: "View") -> bool:
        """Whether this is the very object `other`, or was derived from it."""
        step = self.derivation
        return self is other or (step is not None and step.parent.comes_from(other))


@dataclass(frozen=True)
class LaunchEvent:
    """A kernel launch, with the tensors that were passed to it."""

    request: Request
    views: tuple[View, ...]  # the tensor in each slot of the request, then those in `reached`
    site: Site
    # The tensors that it can reach through saved addresses, each with the launch that saved it.
    reached: tuple[tuple[View, "LaunchEvent"], ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Fill:
    """Sets every element of `target` to `value`."""

    target: View
    value: Expr
    site: Site

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Copy:
    """Copies `source` into `target`. Both have the same sizes; the dtypes may differ."""

    target: View
    source: View
    site: Site

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target, self.source)


@dataclass(frozen=True)
class Operand:
    """A placeholder in `Compute.arguments`: an index into the event's `views` or `numbers`."""

    is_tensor: bool
    index: int


class HiddenKeys(enum.IntEnum):
    """What a causal attention does with the keys that it hides. A NaN spreads if it is read."""

    READ = 0
    CUT = 1  # it has no keys beyond its last query
    SKIPPED = 2


@dataclass(frozen=True)
class Compute:
    """A call of an ordinary PyTorch operator, which reads `views` and returns new buffers.

    `arguments` holds the positional arguments and the (name, value) pairs of the keyword arguments,
    with an `Operand` in place of each tensor and number.
    """

    operator: Any
    arguments: tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]
    views: tuple[View, ...]
    numbers: Sizes
    results: tuple[View | None, ...]
    site: Site
    tf32: bool = False  # PyTorch's settings let it round float32 operands to TF32
    back_ends: tuple[str, ...] = field(default=(), compare=False)  # eager's, for an attention
    # For an attention with a mask: what the plain call does in its place if the mask is causal.
    plain_keys: HiddenKeys | None = field(default=None, compare=False)


@dataclass(frozen=True)
class JournalEntry:
    """One call that the user's code made to PyTorch or to a kernel.

    The journal is the list of these calls. A rerun of the code with plain integers must make the
    same ones, which shows that the symbolic sizes did not change what the code does.
    """

    name: str
    operands: dict[str, object]
    results: tuple[tuple[object, View], ...]  # each returned tensor's name in the journal, and view
    events: int = 0  # how many events had been recorded when the call returned


@dataclass(frozen=True)
class FloatLimit:
    """Values of run-time floats for which the code at `site` fails, so that calls are refused."""

    beyond: Expr
    site: Site
    reason: str


# The events that write into existing buffers, as opposed to returning new ones.
type MemoryEvent = LaunchEvent | Fill | Copy
type Event = MemoryEvent | Compute
type Written = Callable[[Event], set[Buffer]]  # gives the buffers that an event may write


class LayoutEffect(enum.Enum):
    """What a tensor's layout decides in a `LayoutCall`."""

    COPY = enum.auto()  # whether there is a copy, as in `reshape`; or the code may decide that
    FORMAT = enum.auto()  # the same, and strides at sizes of 1 count too, as in `to`
    ADDRESSES = enum.auto()  # which elements it reaches, as in `as_strided`


@dataclass(frozen=True)
class LayoutCall:
    """A call by the user's code that acts on the layout of `given`."""

    effect: LayoutEffect
    given: View
    made: Buffer  # that of `given`, unless the call made a copy
    site: Site
    entries: int  # how long the journal was when it returned


@dataclass(frozen=True)
class Returned:
    """What a trace returned, besides the layouts of its tensors."""

    tree: dict[str, Any] = field(default_factory=dict)  # how the outputs nest: a `results.Tree`
    # For each output, the first tensor that is the same Python object. The inputs are numbered
    # first, and then the outputs.
    objects: tuple[int, ...] = ()
    # The objects in a jitted function's result that can be changed. Each run must make its own.
    containers: list[Any] = field(default_factory=list, compare=False)


# For a run-time float, the least and greatest magnitude of an int that some line can take for it.
type IntegerLimits = dict[tuple[Expr, tuple[int, int]], Site]


@dataclass
class Asked:
    """What an export's code asked about its arguments, and on which line it first did.

    An integer is a tensor's index among the inputs.
    """

    classes: dict[int, Site] = field(default_factory=dict)
    flags: dict[int, Site] = field(default_factory=dict)  # requires_grad
    attributes: dict[tuple[int, str], Site] = field(default_factory=dict)  # that a tensor lacks
    addresses: dict[int, Site] = field(default_factory=dict)  # that were taken to be aligned
    offsets: dict[Source, Site] = field(default_factory=dict)  # storage_offset(), of weights too
    storages: dict[Source, Site] = field(default_factory=dict)  # the storage itself, or the base
    # The paths of the tensors and containers in each `a is b`.
    pairs: dict[tuple[KeyPath, KeyPath], Site] = field(default_factory=dict)
    identity: Site | None = None  # a test of identity that may involve any of the tensors
    scalar_classes: Site | None = None  # whether some number or string is of a subclass
    # The path of a scalar, and a class of NumPy's for which a question has another answer.
    numpy_classes: dict[tuple[KeyPath, type], Site] = field(default_factory=dict)
    numbers: bool = False  # the class of any number, which may be computed from a scalar
    text: Site | None = None  # str() of any tensor
    autocast: bool = False  # whether it is on; an operator with a rule for it asks that too


@dataclass(eq=False)
class Trace:
    """The record of one path through the user's code, which every call in `region` takes."""

    point: Point  # the sizes and scalars at which the code was run
    region: Region = ()
    events: list[Event] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    result: Returned = field(default_factory=Returned)
    journal: list[JournalEntry] = field(default_factory=list)
    float_limits: list[FloatLimit] = field(default_factory=list)
    integer_limits: IntegerLimits = field(default_factory=dict)
    # The integers that the user's code computes from its run-time integer arguments, and where.
    integer_results: dict[Expr, Site] = field(default_factory=dict)
    # Free choices made while tracing, such as autotuning picks, which a rerun must repeat.
    settled: list[Any] = field(default_factory=list)
    layout_calls: list[LayoutCall] = field(default_factory=list)
    # The indices of the inputs for which a probe has shown that their layout changes the result.
    laid_out: set[int] = field(default_factory=set)
    # Where the user's code asks for the strides or contiguity of a tensor.
    layout_questions: set[tuple[View, Site]] = field(default_factory=set)
    # Where it calls `view` in vain, and goes on.
    failed_views: list[tuple[View, Site]] = field(default_factory=list)
    # The buffers of the tensors that any code asked for their strides, or made contiguous.
    strides_minded: set[Buffer] = field(default_factory=set)
    # What the code was told that may be different where it runs: the value and who asked, by name.
    estimates: dict[str, tuple[int | str, Site]] = field(default_factory=dict)
    # The inputs that PyTorch's operators write, unless the code itself turns inference mode on.
    updated: set[int] = field(default_factory=set)
    # Under `ks.jit`, the results of `.data`. Each has a version counter of its own.
    data_views: list[View] = field(default_factory=list)
    # The lines that were told that a compiler runs them, or that their tensors are fake.
    told_of_compiler: list[Site] = field(default_factory=list)
    asked: Asked = field(default_factory=Asked)
    asks_gradient_flags: bool = False  # the code reads some tensor's requires_grad
    sets_tf32: bool = False  # the code changes PyTorch's TF32 settings around some operator
