"""Intercepts the user's PyTorch calls during a trace, before they reach PyTorch's dispatcher."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import CodeType, EllipsisType, NoneType
from typing import Any

import torch

from ..errors import is_user_file, refusal
from ..frontends.data_pointer import DataPointer
from ..support import trees
from . import device
from .internals import SYMBOLIC, FakeTensor
from .journal import Journal
from .memory import Memory
from .objects import REQUIRES_GRAD, Objects
from .operators import Operators
from .shims import Shims
from .state.values import is_library

_ORDINARY = (torch.Tensor, int, float, str, type(None), torch.SymInt)
_PLAIN = {FakeTensor, torch.Tensor, torch.nn.Parameter, *SYMBOLIC, int, float, bool, str}
_PLAIN |= {NoneType, EllipsisType, torch.dtype, torch.device, torch.memory_format}
_NEEDS_DATA = (
    *(torch.Tensor.numpy, torch.Tensor.__dlpack__, torch.Tensor.__array__),
    *(torch.Tensor.__deepcopy__, torch.Tensor.__reduce_ex__, torch.Tensor.share_memory_),
    *(torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_),
)


def _tensor(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Replaces torch.tensor, which would turn a symbolic size into a constant."""
    make = functools.partial(torch.full, ()) if isinstance(data, torch.SymInt) else torch.tensor
    return make(data, *args, **kwargs)


def _to_list(tensor: torch.Tensor) -> Any:
    """Replaces Tensor.tolist, so that it works wherever `item` does."""
    return [*map(_to_list, tensor.unbind())] if tensor.dim() else tensor.item()


def are_plain(values: Iterable[Any]) -> bool:
    """Whether none of the user's code can run when we look at these arguments."""
    for value in values:
        kind = type(value)
        if kind is slice:
            is_plain = are_plain((value.start, value.stop, value.step))
        else:
            is_plain = kind in _PLAIN or (kind in (tuple, list, torch.Size) and are_plain(value))
        if not is_plain:
            return False
    return True


def _is_users(value: object) -> bool:
    if type(value) is slice:
        return any(map(_is_users, (value.start, value.stop, value.step)))
    return not (isinstance(value, _ORDINARY) or is_library(type(value).__module__))


def _moves_to_gpu(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether this call would copy a tensor that is on the CPU. In a trace it returns the same."""
    if func in (torch.Tensor.cuda, torch.Tensor.type_as):
        return True
    place = args[1] if func is torch.Tensor.to and len(args) > 1 else kwargs.get("device")
    is_named = isinstance(place, torch.device | str | int)
    return torch.is_tensor(place) or (is_named and not str(place).startswith("cpu"))


class TracedCalls(device.PretendCuda):
    """Refuses calls that cannot be exported, swaps real tensors for fake ones, and writes calls
    that return tensors or None to the journal."""

    def __init__(
        self,
        memory: Memory,
        operators: Operators,
        shims: Shims,
        journal: Journal,
        address: Callable[[Any], DataPointer],
        objects: Objects,
        gpu: torch.device,
        probes_autocast: bool,
    ) -> None:
        super().__init__(gpu)
        self._memory, self._shims, self._journal = memory, shims, journal
        self._objects, self._borrowed = objects, operators.borrowed
        self._autocast = operators.autocast if probes_autocast else None
        # PyTorch would handle these calls without consulting the trace. For contiguity it would
        # read a cached flag.
        self._ours: dict[Any, Callable[..., Any]] = {
            torch.Tensor.is_contiguous: operators.is_contiguous,
            torch.Tensor.contiguous: operators.contiguous,
            torch.Tensor.data_ptr: address,
            torch.Tensor.tolist: _to_list,
            torch.tensor: _tensor,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller = sys._getframe(1).f_code
        # Following our own code would take longer than all the rest of a trace.
        with self._shims.watching(False):
            if are_plain(args) and are_plain((kwargs or {}).values()):
                return self._intercept(func, types, args, kwargs, caller)
        return self._intercept(func, types, args, kwargs, caller)

    def _intercept(self, func: Any, types: Any, args: Any, kwargs: Any, caller: CodeType) -> Any:
        self._objects.check_properties(func, args, kwargs or {})
        if func in (torch.Tensor.__repr__, torch.Tensor.__format__):
            return self._objects.text_of(lambda: self.call(torch.Tensor.__repr__, args[:1], {}))
        by_user = is_user_file(caller.co_filename)
        self._objects.note_layout_question(func, args, by_user)
        run = functools.partial(super().__torch_function__, func, types)
        if by_user:
            if func == REQUIRES_GRAD:
                return self._objects.requires_grad(args[0])
            self._objects.check_call(func, args, kwargs or {})
            if self._objects.copies_to_cpu(func, args, kwargs or {}):
                args = (self.call(torch.clone, args[:1], {}), *args[1:])
            run = functools.partial(self._objects.call_with_offsets, run, func)
        try:
            result = run(args, kwargs or {})
        except (RuntimeError, ValueError):
            self._objects.note_failure(func, args)
            raise
        if self._borrowed and _moves_to_gpu(func, args, kwargs or {}) and self._is_borrowed(result):
            result = self.call(torch.clone, (result,), {})
        self._objects.pass_on_flag(func, args, result)
        self._objects.note_layout_use(func, args, kwargs or {}, result, len(self._journal))
        self._objects.note_origin(func, args, kwargs or {}, result)
        return self._objects.as_in_eager(result)

    def _is_borrowed(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and self._memory.view(value).buffer in self._borrowed

    def call_under_autocast(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._autocast is None:
            return super().call_under_autocast(func, args, kwargs)
        # By the time that an operator is dispatched to us, PyTorch reports autocast as off.
        self._autocast.dtype = torch.get_autocast_dtype("cuda")
        try:
            return self._call_on_cpu(func, args, kwargs)
        finally:
            self._autocast.dtype = None

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = trees.leaves((args, kwargs))
        # PyTorch may call the methods of the user's objects, such as __index__.
        with self._shims.watching(any(map(_is_users, leaves))):
            if func in _NEEDS_DATA:
                raise refusal(
                    f"{func.__name__}() needs a tensor's memory, which cannot be exported"
                )
            for item in leaves:
                if isinstance(item, DataPointer):
                    item.refuse()
            if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
                raise refusal("assigning to a tensor's .data cannot be exported; use copy_")
            if any(self._memory.own(item) is not item for item in leaves):
                args, kwargs = trees.map_leaves((args, kwargs), self._memory.own)
            result = self._ours.get(func, func)(*args, **kwargs)
            if result is None or any(isinstance(x, torch.Tensor) for x in trees.leaves(result)):
                return self._journal.call(
                    getattr(func, "__name__", "a call"), (args, kwargs), result
                )
            return result
