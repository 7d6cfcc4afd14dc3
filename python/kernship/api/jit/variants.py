"""The variants of one jitted function, and what happens to a call that fits none."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ... import _native
from ..._native import Leaf
from ...errors import Error, GuardError, refusal
from ...runtime import callee, internals
from ...runtime.op import Op
from ...runtime.tensors import device_of
from ...support import log
from ...support.patching import LOCK
from .arguments import Arguments


@dataclass(frozen=True)
class JitVariant:
    """One captured op of a jitted function, with a description of the calls that it serves.

    A call fits if it has the variant's form (its keywords, nesting and constants), and if its
    tensors and numbers pass the op's guards.
    """

    op: Op
    callee: _native.Callee
    device: torch.device
    kinds: list[Leaf]  # the kind of each of `Arguments.leaves`
    fixed: frozenset[int]  # positions in `Arguments.leaves` of numbers that the op holds constant
    form: int  # the dispatcher's index for the form
    form_text: str
    reads_autocast: bool

    def split(self, call: Arguments) -> tuple[list[Any], list[Any]]:
        return _split(call, self.fixed)


def _split(call: Arguments, fixed: frozenset[int]) -> tuple[list[Any], list[Any]]:
    """The call's tensors, and those of its numbers that the op takes as run-time scalars."""
    scalars = (i for i in call.positions(Leaf.Int, Leaf.Float) if i not in fixed)
    return _tensors(call), [call.leaves[i] for i in scalars]


def _failed_guard(op: Op, native: _native.Callee, tensors: Any, scalars: Any) -> str | None:
    """Why the native callee would refuse these arguments, or None if it accepts them."""
    try:
        native.check(tensors, scalars)
    except Error as error:
        return str(error).removeprefix(f"{op.name}: ")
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
    """The variants of one jitted function, and the native dispatcher that chooses among them."""

    def __init__(self, name: str, limit: int) -> None:
        self.name, self._limit = name, limit
        self.captured: list[JitVariant] = []
        self.dispatcher = _native.Dispatcher(callee.framework(), refuses_gradients=True)
        self._said: set[str] = set()

    def run(self, call: Arguments) -> Any:
        return self.run_with(self.find(call), call)

    def run_with(self, variant: JitVariant | None, call: Arguments) -> Any:
        """Run the call with `variant`, or with the Python function if no variant can be used."""
        if variant is None:
            self._say(f"has its limit of {self._limit} variants, so calls that fit none")
        elif variant.reads_autocast and internals.any_autocast_enabled():
            self._say("depends on autocast, so calls under autocast")
        else:
            return callee.call(variant.callee, *variant.split(call))
        return call.apply(call.function, call.leaves)

    def _say(self, reason: str) -> None:
        """Log, once for each reason, that calls fall back to the Python function."""
        if reason not in self._said:
            self._said.add(reason)
            log.note(f"{self.name} {reason} run its Python code")

    def find(self, call: Arguments) -> JitVariant | None:
        """A variant for the call, captured if need be; None if the limit forbids that."""
        refuse_gradients(call)
        tensors = _tensors(call)
        names = [call.names[i] for i in call.positions(Leaf.Tensor)]
        device = device_of(names, tensors)
        callee.admit(tensors)
        objections: list[str] = []
        # Look once without the lock and again with it, since another thread may capture a fitting
        # variant while this thread waits.
        if variant := next(self._fitting(call, objections), None):
            return variant
        if len(objections) >= self._limit:
            return None
        with LOCK:
            if variant := next(self._fitting(call, objections), None):
                return variant
            if len(objections) >= self._limit:
                return None
            for number, objection in enumerate(objections, 1):
                log.detail(f"{self.name}: variant {number} does not fit: {objection}")
            log.detail(f"{self.name}: capturing variant {len(objections) + 1}")
            return self._capture(call, device)

    def _fitting(self, call: Arguments, objections: list[str]) -> Iterator[JitVariant]:
        """Yield the variants that fit the call, and add to `objections` why each other does not.

        The search starts after the variants that already have an entry in `objections`.
        """
        for variant in self.captured[len(objections) :]:
            if not self._has_form(variant, call):
                objections.append(f"it takes ({variant.form_text})")
            elif objection := _failed_guard(variant.op, variant.callee, *variant.split(call)):
                objections.append(objection)
            else:
                yield variant

    def _has_form(self, variant: JitVariant, call: Arguments) -> bool:
        # Compare the kinds too: `Arguments` treats a huge integer as a constant, whereas the
        # dispatcher would take it for a leaf.
        return call.kinds == variant.kinds and self.dispatcher.has_form(
            variant.form, call.filled(call.leaves), call.keywords
        )

    def _capture(self, call: Arguments, device: torch.device) -> JitVariant:
        from .specialise import specialise

        made = specialise(call, self.name, device)
        native = callee.make_callee(
            made.op._native,
            device,
            made.versioned,
            made.reads_autocast,
            made.gradient_flags,
            made.same_objects,
        )
        # The new op may refuse the very call that it was captured for, for example one that breaks
        # a kernel's assumption. Raise without keeping the variant.
        if objection := _failed_guard(made.op, native, *_split(call, made.fixed)):
            raise refusal(f"{self.name}: {objection}", kind=GuardError)
        pattern = call.fixing(made.fixed)
        alike = (v.form for v in self.captured if v.fixed == made.fixed and self._has_form(v, call))
        if (form := next(alike, None)) is None:
            form = self.dispatcher.add_form(pattern, call.keywords)
        self.dispatcher.add_callee(form, native)
        variant = JitVariant(
            made.op,
            native,
            device,
            call.kinds,
            made.fixed,
            form,
            call.text(pattern),
            made.reads_autocast,
        )
        self.captured.append(variant)
        return variant
