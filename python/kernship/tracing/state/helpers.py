"""Tells the threads that a run's writes must be kept from, and those that work for the run."""

import dis
import functools
import itertools
import types
from collections.abc import Sequence

from ...errors import is_user_file
from ...support import interrupts
from .libraries import walks_objects
from .snapshot import Snapshot

_ACCESSORS = ("__getattr__", "__setattr__")


def is_outsider(
    frame: types.FrameType, snapshot: Snapshot, codes: Sequence[types.CodeType]
) -> bool:
    """Whether this thread, in `frame`, may use the state for ends of its own.

    It does not if the run, whose functions are `codes`, may have handed it the work that it does.
    """
    if not is_user_file(frame.f_code.co_filename):
        if _is_method(frame, snapshot):
            return True
        # Any layer gets and sets its own attributes, so that says nothing about the run's objects.
        if frame.f_code.co_name in _ACCESSORS or not walks_objects(frame.f_code):
            return False
    ran = {*map(id, codes)}
    made = {id(constant) for code in codes for constant in code.co_consts}
    passed = set[str]().union(*map(_passed_on, codes))
    for outer in interrupts.outwards(frame):
        code = outer.f_code
        if id(code) in ran:
            return True
        is_named = code.co_name in passed and is_user_file(code.co_filename)
        is_reached = (is_named or code.co_name == "<lambda>") and snapshot.knows(code)
        if id(code) in made or is_reached or (is_named and _is_method(outer, snapshot)):
            return False
    return True


def _is_method(frame: types.FrameType, snapshot: Snapshot) -> bool:
    return id(frame.f_locals.get("self")) in snapshot.objects


@functools.lru_cache(maxsize=8192)
def _passed_on(code: types.CodeType) -> frozenset[str]:
    """The variables and attributes that the code loads for something else than calling them."""
    return frozenset(
        op.argval
        for before, op in itertools.pairwise(dis.get_instructions(code))
        if (op.opname in ("LOAD_ATTR", "LOAD_GLOBAL") and not (op.arg or 0) & 1)
        or (op.opname == "LOAD_DEREF" and before.opname != "PUSH_NULL")
    )
