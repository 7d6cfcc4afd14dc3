"""The graph inputs that carry the run-time scalars."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import sympy

from ..serving.scalars import FLOAT_WORD_BITS, carrier_names, float_words
from ..tracing.signature import Signature


@dataclass(frozen=True)
class Carrier:
    """The graph inputs that pass one run-time scalar (an int or float argument) to the model.

    Each input is an empty tensor of shape [0, n], since a host can read a shape without waiting for
    the GPU. An integer takes one input, with n = value - `origin`. A float takes three, each with a
    part of its bits. See `serving.scalars`.
    """

    values: list[Any]
    origin: int
    extents: list[tuple[int, int, int]]  # each input's n: smallest, in the example, largest


def carriers(signature: Signature) -> dict[sympy.Symbol, Carrier]:
    return {symbol: _carrier(signature, symbol) for symbol in signature.scalars}


def _carrier(signature: Signature, symbol: sympy.Symbol) -> Carrier:
    variable, example = signature.domain.variables[symbol], signature.example[symbol]
    origin = min(variable.low, 0)
    if signature.domain.is_float(symbol):
        words = zip(float_words(example), FLOAT_WORD_BITS, strict=True)
        extents = [(0, word, (1 << width) - 1) for word, width in words]
    else:
        extents = [(variable.low - origin, int(example) - origin, variable.high - origin)]
    names = carrier_names(variable.name, signature.domain.is_float(symbol))
    values = [ir.Value(name=name) for name in names]
    for value in values:
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([0, value.name])
    return Carrier(values, origin, extents)
