"""Every use of cuTile's private names."""

import itertools
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from cuda.tile import _cext, _compile
from cuda.tile import kernel as TileKernel
from cuda.tile._annotated_function import HeterogeneousTupleNode, HomogeneousTupleNode
from cuda.tile._exception import TileCompilerError, TileError
from cuda.tile._ir.ir import MemoryEffect
from cuda.tile._passes.dataflow_analysis import ALIAS_UNIVERSE, dataflow_analysis
from cuda.tile.compilation import ArrayConstraint, ScalarConstraint
from cuda.tile.tune import _tune

__all__ = ["TileCompilerError", "TileError"]

# What `exhaustive_search` launches kernels with.
BENCHMARKS = ((_tune, "_benchmark"), (_tune, "benchmark_with_timeout"))

# cuTile counts these as stores only to keep them in order.
_NOT_STORES = (
    "assert",
    "tile_printf",
    "grid_dependency_control_wait",
    "grid_dependency_control_launch_dependents",
)


def is_kernel(value: object) -> bool:
    """A subclass that compiles in its own way may launch in its own way too."""
    return isinstance(value, TileKernel) and type(value)._compile is TileKernel._compile


def function_of(kernel: Any) -> FunctionType:
    function: FunctionType = kernel._pyfunc
    return function


def hints_of(kernel: Any) -> str:
    return repr(kernel._compiler_options)


def annotations_of(kernel: Any) -> dict[str, Any]:
    """By parameter. One that is not a tuple's has `constant`, `scalar` and `array`."""
    annotated = kernel._annotated_function
    return dict(zip(annotated.pysig.parameters, annotated.parameter_annotations, strict=True))


def is_for_tuple(annotation: Any) -> bool:
    return isinstance(annotation, HomogeneousTupleNode | HeterogeneousTupleNode)


def item_annotations(annotation: Any, count: int) -> Sequence[Any]:
    if isinstance(annotation, HeterogeneousTupleNode):
        return [*annotation.items]
    return [annotation.each if isinstance(annotation, HomogeneousTupleNode) else annotation] * count


def native_dtype(value: object) -> Any:
    """cuTile's own for a dtype of PyTorch or NumPy, and None for anything else."""
    return _cext.foreign_dtype_object_to_native(value)


def is_constant(value: object) -> bool:
    return _cext.classify_constant(value) is not None


def compiler_release() -> tuple[int, ...]:
    """Of the tileiras that cuTile uses. Raises FileNotFoundError if there is none."""
    _compile._find_compiler_bin()
    newest = _compile._get_max_supported_bytecode_version(
        _cext.default_tile_context.config.temp_dir, allow_dev=_cext.dev_features_enabled()
    )
    return tuple(map(int, newest.as_string().split(".")))


def compile_kernel(kernel: Any, signature: Any, arch: int) -> tuple[bytes, Any, bool]:
    """Through cuTile's disk cache: the cubin, its IR, and whether loading it needs Python."""
    result = _compile.compile_tile(
        kernel._annotated_function,
        [signature],
        f"sm_{arch}",
        kernel._compiler_options,
        return_final_ir=True,
    )
    return result.cubin, result.final_ir[0], bool(result.library_lifecycle_providers)


def written_parameters(body: Any, passed: Sequence[Any]) -> frozenset[int]:
    """Positions in `passed`, the constraints of arrays and scalars, by cuTile's alias analysis."""
    variables = iter(body.params)
    parameters = [
        (
            (*itertools.islice(variables, 1 + 2 * getattr(constraint, "ndim", 0)),),
            _apart(constraint),
        )
        for constraint in passed
    ]
    flow, stored = dataflow_analysis(body, parameters), 0
    for target in _store_targets(body):
        stored |= ALIAS_UNIVERSE if target is None else flow[target.name].alias_set
    return frozenset(
        position
        for position, (names, constraint) in enumerate(parameters)
        if isinstance(constraint, ArrayConstraint) and stored & flow[names[0].name].alias_set
    )


def _apart(constraint: Any) -> Any:
    """Outside any alias group, so that a store is laid to one array only."""
    if isinstance(constraint, ScalarConstraint):
        return constraint
    return ArrayConstraint(**vars(constraint) | {"alias_groups": ()})


def _store_targets(body: Any) -> Iterator[Any]:
    """None for an operation that may store anywhere."""
    for op in body.traverse():
        if not type(op).__module__.startswith("cuda.tile."):
            yield None
        elif op.memory_effect is MemoryEffect.STORE and op._opcode not in _NOT_STORES:
            yield op.operands.get("view", op.operands.get("pointer"))
