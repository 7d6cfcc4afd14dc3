"""Turns a jitted call on PyTorch's fake tensors, as in torch.compile, into a custom operator.

At run time, the operator calls the function through the native dispatcher. At trace time, the
variant for the current sizes tells which inputs the operator writes and what shapes it returns, and
the variant's guards are added to the graph's guards.
"""

import concurrent.futures
import contextvars
import copy
import re
from collections.abc import Callable
from typing import Any

import torch

from ... import _native
from ..._native import Leaf
from ...errors import refusal
from ...ir.dtypes import TORCH_DTYPES
from ...runtime import callee, calling, internals
from ...support import trees
from .arguments import Arguments
from .shapes import output_layouts
from .variants import JitVariant, Variants, refuse_gradients

_operators: dict[str, Callable[..., Any]] = {}


def call_as_operator(variants: Variants, call: Arguments) -> Any:
    refuse_gradients(call)
    call.leaves = [float(x) if isinstance(x, torch.SymFloat) else x for x in call.leaves]
    variant, example = _variant_for(variants, call)
    if variant.reads_autocast and internals.any_autocast_enabled():
        raise refusal(f"{variants.name} asks about autocast, so it cannot be compiled under it")
    for i in variant.fixed & {*call.positions(Leaf.Int)}:
        call.leaves[i] = int(call.leaves[i])
    data, (tensors, scalars) = variant.op._data, variant.split(call)
    layouts = output_layouts(variant.op, (tensors, scalars), variant.split(example))
    new = [i for i, output in enumerate(data.outputs) if output.input < 0]
    numbers = [n for i in new for n in (*layouts[i][0], *layouts[i][1])]
    made = _operator(variants, variant, call)(*call.leaves, numbers)
    fresh = iter([made] if len(new) == 1 else made or ())
    results = [
        next(fresh) if o.input < 0 else _view(tensors[o.input], o, layout, variants.name)
        for o, layout in zip(data.outputs, layouts, strict=True)
    ]
    return calling.Convention.of(data).result(results)


def _view(base: torch.Tensor, output: _native.Output, layout: Any, name: str) -> torch.Tensor:
    """Rebuild an output that is a view of the input `base`, with PyTorch's own view operators."""
    sizes, strides, offset = layout
    if TORCH_DTYPES[output.dtype_code, output.dtype_bits] != base.dtype:
        raise refusal(f"{name} returns an input as another dtype, which cannot be compiled")
    if offset == 0 and [*sizes] == [*base.shape] and [*strides] == [*base.stride()]:
        return base
    # as_strided would need the input's own offset, on which the graph has no guard.
    whole, _ = _dense_order(base.shape, base.stride())
    order, count = _dense_order(sizes, strides)
    if whole is None or order is None:
        raise refusal(
            f"{name} returns a view with gaps, which cannot be compiled; slice outside it"
        )
    part = base.permute(whole).view(-1).narrow(0, offset // base.itemsize, count)
    return part.view([sizes[dim] for dim in order]).permute([*map(order.index, range(len(order)))])


def _dense_order(sizes: Any, strides: Any) -> tuple[list[int] | None, Any]:
    """The dimensions of a dense layout, outermost first, and its element count; else (None, 0)."""
    order = sorted(range(len(sizes)), key=lambda dim: -internals.hint_of(strides[dim]))
    count = 1
    for dim in reversed(order):
        if sizes[dim] != 1 and strides[dim] != count:
            return None, 0
        count *= sizes[dim]
    return order, count


def _variant_for(variants: Variants, call: Arguments) -> tuple[JitVariant, Arguments]:
    """Make a call with real tensors like the traced ones; return its variant and that call."""

    def hinted(numbers: Any, name: str) -> list[int]:
        hints = [*map(internals.hint_of, numbers)]
        if None in hints:
            raise refusal(f"a size of {name} depends on data, so {variants.name} cannot be traced")
        return hints

    recipes = {
        id(x): (hinted(x.shape, name), hinted(x.stride(), name), x.dtype, x.device, x.requires_grad)
        if isinstance(x, torch.Tensor)
        else hinted([x], name)[0]
        for x, name in zip(call.leaves, call.names, strict=True)
    }

    def find() -> tuple[JitVariant | None, Arguments]:
        made = {key: _example(*r) if isinstance(r, tuple) else r for key, r in recipes.items()}
        example = copy.copy(call)
        example.leaves = [made[id(leaf)] for leaf in call.leaves]
        with torch.no_grad():
            return variants.find(example), example

    # Capture in a new thread, where none of the modes of PyTorch's tracer are active.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        variant, example = pool.submit(contextvars.copy_context().run, find).result()
    if variant is None:
        raise refusal(f"{variants.name} has reached its limit of variants; raise max_variants")
    return variant, example


def _example(
    sizes: list[int], strides: list[int], dtype: torch.dtype, device: torch.device, flagged: bool
) -> torch.Tensor:
    """A real tensor with this layout, whose contents only an autotuner's runs will read.

    Integer tensors hold zeros, which are valid as indices.
    """
    span = 1 + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True) if n)
    memory = torch.zeros(span, dtype=dtype, device=device)
    if dtype.is_floating_point and dtype.itemsize > 1:
        memory.normal_(generator=torch.Generator(device).manual_seed(0))
    return memory.as_strided(sizes, strides).requires_grad_(flagged)


def _operator(variants: Variants, variant: JitVariant, call: Arguments) -> Callable[..., Any]:
    """The custom operator for a variant, which is registered on first use.

    Its name includes a digest of the op, so that PyTorch's compile caches never return a graph that
    was built for a different op.
    """
    data = variant.op._data
    slots = call.positions(Leaf.Tensor)
    targets = [call.leaves[slots[i]] for i in callee.written_inputs(data)]
    # torch.compile may pass a copy of a written input, and must then copy the input's aliases with
    # it. So the aliases are declared as written too.
    written = {i for i in slots if any(internals.is_alias(call.leaves[i], t) for t in targets)}
    digest = _native.digest(bytes(variant.op) + f"{variant.form_text} {sorted(written)}".encode())
    label = re.sub(r"[^A-Za-z0-9]+", "_", variants.name).rstrip("_").lstrip("_0123456789")
    name = f"kernship::{label}_{digest}"
    if name in _operators:
        return _operators[name]
    new = {i: output for i, output in enumerate(data.outputs) if output.input < 0}
    form = copy.copy(call)
    form.leaves = []

    def returned(tensors: list[torch.Tensor]) -> Any:
        return tensors[0] if len(tensors) == 1 else tuple(tensors) or None

    def run(*values: Any) -> Any:
        result = variants.dispatcher.call(form.filled(values[:-1]), form.keywords)
        if result is NotImplemented:
            actual = copy.copy(form)
            actual.leaves = [*values[:-1]]
            result = variants.run(actual)
        outputs = [leaf for leaf in trees.leaves(result) if isinstance(leaf, torch.Tensor)]
        return returned([outputs[i] for i in new])

    def fake(*values: Any) -> Any:
        numbers, made = iter(values[-1]), []
        for output in new.values():
            sizes, strides = ([next(numbers) for _ in output.sizes] for _ in range(2))
            dtype = TORCH_DTYPES[output.dtype_code, output.dtype_bits]
            made.append(torch.empty_strided(sizes, strides, dtype=dtype, device=variant.device))
        return returned(made)

    types = {Leaf.Tensor: "Tensor", Leaf.Int: "SymInt", Leaf.Float: "float"}
    parameters = "".join(
        f"Tensor(m{i}!) x{i}, " if i in written else f"{types[kind]} x{i}, "
        for i, kind in enumerate(call.kinds)
    )
    schema = f"({parameters}SymInt[] layouts) -> ({', '.join(['Tensor'] * len(new))})"
    mutated = [f"x{i}" for i in sorted(written)]
    # The tag keeps torch.compile from merging two calls that draw, or folding one to a constant.
    tags = [torch.Tag.nondeterministic_seeded] if variant.op._native.is_random() else []
    _operators[name] = torch.library.custom_op(
        name, run, mutates_args=mutated, schema=schema, tags=tags
    )
    _operators[name].register_fake(fake)  # type: ignore[attr-defined]
    return _operators[name]
