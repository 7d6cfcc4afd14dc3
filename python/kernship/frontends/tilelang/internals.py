"""Every use of a private TileLang name."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from tilelang.autotuner import tuner
from tilelang.jit.kernel import JITKernel

from ...errors import refusal

# `tilelang.jit` is the decorator, which hides this module.
jit: Any = importlib.import_module("tilelang.jit")
JITImpl, AutoTuneImpl = jit.JITImpl, tuner.AutoTuneImpl


class UncompiledKernel(JITKernel):
    """What compiling gives during a trace. It may be kept, so it compiles when first needed."""

    def __init__(self, function: Any, options: Mapping[str, Any]) -> None:
        self._function, self._options, self._kernel = function, options, None

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name.startswith("__") or name in own:
            return object.__getattribute__(self, name)
        if own["_kernel"] is None:
            cached = importlib.import_module("tilelang.cache").cached
            own["_kernel"] = cached(own["_function"], **own["_options"])
        return getattr(own["_kernel"], name)


def recipe_of(kernel: Any) -> tuple[Any, Mapping[str, Any]]:
    """A kernel's function, and the options that it is compiled with."""
    if isinstance(kernel, UncompiledKernel):
        return kernel._function, kernel._options
    names = ("out_idx", "target", "pass_configs", "compile_flags")
    return kernel.prim_func, {name: getattr(kernel, name) for name in names}


def output_positions(kernel: Any) -> list[int]:
    function, options = recipe_of(kernel)
    given = options.get("out_idx")
    positions = [given] if isinstance(given, int) else given or ()
    count = len(function.params)
    if not all(-count <= position < count for position in positions):
        raise refusal(f"out_idx is {given}, and the function has {count} parameters")
    return [int(position) % count for position in positions]


def own_copy(impl: Any, arch: int) -> Any:
    """With caches of its own, since a kernel's definition may ask about the GPU."""
    copies = vars(impl).setdefault("_kernship_copies", {})
    if arch not in copies:
        copies[arch] = dataclasses.replace(impl, func=dataclasses.replace(impl.func))
    return copies[arch]


def deferred(
    impl: Any, key: object, args: Any, kwargs: Any, more_configs: Any = None
) -> UncompiledKernel:
    """The kernel of an `own_copy`, which is defined only once for each key."""
    key = (key, repr(more_configs))
    if key not in impl._kernel_cache:
        function, configs = impl.get_tir(*args, **kwargs), impl.pass_configs or {}
        out_idx, configs, flags = jit._merge_func_compile_args(
            function, impl.out_idx, {**configs, **(more_configs or {})}, impl.compile_flags
        )
        names = ("execution_backend", "target", "target_host", "verbose")
        options = {name: getattr(impl, name) for name in names}
        options |= {"out_idx": out_idx, "pass_configs": configs, "compile_flags": flags}
        impl._kernel_cache[key] = UncompiledKernel(function, options)
    kernel: UncompiledKernel = impl._kernel_cache[key]
    return kernel


def winner(tuned: Any, args: Any, kwargs: Any) -> Mapping[str, Any] | None:
    """The config that an eager call with these arguments has picked in this process."""
    if tuned.do_not_specialize:
        bound = tuned.jit_impl.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        kept = {k: v for k, v in bound.arguments.items() if k not in tuned.do_not_specialize}
        args, kwargs = (), kept
    key = tuple(tuner._normalize_value(side, sort_dict_items=True) for side in (args, kwargs))
    return (tuned._tuner_cache.get(key) or (None, None))[1]
