"""Runs the user's code once on fake tensors."""

import contextlib
import contextvars
import functools
import itertools
import threading
import traceback
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import sympy
import torch

from ..errors import Site, is_user_file, lines_of, no_refusal_caught, refusal, user_site
from ..frontends import plugins
from ..frontends.cases import Deferred, Slots
from ..frontends.data_pointer import DataPointer
from ..frontends.launches import Launch
from ..frontends.recorder import recording
from ..frontends.requests import LaunchRequest
from ..ir.events import Copy, Event, Fill, LaunchEvent, Trace
from ..support.archs import ARCHS
from ..support.patching import Patches
from ..symbolic.domain import Point
from ..symbolic.functions import ZERO, Expr, at_most, equal
from . import assignments, autocast, device, hints, imports, internals, user_code
from .cached_calls import CachedTensor
from .functions import TracedCalls, are_plain
from .host_memory import LastingArrays
from .journal import END_OF_CALL, Journal
from .memory import Constants, Formats, Memory
from .objects import Objects
from .operators import Operators
from .options import TraceOptions
from .path import TracePath
from .questions import Questions
from .real_call import RealCall
from .respelling import Respelling
from .results import ResultClasses, ResultReader
from .shape_memo import KnownResults
from .shims import Shims
from .shortcuts.plain_path import PlainPath
from .signature import Signature
from .state.errors import SideEffectError
from .state.footprint import Footprint
from .state.places import Write
from .state.trial import Trial
from .state.values import label_of
from .state.watch import StateWatch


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
    call: RealCall | None = None  # the call that the trace must stand for, under `ks.jit`
    footprint: Footprint = field(default_factory=Footprint)
    # The user's functions that were running when an export's trace gave an estimate.
    askers: set[types.CodeType] = field(default_factory=set)
    writes: dict[Trace, list[Write]] = field(default_factory=dict)  # to Python state, by each path
    edits: dict[Trace, list[Write]] = field(default_factory=dict)  # the same, to arguments
    # The ids of the dicts that get keys made from the text of a size, such as f"step {t}".
    keyed_by_text: set[Hashable] = field(default_factory=set)
    cached: dict[Trace, list[CachedTensor]] = field(default_factory=dict)  # by each path
    respelling: Respelling = field(default_factory=Respelling)  # for a probe of `leeway`
    formats: Formats = field(default_factory=dict)  # for a probe of `formats`
    admits_fakes: bool = False  # code that asks is told that its tensors are fake
    plain: PlainPath | None = None  # for the traces of `shortcut_proof`
    # For one of `attention_probes`: the strides of attentions' results, by the calls' numbers.
    attention: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    rerun_at: dict[Trace, list[Point]] = field(default_factory=dict)  # where each has passed
    known_results: KnownResults = field(default_factory=dict)  # of operators; see `ShapeMemo`

    @property
    def site(self) -> Site:
        """Where the function is defined, for errors that belong to no single line."""
        target = getattr(self.function, "forward", self.function)
        code = getattr(getattr(target, "__wrapped__", target), "__code__", None)
        return Site(code.co_filename, code.co_firstlineno) if code else user_site()

    def informed_lines(self) -> set[Site]:
        """The lines that may know an estimate: those of `askers`, and of the code that calls them.

        Such a caller need not be an asker itself, since a cache may have answered it.
        """
        informed, others = {*self.askers}, {*self.footprint.codes.values()} - self.askers
        names = {code.co_name for code in informed}
        while callers := {c for c in others if names & {*c.co_names, *c.co_freevars}}:
            informed, others = informed | callers, others - callers
            names = {code.co_name for code in callers}
        return lines_of(informed)


def shift_of(index: int) -> str:
    """The name of a probe's answer that puts an input some elements past an aligned address."""
    return f"the shift of input {index}"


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
        self._memory = Memory(self.path, job.constants, job.known_results, job.formats)
        self._objects = (
            Objects(self._memory)
            if job.call
            else Questions(self._memory, signature, job.respelling, self.trace.asked)
        )
        self._device = job.call.gpu if job.call else device.CUDA
        self.writes: list[Write] = []
        self.reuses_arguments = False  # further calls get the containers as the first left them
        self._arguments: Sequence[Any] = ()
        self._answers = answers or {}
        expected = reference if answers is None else None
        self._journal = Journal(self.path, self._memory, self.trace, expected)
        self._gpu = torch.cuda.get_device_properties() if job.multiprocessors else None

    def run(self, again: Callable[[], bool] = lambda: False) -> Trace:
        """Trace one call, and then a further one each time that `again` returns True.

        Whatever the calls change in the user's objects is undone, and listed in `writes`.
        """
        job, is_first = self._job, not self._job.footprint.actions
        settled = False
        try:
            contextvars.copy_context().run(self._run, again)
            self._arrays.check(job.site)
            self.writes = assignments.lasting(self.state, self._memory, job.constants, job.site)
            if settled := bool(self.writes) and is_first and self._settles():
                self.writes = []
        finally:
            if job.call and job.plain and hasattr(self, "state"):
                job.call.include(self.state, self._objects)
            if hasattr(self, "state"):
                undone = () if settled else (write.site for write in self.state.writes)
                self.state.changes.lru_caches.forget_made_at({*undone, *job.informed_lines()})
        if job.call:
            assignments.refuse_any(self.writes, self.state, job.site)
        if self.path.symbolic:
            others = (*self.state.changes.lru_caches.writes, *self.state.settings.writes)
            job.writes[self.trace] = [*self.writes, *others]
            job.cached[self.trace] = self._shims.cached_calls.tensors
        elif self._reference and not self._answers:
            if earlier := job.writes.get(self._reference):
                job.keyed_by_text.update(assignments.keyed_by_text(earlier, self.writes))
            else:
                # The first run may have written to an object that it had only just put in a cache.
                job.writes[self._reference] = self.writes
        return self.trace

    def _settles(self) -> bool:
        """Keep this run's writes if they only fill caches or set flags, and say whether they do.

        That is so if a second call does the same as the first, and has nothing left to write. Such
        writes may stand for work that must not be repeated, such as registering an operator.
        """
        job = self._job
        if not assignments.may_stay(self.writes, self.state):
            return False
        # A stored estimate would be wrong for other architectures, for probes and for eager calls.
        # So would a flag that remembers that the trace was told `is_compiling()` is true.
        untrue = {*job.informed_lines(), *(job.call.compiling.misled if job.call else ())}
        if not untrue.isdisjoint(write.site for write in self.writes):
            return False
        with Patches() as patches:
            trial = Trial(patches, self.state.changes, self.writes)
            if not trial.has_written():
                return False
            second = Tracer(job, self.trace.point, symbolic=False, reference=self.trace)
            try:
                second.run()
            except Exception:
                return False
            return not second.writes and trial.keep()

    def _run(self, again: Callable[[], bool]) -> None:
        job, call = self._job, self._job.call
        with (
            Patches(threading.get_ident()) as patches,
            torch.inference_mode(),
            torch.set_grad_enabled(bool(call and call.grad_enabled)),
        ):
            self.state = StateWatch(patches, job.footprint, repeatable=call is not None)
            patches.enter(user_code.hiding_signal_handlers())
            if job.respelling.autocast:
                patches.enter(autocast.casting_to(job.respelling.autocast))
            inputs = self._prepare(patches)
            aside, teach = functools.partial(self._aside, patches), self.state.changes.kernels.teach
            with (
                plugins.watching(job.sessions, self, patches, self._shims.aliases, aside, teach),
                no_refusal_caught(),
                recording(self),
                self._operators.hook,
            ):
                result = self._call(inputs)
                while again():
                    self._journal.call(END_OF_CALL, self._read_result(result, inputs), None)
                    result = self._call(inputs)
            self._shims.check_untouched()
            self._conclude(inputs, result)

    def _prepare(self, patches: Patches) -> list[torch.Tensor]:
        """Set up the interception of PyTorch and Python, and return the fake inputs."""
        job, memory = self._job, self._memory
        internals.quieten_fakes(patches)
        hints.ignore(patches)
        self._shims = Shims(
            self.path,
            patches,
            self.state,
            self._objects,
            job.plain_comparisons,
            memory,
            self.trace.events,
            self._admits_fakes,
        )
        self._arrays = LastingArrays(self.state, job.signature.examples, job.constants.tensors)
        self._operators = Operators(
            self.path,
            memory,
            job.constants,
            self.trace.events,
            job.options.operators,
            self._as_user,
            self._note_event,
            job.plain,
            job.attention,
        )
        self._functions = TracedCalls(
            memory,
            self._operators,
            self._shims,
            self._journal,
            self._address,
            self._objects,
            self._device,
            probes_autocast=job.respelling.autocast is not None,
        )
        inputs = self._inputs()
        self._operators.draws.seeds.watch(patches)
        internals.report_device(patches, self._device)
        self._answer_queries(patches, self.reported_arch)
        imports.run_untraced(patches, self.state, pretend=not job.multiprocessors)
        internals.report_storage_address(patches, self._objects.refuse_storage_address)
        internals.report_missing(patches, self._objects.check_missing_attribute)
        if self.path.symbolic:
            self._objects.watch_identities(patches, self.state)
        self._shims.aliases |= internals.hide_fakes(patches, memory.mode, self._admits_fakes)
        if job.plain:
            job.plain.begin(self.path, patches)
        elif job.call:
            self._shims.aliases |= job.call.compiling.install(patches, self.trace.told_of_compiler)
        if call := job.call:
            job.constants.in_place = job.constants.keeps_gaps = True
            self._shims.pin_where_cheap()
            internals.report_text(patches, self._objects.refuse_text)
            call.answer_queries(patches, self.state)
            self.state.judge.inputs = {*map(id, inputs)}
            self._objects.inference = self.state.inference
            self.state.on_enable_grad = self._objects.refuse_gradients
            if self.path.symbolic and not (self._reference or job.plain):
                call.observe(self.state, self._objects, self.trace, job.constants)
        return inputs

    def _admits_fakes(self) -> bool:
        if admits := self._job.admits_fakes and not self._job.plain:
            self.trace.told_of_compiler.append(user_site())
        return admits

    def _call(self, inputs: list[torch.Tensor]) -> Any:
        job = self._job
        if not (self.reuses_arguments and self._arguments):
            containers, numpy = job.respelling.containers, job.respelling.numpy
            self._arguments = job.signature.arguments(inputs, self._scalar, containers, numpy)
        arguments = self._arguments
        self._objects.note_arguments(arguments)
        if call := job.call:
            self.state.extend(Tracer, call.add_to)
        else:
            self.state.extend(
                Tracer, lambda snapshot: snapshot.root(job.function, label_of(job.function))
            )
            assignments.add_arguments(self.state, job.signature.trees, arguments)
        named = dict(zip(job.signature.trees, arguments, strict=True))
        spelled = job.respelling.with_keywords(job.function, named)
        with self._as_user():
            result = user_code.call(*spelled)
        if not job.call and (edits := assignments.argument_edits(self.state, result, job.site)):
            job.edits.setdefault(self.trace, edits)
        return result

    def _note_event(self, event: Event) -> None:
        self._arrays.note(event)
        if images := self._job.options.sizes.images:
            images.notice(event, self.path)
        source = event.target.buffer.source if isinstance(event, Copy | Fill) else None
        if source and self.state.inference[-1:] != [True]:
            (self.trace.updated if source.is_input else self._objects.updated).add(source.index)

    def _scalar(self, symbol: sympy.Symbol) -> Any:
        number = self.path.number(symbol)
        return int(number) if symbol in self._job.respelling.integers else number

    def _conclude(self, inputs: list[torch.Tensor], result: Any) -> None:
        """Complete the trace, now that the code has returned."""
        job, trace = self._job, self.trace
        leaves = self._read_result(result, inputs)
        self._journal.call(END_OF_CALL, leaves, None)
        returned = (self._memory.view(leaf) for leaf in leaves if torch.is_tensor(leaf))
        self._operators.borrowed.check_reads(returned, job.site)
        trace.events[:0] = self._operators.draws.seeds.launches()
        paths = job.signature.scalar_paths()
        for (symbol, kind), at in self.path.short_floats.refused.items():
            trace.asked.numpy_classes.setdefault((paths[symbol], kind), at)
        trace.float_limits = self.path.float_limits
        trace.integer_limits = self.path.whole_numbers.limits
        trace.integer_results = self.path.integer_results
        trace.sets_tf32 = len(self._operators.tf32_settings) > 1
        trace.layout_calls = self._objects.layout_calls
        trace.layout_questions = self._objects.layout_questions
        trace.failed_views = self._objects.failed_views
        trace.data_views = self._objects.data_views
        trace.strides_minded = self._objects.strides_minded
        trace.asked.autocast = (
            self._operators.autocast.has_rules or self.state.settings.asks_autocast
        )
        trace.asks_gradient_flags = self._objects.asked_flags
        self._memory.check_layouts_kept()
        self._objects.finish_identities(job.site)
        if call := job.call:
            if site := self._operators.draws.seeds.reseeded_at:
                raise refusal("this sets PyTorch's generator", site, kind=SideEffectError)
            if torch.is_grad_enabled() != call.grad_enabled:
                raise refusal("this turns gradients on or off", job.site, kind=SideEffectError)
            call.check_tuples(self._objects, self.state.snapshot)
        self._objects.check_results(leaves, self.state.snapshot, job.site)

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
            self._answer_queries(answers, self.target_arch)
            yield

    def _answer_queries(self, patches: Patches, arch: Callable[[], int]) -> None:
        device.answer_queries(patches, arch, self.multiprocessors, self.estimated, self._gpu)

    def _address(self, tensor: torch.Tensor) -> DataPointer:
        """Replaces Tensor.data_ptr."""
        view, job = self._memory.view(tensor), self._job
        source, base = view.buffer.source, None
        if source and source.is_input and job.options.layouts.any_alignment:
            base = job.signature.address(source.index)
        elif source and source.is_input:
            self.trace.asked.addresses.setdefault(source.index, user_site())
            if (shift := self._answers.get(shift_of(source.index))) is not None:
                base = ZERO + shift * view.buffer.dtype.itemsize
        return DataPointer(self, view.buffer, base, view.offset, tensor)

    def _inputs(self) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        job = self._job
        for index, spec in enumerate(job.signature.tensors):
            first = spec.same_as if job.options.layouts.shared else -1
            first = job.respelling.same_as.get(index, first)
            tensors.append(tensors[first] if first >= 0 else self._memory.input(index, spec))
        self._objects.stand_for(tensors, job.signature.examples)
        self.trace.inputs = [*map(self._memory.view, tensors)]
        return tensors

    def _read_result(self, result: Any, inputs: Sequence[torch.Tensor]) -> list[Any]:
        job, resolved = self._job, self._operators.complex.resolved
        lasting = functools.partial(self._objects.position_if_lasting, self.state.snapshot)
        reader = ResultReader(
            self.trace,
            self.path,
            self._memory,
            resolved,
            job.classes,
            job.site,
            self.one_path,
            lasting,
        )
        return reader.read(result, inputs, self._reference)

    def is_input(self, tensor: torch.Tensor) -> bool:
        """Whether a fake tensor of this run is one of its inputs, or a view of one."""
        source = self._memory.view(tensor).buffer.source
        return source is not None and source.is_input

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

    def reported_arch(self) -> int:
        arch = self.target_arch()
        return arch if self.one_path else self.estimated(device.CAPABILITY, arch)

    def multiprocessors(self) -> int:
        count = (
            self._job.multiprocessors.get(self.target_arch())
            or ARCHS[self.target_arch()].multiprocessors
        )
        self.note(f"the multiprocessor count is fixed at {count} for sm_{self.target_arch()}")
        return count if self.one_path else self.estimated(device.MULTIPROCESSORS, count)

    def estimated[T: (int, str)](self, what: str, value: T) -> T:
        self.trace.estimates.setdefault(what, (value, user_site()))
        if not self.one_path:
            running = (frame.f_code for frame, _ in traceback.walk_stack(None))
            inner = itertools.takewhile(lambda code: code is not Tracer.run.__code__, running)
            self._job.askers.update(code for code in inner if is_user_file(code.co_filename))
        answer: Any = self._answers.get(what, value)
        if isinstance(answer, sympy.Symbol):  # a compiler that runs aside needs a plain number
            answer = self.path.number(answer) if self.state.is_on else self.path.point[answer]
        return cast(T, answer)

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

    def unwatched(self, values: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
        with self._shims.watching(False):
            is_plain = are_plain(values)
        return self._shims.watching(False) if is_plain else contextlib.nullcontext()

    def settled[T](self, choose: Callable[[], T]) -> T:
        earlier = self._reference.settled[len(self.trace.settled) :] if self._reference else []
        choice: T = earlier[0] if earlier else choose()
        self.trace.settled.append(choice)
        return choice

    def launch(self, cases: Sequence[Launch | Deferred]) -> None:
        slots = Slots(self)
        request = LaunchRequest.of(cases, slots)
        operands = request.operands()
        with self._shims.watching(False):  # none of the user's code runs from here on
            views = tuple(map(self._memory.view, slots.tensors))
            tensors = {f"tensor {slot}": tensor for slot, tensor in enumerate(slots.tensors)}
            self._operators.record(LaunchEvent(request, views, user_site()))
            self._journal.note(request.name, operands | tensors)

    def note(self, message: str) -> None:
        self._job.notes[message] = None
