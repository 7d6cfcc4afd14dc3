"""The variants of one jitted function, and what happens to a call that fits none."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ... import _native, emulation
from ..._native import Leaf
from ...errors import Error, refusal
from ...runtime import callee, internals
from ...runtime.op import Op
from ...runtime.tensors import device_of
from ...support import log
from ...support.patching import LOCK
from .arguments import Arguments, identity


@dataclass(frozen=True)
class Variant:
    op: Op
    callee: _native.Callee
    place: tuple[torch.device, int | None]  # with the emulated architecture
    fixed: frozenset[int]  # leaves that are numbers, and that the op holds as constants
    form: object  # the identity of its keywords and model
    form_text: str
    reads_autocast: bool

    def split(self, call: Arguments) -> tuple[list[Any], list[Any]]:
        """The tensors and scalars that the op takes."""
        scalars = (i for i in call.positions(Leaf.Int, Leaf.Float) if i not in self.fixed)
        return _tensors(call), [call.leaves[i] for i in scalars]

    def objection(self, call: Arguments, place: tuple[torch.device, int | None]) -> str | None:
        if identity((call.keywords, call.fixing(self.fixed))) != self.form:
            return f"it takes ({self.form_text})"
        if place != self.place:
            return f"it runs on {'the emulator' if self.place[1] else self.place[0]}"
        try:
            self.callee.check(*self.split(call))
        except Error as error:
            return str(error).removeprefix(f"{self.op.name}: ")
        return None


def _tensors(call: Arguments) -> list[torch.Tensor]:
    return [call.leaves[i] for i in call.positions(Leaf.Tensor)]


def refuse_gradients(call: Arguments) -> None:
    for i in call.positions(Leaf.Tensor) if torch.is_grad_enabled() else ():
        if call.leaves[i].requires_grad:
            raise refusal(
                f"{call.names[i]} needs a gradient, which a jitted function cannot give. Call it "
                "under torch.no_grad(), or from the forward of a torch.autograd.Function"
            )


class Variants:
    def __init__(self, name: str, limit: int) -> None:
        self.name, self._limit = name, limit
        self.captured: list[Variant] = []
        self.dispatcher = _native.Dispatcher(callee.framework(), refuses_gradients=True)
        self._forms: dict[object, int] = {}
        self._said: set[str] = set()

    def run(self, call: Arguments) -> Any:
        return self.run_with(self.find(call), call)

    def run_with(self, variant: Variant | None, call: Arguments) -> Any:
        if variant is None:
            self._say(f"has its limit of {self._limit} variants, so calls that fit none")
        elif variant.reads_autocast and internals.any_autocast_enabled():
            self._say("asks about autocast, so calls under autocast")
        else:
            return callee.call(variant.callee, *variant.split(call))
        return call.apply(call.function, call.leaves)

    def _say(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            log.note(f"{self.name} {reason} run its Python code")

    def find(self, call: Arguments) -> Variant | None:
        """A variant for the call, captured if need be; None if the limit forbids that."""
        refuse_gradients(call)
        tensors = _tensors(call)
        names = [call.names[i] for i in call.positions(Leaf.Tensor)]
        place = (device_of(names, tensors), emulation.active_arch())
        callee.admit(tensors)
        objections: list[str] = []
        # The second look finds what another thread captured while this one waited.
        if variant := next(self._fitting(call, place, objections), None):
            return variant
        if len(objections) >= self._limit:
            return None
        with LOCK:
            if variant := next(self._fitting(call, place, objections), None):
                return variant
            if len(objections) >= self._limit:
                return None
            for number, objection in enumerate(objections, 1):
                log.detail(f"{self.name}: variant {number} does not fit: {objection}")
            log.detail(f"{self.name}: capturing variant {len(objections) + 1}")
            return self._capture(call, place)

    def _fitting(
        self, call: Arguments, place: tuple[torch.device, int | None], objections: list[str]
    ) -> Iterator[Variant]:
        """Goes on from the variants that have already objected."""
        for variant in self.captured[len(objections) :]:
            if objection := variant.objection(call, place):
                objections.append(objection)
            else:
                yield variant

    def _capture(self, call: Arguments, place: tuple[torch.device, int | None]) -> Variant:
        from .specialise import specialise

        made = specialise(call, self.name, place[0])
        model = call.fixing(made.fixed)
        form = identity((call.keywords, model))
        native = callee.make_callee(
            made.op._native,
            place[0],
            made.versioned,
            made.reads_autocast,
            made.gradient_flags,
            made.same_objects,
            made.new_views,
        )
        variant = Variant(
            made.op, native, place, made.fixed, form, call.text(model), made.reads_autocast
        )
        # A call that no op can take, such as one that breaks a kernel's assumption, keeps nothing.
        if objection := variant.objection(call, place):
            raise refusal(f"{self.name}: {objection}")
        if form not in self._forms:
            self._forms[form] = self.dispatcher.add_form(model, call.keywords)
        self.dispatcher.add_callee(self._forms[form], native)
        self.captured.append(variant)
        return variant
