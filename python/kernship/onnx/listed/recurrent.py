"""The ONNX forms of LSTM and GRU layers."""

from typing import Any

from ...symbolic.functions import ONE
from ..builder import constant, op
from .calls import OperatorCall

# For each gate in ONNX's order, its position in PyTorch's weights.
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}


def _states(call: OperatorCall) -> list[Any]:
    return call["hx"] if isinstance(call["hx"], list) else [call["hx"]]


def is_plain(call: OperatorCall) -> bool:
    """Whether the layers have neither dropout nor a projection."""
    widths = {state.sizes[-1] for state in _states(call)}
    return (
        not (call["train"] and call["dropout"])
        and len(widths) == 1
        and all(width.is_Integer for width in widths)
        and call.never_zero(call["input"].sizes[-1])
    )


def layers(call: OperatorCall) -> list[Any]:
    kind = "LSTM" if len(_states(call)) == 2 else "GRU"
    x, sizes = call["input"].value, call["input"].sizes
    if call["batch_first"]:
        x, sizes = op.Transpose(x, perm=[1, 0, 2]), (sizes[1], sizes[0], sizes[2])
    states = [state.value for state in _states(call)]
    length, batch, width = sizes
    count, _, hidden = _states(call)[0].sizes
    # cuDNN rejects an empty batch, so one that may be empty gets a spare row.
    spare = not call.never_zero(batch)
    if spare:
        zero = constant(0, call.dtype)
        x = op.Concat(x, op.Expand(zero, call.shape([length, ONE, width])), axis=1)
        row = op.Expand(zero, call.shape([count, ONE, hidden]))
        states = [op.Concat(state, row, axis=1) for state in states]
    ways, finals = 1 + call["bidirectional"], []
    for layer in range(call["num_layers"]):
        initial = [op.Slice(state, [layer * ways], [(layer + 1) * ways], [0]) for state in states]
        x, *final = getattr(op, kind)(
            x,
            *_weights(call, kind, layer, int(hidden)),
            None,
            *initial,
            outputs=1 + len(states),
            hidden_size=int(hidden),
            direction="bidirectional" if call["bidirectional"] else "forward",
            **({"linear_before_reset": 1} if kind == "GRU" else {}),
        )
        x = op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, ways * int(hidden)])
        finals.append(final)
    results = [x, *(op.Concat(*parts, axis=0) for parts in zip(*finals, strict=True))]
    if spare:
        results = [op.Slice(result, [0], [-1], [1]) for result in results]
    if call["batch_first"]:
        results[0] = op.Transpose(results[0], perm=[1, 0, 2])
    return results


def _weights(call: OperatorCall, kind: str, layer: int, hidden: int) -> list[Any]:
    """One layer's input weights, hidden weights and biases, as ONNX lays them out."""
    ways, each = 1 + call["bidirectional"], 4 if call["has_biases"] else 2

    def stacked(which: int) -> Any:
        parts = []
        for way in range(ways):
            weight = call["params"][(layer * ways + way) * each + which].value
            gates = (op.Slice(weight, [g * hidden], [(g + 1) * hidden], [0]) for g in _GATES[kind])
            parts.append(op.Unsqueeze(op.Concat(*gates, axis=0), [0]))
        return op.Concat(*parts, axis=0)

    biases = op.Concat(stacked(2), stacked(3), axis=1) if call["has_biases"] else None
    return [stacked(0), stacked(1), biases]
