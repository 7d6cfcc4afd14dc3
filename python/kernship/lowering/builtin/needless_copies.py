"""Drops the copies that a primitive does not need, since it takes operands with any strides."""

from collections.abc import Iterator
from typing import Any

import torch

from ..primitives import NAMESPACE
from .attention_flash import flash_attention
from .common import aten, known

_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def drop(graph: torch.fx.Graph) -> None:
    """Inductor fuses a copy with the operators that read it, but makes it for a primitive."""
    for attention in graph.find_nodes(op="call_function", target=flash_attention):
        _share_repeated_heads(graph, attention)
    for reshape in graph.find_nodes(op="call_function", target=aten.view.default):
        source, readers = _uncopied(reshape.args[0]), [*_readers(reshape)]
        wanted = any(getattr(node.target, "namespace", "") == NAMESPACE for node in readers)
        if wanted and not any(map(_sees_memory, readers)) and not _is_updated(source):
            reshape.update_arg(0, source)


def _uncopied(node: Any) -> Any:
    while node.target in (aten.clone.default, aten.alias.default):
        node = node.args[0]
    return node


def _is_view(node: torch.fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _is_updated(node: Any) -> bool:
    """Whether the graph writes into the memory that `node` is a view of."""
    while _is_view(node):
        node = node.args[0]
    return any(user.target is aten.copy_.default and user.args[0] is node for user in node.users)


def _readers(node: torch.fx.Node) -> Iterator[torch.fx.Node]:
    """The nodes that use `node`, directly or through views and copies."""
    for user in node.users:
        yield user
        if _is_view(user) or user.target is aten.clone.default:
            yield from _readers(user)


def _sees_memory(node: torch.fx.Node) -> bool:
    """Whether `node` depends on where its operand lies, and not only on its values."""
    return node.op == "output" or "as_strided" in str(node.target)


def _before_repetition(node: Any) -> Any:
    """If `node` holds each head several times in a row, the broadcast tensor that it is made from.

    That tensor is [batch, heads, repeats, tokens, size].
    """
    if (node := _uncopied(node)).target not in _RESHAPES:
        return None
    source = _uncopied(node.args[0])
    wide, joined = source.meta["val"], node.meta["val"]
    if wide.dim() != 5 or not known(wide.stride(2) == 0) or not known(wide.shape[2] > 0):
        return None
    sizes = (wide.shape[0], wide.shape[1] * wide.shape[2], *wide.shape[3:])
    same = all(known(a == b) for a, b in zip(sizes, joined.shape, strict=True))
    return source if same and not _is_updated(source) else None


def _share_repeated_heads(graph: torch.fx.Graph, attention: torch.fx.Node) -> None:
    """Pass keys and values that were repeated for each group of queries as they were before."""
    keys, values = sources = [*map(_before_repetition, attention.args[1:3])]
    if not (keys and values and known(keys.meta["val"].shape[2] == values.meta["val"].shape[2])):
        return
    for position, source in enumerate(sources, 1):
        with graph.inserting_before(attention):
            once = graph.call_function(aten.select.int, (source, 2, 0))
        with source.meta["val"].fake_mode:
            once.meta["val"] = source.meta["val"].select(2, 0)
        attention.update_arg(position, once)
