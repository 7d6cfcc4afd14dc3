"""The kinds of step that a snapshot adds for an object, whatever its class is."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from ..._native import Check, Fetch
from .places import Contents, Holder, Read
from .snapshot import Snapshot

attribute = functools.cache(operator.attrgetter)


def pin(read: Read) -> None:
    """Require this very object, without keeping it alive if that can be helped."""
    read.check, read.expected = identity_check(read.value)


def identity_check(value: object) -> tuple[Check, Any]:
    try:
        return Check.IsWeak, weakref.ref(value)
    except TypeError:
        return Check.Is, value


def add_part(snapshot: Snapshot, read: Read, name: str, label: str | None = None) -> Read:
    """Add an attribute that cannot be assigned."""
    value = getattr(read.value, name)
    label = read.label if label is None else label
    return snapshot.reach(read, Fetch.Call, attribute(name), value, label, is_unsteady(read))


def is_unsteady(read: Read) -> bool:
    """Whether a new object could take this one's address without the guard noticing."""
    return read.polled and read.check is Check.Type and read.fetch is not Fetch.Weak


def add_probe(
    snapshot: Snapshot,
    read: Read,
    ask: Callable[[Any], Any],
    check: Check,
    fetch: Fetch = Fetch.Call,
) -> None:
    """Have every call check that `ask` gives the same for the object as it does now."""
    probe = snapshot.add(read, fetch, ask, None, read.label)
    probe.check, probe.expected, probe.polled = check, ask(read.value), True


def add_variable(
    snapshot: Snapshot,
    read: Read,
    fetch: Fetch,
    key: Any,
    get: Callable[[Any], Any],
    put: Callable[[Any, Any], object],
    name: str | None = None,
) -> None:
    """Add a value that can be assigned at any time without anyone hearing of it."""
    owner, label = read.value, f"{read.label}.{name}" if name else read.label
    by_name = name or (read.label if fetch is Fetch.Cell else None)
    held = snapshot.reach(read, fetch, key, get(owner), label, polled=True, name=by_name)
    variable = Holder(held, (id(owner), name), lambda: get(owner), lambda new: put(owner, new))
    snapshot.variables[variable.identity] = variable
    snapshot.held_by(held.value, variable, None)


def add_contents(
    snapshot: Snapshot, read: Read, get: Callable[[], Any], put: Callable[[Any], object]
) -> None:
    snapshot.variables[id(read.value)] = Contents(read, id(read.value), get, put)


def identity_step(read: Read) -> Read:
    """A further step which checks that `read` gives this very object."""
    check, expected = identity_check(read.value)
    return dataclasses.replace(
        read,
        parent=read,
        fetch=Fetch.Self,
        key=None,
        check=check,
        expected=expected,
        distinct=False,
        holders=[],
    )


def require_identity(snapshot: Snapshot, read: Read) -> None:
    """An equal copy of this object will not do, since the code depends on which object it is."""
    snapshot.reads.append(identity_step(read))
