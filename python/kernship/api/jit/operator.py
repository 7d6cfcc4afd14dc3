"""Turns a jitted call on PyTorch's fake tensors, as in torch.compile, into a custom operator.

At trace time, the variant for the current sizes tells which inputs the operator writes and what
shapes it returns, and the variant's guards are added to the graph's guards. At run time, the
operator runs that variant. An operator's results may not share memory, so it returns only the op's
new tensors, and the views are made in the graph.
"""

import concurrent.futures
import contextlib
import contextvars
import copy
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ... import _native
from ..._native import Leaf
from ...errors import UnsupportedError, refusal
from ...runtime import callee, calling, containers, internals, results
from ...runtime.sharing import fill
from ...runtime.tensors import described, output_dtypes
from ...runtime.views import view_of
from .arguments import Arguments
from .internals import plain_modules
from .shapes import OutputLayout, output_layouts
from .variants import JitVariant, Variants

type _Modes = tuple[bool, bool]  # whether gradients are on, and whether inference mode is

_operators: dict[str, Callable[..., Any]] = {}
_calls: list["GraphCall"] = []  # an operator's last argument is an index into this


class _NoOperatorError(UnsupportedError):
    """The call cannot be a node of a graph, and must run as it does outside one."""


def call_as_operator(variants: Variants, call: Arguments) -> Any:
    """A call under a tracer that runs Python code as it is, such as torch.export's."""
    try:
        traced = GraphCall(variants, call)
    except _NoOperatorError:
        return call.apply(call.function, call.leaves)
    return traced.convention.result(traced.outputs(call.leaves))


class GraphCall:
    """One jitted call within a graph. It is made from a call with fake tensors."""

    def __init__(self, variants: Variants, call: Arguments) -> None:
        self._variants, self._form = variants, copy.copy(call)
        for i in call.positions(Leaf.Tensor) if torch.is_grad_enabled() else ():
            if call.leaves[i].requires_grad:
                raise _NoOperatorError(f"{call.names[i]} needs a gradient")
        self._form.leaves = [float(x) if isinstance(x, torch.SymFloat) else x for x in call.leaves]
        self._modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        variant, example = _variant_for(variants, self._form, self._modes)
        self._variant, self._data = variant, variant.op._data
        self._dtypes, inputs = output_dtypes(self._data), len(self._data.inputs)
        self._new = [i for i, output in enumerate(self._data.outputs) if output.input < 0]
        # The new outputs and the views of them, with the output that each lies in.
        self._owners = {
            i: i if output.input < 0 else output.input - inputs
            for i, output in enumerate(self._data.outputs)
            if output.input not in range(inputs)
        }
        tensors, scalars = variant.split(example)
        self._example = described(tensors), scalars
        # The guard looks at the arguments that are objects, and only at the tensors' classes.
        self.guard = variant.guard
        blanks = _untraced(lambda: [*map(_emptied, tensors)])
        self._guarded = example.filled([None] * len(call.leaves)), blanks
        self._form.leaves = [*range(len(call.leaves))]
        self._tensors, self._scalars = variant.split(self._form)  # positions among the leaves
        self.convention = calling.Convention.of(self._data)
        self.recipe = results.recipe(self.convention.result_tree, self.convention.sharing.firsts)
        self._input_views(call.leaves, self._layouts(self._plain(call.leaves)))
        written = self._written(call.leaves)
        self._callee = callee.make_callee(
            variant.op._native, variant.device, callee.written_inputs(self._data), flat=True
        )
        self._operator = _operator(variants.name, variant, call.kinds, written, len(self._new))
        _calls.append(self)
        self._index = _calls.index(self)

    def state_holds(self) -> bool:
        """Whether the Python state that the function reads is as it was when it was traced."""
        # The compiled code may itself turn gradients off before it makes the call.
        if self._modes == (torch.is_grad_enabled(), torch.is_inference_mode_enabled()):
            return self.guard.objection(*self._guarded) is None
        with _in_modes(self._modes):
            return self.guard.objection(*self._guarded) is None

    def _written(self, leaves: Sequence[Any]) -> list[int]:
        # torch.compile may pass a copy of a written input, and must then copy the input's aliases
        # with it. So the aliases are declared as written too.
        targets = [leaves[self._tensors[i]] for i in callee.written_inputs(self._data)]
        return [i for i in self._tensors if any(internals.is_alias(leaves[i], t) for t in targets)]

    def _plain(self, leaves: Sequence[Any]) -> list[Any]:
        """The leaves with plain floats, and plain integers where the op holds them constant."""
        plain = [float(x) if isinstance(x, torch.SymFloat) else x for x in leaves]
        return [
            int(x) if isinstance(x, torch.SymInt) and i not in self._scalars else x
            for i, x in enumerate(plain)
        ]

    def _split(self, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return [leaves[i] for i in self._tensors], [leaves[i] for i in self._scalars]

    def _layouts(self, leaves: Sequence[Any]) -> Sequence[OutputLayout]:
        return output_layouts(self._variant.op, self._split(leaves), self._example)

    def outputs(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        """All of the op's outputs, for fake tensors or for real ones."""
        leaves = self._plain(leaves)
        tensors, scalars = self._split(leaves)
        if any(map(internals.is_fake, tensors)):
            layouts = self._layouts(leaves)
        else:
            layouts = self._inferred(tensors, scalars)
        numbers = [n for i in self._new for n in (*layouts[i][0], *layouts[i][1])]
        made = self._operator(*leaves, numbers, self._index)
        found = dict(zip(self._new, [made] if len(self._new) == 1 else made or (), strict=True))
        for i, owner in self._owners.items():
            if i != owner:
                found[i] = _view_of_new(found[owner], self._dtypes[i], layouts[i])
        found |= self._input_views(leaves, layouts)
        return [found[i] for i in range(len(layouts))]

    def _inferred(self, tensors: list[Any], scalars: list[Any]) -> Sequence[OutputLayout]:
        """The layouts for real tensors, taken to have the alignment that the example had.

        So too for the strides of dimensions of size 1, which a compiler does not keep.
        """
        given = [
            (0, *rest, sizes, [*map(_kept_stride, sizes, strides, *example[-2:])])
            for (_, *rest, sizes, strides), example in zip(
                described(tensors), self._example[0], strict=True
            )
        ]
        return _native.Binding(self._variant.op._native).infer(given, scalars)  # type: ignore[arg-type]

    def _input_views(
        self, leaves: Sequence[Any], layouts: Sequence[OutputLayout]
    ) -> dict[int, torch.Tensor]:
        views = {}
        for i, output in enumerate(self._data.outputs):
            if i not in self._owners:
                base = leaves[self._tensors[output.input]]
                is_new = self.convention.sharing.new_views[i]
                views[i] = _view_of_input(base, self._dtypes[i], layouts[i]) if is_new else base
        return views

    def allocate(self, numbers: Sequence[Any]) -> dict[int, torch.Tensor]:
        """Empty tensors for the new outputs, whose sizes and strides are in `numbers`."""
        remaining, made = iter(numbers), {}
        for i in self._new:
            sizes, strides = ([next(remaining) for _ in self._data.outputs[i].sizes] for _ in "ab")
            made[i] = torch.empty_strided(
                sizes, strides, dtype=self._dtypes[i], device=self._variant.device
            )
        return made

    def _call(self, leaves: Sequence[Any]) -> Arguments:
        actual = copy.copy(self._form)
        actual.leaves = [*leaves]
        return actual

    def run(self, leaves: Sequence[Any], numbers: Sequence[int]) -> list[torch.Tensor]:
        """The op's new outputs for real tensors."""
        tensors, scalars = self._split(leaves)
        fits = self._variant.cache_uses is None or self._variant.asks_caches(self._call(leaves))
        outputs: Any = self._callee.attempt(tensors, scalars) if fits else NotImplemented
        if outputs is not NotImplemented:
            return [outputs[i] for i in self._new]
        # A graph has no guards on addresses, and these tensors overlap or are aligned otherwise
        # than the variant needs, or a cached function gives another result. Make an ordinary
        # call, and lay its results out as promised.
        with _in_modes(self._modes):
            result = self._variants.run(self._call(leaves))
        given = [*{id(tensor): tensor for tensor in containers.tensors_in(result)}.values()]
        layouts = self._inferred(tensors, scalars)[: len(self.convention.sharing.new_views)]
        promised = [(d, [*sizes]) for d, (sizes, _, _) in zip(self._dtypes, layouts, strict=False)]
        if [(tensor.dtype, [*tensor.shape]) for tensor in given] != promised:
            raise refusal(
                f"the shapes that {self._variants.name} returns depend on where its arguments lie "
                "in memory, so it cannot be compiled"
            )
        made = self.allocate(numbers)
        for i, (tensor, layout) in enumerate(zip(given, layouts, strict=True)):
            if i in self._owners:
                fill(view_of(made[self._owners[i]], tensor.dtype, *layout), tensor)
        return [*made.values()]


def _kept_stride(size: int, stride: int, example_size: int, example_stride: int) -> int:
    return example_stride if size == example_size == 1 else stride


@contextlib.contextmanager
def _in_modes(modes: _Modes) -> Iterator[None]:
    with torch.inference_mode(modes[1]), torch.set_grad_enabled(modes[0]):
        yield


def _untraced[T](function: Callable[[], T]) -> T:
    """Call `function` in a new thread, where none of the modes of PyTorch's tracer are active."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, function).result()


def _emptied(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the same class that holds no memory."""
    empty = torch.empty(0)
    return torch.nn.Parameter(empty) if isinstance(tensor, torch.nn.Parameter) else empty


def _view_of_new(base: torch.Tensor, dtype: torch.dtype, layout: OutputLayout) -> torch.Tensor:
    """An output that is a view of a dense tensor which starts its storage."""
    sizes, strides, offset = layout
    if dtype != base.dtype:
        raw = base.as_strided([base.numel()], [1]).view(torch.uint8)
        base = raw[: raw.shape[0] // dtype.itemsize * dtype.itemsize].view(dtype)
    return base.as_strided(sizes, strides, offset // dtype.itemsize)


def _view_of_input(base: torch.Tensor, dtype: torch.dtype, layout: OutputLayout) -> torch.Tensor:
    """Rebuild an output that is a view of the input `base`, with PyTorch's own view operators."""
    sizes, strides, offset = layout
    if dtype != base.dtype:
        raise _NoOperatorError("it returns an argument as another dtype")
    if offset == 0 and [*sizes] == [*base.shape] and [*strides] == [*base.stride()]:
        return base[...]
    # as_strided would need the input's own offset, on which the graph has no guard.
    whole, _ = _dense_order(base.shape, base.stride())
    order, count = _dense_order(sizes, strides)
    if whole is None or order is None:
        raise _NoOperatorError("it returns a view with gaps of an argument; slice outside it")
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


def _variant_for(
    variants: Variants, call: Arguments, modes: _Modes
) -> tuple[JitVariant, Arguments]:
    """Make a call with real tensors like the traced ones; return its variant and that call."""

    def hinted(numbers: Any, name: str) -> list[int]:
        hints = [*map(internals.hint_of, numbers)]
        if None in hints:
            raise _NoOperatorError(f"a size of {name} depends on data")
        return hints

    def traits(x: torch.Tensor) -> tuple[torch.dtype, torch.device, bool, bool]:
        return x.dtype, x.device, x.requires_grad, isinstance(x, torch.nn.Parameter)

    recipes = {
        id(x): (hinted(x.shape, name), hinted(x.stride(), name), *traits(x))
        if isinstance(x, torch.Tensor)
        else hinted([x], name)[0]
        for x, name in zip(call.leaves, call.names, strict=True)
    }

    def find() -> tuple[JitVariant | None, Arguments]:
        made = {key: _example(*r) if isinstance(r, tuple) else r for key, r in recipes.items()}
        example = copy.copy(call)
        example.leaves = [made[id(leaf)] for leaf in call.leaves]
        with _in_modes(modes):
            return variants.find(example), example

    with plain_modules():
        variant, example = _untraced(find)
    if variant is None:
        raise _NoOperatorError(f"{variants.name} runs as plain Python. {example.why_python}")
    if variant.guard.finds_objects:
        raise _NoOperatorError(
            f"{variants.name} uses tensors or objects that are not its arguments"
        )
    if variant.reads_autocast and internals.any_autocast_enabled():
        raise _NoOperatorError(f"{variants.name} depends on autocast")
    return variant, example


def _example(
    sizes: list[int],
    strides: list[int],
    dtype: torch.dtype,
    device: torch.device,
    flagged: bool,
    is_parameter: bool,
) -> torch.Tensor:
    """A real tensor with this layout, whose contents only an autotuner's runs will read.

    Integer tensors hold zeros, which are valid as indices.
    """
    span = 1 + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True) if n)
    memory = torch.zeros(span, dtype=dtype, device=device)
    if dtype.is_floating_point and dtype.itemsize > 1:
        memory.normal_(generator=torch.Generator(device).manual_seed(0))
    tensor = memory.as_strided(sizes, strides)
    return torch.nn.Parameter(tensor, flagged) if is_parameter else tensor.requires_grad_(flagged)


def _operator(
    function: str, variant: JitVariant, kinds: list[Leaf], written: list[int], count: int
) -> Callable[..., Any]:
    """The custom operator for a variant with `count` new outputs, registered on first use.

    Its name includes a digest of the op, so that PyTorch's compile caches never return a graph that
    was built for a different op.
    """
    digest = _native.digest(bytes(variant.op) + f"{kinds} {written}".encode())
    label = re.sub(r"[^A-Za-z0-9]+", "_", function).rstrip("_").lstrip("_0123456789")
    name = f"kernship::{label}_{digest}"
    if name in _operators:
        return _operators[name]

    def returned(tensors: list[torch.Tensor]) -> Any:
        return tensors[0] if len(tensors) == 1 else tuple(tensors) or None

    def run(*values: Any) -> Any:
        return returned(_calls[values[-1]].run(values[:-2], values[-2]))

    def fake(*values: Any) -> Any:
        return returned([*_calls[values[-1]].allocate(values[-2]).values()])

    types = {Leaf.Tensor: "Tensor", Leaf.Int: "SymInt", Leaf.Float: "float"}
    parameters = "".join(
        f"Tensor(m{i}!) x{i}, " if i in written else f"{types[kind]} x{i}, "
        for i, kind in enumerate(kinds)
    )
    schema = f"({parameters}SymInt[] layouts, int call) -> ({', '.join(['Tensor'] * count)})"
    mutated = [f"x{i}" for i in written]
    # The tag keeps torch.compile from merging two calls that draw, or folding one to a constant.
    tags = [torch.Tag.nondeterministic_seeded] if variant.op._native.is_random() else []
    _operators[name] = torch.library.custom_op(
        name, run, mutates_args=mutated, schema=schema, tags=tags
    )
    _operators[name].register_fake(fake)  # type: ignore[attr-defined]
    return _operators[name]
