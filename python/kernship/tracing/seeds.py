"""Gives each random operator of a trace a seed of its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..errors import Site, refusal, user_site
from ..frontends.seeds import SEEDS_PER_LAUNCH, SeedRequest
from ..ir.events import LaunchEvent
from ..support.patching import Patches
from .memory import Memory

aten = torch.ops.aten

_SETTERS = {
    torch: ("manual_seed", "seed", "set_rng_state"),
    torch.random: ("manual_seed", "seed", "set_rng_state"),
    torch.cuda: ("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state"),
}


class Seeds:
    """The seeds of one trace, and the launches that draw them anew in each run.

    `call` runs and records an operator.
    """

    def __init__(self, memory: Memory, call: Callable[..., Any]) -> None:
        self._memory, self._call = memory, call
        self._launches: list[LaunchEvent] = []
        self._batch: Any = None
        self._taken = 0
        self.reseeded_at: Site | None = None

    def take(self) -> Any:
        """A tensor with no dimensions that holds an unused seed."""
        batch, index = divmod(self._taken, SEEDS_PER_LAUNCH)
        self._taken += 1
        if index == 0:
            self._batch = self._call(
                aten.empty.memory_format, [SEEDS_PER_LAUNCH], dtype=torch.int64
            )
            views = (self._memory.view(self._batch),)
            self._launches.append(LaunchEvent(SeedRequest(batch), views, user_site()))
        return self._call(aten.select.int, self._batch, 0, index)

    def watch(self, patches: Patches) -> None:
        """Notice if the code sets PyTorch's generator, and keep the trace from really doing so."""

        def reseed(*_: object, **__: object) -> torch.Generator:
            self.reseeded_at = self.reseeded_at or user_site()
            return torch.default_generator

        for owner, names in _SETTERS.items():
            originals = {name: getattr(owner, name) for name in names}
            for name in names:
                original = functools.partial(originals.get, name)
                patches.set(owner, name, patches.confined(reseed, original))

    def launches(self) -> list[LaunchEvent]:
        """The launches to put before all other events, where they split no run of operators."""
        if self._launches and self.reseeded_at:
            raise refusal(
                "this sets PyTorch's generator, which an op cannot do; set it before the call",
                self.reseeded_at,
            )
        return self._launches
