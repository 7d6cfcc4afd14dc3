"""Follows TileLang's definitions, compilations and launches during a trace."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...errors import Error, refusal
from ...support import trees
from ...symbolic.numbers import SYMBOLIC
from .. import host
from ..plugins import Original, Watch
from ..tir import calls, launcher
from ..tir.expressions import Evaluator, torch_dtype
from ..tir.program import TirProgram
from . import internals
from .internals import UncompiledKernel
from .lowering import lowered


class _Fixing:
    """Sizes or strides. Reading one ties the trace to its value, since it is then compiled in."""

    def __init__(self, numbers: Sequence[Any]) -> None:
        self._numbers = numbers

    def __getitem__(self, index: int) -> int:
        return int(self._numbers[index])

    def __len__(self) -> int:
        return len(self._numbers)


class _Described:
    """A tensor, as a kernel's definition sees it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.dtype, self.shape = tensor, tensor.dtype, _Fixing(tensor.shape)
        self._strides = _Fixing(tensor.stride())

    def stride(self) -> _Fixing:
        return self._strides


class TileLangWatcher:
    def __init__(self, trace: Watch) -> None:
        self._trace, self._recorder = trace, trace.recorder

    def start(self) -> None:
        intercept = self._trace.intercept
        intercept(internals.JITKernel, "__call__", lambda _, kernel, *a: self._launch(kernel, a))
        intercept(
            internals.jit, "cached", lambda _, func, **options: UncompiledKernel(func, options)
        )
        intercept(internals.JITImpl, "__call__", self._call)
        intercept(
            internals.JITImpl, "compile", lambda _, impl, *a, **k: self._define(impl, a, k)[0]
        )
        intercept(internals.AutoTuneImpl, "__call__", self._tuned)
        for name, module in [*sys.modules.items()]:
            if name.startswith("tilelang.") and "prim_func" in vars(module):
                intercept(module, "prim_func", self._aside)

    def _aside(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        with self._trace.aside():
            return original(*args, **kwargs)

    def _define(
        self, impl: Any, args: Sequence[Any], kwargs: Mapping[str, Any], configs: Any = None
    ) -> tuple[UncompiledKernel, list[Any] | None]:
        """The kernel, and its arguments if this is a call that also launches it."""
        own = internals.own_copy(impl, self._recorder.target_arch())

        def seen(name: str | None, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if name not in own.func.tensor_args:
                    raise refusal(f"{name} is given a tensor, and is not declared as a T.Tensor")
                return _Described(value)
            return value if name in own.func.tensor_args else trees.map_leaves(value, host.plain)

        names = [*own.signature.parameters, *[None] * len(args)]
        args = [*map(seen, names, args)]
        kwargs = {name: seen(name, value) for name, value in kwargs.items()}
        with self._trace.aside():
            launches = own.initialize_jit_mode(*args, **kwargs) == "eager"
            key, given = own.func.parse_args(*args, **kwargs)
            kernel = internals.deferred(own, key, args, kwargs, configs)
        values = [v.tensor if isinstance(v, _Described) else v for v in given.values()]
        return kernel, values if launches else None

    def _call(self, _: Original, impl: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernel, values = self._define(impl, args, kwargs)
        return kernel if values is None else self._launch(kernel, values)

    def _tuned(self, _: Original, tuned: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The config that an eager call picked for the example, or else the first that compiles."""
        recorder, only_kernel = self._recorder, kwargs.pop("__return_kernel", False)

        def define(config: Mapping[str, Any]) -> tuple[UncompiledKernel, list[Any] | None]:
            named = tuned.jit_impl.signature.bind_partial(*args).arguments
            rest = {k: v for k, v in config.items() if k != "pass_configs" and k not in named}
            return self._define(tuned.jit_impl, args, rest | kwargs, config.get("pass_configs"))

        def choose() -> Mapping[str, Any]:
            with self._trace.aside():
                known = internals.winner(tuned, *trees.map_leaves((args, kwargs), self._example))
            if known is not None:
                return known
            name, configs = tuned.jit_impl.func.__name__, tuned.configs
            if callable(configs):
                plain, named = trees.map_leaves((args, kwargs), self._example)
                configs = configs(*plain, **named)
            recorder.note(
                f"{name} was not tuned for this call, and takes the first config that fits"
            )
            failure = refusal(f"{name} has no config")
            for config in configs:
                try:
                    calls.check_room(self._program(define(config)[0]))
                except Error as error:
                    failure = error
                else:
                    return dict(config)
            raise failure

        kernel, values = define(recorder.settled(choose))
        return kernel if values is None or only_kernel else self._launch(kernel, values)

    def _example(self, value: Any) -> Any:
        """As the example has it. A tensor becomes what a tuner's key holds for one."""
        recorder = self._recorder
        if isinstance(value, torch.Tensor):
            layout = (tuple(map(self._example, side)) for side in (value.shape, value.stride()))
            return ("tensor", str(value.dtype), *layout)
        if isinstance(value, SYMBOLIC):
            return recorder.domain.value(recorder.expr(value), recorder.example)
        return value

    def _program(self, kernel: Any) -> TirProgram:
        arch = self._recorder.target_arch()
        known: dict[int, TirProgram] = vars(kernel).setdefault("_kernship_programs", {})
        if arch not in known:
            with self._trace.aside():
                known[arch] = lowered(*internals.recipe_of(kernel), arch)
        return known[arch]

    def _launch(self, kernel: Any, inputs: Sequence[Any]) -> Any:
        program, outputs = self._program(kernel), internals.output_positions(kernel)
        count = len(program.parameters)
        if len(inputs) != count - len(outputs):
            raise refusal(f"{program.name} takes {count - len(outputs)} inputs, got {len(inputs)}")
        arguments = dict(zip((i for i in range(count) if i not in outputs), inputs, strict=True))
        sizes = _bound_sizes(program, arguments)
        for position in outputs:
            parameter = program.parameters[position]
            if parameter.shape is None:
                raise refusal(f"out_idx names {parameter.name}, which is not a tensor")
            shape, dtype = [*map(sizes.value, parameter.shape)], torch_dtype(parameter.dtype)
            arguments[position] = torch.empty(shape, dtype=dtype, device="cuda")
        launcher.run(self._recorder, program, [arguments[position] for position in range(count)])
        results = [arguments[position] for position in outputs]
        return results[0] if len(results) == 1 else results


def _bound_sizes(program: TirProgram, arguments: Mapping[int, Any]) -> Evaluator:
    """The launcher checks afterwards that the arguments agree with each other."""
    sizes = Evaluator()
    for position, value in arguments.items():
        parameter = program.parameters[position]
        pairs = [(parameter.variable, value)]
        if parameter.shape is not None and isinstance(value, torch.Tensor):
            pairs = [*zip(parameter.shape, value.shape, strict=False)]
            pairs += zip(parameter.strides, value.stride(), strict=False)
        for node, number in pairs:
            if node.kind == "Var":
                sizes.variables.setdefault(node.value, number)
    return sizes
