"""Runs the user's code once on fake tensors."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from ..errors import Site, is_user_file, no_refusal_caught, refusal, user_site
from ..frontends import plugins
from ..frontends.cases import Deferred, Slots
from ..frontends.data_pointer import DataPointer
from ..frontends.launches import Launch
from ..frontends.recorder import recording
from ..frontends.requests import LaunchRequest
from ..ir.events import LaunchEvent, Trace
from ..support import trees
from ..support.archs import ARCHS
from ..support.patching import Patches
from ..symbolic.domain import Point
from ..symbolic.functions import Expr, at_most, equal
from . import device, internals, user_code
from .journal import Journal
from .leaks import Leaks
from .memory import Constants, Memory
from .objects import REQUIRES_GRAD, Objects
from .operators import Operators
from .options import TraceOptions
from .path import TracePath
from .results import ResultClasses, ResultReader
from .shims import Shims
from .signature import Signature

_NEEDS_DATA = (
    torch.Tensor.numpy,
    torch.Tensor.__dlpack__,
    torch.Tensor.__array__,
)


@dataclass
class TraceJob:
    """The function to trace, and the state that all traces of one capture share."""

    function: Callable[..., Any]
    signature: Signature
    options: TraceOptions
    sessions: plugins.Sessions
    multiprocessors: dict[int, int]  # the local GPU's count, keyed by its architecture
    constants: Constants = field(default_factory=Constants)
    # Source files in which comparing sizes must give a Python bool instead of a SymBool.
    plain_comparisons: set[str] = field(default_factory=set)
    notes: dict[str, None] = field(default_factory=dict)
    classes: ResultClasses = field(default_factory=dict)

    @property
    def site(self) -> Site:
        """Where the function is defined, for errors that belong to no single line."""
        target = getattr(self.function, "forward", self.function)
        code = getattr(getattr(target, "__wrapped__", target), "__code__", None)
        return Site(code.co_filename, code.co_firstlineno) if code else user_site()


def _tensor(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Replaces torch.tensor, which would turn a symbolic size into a constant."""
    make = functools.partial(torch.full, ()) if isinstance(data, torch.SymInt) else torch.tensor
    return make(data, *args, **kwargs)


class _Functions(device.PretendCuda):
    """Intercepts the user's PyTorch calls, before they reach PyTorch's dispatcher.

    It refuses calls that cannot be exported, swaps real tensors for fake ones, and writes calls
    that return tensors or None to the journal.
    """

    def __init__(
        self,
        memory: Memory,
        operators: Operators,
        shims: Shims,
        journal: Journal,
        address: Callable[[Any], DataPointer],
        objects: Objects,
    ) -> None:
        super().__init__()
        self._memory, self._shims, self._journal = memory, shims, journal
        self._objects = objects
        # PyTorch would handle these calls without consulting the trace. For contiguity it would
        # read a cached flag.
        self._ours: dict[Any, Callable[..., Any]] = {
            torch.Tensor.is_contiguous: operators.is_contiguous,
            torch.Tensor.contiguous: operators.contiguous,
            torch.Tensor.data_ptr: address,
            torch.tensor: _tensor,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_user_file(sys._getframe(1).f_code.co_filename):
            if func == REQUIRES_GRAD:
                return self._objects.requires_grad(args[0])
            self._objects.check_call(func, args, kwargs or {})
            self._objects.note_layout_question(func, args)
            if self._objects.copies_to_cpu(func, args, kwargs or {}):
                args = (self.call(torch.clone, args[:1], {}), *args[1:])
        result = super().__torch_function__(func, types, args, kwargs)
        self._objects.pass_on_flag(func, args, result)
        self._objects.note_layout_use(func, args, result)
        return result

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._shims.watching(False):
            if func in _NEEDS_DATA:
                raise refusal(
                    f"{func.__name__}() needs a tensor's memory, which cannot be exported"
                )
            for item in trees.leaves((args, kwargs)):
                if isinstance(item, DataPointer):
                    item.refuse()
            if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
                raise refusal("assigning to a tensor's .data cannot be exported; use copy_")
            if any(self._memory.own(item) is not item for item in trees.leaves((args, kwargs))):
                args, kwargs = trees.map_leaves((args, kwargs), self._memory.own)
            result = self._ours.get(func, func)(*args, **kwargs)
            if result is None or any(isinstance(x, torch.Tensor) for x in trees.leaves(result)):
                return self._journal.call(
                    getattr(func, "__name__", "a call"), (args, kwargs), result
                )
            return result


class Tracer:
    """Runs the user's code once, taking the branches that the sizes in `point` lead to.

    With `symbolic`, sizes are SymInts and each branch on them is recorded in `path`. Otherwise they
    are plain integers. If `reference` is given, the run must make the same calls as that trace.
    A probe (see `probes`) need not: it is the run that has `answers`, which replace estimates.

    To the front ends of kernel languages, a Tracer is the `Recorder`.
    """

    def __init__(
        self,
        job: TraceJob,
        point: Point,
        symbolic: bool,
        reference: Trace | None = None,
        answers: Mapping[str, Any] | None = None,
    ) -> None:
        signature = job.signature
        self.domain = signature.domain
        self.example: Point = signature.example
        self.archs, self.arch = signature.archs, signature.arch
        self.one_path = job.options.sizes.one_path
        self.copies_tensors = not job.options.layouts.in_place
        self.trace = Trace(point)
        self.path = TracePath(self.domain, point, symbolic)
        self._job, self._reference = job, reference
        self._memory = Memory(self.path, job.constants)
        self._objects = Objects(self._memory)
        self._answers = answers or {}
        expected = reference if answers is None else None
        self._journal = Journal(self.path, self._memory, self.trace, expected)
        self._gpu = torch.cuda.get_device_properties() if job.multiprocessors else None

    def run(self) -> Trace:
        job, leaks = self._job, Leaks(self._job.function)
        try:
            with Patches(threading.get_ident()) as patches, torch.inference_mode():
                internals.quieten_fakes(patches)
                self._shims = Shims(self.path, patches, leaks, job.plain_comparisons)
                self._operators = Operators(
                    self.path,
                    self._memory,
                    job.constants,
                    self.trace.events,
                    job.options.operators,
                    self._as_user,
                )
                self._functions = _Functions(
                    self._memory,
                    self._operators,
                    self._shims,
                    self._journal,
                    self._address,
                    self._objects,
                )
                inputs = self._inputs()
                arguments = job.signature.arguments(inputs, self.path.number)
                if self.one_path:
                    self._shims.pin_where_cheap()
                    internals.report_missing(patches, self._objects.check_missing_attribute)
                aside = functools.partial(self._aside, patches)
                self._operators.draws.seeds.watch(patches)
                internals.report_device(patches, device.CUDA)
                self._answer_queries(patches)
                with (
                    plugins.watching(
                        job.sessions, self, patches, self._shims.aliases, aside, leaks.teach
                    ),
                    no_refusal_caught(),
                    recording(self),
                    self._operators.hook,
                    self._as_user(),
                ):
                    result = user_code.call(job.function, *arguments)
                self._journal.call("the end of the call", self._read_result(result, inputs), None)
                self.trace.events[:0] = self._operators.draws.seeds.launches()
                self.trace.float_limits = self._operators.stored.limits
                self.trace.sets_tf32 = len(self._operators.tf32_settings) > 1
                self._check_assignments(leaks)
                if self.one_path and [*map(self._memory.view, inputs)] != self.trace.inputs:
                    raise refusal("this changes the shape of an argument in place", job.site)
                self.trace.layout_uses = self._objects.layout_uses
                self.trace.layout_questions = self._objects.layout_questions
                self.trace.strides_minded = self._objects.strides_minded
                self.trace.asks_gradient_flags = self._objects.asked_flags
        finally:
            leaks.restore()
        return self.trace

    @contextlib.contextmanager
    def _as_user(self) -> Iterator[None]:
        """Turn on the interception that applies while the user's own code runs."""
        with self._functions, self._shims.watching():
            yield

    @contextlib.contextmanager
    def _aside(self, patches: Patches) -> Iterator[None]:
        """Suspend the trace so that a compiler can run. Device queries still see the target."""
        with (
            self._shims.watching(False),
            patches.lifted(),
            internals.unobserved(),
            recording(None),
            Patches(threading.get_ident()) as answers,
        ):
            self._answer_queries(answers)
            yield

    def _answer_queries(self, patches: Patches) -> None:
        device.answer_queries(
            patches, self.target_arch, self.multiprocessors, self.estimated, self._gpu
        )

    def _address(self, tensor: torch.Tensor) -> DataPointer:
        """Replaces Tensor.data_ptr."""
        view, job = self._memory.view(tensor), self._job
        source = view.buffer.source
        varies = job.options.layouts.any_alignment and source is not None and source.is_input
        base = job.signature.address(source.index) if source and varies else None
        return DataPointer(self, view.buffer, base, view.offset, tensor)

    def _inputs(self) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        for index, spec in enumerate(self._job.signature.tensors):
            repeated = spec.same_as >= 0 and self._job.options.layouts.shared
            tensors.append(tensors[spec.same_as] if repeated else self._memory.input(index, spec))
        if self.one_path:
            self._objects.stand_for(tensors, self._job.signature.examples)
        self.trace.inputs = [*map(self._memory.view, tensors)]
        return tensors

    def _read_result(self, result: Any, inputs: Sequence[torch.Tensor]) -> list[Any]:
        job, resolved = self._job, self._operators.complex.resolved
        reader = ResultReader(
            self.trace, self.path, self._memory, resolved, job.classes, job.site, self.one_path
        )
        return reader.read(result, inputs, self._reference)

    def _check_assignments(self, leaks: Leaks) -> None:
        """Report Python state that the call changes, since an export cannot repeat the change."""
        read = {id(tensor) for tensor in self._job.constants.tensors}
        for name, old, new in leaks.replaced():
            if id(old) in read and new is not self._memory.own(old):
                raise refusal(
                    f"the call reads {name} and replaces it, so the next call would differ; "
                    f"update it in place instead, as in {name}.copy_(...)",
                    self._job.site,
                )
            if isinstance(old, int | float) and (isinstance(new, internals.SYMBOLIC) or old != new):
                self.note(
                    f"the call changes {name}; the export keeps behaving as with {name} = {old}"
                )

    # The `Recorder` protocol, which documents these methods for the front ends

    def expr(self, number: Any) -> Expr:
        return self.path.expr(number)

    def number(self, expr: Expr) -> Any:
        return self.path.number(expr)

    def offset(self, tensor: torch.Tensor) -> Expr:
        return self._memory.view(tensor).offset

    def storage(self, tensor: torch.Tensor) -> Hashable:
        buffer = self._memory.view(tensor).buffer
        if buffer.source and buffer.source.is_input:
            return self._job.signature.tensors[buffer.source.index].storage
        return buffer

    def nearest(self, condition: Expr, expr: Expr, value: int) -> Point | None:
        region = [*self.path.guards, condition]
        if self.domain.contains(region, self.example):
            return self.example
        if self.domain.find(region) is None:
            return None
        sizes = self.domain.integers()
        wishes = [at_most(value // 2**shift, expr) & at_most(expr, value) for shift in range(4)]
        wishes += [equal(s, sympy.Integer(self.example[s])) for s in sorted(sizes, key=expr.has)]
        for wish in wishes:
            region += [wish] if self.domain.find([*region, wish]) else []
        return {**self.example, **(self.domain.find(region) or {})}

    def decide(self, condition: Expr) -> bool:
        return self.path.decide(condition)

    def compiled_in(self, expr: Expr) -> None:
        if self.one_path:
            self.path.pin(expr)

    def target_arch(self) -> int:
        return next(a for a in self.archs if self.path.decide(equal(self.arch, sympy.Integer(a))))

    def multiprocessors(self) -> int:
        count = (
            self._job.multiprocessors.get(self.target_arch())
            or ARCHS[self.target_arch()].multiprocessors
        )
        self.note(f"the multiprocessor count is fixed at {count} for sm_{self.target_arch()}")
        return count if self.one_path else self.estimated(device.MULTIPROCESSORS, count)

    def estimated[T: (int, str)](self, what: str, value: T) -> T:
        self.trace.estimates.setdefault(what, (value, user_site()))
        answer: T = self._answers.get(what, value)
        return answer

    def multiprocessor_symbol(self) -> Any:
        if self.one_path:
            return self.multiprocessors()
        job, arch = self._job, self.archs[-1]
        symbol = job.signature.multiprocessors(
            job.multiprocessors.get(arch) or ARCHS[arch].multiprocessors
        )
        self.trace.point = self.path.point = {symbol: self.example[symbol], **self.path.point}
        return self.path.number(symbol)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        events, entries = len(self.trace.events), len(self.trace.journal)
        try:
            yield
        finally:
            del self.trace.events[events:], self.trace.journal[entries:]

    def settled[T](self, choose: Callable[[], T]) -> T:
        earlier = self._reference.settled[len(self.trace.settled) :] if self._reference else []
        choice: T = earlier[0] if earlier else choose()
        self.trace.settled.append(choice)
        return choice

    def launch(self, cases: Sequence[Launch | Deferred]) -> None:
        slots = Slots(self)
        request = LaunchRequest.of(cases, slots)
        views = tuple(map(self._memory.view, slots.tensors))
        tensors = {f"tensor {slot}": tensor for slot, tensor in enumerate(slots.tensors)}
        self._journal.note(request.name, request.operands() | tensors)
        self._operators.record(LaunchEvent(request, views, user_site()))

    def note(self, message: str) -> None:
        self._job.notes[message] = None
