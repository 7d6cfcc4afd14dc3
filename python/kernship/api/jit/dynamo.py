"""What torch.compile puts in its graph for a jitted call. It imports this module as it traces."""

from typing import Any

import torch

from .jitted import by_token


@torch.compiler.allow_in_graph
def call_in_graph(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # The graph has its own, immutable kinds of list and dict.
    return by_token[token](*_plain(args), **_plain(kwargs))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return tuple(map(_plain, value)) if type(value) is tuple else value
