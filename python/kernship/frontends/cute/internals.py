"""Every private name of CuTe DSL that the front end uses, bar those that handles.py overrides."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm
from cutlass.base_dsl import Arch, compiler, jit_executor
from cutlass.base_dsl.common import DSLBaseError
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.base_dsl.dsl_lock import dsl_lock
from cutlass.base_dsl.runtime.cuda import get_compute_capability_major_minor
from cutlass.base_dsl.runtime.jit_arg_adapters import (
    DefaultDataclassAdapter,
    JitArgAdapterRegistry,
    is_arg_annotation_constexpr,
)
from cutlass.base_dsl.typing import Boolean, Float, Integer, NumericMeta
from cutlass.base_dsl.utils.tree_utils import is_constexpr_field
from cutlass.cute import runtime
from cutlass.cutlass_dsl import is_cute_algebra_type

from ...errors import refusal
from ...support.patching import Patches
from .program import Block, CuteProgram, Function, Instruction, Value

RuntimeTensor, RuntimePointer, FakeTensor = runtime._Tensor, runtime._Pointer, runtime._FakeTensor
Compiled, Executor, Failure = (
    jit_executor.JitCompiledFunction,
    jit_executor.JitExecutor,
    DSLBaseError,
)
NUMERIC_CLASSES = (Integer, Float, Boolean)
DIRECT_CALL = (BaseDSL, "_call_jit_target")
COMPILE = (compiler.CompileCallable, "_compile")
ARCH_QUERY = (BaseDSL, "get_arch_enum")
# The keywords that cute.compile takes for itself.
SETTINGS = {
    *("options", "trace_finalize_hooks", "pipeline", "gpu_module_attrs", "no_cache"),
    *("no_jit_engine", "extra_link_libs", "export_name"),
}
# Subclasses with a __call__ of their own, in modules that are imported on demand.
_CALLABLES = {
    "cutlass.cutlass_dsl.tvm_ffi_provider": (
        "TVMFFIJitCompiledFunction",
        "TVMFFIJitCompiledFunctionWithKwargs",
    ),
    "cutlass.cutlass_dsl.cutlass_function": ("CutlassCallJitCompiledFunction",),
}
_PROTOCOL = ("__c_pointers__", "__get_mlir_types__", "__extract_mlir_values__")


def compiled_classes() -> list[type]:
    loaded = ((sys.modules[m], names) for m, names in _CALLABLES.items() if m in sys.modules)
    return [Compiled, *(getattr(module, name) for module, names in loaded for name in names)]


def loaders() -> list[type]:
    """The classes whose `to` loads the cubin on a GPU."""
    return [
        Compiled,
        sys.modules["cutlass.cutlass_dsl.cuda_jit_executor"].CudaDialectJitCompiledFunction,
    ]


def arch_enum(name: str) -> Any:
    return Arch.from_string(name)


def gpu_arch() -> int | None:
    try:
        major, minor = get_compute_capability_major_minor()
    except Exception:
        return None
    return None if major is None else int(major * 10 + minor)


# Arguments


def is_numeric_class(annotation: object) -> bool:
    return isinstance(annotation, NumericMeta) and not annotation.is_abstract


def is_constexpr(annotation: object, name: str, index: int, function: object) -> bool:
    return bool(is_arg_annotation_constexpr(annotation, name, index, function))


def is_algebra(annotation: object) -> bool:
    """In a shape, stride or coordinate, plain integers are compiled in."""
    return bool(is_cute_algebra_type(annotation))


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) and not any(hasattr(value, m) for m in _PROTOCOL)


def record_fields(value: Any) -> list[tuple[str, object, bool]] | None:
    """Of a dataclass that the DSL takes apart: each name, annotation and whether it is constant."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    if JitArgAdapterRegistry.get_registered_adapter(value) is not DefaultDataclassAdapter:
        return None
    return [(f.name, f.type, is_constexpr_field(f, value)) for f in dataclasses.fields(value)]


def runtime_signature(compiled: Any) -> inspect.Signature:
    signature: inspect.Signature = compiled.execution_args.signature
    return signature


def c_pointers(compiled: Any, bound: inspect.BoundArguments) -> tuple[list[Any], object]:
    """What the DSL would hand to the host function, and what keeps that alive."""
    if getattr(compiled, "total_added_arguments", 0):
        raise refusal("a function that the compiler has given a workspace cannot be exported")
    pointers, owners = compiled.execution_args.generate_execution_args(bound.args, bound.kwargs)
    return pointers, owners


@functools.cache
def _context() -> Any:
    return ir.Context()


def type_text(tensor: Any) -> str:
    with dsl_lock, _context(), ir.Location.unknown():
        return str(tensor.mlir_type)


@functools.cache
def element_text(numeric: Any) -> str:
    with dsl_lock, _context(), ir.Location.unknown():
        return "i8" if numeric.width == 1 else str(numeric.mlir_type)


# Compiling


def target_of(given: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """For what cute.compile takes, the @cute.jit function and the arguments bound to it."""
    if not inspect.isroutine(given):
        given = getattr(given, "__call__", None)  # noqa: B004
    bound = (given.__self__,) if inspect.ismethod(given) else ()
    function = inspect.unwrap(given.__func__ if bound else given) if given else None
    return (function, bound) if getattr(function, "_decorator_kind", None) == "jit" else None


def signature_of(function: Any) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


def _dsl(function: Any) -> Any:
    BaseDSL._lazy_initialize_dsl(function)
    return function._dsl_object


def eager_arch(function: Any, compile_: Any, options: object) -> str | None:
    """What the user's compilation is for. None where the DSL would only guess."""
    parsed = compile_._compile_options
    if options and isinstance(options, str):
        parsed = compiler._parse_compile_options_from_str(options)
    settings = _dsl(function).envar
    known = os.environ.get(f"{settings.prefix}_ARCH") or gpu_arch()
    return parsed.gpu_arch or (settings.arch if known else None)


def default_compile() -> Any:
    return compiler.CompileCallable()


def is_for_host(compile_: Any, keywords: dict[str, Any]) -> bool:
    """Whether the result is a callable, not device code or an artifact."""
    device = compile_._compile_options.options[compiler.DeviceTarget].value
    return not device and not keywords.get("compile_to_precompiled_mlir")


def compile_directly(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As a call of the function would, but without running it."""
    dsl = _dsl(function)
    with Patches() as patches:
        patches.set(dsl.envar, "enable_tvm_ffi", False)
        settings = {"compile_only": True, "no_cache": True, "no_jit_engine": True}
        return BaseDSL._call_jit_target(function, "_func", args, kwargs | settings)


@dataclasses.dataclass
class Traced:
    """A host function before it is lowered."""

    text: str = ""  # the IR and the compiler's options
    types: tuple[str, ...] = ()
    pointers: list[Any] = dataclasses.field(default_factory=list)
    owners: object = None
    result: object = None


@contextlib.contextmanager
def compiling(
    function: Any,
    arch: str,
    folder: str,
    is_ours: Callable[[object], bool],
    on_traced: Callable[[Traced], None],
) -> Iterator[None]:
    """The next compilation of `function` is for `arch`, and keeps its PTX by way of `folder`."""
    dsl, traced = _dsl(function), Traced()
    if dsl.envar.compiler_backend != "legacy" or dsl.envar.dryrun:
        raise refusal("CuTe DSL's dry runs and other compiler back ends cannot be exported")

    def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
        options = dsl.compile_options.options
        options[compiler.GPUArch].value = arch
        traced.text = copy.deepcopy(dsl.compile_options).to_str()
        traced.text += dsl.compile_options.pipeline_options_cache_key()
        options[compiler.KeepPTX].value = True
        options[compiler.DumpDir].value = options[compiler.DumpDir].value or folder
        return original(*args, **kwargs)

    def marshal(original: Any, *args: Any, **kwargs: Any) -> Any:
        traced.owners = found = original(*args, **kwargs)
        traced.pointers, traced.types = found.values, tuple(map(str, found.types))
        return found

    def trace(original: Any, *args: Any, **kwargs: Any) -> Any:
        module, _, traced.result = found = original(*args, **kwargs)
        # The function's name spells out the values of its run-time arguments.
        traced.text += str(module).replace(f"@{args[3]}(", "@(")
        on_traced(traced)
        _keep_assumptions(module)
        return found

    def once(name: str, hook: Callable[..., Any]) -> None:
        original, unused = getattr(dsl, name), [True]

        def method(*args: Any, **kwargs: Any) -> Any:
            first = unused and unused.pop()
            return hook(original, *args, **kwargs) if first else original(*args, **kwargs)

        patches.set(dsl, name, method)

    validate = dsl._validate_arg
    with dsl_lock, Patches() as patches:
        patches.set(dsl.envar, "_arch", arch)
        patches.set(dsl, "_validate_arg", lambda a, *r: None if is_ours(a) else validate(a, *r))
        once("_prepare_compilation", prepare)
        once("generate_mlir_function_types", marshal)
        once("generate_original_ir", trace)
        try:
            yield
        finally:
            dsl.post_compilation_cleanup()


def _keep_assumptions(module: Any) -> None:
    """Lowering drops cute.assume. Restated as LLVM's, it reaches the host code, and is guarded."""
    found = []

    def visit(operation: Any) -> Any:
        if operation.name == "cute.assume":
            found.append(operation)
        return ir.WalkResult.ADVANCE

    for view in module.body.operations:
        if view.operation.name == "func.func":
            view.operation.walk(visit)
    for operation in found:
        value, result = ir.Value(operation.operands[0]), operation.results[0]
        if all(use.owner.operation.name == "cute.inttoptr" for use in result.uses):
            continue  # an alignment, which lowering keeps
        stated = str(result.type)
        with ir.InsertionPoint(operation):
            zero, one = (arith.ConstantOp(value.type, n).result for n in (0, 1))
            multiple = arith.ConstantOp(
                value.type, int([*re.findall(r"divby (\d+)", stated), 1][0])
            )
            zeros = [arith.remsi(value, multiple.result)]
            zeros += [arith.andi(value, arith.subi(value, one))] if "pow2" in stated else []
            for each in zeros:
                llvm.intr_assume(arith.cmpi(arith.CmpIPredicate.eq, each, zero), [], [])


# The lowered module


def program_of(compiled: Any) -> CuteProgram:
    module = getattr(compiled, "ir_module", None)
    if module is None or not hasattr(compiled, "kernel_extra_args"):
        raise refusal("this function holds no lowered IR, as when it is loaded from a file")
    program = CuteProgram(compiled.function_name, {}, {}, {}, compiled.__ptx__ or "")
    with dsl_lock, module.context:
        for view in module.body.operations:
            operation, attributes = view.operation, view.operation.attributes
            if operation.name == "llvm.func" and len(operation.regions[0].blocks):
                program.functions[_symbol(attributes)] = _function(operation)
            elif operation.name == "llvm.mlir.global" and "value" in attributes:
                if isinstance(value := _plain(attributes["value"]), bytes):
                    program.constants[_symbol(attributes)] = value
            elif operation.name == "llvm.mlir.global":
                names = attributes["cu_attrs"] if "cu_attrs" in attributes else ()  # noqa: SIM401
                program.handles[_symbol(attributes)] = frozenset(each.name for each in names)
    return program


def _symbol(attributes: Any) -> str:
    return str(attributes["sym_name"].value)


def _function(operation: Any) -> Function:
    blocks = [*operation.regions[0].blocks]
    values: dict[Any, Value] = {}

    def value(given: Any) -> Value:
        plain = ir.Value(given)  # the DSL's subclasses emit a comparison for ==
        if plain not in values:
            values[plain] = Value(str(plain.type))
        return values[plain]

    def instruction(view: Any) -> Instruction:
        inner = view.operation
        return Instruction(
            inner.name.removeprefix("llvm."),
            tuple(map(value, inner.operands)),
            value(inner.results[0]) if len(inner.results) else None,
            {name: _plain(inner.attributes[name]) for name in inner.attributes},
            tuple(map(blocks.index, inner.successors)),
        )

    converted = (
        Block(tuple(map(value, block.arguments)), tuple(map(instruction, block.operations)))
        for block in blocks
    )
    declared = operation.attributes["arg_attrs"] if "arg_attrs" in operation.attributes else ()  # noqa: SIM401
    alignments = (_plain(each["llvm.align"]) if "llvm.align" in each else 1 for each in declared)
    return Function(tuple(converted), tuple(alignments))


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI32ArrayAttr | ir.DenseI64ArrayAttr):
        return tuple(attribute)
    return str(attribute)
