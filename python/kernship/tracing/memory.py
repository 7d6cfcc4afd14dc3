"""Tracks the buffer, offset, sizes and strides behind each fake tensor of a trace."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from ..errors import Site, refusal, user_site
from ..ir.dtypes import dtype_code
from ..ir.events import Buffer, Derivation, Source, View
from ..support import trees
from ..symbolic.functions import (
    ONE,
    ZERO,
    Expr,
    Sizes,
    at_most,
    cancelled,
    contiguous_strides,
    equal,
)
from . import internals
from .complex_views import on_pairs
from .device import CPU, CUDA
from .path import TracePath
from .shape_memo import KnownResults, ShapeMemo
from .signature import MAX_RANK, TensorSpec

CHANNELS_LAST: dict[int, tuple[int, ...]] = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}  # by the rank

# The strides that an operator is told an operand has, by the operator and that operand's shape.
type Formats = Mapping[tuple[object, tuple[Any, ...]], Sizes]


@dataclass
class Constants:
    """Real tensors that the code uses besides its inputs, such as a model's weights.

    Each has the same index in all traces of a capture.
    """

    tensors: list[torch.Tensor] = field(default_factory=list)
    # Indices of the tensors whose values Python code has read, as with .item().
    inspected: set[int] = field(default_factory=set)
    _indices: dict[object, int] = field(default_factory=dict)
    # The indices of those that are dense in no order of their dimensions.
    with_gaps: set[int] = field(default_factory=set)
    keeps_gaps: bool = False  # or else the code is given dense tensors in their place
    in_place: bool = False  # under `ks.jit` an op runs on these very tensors, which may change

    @property
    def literals(self) -> set[int]:
        """The indices of the tensors that the code itself has made from Python's data."""
        return {index for key, index in self._indices.items() if key != id(self.tensors[index])}

    def index(self, tensor: torch.Tensor, key: object) -> int:
        if key not in self._indices:
            self._indices[key] = len(self.tensors)
            self.tensors.append(tensor)
        return self._indices[key]

    def copy(self) -> "Constants":
        sets = {*self.inspected}, {**self._indices}, {*self.with_gaps}
        return Constants([*self.tensors], *sets, self.keeps_gaps)


def strides_in(order: Sequence[int], sizes: Sequence[Expr]) -> Sizes:
    """The strides of a dense tensor whose dimensions lie in `order`, outermost first."""
    by_position = contiguous_strides([sizes[dim] for dim in order])
    return tuple(by_position[order.index(dim)] for dim in range(len(sizes)))


def root_view(buffer: Buffer) -> View:
    """The view of a whole buffer, in the buffer's own shape and layout."""
    return View(buffer, buffer.dtype, ZERO, buffer.sizes, strides_in(buffer.order, buffer.sizes))


def is_packed(sizes: Sizes, strides: Sizes, order: Sequence[int]) -> Expr:
    """The condition under which a view is dense in this order of dimensions."""
    return _is_packed(tuple(sizes), tuple(strides), strides_in(order, sizes))


@functools.lru_cache(maxsize=4096)
def _is_packed(sizes: Sizes, strides: Sizes, wanted: Sizes) -> Expr:
    fits = (
        equal(size, ONE) | equal(stride, packed)
        for size, stride, packed in zip(sizes, strides, wanted, strict=True)
    )
    return sympy.Or(sympy.And(*fits), *(equal(size, ZERO) for size in sizes))


class Memory:
    """Creates the fake tensors of one trace, and maps each to its `View` of a `Buffer`."""

    def __init__(
        self, path: TracePath, constants: Constants, results: KnownResults, formats: Formats
    ) -> None:
        self._path, self._constants, self._formats = path, constants, formats
        self.mode = internals.fake_mode(path.environment)
        self._memo = ShapeMemo(path, self.mode, results)
        self._views: dict[int, tuple[torch.Tensor, View]] = {}
        self._dense: dict[tuple[Sizes, Sizes], tuple[Sizes, Sizes, tuple[int, ...]]] = {}
        self._held: dict[int, torch.Tensor] = {}
        self._sources: set[int] = set()  # the ids of the fakes for inputs and for `_held`
        # For those of them that were reshaped in place: the first view, and the first such line.
        self._reshaped: dict[int, tuple[View, Site]] = {}

    def fake(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call an operator on fake tensors without recording it."""
        with internals.faking(self.mode):
            return operator(*args, **kwargs)

    def run(self, operator: Any, args: Any, kwargs: Any, oblivious: bool = True) -> Any:
        """Like `fake`, but with `oblivious` first try it under `TracePath.oblivious`."""
        run = functools.partial(self._run, operator, args, kwargs, oblivious)
        return self._memo.call(operator, args, kwargs, oblivious, run)

    def _run(self, operator: Any, args: Any, kwargs: Any, oblivious: bool) -> Any:
        if oblivious and self._path.symbolic:
            # If this fails, retry below with the true sizes. The code may be on a path that works
            # only at size 0 or 1, or PyTorch may have divided by a size that it was told is not 0.
            failures = (RuntimeError, ValueError, ZeroDivisionError)
            with contextlib.suppress(*failures), self._path.oblivious():
                return self.fake(operator, *args, **kwargs)
        with self._path.oblivious(False):
            return self.fake(operator, *args, **kwargs)

    def run_as_on_gpu(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Like `run`, for an operator whose results have other dtypes or shapes on the CPU."""

        def moved(value: Any, device: torch.device) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            with internals.without_function_modes():
                return self._fresh(value.dtype, device, value.shape, value.stride())

        def run() -> Any:
            given = trees.map_leaves((args, kwargs), lambda value: moved(value, CUDA))
            return trees.map_leaves(self.run(operator, *given), lambda value: moved(value, CPU))

        return self._memo.call(operator, args, kwargs, CUDA, run)

    def in_formats(self, operator: Any, arguments: Any) -> Any:
        """The arguments from which an operator's results get their layout. A probe changes them."""

        def restrided(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            view = self.view(value)
            strides = self._formats.get((operator, tuple(map(int, view.sizes))))
            return self._empty(view.dtype, view.sizes, strides) if strides else value

        return trees.map_leaves(arguments, restrided) if self._formats else arguments

    def _empty(self, dtype: torch.dtype, sizes: Sizes, strides: Sizes) -> Any:
        numbers = ([*map(self._path.number, exprs)] for exprs in (sizes, strides))
        return self._fresh(dtype, CPU, *numbers)

    def _fresh(self, dtype: torch.dtype, device: torch.device, sizes: Any, strides: Any) -> Any:
        with self._path.oblivious():
            layout = internals.Layout(dtype, device, sizes, strides, 0)
            return internals.fake_with(self.mode, layout, None)

    def _source(self, buffer: Buffer, strides: Sizes) -> torch.Tensor:
        tensor: torch.Tensor = self._empty(buffer.dtype, buffer.sizes, strides)
        self._sources.add(id(tensor))
        return self._keep(tensor, self._measure(tensor, buffer, None))

    def input(self, index: int, spec: TensorSpec) -> torch.Tensor:
        sizes = tuple(self._path.expr(self._path.number(size)) for size in spec.sizes)
        buffer = Buffer(spec.dtype, sizes, spec.order, Source(True, index), storage=spec.storage)
        return self._source(buffer, spec.strides)

    def constant(self, tensor: torch.Tensor, key: object = None) -> torch.Tensor:
        """The fake for a real tensor. An export stores one with gaps as a contiguous copy."""
        index = self._constants.index(tensor, key or id(tensor))
        if index not in self._held:
            with internals.unobserved():
                if internals.is_subclass_with_dispatch(tensor) or tensor.is_meta:
                    raise refusal(f"a {type(tensor).__name__} on {tensor.device} has no plain data")
                dtype_code(tensor.dtype)
                order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
                if not tensor.permute(order).is_contiguous():
                    self._constants.with_gaps.add(index)
                if tensor.is_contiguous() or index in self._constants.with_gaps:
                    order.sort()
                sizes = tuple(map(sympy.Integer, tensor.shape))
                buffer = Buffer(tensor.dtype, sizes, tuple(order), Source(False, index))
                given = tuple(map(sympy.Integer, tensor.stride()))
            # A stride at a size of 1 reaches no element, but can make a convolution channels-last.
            as_given = self._constants.keeps_gaps
            fake = self._source(buffer, given if as_given else strides_in(order, sizes))
            self._held[index] = fake if as_given else self.with_free_strides(fake, given)
            self._sources.add(id(self._held[index]))
        return self._held[index]

    def check_layouts_kept(self) -> None:
        """Refuse code that leaves an input or one of the model's tensors with another layout."""
        for key, (first, site) in self._reshaped.items():
            if (source := first.buffer.source) and self._views[key][1] != first:
                whose = "an argument" if source.is_input else "one of the model's tensors"
                raise refusal(
                    f"this changes the shape of {whose} in place, which a captured call would not "
                    "do; make a view instead, as with unsqueeze for unsqueeze_",
                    site,
                )

    def own(self, value: Any) -> Any:
        """Replace a real tensor with its fake from `constant`. Return any other value unchanged."""
        real = isinstance(value, torch.Tensor) and not isinstance(value, internals.FakeTensor)
        return self.constant(value) if real else value

    def original(self, value: Any) -> Any:
        """The opposite of `own`."""
        source = self.view(value).buffer.source if id(value) in self._sources else None
        return self._constants.tensors[source.index] if source and not source.is_input else value

    def view(self, tensor: torch.Tensor) -> View:
        if id(tensor) not in self._views and id(tensor := self.own(tensor)) not in self._views:
            raise refusal(
                "this uses a tensor that was kept from an earlier call or made unobserved"
            )
        return self._views[id(tensor)][1]

    def _measure(self, tensor: Any, buffer: Buffer, derivation: Derivation | None) -> View:
        """Read a fake tensor's offset, sizes and strides into a `View` of `buffer`."""
        expr = self._path.expr
        with internals.without_function_modes():
            dtype = tensor.dtype
            start = expr(tensor.storage_offset())
            offset = start if start is ZERO else start * dtype.itemsize
            sizes, strides = tuple(map(expr, tensor.shape)), tuple(map(expr, tensor.stride()))
        return View(buffer, dtype, offset, sizes, strides, derivation)

    def new(self, tensor: Any) -> Any:
        """Register an operator's result as a new dense buffer.

        Returns the tensor to use from here on, which is a replacement if the result was not laid
        out densely or is already registered.
        """
        view = self._layout(tensor)
        dtype_code(view.dtype)
        if len(view.sizes) > MAX_RANK:
            raise refusal(f"a tensor has more than {MAX_RANK} dimensions")
        given = view.sizes, view.strides
        sizes, strides, order = self._dense.get(given) or self._make_dense(view)
        if (sizes, strides) != given or view.offset != ZERO or id(tensor) in self._views:
            tensor = self._empty(view.dtype, sizes, strides)
        internals.set_lazy_bits(tensor, False, False)
        buffer = Buffer(view.dtype, sizes, order)
        return self._keep(tensor, View(buffer, view.dtype, ZERO, sizes, strides))

    def laid_out(self, tensor: Any, order: Sequence[int]) -> Any:
        """A tensor like an operator's result, with its dimensions in `order`."""
        sizes = tuple(map(cancelled, self._layout(tensor).sizes))
        return self._empty(tensor.dtype, sizes, strides_in(order, sizes))

    def order_of(self, tensor: Any) -> tuple[int, ...]:
        """The order of dimensions in an operator's result."""
        return self._make_dense(self._layout(tensor))[2]

    def lies_in(self, tensor: Any, order: Sequence[int]) -> bool:
        """Whether strides fall in this order in the example. Fixed sizes of 1 do not count."""
        view = self._layout(tensor)
        strides = self._in_example([view.strides[dim] for dim in order if view.sizes[dim] != 1])
        return strides == sorted(strides, reverse=True)

    def looks_channels_last(self, tensor: Any) -> bool:
        """Whether PyTorch would take it for that in the example."""
        view = self._layout(tensor)
        return internals.looks_channels_last(*map(self._in_example, (view.sizes, view.strides)))

    def _in_example(self, exprs: Sequence[Expr]) -> list[int]:
        return [int(self._path.domain.value(expr, self._path.point) or 0) for expr in exprs]

    def _layout(self, tensor: Any) -> View:
        return self._measure(tensor, Buffer(torch.uint8, (), ()), None)

    def _make_dense(self, view: View) -> tuple[Sizes, Sizes, tuple[int, ...]]:
        """The sizes, strides and order of dimensions of the buffer for such a result."""
        given = view.sizes, view.strides
        # PyTorch may write n as n * n // n, which would be undefined for an empty tensor.
        sizes, strides = (tuple(map(cancelled, exprs)) for exprs in given)
        order = self._order(dataclasses.replace(view, sizes=sizes, strides=strides))
        self._dense[given] = sizes, strides_in(order, sizes), order
        return self._dense[given]

    def with_free_strides(self, tensor: Any, strides: Sizes) -> Any:
        """A new tensor with these strides, if they differ from its own only at sizes of 1.

        Eager keeps such strides in a copy, although they reach no element.
        """
        view = self.view(tensor)
        dims = zip(view.sizes, view.strides, strides, strict=True)
        changed = {size for size, own, wanted in dims if own != wanted}
        if changed != {ONE} or view.dtype.is_complex:
            return tensor
        numbers = ([*map(self._path.number, exprs)] for exprs in (view.sizes, strides))
        other = self.run(torch.as_strided, (tensor, *numbers), {})
        return self.derived(other, Derivation("reshape", view))

    def derived(self, tensor: Any, derivation: Derivation) -> Any:
        """Register a tensor as a view of `derivation.parent`, and return it."""
        view = self._measure(tensor, derivation.parent.buffer, derivation)
        dtype_code(view.dtype)
        return self._keep(tensor, view)

    def like(self, tensor: torch.Tensor, layout: View) -> torch.Tensor:
        """A new tensor on `tensor`'s buffer, with the layout of a view from another trace."""
        sizes, strides = ([*map(self._path.number, e)] for e in (layout.sizes, layout.strides))
        offset = self._path.number(layout.offset) // layout.dtype.itemsize
        span = offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(sizes, strides, strict=True))
        room = self.fake(torch.empty, max(span, 0), dtype=layout.dtype)
        other: torch.Tensor = self.fake(torch.as_strided, room, sizes, strides, offset)
        internals.set_lazy_bits(other, *internals.lazy_bits(tensor))
        return self._keep(
            other,
            self._measure(
                other, self.view(tensor).buffer, Derivation("strided", self.view(tensor))
            ),
        )

    def become(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """Give `tensor` the layout and view of `other`, for operators that reshape in place."""
        if id(tensor) in self._sources:
            self._reshaped.setdefault(id(tensor), (self.view(tensor), user_site()))
        with internals.faking(self.mode), self._path.oblivious():
            tensor.as_strided_(other.shape, other.stride(), other.storage_offset())
        self._views[id(tensor)] = (tensor, self.view(other))

    def _keep(self, tensor: torch.Tensor, view: View) -> torch.Tensor:
        self._views[id(tensor)] = (tensor, on_pairs(view))
        return tensor

    def _order(self, view: View) -> tuple[int, ...]:
        """The order of dimensions, outermost first, in which a new tensor is dense.

        If there is no such order, returns the contiguous one.
        """
        inner, packed = list[int](), ONE
        left = [*reversed(range(len(view.sizes)))]
        filled = [at_most(1, size) for size in view.sizes]
        tests: list[Callable[[int], bool]] = [
            lambda dim: view.strides[dim] == packed and view.sizes[dim] == 1,
            lambda dim: view.strides[dim] == packed,
            lambda dim: self._path.domain.equal(view.strides[dim], packed, filled),
            lambda dim: view.sizes[dim] == 1,
            lambda dim: self._path.decide(
                equal(view.strides[dim], packed) | equal(view.sizes[dim], ONE)
            ),
        ]
        while left:
            dim = next((dim for test in tests for dim in left if test(dim)), None)
            if dim is None:
                return tuple(range(len(view.sizes)))
            left.remove(dim)
            inner.append(dim)
            packed *= view.sizes[dim]
        return tuple(reversed(inner))
