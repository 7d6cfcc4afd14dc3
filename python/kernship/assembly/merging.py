"""Merges the sizes and results of several traces into one description that fits them all."""

from collections.abc import Mapping, Sequence

import sympy

from ..errors import Site, refusal
from ..ir.events import Trace
from ..runtime import results
from ..symbolic.domain import Domain
from ..symbolic.functions import TRUE, Expr, Sizes


def common_size(exprs: Mapping[Trace, Expr], domain: Domain) -> Expr | None:
    """Pick one of `exprs` that equals every trace's expression in that trace's region, or None."""
    for candidate in dict.fromkeys(exprs.values()):
        if all(domain.equal(candidate, expr, trace.region) for trace, expr in exprs.items()):
            return candidate
    return None


def merge_size(exprs: Mapping[Trace, Expr], domain: Domain) -> Expr:
    """One expression for all traces: a common one if there is any, or else a piecewise one."""
    common = common_size(exprs, domain)
    if common is not None:
        return common
    cases = [
        (expr, domain.simplified([trace.region for trace in exprs if exprs[trace] == expr]))
        for expr in dict.fromkeys(exprs.values())
    ]
    return sympy.Piecewise(*cases[1:], (cases[0][0], TRUE), evaluate=False)


def merge_sizes(sizes: Mapping[Trace, Sizes], domain: Domain) -> Sizes:
    columns = zip(*sizes.values(), strict=True)
    return tuple(merge_size(dict(zip(sizes, column, strict=True)), domain) for column in columns)


def common_result(traces: Sequence[Trace], domain: Domain, site: Site) -> results.Tree:
    """The structure of the result. Refuses if it, or any rank or dtype, differs between traces."""

    def kinds(trace: Trace) -> list[str]:
        return [f"{view.dtype} of rank {len(view.sizes)}" for view in trace.outputs]

    def form(trace: Trace) -> str:
        builder = results.builder(trace.result.tree, range(len(trace.outputs)))
        return str(builder.build(kinds(trace)))

    # The text of a tree has the order of its dicts, which == would ignore.
    first = str(traces[0].result.tree), kinds(traces[0])
    for trace in traces:
        if (str(trace.result.tree), kinds(trace)) != first:
            raise refusal(
                f"the result is {form(traces[0])} at {domain.point_text(traces[0].point)}, but "
                f"{form(trace)} at {domain.point_text(trace.point)}; narrow the declared ranges",
                site,
            )
    return traces[0].result.tree
