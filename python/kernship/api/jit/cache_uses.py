"""Has each captured call ask the `lru_cache` functions that the plain call would ask.

The caches then gain, refresh and lose entries as they do in Python. If one gives another result
than the trace got, as an entry that was made from older state may, the variant does not fit.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..._native import Check, Fetch, Leaf
from ...support import trees
from ...support.patching import MISSING
from ...symbolic.domain import Point
from ...symbolic.functions import Expr, free_symbols
from ...tracing.signature import Signature
from ...tracing.state.lru_uses import CacheUse, Varying, fits, value_at
from ...tracing.state.places import Read
from ...tracing.state.values import is_constant
from .arguments import Arguments

_MAX_SHAPES = 4096


@dataclass(slots=True)
class _Question:
    """A `CacheUse` with one call's numbers."""

    ask: Callable[[], object]
    expected: list[object]
    known: object = MISSING  # a result that fits, and cannot change

    def holds(self) -> bool:
        try:
            result = self.ask()
        except Exception:  # the function's own code may catch this
            return False
        if result is not self.known:
            if not fits(result, self.expected):
                return False
            self.known = result if is_constant(result) else MISSING
        return True


class CacheUses:
    """The `uses` of one variant, which was traced for `call` and has the conditions `region`."""

    def __init__(
        self,
        uses: Sequence[CacheUse],
        signature: Signature,
        region: Sequence[Expr],
        call: Arguments,
    ) -> None:
        self._uses, self._domain, self._specs = uses, signature.domain, signature.tensors
        self._example = signature.example
        items = trees.leaves([(use.arguments, use.result) for use in uses])
        needed = free_symbols([*region, *(x.expr for x in items if type(x) is Varying)])
        paths = [path for path, x in trees.walk(call.pattern, trees.is_custom) if type(x) is Leaf]
        # Where among the arguments each number is that matters here.
        self._numbers = {
            symbol: path
            for path, tree in zip(paths, signature.trees.values(), strict=True)
            if "scalar" in tree and (symbol := signature.scalars[tree["scalar"]]) in needed
        }
        self._questions: dict[tuple[Any, ...], list[_Question]] = {}  # by the calls' `_key`
        self._local = threading.local()

    def repeat(self, call: Arguments) -> bool:
        """Ask the caches for a call that fits otherwise. Say whether the answers are the same."""
        values = call.values
        key = self._key(call.tensors, [values[path[0]] for path in self._numbers.values()])
        if (questions := self._questions.get(key)) is None:
            at = functools.partial(value_at, self._domain, self._point(key))
            questions = []
            for use in self._uses:
                args, kwargs = trees.map_leaves(use.arguments, at)
                ask = functools.partial(use.cached, *args, **kwargs)
                questions.append(_Question(ask, [*map(at, use.result)]))
            if len(self._questions) >= _MAX_SHAPES:
                self._questions.clear()
            self._questions[key] = questions
        return all(map(_Question.holds, questions))

    def steps(self) -> Iterator[Read]:
        """The last steps of the dispatcher's guard. They do as `repeat`, for sizes that it has had.

        A step can pass on only one value, so all but the last leave theirs in a thread's variable.
        """
        sources = [(Fetch.Tensor, position) for position in range(len(self._specs))]
        sources += [(Fetch.Argument, path[0]) for path in self._numbers.values()]
        for number, (fetch, position) in enumerate(sources):
            yield (value := Read(None, fetch, position, None, "", polled=True))
            leave = functools.partial(setattr, self._local, str(number))
            yield Read(value, Fetch.Call, leave, None, "", polled=True)
        yield Read(None, Fetch.Call, self._repeat_known, None, "", Check.Equal, True, polled=True)

    def _repeat_known(self) -> bool:
        left, count = vars(self._local), len(self._specs)
        values = [*left.values()]
        left.clear()
        questions = self._questions.get(self._key(values[:count], values[count:]))
        return questions is not None and all(map(_Question.holds, questions))

    def _key(self, tensors: Sequence[Any], holders: Sequence[Any]) -> tuple[Any, ...]:
        """The layouts, and then the numbers. `holders` has the argument that holds each number."""
        key: list[Any] = [(x.shape, x.stride(), x.dtype) for x in tensors]
        for holder, path in zip(holders, self._numbers.values(), strict=True):
            key.append(functools.reduce(operator.getitem, path[1:], holder))
        return tuple(key)

    def _point(self, key: tuple[Any, ...]) -> Point:
        pairs = [*zip(self._numbers, key[len(self._specs) :], strict=True)]
        for spec, (sizes, strides, _) in zip(self._specs, key, strict=False):
            # Sizes come last, since the stride of a dimension of size 1 need not be as in `spec`.
            pairs = [*zip(spec.strides, strides, strict=True), *pairs]
            pairs += zip(spec.sizes, sizes, strict=True)
        return {**self._example, **{expr: value for expr, value in pairs if expr.is_Symbol}}
