"""Integer arithmetic on addresses. An op holds only a tensor plus an offset."""

from typing import Any

import torch

from ...errors import refusal
from .memory import Location, MemorySlot, Shifted

_ADDRESS_BITS = 57
_NUMBER = int | torch.SymInt


def is_number(value: object) -> bool:
    return isinstance(value, int | torch.SymInt | torch.SymBool)


def binary(name: str, a: Any, b: Any, must_be_aligned: bool) -> Any:
    """With `must_be_aligned`, a test of the low bits is a check that would raise, not a choice."""
    if is_number(a) and name in ("add", "and", "or"):
        a, b = b, a
    if isinstance(a, Location | MemorySlot) and isinstance(b, _NUMBER) and name in ("add", "sub"):
        return a.moved(b if name == "add" else -b)
    if (
        isinstance(a, Location)
        and isinstance(b, Location)
        and name == "sub"
        and a.tensor is b.tensor
    ):
        return a.offset - b.offset
    if isinstance(a, Location | Shifted) and isinstance(b, int):
        place, dropped = (a.place, a.bits) if isinstance(a, Shifted) else (a, 0)
        power = b.bit_length() - 1 if b > 0 and b.bit_count() == 1 else None
        if name == "and" and (~b << dropped) % 2**_ADDRESS_BITS == 0:
            return a
        if name == "shl" and b == dropped:
            return place
        if not dropped:
            if (count := {"udiv": power, "lshr": b}.get(name)) is not None and 0 < count <= 8:
                place.assume_aligned(2**count)
                return Shifted(place, count)
            if name == "and" and b < 0 and 256 % -b == 0:
                return place.moved(-remainder(place, -b))
            multiple = {"and": b + 1, "urem": b, "srem": b}.get(name, 0)
            if multiple > 0 and 256 % multiple == 0:
                if not must_be_aligned:
                    return remainder(place, multiple)
                place.assume_aligned(multiple)
                return 0
    raise refusal(
        f"the host function's {name} of an address cannot be exported; an op can only add to a "
        "tensor's address, align it, or test its alignment"
    )


def remainder(place: Location, multiple: int) -> Any:
    return (place.tensor.data_ptr() + place.offset) % multiple


def compare(predicate: str, a: Any, b: Any) -> bool:
    if predicate in ("eq", "ne") and any(isinstance(x, int) and x == 0 for x in (a, b)):
        return predicate == "ne"
    raise refusal("the host function compares addresses, which are not known until the op runs")
