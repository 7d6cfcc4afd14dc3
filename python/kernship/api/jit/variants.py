"""The variants of one jitted function, and what happens to a call that fits none."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import _native
from ..._native import Leaf
from ...errors import Error, GuardError, UserCodeError, refusal, site_of, summary
from ...runtime import callee, internals
from ...runtime.op import Op
from ...runtime.tensors import device_of
from ...support import log
from ...support.cycles import collecting_cycles
from ...support.patching import LOCK
from ...tracing.images import ImageSizes
from ...tracing.real_call import RealCall
from ...tracing.state.errors import SideEffectError, StateError
from ...tracing.state.guards import StateGuard
from .arguments import Arguments
from .cache_uses import CacheUses
from .declined import Declined
from .gradients import refuse_flagged, refuse_gradients

# After so many variants in a row whose Python state never came back, captures become rare.
_MAX_UNUSED = 8


@dataclass(frozen=True)
class JitVariant:
    """One captured op of a jitted function, with a description of the calls that it serves.

    A call fits if it has the variant's form (its keywords, nesting and constants), if the Python
    state is as it was, and if its tensors and numbers pass the op's guards.
    """

    op: Op
    callee: _native.Callee
    device: torch.device
    kinds: list[Leaf]  # the kind of each of `Arguments.leaves`
    numpy_classes: dict[int, type]  # as in `Arguments`
    fixed: frozenset[int]  # positions in `Arguments.leaves` of numbers that the op holds constant
    form: int  # the dispatcher's index for the form
    form_text: str
    reads_autocast: bool
    guard: StateGuard
    native_guard: _native.Guard  # the dispatcher's, which does the work of `asks_caches` too
    cache_uses: CacheUses | None

    def asks_caches(self, call: Arguments) -> bool:
        """Make the plain call's calls of cached functions, and say whether they give the same."""
        return self.cache_uses is None or self.cache_uses.repeat(call)

    def split(self, call: Arguments) -> tuple[list[Any], list[Any]]:
        return _split(call, self.fixed)

    def refuses(self, call: Arguments, found: Sequence[Any]) -> str | None:
        return _failed_guard(self.op, self.callee, *self.split(call), found)


def _split(call: Arguments, fixed: frozenset[int]) -> tuple[list[Any], list[Any]]:
    """The call's tensors, and those of its numbers that the op takes as run-time scalars."""
    scalars = (i for i in call.positions(Leaf.Int, Leaf.Float) if i not in fixed)
    return call.tensors, [call.leaves[i] for i in scalars]


def _failed_guard(op: Op, native: _native.Callee, *arguments: Any) -> str | None:
    """Why the native callee would refuse these arguments, or None if it accepts them."""
    try:
        native.check(*arguments)
    except Error as error:
        return str(error).removeprefix(f"{op.name}: ")
    return None


class Variants:
    """The variants of one jitted function, and the native dispatcher that chooses among them.

    With `strict`, a call that would have to run as Python raises instead.
    """

    def __init__(self, name: str, limit: int, strict: bool) -> None:
        self.name, self._limit, self.strict = name, limit, strict
        self.captured: list[JitVariant] = []
        self.dispatcher = _native.Dispatcher(callee.framework(), refuses_gradients=True)
        self._declined = Declined()
        self._said: set[str] = set()
        self._unused = 0
        self._images = ImageSizes()

    def run(self, call: Arguments) -> Any:
        return self.run_with(self.find(call), call)

    def run_with(self, variant: JitVariant | None, call: Arguments) -> Any:
        """Run the call with `variant`, or as Python if there is none."""
        if variant is not None:
            return callee.call(variant.callee, *variant.split(call), call.found)
        try:
            result = call.run_python()
        except Error as error:
            # The arguments are bad. A guard's error names them, where a launch's only counts them.
            if call.failure and isinstance(call.failure[0], GuardError):
                raise call.failure[0] from error
            raise
        # Only now is it clear that the failure was ours, and not the call's.
        if call.failure:
            self._declined.add(call, *call.failure)
        self.say(call.why_python)
        return result

    def say(self, reason: str) -> None:
        """Log, once for each of the user's lines, why calls run as Python."""
        if reason and (line := reason.partition(": ")[0]) not in self._said:
            self._said.add(line)
            log.note(f"{self.name} runs as plain Python. {reason}")

    def find(self, call: Arguments) -> JitVariant | None:
        """A variant for the call, captured if need be.

        None means that the call must run as Python, for the reason in `call.why_python`.
        """
        try:
            variant = self._find(call)
            if variant and variant.reads_autocast and internals.any_autocast_enabled():
                raise refusal("the function depends on autocast, which is on")
            if variant:
                refuse_flagged(variant.guard.held_among(call.found))
            return variant
        except Error as error:
            if self.strict:
                raise
            call.why_python = str(error)
            return None

    def _find(self, call: Arguments) -> JitVariant | None:
        refuse_gradients(call)
        names = [call.names[i] for i in call.positions(Leaf.Tensor)]
        for name, tensor in zip(names, call.tensors, strict=True):
            if internals.has_torch_function(tensor) and not internals.has_dispatch(tensor):
                raise refusal(
                    f"{name} is a {type(tensor).__name__}, which has a __torch_function__"
                )
        device = device_of(names, call.tensors)
        callee.admit(call.tensors)
        found = self._fitting(call)
        if isinstance(found, JitVariant):
            return found
        if not self.strict and (reason := self._declined.reason(call)):
            call.why_python = reason
            return None
        # Waiting for another thread's capture would stall this call, and hang it if the caller
        # holds a lock that the captured code takes.
        if LOCK.owner not in (None, threading.get_ident()) and not self.strict:
            return None
        with LOCK:
            # Look again, since another thread may have captured a variant while this one waited.
            found = self._fitting(call, explain=True)
            if isinstance(found, JitVariant):
                return found
            with collecting_cycles():
                # If a cache's new entry is unlike the trace's result, a second trace will use it.
                for _ in range(2):
                    variant = self._add(call, device, found)
                    if variant is None or variant.asks_caches(call):
                        return variant
        error = refusal("a cached function gives a new object on every call", kind=StateError)
        call.failure = error, None
        raise error

    def _fitting(self, call: Arguments, explain: bool = False) -> JitVariant | str:
        """The variant that fits the call. Otherwise, what has changed for one that nearly does."""
        values, changed = call.values, ""
        for number, variant in enumerate([*self.captured], 1):
            if not self._has_form(variant, call, values):
                objection: str | None = f"it takes ({variant.form_text})"
            elif isinstance(found := variant.guard.find(call.given, call.tensors), str):
                objection = found
                # Without the tensors that it holds, an op cannot tell whether it would fit.
                if variant.guard.finds_objects or not variant.refuses(call, ()):
                    changed = found
            elif not (objection := variant.refuses(call, found)):
                if variant.asks_caches(call):
                    call.found = found
                    return variant
                objection = "a cached function gives another result"
            if explain:
                log.detail(f"{self.name}: variant {number} does not fit: {objection}")
        return changed

    def _has_form(self, variant: JitVariant, call: Arguments, values: Any) -> bool:
        # Compare the kinds too: `Arguments` treats a huge integer as a constant, whereas the
        # dispatcher would take it for a leaf.
        is_alike = (call.kinds, call.numpy_classes) == (variant.kinds, variant.numpy_classes)
        return is_alike and self.dispatcher.has_form(variant.form, values, call.keywords)

    def _add(self, call: Arguments, device: torch.device, changed: str) -> JitVariant | None:
        """Capture a variant, or else set `call.failure`. `changed` is as from `_fitting`."""
        real = RealCall(call.function, call.values, call.objects, device)
        try:
            self._check_room(changed)
            log.detail(f"{self.name}: capturing variant {len(self.captured) + 1}")
            variant = self._capture(call, real)
        except (Exception, SystemExit) as failure:
            real.give_up()
            if self.strict:
                raise
            # A new error, since the first one's traceback holds the user's objects.
            if isinstance(failure, Error):
                error = type(failure)(str(failure))
            else:
                message = f"the capture fails here: {summary(failure)}"
                error = refusal(message, site_of(failure), kind=UserCodeError)
            call.failure, call.why_python = (error, real.failure_guard(call.tensors)), str(error)
            return None
        if not changed:
            self._declined.forgive(call)
        return variant

    def _check_room(self, changed: str) -> None:
        if len(self.captured) >= self._limit:
            raise refusal(f"the call fits none of its limit of {self._limit} variants")
        is_wasted = changed and not self.captured[-1].native_guard.hits
        self._unused = self._unused + 1 if is_wasted else 0
        # Every other try is refused. `Declined` then spaces the tries out.
        if self._unused >= _MAX_UNUSED and self._unused % 2 == 0 and not self.strict:
            raise refusal(f"{changed} again, as it does on every call", kind=SideEffectError)

    def _capture(self, call: Arguments, real: RealCall) -> JitVariant:
        from .specialise import specialise

        made = specialise(call, self.name, real, self._images)
        native = callee.make_callee(
            made.op._native,
            real.device,
            made.versioned,
            made.reads_autocast,
            made.gradient_flags,
            made.same_objects,
            inference=real.result_mode(),
            updated=made.updated,
            held_strides=[tensor.stride() for _, tensor in made.guard.held_among(made.found)],
        )
        # The new op may refuse the very call that it was captured for, for example one that breaks
        # a kernel's assumption. Raise without keeping the variant.
        if objection := _failed_guard(made.op, native, *_split(call, made.fixed), made.found):
            raise refusal(f"{self.name}: {objection}", kind=GuardError)
        call.found = made.found
        pattern, values = call.fixing(made.fixed), call.values
        alike = [
            v for v in self.captured if v.fixed == made.fixed and self._has_form(v, call, values)
        ]
        form = alike[0].form if alike else self.dispatcher.add_form(pattern, call.keywords)
        # Variants that differ only in sizes share a guard, so that a call checks it once.
        # The new guard is tried too, so that its slow first pass is over before the next call.
        guards = (*(v.guard for v in alike if v.guard.reads_like(made.guard)), made.guard)
        guard = next((g for g in guards if not g.objection(call.given, call.tensors)), made.guard)
        native_guard = guard.extended(made.cache_uses.steps()) if made.cache_uses else guard.native
        if not call.numpy_classes:  # the dispatcher would give this variant Python's numbers
            self.dispatcher.add_callee(form, native, native_guard)
        variant = JitVariant(
            made.op,
            native,
            real.device,
            call.kinds,
            call.numpy_classes,
            made.fixed,
            form,
            call.text(pattern),
            made.reads_autocast,
            guard,
            native_guard,
            made.cache_uses,
        )
        self.captured.append(variant)
        return variant
