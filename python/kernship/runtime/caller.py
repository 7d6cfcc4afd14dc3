"""Calls a lone op with the arguments of the wrapper that it was captured from."""

from typing import Any

import torch

from .. import _native, emulation
from .._native import Leaf, SymbolKind
from . import callee, calling
from .tensors import device_of

_LEAVES = {SymbolKind.IntScalar: Leaf.Int, SymbolKind.FloatScalar: Leaf.Float}


class Caller:
    def __init__(self, op: _native.Op) -> None:
        data = op.data()
        self._op = op
        self._names = [item.name for item in data.inputs]
        self._written = callee.written_inputs(data)
        self._trees = callee.convention(data)[0]
        self._scalars = [_LEAVES[s.kind] for s in data.symbols if s.kind in _LEAVES]
        self._callees: dict[tuple[torch.device, int | None], _native.Callee] = {}
        self._dispatcher = _native.Dispatcher(callee.framework(), refuses_gradients=False)
        self._form = self._dispatcher.add_form(tuple(map(self._model, self._trees.values())), ())

    def _model(self, tree: calling.Tree) -> Any:
        ((kind, content),) = tree.items()
        if kind in ("tensor", "scalar"):
            return Leaf.Tensor if kind == "tensor" else self._scalars[content]
        if kind == "constant":
            return _constant(content)
        if kind == "dict":
            return {key: self._model(item) for key, item in content.items()}
        return (list if kind == "list" else tuple)(map(self._model, content))

    def __call__(self, args: tuple[Any, ...]) -> Any:
        result = self._dispatcher.call(args, ())
        if result is not NotImplemented:
            return result
        # A first call on this device, one spelled unlike the example, or one to refuse.
        tensors, scalars = calling.flatten(self._trees, args)
        device = device_of(self._names, tensors)
        callee.admit(tensors)
        key = (device, emulation.active_arch())
        if key not in self._callees:
            self._callees[key] = callee.make_callee(self._op, device, self._written)
            self._dispatcher.add_callee(self._form, self._callees[key])
        plain = [float(n) if isinstance(n, float) else int(n) for n in scalars]
        return callee.call(self._callees[key], tensors, plain)


def _constant(text: str) -> object:
    """The value with this repr, or else one that no argument equals."""
    try:
        return calling.literal(text)
    except ValueError:
        dtype = vars(torch).get(text.removeprefix("torch."))
        return dtype if isinstance(dtype, torch.dtype) else object()
