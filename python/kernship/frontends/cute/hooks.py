"""Where traced code enters CuTe DSL."""

import sys
from typing import Any

import cutlass
import cutlass.utils
import torch
from cutlass import cute

from ...errors import refusal
from ...symbolic.numbers import SYMBOLIC
from ..data_pointer import DataPointer
from ..plugins import Watch
from . import building, calls, constants, handles, internals


class Hooks:
    def __init__(self, trace: Watch) -> None:
        self._trace = trace
        self._callables: set[type] = set()

    def install(self) -> None:
        intercept, hardware = self._trace.intercept, cutlass.utils.HardwareInfo
        self._trace.mind_caches(handles.is_traced, building.was_watched, building.differ)
        intercept(*internals.DIRECT_CALL, self._call_function)
        intercept(*internals.COMPILE, self._compile)
        intercept(*internals.ARCH_QUERY, self._arch)
        for runner in (internals.Executor, internals.Compiled):
            intercept(runner, "run_compiled_program", _refuse_executor)
        intercept(internals.RuntimeTensor, "__init__", _make_tensor)
        intercept(cute.runtime, "make_ptr", _make_pointer)
        intercept(cute.runtime, "make_fake_compact_tensor", _with_constants)
        for declaration in (internals.FakeTensor, cute.SymInt):
            intercept(declaration, "__init__", _with_constants)
        for numeric in internals.NUMERIC_CLASSES:
            intercept(numeric, "__init__", _make_number)
        for loader in internals.loaders():
            intercept(loader, "to", lambda _, compiled, device=None: compiled)
        intercept(hardware, "__init__", self._if_on_target)
        intercept(hardware, "get_device_multiprocessor_count", self._multiprocessors)
        intercept(hardware, "get_max_active_clusters", self._clusters)
        if helpers := sys.modules.get("cutlass.torch"):
            intercept(helpers, "default_stream", lambda _: helpers.current_stream())
        self._intercept_callables()

    def _intercept_callables(self) -> None:
        for kind in set(internals.compiled_classes()) - self._callables:
            self._trace.intercept(kind, "__call__", self._call_compiled)
            self._callables.add(kind)

    def _call_function(self, original: Any, function: Any, how: str, args: Any, kwargs: Any) -> Any:
        if internals.target_of(function) is None:
            return original(function, how, args, kwargs)
        return calls.call_function(self._trace, function, args, kwargs)

    def _compile(
        self, original: Any, compile_: Any, given: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        compiled = calls.compile_function(self._trace, original, compile_, given, args, kwargs)
        self._intercept_callables()
        return compiled

    def _call_compiled(self, _: object, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call_compiled(self._trace, compiled, args, kwargs)

    def _arch(self, *_: object) -> Any:
        return internals.arch_enum(building.arch_name(self._trace.recorder.target_arch()))

    def _if_on_target(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.gpu_arch() != self._trace.recorder.target_arch():
            return None
        with self._trace.aside():
            return original(*args, **kwargs)

    def _multiprocessors(self, *_: object) -> int:
        return self._trace.recorder.multiprocessors()

    def _clusters(self, original: Any, hardware: Any, cluster_size: Any, *_: Any, **__: Any) -> int:
        count = self._multiprocessors()
        if cluster_size == 1:
            return count
        if (found := self._if_on_target(original, hardware, int(cluster_size))) is None:
            raise refusal(
                f"how many clusters of {cluster_size} blocks run at once is known only on the "
                "target GPU; capture there, or pass a number"
            )
        return int(found)


def _refuse_executor(*_: object) -> None:
    raise refusal(
        "this calls run_compiled_program, or a result of .to(device) from before the capture; "
        "call the result of cute.compile itself"
    )


def _make_tensor(original: Any, handle: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(tensor, torch.Tensor):
        handles.become_traced(handle).adopt(tensor, *args, **kwargs)
    else:
        original(handle, tensor, *args, **kwargs)


def _make_pointer(
    original: Any,
    dtype: Any,
    value: Any,
    mem_space: Any = cutlass.AddressSpace.generic,
    assumed_align: int | None = None,
) -> Any:
    if isinstance(value, DataPointer):
        return handles.TracedPointer(handles.place_of(value), dtype, mem_space, assumed_align)
    return original(dtype, value, mem_space, assumed_align)


def _make_number(original: Any, number: Any, value: Any, **kwargs: Any) -> None:
    if isinstance(value, internals.NUMERIC_CLASSES) and handles.is_traced(value):
        handles.scalar(type(value), value.value)
        same_kind = type(value).is_float == type(number).is_float
        value = value.value if same_kind else constants.fixed(value.value)
    if isinstance(value, SYMBOLIC) and (
        isinstance(number, cutlass.Boolean)
        or not isinstance(value, torch.SymFloat if type(number).is_float else torch.SymInt)
    ):
        whole = type(number).is_float and isinstance(value, torch.SymInt)
        value = torch.sym_float(value) if whole else constants.fixed(value)
    original(number, 0 if isinstance(value, (*SYMBOLIC, DataPointer)) else value, **kwargs)
    handles.remember(number, value)


def _with_constants(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*constants.fixed(args), **constants.fixed(kwargs))
