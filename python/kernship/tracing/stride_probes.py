"""Finds the inputs on whose strides the user's code acts. See `probes`."""

from collections.abc import Collection, Mapping

import sympy

from ..errors import Site
from ..ir.events import Trace, Written
from ..symbolic.domain import Point
from ..symbolic.functions import ONE, TRUE, ZERO, Expr, Sizes, equal
from . import aliasing, other_answers, resemblance
from .formats import MemoryFormats
from .open_guesses import OpenGuesses
from .probe_run import run_layout_probe, scratch_job
from .resemblance import ProbeOutcome
from .tracer import TraceJob

type _Place = tuple[int, int]  # the index of an input, and one of its dimensions


def minds_layouts(trace: Trace, written: Written) -> bool:
    """Whether `laid_out` could find anything. What is done to an input itself needs no probe."""
    asked = (view.buffer.source for view, _ in resemblance.asked_about(trace))
    return any(not source or source.is_input for source in asked) or any(
        not call.given.buffer.source for call in aliasing.telling_calls(trace, written)
    )


def laid_out(job: TraceJob, trace: Trace, written: Written) -> set[int]:
    """The inputs for which another layout changes what the code does."""
    # Inputs that the same lines ask about are probed together, such as the caches of all layers.
    groups: dict[frozenset[Site] | int, list[int]] = {}
    for index, view in enumerate(trace.inputs):
        sites = frozenset(site for v, site in trace.layout_questions if v.buffer is view.buffer)
        groups.setdefault(sites or index, []).append(index)
    specs, found = job.signature.tensors, set[int]()

    def probe(arrange: other_answers.Arrangement, indices: Collection[int]) -> ProbeOutcome:
        moved = {i: new for i in indices if (new := arrange(i, specs[i])) != specs[i].strides}
        return run_layout_probe(job, trace, moved, written) if moved else ProbeOutcome.UNSEEN

    def is_seen(arrange: other_answers.Arrangement) -> bool:
        left = {i for i, spec in enumerate(specs) if spec.sizes} - found
        if (whole := probe(arrange, left)) in (ProbeOutcome.UNSEEN, ProbeOutcome.SAME):
            return whole is ProbeOutcome.SAME
        parts = [part for group in groups.values() if (part := left.intersection(group))]
        parts = [p for p in parts if len(parts) > 1 and probe(arrange, p) is ProbeOutcome.DIFFERENT]
        found.update(*parts or [left if whole is ProbeOutcome.DIFFERENT else set()])
        return True

    # Most code asks only about tensors that it has made dense, and then the first few will do.
    if any([*map(is_seen, other_answers.FIRST_ARRANGEMENTS)]):
        for arrange in other_answers.further_arrangements(specs):
            is_seen(arrange)
        left = {place: TRUE for place in _read_strides(job, trace) if place[0] not in found}
        found.update(index for index, _ in _tested_strides(job, trace, left, written))
    return found


def free_strides_minded(job: TraceJob, trace: Trace, written: Written) -> set[int]:
    """The sizes to add to a jitted trace's `SizeRule.exact_strides`.

    Their dimensions are 1 or empty in some call, and the code then acts on the value of a stride
    through which no element is reached. If there are none, the trace is final, and its region is
    narrowed to the strides for which its memory formats hold.
    """
    dims: dict[int, set[_Place]] = {}  # by their example's size
    for index, dim in _free_strides(job, trace):
        shape = job.signature.examples[index].shape
        dims.setdefault(0 if 0 in shape else shape[dim], set()).add((index, dim))
    left = {size: dims[size] for size in dims.keys() - {*job.options.sizes.exact_strides}}
    found = _free_strides_that_matter(job, trace, left, written)
    formats = MemoryFormats(job, trace, written)
    for index in (minded := formats.minded_inputs()):
        shape = job.signature.examples[index].shape
        found.update(n for dim, n in enumerate(shape) if _may_be_free(job, trace, (index, dim)))
    found -= {*job.options.sizes.exact_strides}
    if not found:
        formats.check_known()
        trace.region += tuple(formats.conditions() if minded else ())
    return found


def free_strides_fixed(job: TraceJob, trace: Trace, written: Written) -> dict[int, Site]:
    """The same for an export: the inputs whose strides it acts on, and a line that reads them."""
    dims: dict[int, set[_Place]] = {}
    for index, dim in _free_strides(job, trace):
        dims.setdefault(index, set()).add((index, dim))
    questions = sorted(trace.layout_questions, key=lambda question: str(question[1]))
    sites = {view.buffer.made_like or view.buffer: site for view, site in questions}
    read = _free_strides_that_matter(job, trace, dims, written)
    formats = MemoryFormats(job, trace, written)
    formats.check_known()
    return formats.minded_inputs() | {index: sites[trace.inputs[index].buffer] for index in read}


def may_be_empty(job: TraceJob, trace: Trace, index: int) -> bool:
    """Whether this input has no elements in some call that takes the trace's path."""
    empty = sympy.Or(*(equal(size, ZERO) for size in job.signature.tensors[index].sizes))
    return job.signature.domain.possible(*trace.region, empty)


def _free_strides(job: TraceJob, trace: Trace) -> list[_Place]:
    """The strides that the code may read, and through which some call reaches no element."""
    return [place for place in _read_strides(job, trace) if _may_be_free(job, trace, place)]


def _may_be_free(job: TraceJob, trace: Trace, place: _Place) -> bool:
    return job.signature.domain.possible(*trace.region, _is_free(job, place))


def _is_free(job: TraceJob, place: _Place) -> Expr:
    index, dim = place
    sizes = job.signature.tensors[index].sizes
    return sympy.Or(equal(sizes[dim], ONE), *(equal(size, ZERO) for size in sizes))


def _read_strides(job: TraceJob, trace: Trace) -> list[_Place]:
    buffers = {view.buffer for view, _ in resemblance.asked_about(trace)}
    asked = {b.made_like or b for b in buffers & trace.strides_minded}
    inputs = ((i, view) for i, view in enumerate(trace.inputs) if view.buffer in asked)
    return [(index, dim) for index, view in inputs for dim in range(len(view.sizes))]


def _free_strides_that_matter(
    job: TraceJob, trace: Trace, groups: Mapping[int, set[_Place]], written: Written
) -> set[int]:
    """The keys of those groups of `_free_strides` in which the code acts on some stride."""
    if not groups:
        return set()
    signature, value = job.signature, job.signature.domain.value
    here = {**signature.example, **trace.point}
    smallest = {**here, **(signature.domain.corner(trace.region, ()) or {})}

    def matters(keys: Collection[int], point: Point) -> bool:
        chosen = [p for key in keys for p in groups[key] if value(_is_free(job, p), point)]
        for other in (lambda n: 2 * n + 3, lambda n: 256 * (n + 1)) if chosen else ():
            values = {
                (i, d): other(value(signature.tensors[i].strides[d], point)) for i, d in chosen
            }
            strides = _strides_with(job, values)
            if run_layout_probe(job, trace, strides, written, point) is ProbeOutcome.DIFFERENT:
                return True
        return False

    found = set[int]()
    free_here = {
        k for k, group in groups.items() if all(value(_is_free(job, p), here) for p in group)
    }
    for keys, point in ((free_here, here), (groups.keys() - free_here, smallest)):
        if matters(keys, point):
            found |= {key for key in keys if len(keys) > 1 and matters([key], point)} or keys
    left = {p: _is_free(job, p) for key in groups.keys() - found for p in sorted(groups[key])}
    tested = _tested_strides(job, trace, left, written)
    return found | {key for key, group in groups.items() if group & tested}


def _tested_strides(
    job: TraceJob, trace: Trace, places: Mapping[_Place, Expr], written: Written
) -> set[_Place]:
    """Those strides on which the code acts. Each may be any number where its condition holds."""
    if not places:
        return set()
    guesses = OpenGuesses(scratch_job(job, {}), trace)
    symbols = {guesses.stride(*place, where): place for place, where in places.items()}

    def probe(point: Point, values: Mapping[sympy.Symbol, int]) -> ProbeOutcome:
        strides = _strides_with(job, {symbols[symbol]: n for symbol, n in values.items()})
        return run_layout_probe(job, trace, strides, written, point)

    return {symbols[s] for s in guesses.that_matter(probe, resemblance.beyond_strides)}


def _strides_with(job: TraceJob, values: Mapping[_Place, int]) -> dict[int, Sizes]:
    return {
        index: tuple(ZERO + values.get((index, d), stride) for d, stride in enumerate(spec.strides))
        for index, spec in enumerate(job.signature.tensors)
    }
