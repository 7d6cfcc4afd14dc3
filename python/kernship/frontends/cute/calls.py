"""Calls of @cute.jit functions, of cute.compile and of its results, made by traced code."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

from cutlass import cute

from ...errors import refusal
from ..plugins import Watch
from . import arguments, assumptions, building, constants, ffi, internals
from .assumptions import CuteLayout
from .building import CuteBuild, CuteRecipe, Origin
from .execution import Execution
from .facts import CuteFacts
from .handles import TracedTensor

_WIDEST_ACCESS = 16


def _bound(signature: inspect.Signature, args: Any, kwargs: Any) -> inspect.BoundArguments:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def call_function(trace: Watch, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    arch, signature = trace.recorder.target_arch(), internals.signature_of(function)
    settings = {
        k: v for k, v in kwargs.items() if k == "no_cache" and k not in signature.parameters
    }
    bound = _bound(signature, args, {k: v for k, v in kwargs.items() if k not in settings})
    bound = arguments.converted(bound, constants.fixed(function), arguments.for_calling)
    recipe = CuteRecipe(
        function, lambda: internals.compile_directly(function, bound.args, bound.kwargs), ""
    )
    with trace.aside():
        preferred = internals.eager_arch(function, internals.default_compile(), None)
        build, traced = building.build(recipe, building.arch_name(arch, preferred))
    facts = CuteFacts(trace.recorder)
    _run(build, traced.types, _host_arguments(build, traced.types, traced.pointers, facts), facts)
    return traced.result


def compile_function(
    trace: Watch, original: Any, compile_: Any, given: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """The result is a real one, for this machine's GPU if it has one: the user's cache keeps it."""
    target = internals.target_of(given)
    if target is None or not internals.is_for_host(compile_, kwargs):
        with trace.aside():
            return original(compile_, given, *args, **kwargs)
    (function, receiver), arch = target, trace.recorder.target_arch()
    signature = internals.signature_of(function)
    settings = {k: v for k, v in kwargs.items() if k in internals.SETTINGS}
    own = {k: v for k, v in kwargs.items() if k not in settings}
    bound = _bound(signature, (*receiver, *args), own)
    bound = arguments.converted(bound, constants.fixed(function), arguments.for_compiling)
    declared = arguments.leaves(bound, function)
    recipe = CuteRecipe(
        function,
        lambda: original(compile_, function, *bound.args, **bound.kwargs, **settings),
        repr((function.__qualname__, signature, settings, _interface(declared))),
    )
    with trace.aside():
        eager = internals.eager_arch(function, compile_, settings.get("options"))
        name, build = building.arch_name(arch, eager), None
        if eager not in (None, name):
            with contextlib.suppress(RuntimeError):  # it may be written for the target alone
                build, name = building.build(recipe, eager)[0], eager
        build = build or building.build(recipe, name)[0]
        # Made here, or the trace would watch it as the user's and strip it of its tensors.
        earlier = building.origin_of(build.compiled).targets
        building.set_origin(Origin(build, recipe, name, declared, {arch, *earlier}))
    return build.compiled


def _interface(declared: Sequence[Any]) -> list[object]:
    """What TVM-FFI's entry checks beyond the types in the IR."""
    symbols: dict[int, int] = {}

    def described(value: Any) -> object:
        if isinstance(value, TracedTensor):
            return value.element_type, value.tensor.dtype, value.for_ffi
        if isinstance(value, internals.FakeTensor):
            return value.element_type, [*map(described, (*value.shape, *value.stride))]
        if isinstance(value, cute.SymInt):
            return symbols.setdefault(id(value), len(symbols))
        return type(value), getattr(value, "use_tvm_ffi_env_stream", None)

    return [*map(described, declared)]


def call_compiled(trace: Watch, compiled: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
    arch, facts = trace.recorder.target_arch(), CuteFacts(trace.recorder)
    with trace.aside():
        origin = building.origin_of(compiled)
        build = building.for_arch(origin, arch)
    program, signature = build.program, internals.runtime_signature(compiled)
    if program.arch and not program.ptx:
        trace.recorder.note(
            "a CuTe DSL function was compiled before the capture and without --keep-ptx, so every "
            "tensor that it is passed counts as written"
        )
    if program.ffi_entry:
        values = _bound(ffi.signature(program, signature), args, kwargs).arguments.values()
        _run(build, build.types, ffi.entry_arguments([*values]), facts)
        return None
    bound = arguments.converted(_bound(signature, args, kwargs), None, arguments.for_calling)
    pointers, _owners = internals.c_pointers(compiled, bound)
    types = build.types or _unwatched_types(program.host, pointers, facts)
    passed = _host_arguments(build, types, pointers, facts)
    assumptions.check_declared(origin.declared, arguments.leaves(bound, None), facts)
    _run(build, types, passed, facts)
    return 0


def _unwatched_types(symbol: str, pointers: list[Any], facts: CuteFacts) -> tuple[str, ...]:
    """The DSL's rule is that a call's tensors are marked as those of the compilation were."""
    tensors = [pointer for pointer in pointers if isinstance(pointer, TracedTensor)]
    assumptions.check_name(symbol, tensors, facts)
    # A fake tensor's alignment need not be repeated in the call, and leaves no trace.
    least = f"align<{_WIDEST_ACCESS}>" * ("FakeTensor" in symbol)
    texts = (internals.type_text(p) if isinstance(p, TracedTensor) else "" for p in pointers)
    return tuple(t if "align<" in t else t.replace(', "', f', {least}"') for t in texts)


def _host_arguments(
    build: CuteBuild, types: Sequence[str], pointers: list[Any], facts: CuteFacts
) -> list[Any]:
    kinds = [each.type for each in build.program.functions[build.program.host].parameters]
    return arguments.host_arguments(pointers, kinds, [*map(CuteLayout.of, types)], facts)


def _run(
    build: CuteBuild, types: Sequence[str] | None, passed: list[Any], facts: CuteFacts
) -> None:
    program = build.program
    if program.host not in program.functions:
        raise refusal("this function was not lowered to host code that an op can hold")
    kinds = [each.type for each in program.functions[program.host].parameters]

    def check(values: Sequence[Any]) -> None:
        if types is not None:
            assumptions.check_types(types, values, facts)
        assumptions.check_offsets(kinds, values, facts)

    Execution(program, facts, check).run(program.ffi_entry or program.host, passed)
