"""What a front end may ask of the trace in progress."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import sympy
import torch

from .._native import SymbolKind
from ..symbolic.domain import Domain, Point
from ..symbolic.functions import Expr


class Recorder(Protocol):
    """The trace in progress, as front ends see it."""

    domain: Domain
    archs: tuple[int, ...]
    arch: sympy.Symbol
    example: Point
    one_path: bool  # only one path is traced: the op serves calls that branch like the example
    copies_tensors: bool  # the host may pass a kernel copies of the caller's tensors

    def expr(self, number: Any) -> Expr:
        """A Python or symbolic int, float or bool as an expression."""

    def number(self, expr: Expr) -> Any:
        """The opposite of `expr`: the number that stands for an expression in the traced code."""

    def offset(self, tensor: torch.Tensor) -> Expr:
        """Bytes from the start of a tensor's buffer to its first element."""

    def storage(self, tensor: torch.Tensor) -> Hashable:
        """A key for the memory that a tensor lives in.

        If two tensors have different keys, the runtime refuses calls in which one of them is
        written and overlaps the other.
        """

    def nearest(self, condition: Expr, expr: Expr, value: int) -> Point | None:
        """Sizes that reach this place in the code and meet `condition`, or None if none do.

        The example's sizes are returned if they qualify. Otherwise `expr` is kept near `value`, and
        after that as many sizes as possible keep their values from the example.
        """

    def decide(self, condition: Expr) -> bool:
        """Branch on a condition; another trace will take the other side."""

    def compiled_in(self, expr: Expr) -> None:
        """Say that a binary depends on the value of `expr`. With `one_path`, that fixes it."""

    def target_arch(self) -> int:
        """The architecture of this trace, from `archs`. Other traces will be given the others."""

    def reported_arch(self) -> int:
        """`target_arch`, as an answer to the user's code. A later GPU may run the op too."""

    def multiprocessors(self) -> int:
        """The multiprocessor count of the local GPU or a typical one, as a constant of the op."""

    def estimated[T: (int, str)](self, what: str, value: T) -> T:
        """Pass on an answer that may be different where the op runs. `what` names it in messages.

        The export is refused if the code uses it for more than scheduling its kernels.
        """

    def multiprocessor_symbol(self) -> Any:
        """The multiprocessor count of whichever GPU runs the op, as a symbolic int."""

    def rehearsal(self) -> AbstractContextManager[None]:
        """A context for trial runs: operations on tensors within it are left out of the trace."""

    def unwatched(self, values: Iterable[Any]) -> AbstractContextManager[None]:
        """A context for a front end's own work on these values, which makes that work faster.

        The trace does not follow Python there, unless one of the values is an object of the user's.
        """

    def settled[T](self, choose: Callable[[], T]) -> T:
        """Call `choose` and remember its result.

        When the trace is checked by a rerun with plain integers, the rerun gets the remembered
        result instead of choosing anew.
        """

    def launch(self, cases: Sequence[Any]) -> None:
        """Add a launch to the trace. Front ends call this through `launches.record`."""

    def note(self, message: str) -> None: ...


def condition_of(recorder: Recorder, value: object) -> Expr:
    """A bool or symbolic bool as an expression.

    The solver can prove nothing about floats. A condition on a run-time float is therefore decided
    by a branch, as it would be in the user's own code, and comes back as a constant.
    """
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
    """Make `recorder` this thread's current recorder within the context."""
    outer, _thread.recorder = _thread.recorder, recorder
    try:
        yield
    finally:
        _thread.recorder = outer
