"""Makes the user's code work on copies of a model's tensors, while other threads use the model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..frontends import substitutes
from . import internals


def _replaced(value: Any, table: Mapping[int, torch.Tensor]) -> Any:
    """Replace a tensor, or those in plain lists and tuples, by their entries in `table`."""
    if type(value) in (list, tuple):
        return type(value)([_replaced(item, table) for item in value])
    return table.get(id(value), value)


class _OnCopies(TorchFunctionMode):
    """Passes the copy to each PyTorch call that is given an original."""

    def __init__(self, originals: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.copies = dict(zip(map(id, originals), copies, strict=True))
        self._originals = dict(zip(map(id, copies), originals, strict=True))
        # TorchScript calls no function mode, and this second mode also keeps torch.compile off.
        self.operators = internals.OperatorHook(self._operate)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})

    def _operate(self, operator: Any, args: Any, kwargs: Any) -> Any:
        # Modes are off within an operator, but the body of a custom one may name a tensor itself.
        if internals.is_overload(operator) and (body := internals.custom_body(operator)):
            with self.operators, self:
                return body(*args, **kwargs)
        return self._call(operator, args, kwargs, returns_originals=False)

    def _call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, returns_originals: bool = True
    ) -> Any:
        named = {name: _replaced(value, self.copies) for name, value in kwargs.items()}
        result = function(*_replaced(args, self.copies), **named)
        # `self.count += 1` assigns the result, which must not put the copy into the model.
        return _replaced(result, self._originals) if returns_originals else result


@contextlib.contextmanager
def on_this_thread(
    originals: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]
) -> Iterator[None]:
    """Give this thread's operators and launches the copies. The originals are not touched."""
    for original, copy in zip(originals, copies, strict=True):
        copy.requires_grad_(original.requires_grad)
    mode = _OnCopies(originals, copies)
    with substitutes.using(mode.copies), mode.operators, mode:
        yield
