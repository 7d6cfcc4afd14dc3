"""Calls kernels and baselines, with arguments bound by name."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...api.jit.decorator import jit
from ...errors import ArgumentError, ArgumentTypeError
from ...frontends.plugins import as_function
from ...runtime import calling
from ...runtime.op import Op
from ...support import trees

type Data = dict[str, Any]

_Parameter = inspect.Parameter


class Stage:
    """One function or op in the chain that makes up a kernel or a baseline.

    A stage takes its arguments by name from the case's data, which includes the results of earlier
    stages.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"expected a wrapper or an op, got {type(function).__name__}")
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        parameters = _op_parameters(function) if isinstance(function, Op) else _of(function)
        rest = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
        self._named = [p for p in parameters if p.kind not in rest]
        self._takes_all = not self._named and any(p.kind is p.VAR_KEYWORD for p in parameters)

    def takes(self, name: str) -> bool:
        return self._takes_all or any(parameter.name == name for parameter in self._named)

    def arguments(self, data: Mapping[str, Any]) -> Data:
        """The entries of `data` that this stage takes, in the order of its parameters."""
        for parameter in self._named:
            if parameter.name not in data and parameter.default is _Parameter.empty:
                raise ArgumentError(
                    f"{self.name} takes {parameter.name!r}, and prepare_data and earlier results "
                    f"give only {', '.join(data) or 'nothing'}"
                )
        if self._takes_all:
            return dict(data)
        return {p.name: data[p.name] for p in self._named if p.name in data}

    def positional(self, data: Mapping[str, Any]) -> list[Any]:
        return [data.get(p.name, p.default) for p in self._named if p.kind is p.POSITIONAL_ONLY]

    def __call__(self, data: Mapping[str, Any]) -> Any:
        args = self.positional(data)
        by_position = {parameter.name for parameter in self._named[: len(args)]}
        keywords = {n: value for n, value in self.arguments(data).items() if n not in by_position}
        return self.function(*args, **keywords)


def _of(function: Callable[..., Any]) -> list[_Parameter]:
    """A function's parameters, except those that a functools.partial has fixed by keyword."""
    target = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        raise ArgumentError(
            f"the parameters of {function!r} have no names; wrap it in a def"
        ) from None
    inner = inspect.unwrap(target)
    fixed = inner.keywords if isinstance(inner, functools.partial) else {}
    return [parameter for parameter in parameters if parameter.name not in fixed]


def _op_parameters(op: Op) -> list[_Parameter]:
    parameters = []
    for name, stored in calling.Convention.of(op._data).arguments.items():
        default: object = _Parameter.empty
        if isinstance(stored, calling.StoredLeaf) and stored.kind == "constant":
            with contextlib.suppress(ValueError):
                default = calling.literal(stored.content)
        parameters.append(_Parameter(name, _Parameter.POSITIONAL_ONLY, default=default))
    return parameters


def stages_of(given: Any) -> list[Stage]:
    """A stage for each callable in `given`. A kernel language's own kernel object is jitted."""
    wrappers = [(item, as_function(item)) for item in trees.leaves(given)]
    stages = [
        Stage(item if item is wrapper else jit(wrapper, strict=True)) for item, wrapper in wrappers
    ]
    if not stages:
        raise ArgumentError("expected a wrapper or an op, got an empty list")
    return stages


def with_results(data: Mapping[str, Any], result: Any) -> Data:
    """The data, with a stage's results added.

    A dict's items keep their keys, a sequence's are named `out0`, `out1` and so on, and a single
    result is `out`. An entry that a result replaces is kept as `previous_<name>`.
    """
    if isinstance(result, Mapping):
        named = dict(result)
    elif isinstance(result, tuple | list):
        named = {f"out{index}": item for index, item in enumerate(result)}
    else:
        named = {} if result is None else {"out": result}
    displaced = {f"previous_{n}": data[n] for n in named if data.get(n, named[n]) is not named[n]}
    return {**data, **displaced, **named}


def run(stages: Sequence[Stage], data: Data) -> Data:
    for stage in stages:
        data = with_results(data, stage(data))
    return data
