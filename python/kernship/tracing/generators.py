"""Takes back the random numbers that kernship's own runs of a model have drawn."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from . import internals, user_code


class _OwnDraws:
    """Follows this thread's random operators, to notice draws that are not its own."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[index])
        self._first = self._latest = self._states()
        self._is_shared = False

    def _states(self) -> list[torch.Tensor]:
        with internals.unobserved():
            return [generator.get_state() for generator in self._generators]

    def _look_for_others(self) -> None:
        with internals.unobserved():
            self._is_shared |= not all(map(torch.equal, self._states(), self._latest))

    def operate(self, operator: Any, args: Any, kwargs: Any) -> Any:
        is_aten = internals.is_overload(operator) and operator.namespace == "aten"
        if is_aten and torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        self._look_for_others()
        try:
            return operator(*args, **kwargs)
        finally:
            self._latest = self._states()

    def take_back(self) -> None:
        self._look_for_others()
        if not self._is_shared:
            for generator, state in zip(self._generators, self._first, strict=True):
                generator.set_state(state)


@contextlib.contextmanager
def rewinding(device: torch.device) -> Iterator[None]:
    """Restore the generators of the CPU and of `device` on exit.

    If another thread has drawn from them meanwhile they stay as they are, since it would otherwise
    get the same numbers again.
    """
    with user_code.capturing():
        draws = _OwnDraws(device)
        try:
            with internals.OperatorHook(draws.operate):
                yield
        finally:
            draws.take_back()
