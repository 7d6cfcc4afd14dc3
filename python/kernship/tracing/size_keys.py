"""Lets the user's code hash a symbolic size, as for a dict's key, by fixing its value."""

import sys
from typing import Any

import torch

from ..errors import is_user_file
from ..support.patching import Patches


class _FormerKey(torch.SymInt):
    """A size that was hashed in a trace which is over.

    It must keep its hash: without one, an OrderedDict could not even list its keys for the undo.
    """

    known_hash: int

    def __hash__(self) -> int:
        return self.known_hash


def allow(patches: Patches) -> None:
    """Once the user's code has hashed a size, any code may hash that very object, for good."""
    original = torch.SymInt.__hash__
    hashed: dict[int, tuple[Any, int]] = {}  # each size and its hash, by its id

    def size_hash(number: Any) -> int:
        if id(number) not in hashed:
            if not is_user_file(sys._getframe(1).f_code.co_filename):
                return original(number)
            hashed[id(number)] = number, hash(int(number))
        return hashed[id(number)][1]

    def keep_hashes() -> None:
        for number, known_hash in hashed.values():
            number.known_hash, number.__class__ = known_hash, _FormerKey

    patches.set(torch.SymInt, "__hash__", size_hash)
    patches.on_exit(keep_hashes)
