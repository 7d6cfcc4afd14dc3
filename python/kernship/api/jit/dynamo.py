"""What torch.compile traces in place of a jitted call.

This module is imported only while torch.compile traces such a call. Dynamo reads the code of
`call_in_graph`, and runs the other functions as they are.
"""

import itertools
from typing import Any

import torch

from ...errors import summary
from ...runtime import internals
from ...support import trees
from .arguments import Arguments
from .operator import GraphCall
from .tokens import by_token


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
    return Arguments(by_token[token].__wrapped__, args, kwargs)


@torch.compiler.allow_in_graph
def _trace(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Registers the call. Only a tensor can be returned to Dynamo, so the number is its width."""
    tensors = (x for x in trees.leaves((args, kwargs)) if isinstance(x, torch.Tensor))
    if torch.compiler.is_dynamo_compiling() or not any(map(internals.is_fake, tensors)):
        return torch.empty(0, 0)
    try:
        traced: GraphCall | str = GraphCall(
            by_token[token].variants, _arguments(token, args, kwargs)
        )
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
