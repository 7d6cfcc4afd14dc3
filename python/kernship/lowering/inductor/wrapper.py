"""Runs the host code that Inductor has generated, and records its launches as events.

The host code only allocates, takes views, and launches. It gets `View`s in place of tensors.
"""

import dataclasses
import functools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from ...errors import Site
from ...frontends.cases import Case, Slots
from ...frontends.cuda.case import TracedLaunch
from ...frontends.requests import LaunchRequest
from ...frontends.triton.call import (
    CallBuilder,
    Constexpr,
    Role,
    TritonArgument,
    TritonCall,
    bind,
)
from ...frontends.triton.launch import TritonCase
from ...ir.events import Buffer, LaunchEvent, View
from ...ir.products import ProductEvent
from ...support import trees
from ...symbolic.functions import ZERO, Expr, Sizes, maximum, product, real
from ...symbolic.numbers import SYMBOLIC
from ...tracing import internals
from .. import primitives
from .kernels import GeneratedKernel, GeneratedModule
from .overlap import overlapping
from .shapes import Shapes

type Chooser = Callable[[GeneratedKernel, Mapping[str, Any]], Mapping[str, Any]]


class NoKernelError(Exception):
    """The host code calls one of ATen's kernels, which an op cannot. The message is its name."""


class _Names:
    """Stands in for a module: a call of `a.b.c(...)` becomes `handle("a.b.c", ...)`."""

    def __init__(self, path: str, handle: Callable[..., Any]) -> None:
        self._path, self._handle = path, handle

    def __getattr__(self, name: str) -> Any:
        if isinstance(dtype := vars(torch).get(name), torch.dtype) and self._path == "torch":
            return dtype
        return _Names(f"{self._path}.{name}", self._handle)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handle(self._path, *args, **kwargs)


class HostCode:
    """Runs one generated module. Its launches are appended to `launches`.

    `choose` picks a config, given a kernel and its arguments. With `wide`, kernels are not
    specialised on multiples of 16, since calls with such large tensors are rare.
    """

    def __init__(self, shapes: Shapes, site: Site, choose: Chooser, wide: bool) -> None:
        self._shapes, self._site, self._choose = shapes, site, choose
        self._wide = wide
        self.domain = shapes.domain
        self.launches: list[LaunchEvent | ProductEvent] = []
        self.allocated: set[Buffer] = set()
        # By the storage of a primitive's fake tensor: the tensor, its buffer and its offset there.
        self._storages: dict[int, tuple[torch.Tensor, Buffer, Expr]] = {}

    def run(
        self,
        module: GeneratedModule,
        symbols: Sequence[Expr],
        floats: Sequence[Expr],
        inputs: Sequence[View],
    ) -> Sequence[View]:
        scope: dict[str, Any] = {
            **{name: _Names(name, self._call) for name in ("torch", "aten", "extern_kernels")},
            **{
                name: types.SimpleNamespace(run=functools.partial(self._launch_generated, kernel))
                for name, kernel in module.kernels.items()
            },
            "empty_strided_cuda": self._allocate,
            "reinterpret_tensor": self._reinterpret,
            "get_raw_stream": lambda _: None,
            "copy_misaligned": lambda view: view,  # each launch has an alternative for that case
            "copy_if_misaligned": lambda view: view,
            "device": torch.device,
            "math": math,
            "inf": math.inf,
            "nan": math.nan,
            "float": torch.sym_float,
            "min": lambda *values: functools.reduce(torch.sym_min, values),
            "max": lambda *values: functools.reduce(torch.sym_max, values),
        }
        exec(module.host_code, scope)
        scalars = [types.SimpleNamespace(item=lambda expr=expr: expr) for expr in floats]
        outputs: Sequence[View] = scope["call"]([*self._shapes.numbers(symbols), *scalars, *inputs])
        return outputs

    def _exprs(self, numbers: Sequence[Any]) -> Sizes:
        return tuple(map(self.expr, numbers))

    def _allocate(self, sizes: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> View:
        layout = self._exprs(sizes), self._exprs(strides)
        span = sympy.expand(1 + sum((n - 1) * stride for n, stride in zip(*layout, strict=True)))
        count = product(layout[0])
        if count != 0 and sympy.expand(count) != span:
            count = maximum(span, ZERO)
        self.allocated.add(buffer := Buffer(dtype, (count,), (0,)))
        return View(buffer, dtype, ZERO, *layout)

    def _reinterpret(
        self, view: View, sizes: Sequence[Any], strides: Sequence[Any], offset: Any = 0
    ) -> View:
        start = view.offset + self.expr(offset) * view.dtype.itemsize
        return View(view.buffer, view.dtype, start, self._exprs(sizes), self._exprs(strides))

    def _call(self, path: str, *args: Any, **kwargs: Any) -> Any:
        name = path.removeprefix("torch.ops.")
        if path.startswith("torch.cuda."):
            return internals.unobserved() if "Guard" in path else None
        if name == "aten.view.dtype" and args[0].dtype.itemsize == args[1].itemsize:
            return dataclasses.replace(args[0], dtype=args[1], derivation=None)
        if name.startswith(f"{primitives.NAMESPACE}."):
            return self._primitive(primitives.PRIMITIVES[name.split(".")[1]], args, kwargs)
        raise NoKernelError(name.replace("extern_kernels.", "aten."))

    def _launch_generated(self, kernel: GeneratedKernel, *values: Any, stream: None) -> None:
        names = kernel.function.arg_names
        given = {
            name: value if isinstance(value, View) else self.expr(value)
            for name, value in zip(names, values, strict=False)
        }
        config = self._choose(kernel, given)
        arguments, views = [], list[View]()
        for position, name in enumerate(names):
            value: Any = given.get(name)
            kind, path = kernel.types.get(name, "constexpr"), (position,)
            if isinstance(value, View):
                arguments.append(
                    TritonArgument(name, path, Role.POINTER, value.offset, kind, len(views))
                )
                views.append(value)
            elif kind == "constexpr":
                constant = Constexpr(config[name] if value is None else int(value))
                arguments.append(TritonArgument(name, path, Role.CONSTANT, constant))
            else:
                role = Role.FLOAT if kind.startswith("fp") else Role.INT
                align = value.is_Integer or not self._wide
                arguments.append(TritonArgument(name, path, role, value, kind, align=align))
        arguments += [
            TritonArgument(name, (), Role.CONSTANT, Constexpr(value))
            for name, value in sorted(config.items())
            if name not in names
        ]
        structure, grid = tuple(range(len(names))), kernel.grid(given, config)
        self._record(TritonCall(Constexpr(kernel.function), (*arguments,), structure, grid), views)

    def _record(self, call: TritonCall, views: Sequence[View], *earlier: Case) -> None:
        request = LaunchRequest((*earlier, TritonCase(overlapping(call))))
        self.launches.append(LaunchEvent(request, tuple(views), self._site))

    # Primitives are ordinary wrappers, so they get fake tensors

    def _primitive(self, wrapper: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def fake(view: Any) -> Any:
            if not isinstance(view, View):
                return view
            tensor = self._shapes.empty(view.dtype, view.sizes, view.strides)
            self._storages[internals.storage_id(tensor)] = (tensor, view.buffer, view.offset)
            return tensor

        args, kwargs = trees.map_leaves((args, kwargs), fake)
        with self._shapes.mode, primitives.launching(self._launch_written, self._multiply):
            result = wrapper(*args, **kwargs)
        return trees.map_leaves(result, self._view)

    def _view(self, tensor: Any) -> View:
        if (storage := internals.storage_id(tensor)) not in self._storages:
            size = self.expr(tensor.untyped_storage().nbytes())
            self.allocated.add(buffer := Buffer(torch.uint8, (size,), (0,)))
            self._storages[storage] = (tensor, buffer, ZERO)
        _, buffer, start = self._storages[storage]
        offset = start + self.expr(tensor.storage_offset()) * tensor.itemsize
        layout = self._exprs(tensor.shape), self._exprs(tensor.stride())
        return View(buffer, tensor.dtype, offset, *layout)

    def _launch_written(self, kernel: Any, grid: Any, args: Any, kwargs: Any) -> None:
        slots = Slots(self)  # type: ignore[arg-type]  # Triton needs only the methods below
        preferred = kwargs.pop("preferred", None)
        earlier = [TracedLaunch(preferred).case(slots)] if preferred else []
        call = CallBuilder(slots, kernel).build(*bind(kernel, args, kwargs), grid)
        self._record(call, [*map(self._view, slots.tensors)], *earlier)

    def _multiply(self, describe: primitives.ProductDescriber) -> None:
        product = describe(slots := Slots(self))  # type: ignore[arg-type]
        self.launches.append(ProductEvent(product, (*map(self._view, slots.tensors),), self._site))

    # The part of the `Recorder` protocol that the Triton front end uses to read a launch

    def expr(self, number: Any) -> Expr:
        if isinstance(number, SYMBOLIC):
            return self._shapes.ours(internals.expr_of(number))
        return real(number) if isinstance(number, float) else sympy.sympify(number)

    def offset(self, tensor: torch.Tensor) -> Expr:
        return self._view(tensor).offset

    def compiled_in(self, expr: Expr) -> None:
        if primitives.ONE_PATH.get():
            self._shapes.decide(expr)
