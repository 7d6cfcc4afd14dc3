"""Reads and sets the entries of a `functools.lru_cache` function."""

import functools
import gc
import itertools
import threading
import types
from collections.abc import Callable
from typing import Any

type Entries = list[tuple[Any, Any]]  # keys and results, the least recently used first
type CallArguments = tuple[tuple[Any, ...], dict[str, Any]]  # positional, and by keyword


def table_of(cached: Any) -> dict[Any, Any]:
    """The dict inside an `lru_cache` function. Only an unbounded one has the results as values."""
    return _parts(cached)[0]


def entries_of(cached: Any) -> Entries:
    return _parts(cached)[1]


def calls_of(cached: Any) -> list[tuple[CallArguments, Any]]:
    """Like `entries_of`, with the positional and keyword arguments in place of each key."""
    typed = cached.cache_parameters()["typed"]
    return [(_arguments_of(key, typed), result) for key, result in entries_of(cached)]


def same_key(a: CallArguments, b: CallArguments) -> bool:
    """Whether a cache takes these for one call. Like a cache, it never compares two tensors."""
    return (a[0], *a[1].items()) in {(b[0], *b[1].items())}


def entries_test(cached: Any, entries: Entries) -> Callable[[], bool]:
    """A function that tells whether a bounded cache has these very keys and results.

    It runs no Python code, and goes by ids, so the caller must keep `entries` alive.
    """
    wanted = {(id(key), id(result)) for key, result in entries}
    ids = map(functools.partial(map, id), map(gc.get_referents, itertools.repeat(cached)))
    return map(wanted.issubset, map(itertools.pairwise, ids)).__next__


def without(entries: Entries, others: Entries) -> Entries:
    known = {(id(key), id(result)) for key, result in others}
    return [(key, result) for key, result in entries if (id(key), id(result)) not in known]


def _parts(cached: Any) -> tuple[dict[Any, Any], Entries]:
    # The collector is shown the class, then (key, result, class) for each link of a bounded
    # cache, then the dict, then the function.
    shown = gc.get_referents(cached)
    end = max(i for i, item in enumerate(shown) if item is cached.__wrapped__) - 1
    links = [*zip(shown[1:end:3], shown[2:end:3], strict=True)]
    return shown[end], links or [*shown[end].items()]


def set_entries(cached: Any, entries: Entries) -> None:
    cached.cache_clear()
    if cached.cache_info().maxsize is None:
        table_of(cached).update(entries)
    elif type(cached.__wrapped__) is types.FunctionType:
        _refill(cached, entries)


def _refill(cached: Any, entries: Entries) -> None:
    """Fill a bounded cache. Only calls can, so its function is made to give the known results."""
    function, thread = cached.__wrapped__, threading.get_ident()
    code, typed = function.__code__, cached.cache_parameters()["typed"]
    real = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    real.__kwdefaults__ = function.__kwdefaults__

    def answer(*args: Any, **kwargs: Any) -> Any:
        return result if threading.get_ident() == thread else real(*args, **kwargs)

    function.__code__ = _code_calling(answer, code.co_freevars)
    try:
        for key, result in entries:  # noqa: B007 (`answer` reads it)
            args, kwargs = _arguments_of(key, typed)
            cached(*args, **kwargs)
    finally:
        function.__code__ = code


def _code_calling(target: Callable[..., Any], free_names: tuple[str, ...]) -> types.CodeType:
    """Code that passes its arguments to `target`, for a function with any globals and closure."""
    code = compile("lambda *a, **k: (...).__call__(*a, **k)", __file__, "eval").co_consts[0]
    constants = tuple(target if item is ... else item for item in code.co_consts)
    made: types.CodeType = code.replace(co_consts=constants, co_freevars=free_names)
    return made


def _arguments_of(key: Any, typed: bool) -> CallArguments:
    """Take apart a key: the arguments, a mark, each keyword and its value, and then any types."""
    if type(key) is not tuple:  # a lone int or str is its own key
        return (key,), {}
    mark = next((i for i, item in enumerate(key) if item is _KEYWORD_MARK), None)
    if mark is None:
        return key[: len(key) // (1 + typed)], {}
    count = (len(key) - 1 - mark * (1 + typed)) // (2 + typed)
    pairs = key[mark + 1 : mark + 1 + 2 * count]
    return key[:mark], dict(zip(pairs[::2], pairs[1::2], strict=True))


def _keyword_mark() -> object:
    sample = functools.cache(lambda **_: None)
    sample(keyword=None)
    return next(iter(table_of(sample)))[0]


_KEYWORD_MARK = _keyword_mark()
