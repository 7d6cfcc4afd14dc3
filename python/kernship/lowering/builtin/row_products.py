"""Products of a single row with weights, as in decoding one token.

These take microseconds each, so what counts is the time between them. Unlike cuBLASLt's kernels,
ours fetches its weights while the launch before it still runs, and does all products of one row,
such as a layer's queries, keys and values, in one launch.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..primitives import launch, primitive
from .common import blocks, fixed, known, power_of_two
from .row_product_kernels import kernship_row_products

_MOST_SIBLINGS = 4  # each adds a copy of the kernel's code
_TILE_BYTES = 4096, 16384  # the least and the most weights that a block loads at once


def suits(a: Tensor, b: Tensor) -> bool:
    """Whether `a` is one row, and `b` has a fixed size and enough contiguous columns."""
    return (
        a.dim() == 2
        and known(a.shape[0] == 1)
        and a.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and all(isinstance(n, int) for n in (*b.shape, *b.stride()))
        and b.stride(0) == 1
        and 1 < b.shape[0] <= 64 * b.shape[1]
    )


def _tile(depth: int, width: int, itemsize: int) -> tuple[int, int]:
    """A block's columns, and how much of their depth it loads at once."""
    least, most = (count // itemsize for count in _TILE_BYTES)
    chunk = power_of_two(depth, 1, most // 2)
    # Narrow products get small blocks, so that every multiprocessor has some.
    wanted = blocks(width, 4 * torch.cuda.get_device_properties(0).multi_processor_count)
    return power_of_two(wanted, max(least // chunk, 1), most // chunk), chunk


@primitive
def row_products(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    """`x @ weight + bias` for each weight."""
    depth, widths = int(weights[0].shape[0]), [int(weight.shape[1]) for weight in weights]
    columns, chunk = _tile(depth, sum(widths), x.itemsize)
    outs, layouts, count = [x.new_empty((1, width)) for width in widths], [], 0
    for width, weight, bias in zip(widths, weights, biases, strict=True):
        bias_stride = 0 if bias is None else bias.expand(1, width).stride(1)
        layouts.append(fixed((count, width, *weight.stride(), bias_stride)))
        count += blocks(width, columns)
    operands = (x, *fixed(x.stride()[1:])), (*weights,), (*biases,), (*outs,), (*layouts,)
    pdl = torch.cuda.get_device_capability() >= (9, 0)
    options = {"DEPTH": depth, "COLUMNS": columns, "CHUNK": chunk, "PDL": pdl, "launch_pdl": pdl}
    launch(kernship_row_products, (count,), *operands, **options)
    return outs


def _origin(node: Any) -> Hashable:
    """Equal for two nodes that are the same view of one input. None for any other node."""
    if node.op == "placeholder":
        return (node,)
    if not getattr(node.target, "is_view", False) or node.all_input_nodes != [node.args[0]]:
        return None
    parent = _origin(node.args[0])
    return parent and (parent, node.target, str(node.args[1:]))


def _hoist(view: Any, above: Node) -> None:
    if view > above:
        _hoist(view.args[0], above)
        above.prepend(view)


def merge_siblings(graph: Graph) -> None:
    """Turn the products of one row with several of the graph's inputs into one call."""
    firsts: dict[Hashable, Any] = {}
    for node in graph.find_nodes(op="call_function", target=row_products):
        if not all(map(_origin, node.all_input_nodes)):
            continue
        x, weights, biases = node.args
        first = firsts.setdefault(_origin(x), node)
        row, earlier_weights, earlier_biases = first.args
        if first is node or len(earlier_weights) == _MOST_SIBLINGS:
            firsts[_origin(x)] = node
            continue
        for operand in filter(None, (*weights, *biases)):
            _hoist(operand, first)
        first.args = row, [*earlier_weights, *weights], [*earlier_biases, *biases]
        first.meta["val"] = [*first.meta["val"], *node.meta["val"]]
        for item in [*node.users]:
            item.args = first, len(earlier_weights)
        graph.erase_node(node)
