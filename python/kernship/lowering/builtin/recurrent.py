"""LSTM and GRU layers, unrolled over the sequence, for the forms that ONNX cannot be given."""

from collections.abc import Sequence
from typing import Any

import torch

from ..primitives import CannotLowerError, decomposes

aten = torch.ops.aten


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    result = x @ weight.T
    return result if bias is None else result + bias


def _step(given: Any, states: Sequence[Any], weight: Any, bias: Any) -> list[Any]:
    """The next states. `given` is the input, multiplied by its weights already."""
    carried = _linear(states[0], weight, bias)
    if len(states) == 2:
        enter, forget, cell, leave = (given + carried).chunk(4, -1)
        cell = forget.sigmoid() * states[1] + enter.sigmoid() * cell.tanh()
        return [leave.sigmoid() * cell.tanh(), cell]
    ours, theirs = given.chunk(3, -1), carried.chunk(3, -1)
    reset, keep = ((ours[i] + theirs[i]).sigmoid() for i in range(2))
    new = (ours[2] + reset * theirs[2]).tanh()
    return [new + keep * (states[0] - new)]


@decomposes(aten.lstm.input, aten.gru.input)
def _layers(
    x: Any,
    hx: Any,
    params: Sequence[Any],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, ...]:
    if train and dropout and num_layers > 1:
        raise CannotLowerError("drops values between its layers; call eval() on the model")
    initial = [hx] if isinstance(hx, torch.Tensor) else [*hx]
    x, ways = x.transpose(0, 1) if batch_first else x, 1 + bidirectional
    length, each, finals = int(x.shape[0]), len(params) // (ways * num_layers), []
    for layer in range(num_layers):
        halves = []
        for way in range(ways):
            index = layer * ways + way
            own = params[index * each : (index + 1) * each]
            biases = own[2:4] if has_biases else (None, None)
            given, outputs = _linear(x, own[0], biases[0]), {}
            states = [state[index] for state in initial]
            for time in reversed(range(length)) if way else range(length):
                states = _step(given[time], states, own[1], biases[1])
                if each % 2:  # the last parameter is a projection
                    states[0] = states[0] @ own[-1].T
                outputs[time] = states[0]
            halves.append(torch.stack([outputs[time] for time in range(length)]))
            finals.append(states)
        x = torch.cat(halves, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))
