"""Calls an op on PyTorch tensors."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native, calling, emulation
from ..errors import Error, refusal
from ..tensors import TORCH_DTYPES, described, device_of


class Caller:
    def __init__(self, op: _native.Op) -> None:
        data = op.data()
        self._op = op
        self._names = [item.name for item in data.inputs]
        self._outputs = [(TORCH_DTYPES[o.dtype_code, o.dtype_bits], o.input) for o in data.outputs]
        self._written = [i for i, x in enumerate(data.inputs) if x.access == _native.Access.Write]
        if not data.metadata:
            raise refusal(f"op {data.name} is part of a model, and has no Python signature")
        convention = json.loads(data.metadata)
        self._arguments, self._result = convention["arguments"], convention["result"]
        self._runners: dict[int | None, _native.Runner] = {}

    def __call__(self, args: Sequence[object]) -> Any:
        tensors, scalars = calling.flatten(self._arguments, args)
        device = device_of(self._names, tensors)
        emulated = emulation.active_arch()
        if emulated not in self._runners:
            self._runners[emulated] = _native.Runner(self._op)
        runner, index, inputs = self._runners[emulated], device.index or 0, described(tensors)
        try:
            layouts, workspace_bytes = runner.infer(index, inputs, scalars)
            outputs = [
                torch.empty_strided(sizes, strides, dtype=dtype, device=device)
                if source < 0
                else _view(tensors[source], dtype, sizes, strides, offset)
                for (dtype, source), (sizes, strides, offset) in zip(
                    self._outputs, layouts, strict=True
                )
            ]
            # PyTorch aligns GPU memory enough for a workspace, but not host memory.
            slack = 256 if emulated else 0
            workspace = torch.empty(workspace_bytes + slack, dtype=torch.uint8, device=device)
            address = workspace.data_ptr() + -workspace.data_ptr() % 256
            stream = 0 if emulated else torch.cuda.current_stream(device).cuda_stream
            runner.run(index, inputs, scalars, described(outputs), address, workspace_bytes, stream)
        except Error as error:
            raise refusal(str(error)) from None
        for i in self._written:
            torch.autograd.graph.increment_version(tensors[i])
        return calling.unflatten(self._result, outputs)


def _view(
    base: torch.Tensor, dtype: torch.dtype, sizes: list[int], strides: list[int], offset: int
) -> torch.Tensor:
    if (dtype, offset, sizes, strides) == (base.dtype, 0, [*base.shape], [*base.stride()]):
        return base
    start, rest = divmod(int(base.storage_offset()) * base.element_size() + offset, dtype.itemsize)
    if rest:
        raise Error(f"an input is not aligned well enough to be viewed as {dtype}")
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, sizes, strides)
