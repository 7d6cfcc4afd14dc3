"""Judges what one run of the user's code wrote to Python state."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from .._native import Fetch
from ..errors import Site, refusal
from ..support import trees
from ..support.patching import MISSING
from .cached_calls import is_replacement, original_of
from .memory import Constants, Memory
from .state.changes import is_module_state
from .state.errors import SideEffectError
from .state.places import Write
from .state.values import parts
from .state.watch import StateWatch


def lasting(state: StateWatch, memory: Memory, constants: Constants, site: Site) -> list[Write]:
    """The run's writes that would make a difference in eager.

    `self.total += x` updates a tensor in place and assigns it back, which makes none.
    """
    if outdated := state.changes.kernels.outdated:
        raise refusal(
            f"{outdated.label} holds a kernel that this would now compile differently, and an "
            "eager call would use the old one; add what has changed to the key, or clear the cache",
            outdated.site or site,
        )
    for table in state.changes.reordered:
        # Only code that goes through a dict can tell its order.
        if state.repeatable or (table.whole and table.is_data):
            advice = "" if state.repeatable else ", which a call of the export would not do"
            moved_at = next(reversed(table.own.values()), None) or site
            raise refusal(
                f"this reorders {table.read.label}{advice}", moved_at, kind=SideEffectError
            )
    read, writes = {id(tensor) for tensor in constants.tensors}, []
    for write in state.writes:
        if not (isinstance(write.old, torch.Tensor) and id(write.old) in read):
            writes.append(dataclasses.replace(write, new=original_of(write.new)))
        elif write.new is not memory.own(write.old):
            name = write.label.removeprefix("self.")
            raise refusal(
                f"the call reads {name} and replaces it, so the next call would differ; "
                f"update it in place instead, as in {name}.copy_(...)",
                write.site or site,
                kind=SideEffectError,
            )
    return [write for write in writes if not _is_exports_argument(write, state)]


def _is_exports_argument(write: Write, state: StateWatch) -> bool:
    return write.place.read.argument and not state.repeatable


def may_stay(writes: Sequence[Write], state: StateWatch) -> bool:
    """Whether the writes could be left in place. An export leaves the model itself as it was."""
    if state.changes.covered or any(map(state.changes.holds_traced, writes)):
        return False
    stored = parts([write.new for write in writes], state.snapshot.objects, frameworks=False)
    if any(map(is_replacement, stored)):
        return False
    return state.repeatable or not any(map(is_module_state, writes))


def refuse_any(writes: Sequence[Write], state: StateWatch, site: Site) -> None:
    """A jitted call runs no Python, so it could not repeat any change."""
    for write in (*writes, *state.settings.writes):
        raise refusal(f"this changes {write.label}", write.site or site, kind=SideEffectError)
    for write in state.changes.lru_caches.writes:
        if any(isinstance(part, torch.Tensor) for part in parts(write.new)):
            raise refusal(f"this keeps a tensor in {write.label}", write.site, kind=SideEffectError)
        raise refusal(f"this keeps a size in {write.label}", write.site)  # plain sizes will do
    if objection := state.changes.lru_caches.objection:
        raise refusal(objection, site, kind=SideEffectError)


def add_arguments(state: StateWatch, names: Iterable[str], arguments: Sequence[Any]) -> None:
    """Watch the lists and dicts that an export's function is given."""
    for position, (name, value) in enumerate(zip(names, arguments, strict=False)):
        if trees.children(value) is not None:
            state.snapshot.reach(None, Fetch.Argument, position, value, name)
    state.snapshot.finish()


def argument_edits(state: StateWatch, result: Any, site: Site) -> list[Write]:
    """The call's removals from its lists and dicts, and its additions to those that it returns.

    Any other change is refused, since the caller would not find the new value.
    """
    returned = {id(node) for _, node in trees.walk(result)}
    edits = [write for write in state.changes.writes() if _is_exports_argument(write, state)]
    for write in edits:
        container = write.place.read.value
        if isinstance(container, list):
            only_removes = {*map(id, write.new)} < {*map(id, write.old)}
            only_adds = [*map(id, write.new[: len(write.old)])] == [*map(id, write.old)]
        else:
            only_removes, only_adds = write.new is MISSING, write.old is MISSING
        if not (only_removes or (only_adds and id(container) in returned)):
            raise refusal(
                f"this changes the argument {write.label}, which a call of the export would not "
                "do; return a new container, or update a tensor in place",
                write.site or site,
            )
    return edits


def keyed_by_text(symbolic: Sequence[Write], plain: Sequence[Write]) -> set[Hashable]:
    """The dicts in which a run with plain sizes wrote under other strings than a symbolic one."""

    def texts(writes: Sequence[Write]) -> set[tuple[Hashable, str]]:
        keys = ((w.place.identity, part) for w in writes for part in trees.leaves(w.key))
        return {(table, part) for table, part in keys if type(part) is str}

    ours, theirs = texts(symbolic), texts(plain)
    return {table for table, _ in ours - theirs} & {table for table, _ in theirs - ours}
