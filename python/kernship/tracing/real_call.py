"""Under `ks.jit`: what the call at hand looks like outside the trace, and what the trace read."""

import collections
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._native import Fetch
from ..errors import is_user_file, refusal
from ..ir.events import Compute, Copy, Fill, Trace
from ..support import trees
from ..support.patching import Patches
from . import attention, device, tf32
from .memory import Constants
from .objects import Objects
from .shortcuts.answers import CompilingAnswers
from .state import internals
from .state.errors import StateError
from .state.guards import StateGuard, TensorUses
from .state.lru_caches import forget_written
from .state.lru_entries import Entries
from .state.lru_uses import CacheUse
from .state.snapshot import Snapshot
from .state.values import label_of, tuples_in
from .state.watch import StateWatch

_IS_INFERENCE, _DEVICE_COUNT = torch.is_inference_mode_enabled, torch.cuda.device_count


@dataclass(frozen=True)
class RealCall:
    """A call of `function`. `objects` has the path and label of each object among `arguments`."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    objects: Sequence[tuple[trees.KeyPath, str]]
    device: torch.device  # of its tensors
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    inference: bool = field(default_factory=torch.is_inference_mode_enabled)
    mode: object = field(default_factory=internals.foreign_mode)
    compiling: CompilingAnswers = field(default_factory=CompilingAnswers)
    _observed: list[tuple[StateWatch, Objects, Trace, Constants]] = field(default_factory=list)
    _gains: list[tuple[Any, Entries]] = field(default_factory=list)  # of earlier traces' lru_caches

    @property
    def gpu(self) -> torch.device:
        return self.device if self.device.type == "cuda" else device.CUDA

    def add_to(self, snapshot: Snapshot) -> None:
        """Give the snapshot its starting points."""
        snapshot.root(self.function, label_of(self.function))
        snapshot.reach(None, Fetch.Held, torch.Tensor, torch.Tensor, "Tensor")
        for (position, *path), label in self.objects:
            parent, fetch, key, value = None, Fetch.Argument, position, self.arguments[position]
            for step in path:
                parent = snapshot.add(parent, fetch, key, value, label)
                parent.polled = fetch is not Fetch.Item
                fetch = Fetch.Item if isinstance(value, dict) else Fetch.Index
                key, value = step, value[step]
            snapshot.reach(parent, fetch, key, value, label, polled=fetch is Fetch.Index)
        for _, node in trees.walk(self.arguments, trees.is_custom):
            if isinstance(node, tuple) and type(node) is not tuple:  # it may have methods
                snapshot.reach(None, Fetch.Held, type(node), type(node), type(node).__name__)
        table, name = internals.FORWARD_MODE
        snapshot.keys_of(table, [name], "").read.library = True

    def answer_queries(self, patches: Patches, state: StateWatch) -> None:
        """Give the true answers to questions that an export answers with a pretence."""

        def answer(
            owner: object, name: str, value: Callable[[], object], real: Callable[[], object] | None
        ) -> None:
            def ask() -> object:
                # PyTorch's own code asks too, and must be told how the trace really runs.
                if not is_user_file(sys._getframe(2).f_code.co_filename):
                    return pretence()
                if real:
                    state.settings.depend_on(name, real)
                return value()

            pretence = getattr(owner, name)
            patches.set_confined(owner, name, ask)

        answer(
            torch,
            "is_inference_mode_enabled",
            lambda: [self.inference, *state.inference][-1],
            _IS_INFERENCE,
        )
        if self.device.type == "cuda":
            capturing, count = internals.IS_CAPTURING(), _DEVICE_COUNT()
            answer(
                torch.cuda, "is_current_stream_capturing", lambda: capturing, internals.IS_CAPTURING
            )
            answer(torch.cuda, "device_count", lambda: count, None)
            answer(torch.cuda, "current_device", lambda: self.device.index, None)

    def observe(
        self, state: StateWatch, objects: Objects, trace: Trace, constants: Constants
    ) -> None:
        """A symbolic trace is starting. The methods below tell what the latest one read."""
        for earlier, *_ in self._observed:
            self._gains.extend(earlier.changes.lru_caches.gains())
        self._observed[:] = [(state, objects, trace, constants)]
        objects.on_gpu = self.device.type == "cuda"

    def check_tuples(self, objects: Objects, state: Snapshot) -> None:
        """Refuse if the code may have asked which object a tuple among the arguments is."""
        if not objects.compares_tuples:
            return
        nodes = [node for _, node in trees.walk(self.arguments, trees.is_custom)]
        # Where the code has an `is`, a guard tells each tensor argument from all other tensors.
        told_apart = _with_tensors_of_their_own(nodes[1:]) if state.compares_identity else ()
        if any(address not in told_apart for node in nodes for address, *_ in tuples_in(node)):
            raise refusal(
                "this may ask which object a tuple among the arguments is, which later calls could "
                "not check; compare tuples with ==",
                objects.compares_tuples,
                kind=StateError,
            )

    def include(self, state: StateWatch, objects: Objects) -> None:
        """Have the guard cover what another run has read, besides the latest trace."""
        ours, asked, trace, _ = self._observed[0]
        ours.include(state)
        asked.absent |= objects.absent
        asked.compares_tuples = asked.compares_tuples or objects.compares_tuples
        asked.flags_asked |= objects.flags_asked
        trace.asks_gradient_flags |= objects.asked_flags

    def give_up(self) -> None:
        """The call will run as Python, and must not find cache entries that a trace has changed."""
        for state, *_ in self._observed:
            forget_written(self._gains, state.writes)

    def guard(self, tensors: Sequence[torch.Tensor], uses: TensorUses) -> StateGuard | None:
        """A guard for calls like this one, with these `tensors`, or None if nothing was traced."""
        for state, objects, trace, _ in self._observed:
            state.settings.depend_on_modes()
            if objects.result_mode is not None or any(x.is_inference() for x in uses.updated):
                state.settings.depend_on("inference mode", _IS_INFERENCE)
            reached = (read.value for read in state.snapshot.reads)
            given = trees.leaves(self.arguments, trees.is_custom)
            state.settings.depend_on_arithmetic((*reached, *given))
            if any(isinstance(event, Compute | Copy | Fill) for event in trace.events):
                state.settings.depend_on("torch.jit.trace", internals.IS_TRACING, "_is_tracing")
            if _computes(trace):
                state.settings.depend_on_operators()
                for setting in tf32.settings_of(trace):
                    state.settings.depend_on("fp32_precision", setting, setting.args)
                for switch in attention.settings_of(trace):
                    state.settings.depend_on(switch.__name__, switch)
            elif objects.uses_default_dtype:
                state.settings.depend_on("get_default_dtype", torch.get_default_dtype)
            nodes = trees.walk(self.arguments, trees.is_custom)
            has_containers = any(type(node) in (list, dict) for _, node in nodes)
            absent, pins_tuples = sorted(objects.absent), bool(objects.compares_tuples)
            return StateGuard(state, tensors, uses, absent, has_containers, pins_tuples)
        return None

    def failure_guard(self, tensors: Sequence[torch.Tensor]) -> StateGuard | None:
        """A guard for the calls that are bound to fail as the latest trace has."""
        for state, _, _, constants in self._observed:
            state.settings.depend_on("is_grad_enabled", torch.is_grad_enabled)
            state.settings.depend_on("inference mode", _IS_INFERENCE)
            # Changing one of these, as by moving it to the GPU, may be the remedy.
            plain = [x for x in constants.tensors if type(x) in (torch.Tensor, torch.nn.Parameter)]
            plain = [x for x in plain if x.layout is torch.strided and not x.is_nested]
            return self.guard(tensors, TensorUses(described=plain, updated=plain))
        return None

    @property
    def seen(self) -> tuple[Snapshot, Objects]:
        """The state that the latest trace reached, and what it asked about tensors."""
        state, objects, *_ = self._observed[0]
        return state.snapshot, objects

    def unsteadiness(self) -> str | None:
        return self._observed[0][0].changes.unsteadiness()

    def cache_uses(self) -> list[CacheUse]:
        return self._observed[0][0].changes.lru_caches.uses

    def result_mode(self) -> bool | None:
        """Whether new results are inference tensors, or None if they follow the caller's mode."""
        mode = self._observed[0][1].result_mode
        return None if mode == self.inference else mode

    def reads_autocast(self) -> bool:
        state, _, trace, _ = self._observed[0]
        return state.settings.asks_autocast or _computes(trace)


def _with_tensors_of_their_own(nodes: Sequence[Any]) -> set[int]:
    """The addresses of those tuples that hold tensors, and not the same ones as another of them."""
    by_tensors = collections.defaultdict[tuple[int, ...], list[int]](list)
    for node in (node for node in nodes if isinstance(node, tuple)):
        tensors = filter(torch.is_tensor, trees.leaves(node, trees.is_custom))
        by_tensors[*map(id, tensors)].append(id(node))
    return {alike[0] for tensors, alike in by_tensors.items() if tensors and len(alike) == 1}


def _computes(trace: Trace) -> bool:
    return any(isinstance(event, Compute) for event in trace.events)
