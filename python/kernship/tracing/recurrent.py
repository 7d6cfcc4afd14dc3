"""The result shapes of LSTM and GRU layers.

PyTorch finds them by unrolling the layers, which would fix the length of the sequence.
"""

from collections.abc import Sequence
from typing import Any

import torch

aten = torch.ops.aten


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
    states = [hx] if isinstance(hx, torch.Tensor) else [*hx]
    length, batch, width = (x.transpose(0, 1) if batch_first else x).shape
    ways = 1 + bidirectional
    if length == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    if width != params[0].shape[1] or any(
        state.shape[:2] != (ways * num_layers, batch) for state in states
    ):
        raise RuntimeError("the sizes of the input, the hidden state and the weights do not agree")
    if any(tensor.dtype != x.dtype for tensor in (*states, *params)):
        raise RuntimeError("the input, the hidden state and the weights must have the same dtype")
    output = x.new_empty(length, batch, ways * states[0].shape[2])
    finals = (state.new_empty(state.shape) for state in states)
    return output.transpose(0, 1) if batch_first else output, *finals


SHAPE_FUNCTIONS = {aten.lstm.input: _layers, aten.gru.input: _layers}
