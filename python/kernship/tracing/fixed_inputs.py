"""Finds the sizes and numbers that the one path of a jitted call leaves no room to vary."""

from collections.abc import Sequence

from .._native import SymbolKind
from ..symbolic.functions import ZERO, equal
from .observer import NotDynamicError, Observer
from .path import Guard
from .signature import Signature

# A trace that will be repeated anyway goes on for up to this many calls, which may fix further
# inputs. That is a few layers of a model.
STEPS_PER_CHECK = 256


def check_inputs_vary(signature: Signature, guards: Sequence[Guard]) -> None:
    """Raise for the floats that a branch tests, and the integers that may have only one value.

    Constants cost the solver nothing, and strides computed from them can be recognised as multiples
    of 16.
    """
    domain = signature.domain
    asked = {s: g.site for g in reversed(guards) for s in g.condition.free_symbols}
    floats = domain.of_kind(SymbolKind.FloatScalar)
    on_integers = [g.condition for g in guards if g.condition.free_symbols.isdisjoint(floats)]
    constant = {
        name: asked[s]
        for s, name in signature.optional.items()
        if s in asked
        and (s in floats or domain.proves(equal(s, ZERO + signature.example[s]), on_integers))
    }
    if constant:
        raise NotDynamicError(constant)


class FixedInputFinder(Observer):
    """Ends a long trace once `check_inputs_vary` would reject it."""

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self._signature, self._guards = signature, list[Guard]()

    def _begin(self) -> None:
        super()._begin()
        self._guards.clear()

    def guarded(self, guard: Guard) -> None:
        self._guards.append(guard)

    def stepped(self) -> None:
        self._steps += 1
        if self._steps % STEPS_PER_CHECK == 0:
            with self._stopping():
                check_inputs_vary(self._signature, self._guards)
