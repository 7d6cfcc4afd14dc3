"""Runs a Triton kernel on the CPU, from an op's packed parameters or from an eager launch."""

import itertools
import numbers
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from ... import _native
from ...errors import ArgumentError, ExecutionError, refusal
from ...support import interrupts, trees
from .. import substitutes
from ..launches import Kernel, Tiles
from . import internals, language
from .call import Role, TritonArgument, TritonCall, is_not_tuple
from .parameters import Passed, Treatment


def run_packed(
    call: TritonCall,
    treatments: Sequence[Treatment],
    layout: Sequence[Passed],
    multiples_of_16: set[int],
    kernel: Kernel,
    metadata: Any,
    frozen: internals.Globals,
    launch: _native.EmulatedLaunch,
) -> None:
    """Run a launch that an op has made on the emulated driver.

    The parameters are decoded by the sizes in the cubin's own table. The launch is checked against
    what the kernel was compiled for: its block, cluster and shared memory, and the parameters at
    the positions in `multiples_of_16`.
    """
    configured = (launch.block, launch.cluster, launch.shared_bytes)
    compiled_for = ([32 * metadata.num_warps, 1, 1], [metadata.num_ctas, 1, 1], metadata.shared)
    if configured != compiled_for:
        raise ExecutionError(
            f"block, cluster and shared memory are {configured}, not {compiled_for}"
        )
    raw: dict[int | None, list[tuple[Passed, bytes]]] = {}
    for position, (passed, width) in enumerate(zip(layout, kernel.widths, strict=True)):
        data = launch.param(position, width)
        if position in multiples_of_16 and data[0] % 16:
            raise ExecutionError(
                f"{kernel.entry} was compiled for {passed.name} to be a multiple of 16"
            )
        raw.setdefault(passed.origin, []).append((passed, data))

    def decode(index: int) -> Any:
        argument, treatment = call.arguments[index], treatments[index]
        if treatment.constant is not None:
            return treatment.constant.value
        if argument.role is Role.DESCRIPTOR:
            return _unpack_descriptor(argument, raw[index])
        return language.from_bytes(treatment.type, raw[index][0][1])

    with language.interpreting(call.kernel.value, metadata._asdict(), frozen):
        grid = (launch.grid[0] // metadata.num_ctas, *launch.grid[1:])
        _run_grid(call.kernel.value, call.nested(decode), grid)


def _unpack_descriptor(argument: TritonArgument, params: Sequence[tuple[Passed, bytes]]) -> Any:
    """Rebuild a tensor descriptor from the kernel parameters that it was passed as."""
    descriptor = argument.descriptor
    assert descriptor is not None
    rank, (first, encoded) = len(descriptor.block), params[0]
    extents = [int.from_bytes(data, "little", signed=True) for _, data in params[-2 * rank :]]
    sizes, strides = extents[:rank], extents[rank:]
    if isinstance(first.value, Tiles):
        # These bytes are an EmulatedTensorMap. Use its sizes and strides, as the hardware would,
        # and not the plain numbers that are passed after it.
        fields = struct.unpack_from("<10Q", encoded)
        sizes = [*fields[1 : 1 + rank]][::-1]
        strides = [*(stride // descriptor.itemsize for stride in fields[6 : 5 + rank][::-1]), 1]
    element = argument.type.removeprefix("tensordesc<").partition("[")[0]
    base = language.from_bytes(f"*{element}", encoded[:8])
    return language.descriptor(base, sizes, strides, descriptor.block, descriptor.nan_padding)


def run_eager(
    kernel: Any, bound: Mapping[str, Any], options: Mapping[str, Any], grid: Sequence[int]
) -> None:
    """Run an eager launch on CPU tensors. `bound` holds its arguments by parameter name."""

    def convert(value: Any, declared: str) -> Any:
        if isinstance(value, tuple):
            return trees.map_leaves(value, lambda item: convert(item, ""), is_not_tuple)
        if isinstance(value, internals.TensorDescriptor):
            base, nan = convert(value.base, ""), value.padding == "nan"
            return language.descriptor(base, value.shape, value.strides, value.block_shape, nan)
        if isinstance(value, torch.Tensor | internals.TensorWrapper):
            with torch._C.DisableTorchFunction():
                tensor = value if isinstance(value, torch.Tensor) else value.base
                tensor = substitutes.of(tensor)
                if tensor.device.type != "cpu":
                    raise refusal("under emulation a kernel takes CPU tensors", kind=ArgumentError)
                kind = declared or f"*{internals.element_type(value.dtype)}"
                return language.from_bytes(kind, struct.pack("<Q", tensor.data_ptr()))
        if not isinstance(value, numbers.Real):
            return value
        if declared == "bf16":
            return language.from_bytes(declared, np.float32(value).tobytes()[2:])
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            return language.scalar(declared or ("u1" if isinstance(value, bool) else "fp32"), value)
        return language.scalar(
            declared or ("i32" if -(2**31) <= int(value) < 2**31 else "i64"), value
        )

    with language.interpreting(kernel, options, {}):
        arguments = {
            p.name: bound[p.name] if p.is_constexpr else convert(bound[p.name], p.annotation_type)
            for p in kernel.params
        }
        _run_grid(kernel, arguments, (*grid, 1, 1)[:3])


def _run_grid(kernel: Any, arguments: Mapping[str, Any], grid: Sequence[int]) -> None:
    plain = {k: v.value if isinstance(v, tl.constexpr) else v for k, v in arguments.items()}
    with np.errstate(all="ignore"):
        for z, y, x in itertools.product(*map(range, reversed(grid))):
            language.enter_program(grid, (x, y, z))
            interrupts.call(kernel, **plain)
