"""Lowers and compiles a TileLang function for one architecture, with no GPU."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tilelang
from tilelang import tvm
from tilelang.contrib import nvcc
from tilelang.transform.pass_config import normalize_pass_configs

from ...errors import CompileError, UnavailableError, refusal
from .. import images
from ..tir.calls import CLUSTER, COOPERATIVE, PDL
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
from . import FRONT_END

_programs = Programs[TirProgram]()
_FLAGS = "tl.device_compile_flags"
_MIXED_TOOLKIT = (
    "nvcc and the CUDA headers beside it are of different releases; set CUDA_HOME to a whole "
    f"toolkit, or run: pip install '{FRONT_END.install}'"
)


def lowered(function: Any, options: Mapping[str, Any], arch: int) -> TirProgram:
    configs = dict(normalize_pass_configs(options.get("pass_configs")))
    flags = [*_listed(configs.get(_FLAGS)), *_listed(options.get("compile_flags"))]
    target = target_for(options.get("target"), arch)
    key = repr((sorted(configs.items()), flags, target))
    return _programs.get(function, key, lambda: _lower(function, configs, flags, target, arch))


def _listed(flags: Any) -> list[str]:
    return [flags] if isinstance(flags, str) else [*map(str, flags or ())]


def _lower(
    function: Any, configs: dict[str, Any], flags: list[str], wanted: dict[str, Any], arch: int
) -> TirProgram:
    name, target = name_of(function), tvm.target.Target(wanted)
    _require_nvcc()
    # So that its launcher takes the outputs as arguments.
    plain = function.without_attr("tilelang_callee_allocated_outputs")
    try:
        with tvm.transform.PassContext(opt_level=3, config=configs), target:
            artifact = tilelang.lower(plain, target=target)
            output = _compile(name, artifact.kernel_source, configs, flags, wanted["arch"])
    except Exception as failure:
        mixed = "toolkit headers are incompatible" in str(failure)
        cause = _MIXED_TOOLKIT if mixed else complaint(failure)
        raise refusal(
            f"{name} does not compile for sm_{arch}: {cause}", kind=CompileError
        ) from failure
    (launcher,) = artifact.host_mod.functions.values()
    kernels = artifact.device_mod.functions.values()
    return program(
        function, launcher, kernels, artifact.kernel_source, output, arch, _tags, skips_empty=True
    )


def _require_nvcc() -> None:
    try:
        found = shutil.which(nvcc.get_nvcc_compiler())
    except RuntimeError:
        found = None
    if found is None:
        raise refusal(
            f"TileLang finds no nvcc; run: pip install '{FRONT_END.install}'", kind=UnavailableError
        )


def _tags(kernel: Any) -> list[str]:
    attributes = kernel.attrs
    return [
        *[PDL] * bool(attributes.get("has_cuda_pdl_sync", 0)),
        *[COOPERATIVE] * bool(attributes.get("use_cooperative_groups", 0)),
        *(CLUSTER if "cluster_dims" in attributes else ()),
        *(tag for tag in launch_tags(kernel) if tag not in CLUSTER),
    ]


def _compile(
    name: str, source: str, configs: Mapping[str, Any], flags: list[str], arch: str
) -> images.CompilerOutput:
    options = nvcc.default_compile_options(flags)
    if configs.get("tl.enable_fast_math"):
        options.append("--use_fast_math")
    if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
        options.append(f"--ptxas-options=--register-usage-level={int(level)}")

    def build() -> images.CompilerOutput:
        with tempfile.TemporaryDirectory() as folder:
            keeping = [*options, "--keep", "--keep-dir", folder]
            cubin = nvcc.compile_cuda(source, "cubin", [f"-arch={arch}"], keeping)
            return images.CompilerOutput(bytes(cubin), next(Path(folder).glob("*.ptx")).read_text())

    identity = (tilelang.__version__, nvcc.toolchain_stamp(), arch, options)
    return compiled(name, source, identity, any("-I" in f or "include" in f for f in flags), build)
