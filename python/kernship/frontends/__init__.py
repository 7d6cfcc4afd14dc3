"""What a kernel language gives to capture.

A front end watches its language's launches. It reports each as a `Request`, which can later be
compiled into guarded `Alternative`s. Requests know tensors only as numbered slots, so that equal
launches in different layers or traces are equal values.

A language whose launches pass through kernship's own code asks `current_recorder` for the trace.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import sympy
import torch

from .._native import ParamKind, SymbolKind
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import Expr, Sizes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By path, `_native.digest` of a file that a compiler read, or None where it must find no file.
type Files = Mapping[str, str | None]


def joined(parts: Iterable[Files | None]) -> Files | None:
    """None, which stands for files that are not all known, spreads to the whole."""
    files: dict[str, str | None] = {}
    for part in parts:
        if part is None:
            return None
        files |= part
    return files


@dataclass(frozen=True)
class Aligned:
    """That the address of a slot's buffer plus `offset` bytes is a multiple of something."""

    slot: int
    offset: Expr
    multiple: int


@dataclass(frozen=True)
class Pointer:
    slot: int | None  # None is the launch's scratch memory
    offset: Expr  # in bytes


@dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, innermost dimension first."""

    base: Pointer
    dtype: int
    sizes: Sizes
    strides: Sizes
    box: tuple[int, ...]
    swizzle: int
    l2_promotion: int
    oob_fill: int
    element_strides: tuple[int, ...] = ()  # all 1 if empty
    interleave: int = 0


@dataclass(frozen=True)
class Param:
    name: str
    kind: ParamKind
    bytes: int
    value: Expr | Pointer | TensorMap | None
    member_at: int = -1  # if not negative, its offset in the last struct before it


@dataclass(frozen=True)
class Binary:
    entry: str
    arch: int
    cubin: bytes
    ptx: str  # empty unless it runs on later architectures
    source: str


@dataclass(frozen=True)
class Limit:
    """Calls that an alternative must refuse, beyond those that the runtime refuses for any."""

    beyond: Expr
    reason: str
    on_floats: bool = False  # the solver is then not asked, and it is checked at run time only


@dataclass(frozen=True)
class Alternative:
    label: str
    guard: Region  # over sizes
    aligned: tuple[Aligned, ...]
    binary: Binary
    grid: Sizes
    block: Sizes
    cluster: Sizes
    shared_bytes: Expr
    scratch_bytes: Expr
    cooperative: bool
    pdl: bool
    params: tuple[Param, ...]
    written: frozenset[int]  # slots
    limits: tuple[Limit, ...] = ()


@dataclass(frozen=True)
class Failure:
    """The specialisation that an eager launch would use in `region` cannot be had."""

    region: Region
    reason: str


@dataclass(frozen=True)
class Built:
    """A request's alternatives for one architecture, best first."""

    alternatives: tuple[Alternative, ...]
    failures: tuple[Failure, ...]
    files: Files | None = field(default_factory=dict)


class Request(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    def build(self, domain: Domain, region: Region, arch: int) -> Callable[[], Built]:
        """Start compiling for every call in `region`; the result waits for it to finish."""

    def operands(self) -> dict[str, object]:
        """The numbers, expressions and strings that the launch passes, by name."""


@dataclass(frozen=True)
class Choice:
    """One way to do a launch: a tuner picks between several by architecture or size."""

    condition: Expr
    request: Request
    tensors: Sequence[torch.Tensor]  # by slot


class Recorder(Protocol):
    """The trace in progress."""

    domain: Domain
    archs: tuple[int, ...]
    arch: sympy.Symbol
    example: Point
    one_path: bool  # the op will serve only calls that branch as the example does
    in_model: bool  # as against an op; a model's host may work on copies of what it writes

    def expr(self, number: Any) -> Expr:
        """A Python or symbolic int, float or bool as an expression."""

    def offset(self, tensor: torch.Tensor) -> Expr:
        """Bytes from the start of a tensor's buffer to its first element."""

    def storage(self, tensor: torch.Tensor) -> Hashable:
        """Where two differ, the runtime refuses calls in which a written one overlaps the other."""

    def nearest(self, condition: Expr, expr: Expr, value: int) -> Point | None:
        """A call that gets this far and meets `condition`, with `expr` near `value`.

        As far as that allows, it is the example.
        """

    def decide(self, condition: Expr) -> bool:
        """Branch on a condition; another trace will take the other side."""

    def compiled_in(self, expr: Expr) -> None:
        """Say that a binary depends on a number's value. On one path, that fixes the number."""

    def target_arch(self) -> int:
        """One of `archs`; other traces will be given the others."""

    def multiprocessors(self) -> int:
        """The count of the GPU at hand, or of a typical one, fixed in the op."""

    def multiprocessor_symbol(self) -> Any:
        """The count of whichever GPU runs the op, as a symbolic int."""

    def rehearsal(self) -> AbstractContextManager[None]:
        """Within this, nothing that is done to tensors is kept."""

    def settled[T](self, choose: Callable[[], T]) -> T:
        """A free choice, which a rerun with plain integers must repeat instead of making anew."""

    def launch(self, choices: Sequence[Choice]) -> None: ...

    def note(self, message: str) -> None: ...


def condition_of(recorder: Recorder, value: object) -> Expr:
    """Nothing can be proved about a float, so a branch fixes it, as in the user's own code."""
    expr = recorder.expr(value)
    floats = set(recorder.domain.of_kind(SymbolKind.FloatScalar))
    return sympy.sympify(recorder.decide(expr)) if expr.free_symbols & floats else expr


class _Thread(threading.local):
    recorder: Recorder | None = None


_thread = _Thread()


def current_recorder() -> Recorder | None:
    """The trace that this thread is making, if any."""
    return _thread.recorder


@contextlib.contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    outer, _thread.recorder = _thread.recorder, recorder
    try:
        yield
    finally:
        _thread.recorder = outer
