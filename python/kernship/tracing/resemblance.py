"""Compares the journal of a trace with that of a probe, which gave the code other answers."""

import enum
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sympy

from ..errors import Site, is_library_file
from ..ir.events import JournalEntry, LaunchEvent, Source, Trace, View
from ..support import trees
from ..symbolic.domain import Domain, Point, is_condition
from ..symbolic.functions import Expr
from .journal import names_a_result

_ALLOCATIONS = {"empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros"}
_TAKE_STRIDES = {"empty_strided", "new_empty_strided"}
_ASSUMED = "what it assumes"  # where this operand of a launch is false, eager refuses the launch

type _Ratios = Sequence[tuple[int, int]]


class ProbeOutcome(enum.Enum):
    """What a probe shows."""

    UNSEEN = enum.auto()  # the same, and no tensor that the code asks about has other strides
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    RAISES = enum.auto()  # so eager has no result with these answers


def asked_about(trace: Trace) -> list[tuple[View, Site]]:
    """Where the code asks about a layout. The library's kernels are right for every layout."""
    return [(view, site) for view, site in trace.layout_questions if not is_library_file(site.file)]


def _layouts_used(trace: Trace) -> Iterator[tuple[View, Site]]:
    yield from trace.layout_questions
    yield from ((c.given, c.site) for c in trace.layout_calls if not c.given.buffer.source)


def beyond_strides(trace: Trace) -> Iterator[Expr]:
    """The numbers in a trace's calls, less those that may just tell a kernel a stride."""
    for entry in trace.journal:
        if entry.name not in _TAKE_STRIDES:
            yield from (n for n in _numbers(entry) if not (_is_launch(entry) and _is_product(n)))
    yield from (n for n in _computed_with(trace, False) if isinstance(n, sympy.Basic))


def _computed_with(trace: Trace, if_unsure: bool) -> list[object]:
    """What the user's kernels compute with. The library's are right for every layout."""
    launches = (event for event in trace.events if isinstance(event, LaunchEvent))
    own = (event.request for event in launches if not is_library_file(event.site.file))
    return [value for request in own for value in request.computed_with(if_unsure)]


def beyond_schedule(trace: Trace) -> Iterator[Expr]:
    """The numbers in a trace's calls and results, less those that may just schedule kernels."""
    for entry in trace.journal:
        if entry.name not in _ALLOCATIONS:
            for number in _numbers(entry):
                if not (_is_launch(entry) and (is_condition(number) or number.is_integer)):
                    yield number
    yield from (size for view in trace.outputs for size in view.sizes)


def _numbers(entry: JournalEntry) -> Iterator[Expr]:
    given = [value for key, value in entry.operands.items() if not key.startswith(_ASSUMED)]
    return (leaf for leaf in trees.leaves(given) if isinstance(leaf, sympy.Basic))


def _is_product(number: Expr) -> bool:
    """Whether it is made of sums and products alone, as the strides and offsets of views are."""
    return not is_condition(number) and bool(number.is_polynomial())


def _wholes(views: Sequence[View]) -> Iterator[View]:
    """For each view of a weight, that weight."""
    for view in (v for v in views if v.buffer.source and not v.buffer.source.is_input):
        while view.derivation:
            view = view.derivation.parent
        yield view


def _is_launch(entry: JournalEntry) -> bool:
    return "tensor 0" in entry.operands


def _is_tensor(operand: object) -> bool:
    """Whether an operand is the journal's name for a tensor."""
    return names_a_result(operand) or isinstance(operand, Source)


class TracePair:
    """A trace and a probe at the same sizes. A probe that is not `finished` raised part way."""

    def __init__(
        self, domain: Domain, point: Point, trace: Trace, probe: Trace, finished: bool
    ) -> None:
        self._domain, self._point, self.finished = domain, point, finished
        self.traces = (trace, probe)
        self._twins: set[tuple[object, object]] = set()  # names of tensors with the same values

    def differ_only_in_strides(self, cautious: bool) -> bool:
        """Whether both make the same calls, apart from copies and the strides that kernels step by.

        With `cautious`, a kernel that may do more with a stride counts as one that does.
        """
        computed = (_computed_with(trace, cautious) for trace in self.traces)
        if not all(self._same(a, b, ()) for a, b in zip(*computed, strict=False)):
            return False
        ours, theirs = (_renamed(trace, ["contiguous"], lambda _: False) for trace in self.traces)
        events = ([e for e in t.events if isinstance(e, LaunchEvent)] for t in self.traces)
        ratios = [*{r for a, b in zip(*events, strict=False) for r in self._stride_pairs(a, b)}]
        return self._same_calls(ours, theirs, ratios)

    def launches_without_strides(self) -> Iterator[LaunchEvent]:
        """The user's launches in which a tensor has another stride, and no argument tells so."""
        events = ([e for e in t.events if isinstance(e, LaunchEvent)] for t in self.traces)
        for a, b in zip(*events, strict=False):
            if is_library_file(a.site.file):
                continue
            given = (self._plain((*trees.leaves(e.request.operands()),)) for e in (a, b))
            told = [(x, y) for x, y in zip(*given, strict=False) if type(x) is type(y) is int]
            changed = (
                (s, t)
                for v, w in zip(a.views, b.views, strict=False)
                for size, s, t in zip(
                    *map(self._plain, (v.sizes, v.strides, w.strides)), strict=False
                )
                if size > 1 and s != t
            )
            # A kernel may count a stride in other units, such as bytes.
            if not all(any(x != y and x * t == y * s for x, y in told) for s, t in changed):
                yield a

    def ask_about_equal_strides(self) -> bool:
        """Whether the tensors whose layout the code asks about or acts on have the same strides."""
        ours, theirs = (
            {(site, *self._plain(view.strides)) for view, site in _layouts_used(trace)}
            for trace in self.traces
        )
        return ours == theirs

    def differ_only_in_schedule(self, copies: Collection[str]) -> bool:
        """Whether both are the same apart from their launches, and the buffers that those use.

        Floats that kernels are given must be the same too, since no schedule is made of floats.
        The functions named in `copies` count as returning their operand.
        """
        ours, theirs = (
            _renamed(trace, copies, lambda entry: _is_launch(entry) or entry.name in _ALLOCATIONS)
            for trace in self.traces
        )
        shapes = ([self._plain(view.sizes) for view in t.outputs] for t in self.traces)
        floats = map(self._floats, self.traces)
        same_ends = next(shapes) == next(shapes) and next(floats) == next(floats)
        return self._same_calls(ours, theirs, ()) and (same_ends or not self.finished)

    def _floats(self, trace: Trace) -> set[str]:
        given = (x for entry in trace.journal if _is_launch(entry) for x in entry.operands.values())
        return {repr(value) for value in map(self._plain, given) if isinstance(value, float)}

    def _stride_pairs(self, a: LaunchEvent, b: LaunchEvent) -> Iterator[tuple[int, int]]:
        """Each offset and stride of a launch's tensors, as it is in the trace and in the probe.

        So are those of the inputs and weights that they are views of.
        """
        pairs = [*zip(a.views, b.views, strict=False)]
        viewed = {x.buffer.source for x, y in pairs if x.buffer.source == y.buffer.source}
        wholes = zip(*map(_wholes, (a.views, b.views)), strict=False)
        inputs = zip(*(trace.inputs for trace in self.traces), strict=False)
        for views in (*pairs, *wholes, *(p for p in inputs if p[0].buffer.source in viewed)):
            yield from zip(*(self._plain((v.offset, *v.strides)) for v in views), strict=False)

    def _plain(self, operand: Any) -> Any:
        if isinstance(operand, tuple):
            return [*map(self._plain, operand)]
        is_expr = isinstance(operand, sympy.Basic)
        return self._domain.value(operand, self._point) if is_expr else operand

    def _same_calls(
        self, ours: Sequence[JournalEntry], theirs: Sequence[JournalEntry], ratios: _Ratios
    ) -> bool:
        for a, b in zip(ours, theirs, strict=False):
            if (a.name, [*a.operands], len(a.results)) != (b.name, [*b.operands], len(b.results)):
                return False
            for key, operand in a.operands.items():
                if key.startswith(_ASSUMED):
                    continue
                if _is_tensor(operand) or a.name not in _TAKE_STRIDES:
                    scaled = ratios if _is_launch(a) else ()
                    if not self._same(operand, b.operands[key], scaled):
                        return False
            self._twins.update((x, y) for (x, _), (y, _) in zip(a.results, b.results, strict=True))
        return len(ours) == len(theirs) if self.finished else len(ours) >= len(theirs)

    def _same(self, a: Any, b: Any, ratios: _Ratios) -> bool:
        """Whether two operands are equal, or are integers in one of these ratios."""
        if _is_tensor(a) or _is_tensor(b):
            return (a, b) in self._twins or (isinstance(a, Source) and a == b)
        if isinstance(a, tuple) and isinstance(b, tuple):
            pairs = zip(a, b, strict=False)
            return len(a) == len(b) and all(self._same(x, y, ratios) for x, y in pairs)
        a, b = self._plain(a), self._plain(b)
        integers = type(a) is int and type(b) is int
        scaled = (a * t == b * s if s else (a, b) == (s, t) for s, t in ratios)
        return repr(a) == repr(b) or (integers and any(scaled))


def _renamed(
    trace: Trace, copies: Collection[str], skips: Callable[[JournalEntry], bool]
) -> list[JournalEntry]:
    """The journal without the calls of `copies`, and without the entries that `skips` selects.

    The result of a copy takes the name of its operand. Other results become the text "a buffer".
    """
    names: dict[object, object] = {}
    kept = []
    for entry in trace.journal:
        operands = {k: names.get(v, v) if _is_tensor(v) else v for k, v in entry.operands.items()}
        if entry.name in copies or skips(entry):
            name = operands["argument 0"] if entry.name in copies else "a buffer"
            names |= {made: name for made, _ in entry.results}
        else:
            results = tuple((names.get(made, made), view) for made, view in entry.results)
            kept.append(JournalEntry(entry.name, operands, results))
    return kept
