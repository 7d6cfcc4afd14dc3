"""What torch.compile traces in place of a jitted call.

This module is imported only while torch.compile traces such a call. Dynamo reads the code of
`call_in_graph`, and runs the other functions as they are.
"""

import itertools
from typing import Any

import torch

from ... import emulation
from ...errors import summary
from ...runtime import containers, views
from ...runtime.internals import is_fake
from ...support import trees
from . import internals
from .arguments import Arguments
from .operator import GraphCall
from .tokens import by_token
from .variants import Variants

# After a graph break, a call may go straight to C++, which calls these.
for _function in (views.view_of, containers.together, emulation.handle_launch):
    internals.never_compile(_function)


def _call(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return by_token[token](*args, **kwargs)


class _Traced:
    """One traced call: how it runs within the graph, or else why it cannot."""

    def __init__(self, call: GraphCall | str) -> None:
        self.call, self.outside = call, None
        if isinstance(call, str):
            self.outside = torch.compiler.disable(_call, reason=f"kernship.jit: {call}")
        else:
            self.steps, self.root = call.recipe


class _Registry:
    """Has an attribute for each traced call.

    Dynamo would guard on the length of a list, and so compile again whenever that grew.
    """

    call0 = _Traced("its arguments cannot be part of a graph")


_registry, _numbers = _Registry(), itertools.count(1)


def call_in_graph(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = f"call{_trace(token, args, kwargs).shape[1]}"
    traced = getattr(_registry, name)
    if traced.outside is not None:
        return traced.outside(token, args, kwargs)
    # This is `_native.Result` in a form that Dynamo can follow.
    values = [*_outputs(name, token, args, kwargs)]
    for maker, operands in traced.steps:
        items = [values[i] for i in operands or ()]
        if operands is None:
            values.append(maker)
        elif maker is dict:
            values.append(dict(zip(items[::2], items[1::2], strict=True)))
        else:
            values.append(maker(items) if maker is tuple or maker is list else maker(*items))
    return values[traced.root]


def _arguments(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    # The graph passes its own immutable subclasses of list and dict. Turn them into plain ones.
    args, kwargs = trees.map_leaves(
        (args, kwargs), lambda leaf: leaf, lambda x: isinstance(x, tuple) and trees.is_custom(x)
    )
    return Arguments(by_token[token]._wrapper, args, kwargs)


def _in_graph(variants: Variants, call: Arguments) -> GraphCall | str:
    """The call as part of the graph, which is then guarded on its Python state; or else why not."""
    if call.objects:
        return f"{call.objects[0][1]} is an object, which cannot be part of a graph"
    traced = GraphCall(variants, call)
    guard, (objects, names) = traced.guard, internals.pending_writes()
    if guard.asks_tensors:
        return f"{variants.name} looks for an attribute of a tensor"
    if objects & guard.objects or names & guard.names:
        return f"{variants.name} may read Python state that the compiled code has just changed"
    internals.add_guard(traced.state_holds, f"the Python state that {variants.name} reads")
    return traced


@torch.compiler.allow_in_graph
def _trace(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Registers the call. Only a tensor can be returned to Dynamo, so the number is its width."""
    tensors = (x for x in trees.leaves((args, kwargs)) if isinstance(x, torch.Tensor))
    if torch.compiler.is_dynamo_compiling() or not any(map(is_fake, tensors)):
        return torch.empty(0, 0)
    if not internals.is_reading_code():
        return torch.empty(0, 0)  # the graph is run again while it is compiled, and ignores this
    try:
        traced = _in_graph(by_token[token]._variants, _arguments(token, args, kwargs))
    except Exception as error:  # if it is the user's own, the call outside raises it again
        traced = summary(error)
    number = next(_numbers)
    setattr(_registry, f"call{number}", _Traced(traced))
    return torch.empty(0, number)


@torch.compiler.allow_in_graph
def _outputs(
    name: str, token: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    call: GraphCall = getattr(_registry, name).call
    return call.outputs(_arguments(token, args, kwargs).leaves)
