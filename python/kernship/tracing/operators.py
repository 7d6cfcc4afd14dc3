"""Records PyTorch operators as views, fills, copies and computations."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch

from ..errors import refusal, user_site
from ..ir.events import Buffer, Compute, Copy, Event, Fill, Operand, View
from ..support import trees
from ..symbolic.functions import ZERO, Expr
from . import attention, device, gpu_layouts, internals, overlap, rewrites, tf32, unheeded
from .autocast import AutocastCheck
from .complex import MAKE_COMPLEX, ComplexOperators, involves_complex
from .complex_transforms import transform_to_pairs
from .draws import Draws
from .host_memory import BorrowedMemory, contents
from .internals import Operator
from .memory import CHANNELS_LAST, Constants, Memory, is_packed
from .options import OperatorSet
from .overflow import StoredNumbers
from .path import TracePath
from .recurrent import SHAPE_FUNCTIONS
from .shortcuts.answers import TensorTestError
from .shortcuts.plain_path import PlainPath
from .statistics import STATISTIC_SHAPES
from .views import VIEW_NAMES, Views

aten = torch.ops.aten

_ALLOCATIONS = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FULL = {
    "full": "fill_value",
    "full_like": "fill_value",
    "new_full": "fill_value",
    "scalar_tensor": "s",
}
_PLAIN_SIZES = {aten.size.default, aten.stride.default, aten.storage_offset.default}
# On the CPU these keep their statistics in other dtypes or shapes, or take fewer dtypes.
_AS_ON_GPU = {
    *(aten.native_layer_norm, aten.native_batch_norm, aten.histc),
    *(aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional),
    *(aten._native_batch_norm_legit_no_training, aten._batch_norm_with_update_functional),
}
_ORDERS = {torch.channels_last: CHANNELS_LAST[4], torch.channels_last_3d: CHANNELS_LAST[5]}


def _lacks_dtype(operator: Operator, args: Any, kwargs: Any) -> bool:
    """Whether a call leaves its `dtype` open. With out=, eager then computes in that tensor's."""
    named = [*internals.named_arguments(operator, args, kwargs).items()]
    return any(name == "dtype" and value is None for name, value in named[len(args) :])


class Operators:
    """Records each operator of a trace as events, and refuses those that `target` cannot run.

    A method named `_aten_<name>` handles the ATen operator of that name.
    """

    def __init__(
        self,
        path: TracePath,
        memory: Memory,
        constants: Constants,
        events: list[Event],
        target: OperatorSet,
        as_user: Callable[[], contextlib.AbstractContextManager[None]],
        on_event: Callable[[Event], None],
        plain: PlainPath | None,
        attention_strides: Mapping[int, attention.Strides],
    ) -> None:
        self._on_event, self._plain = on_event, plain
        self._attention_strides = attention_strides
        self._path, self._memory, self._constants = path, memory, constants
        self._events, self._target, self._as_user = events, target, as_user
        self._literals: dict[Buffer, Any] = {}  # buffers that hold one known number
        self.borrowed = BorrowedMemory()
        self._views = Views(path, memory)
        self.stored = StoredNumbers(path)
        self.autocast = AutocastCheck(memory)
        self.draws = Draws(
            memory, self.call, functools.partial(self._compute, supported=True), self._decompose
        )
        self.complex = ComplexOperators(memory, self._recording, self._decompose)
        self.tf32_settings = {device.tf32_settings()}  # at the start, and at each computation
        self._default_dtype = torch.get_default_dtype()
        self._outermost: Operator | None = None
        self._can_avoid_fixing = False  # the composite being recorded has a Python form too
        self.hook = internals.OperatorHook(self._enter)

    def record(self, event: Event) -> None:
        """Append an event, and forget the known value of any buffer that it may overwrite."""
        for view in event.views if self._literals and not isinstance(event, Compute) else ():
            self._literals.pop(view.buffer, None)
            if (storage := view.buffer.storage) is not None:  # other inputs may share its memory
                self._literals = {b: n for b, n in self._literals.items() if b.storage != storage}
        if self.borrowed:
            self.borrowed.check(event)
        self._on_event(event)
        self.complex.notice(event)
        self._events.append(event)

    def _enter(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not internals.is_overload(operator):
            raise refusal(
                f"{operator.name()} takes functions as arguments, which cannot be exported"
            )
        if operator is aten.lift_fresh.default and not isinstance(args[0], internals.FakeTensor):
            made = self._literal(args[0])
            self.borrowed.add(self._memory.view(made).buffer, args[0])
            return made
        args, kwargs = trees.map_leaves((args, kwargs), self._memory.own)
        if self.borrowed and operator.namespace != "prim" and operator not in _PLAIN_SIZES:
            tensors = filter(torch.is_tensor, trees.leaves((args, kwargs)))
            self.borrowed.check_reads(map(self._memory.view, tensors))
        if operator in _PLAIN_SIZES and self._can_avoid_fixing:
            raise RuntimeError(f"{self._outermost} needs plain sizes")
        if operator.namespace == "prim" or operator in _PLAIN_SIZES:
            return self._memory.fake(operator, *args, **kwargs)
        if self._outermost is None:
            self.autocast.check(operator, args, kwargs)
        outer, self._outermost = self._outermost, self._outermost or operator
        try:
            return self._handle(operator, args, kwargs)
        except internals.DATA_DEPENDENT:
            raise refusal(
                f"{self._outermost} makes a size or a Python value out of a tensor's contents, "
                "which cannot be exported"
            ) from None
        except internals.CANNOT_FAKE:
            raise refusal(self._target.why_not(self._outermost, operator)) from None
        finally:
            self._outermost = outer

    def _handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__ if operator.namespace == "aten" else ""
        self.stored.check_call(name, operator, args, kwargs)
        if name == "copy_" and self._memory.view(args[0]) != self._memory.view(args[1]):
            self._check_write(name, args[0], args[1:2])
        if (
            other := rewrites.rewritten(self.call, name, operator, args, kwargs)
        ) is not NotImplemented:
            return other
        if body := internals.custom_body(operator):
            self._outermost = None
            with self.hook, self._as_user():
                return body(*args, **kwargs)
        if (drawn := self.draws.record(name, operator, args, kwargs)) is not NotImplemented:
            return drawn
        if method := getattr(self, f"_aten_{name}", None):
            return method(*args, **kwargs)
        if name in VIEW_NAMES and not internals.is_composite(operator):
            return self._views.record(name, operator, args, kwargs)
        if name in (*_ALLOCATIONS, *_FILLED, *_FULL, "clone", "_to_copy") and "out" not in kwargs:
            return self._create(name, operator, args, kwargs)
        if internals.is_mutating(operator):
            return self._mutate(name, operator, args, kwargs)
        if name in MAKE_COMPLEX or involves_complex(args, kwargs):
            return self.complex.record(name, operator, args, kwargs)
        supported = self._target.supports(operator)
        if internals.is_composite(operator) and (operator.is_view or not supported):
            return self._decompose(operator, args, kwargs)
        return self._compute(operator, args, kwargs, supported)

    def _decompose(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Record a composite operator as the operators that it is made of.

        Many of PyTorch's C++ composites need plain sizes. Their Python forms are used where there
        are any, and otherwise the sizes are fixed.
        """
        in_python = None if internals.is_mutating(operator) else internals.decomposition(operator)
        recorded, outer = len(self._events), self._can_avoid_fixing
        self._can_avoid_fixing = in_python is not None
        try:
            if operator.namespace not in ("aten", "prims"):  # its body may be the user's Python
                with self.hook, self._as_user():
                    return internals.call_kernel(operator, args, kwargs)
            with self.hook:
                return internals.decompose(operator, args, kwargs)
        except RuntimeError:
            if not (in_python and self._path.symbolic):
                raise
        finally:
            self._can_avoid_fixing = outer
        del self._events[recorded:]
        with self.hook:
            return in_python(*args, **kwargs)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Record the operators that our own code calls within the block."""
        with internals.unobserved(), self.hook, self._path.oblivious():
            yield

    def call(self, operator: Operator, *args: Any, **kwargs: Any) -> Any:
        """Run and record an operator as if the user's code had called it."""
        return self._enter(operator, args, kwargs)

    # Views where the layout allows, and copies otherwise

    def is_contiguous(self, tensor: Any, memory_format: Any = None) -> bool:
        view = self._memory.view(tensor)
        order = _ORDERS.get(memory_format, range(len(view.sizes)))
        with self._path.oblivious(False):
            fits = len(order) == len(view.sizes)
            return fits and self._path.decide(is_packed(view.sizes, view.strides, order))

    def contiguous(self, tensor: Any, memory_format: Any = None) -> Any:
        if self.is_contiguous(tensor, memory_format):
            return tensor
        wanted = memory_format if memory_format in _ORDERS else torch.contiguous_format
        return self.call(aten.clone.default, tensor, memory_format=wanted)

    _aten_contiguous = contiguous

    def _aten_reshape(self, tensor: Any, sizes: Any) -> Any:
        try:
            return self.call(aten.view.default, tensor, sizes)
        except (RuntimeError, ValueError):
            copy = self.call(aten.clone.default, tensor, memory_format=torch.contiguous_format)
            return self.call(aten.view.default, copy, sizes)

    def _aten_lift_fresh(self, tensor: Any) -> Any:
        return tensor

    _aten_detach_ = _aten_lift_fresh

    # New tensors, fills and copies

    def _create(self, name: str, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Record an operator that allocates a tensor, and the fill or copy that initialises it."""
        result = self._memory.run(operator, args, kwargs)
        asked = None
        if name in ("empty_strided", "new_empty_strided"):
            asked = tuple(map(self._path.expr, args[-1]))
        result = self._memory.new(result)
        view = self._memory.view(result)
        order = view.buffer.order[: len(view.sizes)]  # without that of a complex number's parts
        if asked and not self._path.decide(is_packed(view.sizes, asked, order)):
            # The requested strides are not dense. Any padding is part of the allocation, so
            # allocate a flat buffer and return a strided view of it.
            span = 1 + sum((n - 1) * stride for n, stride in zip(*args[-2:], strict=True))
            flat = self.call(aten.empty.memory_format, [torch.sym_max(span, 0)], dtype=view.dtype)
            return self.call(aten.as_strided.default, flat, *args[-2:])
        if name in _FILLED or name in _FULL:
            named = internals.named_arguments(operator, args, kwargs)
            self._aten_fill_(result, _FILLED[name] if name in _FILLED else named[_FULL[name]])
        elif name not in _ALLOCATIONS and involves_complex(result, args[0]):
            self.complex.copy(result, args[0])
        elif name not in _ALLOCATIONS:
            self.record(Copy(view, self._memory.view(args[0]), user_site()))
        is_alike = name.endswith("_like") or name in ("clone", "_to_copy")
        if is_alike and kwargs.get("memory_format") in (None, torch.preserve_format):
            source = self._memory.view(args[0])
            view.buffer.made_like, asked = source.buffer.made_like or source.buffer, source.strides
            view.buffer.template = source
        return self._memory.with_free_strides(result, asked) if asked else result

    def _literal(self, tensor: torch.Tensor) -> Any:
        """Record a tensor whose values are written in the code, as in torch.tensor([1, 2])."""
        with internals.unobserved():
            shape, dtype, count = tensor.shape, tensor.dtype, tensor.numel()
            tensor = tensor.clone()  # its memory may be an array's, which the code changes later
            key = (dtype, shape, contents(tensor))
            values = tensor.reshape(-1).tolist() if count <= rewrites.MAX_SPELLED_OUT else None
        if values is None or (count > 1 and self._target.holds_data):
            return self.call(aten.clone.default, self._memory.constant(tensor, key))
        return rewrites.spelled_out(self.call, values, shape, dtype)

    def _aten_fill_(self, tensor: Any, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._aten_copy_(tensor, value)
        if involves_complex(tensor, value):
            return self.complex.copy(tensor, value)
        view = self._memory.view(tensor)
        # PyTorch lets a scalar of 16 bits overflow to infinity, and `where` relies on that.
        if view.sizes or view.dtype not in (torch.float16, torch.bfloat16):
            self.stored.check(value, view.dtype)
        number = int(value) if isinstance(value, bool | torch.SymBool) else value
        self.record(Fill(view, self._path.expr(number), user_site()))
        if not view.buffer.sizes and view.is_whole and not isinstance(value, internals.SYMBOLIC):
            with internals.unobserved():
                self._literals[view.buffer] = torch.full((), value, dtype=view.dtype).item()
        return tensor

    def _aten_zero_(self, tensor: Any) -> Any:
        return self._aten_fill_(tensor, 0)

    def _aten_copy_(self, target: Any, source: Any, non_blocking: bool = False) -> Any:
        if involves_complex(target, source):
            return self.complex.copy(target, source)
        buffer = self._memory.view(source).buffer
        if buffer in self._literals and self._memory.view(source).dtype == buffer.dtype:
            with internals.unobserved():
                held = torch.tensor(self._literals[buffer], dtype=buffer.dtype)
                value = held.to(target.dtype).item()
            return self._aten_fill_(target, value)
        while source.dim() > target.dim():
            source = self.call(aten.view.default, source, source.shape[1:])
        source = self.call(aten.expand.default, source, target.shape)
        self.record(Copy(self._memory.view(target), self._memory.view(source), user_site()))
        return target

    def _aten__local_scalar_dense(self, tensor: Any) -> Any:
        """Tensor.item(), which works only for known scalars and for the model's own tensors."""
        view = self._memory.view(tensor)
        source = view.buffer.source
        if any(size != 1 for size in view.sizes if size.is_Integer):
            raise RuntimeError("a tensor with several elements cannot be converted to a scalar")
        if view.buffer in self._literals and view.dtype == view.buffer.dtype:
            return self._literals[view.buffer]
        as_stored = view.dtype == view.buffer.dtype and not involves_complex(tensor)
        if source is None or source.is_input or not as_stored or self._constants.in_place:
            if view.dtype == torch.bool and self._plain:
                return self._plain.outcome([*self.draws.seeds.launches(), *self._events], view)
            message = (
                "this reads a tensor's value into Python (.item(), a condition or an index), "
                "which an op cannot do"
            )
            if view.dtype == torch.bool:
                raise refusal(message, kind=TensorTestError)
            raise refusal(message)
        self._constants.inspected.add(source.index)
        position = self._path.plain(self._path.number(view.offset)) // view.dtype.itemsize
        with internals.unobserved():
            real = self._constants.tensors[source.index]
            real = torch.view_as_real(real.resolve_conj()) if real.is_complex() else real
            if self._constants.keeps_gaps:
                return real.as_strided((), (), real.storage_offset() + position).item()
            return real.permute(view.buffer.order).reshape(-1)[position].item()

    _aten_item = _aten__local_scalar_dense

    def _aten_is_nonzero(self, tensor: Any) -> bool:
        return bool(self._aten_item(tensor))

    # Everything else

    def _aten__fft_r2c(self, tensor: Any, *options: Any) -> Any:
        arguments = (self.complex.resolved(tensor), *options)
        pairs = self._compute(transform_to_pairs, arguments, {}, supported=True)
        result = self._memory.new(self._memory.run(aten._fft_r2c.default, arguments, {}))
        return self._aten_copy_(result, self.call(aten.view_as_complex.default, pairs))

    def _aten_batch_norm(self, *args: Any) -> Any:
        """PyTorch's form branches on an empty input, which adds a path with other operators."""
        x, *vectors, training, momentum, eps, _ = args
        if (
            training
            or x.dim() < 2
            or any(vector is None for vector in vectors[2:])
            or any(vector.shape != x.shape[1:2] for vector in vectors if vector is not None)
        ):
            return self._decompose(aten.batch_norm.default, args, {})
        inference = aten._native_batch_norm_legit_no_training.default
        return self.call(inference, x, *vectors, momentum, eps)[0]

    def _aten__nested_tensor_from_mask_left_aligned(self, *_: Any) -> NoReturn:
        raise refusal(
            "nn.TransformerEncoder reads its padding mask's values here, to choose nested tensors, "
            "which cannot be exported; make it with enable_nested_tensor=False"
        )

    def _aten__assert_async(self, condition: Any, assert_msg: str = "an assertion failed") -> None:
        # The message becomes a string in a kernel's source.
        message = re.sub(r"[^\w .,:;!?()<>=+*/-]", " ", assert_msg, flags=re.ASCII)
        self._record_compute(aten._assert_async.msg, (condition, message), {}, [])

    def _mutate(self, name: str, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Record an in-place or out= operator as its functional form followed by copies."""
        twin = internals.functional_twin(operator)
        if twin is None or name in ("resize_", "resize_as_", "set_"):
            if internals.is_composite(operator):
                return self._decompose(operator, args, kwargs)
            return self._mutate_aside(operator, args, kwargs)
        functional, names = twin
        named = internals.named_arguments(operator, args, kwargs)
        targets = [named[target] for target in names]
        options = {key: value for key, value in kwargs.items() if key not in names}
        if "out" in kwargs and _lacks_dtype(functional, args, options):
            options["dtype"] = kwargs["out"].dtype
        result = self.call(functional, *args, **options)
        if functional.is_view:
            self._memory.become(args[0], result)
            return args[0]
        values = trees.leaves(result if len(names) > 1 else [result])
        # A `value` is read as a number before anything is written.
        read = [given for key, given in named.items() if key not in (*names, "value")]
        for index, (target, value) in enumerate(zip(trees.leaves(targets), values, strict=True)):
            if not isinstance(target, torch.Tensor) or target.shape != value.shape:
                raise refusal(f"{operator} would have to resize the tensor that it writes")
            if not torch.can_cast(value.dtype, target.dtype):
                raise RuntimeError(f"a result of {value.dtype} cannot be cast to {target.dtype}")
            if name.startswith("_foreach_"):
                self._check_write(name, target, [x[index] for x in read if isinstance(x, list)])
            else:
                self._check_write(name, target, read)
            self._aten_copy_(target, value)
        if name.startswith("_foreach_"):
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _check_write(self, name: str, target: torch.Tensor, read: Any) -> None:
        operands = (self._memory.view(x) for x in trees.leaves(read) if isinstance(x, torch.Tensor))
        overlap.check_write(self._path, name, self._memory.view(target), operands)

    def _mutate_aside(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Record an operator that updates arguments besides its results, as batch norm does."""
        twin = internals.pure_twin(operator)
        if twin is None:
            raise refusal(f"{operator} changes a tensor in a way that cannot be exported")
        functional, names = twin
        named = internals.named_arguments(operator, args, kwargs)
        results = self.call(functional, *args, **kwargs)
        for name, value in zip(names, results[-len(names) :], strict=True):
            if named[name] is not None:
                self._aten_copy_(named[name], value)
        own = results[: -len(names)]
        return own[0] if len(own) == 1 else own

    def _compute(self, operator: Operator, args: Any, kwargs: Any, supported: bool) -> Any:
        """Record an ordinary operator, or refuse one that the target does not support."""
        known = operator.namespace in ("aten", "prims")
        shapes = SHAPE_FUNCTIONS.get(operator) or STATISTIC_SHAPES.get(operator, operator)
        shapes = attention.shape_function(shapes, args, kwargs)
        run = (
            self._memory.run_as_on_gpu
            if operator.overloadpacket in _AS_ON_GPU
            else self._memory.run
        )
        laid_out = self._memory.in_formats(operator, (args, kwargs))
        result = run(shapes, *laid_out) if known or supported else None
        made = [item for item in trees.leaves(result) if isinstance(item, torch.Tensor)]
        if known and not made:
            return result  # a question about shapes, or an assertion
        if involves_complex(made) and not internals.is_composite(operator):
            raise refusal(f"{self._outermost} is not supported, as it gives complex numbers")
        given = [item for item in trees.leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        aliased = {*map(internals.storage_id, given)} & {*map(internals.storage_id, made)}
        if aliased and internals.is_composite(operator):
            return self._decompose(operator, args, kwargs)
        if not supported:
            raise refusal(self._target.why_not(self._outermost, operator))
        unheeded.check_determinism(self._outermost, operator, args, kwargs)
        unheeded.check_default_dtype(self._outermost, self._default_dtype, args, kwargs, made)
        result = gpu_layouts.corrected(self._memory, self._outermost, operator, laid_out, result)
        items = result if isinstance(result, tuple | list) else [result]
        results = [None if item is None else self._memory.new(item) for item in items]
        self._record_compute(operator, args, kwargs, results)
        if self._attention_strides and operator in attention.OPERATORS:
            return self._as_probed(results[0])
        return type(result)(results) if isinstance(result, tuple | list) else results[0]

    def _as_probed(self, result: Any) -> Any:
        """The latest attention's result, with the strides that a probe wants for it."""
        number = sum(map(attention.is_call, self._events)) - 1
        if (wanted := self._attention_strides.get(number)) is None:
            return result
        layout = dataclasses.replace(
            self._memory.view(result), strides=(*(ZERO + s for s in wanted),)
        )
        return self._memory.like(result, layout)

    def _record_compute(
        self, operator: Operator, args: Any, kwargs: Any, results: list[Any]
    ) -> None:
        views: list[View] = []
        numbers: list[Expr] = []

        def operand(value: Any, path: trees.KeyPath) -> Any:
            if isinstance(value, torch.Tensor):
                views.append(self._memory.view(value))
                return Operand(True, len(views) - 1)
            if isinstance(value, torch.SymBool) or (
                isinstance(value, torch.SymFloat)
                and not self._target.takes_variable(operator, path[0])
            ):
                value = self._path.plain(value)
            if isinstance(value, bool) or not isinstance(value, (int, float, *internals.SYMBOLIC)):
                return value
            numbers.append(self._path.expr(value))
            return Operand(False, len(numbers) - 1)

        # Lists become tuples, so that the event can be hashed.
        positional, named = (
            trees.fold(given, operand, lambda _, items: tuple(items.values()))
            for given in (args, kwargs)
        )
        arguments = (positional, tuple(zip(kwargs, named, strict=True)))
        made = tuple(None if item is None else self._memory.view(item) for item in results)
        self.tf32_settings.add(device.tf32_settings())
        site, rounds = user_site(), tf32.allowed(operator, views)
        able = attention.back_ends(operator, views)
        self.record(Compute(operator, arguments, (*views,), (*numbers,), made, site, rounds, able))
