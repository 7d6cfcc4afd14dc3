"""Puts a finished run's writes back for a while, out of the sight of other threads."""

from collections.abc import Callable, Sequence

from ...support.patching import MISSING, Patches
from . import turns
from .changes import Changes
from .places import Table, Write
from .values import has_other_threads


class Trial:
    """Has `writes` in place until `patches` end, or for good after `keep`.

    It is called off if another thread changes one of their places.
    """

    def __init__(self, patches: Patches, changes: Changes, writes: Sequence[Write]) -> None:
        self.snapshot, self.codes, self._writes = changes.snapshot, changes.codes, writes
        self._placed: list[Write] = []
        self._turns = turns.join(self, has_other_threads())
        patches.on_exit(self._end)
        with self._turns.alone():
            self._place()

    def _place(self) -> None:
        if not all(write.place.holds(write.key, write.old) for write in self._writes):
            self._writes = ()
        for write in self._writes:
            self._placed.append(write)
            write.place.put(write.key, write.new)

    def has_written(self) -> bool:
        return bool(self._placed)

    def lift(self) -> Callable[[], None]:
        while self._placed:
            write = self._placed.pop()
            write.place.put(write.key, write.old)
            if write.new is MISSING and isinstance(write.place, Table):
                write.place.restore_order()
        return self._place

    def keep(self) -> bool:
        """Let the writes stay, and say whether they were still in place."""
        with self._turns.alone():
            stays = bool(self._placed) and all(w.place.holds(w.key, w.new) for w in self._placed)
            if stays:
                self._writes, self._placed = (), []
            return stays

    def _end(self) -> None:
        with self._turns.ending():
            self.lift()
