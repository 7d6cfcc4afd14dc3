"""Compares an export with the eager model at the boundary sizes of every variant."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from ..assembly.analysis import Analysis, analyse
from ..assembly.interface import ModelInterface
from ..assembly.native import assemble_model
from ..errors import UserCodeError, VerificationError, site_of, summary
from ..frontends.seeds import SeedRequest
from ..ir.events import Buffer, Compute, Copy, LaunchEvent, Trace
from ..runtime import containers
from ..runtime.demands import Topic
from ..runtime.tensors import allows_tf32, device_of, scratch_copies
from ..serving.manifest import Manifest
from ..support import interrupts, log
from ..symbolic.domain import Point
from ..symbolic.functions import at_most, divisible, product
from ..tracing import eager, user_code
from ..tracing.declared import DeclaredSizes
from ..tracing.rerun import edges
from .backends import build_graph, trace_options
from .comparing import check_form, compare, tolerance_for
from .jitter import Jitter, check_within_rounding
from .models import as_model

# `run(arguments, state)` runs the export. `state` holds the model's own buffers, by name.
type _RunExport = Callable[[Any, dict[str, torch.Tensor]], Any]
type _Named = dict[str, torch.Tensor]

_MAX_ELEMENTS, _MAX_EMULATED_ELEMENTS, _MAX_EMULATED_PROGRAMS = 2**28, 2**21, 600


@dataclass
class Report:
    """The result of `Compiled.verify`.

    `checked` maps each set of sizes that was tried to its largest error, as a fraction of the
    allowed error. `skipped` maps each set that was left out to the reason.
    """

    emulated: bool
    checked: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        how = "under emulation" if self.emulated else "on the GPU"
        lines = [f"the export agrees with the eager model {how} at {len(self.checked)} sizes"]
        lines += [f"  ok       {at}" for at in self.checked]
        return "\n".join([*lines, *(f"  skipped  {at}: {why}" for at, why in self.skipped.items())])


class Reference:
    """Runs the eager model to check an export, at sizes that it chooses from the model's traces."""

    def __init__(self, analysis: Analysis, buffers: Mapping[str, torch.Tensor]) -> None:
        self._analysis, self._buffers = analysis, buffers
        self._signature, self._domain = analysis.job.signature, analysis.job.signature.domain

    def _points(self) -> Iterator[Point]:
        """The sizes to try: the example, each trace's extremes, and each specialised kernel's."""
        domain, kernels = self._domain, self._analysis.kernels
        sizes = domain.integers()
        runnable = [sympy.Not(gap.region[0]) for gap in self._analysis.gaps]
        yield self._signature.example
        for trace in self._analysis.paths.traces:
            region = (*trace.region, *runnable)
            found = [*edges(domain, region), *(domain.corner(region, [size]) for size in sizes)]
            # Also try each size at an odd value of 17 or more, which exceeds one block of most
            # kernels, and sizes that satisfy the guard of each specialised kernel.
            wishes = {(w,) for s in sizes for w in [at_most(17, s) & sympy.Not(divisible(s, 2))]}
            for event in trace.events:
                if isinstance(event, LaunchEvent):
                    wishes |= {a.guard for a in kernels.alternatives(event.request)}
            for wish in sorted(wishes, key=str):
                found.append(domain.find([*region, *wish]) and domain.typical([*region, *wish]))
            yield from ({**self._signature.example, **point} for point in found if point)

    def _trace_at(self, point: Point) -> Trace:
        traces = self._analysis.paths.traces
        return next(t for t in traces if self._domain.contains(t.region, point))

    def _random(self, point: Point) -> list[str]:
        """The tensors, named as by `_named`, whose values depend on random numbers."""
        trace, drawn = self._trace_at(point), set[Buffer]()
        for event in trace.events:
            reads = any(view.buffer in drawn for view in event.views)
            if isinstance(event, LaunchEvent) and (reads or isinstance(event.request, SeedRequest)):
                ways = self._analysis.kernels.alternatives(event.request)
                drawn.update(event.views[slot].buffer for way in ways for slot in way.written)
            elif isinstance(event, Compute) and reads:
                drawn.update(view.buffer for view in event.results if view)
            elif isinstance(event, Copy) and reads:
                drawn.add(event.target.buffer)
        tensors = self._analysis.job.constants.tensors
        held = {id(tensors[b.source.index]) for b in drawn if b.source and not b.source.is_input}
        inputs = zip(self._signature.tensors, trace.inputs, strict=True)
        return [
            *(f"output {i}" for i, view in enumerate(trace.outputs) if view.buffer in drawn),
            *(f"input {spec.name} afterwards" for spec, view in inputs if view.buffer in drawn),
            *(f"{name} afterwards" for name, tensor in self._buffers.items() if id(tensor) in held),
        ]

    def _too_large(self, point: Point, emulated: bool) -> bool:
        trace = self._trace_at(point)

        def count(exprs: Any) -> float:
            value = self._domain.value(product(exprs), point)
            return math.inf if value is None else value

        elements = max(
            count(sizes)
            for sizes in {
                view.buffer.sizes
                for view in (
                    *trace.inputs,
                    *(view for entry in trace.journal for _, view in entry.results),
                )
                if view.buffer.source is None or view.buffer.source.is_input
            }
        )
        if not emulated:
            return elements > _MAX_ELEMENTS
        launches = (e.request for e in trace.events if isinstance(e, LaunchEvent))
        programs = sum(
            count(a.grid) for r in launches for a in self._analysis.kernels.alternatives(r)[:1]
        )
        return elements > _MAX_EMULATED_ELEMENTS or programs > _MAX_EMULATED_PROGRAMS

    def verify(self, run: _RunExport, tolerance: float | None, tf32: bool) -> Report:
        """Compare the export with the eager model; raises VerificationError if they differ.

        `tf32` says that either of them may round float32 operands to TF32.
        """
        device, progress = device_of([], []), log.Progress()
        report = Report(emulated=device.type == "cpu")
        for point in self._points():
            at = self._domain.point_text(point)
            if at in report.checked or at in report.skipped:
                continue
            if point is not self._signature.example and self._too_large(point, report.emulated):
                report.skipped[at] = "too large" + " to emulate" * report.emulated
                continue
            progress(f"verifying at {at}")
            tensors = eager.inputs_at(self._signature, point)
            try:
                expected = self._eager(tensors, point, device)
            except UserCodeError as failure:
                if point is self._signature.example:
                    raise
                report.skipped[at] = (
                    f"the eager model fails: {summary(failure.__cause__ or failure)}"
                )
                continue
            actual = self._exported(run, tensors, point, device, expected)
            report.skipped |= {f"the values of {n}": "they are random" for n in self._random(point)}
            errors = (
                compare(x, expected[name], tolerance_for(x, tf32, tolerance), f"at {at}, {name}")
                for name, x in actual.items()
            )
            report.checked[at] = max(errors, default=0.0)
        return report

    def may_use_tf32(self) -> bool:
        """Whether the eager model may round float32 operands to TF32."""
        traces = self._analysis.paths.traces
        computes = [e for trace in traces for e in trace.events if isinstance(e, Compute)]
        names = " ".join({str(event.operator) for event in computes})
        kinds = {"matmul": True, "conv": "conv" in names, "rnn": "lstm" in names or "gru" in names}
        now = any(allows_tf32(kind) for kind, is_used in kinds.items() if is_used)
        return now or any(trace.sets_tf32 for trace in traces)

    def example_gpu(self) -> torch.device | None:
        return next((tensor.device for tensor in self._signature.examples if tensor.is_cuda), None)

    def check_example(self, run: _RunExport, device: torch.device, tf32: bool) -> None:
        """Raise VerificationError if the example's result differs by more than rounding."""
        point = self._signature.example
        tensors = eager.inputs_at(self._signature, point)
        expected = self._eager(tensors, point, device)
        actual = self._exported(run, tensors, point, device, expected)
        rerun = functools.partial(self._eager, tensors, point, device)
        check_within_rounding(actual, expected, rerun, tf32)

    def _exported(
        self,
        run: _RunExport,
        tensors: list[torch.Tensor],
        point: Point,
        device: torch.device,
        expected: _Named,
    ) -> _Named:
        """Run the export on copies, and check its tensors' shapes. Random ones are left out."""
        given, at = scratch_copies(tensors, device), self._domain.point_text(point)
        state = {n: t.detach().to(device, copy=True).contiguous() for n, t in self._buffers.items()}
        with eager.keeping_generators(self._analysis.paths.traces, device):
            result = run(self._arguments(given, point), state)
        actual = self._named(result, given, state)
        if [*actual] != [*expected]:
            raise VerificationError(
                f"at {at} the export has {[*actual]}, and the eager model {[*expected]}"
            )
        for name, tensor in actual.items():
            check_form(tensor, expected[name], f"at {at}, {name}")
        random = self._random(point)
        return {name: tensor for name, tensor in actual.items() if name not in random}

    def _arguments(self, tensors: Sequence[torch.Tensor], point: Point) -> Any:
        """A call's arguments. A tensor gets its example's class and flag if calls need those."""
        signature = self._signature
        parts, topics = signature.parts(signature.inputs), (Topic.CLASS, Topic.GRADIENT_FLAG)
        strict = {id(parts[d.path]) for d in self._analysis.demands if d.topic in topics}
        given = [
            tensor.as_subclass(type(example)).requires_grad_(example.requires_grad)
            if id(example) in strict
            else tensor
            for tensor, example in zip(tensors, signature.examples, strict=True)
        ]
        return signature.arguments(given, point.__getitem__)

    def _named(
        self, result: Any, inputs: list[torch.Tensor], state: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The tensors to compare after a run (outputs, inputs and state), named for messages."""
        outputs = containers.tensors_in(result)
        named = {f"output {i}": tensor.detach().clone() for i, tensor in enumerate(outputs)}
        named |= {
            f"input {s.name} afterwards": t
            for s, t in zip(self._signature.tensors, inputs, strict=True)
        }
        return named | {
            f"{name} afterwards": tensor.detach().clone() for name, tensor in state.items()
        }

    def _eager(
        self,
        tensors: list[torch.Tensor],
        point: Point,
        device: torch.device,
        jitter: Jitter | None = None,
    ) -> _Named:
        """Run the eager model on copies. Raises UserCodeError if it fails."""
        job, traces = self._analysis.job, self._analysis.paths.traces
        given = scratch_copies(tensors, device)
        if jitter:
            for tensor in given:
                jitter.shake(tensor)
        with interrupts.deferred():
            try:
                with eager.plain_run(job, traces, [*self._buffers.values()], device):
                    with jitter or contextlib.nullcontext():
                        result = user_code.call(job.function, *self._arguments(given, point))
                    return self._named(result, given, self._buffers)
            except Exception as failure:
                message = f"{site_of(failure)}: the eager model fails: {summary(failure)}"
                raise UserCodeError(message) from failure


def reference_for(
    model: Callable[..., Any],
    inputs: tuple[Any, ...],
    dynamic_shapes: Any,
    manifest: Manifest,
    backend: str,
) -> Reference:
    """Capture the model again, to verify an export that was loaded."""
    options = trace_options(manifest.backends, DeclaredSizes(dynamic_shapes), manifest.archs)
    with analyse(as_model(model), inputs, options) as analysis:
        interface = ModelInterface(analysis, "reference")
        # This compiles the generated kernels, which emulation needs.
        if backend == "native":
            assemble_model(interface)
        else:
            build_graph(interface, manifest.backends)
        return Reference(analysis, interface.buffers)
