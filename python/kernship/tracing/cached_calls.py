"""Lets the user's code pass symbolic sizes to a `functools.lru_cache` function.

Such a size cannot be a key, so the function runs without its cache. That gives what a plain call
does only if the cache has no entry that was made from other state, so the entries are compared.
"""

import functools
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import sympy

from .._native import Fetch, SymbolKind
from ..errors import Error, Site, refusal, user_site
from ..ir.events import Buffer, Event
from ..support import trees
from ..support.patching import MISSING, Patches
from ..symbolic.functions import Expr, equal
from ..symbolic.numbers import PLAIN_CLASSES
from .internals import SYMBOLIC, FakeTensor
from .memory import Memory
from .path import TracePath
from .state import values
from .state.lru_entries import CallArguments, calls_of, same_key
from .state.lru_uses import CacheUse, Varying, fits, is_arithmetic, outline, value_at
from .state.places import Read, Table
from .state.steps import require_identity
from .state.watch import StateWatch


@dataclass(frozen=True)
class CachedTensor:
    """A tensor in a cached function's result, which the next plain call would get again."""

    name: str  # of the function
    number: int  # among the result's tensors
    buffer: Buffer
    made_at: int  # how many events the trace had by then
    site: Site


class CachedCalls:
    """Makes one trace's calls of cached functions. `watching` is that of `Shims`."""

    def __init__(
        self,
        path: TracePath,
        state: StateWatch,
        memory: Memory,
        events: Sequence[Event],
        watching: Callable[[bool], AbstractContextManager[None]],
    ) -> None:
        self._path, self._state, self._watching = path, state, watching
        self._memory, self._events = memory, events
        self.tensors: list[CachedTensor] = []
        self._caches = state.changes.lru_caches
        self._results: list[tuple[Any, object, list[object], Site]] = []  # each with its outline

    def replacement(self, cached: Any) -> Callable[..., Any]:
        """What the user's code is to call in place of `cached`."""

        @functools.wraps(cached)
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(item, SYMBOLIC) for item in trees.leaves((args, kwargs))):
                return self._call_symbolic(cached, (args, kwargs))
            if self._path.symbolic or id(cached) not in self._state.bypassed:
                return cached(*args, **kwargs)
            # A rerun has sizes that no real call had, and must leave the cache as it is.
            with self._watching(False):
                hash((args, *kwargs.values()))  # raises where the cache would
                found = [
                    result for key, result in calls_of(cached) if same_key(key, (args, kwargs))
                ]
            return found[0] if found else cached.__wrapped__(*args, **kwargs)

        vars(call).update(cache_clear=cached.cache_clear, cache_info=cached.cache_info)
        return call

    def replace_held(self, patches: Patches) -> None:
        """Replace the cached functions that the code can reach as attributes or from closures."""
        snapshot = self._state.snapshot
        for cached, _ in snapshot.caches:
            read = snapshot.objects[id(cached)]
            _replace(patches, read, functools.partial(self.replacement, cached))

    def check_results_kept(self) -> None:
        """Refuse code that changes a result, since a plain call would change the cache's entry."""
        for cached, result, before, site in self._results:
            if not fits(result, before):
                message = f"the code changes what this gets from the cache of {cached.__name__}"
                raise refusal(f"{message}; change a copy", site)

    def _call_symbolic(self, cached: Any, arguments: CallArguments) -> Any:
        with self._watching(False):
            self.check_results_kept()  # the cache might give a changed one again
        try:
            with self._caches.uses_dropped():
                result = cached.__wrapped__(*arguments[0], **arguments[1])
        except (TypeError, AssertionError):  # it needs plain numbers, as to define a kernel
            return self._call_plain(cached, arguments)
        except Error:
            raise
        except Exception:
            with self._watching(False):
                if not self._may_have_entry(cached, arguments):
                    raise
            return self._call_plain(cached, arguments)
        with self._watching(False):
            stands = self._stands_for_cache(cached, arguments, result)
        return result if stands else self._call_plain(cached, arguments)

    def _call_plain(self, cached: Any, arguments: CallArguments) -> Any:
        args, kwargs = trees.map_leaves(arguments, self._path.plain)
        return cached(*args, **kwargs)

    def _may_have_entry(self, cached: Any, arguments: CallArguments) -> bool:
        """Whether the cache may give a result where the function itself has raised."""
        if is_arithmetic(cached.__wrapped__) or not self._caches.has(cached):
            return False
        use = CacheUse(cached, trees.map_leaves(arguments, self._lasting), [MISSING])
        return self._state.repeatable or self._meets_other_entry(use)

    def _stands_for_cache(self, cached: Any, arguments: CallArguments, result: object) -> bool:
        """Whether the function's own result is what its cache gives on this path."""
        given, parts = trees.leaves(arguments), [*outline(result)]
        snapshot = self._state.snapshot
        if any(isinstance(x, FakeTensor) for x in values.parts((given, result), snapshot.objects)):
            self._note_tensors(cached, result)
            return True  # `ks.jit` refuses this once a rerun has left a tensor in the cache
        self._state.bypassed.add(id(cached))
        is_fixed = all(map(_is_immutable, (*given, *parts)))
        if (is_fixed and is_arithmetic(cached.__wrapped__)) or not self._caches.has(cached):
            return True
        use = CacheUse(
            cached, trees.map_leaves(arguments, self._lasting), [*map(self._lasting, parts)]
        )
        if self._meets_other_entry(use):
            return False
        if self._state.repeatable and not all(map(self._is_chosen, trees.leaves(use.arguments))):
            return False
        for item in given:
            if read := snapshot.objects.get(id(item)):
                require_identity(snapshot, read)
        self._caches.add_use(use)
        self._caches.note_bypass(use)
        self._results.append((cached, result, parts, user_site()))
        return True

    def _note_tensors(self, cached: Any, result: object) -> None:
        parts = values.parts(result, self._state.snapshot.objects)
        buffers = (self._memory.view(x).buffer for x in parts if isinstance(x, FakeTensor))
        self.tensors += (
            CachedTensor(cached.__name__, number, buffer, len(self._events), user_site())
            for number, buffer in enumerate(buffers)
            if not buffer.source
        )

    def _lasting(self, item: object) -> object:
        kind = PLAIN_CLASSES.get(type(item))
        return Varying(self._path.expr(item), kind) if kind else item

    def _is_chosen(self, item: object) -> bool:
        """Whether a call's sizes and numbers decide the item. They do not decide an address."""
        domain = self._path.domain
        chosen = {*domain.integers(), *domain.of_kind(SymbolKind.FloatScalar)}
        return type(item) is not Varying or item.expr.free_symbols <= chosen

    def _meets_other_entry(self, use: CacheUse) -> bool:
        """Whether this path finds an entry with another result. Each such entry splits the path."""
        path, domain = self._path, self._path.domain
        here = trees.map_leaves(use.arguments, functools.partial(value_at, domain, path.point))
        for arguments, result in calls_of(use.cached):
            # A jitted call asks the cache itself, so only this call's entry matters.
            is_here = same_key(arguments, here)
            if self._state.repeatable and not is_here:
                continue
            meets = self._meeting(use.arguments, arguments)
            if is_here:
                point = path.point
            elif meets is sympy.false or meets.free_symbols & path.floats:
                point = None
            elif point := domain.find([*path.guards, meets]):
                point = {**path.point, **point}
            agrees = point and fits(result, [value_at(domain, point, x) for x in use.result])
            if not agrees and path.decide(meets):
                return True
        return False

    def _meeting(self, ours: CallArguments, theirs: CallArguments) -> Expr:
        """The condition that our arguments equal those of an entry."""
        mine, others = dict(trees.walk(ours)), dict(trees.walk(theirs))
        conditions = [sympy.sympify([*mine] == [*others])]
        for place, item in mine.items():
            other = others.get(place)
            if type(item) is Varying and isinstance(other, int | float):
                if item.kind is bool:
                    conditions.append(item.expr if other else sympy.Not(item.expr))
                else:
                    conditions.append(equal(item.expr, self._path.expr(other + 0)))
            elif trees.children(item) is None:
                conditions.append(sympy.sympify(item in {other}))
        return sympy.And(*conditions)


def is_replacement(value: object) -> bool:
    """Whether this stands for a cached function in some trace."""
    return type(value) is types.FunctionType and value.__globals__ is globals()


def original_of(value: Any) -> Any:
    """The value, or what it stands for if it is a replacement or a method made of one."""
    if type(value) is types.MethodType and is_replacement(value.__func__):
        return types.MethodType(original_of(value.__func__), value.__self__)
    return value.__wrapped__ if is_replacement(value) else value


def _replace(patches: Patches, read: Read, make: Callable[[], Any]) -> None:
    """Put `make()` in the attributes and closure variables that still hold the value of `read`."""
    if read.parent and (kind := type(read.parent.value)) in (staticmethod, classmethod):
        _replace(patches, read.parent, lambda: kind(make()))
    for place, key in read.holders:
        if not place.holds(key, read.value):
            continue
        if isinstance(place, Table):
            owner = place.read.parent if place.read.fetch is Fetch.ClassDict else place.read
            if owner and not place.is_data:
                patches.set(owner.value, key, make())
        elif place.read.fetch is Fetch.Cell:
            patches.enter(place.standing_in(make()))


def _is_immutable(item: object) -> bool:
    return item is tuple or isinstance(item, SYMBOLIC) or values.is_constant(item)
