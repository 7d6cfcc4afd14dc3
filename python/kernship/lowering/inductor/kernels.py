"""Reads the kernels and the host code out of a module that Inductor has generated."""

import ast
import functools
import linecache
import re
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ... import _native
from ...symbolic.functions import ONE, Expr, floor_div, maximum
from . import codegen

_MAX_GRID_Y = 65535
_MAX_NAME = 48


@dataclass(frozen=True)
class GeneratedKernel:
    """A @triton.jit function, with what Inductor says about launching it."""

    function: Any
    types: Mapping[str, str]  # Triton's type name, by parameter
    configs: list[dict[str, Any]]  # block sizes and compiler options; the first is the best guess
    grid_type: str

    def grid(self, arguments: Mapping[str, Expr], config: Mapping[str, Any]) -> tuple[Expr, ...]:
        if not re.fullmatch(r"Grid\dD(WithYZOverflow)?", self.grid_type):
            raise NotImplementedError(f"Inductor launches a kernel on a {self.grid_type}")
        x, y, z = (
            _ceil_div(arguments.get(f"{axis}numel", ONE), config.get(f"{axis.upper()}BLOCK", 1))
            for axis in "xyz"
        )
        if self.grid_type.endswith("Overflow"):
            z = _ceil_div(y, _MAX_GRID_Y)
            y = _ceil_div(y, maximum(z, ONE))
        return x, y, z


def _ceil_div(value: Expr, divisor: Expr | int) -> Expr:
    return floor_div(value + divisor - 1, divisor)


@dataclass(frozen=True)
class GeneratedModule:
    kernels: dict[str, GeneratedKernel]
    host_code: types.CodeType  # defines `call(args)`


def parse(source: str) -> GeneratedModule:
    kernels: dict[str, GeneratedKernel] = {}
    helpers: dict[str, ast.FunctionDef] = {}
    host = None
    for function in _functions(ast.parse(source)):
        if function.name == "call":
            host = compile(ast.Module([function], []), "<generated host code>", "exec")
        elif len(function.decorator_list) == 1:
            helpers[function.name] = function
        elif function.decorator_list:
            name = function.name
            kernels[name] = _kernel(function, helpers)
    assert host is not None
    return GeneratedModule(kernels, host)


def _functions(module: ast.Module) -> Iterator[ast.FunctionDef]:
    """The module's functions. Some releases put each kernel's source in a string."""
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef):
            yield statement
        elif isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
            for argument in statement.value.args:
                if isinstance(argument, ast.Constant) and "@triton.jit" in str(argument.value):
                    yield from _functions(ast.parse(str(argument.value)))


def _kernel(function: ast.FunctionDef, helpers: Mapping[str, ast.FunctionDef]) -> GeneratedKernel:
    decorator = function.decorator_list.pop(0)
    assert isinstance(decorator, ast.Call)
    for keyword in decorator.keywords:
        if keyword.arg == "size_hints":
            _raise_hints(keyword.value, function)
        if keyword.arg == "filename":
            keyword.value = ast.copy_location(ast.Constant(""), keyword.value)
    code = compile(ast.Expression(decorator), "<generated decorator>", "eval")
    configs, for_triton, for_inductor = codegen.read_decorator(code)
    # Without its serial number, the same kernel has the same source in every run.
    function.name = re.sub(r"^triton_[a-z]+_|_\d+$", "", function.name)[:_MAX_NAME]
    if all(kind != "i64" for name, kind in for_triton["signature"].items() if "numel" in name):
        _divide_in_32_bits(function)
    names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    parts = [*(helper for name, helper in helpers.items() if name in names), function]
    source = "\n\n".join([codegen.KERNEL_IMPORTS, *map(ast.unparse, parts)]) + "\n"
    options = {
        "debug": "device_assert" in source,  # without which Triton drops the checks of indices
        "sanitize_overflow": False,
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
    }
    jitted = _define(source, function.name)
    settings = [
        {name: value for name, value in config.kwargs.items() if name in jitted.arg_names}
        | {"num_warps": config.num_warps, "num_stages": config.num_stages, **options}
        for config in configs
    ]
    return GeneratedKernel(jitted, for_triton["signature"], settings, for_inductor["grid_type"])


def _raise_hints(hints: ast.expr, function: ast.FunctionDef) -> None:
    """Keep a small example from giving tiny blocks to the extents that vary between calls."""
    assert isinstance(hints, ast.Dict)
    # A kernel starts by assigning its constant extents.
    fixed = {ast.unparse(s.targets[0]) for s in function.body if isinstance(s, ast.Assign)}
    axes = [ast.literal_eval(key) for key in hints.keys if key]
    if "r0_" in axes:
        least = {"r0_": 512} if any(a.arg == "R0_BLOCK" for a in function.args.args) else {}
    else:
        least = dict.fromkeys(axes, 1 << (16 // len(axes)))
    for axis, hint in zip(axes, hints.values, strict=True):
        if f"{axis}numel" not in fixed:
            assert isinstance(hint, ast.Constant) and isinstance(hint.value, int)
            hint.value = max(hint.value, least.get(axis, 0))


def _divide_in_32_bits(function: ast.FunctionDef) -> None:
    """Narrow the sizes by which a 32-bit index is divided into coordinates.

    Inductor passes every size in 64 bits, where division is several times slower. These sizes are
    factors of the number of indices, so they fit.
    """
    for statement in ast.walk(function):
        match statement:
            case ast.Assign([ast.Name(target)], value) if re.fullmatch(r"([xyz]|r\d_)\d+", target):
                for node in ast.walk(value):
                    match node:
                        case ast.BinOp(_, ast.FloorDiv() | ast.Mod(), ast.Name(size)):
                            node.right = ast.parse(f"tl.cast({size}, tl.int32)", mode="eval").body


@functools.lru_cache(maxsize=4096)
def _define(source: str, name: str) -> Any:
    return define(source, name, {"__name__": "generated"})


def define(source: str, name: str, outer: Mapping[str, Any]) -> Any:
    """Run a kernel's source, which Triton must be able to read back as that of a file."""
    file = f"<generated {_native.digest(source.encode())}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = dict(outer)
    exec(compile(source, file, "exec"), scope)
    return scope[name]
