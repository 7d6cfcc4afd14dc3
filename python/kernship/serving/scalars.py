"""Run-time scalars reach a model in the shapes of empty input tensors, called *carriers*.

A carrier has the shape [0, n], and its extent n holds the value. A shape is the only kind of number
that every host knows without waiting for the GPU.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import TypedDict

# A double is split over three carriers: its sign and exponent, then the halves of its fraction.
FLOAT_WORD_BITS = (12, 26, 26)


class ScalarInputs(TypedDict):
    """The carriers of one scalar, as the manifest lists them."""

    inputs: list[str]  # their names: one for an integer, and one per word for a float
    origin: int  # an integer's value is `origin` plus the carrier's extent


def carrier_names(scalar: str, is_float: bool) -> list[str]:
    words = range(len(FLOAT_WORD_BITS))
    return [f"scalars.{scalar}.{i}" for i in words] if is_float else [f"scalars.{scalar}"]


def float_words(value: float) -> list[int]:
    bits, words = int.from_bytes(struct.pack(">d", value)), []
    for width in reversed(FLOAT_WORD_BITS):
        bits, word = divmod(bits, 1 << width)
        words.append(word)
    return words[::-1]


def shapes(
    scalars: Mapping[str, ScalarInputs], values: Sequence[float]
) -> dict[str, tuple[int, int]]:
    """The shape of each input that carries a scalar."""
    found: dict[str, tuple[int, int]] = {}
    for scalar, value in zip(scalars.values(), values, strict=True):
        names = scalar["inputs"]
        extents = float_words(value) if len(names) > 1 else [int(value) - scalar["origin"]]
        found |= {name: (0, extent) for name, extent in zip(names, extents, strict=True)}
    return found
