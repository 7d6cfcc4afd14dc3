"""Merges the `ValueProgram`s of several traces into one graph, by comparing their terms.

Traces differ in the copies that they make, in the shapes of their buffers and in what their
kernship nodes do. Where the terms for one value differ in structure, the difference is moved into a
kernship node, whose op has a variant for each trace. So is a view, cast or fill that is not on the
list. If no existing node can absorb it, it gets a node of its own, so merging always succeeds.
"""

import collections
import contextlib
import itertools
from collections.abc import Hashable, Mapping, Sequence

import sympy
import torch

from ..assembly.merging import common_size, merge_sizes
from ..errors import Site
from ..ir.events import Buffer, Trace, View
from ..symbolic.domain import Domain
from ..symbolic.functions import ONE, ZERO, Expr, Sizes, at_most, equal, hazards, product
from .functional import Run, ValueProgram
from .locating import Locator, dense_view
from .nodes import OpNode
from .terms import VIEW_KINDS, Term, Terms
from .translate import has_onnx_form

type Versions = Mapping[Trace, Term]  # each trace's term for the same value; all of equal rank


class MismatchError(Exception):
    """One way of merging a value does not work."""


class Merger:
    """Merges terms across traces, and builds the `OpNode`s that the merged terms refer to.

    The "lead" is the first of a value's versions. The others are made to match it.
    """

    def __init__(
        self, programs: Sequence[ValueProgram], terms: Terms, domain: Domain, site: Site
    ) -> None:
        self.programs = {program.trace: program for program in programs}
        self._terms, self._domain, self._site = terms, domain, site
        self._copied: dict[Hashable, Term] = {}
        self._everywhere = (domain.union(trace.region for trace in self.programs),)
        self._merged: dict[Hashable, Term | None] = {}
        self.nodes: dict[int, OpNode] = {}
        # Merging in order of execution keeps the recursion shallow: earlier values are cached.
        for position in range(len(programs[0].computes) + 1):
            if runs := {p.trace: p.runs[position] for p in programs if position in p.runs}:
                self.nodes[position] = OpNode(position, runs, [*self.programs], site)
                self._connect(self.nodes[position])
            if position < len(programs[0].computes):
                self.merge(self._compute_at(position))

    def asserting(self) -> list[Term]:
        """For each node that has an assertion, an output that holds nothing of use."""
        nodes = [node for node in self.nodes.values() if node.asserts]
        details = ((node.position, node.output_slot(torch.int32, (ONE,), {})) for node in nodes)
        return [self._terms.make("result", torch.int32, (ONE,), detail=item) for item in details]

    def _compute_at(self, position: int) -> Versions:
        return {trace: program.computes[position] for trace, program in self.programs.items()}

    def _connect(self, node: OpNode) -> None:
        """Give the node its inputs.

        Buffers of different traces share an input if their contents have the same origin and can be
        merged. Every other buffer gets an input of its own.
        """
        groups: dict[Hashable, dict[Trace, Buffer]] = {}
        for trace, run in node.runs.items():
            seen = collections.Counter[Hashable]()
            for buffer, term in run.inputs.items():
                key = (term.dtype, _origin(term.root))
                groups.setdefault((key, seen[key]), {})[trace] = buffer
                seen[key] += 1
        for group in groups.values():
            try:
                self._feed(node, group, may_copy=len(group) == 1)
            except MismatchError:
                for trace, buffer in group.items():
                    self._feed(node, {trace: buffer}, may_copy=True)

    def _feed(self, node: OpNode, buffers: Mapping[Trace, Buffer], may_copy: bool) -> None:
        """Merge the contents of one buffer per trace into one input of the node."""
        terms = {trace: _flat(node.runs[trace].inputs[buffer]) for trace, buffer in buffers.items()}
        lead = next(iter(terms.values()))
        for trace, term in terms.items():
            if self._domain.equal(product(term.sizes), product(lead.sizes), trace.region):
                terms[trace] = self._terms.reshape(term, lead.sizes)
        slot = node.input_slot(_flat((self.merge if may_copy else self._try_merge)(terms)))
        for trace, buffer in buffers.items():
            node.slots[trace][buffer] = slot

    def merge(self, versions: Versions) -> Term:
        """One term that equals each version in its own trace, and is defined in all traces."""
        with contextlib.suppress(MismatchError):
            return self._try_merge(versions)
        key = tuple(versions.items())
        if key not in self._copied:
            self._copied[key] = self._in_new_node(versions)
        return self._copied[key]

    def _try_merge(self, versions: Versions) -> Term:
        """Like `merge`, but raises `MismatchError` instead of adding a node."""
        key = tuple(versions.items())
        if key not in self._merged:
            self._merged[key] = None
            if len({(len(term.sizes), term.dtype) for term in versions.values()}) == 1:
                for attempt in (
                    self._alike,
                    self._follow_lead,
                    self._simplify_others,
                    self._through_node,
                ):
                    with contextlib.suppress(MismatchError):
                        self._merged[key] = attempt(versions)
                        break
        merged = self._merged[key]
        if merged is None:
            raise MismatchError
        return merged

    def _sizes(self, sizes: Mapping[Trace, Sizes]) -> Sizes:
        if len({len(item) for item in sizes.values()}) > 1:
            raise MismatchError
        return merge_sizes(sizes, self._domain)

    def _alike(self, versions: Versions) -> Term:
        """Merge versions that are all the same operation, by merging their children."""
        lead = next(iter(versions.values()))
        if lead.kind == "result" or not all(_same_head(term, lead) for term in versions.values()):
            raise MismatchError
        if not all(map(has_onnx_form, versions.values())):
            raise MismatchError
        if lead.kind == "item" and len(versions) < len(self.programs):
            versions = {t: p.items[lead.time // 2, lead.detail] for t, p in self.programs.items()}
            return self.merge(versions)
        numbers = self._sizes({trace: term.numbers for trace, term in versions.items()})
        if lead.kind == "reshape" and not self._same_shape(
            {t: v.child for t, v in versions.items()}
        ):
            raise MismatchError
        merge = self.merge if lead.kind == "compute" else self._try_merge
        children = [
            merge({trace: term.children[i] for trace, term in versions.items()})
            for i in range(len(lead.children))
        ]
        sizes = self._sizes({trace: term.sizes for trace, term in versions.items()})
        merged = self._terms.make(
            lead.kind, lead.dtype, sizes, children, lead.detail, numbers, lead.time
        )
        everywhere = len(versions) == len(self.programs)
        if not has_onnx_form(merged) or not (
            everywhere or self._domain.proves(_defined(merged), self._everywhere)
        ):
            raise MismatchError
        return merged

    def _same_shape(self, versions: Versions) -> bool:
        if len({len(term.sizes) for term in versions.values()}) > 1:
            return False
        columns = zip(*(term.sizes for term in versions.values()), strict=True)
        return all(
            common_size(dict(zip(versions, c, strict=True)), self._domain) is not None
            for c in columns
        )

    def _follow_lead(self, versions: Versions) -> Term:
        """Merge by adding the lead's view operation to the traces in which it moves no element."""
        lead = next(iter(versions.values()))
        if lead.kind not in VIEW_KINDS:
            raise MismatchError
        followed = {}
        for trace, term in versions.items():
            alike = _same_head(term, lead) and (lead.kind != "reshape" or term is lead)
            fits = all(
                self._domain.equal(a, b, trace.region)
                for a, b in zip(term.sizes, lead.sizes, strict=True)
            )
            if not alike and fits and self._moves_nothing(lead, trace):
                child = self._terms.reshape(term, lead.child.sizes)
                term = self._terms.make(
                    lead.kind, lead.dtype, lead.sizes, [child], lead.detail, lead.numbers
                )
            followed[trace] = term
        if followed == versions:
            raise MismatchError
        return self._alike(followed)

    def _simplify_others(self, versions: Versions) -> Term:
        """Merge by removing, from all versions but the lead, the views that move no element."""
        lead, simplified = next(iter(versions.values())), dict(versions)
        for trace, term in itertools.islice(versions.items(), 1, None):
            core = term
            while core.kind in VIEW_KINDS and self._moves_nothing(core, trace):
                core = core.child
                same = len(core.sizes) == len(term.sizes) and all(
                    self._domain.equal(a, b, trace.region)
                    for a, b in zip(core.sizes, term.sizes, strict=True)
                )
                if same and (_same_head(core, lead) or core.kind not in VIEW_KINDS):
                    simplified[trace] = core
                    break
        if simplified == versions:
            raise MismatchError
        return self._try_merge(simplified)

    def _moves_nothing(self, term: Term, trace: Trace) -> bool:
        """Whether, in this trace, a view lists its child's elements in the same order."""
        sizes = term.child.sizes
        claim = equal(product(sizes), product(term.sizes))
        if term.kind == "permute":
            swapped = (pair for pair in itertools.combinations(term.detail, 2) if pair[0] > pair[1])
            claim = sympy.And(*(equal(sizes[a], ONE) | equal(sizes[b], ONE) for a, b in swapped))
            claim |= equal(product(sizes), ZERO)
        elif term.kind != "reshape":
            claim &= _defined(term)
        return self._domain.proves(claim, trace.region)

    def _through_node(self, versions: Versions) -> Term:
        """Merge by making the value an output of the last node that any version comes from."""
        made = [term.base.time // 2 for term in versions.values() if term.base.kind == "result"]
        if not made:
            raise MismatchError
        node = self.nodes[max(made)]
        contents: dict[Trace, View | int] = {}
        for trace, term in versions.items():
            if term.time < 2 * node.position:
                contents[trace] = node.input_slot(_flat(self.merge({trace: _flat(term)})))
            elif term.time > 2 * node.position:
                raise MismatchError
        for trace, term in versions.items():
            if trace not in contents:
                locate = Locator(self._domain, trace.region, node.site, lambda t: t.detail[1])
                contents[trace] = locate(term)
                node.runs[trace].steps += locate.steps
        return self._output(node, versions, contents)

    def _in_new_node(self, versions: Versions) -> Term:
        """Merge by adding a node that makes each version from the value that it derives from."""
        runs, contents = dict[Trace, Run](), dict[Trace, View | int]()
        for trace, term in versions.items():
            base = term.base
            buffer = dense_view(base.dtype, base.sizes).buffer
            locate = Locator(self._domain, trace.region, self._site, {base: buffer}.__getitem__)
            contents[trace] = locate(term)
            inputs = {} if base.kind in ("full", "empty") else {buffer: base}
            runs[trace] = Run(locate.steps, inputs)
        position = max(term.time for term in versions.values()) // 2 + 1
        node = OpNode(position, runs, [*self.programs], self._site)
        self._connect(node)
        return self._output(node, versions, contents)

    def _output(
        self, node: OpNode, versions: Versions, contents: Mapping[Trace, View | int]
    ) -> Term:
        """The term for a new output of the node, which is empty where its sizes make no sense."""
        own = {trace: term.sizes for trace, term in versions.items()}
        sizes = self._sizes(own)
        sane = (
            self._domain.proves(at_most(0, size), self._everywhere) and not hazards(size)
            for size in sizes
        )
        if len(versions) < len(self.programs) and not all(sane):
            sizes = self._sizes({t: own.get(t, (ZERO,) * len(sizes)) for t in self.programs})
        dtype = next(iter(versions.values())).dtype
        detail = (node.position, node.output_slot(dtype, sizes, contents))
        return self._terms.make("result", dtype, sizes, detail=detail, time=2 * node.position)


def _flat(term: Term) -> Term:
    """Strip an outer reshape. A node sees only memory, so an input's shape does not matter."""
    return term.child if term.kind == "reshape" else term


def _origin(root: Term) -> Hashable:
    """A key for where a value comes from, which can be compared between traces."""
    return root.kind, root.time, root.detail if root.kind in ("source", "item") else None


def _same_head(a: Term, b: Term) -> bool:
    """Whether two terms are the same operation, whatever their sizes and children are."""
    return (a.kind, a.detail, len(a.children), len(a.numbers)) == (
        b.kind,
        b.detail,
        len(b.children),
        len(b.numbers),
    )


def _defined(term: Term) -> Expr:
    """The condition under which ONNX gives a term its stated sizes, if its children have theirs."""
    sizes = term.sizes
    if term.kind in ("source", "permute", "cast"):
        return sympy.true
    sane = sympy.And(*(at_most(0, size) for size in sizes))
    if term.kind in ("empty", "full"):
        return sane
    if term.kind == "reshape":
        return sane & equal(product(sizes), product(term.child.sizes))
    if term.kind == "expand":
        pairs = zip(reversed(term.child.sizes), reversed(sizes), strict=False)
        return sympy.And(sane, *(equal(old, ONE) | equal(old, new) for old, new in pairs))
    if term.kind in ("slice", "select"):
        (dim,), start = term.detail, term.numbers[0]
        end = start + 1 + ((sizes[dim] - 1) * term.numbers[1] if term.kind == "slice" else 0)
        return sane & at_most(0, start) & at_most(end, term.child.sizes[dim])
    return sympy.false
