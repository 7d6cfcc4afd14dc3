"""Calls a standalone op with the arguments of the function that it was captured from."""

from typing import Any

import torch

from .. import _native, emulation
from .._native import Leaf, SymbolKind
from ..errors import refusal
from ..support import trees
from . import callee, calling, gradients
from .demands import Topic
from .internals import any_autocast_enabled, in_dual_level
from .tensors import device_of

_LEAVES = {SymbolKind.IntScalar: Leaf.Int, SymbolKind.FloatScalar: Leaf.Float}
# Keywords are checked as they are put in order. NumPy's scalars, and ints that are given for
# floats, always take the slow path.
_SEEN_ANYWAY = (Topic.BY_POSITION, Topic.NOT_NUMPY, Topic.NO_WRAPPING, Topic.FLOAT)


class FastPath:
    """Gives a call to the C++ dispatcher, which runs an op without returning to Python.

    It matches the arguments against the example's structure, and tries the callees that were added.
    """

    def __init__(
        self, convention: calling.Convention, op: _native.OpData, minds_gradients: bool
    ) -> None:
        self._convention, self._minds_gradients = convention, minds_gradients
        self._minds_arguments = any(
            demand.path and demand.topic not in _SEEN_ANYWAY for demand in convention.demands
        )
        self._scalars = [_LEAVES[s.kind] for s in op.symbols if s.kind in _LEAVES]
        self.clear()

    def clear(self) -> None:
        """Forget the callees."""
        pattern = trees.map_leaves(tuple(self._convention.arguments.values()), self._pattern)
        dispatcher = _native.Dispatcher(callee.framework(), self._minds_gradients)
        self._form, self.dispatcher = dispatcher.add_form(pattern, ()), dispatcher

    def _pattern(self, leaf: calling.StoredLeaf) -> object:
        """The pattern that the dispatcher matches an argument against: a kind, or a constant."""
        if leaf.kind == "constant":
            return _constant(leaf.content)
        return Leaf.Tensor if leaf.kind == "tensor" else self._scalars[leaf.content]

    def add(self, native: _native.Callee) -> None:
        self.dispatcher.add_callee(self._form, native)

    def attempt(self, args: tuple[Any, ...], held: tuple[Any, ...] = ()) -> Any:
        """The result, or NotImplemented if the call needs a slower path."""
        # The dispatcher does not know of demands. Most ops have none, or only on autocast.
        if self._convention.demands and (self._minds_arguments or any_autocast_enabled()):
            self._convention.flatten(args)
        return NotImplemented if in_dual_level() else self.dispatcher.call(args, (), held)


class Caller:
    """Runs one op on Python arguments. What the fast path cannot handle is done in `__call__`."""

    def __init__(self, op: _native.Op, minds_gradients: bool = True) -> None:
        """Without `minds_gradients`, autograd is ignored, as it is by a bare kernel launch."""
        data = op.data()
        if data.held:
            raise refusal(
                f"op {data.name} holds weights or state, so it cannot be called alone; "
                "open an export with kernship.load"
            )
        self._op, self._name, self._minds_gradients = op, data.name, minds_gradients
        self._names = [item.name for item in data.inputs]
        self._written = callee.written_inputs(data)
        self._convention = calling.Convention.of(data)
        self._callees: dict[tuple[torch.device, int | None], _native.Callee] = {}
        self._fast = FastPath(self._convention, data, minds_gradients)

    def attempt(self, args: tuple[Any, ...]) -> Any:
        """Try only the C++ dispatcher. Returns NotImplemented if the call needs the slow path."""
        return self._fast.dispatcher.call(args, ())

    def __call__(self, args: tuple[Any, ...], named: dict[str, Any] | None = None) -> Any:
        if named:
            args = self._convention.in_order(args, named)
        if (result := self._fast.attempt(args)) is not NotImplemented:
            return result
        # The slow path: this is the first call on its device, or its arguments are valid but have
        # other Python types than the example's, or an input needs a gradient, or its results
        # share memory, or the call is invalid and needs an error message.
        tensors, scalars = self._convention.flatten(args)
        device = device_of(self._names, tensors)
        callee.admit(tensors)
        key = (device, emulation.active_arch())
        if key not in self._callees:
            self._callees[key] = callee.make_callee(
                self._op, device, self._written, updated=self._convention.updated
            )
            if not self._convention.sharing.rearranges:
                self._fast.add(self._callees[key])
        plain = callee.plain_numbers(scalars)
        if self._minds_gradients and (
            barrier := gradients.barrier(self._name, self._names, tensors, self._written)
        ):
            return barrier.close(self._run(self._callees[key], barrier.tensors, plain))
        return self._run(self._callees[key], tensors, plain)

    def _run(self, native: _native.Callee, tensors: list[torch.Tensor], scalars: list[Any]) -> Any:
        result, sharing = callee.call(native, tensors, scalars), self._convention.sharing
        if not sharing.rearranges:
            return result
        return self._convention.result(sharing.restore(result, tensors, tensors, scalars, {}))


def _constant(text: str) -> object:
    """The value whose repr is `text`. If it cannot be parsed, an object that equals nothing."""
    try:
        return calling.literal(text)
    except ValueError:
        dtype = vars(torch).get(text.removeprefix("torch."))
        return dtype if isinstance(dtype, torch.dtype) else object()
