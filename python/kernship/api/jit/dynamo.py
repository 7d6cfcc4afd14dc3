"""The function that torch.compile puts in its graph for a jitted call.

This module is imported only while torch.compile traces such a call.
"""

from typing import Any

import torch

from ...support import trees
from .tokens import by_token


@torch.compiler.allow_in_graph
def call_in_graph(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # The graph passes its own immutable subclasses of list and dict. Turn them into plain ones.
    args, kwargs = trees.map_leaves(
        (args, kwargs), lambda leaf: leaf, lambda x: isinstance(x, tuple) and trees.is_custom(x)
    )
    return by_token[token](*args, **kwargs)
