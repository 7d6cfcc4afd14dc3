import argparse
import ctypes
import functools
import importlib
import importlib.metadata
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass

from .. import _native
from ..api.libraries import cmake_dir, library_path
from ..errors import Error, UnavailableError, summary
from ..support import settings
from ..tensorrt import headers, plugin
from ..tensorrt.release import import_tensorrt, installed
from .result import Result


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    required: bool  # whether nothing can be exported without it
    detail: str


def _libraries() -> str:
    for kind in ("runtime", "onnxruntime"):
        ctypes.CDLL(library_path(kind))
    return f"{library_path('runtime')}; CMake package in {cmake_dir()}"


def _version(module: str) -> Callable[[], str]:
    return lambda: str(importlib.import_module(module).__version__)


def _triton() -> str:
    import triton

    return f"{triton.__version__}, with ptxas {triton.knobs.nvidia.ptxas.version}"


def _cache() -> str:
    from ..serving.publishing import check_folder

    check_folder(settings.cache_dir())
    return str(settings.cache_dir())


def _gpu() -> str:
    try:
        name, arch, multiprocessors, _ = _native.device_info(0)
    except Error as error:
        raise UnavailableError(f"{error}. Export with --arch, and verify with --emulate") from None
    return f"{name}, sm_{arch}, {multiprocessors} multiprocessors"


def _onnxruntime() -> str:
    from ..serving.session import import_onnxruntime

    ort = import_onnxruntime()
    ort.SessionOptions().register_custom_ops_library(library_path("onnxruntime"))
    return f"{ort.__version__}, and it accepts kernship's library"


def _cuda_provider() -> str:
    from ..serving.session import import_onnxruntime

    if "CUDAExecutionProvider" not in import_onnxruntime().get_available_providers():
        raise UnavailableError(
            "absent; to run models on a GPU, replace onnxruntime with onnxruntime-gpu"
        )
    return "present"


def _tensorrt() -> str:
    release = installed()
    return f"{import_tensorrt().__version__}, with plugin API {release.choose_api('auto')}"


def _tensorrt_plugin() -> str:
    """Says what the first use would do, without doing it."""
    release = plugin.release()
    if found := plugin.existing(release):
        ctypes.CDLL(str(found.plugin))
        return str(found.plugin)
    compiler, folder = plugin.compiler(), headers.find(release)
    source = f"the headers in {folder}" if folder else "headers that it downloads"
    return f"not built yet; the first use builds it with {compiler} and {source}"


_CHECKS: dict[str, tuple[Callable[[], str], bool]] = {
    "kernship": (lambda: f"{_native.version} on Python {platform.python_version()}", True),
    "libraries": (_libraries, True),
    "torch": (_version("torch"), True),
    "triton": (_triton, True),
    "onnx": (_version("onnx"), True),
    "cache": (_cache, False),
    "gpu": (_gpu, False),
    "onnxruntime": (_onnxruntime, False),
    "cuda provider": (_cuda_provider, False),
    "tensorrt": (_tensorrt, False),
    "trt plugin": (_tensorrt_plugin, False),
}


def _language(entry: importlib.metadata.EntryPoint) -> str:
    return str(entry.load().release())


def run(_: argparse.Namespace) -> Result:
    findings, checks = [], dict(_CHECKS)
    for entry in importlib.metadata.entry_points(group="kernship.frontends"):
        checks[entry.name] = (functools.partial(_language, entry), False)
    for name, (check, required) in checks.items():
        try:
            findings.append(Finding(name, True, required, check()))
        except Exception as error:
            findings.append(
                Finding(
                    name,
                    False,
                    required,
                    str(error) if isinstance(error, Error) else summary(error),
                )
            )
    lines = [
        f"{'ok' if f.ok else 'FAILED' if f.required else 'missing':8}{f.name:15}{f.detail}"
        for f in findings
    ]
    healthy = all(finding.ok for finding in findings if finding.required)
    return Result("\n".join(lines), {"checks": [*map(asdict, findings)]}, healthy)
