"""What a probe tells the user's code in place of a trace's guesses. See `probes`."""

import inspect
import itertools
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..support import trees
from ..support.archs import ARCHS
from ..symbolic.functions import ZERO, Sizes
from .device import MULTIPROCESSORS
from .memory import CHANNELS_LAST, strides_in
from .signature import TensorSpec
from .state.footprint import Footprint

type Arrangement = Callable[[int, TensorSpec], Sizes]  # other strides for the input at an index

_MAKES = ("NVIDIA", "Tesla", "Quadro")
_GPU_MODEL = re.compile(rf"\b({'|'.join(_MAKES)}|RTX|G?[A-Z]\d+)")
_TABLES = (tuple, list, dict, set, frozenset)

# If an input's layout reaches a tensor at all, one of these changes that tensor's strides.
FIRST_ARRANGEMENTS: Sequence[Arrangement] = (
    lambda index, spec: _scaled(spec, _gap(index), _gap(index)),
    lambda _, spec: strides_in(range(len(spec.sizes)), spec.sizes),
    lambda _, spec: strides_in(range(len(spec.sizes))[::-1], spec.sizes),
    lambda _, spec: strides_in(CHANNELS_LAST.get(len(spec.sizes), spec.order), spec.sizes),
)


def further_arrangements(specs: Sequence[TensorSpec]) -> Iterator[Arrangement]:
    """The other layouts that slicing, expanding and transposing commonly give."""
    # Rows stay dense in this one, so that an assertion of that does not hide later tests.
    yield lambda index, spec: _scaled(spec, _gap(index), 1)
    yield lambda _, spec: _scaled(spec, 0, int(len(spec.sizes) > 1))
    for which in range(max((len(_orders(spec)) for spec in specs), default=0)):

        def permuted(_: int, spec: TensorSpec, which: int = which) -> Sizes:
            orders = _orders(spec)
            return strides_in(orders[which], spec.sizes) if which < len(orders) else spec.strides

        yield permuted


def _gap(index: int) -> int:
    """A factor that code is unlikely to produce by chance. It tells inputs' strides apart too."""
    return 7 + 2 * index


def _scaled(spec: TensorSpec, outer: int, innermost: int) -> Sizes:
    return tuple(
        ZERO + stride * (innermost if dim == spec.order[-1] else outer)
        for dim, stride in enumerate(spec.strides)
    )


def _orders(spec: TensorSpec) -> list[tuple[int, ...]]:
    """Further orders of dimensions: with each one innermost, and with two neighbours swapped."""
    dims = tuple(range(len(spec.sizes)))
    innermost = ((*dims[:dim], *dims[dim + 1 :], dim) for dim in dims)
    swapped = ((*dims[:a], b, a, *dims[b + 1 :]) for a, b in itertools.pairwise(dims))
    tried = (dims, dims[::-1], CHANNELS_LAST.get(len(dims)))
    return [order for order in dict.fromkeys((*innermost, *swapped)) if order not in tried]


def ends(what: str, value: int) -> tuple[int, int]:
    """The least and the greatest number that may stand where an estimate was given."""
    if what == MULTIPROCESSORS:
        return min(value, 16), max(value, 512)
    return min(value, value // 16 + 1), max(value * 4 + 1, 256)


def names(value: str, footprint: Footprint) -> list[str]:
    """Other names for a GPU, among them those that the traced code may compare it with."""
    texts = sorted({text for code in footprint.codes.values() for text in _texts(code)})
    models = [text for text in texts if _GPU_MODEL.search(text) and "\n" not in text]
    everything = " ".join([*(arch.card for arch in ARCHS.values()), *texts])
    others = ["", everything, *(t if t.startswith(_MAKES) else f"NVIDIA {t}" for t in models)]
    return [other for other in dict.fromkeys(others) if other != value]


def _texts(code: types.CodeType) -> Iterator[str]:
    """The strings in the code, and in the globals and tables of its module that it names."""
    scope = getattr(inspect.getmodule(code), "__dict__", {})
    for value in (*trees.leaves(code.co_consts), *map(scope.get, code.co_names)):
        items: Any = value if type(value) in _TABLES else (value,)
        yield from (item for item in items if type(item) is str)
