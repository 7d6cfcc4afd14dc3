"""Sets up the extension to call an op on PyTorch's tensors."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from ..errors import Error, refusal
from . import calling, internals
from .tensors import check_plain, output_dtypes


@functools.cache
def framework() -> _native.Framework:
    made = _native.Framework(torch.Tensor, torch.is_grad_enabled, internals.any_autocast_enabled)
    made.unwrap(*internals.unwrapped_functions())
    return made


def admit(tensors: Sequence[torch.Tensor]) -> None:
    """Refuse tensors that a kernel cannot read, and let the extension read the others."""
    check_plain(tensors)
    for tensor in tensors:
        if internals.has_dispatch(tensor):
            raise refusal(f"a {type(tensor).__name__} has no plain data that a kernel could read")
        framework().admit(type(tensor))


def convention(data: _native.OpData) -> tuple[dict[str, calling.Tree], calling.Tree]:
    """The trees of an op's Python arguments and of its result."""
    if not data.metadata:
        raise refusal(f"op {data.name} is part of a model, and has no Python signature")
    try:
        trees = json.loads(data.metadata)
        calling.check_trees(trees["arguments"], trees["result"], data)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise refusal(f"the Python signature of op {data.name} is damaged: {error}") from None
    return trees["arguments"], trees["result"]


def written_inputs(data: _native.OpData) -> list[int]:
    return [i for i, item in enumerate(data.inputs) if item.access == _native.Access.Write]


def make_callee(
    op: _native.Op,
    device: torch.device,
    versioned: Sequence[int],
    avoids_autocast: bool = False,
    gradient_flags: Sequence[bool] = (),
    same_objects: Sequence[int] = (),
    new_views: Sequence[bool] = (),
) -> _native.Callee:
    """Autograd is told of each call's change to the inputs in `versioned`."""
    data, on_gpu = op.data(), device.type == "cuda"

    def anywhere(sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    allocator = _native.Allocator(
        device.index if on_gpu else -1,
        anywhere,
        internals.bare_allocator(device),
        internals.current_gpu() if on_gpu else lambda: 0,
    )
    return _native.Callee(
        op,
        framework(),
        allocator,
        result=calling.unflatten(convention(data)[1], [_native.Leaf.Tensor] * len(data.outputs)),
        dtypes=[*output_dtypes(data), torch.uint8],
        view=_view,
        versioned=versioned,
        bump_versions=internals.bump_versions,
        avoids_autocast=avoids_autocast,
        gradient_flags=gradient_flags,
        same_objects=same_objects,
        new_views=new_views,
    )


def call(callee: _native.Callee, tensors: list[torch.Tensor], scalars: list[Any]) -> Any:
    try:
        return callee.call(tensors, scalars)
    except Error as error:
        raise refusal(str(error)) from None


def _view(
    base: torch.Tensor, dtype: torch.dtype, sizes: Any, strides: Any, offset: int
) -> torch.Tensor:
    start, rest = divmod(int(base.storage_offset()) * base.element_size() + offset, dtype.itemsize)
    if rest:
        raise refusal(f"an input is not aligned well enough to be viewed as {dtype}")
    if dtype == base.dtype:
        return base.detach().as_strided(sizes, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, sizes, strides)
