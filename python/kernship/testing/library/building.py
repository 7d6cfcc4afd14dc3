"""Captures one case as ops, which needs no GPU."""

import contextlib
import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ...api.capture import capture
from ...errors import ArgumentError
from ...ir.dtypes import TORCH_DTYPES
from ...runtime import calling
from ...runtime.op import Op
from ...runtime.tensors import described
from ...tracing.eager import target
from . import checking, data, stages
from .protocol import KernelCase
from .stages import Data, Stage


def build(case: KernelCase, archs: Sequence[str]) -> list[Op]:
    """One op for each callable that `get_kernel` gives."""
    with target(archs[0]) if data.current_device().type == "cpu" else contextlib.nullcontext():
        chain = checking.kernel_stages(case)
    declared = [inspect.unwrap(stage.function) for stage in chain]
    if all(hasattr(function, "declared_inputs") for function in declared):
        examples = [(function, *function.declared_inputs(case.config)) for function in declared]
        return [
            capture(f, inputs, shapes, archs, case.kernel.name) for f, inputs, shapes in examples
        ]
    given = data.prepare(case)
    shapes = case.call("get_dynamic_shapes") if case.defines("get_dynamic_shapes") else None
    shapes = {} if shapes is None else shapes
    if not isinstance(shapes, Mapping):
        raise ArgumentError(
            f"get_dynamic_shapes must return a dict by argument name, got {shapes!r}"
        )
    for name in shapes:
        if name not in given and not any(stage.takes(name) for stage in chain):
            raise ArgumentError(f"get_dynamic_shapes names {name!r}, which is no argument")
    ops = []
    for stage in chain:
        ops.append(_op_of(stage, given, shapes, archs, case.kernel.name))
        if stage is not chain[-1]:
            given = stages.with_results(given, _example_result(ops[-1], given))
    return ops


def save(case: KernelCase, ops: Sequence[Op], folder: Path) -> list[Path]:
    stem = folder / _file_name(case.kernel.name) / _file_name(case.label)
    files = [Path(f"{stem}.{i}.ksop" if len(ops) > 1 else f"{stem}.ksop") for i in range(len(ops))]
    for op, file in zip(ops, files, strict=True):
        op.save(file)
    return files


def _file_name(text: str) -> str:
    """Percent-escape `text`, so that no label leaves the folder and no two labels share a file."""
    return re.sub(r"[^\w=+,-]", lambda match: f"%{ord(match[0]):02X}", text)


def _op_of(
    stage: Stage, given: Data, shapes: Mapping[str, Any], archs: Sequence[str], name: str
) -> Op:
    if isinstance(stage.function, Op):
        if missing := [arch for arch in archs if arch not in stage.function.archs]:
            raise ArgumentError(
                f"get_kernel gave {stage.function!r}, which lacks {', '.join(missing)}"
            )
        return stage.function
    arguments = stage.arguments(given)

    def wrapper(*values: Any) -> Any:
        return stage(dict(zip(arguments, values, strict=True)))

    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in arguments]
    vars(wrapper).update(
        __wrapped__=inspect.unwrap(stage.function), __signature__=inspect.Signature(parameters)
    )
    declared = {n: shapes[n] for n in arguments if n in shapes}
    return capture(wrapper, tuple(arguments.values()), declared or None, archs, name)


def _example_result(op: Op, given: Data) -> Any:
    """Zeros with the layout of the op's results, as example inputs for the next stage."""
    convention = calling.Convention.of(op._data)
    values = Stage(op).positional(given)
    tensors, scalars = convention.flatten(values)
    layouts = _native.Binding(op._native).infer(described(tensors), scalars)
    examples = []
    for output, (sizes, strides, _) in zip(op._data.outputs, layouts, strict=True):
        dtype = TORCH_DTYPES[output.dtype_code, output.dtype_bits]
        example = torch.empty_strided(sizes, strides, dtype=dtype, device=data.current_device())
        examples.append(example.zero_())
    return convention.result(examples)
