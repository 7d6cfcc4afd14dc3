"""Checks that what an export's function writes to Python state cannot affect a later call.

An export runs no Python, so each of its calls acts like the first. That is right only if the later
calls of the function do too. To find out, the function is called several times within one trace,
with its writes left in place. Each call must do what the first did. It may skip only the making of
tensors that never change, as code does that fills a cache on first use, and of workspaces.

A written value that could be different in real calls is replaced by an `Unknown` between calls.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from ..errors import Error, Site, refusal
from ..frontends.seeds import SeedRequest
from ..ir.events import Buffer, Compute, Event, JournalEntry, LaunchEvent, Trace, View, Written
from ..support import trees
from ..support.log import Progress
from ..support.patching import MISSING
from ..symbolic.functions import ZERO, Expr, equal
from . import internals
from .journal import END_OF_CALL, names_a_result
from .probe_run import scratch_job
from .state import values
from .state.places import Contents, Holder, StatePlace, Table, Write
from .state.settings import Setting
from .state.unknown import Unknown
from .tracer import TraceJob, Tracer
from .workspaces import Alternatives, is_workspace

_MAX_CALLS = 8


@dataclass(frozen=True)
class _Kept:
    """A buffer that outlives the call, and the `events` that each call on its path has."""

    trace: Trace
    buffer: Buffer
    events: Sequence[Event]
    error: Error  # for if it carries something to the next call


def check(
    job: TraceJob,
    traces: Sequence[Trace],
    written: Written,
    compiled: Alternatives,
    progress: Progress,
) -> None:
    """Raise unless later calls do what first ones do. `written` gives what an event may write."""
    for trace in filter(job.edits.__contains__, traces):
        _check_edits(job, trace, job.edits[trace])
    writes = {trace: {w.slot: w for w in _writes_of(job, trace)} for trace in traces}
    made_once: dict[Hashable, object] = {}
    kept = collections.defaultdict[Hashable, list[_Kept]](list)  # what each path has of one buffer
    for trace in traces if any(writes.values()) else ():
        progress("checking that later calls do what the first does")
        own = writes[trace]
        others = {
            slot: w
            for other, ws in writes.items()
            if ws and _share_a_gpu(job, trace, other)
            for slot, w in ws.items()
            if _differs(w, own.get(slot))
        }
        calls = _RepeatedCalls(job, trace, [*own.values()], [*others.values()])
        skipped = calls.run()
        if (work := _made_once(job, trace, skipped, written)) is None:
            raise calls.refusal()
        # Whichever path runs first fills the cache, so all must fill it alike.
        recipe = [
            (e.name, [*map(_without_names, e.operands.values())])
            for e in map(trace.journal.__getitem__, skipped)
        ]
        for slot, write in own.items():
            if skipped and _holds_traced(write) and made_once.setdefault(slot, recipe) != recipe:
                raise calls.refusal(write)
        buffers, repeated = work
        for number, buffer in enumerate(buffers):
            kept[repr(recipe), number].append(_Kept(trace, buffer, repeated, calls.refusal()))
    for trace in traces:
        for tensor in job.cached.get(trace, ()):
            events = trace.events[len(_seeds(trace)) + tensor.made_at :]
            error = _dependence(f"a tensor in the cache of {tensor.name}", tensor.site)
            kept[tensor.name, tensor.number].append(_Kept(trace, tensor.buffer, events, error))
    # A buffer that any path writes again must be a workspace on all of them.
    for uses in kept.values():
        if any(use.buffer in written(event) for use in uses for event in use.events):
            for use in uses:
                domain = job.signature.domain
                if not is_workspace(use.buffer, use.events, use.trace, domain, compiled):
                    raise use.error


def _writes_of(job: TraceJob, trace: Trace) -> Iterator[Write]:
    """A path's writes, with plain numbers in their keys. Hashing a size has fixed its value."""

    def plain(item: object) -> object:
        if not isinstance(item, torch.SymInt):
            return item
        return job.signature.domain.value(internals.expr_of(item), trace.point)

    for write in job.writes.get(trace, ()):
        has_size = any(isinstance(item, torch.SymInt) for item in trees.leaves(write.key))
        yield replace(write, key=trees.map_leaves(write.key, plain)) if has_size else write


def _dependence(label: str, site: Site) -> Error:
    return refusal(
        f"this changes {label}, and a later call depends on that. An export runs no "
        "Python, so it would repeat the first call. Keep such state in a buffer that is "
        "updated in place, or pass it in and return it; if it is only set up once, call the "
        "model before exporting it",
        site,
    )


def _check_edits(job: TraceJob, trace: Trace, edits: Sequence[Write]) -> None:
    """An export leaves the caller's containers as they are. Refuse if reusing one shows that."""
    tracer, turns = Tracer(scratch_job(job, {}), trace.point, symbolic=False), [False, True]
    tracer.reuses_arguments = True
    try:
        journal = tracer.run(turns.pop).journal
    except Error:
        journal = []
    except Exception:
        return  # eager has no second result either
    ends = [i + 1 for i, entry in enumerate(journal) if entry.name == END_OF_CALL]
    # A list that is added to and returned grows with each call, which is no dependence.
    cut = any(isinstance(e.place, Contents) and len(e.new) > len(e.old) for e in edits)
    if (
        not ends
        or _skipped(journal[: ends[0] - cut], journal[ends[0] : ends[1] - cut], ends[0]) != set()
    ):
        raise refusal(
            f"this changes the argument {edits[0].label}, and another call with the same object "
            "depends on that. An export leaves the caller's containers as they are; change a copy",
            edits[0].site or job.site,
        )


def _share_a_gpu(job: TraceJob, a: Trace, b: Trace) -> bool:
    """Whether one GPU can take both paths, so that one may find what the other wrote."""
    arch = job.signature.arch
    both_ask = all(any(condition.has(arch) for condition in t.region) for t in (a, b))
    return not both_ask or a.point[arch] == b.point[arch]


def _holds_traced(write: Write) -> bool:
    return any(map(values.is_traced, values.parts(write.new)))


def _differs(theirs: Write, ours: Write | None) -> bool:
    """Whether one path may leave another plain value behind than a second path does."""
    if theirs is ours or any(map(values.is_traced, values.parts(theirs.key))):
        return False
    if ours is None:
        return True
    a, b = values.flattened(theirs.new), values.flattened(ours.new)
    plain = [
        (x, y) for x, y in zip(a, b, strict=False) if values.is_constant(x) or values.is_constant(y)
    ]
    return len(a) != len(b) or not all(itertools.starmap(values.same, plain))


class _RepeatedCalls:
    """Calls the function repeatedly on the path of `trace`, until no new place changes."""

    def __init__(self, job: TraceJob, trace: Trace, own: list[Write], others: list[Write]) -> None:
        self._job, self._trace, self._others = job, trace, others
        self._suspects = [*sorted(own, key=lambda write: not _holds_traced(write)), *others]
        self._tracer = Tracer(job, trace.point, symbolic=True)
        self._seen: dict[Hashable, list[object]] = {}  # each slot's contents after the last call
        # What has been hidden, and how far. Only a further call shows whether the code reads it.
        self._unknown: set[Hashable] = set()
        self._changed: dict[Hashable, list[bool]] = {}  # the items of each list, when first hidden
        self._stand_ins: list[Unknown] = []
        self._calls = 0
        self._read: Write | None = None

    def refusal(self, write: Write | None = None) -> Error:
        write = write or self._read or self._suspects[0]
        return _dependence(write.label, write.site or self._job.site)

    def run(self) -> list[int]:
        """Returns the positions in the first call's journal of what later calls skip."""
        try:
            journal = self._tracer.run(self._between).journal
        except Exception as failure:
            if not self._calls:
                raise
            raise self.refusal() from failure
        finally:
            self._job.writes.pop(self._tracer.trace, None)
        domain, region = self._job.signature.domain, self._trace.region
        if not all(domain.proves(condition, region) for condition in self._tracer.path.guards):
            raise self.refusal()
        ends = [i + 1 for i, entry in enumerate(journal) if entry.name == END_OF_CALL]
        skipped: set[int] = set()
        for start, end in itertools.pairwise(ends):
            if (found := _skipped(journal[: ends[0]], journal[start:end], start)) is None:
                raise self.refusal()
            skipped |= found
        return sorted(skipped)

    def _between(self) -> bool:
        with self._tracer.state.turns.alone():
            return self._hide_differences()

    def _hide_differences(self) -> bool:
        """Hide what real calls could leave different, and say whether to call again."""
        changes, known = self._tracer.state.changes, len(self._unknown)
        self._calls += 1
        changes.forget_compiled()
        # An argument that is stored is another object in each real call.
        older = {key for key, read in changes.snapshot.objects.items() if not read.argument}
        older |= {*map(id, self._stand_ins)}  # they refer to the values of other traces
        held, renewed = {id(item) for items in self._seen.values() for item in items}, False
        for write in changes.writes():
            if write.place.read.argument:
                continue
            contents, earlier = values.flattened(write.new), self._seen.get(write.slot)
            again = self._calls > 1 and not _same_items(contents, earlier)
            if again and self._is_renewed(contents, earlier, held):
                again, renewed = False, True
            if again or any(map(self._varies, values.parts(write.new, older))):
                self._hide(write.place, write, again and self._is_resized(write))
        if self._calls == 1 and self._job.keyed_by_text:
            self._hide_other_keys(changes.writes())
        snapshot = changes.snapshot
        if any(map(self._is_input, changes.lru_caches.new_parts())):
            raise self.refusal()
        for write in self._others if self._calls == 1 else ():
            identity: Any = write.place.identity
            if isinstance(write.place, Setting):
                self._tracer.state.settings.expect(write.place)
                write.place.put(None, write.new)
            elif place := snapshot.tables.get(identity) or snapshot.variables.get(identity):
                self._hide(place, write, resized=True)
        self._seen = {write.slot: values.flattened(write.new) for write in changes.writes()}
        if self._calls == _MAX_CALLS:
            raise self.refusal()
        # The third call is the first to find renewed tensors that a later call has left.
        return self._calls < 2 + renewed or len(self._unknown) > known

    def _is_renewed(self, now: list[object], earlier: list[object] | None, held: set[int]) -> bool:
        """Whether only tensors that this call has made are new, each in the place of another.

        They need no hiding, since a use of one shows in the journal. `held` has the ids of all
        that the earlier call left.
        """

        def is_alike(new: Any, old: object) -> bool:
            if values.same(new, old):
                return True
            if type(new) is not type(old) or id(new) in held:
                return False
            made = new() if type(new) is weakref.ref else new
            if not isinstance(made, internals.FakeTensor):
                return type(new) is list
            has_attributes = not self._tracer.state.snapshot.user_names.isdisjoint(vars(made))
            return not (has_attributes or id(made) in held or self._varies(made))

        return earlier is not None and len(now) == len(earlier) and all(map(is_alike, now, earlier))

    def _is_resized(self, write: Write) -> bool:
        """Whether a list or the like has another length than the call before left it with."""
        earlier: Any = self._seen.get(write.slot, [write.old])[0]
        return isinstance(write.place, Contents) and len(write.new) != len(earlier)

    def _is_input(self, value: object) -> bool:
        return isinstance(value, internals.FakeTensor) and self._tracer.is_input(value)

    def _varies(self, value: object) -> bool:
        """Whether the value gets used up, is an input, or has a size that varies on this path."""
        if values.is_consumable(value) or self._is_input(value):
            return True
        if isinstance(value, internals.FakeTensor):
            with internals.unobserved():
                return any(map(self._varies, (*value.shape, *value.stride())))
        is_number = isinstance(value, internals.SYMBOLIC)
        return is_number and not _is_fixed(self._job, self._trace, internals.expr_of(value))

    def _stand_in(self, write: Write, real: object, known: Collection[object] = ()) -> Unknown:
        def on_read() -> Error:
            self._read = self._read or write
            return self.refusal()

        self._stand_ins.append(Unknown(on_read, real, known))
        return self._stand_ins[-1]

    def _put(self, write: Write, target: StatePlace, key: object, value: object) -> None:
        if isinstance(target, Holder):  # or the change would be taken for another thread's
            target.touched_at = target.touched_at or write.site or self._job.site
        target.put(key, value)

    def _hide_other_keys(self, writes: Sequence[Write]) -> None:
        """Where a key is made from the text of a size, calls with other sizes leave other keys."""
        tables = {w.place: w for w in writes if w.place.identity in self._job.keyed_by_text}
        for place, write in tables.items():
            if not (isinstance(place, Table) and place.is_data and place.read.holders):
                raise self.refusal(write)
            known = [other.key for other in writes if other.place is place]
            for holder, key in place.read.holders:
                self._put(write, holder, key, self._stand_in(write, place.table, known))

    def _hide(self, place: StatePlace, write: Write, resized: bool) -> None:
        unknown, put = functools.partial(self._stand_in, write), functools.partial(self._put, write)
        self._unknown.add(write.slot)
        if not isinstance(place, Contents):
            put(place, write.key, unknown(write.old))
            return
        now = place.get()
        if isinstance(place.read.value, list) and not resized:
            olds = [*write.old, *[MISSING] * len(now)]
            changed = [not values.same(old, new) for old, new in zip(olds, write.new, strict=False)]
            # If the changes move on from call to call, as in a delay line, they may reach any item.
            if self._changed.setdefault(write.slot, changed) != changed:
                self._unknown.add((write.slot, "all items"))
                changed = [True] * len(now)
            items = zip(now, olds, changed, strict=False)
            put(place, None, [unknown(old) if new else x for x, old, new in items])
        elif not place.read.holders:
            raise self.refusal(write)
        else:
            self._unknown.add((write.slot, "the container"))
            for holder, key in place.read.holders:
                put(holder, key, unknown(place.read.value))


def _same_items(a: Sequence[object], b: Sequence[object] | None) -> bool:
    return b is not None and len(a) == len(b) and all(map(values.same, a, b))


def _is_fixed(job: TraceJob, trace: Trace, expr: Expr) -> bool:
    if not expr.free_symbols:
        return True
    domain = job.signature.domain
    if not expr.free_symbols <= {*domain.integers()} or not isinstance(expr, sympy.Expr):
        return False
    value = domain.value(expr, trace.point)
    return isinstance(value, int) and domain.proves(equal(expr, ZERO + value), trace.region)


def _without_names(operand: object) -> object:
    if isinstance(operand, tuple):
        return None if names_a_result(operand) else [*map(_without_names, operand)]
    return operand


def _skipped(
    first: Sequence[JournalEntry], later: Sequence[JournalEntry], start: int
) -> set[int] | None:
    """The entries of the first call that a later one lacks. None if it differs in any other way."""
    skipped, twins = set[int](), dict[object, object]()
    remaining = iter(enumerate(first))

    def as_first(operand: Any) -> object:
        if not names_a_result(operand):
            return (*map(as_first, operand),) if isinstance(operand, tuple) else operand
        return operand if operand[0] in skipped else twins.get(operand, MISSING)

    for entry in later:
        for position, candidate in remaining:
            operands = {key: as_first(operand) for key, operand in entry.operands.items()}
            same_call = (entry.name, operands) == (candidate.name, candidate.operands)
            if same_call and _dtypes(entry) == _dtypes(candidate):
                pairs = zip(entry.results, candidate.results, strict=False)
                twins |= {
                    new: old
                    for (new, _), (old, _) in pairs
                    if names_a_result(new) and new[0] >= start
                }
                break
            skipped.add(position)
        else:
            return None
    return skipped


def _dtypes(entry: JournalEntry) -> list[object]:
    """Those of the results, which may follow PyTorch's default."""
    return [view.dtype for _, view in entry.results]


def _made_once(
    job: TraceJob, trace: Trace, skipped: Sequence[int], written: Written
) -> tuple[list[Buffer], list[Event]] | None:
    """The buffers that the skipped entries make, and the events of all other entries.

    None unless the skipped ones would give the same tensors in any call.
    """
    seeds = _seeds(trace)
    events = trace.events[len(seeds) :]
    changing = {buffer for event in trace.events for buffer in written(event)}
    varying = {view.buffer for seed in seeds for view in seed.views}
    made, repeated, start = list[Buffer](), list[Event](), 0
    for position, entry in enumerate(trace.journal if skipped else ()):
        own, start = events[start : entry.events], entry.events
        views = [view for _, view in entry.results]
        if position not in skipped:
            repeated += own
            varying.update(buffer for event in own for buffer in written(event))
            continue
        views += [view for event in own for view in _views_of(event)]
        numbers = [*_numbers_in(entry.operands.values())]
        numbers += [n for view in views for n in (view.offset, *view.sizes, *view.strides)]
        if not all(_is_fixed(job, trace, number) for number in numbers):
            return None
        for buffer in (view.buffer for view in views):
            if buffer in varying or (
                buffer.source and (buffer.source.is_input or buffer in changing)
            ):
                return None
        made += (view.buffer for view in views if not view.buffer.source)
    return [*dict.fromkeys(made)], repeated


def _seeds(trace: Trace) -> list[LaunchEvent]:
    """The launches that are put before the code's own events."""
    launches = (event for event in trace.events if isinstance(event, LaunchEvent))
    return [launch for launch in launches if isinstance(launch.request, SeedRequest)]


def _views_of(event: Event) -> list[View]:
    results = event.results if isinstance(event, Compute) else ()
    return [*event.views, *filter(None, results)]


def _numbers_in(operands: Iterable[object]) -> Iterator[Expr]:
    for operand in operands:
        if isinstance(operand, sympy.Basic):
            yield operand
        elif isinstance(operand, tuple):
            yield from _numbers_in(operand)
