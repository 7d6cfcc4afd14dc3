"""Every use of a Triton name that is not public, apart from its interpreter's."""

import ast
import contextlib
import enum
import functools
import hashlib
import inspect
import numbers
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton._utils import canonicalize_dtype
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITCallable, JITFunction, MockTensor, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from ...errors import refusal
from ...support import forks, interrupts
from ...support.patching import Patches

__all__ = [
    "TMA_DTYPE_DEVICE_TO_HOST",
    "Autotuner",
    "CompiledKernel",
    "Heuristics",
    "JITCallable",
    "JITFunction",
    "MockTensor",
    "TensorDescriptor",
    "TensorWrapper",
]

_LAUNCH_OPTIONS = (
    "num_warps",
    "num_ctas",
    "num_stages",
    "maxnreg",
    "enable_fp_fusion",
    "launch_cooperative_grid",
    "launch_pdl",
)

# Whether this release's descriptors have a flag for rounding to tf32, which adds a parameter.
DESCRIPTORS_ROUND = hasattr(TensorDescriptor, "round_f32_to_tf32")

_HASHING = forks.lock()

type Globals = Mapping[tuple[str, int], Any]  # by name and the id of the module's dict
type ArgumentPath = tuple[int, ...]  # a parameter's position, then positions within tuples


# Operations whose attributes we need. Triton's bindings give those only as text.
_DESCRIBED: tuple[str, ...] = ("arith.constant", "arith.cmpi", "tt.make_range", "tt.expand_dims")
_DESCRIBED += ("tt.get_program_id", "tt.get_num_programs")


@dataclass(frozen=True)
class Operation:
    """One operation of Triton's IR. Values and regions are given by their numeric ids."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    regions: tuple[int, ...]
    region: int  # the region that holds this operation
    block_args: tuple[int, ...]  # the arguments of the block that holds this operation
    integer: int | None  # the value of a scalar integer constant
    symbol: str | None  # the function that it defines or calls
    text: str  # what follows its name in the IR, if it is one of `_DESCRIBED`


def element_type(dtype: object) -> str:
    return str(canonicalize_dtype(dtype))


def target(arch: int) -> GPUTarget:
    return GPUTarget("cuda", arch, 32)


@functools.cache
def option_names() -> set[str]:
    return set(vars(make_backend(target(90)).parse_options({})))


def default_options(kernel: JITFunction) -> dict[str, Any]:
    return {"debug": kernel.debug or triton.knobs.runtime.debug}


def names_read(kernel: JITFunction) -> set[str]:
    """Every name that appears in the kernel's body."""
    return _names_read(kernel.src)


@functools.lru_cache(maxsize=256)
def _names_read(source: str) -> set[str]:
    function: Any = ast.parse(source).body[0]
    body = function.body
    return {n.id for statement in body for n in ast.walk(statement) if isinstance(n, ast.Name)}


def globals_compiled_in(kernel: JITFunction) -> Globals:
    """The globals that the kernel uses, with the values that they had when Triton hashed it."""
    return {key: value for key, (value, _) in kernel.used_global_vals.items()}


def scope_of(function: JITCallable, frozen: Globals) -> dict[str, Any]:
    """The variables that a function sees, with the values in `frozen` overriding its globals."""
    module = function.fn.__globals__
    earlier = {name: value for (name, owner), value in frozen.items() if owner == id(module)}
    return {**module, **earlier, **inspect.getclosurevars(function.fn).nonlocals}


def named_by(node: ast.AST, scope: Mapping[str, Any]) -> object:
    """What a name such as `tl.load` stands for in `scope`. None for any other expression."""
    if isinstance(node, ast.Attribute):
        return getattr(named_by(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def fingerprint(value: object) -> str | None:
    """Text that identifies a compile-time value in any process, or None if there is none."""
    if isinstance(value, triton.language.constexpr):
        return fingerprint(value.value)
    if isinstance(value, JITCallable):
        return str(value.cache_key)
    if isinstance(value, tuple):
        items = [*map(fingerprint, value)]
        return None if None in items else repr((getattr(value, "_fields", ()), items))
    if isinstance(value, numbers.Number | str | triton.language.dtype | enum.Enum | None):
        return f"{type(value).__qualname__} {value!r}"
    return None


def compiler_key(arch: int) -> str | None:
    """What a binary depends on besides its kernel and arguments; None if that cannot be known."""
    if triton.knobs.compilation.override or triton.knobs.compilation.always_compile:
        return None
    backend, settings = make_backend(target(arch)), get_cache_invalidating_env_vars()
    parts = (compiler_hash(), backend.hash(), backend.parse_options({}).hash())
    return repr((parts, sorted(settings.items())))


def _values_read(function: JITCallable) -> list[str | None]:
    """Fingerprints of the globals that a function reads, to add to its cache key.

    Triton's own key leaves out globals that are not constexprs, and all those of other modules.
    """
    scope = scope_of(function, {})
    found = (named_by(node, scope) for node in ast.walk(function.parse()))
    return [fingerprint(v) for v in found if v is not None and not isinstance(v, JITCallable)]


@forks.postponed()
def compiler_hash() -> str:
    """Triton's hash of its own files, which takes it half a second to compute.

    Triton keeps the result, but would have each thread that asks meanwhile compute it too.
    """
    with _HASHING:
        return str(triton.runtime.cache.triton_key())


def is_compiler_hashed() -> bool:
    return bool(triton_key.cache_info().currsize)


def compile_kernel(
    kernel: JITFunction,
    signature: Mapping[str, Any],
    constants: Mapping[ArgumentPath, Any],
    multiples_of_16: list[ArgumentPath],
    options: Mapping[str, Any],
    arch: int,
) -> CompiledKernel:
    compiler_hash()
    source_type = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source_type  # type: ignore
    attributes = {path: [["tt.divisibility", 16]] for path in multiples_of_16}
    source = source_type(kernel, dict(signature), dict(constants), attributes)
    return triton.compile(source, target=target(arch), options=dict(options))


def drop_from_cache(compiled: CompiledKernel) -> None:
    """Make Triton compile this kernel again. Its cache ignores an entry that has no metadata."""
    for name, path in compiled.metadata_group.items():
        if name.endswith(".json"):
            Path(path).unlink(missing_ok=True)


_abandoned: list[Future[Any]] = []
os.register_at_fork(after_in_child=_abandoned.clear)


def abandon(compilations: Iterable[Future[Any]]) -> None:
    """Note the compilations that an interrupted capture has left running."""
    _abandoned.extend(compilations)


def wait_for_abandoned() -> None:
    """Call this before patching Triton, which those compilations are still using."""
    while _abandoned:
        interrupts.finished(_abandoned[-1])
        _abandoned.pop()


def operations(compiled: CompiledKernel) -> list[Operation]:
    """The kernel's IR before layouts are chosen, innermost operations first."""
    files = compiled.metadata_group
    path = next(files[f] for stage in (".ttir", ".ttgir") for f in files if f.endswith(stage))
    context = ir.context()
    ir.load_dialects(context)
    make_backend(compiled.metadata.target).load_dialects(context)
    module = ir.parse_mlir_module(path, context)
    found = []
    source = str(module.str_nodebug())
    texts = {name: iter(re.findall(rf"= {re.escape(name)} (.*)", source)) for name in _DESCRIBED}

    def visit(op: Any) -> None:
        name = op.get_name()
        if name == "builtin.module":
            return
        block = op.get_block()
        results = [op.get_result(i) for i in range(op.get_num_results())]
        symbol = op.get_flat_symbol_ref_attr("callee") if name == "tt.call" else None
        text, literal = next(texts[name]) if name in texts else "", ""
        if name == "arith.constant":
            text = re.sub(r"^\{.*?\} ", "", text)
            literal = text.partition(" ")[0]
        found.append(
            Operation(
                name,
                tuple(op.get_operand(i).id() for i in range(op.get_num_operands())),
                tuple(result.id() for result in results),
                tuple(op.get_region(i).id() for i in range(op.get_num_regions())),
                block.get_parent().id(),
                tuple(block.get_argument(i).id() for i in range(block.get_num_arguments())),
                int(literal) if re.fullmatch(r"-?\d+", literal) else None,
                op.get_str_attr("sym_name") if name == "tt.func" else symbol,
                text,
            )
        )

    module.walk(visit)
    return found


@contextlib.contextmanager
def fresh_compilation(unpatched: Callable[[], Any]) -> Iterator[None]:
    """Compile without line tables, and key Triton's cache on the present values of globals.

    Triton hashes a kernel once and never again, which would hide a later change to a global.
    `unpatched` gives a context in which kernship's patches to the user's modules are lifted.
    """
    cache_key = vars(JITCallable)["cache_key"].fget
    saved: dict[int, tuple[JITCallable, Any, Any]] = {}

    def current_key(function: JITCallable) -> Any:
        with forks.postponed(), function._hash_lock:
            if id(function) in saved:
                return cache_key(function)
            saved[id(function)] = (function, function.hash, function.used_global_vals)
            function.hash = None
            with unpatched():
                key = f"{cache_key(function)} {_values_read(function)}"
            function.hash = hashlib.sha256(key.encode()).hexdigest()
            return function.hash

    def steady_hash(function: JITCallable) -> int:
        """Keep a kernel's earlier hash, so that the user's dicts still find it as a key."""
        key = current_key(function)
        return hash(saved[id(function)][1] or key)

    def restore_hashes() -> None:
        for function, old_hash, old_globals in [*saved.values()]:
            function.hash, function.used_global_vals = old_hash, old_globals

    with Patches() as patches:
        patches.enter(triton.knobs.compilation.scope())
        patches.on_exit(restore_hashes)
        patches.set(JITCallable, "cache_key", property(current_key))
        patches.set(JITCallable, "__hash__", steady_hash)
        triton.knobs.compilation.disable_line_info = True
        triton.knobs.compilation.store_binary_only = False
        yield


def replace_driver(patches: Patches, driver: object) -> None:
    config, active = triton.runtime.driver, triton.runtime.driver._active
    patches.set(config, "_active", patches.confined(driver, lambda: active or config.default))


def intercept_compiled(patches: Patches, direct: Callable[..., Any], thread: int) -> None:
    """Turn `compiled[grid]` on one thread into `direct(kernel, constexprs, options)[grid]`."""
    launcher, low_level = CompiledKernel.__getitem__, vars(CompiledKernel)["run"].fget

    def subscript(compiled: Any, grid: Any) -> Any:
        if threading.get_ident() != thread:
            return launcher(compiled, grid)
        kernel = getattr(compiled.src, "fn", None)
        if not isinstance(kernel, JITFunction):
            raise refusal("a kernel that was compiled from IR cannot be exported")
        given = compiled.src.constants
        constants = {
            p.name: given[p.num,] for p in kernel.params if p.is_constexpr and (p.num,) in given
        }
        options = {name: getattr(compiled.metadata, name) for name in _LAUNCH_OPTIONS}
        return direct(kernel, constants, options)[grid]

    def run(compiled: Any) -> Any:
        if threading.get_ident() == thread:
            raise refusal("a compiled kernel's run() cannot be exported; use compiled[grid](...)")
        return low_level(compiled)

    patches.set(CompiledKernel, "__getitem__", subscript)
    patches.set(CompiledKernel, "run", property(run))


def register_count(cubin: bytes) -> int:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return max(map(int, re.findall(r"REG:(\d+)", usage)))


def replace_next_power_of_2(patches: Patches, wrap: Callable[[Any], Any]) -> None:
    """Replace the function that `triton.next_power_of_2` wraps with `wrap(function)`.

    Patching the inner function also reaches modules that imported the outer one by name.
    """
    patches.set(triton.next_power_of_2, "fn", wrap(triton.next_power_of_2.fn))


def tuner_classes() -> list[type]:
    """`Autotuner`, and each of its subclasses that defines its own `run`."""
    found = [Autotuner]
    for cls in found:
        found.extend(cls.__subclasses__())
    return [cls for cls in dict.fromkeys(found) if "run" in vars(cls)]


def allowed_configs(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The configs that the tuner's pruner lets through; its cost model is not asked."""
    if len(tuner.configs) == 1 or not tuner.early_config_prune:
        return list(tuner.configs)
    named = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.early_config_prune(tuner.configs, named, **kwargs))
