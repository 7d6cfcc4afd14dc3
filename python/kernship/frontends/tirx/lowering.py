"""Lowers and compiles a TIRx function for one architecture, with no GPU."""

import importlib
import os
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm.support import nvcc

from ...errors import CompileError, refusal
from .. import images
from ..cuda import toolkit
from ..tir.program import (
    Programs,
    TirProgram,
    compiled,
    complaint,
    launch_tags,
    name_of,
    program,
    target_for,
)

# `tvm.tirx.build` is the function, which hides this module.
_build: Any = importlib.import_module("tvm.tirx.build")
_programs = Programs[TirProgram]()


@dataclass(frozen=True)
class TirxRecipe:
    """What was given to tvm.compile."""

    module: Any
    target: Any = None
    pipeline: str | None = "tirx"
    context: Any = field(default_factory=lambda: tvm.transform.PassContext.current())

    def function(self, name: str) -> Any:
        """By the name that a built module has for it."""
        functions = [*self.module.functions.values()]
        for function in functions:
            if name == name_of(function):
                return function
        entries = [f for f in functions if len(functions) == 1 or f.attrs.get("tirx.is_entry_func")]
        return entries[0] if name == "main" and entries else None


def lowered(recipe: TirxRecipe, function: Any, arch: int) -> TirProgram:
    target, context = target_for(recipe.target, arch), recipe.context
    passes = (context.opt_level, [*context.required_pass], [*context.disabled_pass])
    key = repr((name_of(function), target, recipe.pipeline, sorted(context.config.items()), passes))
    return _programs.get(recipe.module, key, lambda: _lower(recipe, function, target, arch))


def _lower(recipe: TirxRecipe, function: Any, wanted: dict[str, Any], arch: int) -> TirProgram:
    name, target = name_of(function), tvm.target.Target(wanted, host="llvm")
    try:
        with recipe.context, target:
            pipeline, _, finalize = tvm.tirx.get_tir_pipeline(recipe.pipeline or "default")
            module = pipeline(tvm.tirx.transform.BindTarget(target)(recipe.module))
            hosts, devices = _build.split_host_device_mods(module)
            if len(devices) != 1:
                raise ValueError(f"it has kernels for {len(devices)} GPU targets, not for one")
            ((device_target, kernels),) = devices.items()
            kernels = finalize()(kernels)
            source = str(_build.codegen_build(kernels, device_target).inspect_source("cuda"))
            output = _compile(name, source, wanted["arch"])
    except Exception as failure:
        raise refusal(
            f"{name} does not compile for sm_{arch}: {complaint(failure)}", kind=CompileError
        ) from failure
    launchers = [f for f in hosts.functions.values() if name_of(f) == f"__tvm_ffi_{name}"]
    if not launchers:
        raise refusal(f"{name} has no global_symbol, or is a kernel with no launcher")
    launched = [f for f in kernels.functions.values() if "global_symbol" in f.attrs]
    return program(
        function, launchers[0], launched, source, output, arch, launch_tags, skips_empty=False
    )


def _compile(name: str, source: str, arch: str) -> images.CompilerOutput:
    if "#include <nvshmem" in source:
        raise ValueError("it uses NVSHMEM, which needs a set-up that an op cannot make")
    settings = sorted(
        (k, v) for k, v in os.environ.items() if k.startswith(("TVM_CUDA", "TVM_KERNEL"))
    )
    compiler = os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower()
    try:
        headers = nvcc.find_cuda_path()
    except RuntimeError:
        raise ValueError("TVM finds no CUDA toolkit; install one, or set CUDA_PATH") from None

    def build() -> images.CompilerOutput:
        cubin, ptx = (
            bytes(nvcc.compile_cuda(source, kind, arch, compiler=compiler))
            for kind in ("cubin", "ptx")
        )
        return images.CompilerOutput(cubin, ptx.decode().rstrip("\0"))

    release = toolkit.version("nvrtc") if compiler == "nvrtc" else nvcc.get_cuda_version()
    identity = (tvm.__version__, release, headers, arch, settings)
    return compiled(name, source, identity, any("-I" in v for _, v in settings), build)
