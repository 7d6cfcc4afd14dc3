"""A wrapper for bare PrimFuncs, which run in order and share arguments by name."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import tvm

from ...errors import UnavailableError, refusal
from ...runtime.tensors import arch_of
from ..plugins import current_watch
from ..recorder import current_recorder
from ..tir import nodes
from ..tir.expressions import Evaluator, torch_dtype
from ..tir.program import identifier, name_of, signature_of, target_for
from . import FRONT_END
from .lowering import TirxRecipe
from .watcher import launch

_TYPICAL, _MOST = 256, 2**31 - 1


def functions_in(given: object) -> list[Any]:
    """Empty unless this is a PrimFunc, a module or a nest of lists, tuples and dicts of those."""
    if isinstance(given, tvm.tirx.PrimFunc):
        return [given]
    if isinstance(given, tvm.IRModule):
        given = [*given.functions.values()]
    if isinstance(given, Mapping):
        given = [*given.values()]
    parts = [*map(functions_in, given)] if isinstance(given, list | tuple) else []
    return [function for part in parts for function in part] if all(parts) else []


class Wrapper:
    def __init__(self, functions: Sequence[Any]) -> None:
        FRONT_END.release()
        self._functions = [f.with_attr("global_symbol", name_of(f)) for f in functions]
        self.__name__ = "_".join(dict.fromkeys(map(name_of, self._functions)))
        self._recipes = [
            TirxRecipe(
                tvm.IRModule({"main": f}), pipeline="default" if f.attrs.get("s_tir") else "tirx"
            )
            for f in self._functions
        ]
        self._names: list[list[str]] = []
        self.parameters: dict[str, nodes.TirParameter] = {}
        for function in self._functions:
            own = {identifier(p.name): p for p in nodes.parameters(function)}
            if len(own) < len(function.params):
                raise refusal(f"two parameters of {name_of(function)} have the same name")
            self._names.append([*own])
            self.parameters |= {n: p for n, p in own.items() if n not in self.parameters}
        self.__signature__ = signature_of(self.parameters)
        self._built = functools.cache(self._build)

    def declared_inputs(self, known: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Example arguments, and their dynamic_shapes. `known` may have values for the example."""
        sizes, inputs, shapes = Evaluator(), list[Any](), dict[str, Any]()
        dim = functools.cache(lambda name: torch.export.Dim(identifier(name), min=1, max=_MOST))

        def example(node: nodes.TirNode) -> Any:
            if node.kind == "Var":
                given = known.get(node.value[1])
                sizes.variables.setdefault(node.value, given if type(given) is int else _TYPICAL)
            for operand in node.operands:
                example(operand)
            return sizes.value(node)

        for name, parameter in self.parameters.items():
            if parameter.shape is not None:
                shape = [*map(example, parameter.shape)]
                inputs.append(torch.empty(shape, dtype=torch_dtype(parameter.dtype)))
                shapes[name] = {
                    at: dim(size.value[1] if size.kind == "Var" else f"{name}_{at}")
                    for at, size in enumerate(parameter.shape)
                    if size.kind != "Constant"
                }
            elif parameter.dtype == "handle":
                if not parameter.pointee:
                    raise refusal(
                        f"{self.__name__} does not say what {name} points to, so it needs a "
                        "wrapper that passes a tensor or a kernship.tensor_map(...)"
                    )
                inputs.append(torch.empty(_TYPICAL, dtype=torch_dtype(parameter.pointee)))
                shapes[name] = {0: dim(f"{name}_0")}
            elif "float" in parameter.dtype:
                inputs.append(1.0)
            else:
                most = 1 if parameter.dtype == "bool" else _MOST
                inputs.append(min(example(parameter.variable), most))
                shapes[name] = torch.export.Dim(f"{name}_value", min=0, max=most)
        return tuple(inputs), shapes

    def _build(self, index: int, arch: int) -> Any:
        recipe, target = self._recipes[index], tvm.target.Target(target_for(None, arch))
        with target:
            return tvm.compile(recipe.module, target, tir_pipeline=recipe.pipeline)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        given = self.__signature__.bind(*args, **kwargs).arguments
        for index, names in enumerate(self._names):
            arguments = [given[name] for name in names]
            if trace := current_watch(FRONT_END):
                launch(trace, self._recipes[index], self._functions[index], arguments)
            elif current_recorder() is None and torch.cuda.is_available():
                self._built(index, arch_of(torch.device("cuda")))(*arguments)
            else:
                raise refusal(
                    f"{self.__name__} needs a GPU; only Triton kernels can be emulated",
                    kind=UnavailableError,
                )
