"""Builds a `_native.Callee`: the C++ object that runs one op on one device's PyTorch tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from ..errors import ArgumentTypeError, Error, located, refusal
from . import internals, random, results
from .calling import Convention
from .tensors import check_plain, output_dtypes
from .views import view_of


@functools.cache
def framework() -> _native.Framework:
    """The extension's access to PyTorch: its tensors, its grad mode and its autocast state."""
    made = _native.Framework(
        torch.Tensor, torch.is_grad_enabled, internals.any_autocast_enabled, internals.bump_versions
    )
    made.unwrap(*internals.unwrapped_functions())
    return made


def admit(tensors: Sequence[torch.Tensor]) -> None:
    """Refuse tensors that a kernel cannot read; register the others' types with the extension."""
    check_plain(tensors)
    for tensor in tensors:
        if internals.has_dispatch(tensor):
            raise refusal(
                f"a {type(tensor).__name__} has no plain data that a kernel could read",
                kind=ArgumentTypeError,
            )
        framework().admit(type(tensor))


def written_inputs(data: _native.OpData) -> list[int]:
    return [i for i, item in enumerate(data.inputs) if item.access == _native.Access.Write]


def check_updates(tensors: Sequence[torch.Tensor], updated: Sequence[int]) -> None:
    """Raise as eager does after an operator has written an inference tensor outside that mode.

    `updated` are the indices of the tensors that the traced code wrote with PyTorch's operators.
    """
    for index in updated:
        if tensors[index].is_inference() and not torch.is_inference_mode_enabled():
            tensors[index].as_strided((0,), (1,)).zero_()  # PyTorch's own error, for no element


def make_callee(
    op: _native.Op,
    device: torch.device,
    versioned: Sequence[int],
    avoids_autocast: bool = False,
    gradient_flags: Sequence[bool] = (),
    same_objects: Sequence[int] = (),
    *,
    flat: bool = False,
    inference: bool | None = None,
    updated: Sequence[int] = (),
    held_strides: Sequence[Sequence[int]] = (),
) -> _native.Callee:
    """Prepare `op` to be called on `device`.

    - `versioned`: the inputs and held tensors whose version counter each call bumps, so autograd
      sees the write. They are numbered as the op's buffers: held tensors follow the outputs.
    - `avoids_autocast`: the dispatcher skips this callee while autocast is enabled.
    - `gradient_flags`: the `requires_grad` that each input must have; empty allows any.
    - `same_objects`: for each input, the first input that must be the same Python object.
    - `flat`: return a list of the op's outputs, in place of the function's result. So does an op
      whose outputs must be rearranged to share memory.
    - `inference`: make the results with inference mode on or off, whatever the caller's is.
    - `updated`: the inputs among `versioned` that each call gives to `check_updates`.
    - `held_strides`: what the held tensors must have even at sizes of 1; empty allows any there.
    """
    data, on_gpu = op.data(), device.type == "cuda"
    convention, outputs = Convention.of(data), range(len(data.outputs))
    result = convention.builder
    if flat or convention.sharing.rearranges:
        result = results.builder({"list": [{"tensor": i} for i in outputs]}, outputs)

    def anywhere(sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    checked = [index for index in versioned if index in updated]
    makers = [anywhere, internals.bare_allocator(device)]
    if inference is not None:
        makers = [functools.partial(internals.call_in_mode, inference, make) for make in makers]
    allocator = _native.Allocator(
        device.index if on_gpu else -1,
        makers[0],
        makers[1],
        internals.current_gpu() if on_gpu else lambda: 0,
    )
    return _native.Callee(
        op,
        framework(),
        allocator,
        result=result,
        dtypes=[*output_dtypes(data), torch.uint8],
        view=view_of,
        versioned=versioned,
        check_updates=functools.partial(check_updates, updated=checked) if checked else None,
        avoids_autocast=avoids_autocast,
        gradient_flags=gradient_flags,
        same_objects=same_objects,
        held_strides=held_strides,
        new_views=convention.sharing.new_views,
        new_random_state=random.state_maker(device) if op.is_random() else None,
    )


def plain_numbers(scalars: Sequence[Any]) -> list[int | float]:
    """The extension takes no subclass of int or float."""
    return [float(n) if isinstance(n, float) else int(n) for n in scalars]


def call(
    callee: _native.Callee,
    tensors: list[torch.Tensor],
    scalars: list[Any],
    held: Sequence[torch.Tensor] = (),
) -> Any:
    try:
        return callee.call(tensors, scalars, held)
    except Error as error:
        raise located(error) from None
