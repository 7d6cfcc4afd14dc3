"""Chooses ranges of sizes around one example call, for `ks.jit`, where none are declared."""

import enum
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .images import ImageSizes

_MAX_SIZE = 2**31 - 1
_WIDE_STRIDE = 2**24  # small enough to multiply by a size of 31 bits
# A tensor with all sizes at their maximum has about 2**44 elements at most, which leaves headroom
# in 64-bit arithmetic.
_ELEMENT_BITS = 44


class Reach(enum.Enum):
    """How far from the example's values the ranges extend."""

    WIDE = enum.auto()
    NARROW = enum.auto()  # up to about four times the example
    NONE = enum.auto()


@dataclass(frozen=True)
class Range:
    """The bounds of a size or an integer argument.

    Ranges with the same `key` share one symbol, so they vary together or become constant together.
    """

    key: str
    low: int
    high: int


@dataclass(frozen=True)
class Around:
    """The `SizeRule` of `kernship.jit`: trace only the example's path, and guard its branches.

    Dimensions of size 0 or 1 are constants, because code treats those sizes specially and two such
    dimensions are often equal only by chance. Other dimensions that are equal in the example share
    one symbol.
    """

    reach: Reach
    floats_vary: bool
    images: ImageSizes
    exact_strides: frozenset[int] = frozenset()

    one_path = True
    default_max = None

    def declarations(
        self, function: Callable[..., Any], arguments: Mapping[str, Any], fixed: Collection[str]
    ) -> dict[str, Any]:
        """See `SizeRule`. The arguments must be flat: tensors and numbers, not containers."""
        if self.reach is Reach.NONE:
            return {}
        shapes = {n: x.shape for n, x in arguments.items() if isinstance(x, torch.Tensor)}
        keys: dict[int, str] = {}
        for name, shape in shapes.items():
            for dim, size in enumerate(shape):
                keys.setdefault(size, f"dimension {dim} of {name}")
        highs = {n: _MAX_SIZE for n, key in keys.items() if n > 1 and key not in fixed}
        for shape in shapes.values():
            varying = [size for size in shape if size in highs]
            taken = math.prod(size for size in shape if size not in highs).bit_length()
            for size in varying:
                highs[size] = min(highs[size], 2 ** max((_ELEMENT_BITS - taken) // len(varying), 0))
        ranges = {
            n: Range(keys[n], 2 if n in self.exact_strides else 1, self._top(n, high))
            for n, high in highs.items()
        }
        declared: dict[str, Any] = {n: [*map(ranges.get, shape)] for n, shape in shapes.items()}
        for name, value in arguments.items():
            if type(value) is int:
                top = self._top(abs(value), _MAX_SIZE)
                low, high = (-top, -1) if value < 0 else (min(value, 1), top)
                declared[name] = Range(name, low, high)
        return declared

    def max_stride(self, example: int) -> int:
        return self._top(example, _WIDE_STRIDE)

    def _top(self, example: int, wide: int) -> int:
        """The upper bound of a range around `example`. With `Reach.WIDE` it is at least `wide`.

        The bound is rounded so that similar examples get the same range, and can therefore reuse
        each other's cached ops.
        """
        near = min(4 << max(example - 1, 15).bit_length(), 2**62)
        near = min(near, _MAX_SIZE) if example <= _MAX_SIZE else near
        return max(near, wide) if self.reach is Reach.WIDE else near
