"""Refuses code whose values depend on which back end eager picks for an attention.

The back ends lay their results out differently (see `attention`), and a trace has one layout. Most
code only passes the result to operators, or reshapes it so that it is dense in any case, which the
trace shows. Otherwise a probe runs the code with each other layout. See `probes`.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

import sympy
import torch

from ..errors import Site, is_library_file, refusal
from ..ir.events import Buffer, Compute, LaunchEvent, LayoutEffect, Trace, View, Written
from ..symbolic.domain import Point, Region
from ..symbolic.functions import Expr, at_most, free_symbols
from . import aliasing, attention, resemblance, tf32
from .attention import Evaluate, Strides
from .probe_run import run_result_probe
from .tracer import TraceJob

aten = torch.ops.aten

# Their results are contiguous, however their operands are laid out.
_SETTLING = {*(tf32.PRODUCTS - {aten.einsum}), aten.native_layer_norm}


@dataclasses.dataclass(frozen=True)
class _Use:
    """A place where the layout of `view` could change values."""

    view: View
    site: Site | None
    viewed: View | None = None  # the result, if the use is a call of `view`, which may fail


def check(job: TraceJob, trace: Trace, written: Written) -> None:
    """Under `ks.jit` only the call's own case is probed, and others in doubt leave the region."""
    for calls in _alike_calls(trace):
        first = next(iter(calls.values()))
        results = [attention.result_of(call).buffer for call in calls.values()]
        uses = [*_uses(trace, _OtherLayout(trace, results, None, _no_values), written)]
        for point, case in _cases(job, trace, first) if uses else ():
            evaluate = functools.partial(_values, job, point)
            for strides in dict.fromkeys(attention.layouts(first, evaluate)):
                other = _OtherLayout(trace, results, strides, evaluate)
                if not (use := next(filter(other.changes, uses), None)):
                    continue
                if job.call and case:
                    trace.region += (sympy.Not(sympy.And(*case)),)
                    break
                probed = dataclasses.replace(job, attention=dict.fromkeys(calls, strides))
                differs, launch = run_result_probe(probed, trace, written, point)
                if differs:
                    is_example = point == job.signature.example
                    at = "" if is_example else f" (at {job.signature.domain.point_text(point)})"
                    raise refusal(
                        f"this depends on the layout of the attention at {first.site.short}, which "
                        f"varies with the back end that PyTorch picks{at}; call .contiguous() on "
                        "its result, or pass the kernel that result's strides",
                        launch or use.site or first.site,
                    )


def varying_outputs(trace: Trace) -> list[int]:
    """The positions of the outputs whose layouts may depend on the back end that eager picks."""
    calls = (call for group in _alike_calls(trace) for call in group.values())
    results = [attention.result_of(call).buffer for call in calls]
    other = _OtherLayout(trace, results, None, _no_values)
    return [position for position, view in enumerate(trace.outputs) if other.differs(view)]


def _alike_calls(trace: Trace) -> list[dict[int, Compute]]:
    """The calls with four dimensions, by their numbers. Eager picks one back end for each group."""
    groups: dict[Hashable, dict[int, Compute]] = {}
    for number, call in enumerate(filter(attention.is_call, trace.events)):
        assert isinstance(call, Compute)
        is_unfused = call.back_ends == ("math",)  # then the trace has the only layout
        if call.back_ends and not is_unfused:
            layouts = tuple((view.dtype, view.sizes, view.strides) for view in call.views)
            key = call.operator, call.back_ends, call.arguments, call.numbers, layouts
            groups.setdefault(key, {})[number] = call
    return [*groups.values()]


def _uses(trace: Trace, other: "_OtherLayout", written: Written) -> Iterator[_Use]:
    """The uses of the tensors whose strides may differ in `other`."""
    calls = [
        call for call in trace.layout_calls if any(map(other.differs, aliasing.acted_on(call)))
    ]
    for call in aliasing.telling_calls(dataclasses.replace(trace, layout_calls=calls), written):
        yield from (_Use(view, call.site) for view in aliasing.acted_on(call))
    for event in trace.events:
        if isinstance(event, LaunchEvent) and not is_library_file(event.site.file):
            yield from (_Use(view, event.site) for view in event.views if other.differs(view))
    questions = sorted(
        [*resemblance.asked_about(trace), *trace.failed_views],
        key=lambda question: str(question[1]),
    )
    yield from (_Use(view, site) for view, site in questions if other.differs(view))
    # The code may catch the failure of a `view`. One that follows `contiguous` cannot fail.
    dense = set[View]()
    for entry in trace.journal:
        for _, view in entry.results:
            if entry.name == "contiguous":
                dense.add(view)
            elif entry.name in ("view", "view_as") and (step := view.derivation):
                if step.kind == "reshape" and step.parent in dense:
                    dense.add(view)
                elif step.kind == "reshape" and other.differs(step.parent):
                    yield _Use(step.parent, None, view)


def _cases(job: TraceJob, trace: Trace, call: Compute) -> list[tuple[Point, Region]]:
    """The trace's own sizes, and then some for each other case on its path, with its conditions."""
    domain, here = job.signature.domain, {**job.signature.example, **trace.point}
    cases: list[Region] = [()]
    for pair in dict.fromkeys(attention.cases(call)):
        longer = ((*known, condition) for known in cases for condition in pair)
        cases = [case for case in longer if domain.possible(*trace.region, *case)]
    is_empty = 0 in _values(job, here, attention.result_of(call).sizes)
    found: list[tuple[Point, Region]] = [] if is_empty else [(here, ())]
    for case in (case for case in cases if not domain.contains(case, here)):
        # A size of 0 or 1 elsewhere could hide a difference.
        region, named = (*trace.region, *case), free_symbols(case)
        others = [symbol for symbol in domain.integers() if symbol not in named]
        floors = [at_most(min(int(here[symbol]), 2), symbol) for symbol in others]
        if point := domain.find((*region, *floors)) or domain.find(region, thorough=True):
            found.append(({**here, **{s: point[s] for s in domain.integers()}}, case))
    return found


def _values(job: TraceJob, point: Point, exprs: Sequence[Expr]) -> tuple[int, ...]:
    return tuple(int(job.signature.domain.value(expr, point) or 0) for expr in exprs)


def _no_values(exprs: Sequence[Expr]) -> tuple[int, ...]:
    raise AssertionError("no sizes are needed to follow unknown strides")


class _OtherLayout:
    """The strides that a trace's tensors would have, if `results` had the given ones.

    None stands for strides that are not known.
    """

    def __init__(
        self, trace: Trace, results: Sequence[Buffer], strides: Strides | None, evaluate: Evaluate
    ) -> None:
        self._evaluate = evaluate
        self._roots: dict[Buffer, Strides | None] = dict.fromkeys(results, strides)
        # The copies that `reshape` has made, each with the tensor that it would rather have viewed.
        self._reshaped = {
            call.made: call.given
            for call in trace.layout_calls
            if call.effect is LayoutEffect.COPY
            and call.made is not call.given.buffer
            and trace.journal[call.entries - 1].name != "contiguous"
        }
        self._known = set(results)
        for event in trace.events:
            for view in event.views:
                self._is_reached(view.buffer)  # in order, so that the recursion stays shallow
            if isinstance(event, Compute) and _passes_layouts_on(event):
                made = {view.buffer for view in event.results if view} - self._known
                if any(map(self.differs, event.views)):
                    self._roots |= dict.fromkeys(made)

    def changes(self, use: _Use) -> bool:
        if not self.differs(use.view):
            return False
        strides, evaluate = self._strides(use.view), self._evaluate
        if use.viewed is None or strides is None:
            return True
        return _viewed(evaluate(use.view.sizes), strides, evaluate(use.viewed.sizes)) is None

    def differs(self, view: View) -> bool:
        """Whether the view may have other strides than in the trace, at sizes above 1."""
        if not self._is_reached(view.buffer):
            return False
        if (strides := self._strides(view)) is None:
            return True
        dims = zip(*map(self._evaluate, (view.sizes, view.strides)), strides, strict=True)
        return any(size > 1 and own != other for size, own, other in dims)

    def _is_reached(self, buffer: Buffer) -> bool:
        if buffer not in self._known:
            self._known.add(buffer)
            if (source := self._reshaped.get(buffer)) and self.differs(source):
                self._roots[buffer] = self._strides(source)
            elif buffer.template and self.differs(buffer.template):
                self._roots[buffer] = None
        return buffer in self._roots

    def _strides(self, view: View) -> Strides | None:
        if (step := view.derivation) is None:
            return self._roots[view.buffer]
        if (outer := self._strides(step.parent)) is None:
            return None
        before, sizes = map(self._evaluate, (step.parent.sizes, view.sizes))
        match step.kind:
            case "permute":
                return tuple(outer[dim] for dim in step.dims)
            case "select":
                return outer[: step.dims[0]] + outer[step.dims[0] + 1 :]
            case "slice":
                every = self._evaluate(step.numbers)[1]
                return tuple(s * every if d == step.dims[0] else s for d, s in enumerate(outer))
            case "reshape":
                viewed = _viewed(before, outer, sizes)
                return torch.empty(sizes, device="meta").stride() if viewed is None else viewed
        return None if self.differs(step.parent) else self._evaluate(view.strides)


def _passes_layouts_on(event: Compute) -> bool:
    return event.operator.overloadpacket not in _SETTLING and event.back_ends != ("math",)


@functools.lru_cache(maxsize=1024)
def _viewed(sizes: Sequence[int], strides: Strides, wanted: Sequence[int]) -> Strides | None:
    """The strides of such a tensor's view with the `wanted` sizes, if it has one."""
    try:
        return torch.empty_strided(sizes, strides, device="meta").view(wanted).stride()
    except (RuntimeError, ValueError):
        return None
