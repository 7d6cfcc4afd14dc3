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
    if node.op_type not in _NEUTRAL_WITH_CONSTANT:
        return node.op_type in _TRANSPARENT
    return any(
        v is not None and ir.convenience.get_const_tensor(v) is not None for v in node.inputs
    )


def readers(value: ir.Value) -> set[ir.Node]:
    """The nodes that may read the memory of a graph input."""

    def reading(source: ir.Value) -> list[ir.Node]:
        uses = (n for n, i in source.uses() if i < n.meta.get("reads", i + 1))
        return [node for node in uses if node.op_type != "Shape"]

    return _closure(
        reading(value),
        lambda n: [r for o in n.outputs for r in reading(o)] if _is_transparent(n) else (),
    )


def _updates_in_place(old: ir.Value, new: ir.Value) -> bool:
    """Whether a kernship node turns `old` into `new` in place, and reads no alias of `old`."""
    node, index = new.producer(), new.index()
    if node is None or index is None or node.domain != DOMAIN or index >= node.meta["in_place"]:
        return False
    aliases = (value for n in readers(old) if _is_transparent(n) for value in n.outputs)
    reads = (n is node and i < node.meta["reads"] for value in aliases for n, i in value.uses())
    return node.inputs[index] is old and not any(reads)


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
    copied, order = [], {node: i for i, node in enumerate(graph)}
    for old, position in state:
        new = graph.outputs[position]
        writer = new.producer()
        safe = _updates_in_place(old, new)
        if safe and writer and (earlier := readers(old) - {writer}):
            safe = not earlier & _closure([writer], lambda node: node.successors())
            safe &= all(node.graph is graph for node in earlier)
            if safe:
                wait_for(
                    writer, [node.outputs[0] for node in sorted(earlier, key=order.__getitem__)]
                )
        copied.append(not safe)
    results: list[Any] = [*graph.outputs]
    aliasing = {node for old, _ in state for node in readers(old) if _is_transparent(node)}
    for index, (_, position) in enumerate(state):
        if not copied[index]:
            continue
        new = results[position]
        # The new value may alias a state's old memory, which one of the final copies could
        # overwrite before it is read. Copy such a value to a temporary first.
        if new.producer() in aliasing:
            graph.append(spare := commit(index, new))
            new = results[position] = spare.outputs[0]
    # The first copy waits for every result, so the others need only wait for that copy.
    awaited = results
    for index, (_, position) in enumerate(state):
        if copied[index]:
            graph.append(node := commit(index, results[position]))
            wait_for(node, awaited)
            awaited = [node.outputs[0]] if awaited is results else awaited
            graph.outputs[position] = node.outputs[0]
    graph.sort()
    return copied
