"""Runs the op of a native export on PyTorch's tensors, with its weights and state."""

import contextlib
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import _native, emulation
from ..errors import refusal
from ..runtime import callee
from ..runtime.caller import FastPath
from ..runtime.calling import Convention
from ..runtime.tensors import allows_tf32, real_pairs
from ..support import forks
from . import weights
from .stream_order import StreamOrder

type State = Mapping[str, torch.Tensor]


class _Weights(list[torch.Tensor]):
    """A list that can be referred to weakly."""


# Every loaded copy of an export uses the same weights on a device. The key has the file's name,
# which is unique to the export, and its checksum.
_loaded = weakref.WeakValueDictionary[tuple[str, str, torch.device], _Weights]()
_loading = forks.lock()


class NativeHost:
    """The native back end of one `Compiled`. The op holds its weights first, and then its state.

    `opening` surrounds each reading of the weights, and raises if their file has been replaced.
    """

    def __init__(
        self,
        op: _native.Op,
        folder: Path,
        opening: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        data = op.data()
        self._op, self._opening, self._checksum = op, opening, data.weights_checksum
        self.weights_path = folder / data.weights_file
        self._convention, notes = Convention.of(data), json.loads(data.metadata)
        self.orders: dict[str, list[int]] = notes["orders"]
        """The order of dimensions in memory, for each input and state that is not contiguous."""
        self.aligned: list[str] = notes["aligned"]
        self._tf32: list[str] = notes["tf32"]
        self._complex: list[str] = notes["complex"]
        self._held_weights = [tensor for tensor in data.held if not tensor.written]
        self._held_state = [tensor for tensor in data.held if tensor.written]
        self._names = [tensor.name for tensor in self._held_state]
        first = len(data.inputs) + len(data.outputs) + len(self._held_weights)
        self._versioned = [*callee.written_inputs(data), *range(first, first + len(self._names))]
        self.gives_results = not self._convention.sharing.rearranges
        """Whether `call` can be used: the op's outputs share memory just as the results do."""
        self._fast = FastPath(self._convention, data, minds_gradients=True)
        self._callees: dict[tuple[torch.device, int | None, bool], _native.Callee] = {}
        self._weights: dict[torch.device, _Weights] = {}
        self._latest: tuple[torch.Tensor, ...] = ()  # the weights on the last device to be used
        self._preparing = forks.lock()
        # The launches of two calls must not alternate if both update the state.
        self._turn = forks.lock() if self._names else contextlib.nullcontext()
        self._order = StreamOrder()
        self._state_file: weights.MappedWeights | None = None

    def first_state(self) -> dict[str, torch.Tensor]:
        """New tensors on the CPU, with the values that the state had at export."""
        # The mapping is kept for when another export has replaced this one.
        if self._state_file is None or self.weights_path.exists():
            self._state_file = weights.MappedWeights(self.weights_path)
        loaded = weights.load(self._state_file, self._held_state, torch.device("cpu"))
        state = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in zip(self._names, loaded, strict=True)
        }
        return state | {name: torch.view_as_complex(state[name]) for name in self._complex}

    def rounds_too_much(self) -> bool:
        """Whether the op uses TF32 by a setting of PyTorch's that has since been turned off."""
        return not all(map(allows_tf32, self._tf32)) if self._tf32 else False

    def attempt(self, args: tuple[Any, ...], state: State) -> Any:
        """Try the C++ fast path. Returns NotImplemented if the call needs more than that."""
        if not (state or self._names):
            return self._fast.attempt(args, self._latest)
        if [*state] != self._names:
            return NotImplemented
        held = (*self._latest, *state.values())
        if not isinstance(held[-1], torch.Tensor):
            return NotImplemented
        with self._turn:
            self._order.follow(held[-1])
            return self._fast.attempt(args, held)

    def call(self, tensors: list[torch.Tensor], scalars: list[Any], state: State) -> Any:
        """Run on the caller's own tensors, and return the model's result."""
        return self._run(tensors, scalars, state, flat=False)

    def outputs(self, tensors: list[torch.Tensor], scalars: list[Any], state: State) -> Any:
        """Run, and return a list of the op's outputs. Autograd is told of no write."""
        return self._run(tensors, scalars, state, flat=True)

    def close(self) -> None:
        with self._preparing:
            self._fast.clear()
            self._callees, self._weights, self._latest = {}, {}, ()

    def _run(
        self, tensors: list[torch.Tensor], scalars: list[Any], state: State, flat: bool
    ) -> Any:
        native, fixed = self._prepared(tensors[0].device, flat)
        held = [*fixed, *(real_pairs(state[name]) for name in self._names)]
        with self._turn:
            if self._names:
                self._order.follow(held[-1])
            return callee.call(native, tensors, callee.plain_numbers(scalars), held)

    def _prepared(
        self, device: torch.device, flat: bool
    ) -> tuple[_native.Callee, Sequence[torch.Tensor]]:
        key = (device, emulation.active_arch(), flat)
        with self._preparing:
            if device not in self._weights:
                self._weights[device] = self._load_weights(device)
            self._latest = tuple(self._weights[device])
            if key not in self._callees and flat:
                self._callees[key] = callee.make_callee(self._op, device, (), flat=True)
            elif key not in self._callees:
                self._callees[key] = callee.make_callee(
                    self._op, device, self._versioned, updated=self._convention.updated
                )
                self._fast.add(self._callees[key])
            return self._callees[key], self._latest

    def _load_weights(self, device: torch.device) -> _Weights:
        key = (self.weights_path.name, self._checksum, device)
        with _loading, self._opening(), torch.inference_mode(False):
            if not self._held_weights:
                return _Weights()
            if (found := _loaded.get(key)) is not None:
                return found
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise refusal("the first call loads the weights; make one before you capture")
            found = _Weights(
                weights.load(weights.MappedWeights(self.weights_path), self._held_weights, device)
            )
        return _loaded.setdefault(key, found)  # only now is it known that the file was unchanged
