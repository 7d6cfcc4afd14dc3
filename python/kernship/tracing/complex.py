"""Records operators on complex tensors as real operators on their parts.

It also applies PyTorch's lazy conjugate and negative bits. A tensor with such a bit holds other
values in memory than it stands for, as `z.conj()` and `z.conj().imag` do.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import refusal
from ..ir.events import Buffer, Compute, Event, LaunchEvent, View
from ..support import trees
from . import complex_math, internals
from .complex_math import Parts
from .complex_rules import LINEAR, NOT_VALUES, RULES, on_each_part
from .internals import Operator
from .memory import Memory

aten = torch.ops.aten

MAKE_COMPLEX = {"complex", "polar"}  # from real arguments


def is_lazy(value: Any) -> bool:
    return isinstance(value, Tensor) and any(internals.lazy_bits(value))


def _is_complex(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(value, complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


def involves_complex(*arguments: Any) -> bool:
    """Whether a call with these arguments is one for `ComplexOperators`."""
    return any(_is_complex(leaf) or is_lazy(leaf) for leaf in trees.leaves(arguments))


class ComplexOperators:
    """Rewrites the operators, copies and fills of one trace that involve complex numbers.

    Within `recording()`, PyTorch's operators are recorded. `decompose` records the parts of a
    composite operator.
    """

    def __init__(
        self,
        memory: Memory,
        recording: Callable[[], contextlib.AbstractContextManager[None]],
        decompose: Callable[[Operator, Any, Any], Any],
    ) -> None:
        self._memory, self._recording, self._decompose = memory, recording, decompose
        # The parts from which a result was made, and the buffers that must not change for them to
        # stay valid. With them, a chain of operators does not interleave the parts at each step.
        self._known: dict[View, tuple[Parts, set[Buffer]]] = {}

    def notice(self, event: Event) -> None:
        """Forget the parts that an event may overwrite."""
        if self._known and not isinstance(event, Compute):
            views = event.views if isinstance(event, LaunchEvent) else [event.target]
            written = {view.buffer for view in views}
            self._known = {v: k for v, k in self._known.items() if written.isdisjoint(k[1])}

    def record(self, name: str, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Record an operator that neither writes in place nor is a basic view."""
        if internals.is_composite(operator):
            return self._decompose(operator, args, kwargs)
        if not internals.returns_tensors(operator):  # a question about shapes, or an assertion
            return self._memory.run(operator, args, kwargs)
        if not (name in MAKE_COMPLEX or any(map(_is_complex, trees.leaves((args, kwargs))))):
            args, kwargs = trees.map_leaves((args, kwargs), self.resolved)
            with self._recording():
                return operator(*args, **kwargs)
        if name not in RULES and name not in LINEAR:
            raise refusal(f"{operator} is not supported for complex numbers")
        named = internals.named_arguments(operator, args, kwargs)
        if (dtype := named.get("dtype")) and not dtype.is_complex and _is_complex(args[0]):
            with self._recording():
                return operator(args[0].to(dtype), *args[1:], **kwargs)
        expected = self._memory.run(operator, args, kwargs)
        results = [*map(self._memory.new, trees.leaves(expected))]
        with self._recording():
            values = self._apply(name, operator, named, results)
            for result, value in zip(results, values, strict=True):
                self._assign(result, value, is_new=True)
        return type(expected)(results) if isinstance(expected, tuple | list) else results[0]

    def _apply(
        self, name: str, operator: Operator, named: dict[str, Any], results: list[Tensor]
    ) -> list[Any]:
        values = [key for key in internals.operand_names(operator) if key not in NOT_VALUES]
        dtype = self._working_dtype(named, values, results)

        def split(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [*map(split, value)]
            if name in LINEAR and not isinstance(value, Tensor | None):
                return Parts(*complex_math.split_number(value))
            return None if value is None else self._parts(value, dtype)

        given = named | {key: split(named[key]) for key in values}
        if given.get("dtype"):
            given["dtype"] = dtype
        made = on_each_part(operator, given) if name in LINEAR else RULES[name](*given.values())
        return made if isinstance(made, list) else [made]

    def _working_dtype(
        self, named: dict[str, Any], values: list[str], results: list[Tensor]
    ) -> torch.dtype:
        """The real dtype in which to compute."""
        if results[0].is_complex() or results[0].is_floating_point():
            return torch.promote_types(results[0].dtype.to_real(), torch.float32)
        # A comparison or a count. A number stands for any of its kind.
        first, last = (
            0 if isinstance(named[key], internals.SYMBOLIC) else named[key]
            for key in (values[0], values[-1])
        )
        common: torch.dtype = self._memory.fake(torch.result_type, first, last)
        return common.to_real()

    def resolved(self, value: Any) -> Any:
        """A copy of a tensor that has a lazy bit, with the bit applied; or else `value` itself."""
        if not is_lazy(value):
            return value
        with self._recording():
            return aten.clone.default(value)

    def copy(self, target: Tensor, source: Any) -> Tensor:
        """Record the copy of a tensor or a number into `target`."""
        is_tensor, dtype = isinstance(source, Tensor), target.dtype
        with self._recording():
            if (
                is_tensor
                and source.is_complex()
                and dtype.is_complex
                and _same_bits(target, source)
            ):
                _pairs(target).copy_(_pairs(source))
            elif not is_tensor and dtype.is_complex and repr(source) in ("0", "0.0", "0j"):
                _pairs(target).zero_()
            elif dtype.is_complex:
                self._assign(target, self._parts(source, dtype.to_real()))
            elif isinstance(source, complex):
                with internals.unobserved():  # this raises as eager does for an imaginary part
                    number = torch.full((), source, dtype=dtype).item()
                target.fill_(number)
            elif not is_tensor:
                _in_memory(target).fill_(-source)
            elif source.is_complex():
                parts = self._parts(source, source.dtype.to_real())
                target.copy_(complex_math.is_nonzero(parts) if dtype == torch.bool else parts.re)
            else:
                stored = _in_memory(source)
                _in_memory(target).copy_(stored if _same_bits(target, source) else -stored)
        return target

    def _parts(self, value: Any, dtype: torch.dtype) -> Parts:
        """The values that a tensor or a number stands for."""
        if not isinstance(value, Tensor):
            return complex_math.of_number(value, dtype)
        if not value.is_complex():
            real = self.resolved(value).to(dtype)
            return Parts(real, torch.zeros((), dtype=dtype).expand(real.shape))
        known = self._known.get(self._memory.view(value))
        parts = known[0] if known else Parts(*_pairs(value).unbind(-1))
        return _with_bits_of(value, Parts(parts.re.to(dtype), parts.im.to(dtype)))

    def _assign(self, target: Tensor, value: Parts | Tensor, is_new: bool = False) -> None:
        if isinstance(value, Tensor):
            target.copy_(value)
            return
        value, dtype = _with_bits_of(target, value), target.dtype.to_real()
        halves = torch.broadcast_tensors(value.re.to(dtype), value.im.to(dtype))
        _pairs(target).copy_(torch.stack(halves, -1))
        if is_new:
            re, im = (half.expand(target.shape) for half in halves)
            buffers = {self._memory.view(tensor).buffer for tensor in (target, re, im)}
            self._known[self._memory.view(target)] = (Parts(re, im), buffers)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return internals.lazy_bits(a) == internals.lazy_bits(b)


def _with_bits_of(tensor: Tensor, parts: Parts) -> Parts:
    """Convert between the values that a tensor stands for and those in its memory, either way."""
    conjugate, negative = internals.lazy_bits(tensor)
    parts = parts.conj() if conjugate else parts
    return -parts if negative else parts


def _in_memory(tensor: Tensor) -> Tensor:
    """A view of the tensor without its lazy bits."""
    conjugate, negative = internals.lazy_bits(tensor)
    tensor = aten._conj.default(tensor) if conjugate else tensor
    return aten._neg_view.default(tensor) if negative else tensor


def _pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(_in_memory(tensor))
