"""`tl.reduce` and `tl.associative_scan`, as a tree of calls on whole arrays.

Triton's interpreter calls the combining function once for each element, which is far too slow.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from .builder import MAX_NUMBER, MIN_NUMBER
from .syntax import DivergentBranchError, plain
from .values import NumpyArray, block, numpy_dtype

type Combiner = Callable[[Sequence[NumpyArray], Sequence[NumpyArray]], list[NumpyArray]]


def _shortcut(function: Any, element: Any) -> Callable[[NumpyArray, NumpyArray], Any] | None:
    """The NumPy function that equals one of Triton's own combining functions."""
    if element.is_bool():
        return None
    if function is tl.standard._elementwise_max:
        return MAX_NUMBER if element.is_floating() else np.maximum
    if function is tl.standard._elementwise_min:
        return MIN_NUMBER if element.is_floating() else np.minimum
    if function is tl.standard._xor_combine:
        return np.bitwise_xor
    return np.add if function is tl.standard._sum_combine else None


def _combiner(function: Any, elements: Sequence[Any]) -> Combiner:
    """`function` as one that takes and gives arrays of any one shape."""
    if shortcut := _shortcut(function, elements[0]):
        return lambda left, right: [shortcut(left[0], right[0])]

    def call(operands: Sequence[NumpyArray]) -> list[NumpyArray]:
        results = function(*map(block, operands, [*elements, *elements]))
        results = results if isinstance(results, tuple | tl.tuple) else (results,)
        data = (r.handle.data if isinstance(r, tl.tensor) else plain(r) for r in results)
        return [
            np.broadcast_to(np.asarray(values, numpy_dtype(element)), operands[0].size)
            for values, element in zip(data, elements, strict=True)
        ]

    def combine(left: Sequence[NumpyArray], right: Sequence[NumpyArray]) -> list[NumpyArray]:
        operands = [operand.ravel() for operand in (*left, *right)]
        try:
            results = call(operands)
        except DivergentBranchError:  # the function is written for scalars, and branches on them
            singles = [call([x[i, ...] for x in operands]) for i in range(left[0].size)]
            results = [np.concatenate(column) for column in zip(*singles, strict=True)]
        return [result.reshape(left[0].shape) for result in results]

    return combine


def _operands(given: Any) -> tuple[list[NumpyArray], list[Any]]:
    tensors = [given] if isinstance(given, tl.tensor) else [*given]
    return [t.handle.data for t in tensors], [t.dtype for t in tensors]


def _results(given: Any, arrays: Sequence[NumpyArray], elements: Sequence[Any]) -> Any:
    tensors = [block(data.copy(), e) for data, e in zip(arrays, elements, strict=True)]
    return tensors[0] if isinstance(given, tl.tensor) else tuple(tensors)


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: object) -> Any:
    (arrays, elements), axis = _operands(input), plain(axis)
    combine, rank = _combiner(plain(combine_fn), elements), arrays[0].ndim
    arrays = [data.ravel() if axis is None else np.moveaxis(data, axis, -1) for data in arrays]
    while arrays[0].shape[-1] > 1:  # a block's sizes are powers of two
        arrays = combine([x[..., 0::2] for x in arrays], [x[..., 1::2] for x in arrays])
    arrays = [data[..., 0] for data in arrays]
    if keep_dims:
        arrays = [np.expand_dims(x, tuple(range(rank)) if axis is None else axis) for x in arrays]
    return _results(input, arrays, elements)


def associative_scan(
    input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: object
) -> Any:
    (arrays, elements), axis = _operands(input), plain(axis)
    combine, order = _combiner(plain(combine_fn), elements), -1 if reverse else 1
    arrays = [np.moveaxis(data, axis, -1)[..., ::order].copy() for data in arrays]
    *outer, size = arrays[0].shape
    # Each round joins runs in pairs: the first run's total goes into every item of the second.
    for run in (1 << level for level in range(size.bit_length() - 1)):
        pairs = [data.reshape(*outer, -1, 2, run) for data in arrays]
        seconds = [pair[..., 1, :] for pair in pairs]
        totals = [np.broadcast_to(pair[..., 0, -1:], seconds[0].shape) for pair in pairs]
        joined = [data.copy() for data in combine(totals, seconds)]
        for second, data in zip(seconds, joined, strict=True):
            second[...] = data
    return _results(input, [np.moveaxis(x[..., ::order], -1, axis) for x in arrays], elements)
