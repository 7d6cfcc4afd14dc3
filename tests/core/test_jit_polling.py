"""State that a guard polls as words of memory, since Python reports no change to it."""

import pytest
import torch

import kernship as ks


class Slotted:
    __slots__ = ("other", "value")

    def __init__(self, value):
        self.other = self.value = value


def empty_set():
    members = set()
    return lambda: len(members), lambda: members.add(1)


def set_that_swaps_a_member():
    members = {1, 2}
    return lambda: sum(members), lambda: (members.remove(2), members.add(10))


def set_that_moves_its_members():
    members = {1, 2}

    def change():
        members.update(range(100))
        members.difference_update(range(98))

    return lambda: sum(members), change


def name_of_a_function():
    def named(): ...

    named.__qualname__ = named.__name__
    return lambda: len(named.__name__), lambda: setattr(named, "__name__", "a")


def name_of_a_class():
    named = type("Named", (), {})
    return lambda: len(named.__name__), lambda: setattr(named, "__name__", "a")


def second_of_two_equal_slots():
    owner = Slotted(2)
    return lambda: owner.value, lambda: setattr(owner, "value", 3)


def list_that_moves_its_items():
    items = [Slotted(2)]

    def change():
        items.extend([None] * 100)
        items[0] = Slotted(3)
        del items[1:]

    return lambda: items[0].value, change


def object_that_may_take_the_address_of_another():
    items = [Slotted(2)]

    def change():
        items[0] = None
        items[0] = Slotted(3)

    return lambda: items[0].value, change


@pytest.mark.parametrize(
    "case",
    [
        empty_set,
        set_that_swaps_a_member,
        set_that_moves_its_members,
        name_of_a_function,
        name_of_a_class,
        second_of_two_equal_slots,
        list_that_moves_its_items,
        object_that_may_take_the_address_of_another,
    ],
)
def test_a_change_is_seen(emulated, case):
    read, change = case()
    fast, x = ks.jit(lambda x: (x, read()), strict=True), torch.ones(1)
    before = read()
    assert [fast(x)[1] for _ in range(2)] == [before] * 2
    change()
    assert fast(x)[1] == read() != before
