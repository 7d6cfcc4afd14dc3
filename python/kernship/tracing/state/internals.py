"""The private parts of PyTorch, NumPy and Python that watching state needs."""

import functools
import importlib._bootstrap
import os
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy._core.umath import _extobj_contextvar
from torch._library import custom_ops
from torch.autograd import forward_ad

from ...support import interrupts

MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # where an nn.Module keeps attributes
ENVIRONMENT: dict[bytes, bytes] = vars(os.environb)["_data"]
ENVIRONMENT_CLASS: Any = os._Environ
IMPORT = importlib._bootstrap, "_find_and_load"  # loads a module that is not in sys.modules
FORWARD_MODE = vars(forward_ad), "_current_level"  # at least 0 while tensors may have tangents
# The globals that hold the hooks for all modules, and their names.
GLOBAL_HOOKS = (
    vars(torch.nn.modules.module),
    [name for name in vars(torch.nn.modules.module) if name.startswith("_global_")],
)
# The code that calls a module. All else in the class reads or changes its state.
MODULE_CALLS = {"_wrapped_call_impl", "_call_impl", "inner"}

CUSTOM_OPERATORS = custom_ops.__file__
LOAD_MODULE = getattr(*IMPORT)
RUN_HANDLER = interrupts._Handler.__call__  # of a signal
FIND_OPERATOR = torch._ops._OpNamespace.__getattr__
SHOW_WARNING = vars(warnings)["_showwarnmsg"]

OPERATOR_SETTINGS = (
    torch._C._get_cudnn_enabled,
    torch._C._get_deterministic_algorithms,
)
# Each with the name of the C++ function that it wraps, which a guard calls at far less cost.
MODE_COUNTS: dict[Any, str] = {
    torch._C._len_torch_function_stack: "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv",
    torch._C._len_torch_dispatch_stack: "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv",
}
IS_CAPTURING = torch.cuda.graphs._cuda_isCurrentStreamCapturing  # without its Python wrapper
IS_TRACING = torch._C._is_tracing  # for TorchScript, which must see each operator
PRECISION_GETTER = torch._C._get_fp32_precision_getter
PRECISION_SETTER = torch._C._set_fp32_precision_setter
PRECISIONS = (
    ("generic", "all"),
    *(
        (backend, kind)
        for backend in ("cuda", "mkldnn")
        for kind in ("all", "matmul", "conv", "rnn")
    ),
)


def getters_for(setter: str) -> list[Callable[..., Any]]:
    """PyTorch's native getters that have the same words in their names as this setter."""
    return _getters().get(_words(setter), [])


@functools.cache
def _getters() -> dict[frozenset[str], list[Callable[..., Any]]]:
    found: dict[frozenset[str], list[Callable[..., Any]]] = {}
    for name, function in vars(torch._C).items():
        if {"get", "is"} & {*name.split("_")[:3]}:
            found.setdefault(_words(name), []).append(function)
    return found


def _words(name: str) -> frozenset[str]:
    return frozenset(name.split("_")) - {"", "get", "is", "set", "use", "enabled"}


@functools.lru_cache(maxsize=8)
def _error_handling(_settings: object) -> tuple[object, ...]:
    return tuple(np.geterr().values())


# Gives the values of `np.geterr()`, and runs no Python code while they stay the same.
numpy_error_handling = map(_error_handling, iter(_extobj_contextvar.get, None)).__next__


def operator_choices(frame: types.FrameType) -> list[tuple[dict[Any, Any], list[Any]]]:
    """If a custom operator is starting, the dicts and keys that decide which function it runs."""
    if frame.f_code.co_filename != CUSTOM_OPERATORS:
        return []
    definition = frame.f_locals.get("self")
    if not isinstance(definition, custom_ops.CustomOpDef):
        return []
    return [
        (vars(custom_ops.OPDEFS)["data"], [definition._qualname]),
        (definition._backend_fns, ["cuda", None]),
        (vars(definition), ["_disabled_kernel"]),
    ]


def foreign_mode() -> object:
    """An active mode of PyTorch's that may change what operators do, or None."""
    modes = (
        *torch.overrides._get_current_function_mode_stack(),
        *torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
    )
    harmless = ("torch.utils._device", "kernship.")
    return next((mode for mode in modes if not type(mode).__module__.startswith(harmless)), None)


def computed_settings(owner: object) -> set[str]:
    """The names of the settings, if this is one of PyTorch's config modules or Triton's knobs."""
    module = type(owner).__module__
    if module == "torch.utils._config_module":
        return {*vars(owner).get("_config", ())}
    return {n for n in dir(owner) if not n.startswith("_")} if module == "triton.knobs" else set()
