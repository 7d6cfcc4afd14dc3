"""What a probe tells the user's code in place of a trace's guesses. See `probes`."""

import itertools
import types
from collections.abc import Callable, Collection, Iterator, Sequence

from ..support import trees
from ..support.archs import ARCHS
from ..symbolic.functions import ZERO, Sizes
from .device import MULTIPROCESSORS
from .memory import strides_in
from .signature import TensorSpec

type Arrangement = Callable[[int, TensorSpec], Sizes]  # other strides for the input at an index

_MULTIPROCESSOR_COUNTS = range(16, 256)  # those that GPUs have
_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}

# If an input's layout reaches a tensor at all, one of these changes that tensor's strides.
FIRST_ARRANGEMENTS: Sequence[Arrangement] = (
    lambda index, spec: _scaled(spec, _gap(index), _gap(index)),
    lambda _, spec: strides_in(range(len(spec.sizes)), spec.sizes),
    lambda _, spec: strides_in(range(len(spec.sizes))[::-1], spec.sizes),
    lambda _, spec: strides_in(_CHANNELS_LAST.get(len(spec.sizes), spec.order), spec.sizes),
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
    tried = (dims, dims[::-1], _CHANNELS_LAST.get(len(dims)))
    return [order for order in dict.fromkeys((*innermost, *swapped)) if order not in tried]


def estimates(what: str, value: int | str, askers: Collection[types.CodeType]) -> list[int | str]:
    """Answers on both sides of an estimate, and those that the code may compare it with.

    `askers` are the user's functions that were running when it was asked for.
    """
    constants = [leaf for code in askers for leaf in trees.leaves(code.co_consts)]
    constants += [item for found in constants if isinstance(found, frozenset) for item in found]
    others: list[int | str]
    if isinstance(value, str):
        texts = sorted({text for text in constants if isinstance(text, str)})
        cards = [arch.card for arch in ARCHS.values()]
        others = ["", " ".join(cards + texts), *(t for t in texts if t.startswith("NVIDIA"))]
    else:
        others = [value // 8 + 1, value * 4 + 1]
        if what == MULTIPROCESSORS:
            others += sorted({n for n in constants if type(n) is int} & {*_MULTIPROCESSOR_COUNTS})
    return [other for other in dict.fromkeys(others) if other != value]
