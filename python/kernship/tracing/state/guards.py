"""Turns what a trace read into a guard that runs in C++."""

import builtins
import contextvars
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import _native
from ..._native import Check, Fetch
from ...runtime.internals import cpp_address
from .code import facts_of
from .internals import MODE_COUNTS, computed_settings
from .lru_entries import entries_test
from .places import Read
from .steps import attribute, identity_step
from .values import hashed_by_address, is_constant, is_plain_tuple, tuples_in
from .watch import StateWatch

SHARED_CONTAINER = "a list or dict among the arguments is also reached in another way"
_DESCRIPTION = attribute("shape", "dtype", "device", "requires_grad")


@dataclass(frozen=True)
class TensorUses:
    """What a trace did with the tensors that are not its arguments."""

    described: Sequence[torch.Tensor] = ()  # the guard has to check their shapes and the like
    held: Sequence[torch.Tensor] = ()  # by the op, which checks their layouts itself
    flagged: Sequence[torch.Tensor] = ()  # the code depends on whether they require gradients
    updated: Sequence[torch.Tensor] = ()  # and on whether these are inference tensors
    returned: Sequence[object] = ()  # the result has these very objects, tensors or not


class StateGuard:
    """Checks that the Python state which a trace read is as it was. It keeps no tensor alive.

    It also finds the objects that are now in the places of `uses.held` and `uses.returned`.

    `tensors` are the call's own, and `absent` pairs their positions with attributes that they were
    found to lack. `has_containers` says that there are lists or dicts among the arguments.
    With `pins_tuples`, an equal tuple cannot take the place of another.
    """

    def __init__(
        self,
        watch: StateWatch,
        tensors: Sequence[torch.Tensor],
        uses: TensorUses,
        absent: Iterable[tuple[int, str]],
        has_containers: bool,
        pins_tuples: bool,
    ) -> None:
        absences = [*_absence_checks(absent), *_identity_checks(watch, len(tensors))]
        known = watch.snapshot.objects
        # Nothing else refers to a tensor that the code makes from Python's data.
        own = {
            id(x): _checking(None, Fetch.Held, x, "", Check.Present, None)
            for x in uses.held
            if id(x) not in known
        }
        wanted = [known.get(id(x)) or own[id(x)] for x in (*uses.held, *uses.returned)]
        reads = [
            *watch.snapshot.reads,
            *own.values(),
            *_key_checks(watch),
            *_cache_checks(watch),
            *_address_checks(watch),
            *(_tuple_checks(watch) if pins_tuples else ()),
            *_tensor_checks(watch, uses),
            *absences,
            *_config_checks(watch),
            *_setting_checks(watch),
        ]
        steps = _steps(reads, 0, watch.snapshot.keys)
        # The trace had copies of the arguments' lists and dicts, which nothing else refers to.
        stores = any(facts_of(code).stores for code in watch.changes.codes)
        apart = has_containers and (stores or watch.snapshot.compares_identity)
        position = {read: i for i, read in enumerate(reads)}
        self._parts = steps, [*map(type, tensors)], apart, [position[read] for read in wanted]
        self.finds_objects, self._held = bool(wanted), [r.label for r in wanted[: len(uses.held)]]
        self.native = _native.Guard(*self._parts)
        # What the trace may have read, for torch.compile: objects by their ids, and names.
        self.objects = frozenset(id(read.value) for read in watch.snapshot.reads)
        keys = (read.key for read in reads if type(read.key) is str)
        self.names, self.asks_tensors = watch.snapshot.names.union(keys), bool(absences)
        self._labels = [*(read.label for read in reads), "the class of a tensor"]
        # Names count too, since a guard also checks that no attribute of such a name has appeared.
        self._outline = (
            [(read.fetch, read.check) for read in reads],
            [step[0] for step in steps],
            self._labels,
            self._parts[2:],
            [*own],
            frozenset(watch.snapshot.names),
            frozenset(watch.snapshot.user_names),
        )

    def objection(self, arguments: Sequence[Any], tensors: Sequence[Any]) -> str | None:
        """What has changed, or None if the guard holds for a call with these arguments."""
        found = self.find(arguments, tensors)
        return found if isinstance(found, str) else None

    def find(self, arguments: Sequence[Any], tensors: Sequence[Any]) -> list[Any] | str:
        """The held tensors and then the returned objects for this call; or what has changed."""
        failed, found = self.native.check(arguments, tensors)
        if failed == len(self._labels):
            return SHARED_CONTAINER
        return found if failed < 0 else f"{self._labels[failed] or 'a global'} has changed"

    def held_among(self, found: Sequence[Any]) -> Iterator[tuple[str, torch.Tensor]]:
        """The held tensors in a result of `find`, each as the user would name it."""
        return zip(self._held, found, strict=False)

    def extended(self, reads: Iterable[Read]) -> _native.Guard:
        """A guard like `native`, with further steps at its end."""
        steps, classes, apart, wanted = self._parts
        return _native.Guard(steps + _steps([*reads], len(steps)), classes, apart, wanted)

    def reads_like(self, other: "StateGuard") -> bool:
        """Whether both read the same places. If both hold now, either can then stand for both."""
        return self._outline == other._outline


def _steps(reads: Sequence[Read], start: int, keys: Container[int] = ()) -> list[tuple[Any, ...]]:
    """The reads as `_native.Guard` takes them, numbered from `start`.

    They do not keep alive the keys of dicts and members of sets whose ids are in `keys`.
    """

    def weak_if_key(value: Any) -> Any:
        return _weakened(value) if id(value) in keys else value

    def key(read: Read) -> Any:
        is_entry = read.fetch is Fetch.Item and read.check is not Check.Absent
        return weak_if_key(read.key) if is_entry else read.key

    def expected(read: Read) -> Any:
        is_probe = read.check is Check.Is and read.fetch in (Fetch.Call, Fetch.Members)
        if read.check is Check.Keys or (is_probe and type(read.expected) is tuple):
            return tuple(map(weak_if_key, read.expected))
        return position[read.expected] if read.check is Check.IsStep else read.expected

    position = {read: i for i, read in enumerate(reads, start)}
    return [
        (
            position[read.parent] if read.parent else -1,
            read.fetch,
            key(read),
            read.check,
            expected(read),
            read.polled,
            read.distinct,
        )
        for read in reads
    ]


def _weakened(value: Any) -> Any:
    """A guard's constant that equals `value`, and keeps as little of it alive as can be."""
    if is_constant(value):
        return value
    if is_plain_tuple(value):
        return tuple.__new__(type(value), map(_weakened, value))
    try:
        return _native.WeakConstant(weakref.ref(value))
    except TypeError:
        return value


def _checking(
    parent: Read | None, fetch: Fetch, key: Any, label: str, check: Check, expected: Any
) -> Read:
    polled = fetch in (Fetch.Call, Fetch.Tensor)
    return Read(parent, fetch, key, None, label, check, expected, polled)


def _key_checks(watch: StateWatch) -> Iterator[Read]:
    """That no key has appeared which the code would now find."""
    snapshot = watch.snapshot
    frozen = {id(names): frozenset(names) for names in (snapshot.names, snapshot.user_names)}
    for table in snapshot.tables.values():
        label = f"the set of {'keys' if table.is_data else 'attributes'} of {table.read.label}"
        if table.whole:
            yield _checking(table.read, Fetch.Self, None, label, Check.Keys, tuple(table.before))
        elif table.names is not None:
            expected = frozen[id(table.names)], len(table.names & table.before.keys())
            yield _checking(table.read, Fetch.Self, None, label, Check.Count, expected)


def _cache_checks(watch: StateWatch) -> Iterator[Read]:
    """That the code would find the same entries in its lru_caches."""
    for cached, entries in watch.snapshot.caches:
        # An equal copy of an object that is hashed by its address would miss the cache.
        for part in hashed_by_address([key for key, _ in entries]):
            if read := watch.snapshot.objects.get(id(part)):
                yield identity_step(read)
        # A bounded cache reuses its links, so the same link may come to hold another result.
        if entries and cached.cache_info().maxsize:
            label, test = (
                f"the cache of {watch.snapshot.objects[id(cached)].label}",
                entries_test(cached, entries),
            )
            yield _checking(None, Fetch.Held, entries, label, Check.Present, None)
            # It need not be polled, since a new result comes with a change to the cache's dict.
            yield Read(None, Fetch.Call, test, None, label, Check.Equal, True)


def _address_checks(watch: StateWatch) -> Iterator[Read]:
    """That objects are the very same, if the state holds `id` or `hash`, as in `key=id`.

    Native code may call those unseen. Lists and dicts are left out, which a step would keep alive.
    """
    ways = (r for r in watch.snapshot.reads if (r.value is id or r.value is hash) and not r.library)
    if any(way.parent and way.parent.value is not vars(builtins) for way in ways):
        steps = (identity_step(r) for r in watch.snapshot.objects.values() if r.distinct)
        yield from (step for step in steps if step.check is Check.IsWeak)


def _tuple_checks(watch: StateWatch) -> Iterator[Read]:
    """That each tuple is at its old address, so that `is` between any two gives the same."""
    for read in watch.snapshot.reads:
        if read.library or read.fetch is Fetch.Self:
            continue
        value, label, kind = read.value, read.label, type(read.value)
        polled = read.polled or not issubclass(kind, tuple | dict)
        # A getter may make a new tuple each time, but a context variable's does not.
        is_kept = read.fetch is not Fetch.Call or read.key is contextvars.ContextVar.get
        if issubclass(kind, tuple) and is_kept:
            yield Read(read, Fetch.Call, id, None, label, Check.Equal, id(value), polled)
        if inner := tuples_in(value):
            yield Read(read, Fetch.Call, tuples_in, None, label, Check.Equal, inner, polled)


def _tensor_checks(watch: StateWatch, uses: TensorUses) -> Iterator[Read]:
    def reads_of(tensors: Iterable[torch.Tensor]) -> Iterator[Read]:
        return filter(None, (watch.snapshot.objects.get(id(tensor)) for tensor in tensors))

    def same(read: Read, ask: Callable[[Any], Any], polled: bool = True) -> Read:
        return Read(read, Fetch.Call, ask, None, read.label, Check.Equal, ask(read.value), polled)

    for read in reads_of(uses.described):
        yield from (same(read, _DESCRIPTION), same(read, torch.Tensor.stride))
    for read in reads_of(uses.flagged):
        yield same(read, attribute("requires_grad"))
    for read in reads_of(uses.updated):
        yield same(read, torch.Tensor.is_inference, polled=False)
    # torch.utils.swap_tensors gives an object another class and other attributes.
    for read in reads_of(uses.held):
        yield Read(read, Fetch.Class, None, None, read.label, Check.Is, type(read.value), True)
        for table in watch.snapshot.attributes.get(id(read.value), ()):
            table.read.polled |= bool(table.followed)


def _absence_checks(absent: Iterable[tuple[int, str]]) -> Iterator[Read]:
    for position, name in absent:
        label = f"an argument's attribute {name}"
        yield (tensor := _checking(None, Fetch.Tensor, position, label, Check.Present, None))
        yield _checking(tensor, Fetch.Call, attribute(name), label, Check.Absent, None)


def _identity_checks(watch: StateWatch, count: int) -> Iterator[Read]:
    """That none of a call's `count` tensors is one that the code may compare it with."""
    label = "which object an argument is"
    for position in range(count if watch.snapshot.identified_tensors() else 0):
        yield _checking(None, Fetch.Tensor, position, label, Check.Other, None)


def _config_checks(watch: StateWatch) -> Iterator[Read]:
    """That the frameworks' objects which compute their settings on demand give the same."""
    for read in watch.snapshot.objects.values():
        for name in sorted(watch.snapshot.user_names & computed_settings(read.value)):
            if is_constant(value := getattr(read.value, name)):
                label = f"{read.label}.{name}"
                yield _checking(read, Fetch.Call, attribute(name), label, Check.Equal, value)


def _setting_checks(watch: StateWatch) -> Iterator[Read]:
    for label, getter in watch.settings.getters.values():
        try:
            value = getter()
        except TypeError:  # it takes arguments, so it is no setting
            continue
        except RuntimeError:  # it refuses to answer in this state
            yield _checking(None, Fetch.Call, getter, label, Check.Absent, None)
            continue
        address = next((cpp_address(name) for f, name in MODE_COUNTS.items() if f is getter), 0)
        if address:
            yield Read(None, Fetch.Direct, address, None, label, Check.Equal, value, polled=True)
        elif is_constant(value):
            yield _checking(None, Fetch.Call, getter, label, Check.Equal, value)
