"""Finds out how a call from Python may differ from the example and still give eager's result.

A trace gave the code the example's classes of containers and numbers, and its tensors' identities
and flags. A probe runs the code again with another spelling, as `rerun` does with plain integers.
If that changes what the code does, the example's spelling becomes a `Demand` on all calls.
"""

import collections
import dataclasses
import itertools
import string
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch

from .._native import SymbolKind
from ..errors import Error, Site, is_user_file, refusal, site_of, user_site
from ..ir.events import Compute, LaunchEvent, Source, Trace, Written
from ..runtime import names
from ..runtime.containers import fields_of
from ..runtime.demands import (
    AS_GIVEN,
    PACKED,
    SUBCLASS,
    Demand,
    Topic,
    lies_as_traced,
    other_strides,
    plain_class,
    strides_topic,
)
from ..runtime.internals import has_forward_hooks
from ..support import spellings, trees
from ..support.log import Progress
from ..symbolic.functions import ONE, equal, free_symbols
from . import arguments, numpy_integers
from .probe_run import scratch_job
from .probes import alignments_fixed
from .questions import TEXT_MATTERS
from .respelling import NUMPY_CLASSES, STRANGERS, Respelling, named_stranger
from .signature import TensorSpec
from .stride_probes import free_strides_fixed, may_be_empty
from .tracer import TraceJob, Tracer

_INTEGER = 3  # in place of a float; 0, 1 and 2 more often make a divisor zero
# A longdouble stands for the floats that are not Python's, since it rounds nothing away.
_NUMPY_PROBES: dict[type, type] = {bool: np.bool_, int: np.int64, float: np.longdouble}
_TEXTS = ("", f"tensor([nan, -inf, True, {string.digits}])")
_OTHER_KIND: dict[type, type] = {list: tuple, tuple: list, dict: Mapping, Mapping: dict}


def demands(
    job: TraceJob, traces: Sequence[Trace], written: Written, progress: Progress
) -> list[Demand]:
    """What calls must have in common with the example. Raises if no call could be right."""
    progress("checking the trace with other spellings of the arguments")
    finder = _DemandFinder(job, traces)
    finder.check_texts()
    return [
        *finder.containers(),
        *finder.floats(written),
        *finder.scalar_classes(),
        *finder.numpy_classes(),
        *numpy_integers.demands(job, traces),
        *finder.keywords(),
        *finder.tensor_properties(),
        *finder.places(),
        *finder.strides(written),
        *finder.alignments(written),
        *finder.identities(),
        *finder.autocast(),
    ]


class _DemandFinder:
    def __init__(self, job: TraceJob, traces: Sequence[Trace]) -> None:
        self._job, self._traces, self._signature = job, traces, job.signature
        self._nodes = job.signature.parts(job.signature.inputs)
        self._tensors = [path for path, node in self._nodes.items() if torch.is_tensor(node)]

    def _differs(
        self, spelled: Respelling, traces: Sequence[Trace] = (), may_raise: bool = True
    ) -> Site | None:
        """Where the code first does something else with this spelling, on these paths or on any.

        With `may_raise`, it is no difference if the code raises, since eager then has no result.
        """
        for trace in traces or self._traces:
            job = dataclasses.replace(scratch_job(self._job, {}), respelling=spelled)
            point = {**self._signature.example, **trace.point}
            point |= dict.fromkeys(spelled.integers, float(_INTEGER))
            try:
                probe = Tracer(job, point, False, _with_same_inputs(trace, spelled.same_as)).run()
            except Exception as failure:
                if isinstance(failure, Error) or not may_raise:
                    return self._line_of(failure)
            else:
                if probe.result.tree != trace.result.tree:
                    return self._job.site
        return None

    def _line_of(self, failure: Exception) -> Site:
        """The line of the traced code that failed, or its start if it failed after returning."""
        site = site_of(failure)
        return self._job.site if site == user_site() else site

    def _culprits[T](
        self, suspects: Sequence[T], differs: Callable[[Sequence[T]], Site | None]
    ) -> dict[T, Site]:
        """The suspects that must keep their spelling. There is one probe if none of them must."""
        if not suspects or not (site := differs(suspects)):
            return {}
        if len(suspects) == 1:
            return {suspects[0]: site}
        found = {suspect: at for suspect in suspects if (at := differs([suspect]))}
        rest = [suspect for suspect in suspects if suspect not in found]
        if rest and (site := differs(rest) if found else site):
            found |= dict.fromkeys(rest, site)
        return found

    def check_texts(self) -> None:
        for trace, text in itertools.product(self._traces, _TEXTS):
            if trace.asked.text and self._differs(Respelling(text=text), [trace], may_raise=False):
                raise refusal(TEXT_MATTERS, trace.asked.text)

    def containers(self) -> Iterator[Demand]:
        found = {path: x for path, x in self._nodes.items() if trees.children(x) is not None}
        # Most code only takes its containers apart, which one probe shows.
        others = {path: STRANGERS[_OTHER_KIND[_traced_kind(x)]] for path, x in found.items()}
        if not found or not self._differs(Respelling(others), may_raise=False):
            return
        # Containers that are alike are probed together, such as the caches of all layers.
        groups: dict[object, list[trees.KeyPath]] = collections.defaultdict(list)
        for path, container in found.items():
            groups[path[0], len(path), type(container)].append(path)
        strict = {d.path: d for paths in groups.values() for d in self._container_classes(paths)}
        yield from strict.values()
        # The code may also depend on several groups at once, as in a test that all are lists.
        rest = {p: x for p, x in found.items() if p not in strict and type(x) in (list, tuple)}
        swapped = {path: _OTHER_KIND[type(x)] for path, x in rest.items()}
        if len(rest) > 1 and (site := self._differs(Respelling(swapped))):
            for path, container in rest.items():
                yield Demand(Topic.CLASS, path, site.short, [names.name_of_class(type(container))])

    def _container_classes(self, paths: Sequence[trees.KeyPath]) -> Iterator[Demand]:
        members = [self._nodes[path] for path in paths]
        kind, plain = type(members[0]), plain_class(members[0])
        fields = fields_of(kind)
        others: dict[str, type] = {
            names.name_of_class(c): STRANGERS[c] if c is Mapping else c
            for c in (plain, _OTHER_KIND[plain])
            if c is not kind
        }
        others[SUBCLASS] = named_stranger(fields) if fields else STRANGERS[plain]
        sites = {
            # Another class may have the method that a stranger lacks.
            name: self._differs(Respelling(dict.fromkeys(paths, c)), (), name != SUBCLASS)
            for name, c in others.items()
        }
        if site := _first(sites.values()):
            # The code may compare two of them, which shows only if their classes differ.
            for (name, c), some in itertools.product(others.items(), _halves(paths)):
                sites[name] = sites[name] or self._differs(Respelling(dict.fromkeys(some, c)))
            whole = Respelling(dict.fromkeys(paths, kind))
            if not all(map(arguments.keeps_class, members)) or (
                trees.is_custom(members[0]) and self._differs(whole)
            ):
                raise refusal(
                    f"this depends on more of the {kind.__name__} {trees.name_of(paths[0])} than "
                    "its items, which are all that a call passes; use a plain dict, list or tuple",
                    site,
                )
            classes = [names.name_of_class(kind), *(name for name, at in sites.items() if not at)]
            yield from (Demand(Topic.CLASS, path, site.short, classes) for path in paths)

    def floats(self, written: Written) -> Iterator[Demand]:
        floats = self._signature.domain.of_kind(SymbolKind.FloatScalar)
        found = {
            symbol: site
            for trace in (self._traces if floats else ())
            for symbol, site in _used_with_integers(trace, written)
            if symbol in floats
        }
        found |= self._culprits(
            [symbol for symbol in floats if symbol not in found],
            lambda symbols: self._differs(Respelling(integers=symbols), may_raise=False),
        )
        paths = self._signature.scalar_paths()
        for symbol in filter(found.__contains__, floats):
            yield Demand(Topic.FLOAT, paths[symbol], found[symbol].short)
        limits = collections.ChainMap(*(trace.integer_limits for trace in self._traces))
        for (symbol, magnitudes), site in sorted(limits.items(), key=str):
            if symbol not in found:
                yield Demand(Topic.FLOAT, paths[symbol], site.short, [*magnitudes])

    def scalar_classes(self) -> Iterator[Demand]:
        site = _first(trace.asked.scalar_classes for trace in self._traces)
        for path, node in self._nodes.items():
            if site and isinstance(value := spellings.plain(node), int | float | str):
                # Whether an int will do for a float is for `floats` to say.
                kinds = [type(value), *[int] * (type(value) is float)]
                yield Demand(Topic.CLASS, path, site.short, [*map(names.name_of_class, kinds)])

    def numpy_classes(self) -> Iterator[Demand]:
        found: dict[trees.KeyPath, dict[type, Site]] = collections.defaultdict(dict)
        for trace in self._traces:
            for (path, kind), site in trace.asked.numpy_classes.items():
                found[path].setdefault(kind, site)
        if any(trace.asked.numbers for trace in self._traces):
            for path, kind, site in self._numpy_classes_passed_on():
                found[path].setdefault(kind, site)
        for kind in (np.float32, np.float16):
            for path, site in self._fixed_floats_told(kind).items():
                found[path].setdefault(kind, site)
        for path, sites in found.items():
            for site in dict.fromkeys(sites.values()):
                kinds = [names.name_of_class(kind) for kind, at in sites.items() if at == site]
                yield Demand(Topic.NOT_NUMPY, path, site.short, kinds)

    def _fixed_floats_told(self, kind: type) -> Mapping[trees.KeyPath, Site]:
        """The constant floats with which the code computes otherwise in this class's precision."""
        varying = self._signature.scalar_paths().values()
        plain = {p: spellings.plain(node) for p, node in self._nodes.items() if p not in varying}
        with np.errstate(over="ignore"):
            exact = [p for p, x in plain.items() if type(x) is float and float(kind(x)) == x]
        return self._culprits(
            exact, lambda some: self._differs(Respelling(numpy=dict.fromkeys(some, kind)))
        )

    def _numpy_classes_passed_on(self) -> Iterator[tuple[trees.KeyPath, type, Site]]:
        """Those that the code can tell by the class of a number which it computes from them."""
        plain = {path: type(spellings.plain(node)) for path, node in self._nodes.items()}
        probed = {path: _NUMPY_PROBES[k] for path, k in plain.items() if k in _NUMPY_PROBES}
        told = self._culprits(
            [*probed], lambda some: self._differs(Respelling(numpy={p: probed[p] for p in some}))
        )
        for path, site in told.items():
            for kind in NUMPY_CLASSES[plain[path]]:
                # A float64 is also one of Python's floats, so fewer tests tell it.
                if kind is not np.float64 or self._differs(Respelling(numpy={path: kind})):
                    yield path, kind, site

    def keywords(self) -> Iterator[Demand]:
        if not _may_see_keywords(self._job.function):
            return
        given = [*self._signature.trees]
        allowed, every = 0, len(given)
        # To keep the probes few, counts of keywords that are far from both ends are left out.
        for count in sorted({1, 2, every - 1, every}.intersection(range(1, every + 1))):
            if site := self._differs(Respelling(keywords=count)):
                yield Demand(Topic.BY_POSITION, (given[-allowed - 1],), site.short)
                return
            allowed = count

    def tensor_properties(self) -> Iterator[Demand]:
        examples, asked = self._signature.examples, [trace.asked for trace in self._traces]
        for (index, name), site in collections.ChainMap(*(a.attributes for a in asked)).items():
            yield Demand(Topic.LACKS, self._tensors[index], site.short, [name])
        flags = collections.ChainMap(*(a.flags for a in asked))
        for index in self._culprits([*flags], lambda i: self._differs(Respelling(other_flags=i))):
            flag = [examples[index].requires_grad]
            yield Demand(Topic.GRADIENT_FLAG, self._tensors[index], flags[index].short, flag)
        classes = collections.ChainMap(*(a.classes for a in asked))
        other = {
            i: torch.nn.Parameter if type(examples[i]) is torch.Tensor else torch.Tensor
            for i in classes
        }
        strict = self._culprits(
            [*classes], lambda some: self._differs(Respelling(classes={i: other[i] for i in some}))
        )
        for index, site in classes.items():
            allowed = [type(examples[index]), *[other[index]] * (index not in strict)]
            yield Demand(
                Topic.CLASS, self._tensors[index], site.short, [*map(names.name_of_class, allowed)]
            )

    def places(self) -> Iterator[Demand]:
        """A trace takes each input and weight to be all of its storage."""
        offsets = collections.ChainMap(*(trace.asked.offsets for trace in self._traces))
        storages = collections.ChainMap(*(trace.asked.storages for trace in self._traces))
        shifted = self._culprits([*offsets], lambda some: self._differs(Respelling(shifted=some)))
        found = [(source, Topic.NO_OFFSET, offsets[source]) for source in shifted]
        found += [(source, Topic.NO_VIEW, site) for source, site in storages.items()]
        for source, topic, site in found:
            tensors = self._signature.examples if source.is_input else self._job.constants.tensors
            if not lies_as_traced(tensors[source.index], topic):
                raise refusal(
                    "this depends on where a view lies in its storage, which an export cannot "
                    "see; use a clone of the view",
                    site,
                )
            if source.is_input:
                yield Demand(topic, self._tensors[source.index], site.short)

    def strides(self, written: Written) -> Iterator[Demand]:
        """A call may have any stride where it reaches no element, and the code is not told it."""
        sites: dict[tuple[int, Topic], Site] = {}
        for trace in self._traces:
            for index, site in free_strides_fixed(self._job, trace, written).items():
                sites.setdefault((index, Topic.STRIDES), site)
                if may_be_empty(self._job, trace, index):
                    sites.setdefault((index, Topic.EMPTY_STRIDES), site)
        for (index, topic), site in sorted(sites.items()):
            spec, example = self._signature.tensors[index], self._signature.examples[index]
            rules = [*_stride_rules(spec)]
            if topic is strides_topic(example) and other_strides(example, rules):
                raise refusal(
                    f"this depends on the strides of {spec.name}, which an export takes to be "
                    "dense in dimensions of size 1; use "
                    f"{spec.name}.clone(memory_format=torch.contiguous_format) as the example",
                    site,
                )
            yield Demand(topic, self._tensors[index], site.short, rules)

    def alignments(self, written: Written) -> Iterator[Demand]:
        """A model's trace takes each input to have any alignment that the code tests for."""
        found: dict[tuple[int, int], Site] = {}
        for trace in (trace for trace in self._traces if trace.asked.addresses):
            for i in alignments_fixed(self._job, trace, set().union(*map(written, trace.events))):
                found[i, trace.inputs[i].buffer.alignment] = trace.asked.addresses[i]
        for (index, alignment), site in sorted(found.items()):
            yield Demand(Topic.ALIGNED, self._tensors[index], site.short, [alignment])

    def autocast(self) -> Iterator[Demand]:
        traces = [trace for trace in self._traces if trace.asked.autocast]
        for dtype in (torch.float16, torch.bfloat16) if traces else ():
            if site := self._differs(Respelling(autocast=dtype), traces, may_raise=False):
                yield Demand(Topic.NO_AUTOCAST, (), site.short, [str(dtype)])

    def identities(self) -> Iterator[Demand]:
        paths, pairs = self._tensors, dict[tuple[trees.KeyPath, trees.KeyPath], Site]()
        for trace in self._traces:
            pairs |= trace.asked.pairs
            if site := trace.asked.identity:
                pairs |= {(paths[a], paths[b]): site for a, b in self._pairs_told_apart(trace)}
        distinct: dict[tuple[trees.KeyPath, Site], list[Any]] = collections.defaultdict(list)
        for (first, second), site in pairs.items():
            if self._nodes[first] is not self._nodes[second]:
                distinct[second, site].append(first)
            elif first != second:
                raise refusal(
                    f"this tests whether {trees.name_of(first)} is {trees.name_of(second)}, which "
                    "holds in the example, but an export takes them as separate inputs; take that "
                    "object as one argument",
                    site,
                )
        for (path, site), others in distinct.items():
            yield Demand(Topic.DISTINCT, path, site.short, others)
        # An op is traced with one object for the tensors that are one in the example.
        anywhere = _first(trace.asked.identity for trace in self._traces)
        for index, spec in enumerate(self._signature.tensors):
            if spec.same_as >= 0 and self._job.options.layouts.shared:
                first = paths[spec.same_as]
                if site := pairs.get((first, first), anywhere):
                    yield Demand(Topic.SAME, paths[index], site.short, [first])

    def _pairs_told_apart(self, trace: Trace) -> Iterator[tuple[int, int]]:
        """Inputs that could be one object, in groups for which that changes what the code does."""
        groups: dict[Hashable, list[int]] = collections.defaultdict(list)
        for index, spec in enumerate(self._signature.tensors):
            if spec.same_as < 0 or not self._job.options.layouts.shared:
                groups[spec.dtype, len(spec.sizes)].append(index)
        for group in groups.values():
            layouts = {i: self._layout(trace, i) for i in group}
            firsts = {layouts[i]: i for i in reversed(group)}
            same_as = {i: firsts[layouts[i]] for i in group if firsts[layouts[i]] != i}
            differs = same_as and self._differs(Respelling(same_as=same_as), [trace])
            # Two that differ here, but may be alike at other sizes, cannot be probed.
            yield from (
                (a, b)
                for a, b in itertools.combinations(group, 2)
                if (differs if layouts[a] == layouts[b] else self._may_be_alike(a, b))
            )

    def _layout(self, trace: Trace, index: int) -> Hashable:
        spec, point = self._signature.tensors[index], {**self._signature.example, **trace.point}
        return (*(self._signature.domain.value(n, point) for n in (*spec.sizes, *spec.strides)),)

    def _may_be_alike(self, a: int, b: int) -> bool:
        sizes = zip(*(self._signature.tensors[i].sizes for i in (a, b)), strict=True)
        return self._signature.domain.possible(*itertools.starmap(equal, sizes))


def _first(sites: Iterable[Site | None]) -> Site | None:
    return next(filter(None, sites), None)


def _stride_rules(spec: TensorSpec) -> Iterator[list[int | str]]:
    """How a trace got each stride of an input, as the values of `Topic.STRIDES`."""
    packed = ONE
    for dim in reversed(spec.order):
        stride = spec.strides[dim]
        yield [dim, int(stride) if stride.is_Integer else PACKED if stride == packed else AS_GIVEN]
        packed = stride * spec.sizes[dim] if stride != 0 else packed


def _halves[T](items: Sequence[T]) -> list[list[T]]:
    """A few selections, such that of any two items some selection has just one."""
    bits = range((len(items) - 1).bit_length())
    return [[item for i, item in enumerate(items) if i >> bit & 1] for bit in bits]


def _may_see_keywords(function: Callable[..., Any]) -> bool:
    """Whether some code gets the arguments before Python has matched them with the parameters."""
    if isinstance(function, torch.nn.Module):
        if type(function).__call__ is not torch.nn.Module.__call__ or has_forward_hooks(function):
            return True
        function = function.forward
    # The decorators of frameworks, such as torch.no_grad, pass on what they get.
    while code := getattr(function, "__code__", None):
        if (inner := getattr(function, "__wrapped__", None)) is None:
            return hasattr(function, "__signature__")
        if is_user_file(code.co_filename):
            break
        function = inner
    return True


def _traced_kind(container: object) -> type:
    """The plain class of what a trace is given for this container of the example."""
    kept = arguments.keeps_class(container)
    return plain_class(container if kept else trees.rebuild(container, {}))


def _used_with_integers(trace: Trace, written: Written) -> Iterator[tuple[sympy.Symbol, Site]]:
    """The symbols that make integers be computed as floats, although the dtypes do not show it."""
    for event in trace.events:
        numbers: Collection[object] = ()
        if isinstance(event, Compute):
            views = (*event.views, *filter(None, event.results))
            numbers = () if any(view.dtype.is_floating_point for view in views) else event.numbers
        elif isinstance(event, LaunchEvent):
            exact = not all(buffer.dtype.is_floating_point for buffer in written(event))
            numbers = event.request.operands().values() if exact else ()
        used = [number for number in numbers if isinstance(number, sympy.Basic)]
        yield from ((symbol, event.site) for symbol in free_symbols(used))


def _with_same_inputs(trace: Trace, same_as: Mapping[int, int]) -> Trace:
    """The trace as it would be if these inputs were the earlier ones, and the code did not care."""
    sources = {Source(True, index): Source(True, first) for index, first in same_as.items()}

    def renamed(name: Any) -> Any:
        return trees.map_leaves(name, lambda x: sources.get(x, x) if isinstance(x, Source) else x)

    journal = [
        dataclasses.replace(
            entry,
            operands=renamed(entry.operands),
            results=tuple((renamed(name), view) for name, view in entry.results),
        )
        for entry in (trace.journal if sources else ())
    ]
    return dataclasses.replace(trace, journal=journal or trace.journal)
