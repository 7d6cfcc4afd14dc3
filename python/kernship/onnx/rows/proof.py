"""Decides from all of a model's traces whether requests may share a batch."""

import itertools
from collections.abc import Sequence

import sympy

from ...errors import Site
from ...frontends.seeds import SeedRequest
from ...ir.events import LaunchEvent, Trace
from ...symbolic.domain import Domain, Region
from ...symbolic.functions import ONE, Expr, at_most, equal, free_symbols
from ...tracing.explore import Gap
from ...tracing.signature import Signature
from ..terms import Term, Terms
from .flow import Mixed, RowAxis, RowFlow


def batching_obstacle(
    signature: Signature, traces: Sequence[Trace], refusals: Sequence[Gap], site: Site
) -> str:
    """Why it is not proved that each row of a batch gets the result that it would get alone.

    Returns "" if that is proved. The rows are the first dimension of every input and result.
    """
    domain = signature.domain
    firsts = {spec.sizes[0] if spec.sizes else ONE for spec in signature.tensors}
    if len(firsts) != 1 or not (count := firsts.pop()).is_Symbol:
        return "the inputs do not share a dynamic first dimension"
    if domain.variables[count].low > 1:
        return "the model does not take a single row"
    for gap in refusals:
        if count in free_symbols(gap.region):
            return f"{gap.site.short}: the model cannot run where {domain.text(gap.region[0])}"
    terms, alone = Terms(), []
    for trace in traces:
        if not domain.possible(*trace.region, at_most(1, count)):
            continue  # a request has at least one row
        results = _results(trace, domain, count, terms, site)
        if isinstance(results, Mixed):
            return results.why
        alone.append((trace, results, _without(count, trace.region)))
    # PyTorch itself branches on the number of rows, for instance to skip a copy of a single row.
    # That is harmless if the paths compute the same for each row.
    for (one, first, here), (other, second, there) in itertools.combinations(alone, 2):
        if first == second or not domain.possible(*here, *there):
            continue
        # Where both paths have a size of 1, one may write the number and the other the symbol.
        both = (*here, *there)
        ones = [size for size in free_symbols(both) if domain.proves(equal(size, ONE), both)]
        ours, theirs = (_results(t, domain, count, terms, site, ones) for t in (one, other))
        if ours != theirs or isinstance(ours, Mixed):
            return "what the model computes may depend on the number of rows"
    return ""


def _without(count: sympy.Symbol, region: Region) -> Region:
    """A region that holds `region` with any number of rows."""
    return tuple(condition for condition in region if count not in condition.free_symbols)


def _results(
    trace: Trace,
    domain: Domain,
    count: sympy.Symbol,
    terms: Terms,
    site: Site,
    ones: Sequence[Expr] = (),
) -> list[Term] | Mixed:
    """What the trace computes for one row: its outputs, and its inputs afterwards."""
    single = domain.proves(at_most(count, 1), trace.region)
    flow = RowFlow(count, single, terms, site, ones)
    for event in trace.events:
        if not isinstance(event, LaunchEvent):
            flow.add(event)
        elif isinstance(event.request, SeedRequest):
            return Mixed(f"{event.site.short}: the model draws random numbers")
        else:
            return Mixed(
                f"{event.site.short}: it is not known whether the kernel {event.request.name} "
                "keeps rows apart"
            )
    for value in flow.asserted:
        if isinstance(value, Mixed):
            return value
    results, flow.site = [], site
    for value in map(flow.read, (*trace.outputs, *trace.inputs)):
        if isinstance(value, Mixed):
            return value
        if not single and (value.axis, value.alone.sizes[:1]) != (RowAxis(0), (ONE,)):
            return Mixed("a result does not have the rows as its first dimension")
        results.append(value.alone)
    return results
