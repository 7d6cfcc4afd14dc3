"""Makes it safe to bind a state's input and output to one buffer.

A state is a tensor that the model writes; the graph takes its old value and returns its new one.
ONNX Runtime does not know that the two share memory, so every reader of the old value has to be
ordered before the node that writes the new one.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from ..serving.bundle import DOMAIN
from .graph import wait_for

# ONNX Runtime may remove these operators, or make their output an alias of their input. A node
# that reads their output may therefore be reading the input's memory.
_TRANSPARENT = {
    *("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Transpose", "Cast", "CastLike"),
    *("Expand", "Slice", "Dropout", "Concat", "Pad", "Gather", "Split"),
}
_NEUTRAL_WITH_CONSTANT = {"Add", "Sub", "Mul", "Div"}


def _closure(
    start: Iterable[ir.Node], step: Callable[[ir.Node], Iterable[ir.Node]]
) -> set[ir.Node]:
    """The nodes in `start`, and all that can be reached from them by repeating `step`."""
    found, pending = set(start), list(start)
    while pending:
        fresh = set(step(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def _is_transparent(node: ir.Node) -> bool:
    constant = any(
        v is not None and ir.convenience.get_const_tensor(v) is not None for v in node.inputs
    )
    return node.op_type in _TRANSPARENT or (constant and node.op_type in _NEUTRAL_WITH_CONSTANT)


def readers(value: ir.Value) -> set[ir.Node]:
    """The nodes that may read the memory of a graph input."""

    def reading(source: ir.Value) -> list[ir.Node]:
        uses = (n for n, i in source.uses() if i < n.meta.get("reads", i + 1))
        return [node for node in uses if node.op_type != "Shape"]

    return _closure(
        reading(value), lambda n: [r for o in n.outputs if _is_transparent(n) for r in reading(o)]
    )


def _updates_in_place(old: ir.Value, new: ir.Value) -> bool:
    """Whether a kernship node turns `old` into `new` in place, and reads no alias of `old`."""
    node, index = new.producer(), new.index()
    if node is None or index is None or node.domain != DOMAIN or index >= node.meta["in_place"]:
        return False
    others = [v for v in node.inputs[: node.meta["reads"]] if v is not None and v is not old]
    aliases = {n for n in readers(old) if _is_transparent(n)}
    return node.inputs[index] is old and not any(v.producer() in aliases for v in others)


def protect(
    graph: ir.Graph,
    state: Sequence[tuple[ir.Value, int]],
    commit: Callable[[int, ir.Value], ir.Node],
) -> list[bool]:
    """Order each state's write after its readers, adding a final copy where that is not enough.

    `state` pairs each state's graph input with the position of its new value among the outputs.
    `commit(i, value)` makes a node that copies a value of state `i` into its output. Returns, for
    each state, whether it needed that copy.
    """
    copied = []
    for old, position in state:
        new = graph.outputs[position]
        writer = new.producer()
        safe = _updates_in_place(old, new)
        if safe and writer:
            earlier = readers(old) - {writer}
            safe = not earlier & _closure([writer], lambda node: node.successors())
            safe &= all(node.graph is graph for node in earlier)
            if safe:
                order = {node: i for i, node in enumerate(graph)}
                wait_for(
                    writer, [node.outputs[0] for node in sorted(earlier, key=order.__getitem__)]
                )
        copied.append(not safe)
    results: list[Any] = [*graph.outputs]
    for index, (_, position) in enumerate(state):
        if not copied[index]:
            continue
        new = results[position]
        # The new value may alias a state's old memory, which one of the final copies could
        # overwrite before it is read. Copy such a value to a temporary first.
        if any(
            new.producer() in readers(old) and _is_transparent(new.producer()) for old, _ in state
        ):
            graph.append(spare := commit(index, new))
            new = results[position] = spare.outputs[0]
    for index, (_, position) in enumerate(state):
        if copied[index]:
            graph.append(node := commit(index, results[position]))
            wait_for(node, results)
            graph.outputs[position] = node.outputs[0]
    graph.sort()
    return copied
