"""Follows what TVM builds, and the calls of the result during a trace."""

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm.tirx.script.parser import entry

from ...errors import refusal
from .. import substitutes
from ..host import plain
from ..plugins import Original, Watch, current_watch
from ..tir import launcher
from ..tir.program import TirProgram, target_for
from . import FRONT_END
from .lowering import TirxRecipe, lowered


@functools.cache
def remember_builds() -> None:
    """From now on a built module keeps its source, which TVM would drop."""
    original = tvm.tirx.build

    @functools.wraps(original)
    def build(mod: Any, target: Any = None, pipeline: Any = "default") -> Any:
        built = original(mod, target, pipeline)
        module = tvm.IRModule.from_expr(mod) if isinstance(mod, tvm.tirx.PrimFunc) else mod
        # A copy, since a module can be changed in place.
        recipe = TirxRecipe(module.clone(), target or tvm.target.Target.current(), pipeline)

        def get_function(name: str, query_imports: bool = False) -> Any:
            real, function = (
                type(built).get_function(built, name, query_imports),
                recipe.function(name),
            )
            return real if function is None else _Function(recipe, function, real)

        vars(built)["get_function"] = get_function
        return built

    tvm.tirx.build = build


def launch(trace: Watch, recipe: TirxRecipe, function: Any, arguments: Sequence[Any]) -> None:
    key = (id(function), trace.recorder.target_arch())
    known: dict[object, tuple[Any, TirProgram]] = vars(recipe).setdefault("programs", {})
    if key not in known:
        with trace.aside():
            known[key] = (function, lowered(recipe, function, key[1]))
    launcher.run(trace.recorder, known[key][1], arguments)


def _is_ours(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("kernship.")


class _Function:
    """A built function that a trace can see being called."""

    def __init__(self, recipe: TirxRecipe, function: Any, real: Callable[..., Any]) -> None:
        self._recipe, self._function, self._real = recipe, function, real

    def __call__(self, *arguments: Any) -> Any:
        if trace := current_watch(FRONT_END):
            return launch(trace, self._recipe, self._function, arguments)
        return self._real(*substitutes.each(arguments))

    def __tvm_ffi_object__(self) -> Any:
        return self._real


class TirxWatcher:
    def __init__(self, trace: Watch) -> None:
        self._trace = trace

    def start(self) -> None:
        remember_builds()
        intercept, executable = self._trace.intercept, tvm.runtime.Executable
        intercept(tvm.tirx, "build", self._build)
        intercept(executable, "jit", lambda _, built, **__: built.mod)
        intercept(tvm_ffi.Module, "get_function", self._find)
        intercept(entry, "parse", self._parse)

    def _parse(self, original: Original, function: Any, names: Any, **options: Any) -> Any:
        """A kernel's definition gets plain numbers, and none of the trace's stand-ins."""
        seen = {n: plain(v) for n, v in names.items() if not (n in vars(builtins) and _is_ours(v))}
        with self._trace.aside():
            return original(function, seen, **options)

    def _build(
        self, original: Original, mod: Any, target: Any = None, pipeline: Any = "default"
    ) -> Any:
        arch = self._trace.recorder.target_arch()
        with self._trace.aside():
            if not tvm.cuda(0).exist:
                target = tvm.target.Target(target_for(target or tvm.target.Target.current(), arch))
            with tvm.target.Target(target or tvm.target.Target.current() or "cuda"):
                return original(mod, target, pipeline)

    def _find(self, original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
        if "get_function" not in vars(module):
            raise refusal(
                "this module was built or loaded before kernship could see its source. Put "
                "`import kernship.tirx` ahead of the call of tvm.compile, or capture the PrimFunc"
            )
        return original(module, *args, **kwargs)
