"""Finds the inputs on whose strides the user's code acts. See `probes`."""

from collections.abc import Collection, Mapping

import sympy

from ..errors import Site, is_library_file
from ..ir.events import Buffer, Trace
from ..symbolic.domain import Point
from ..symbolic.functions import ONE, TRUE, ZERO, Expr, Sizes, equal
from . import other_answers, resemblance
from .open_guesses import OpenGuesses
from .probe_run import run_probe, scratch_job
from .resemblance import ProbeOutcome
from .tracer import TraceJob

type _Place = tuple[int, int]  # the index of an input, and one of its dimensions


def laid_out(job: TraceJob, trace: Trace) -> set[int]:
    """The inputs for which another layout changes what the code does."""
    # Inputs that the same lines ask about are probed together, such as the caches of all layers.
    groups: dict[frozenset[Site], list[int]] = {}
    for index, view in enumerate(trace.inputs):
        sites = frozenset(site for v, site in trace.layout_questions if v.buffer is view.buffer)
        groups.setdefault(sites, []).append(index)
    specs, found = job.signature.tensors, set[int]()

    def probe(arrange: other_answers.Arrangement, indices: Collection[int]) -> ProbeOutcome:
        moved = {i: new for i in indices if (new := arrange(i, specs[i])) != specs[i].strides}
        return run_probe(job, trace, {}, moved) if moved else ProbeOutcome.UNSEEN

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
        found.update(index for index, _ in _tested_strides(job, trace, left))
    return found


def free_strides_minded(job: TraceJob, trace: Trace) -> set[int]:
    """The sizes to add to a jitted trace's `SizeRule.exact_strides`.

    Their dimensions are 1 or empty in some call, and the code then acts on the value of a stride
    through which no element is reached.
    """
    dims: dict[int, set[_Place]] = {}  # by their example's size
    for index, dim in _free_strides(job, trace):
        shape = job.signature.examples[index].shape
        dims.setdefault(0 if 0 in shape else shape[dim], set()).add((index, dim))
    left = {size: dims[size] for size in dims.keys() - {*job.options.sizes.exact_strides}}
    return _free_strides_that_matter(job, trace, left)


def free_strides_fixed(job: TraceJob, trace: Trace) -> dict[int, Site]:
    """The same for an export: the inputs whose strides it acts on, and a line that reads them."""
    dims: dict[int, set[_Place]] = {}
    for index, dim in _free_strides(job, trace):
        dims.setdefault(index, set()).add((index, dim))
    questions = sorted(trace.layout_questions, key=lambda question: str(question[1]))
    sites = {view.buffer.made_like or view.buffer: site for view, site in questions}
    return {i: sites[trace.inputs[i].buffer] for i in _free_strides_that_matter(job, trace, dims)}


def may_be_empty(job: TraceJob, trace: Trace, index: int) -> bool:
    """Whether this input has no elements in some call that takes the trace's path."""
    empty = sympy.Or(*(equal(size, ZERO) for size in job.signature.tensors[index].sizes))
    return job.signature.domain.possible(*trace.region, empty)


def _free_strides(job: TraceJob, trace: Trace) -> list[_Place]:
    """The strides that the code may read, and through which some call reaches no element."""
    possible = job.signature.domain.possible
    return [p for p in _read_strides(job, trace) if possible(*trace.region, _is_free(job, p))]


def _is_free(job: TraceJob, place: _Place) -> Expr:
    index, dim = place
    sizes = job.signature.tensors[index].sizes
    return sympy.Or(equal(sizes[dim], ONE), *(equal(size, ZERO) for size in sizes))


def _read_strides(job: TraceJob, trace: Trace) -> list[_Place]:
    asked = {b.made_like or b for b in asked_buffers(trace) & trace.strides_minded}
    inputs = ((i, view) for i, view in enumerate(trace.inputs) if view.buffer in asked)
    return [(index, dim) for index, view in inputs for dim in range(len(view.sizes))]


def _free_strides_that_matter(
    job: TraceJob, trace: Trace, groups: Mapping[int, set[_Place]]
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
            if (
                run_probe(job, trace, {}, _strides_with(job, values), point)
                is ProbeOutcome.DIFFERENT
            ):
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
    tested = _tested_strides(job, trace, left)
    return found | {key for key, group in groups.items() if group & tested}


def _tested_strides(job: TraceJob, trace: Trace, places: Mapping[_Place, Expr]) -> set[_Place]:
    """Those strides on which the code acts. Each may be any number where its condition holds."""
    if not places:
        return set()
    guesses = OpenGuesses(scratch_job(job, {}), trace)
    symbols = {guesses.stride(*place, where): place for place, where in places.items()}

    def probe(point: Point, values: Mapping[sympy.Symbol, int]) -> ProbeOutcome:
        strides = _strides_with(job, {symbols[symbol]: n for symbol, n in values.items()})
        return run_probe(job, trace, {}, strides, point)

    return {symbols[s] for s in guesses.that_matter(probe, resemblance.beyond_strides)}


def _strides_with(job: TraceJob, values: Mapping[_Place, int]) -> dict[int, Sizes]:
    return {
        index: tuple(ZERO + values.get((index, d), stride) for d, stride in enumerate(spec.strides))
        for index, spec in enumerate(job.signature.tensors)
    }


def asked_buffers(trace: Trace) -> set[Buffer]:
    """Those whose layout the code asks about. The library's kernels are right for every layout."""
    return {view.buffer for view, site in trace.layout_questions if not is_library_file(site.file)}
