"""NVIDIA's compilers and headers, from their Python packages or an installed toolkit."""

import contextlib
import functools
import importlib
import importlib.util
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import CompileError, UnavailableError, summary
from ..images import CompilerOutput

_INSTALL = (
    "install it with: pip install cuda-bindings 'cuda-toolkit[cccl,crt,cudart,nvrtc,nvjitlink]'"
)


class CompilerLogError(Exception):
    """A compilation failed. The exception's text is the compiler's log."""


@contextlib.contextmanager
def _needing(what: str) -> Iterator[None]:
    """Turn a failure to load `what` into an error that says how to install it."""
    try:
        yield
    except (ImportError, RuntimeError, OSError) as error:
        raise UnavailableError(f"{what} is not usable ({summary(error)}); {_INSTALL}") from error


@functools.cache
def version(library: str) -> str:
    """Text that identifies the installed build of "nvrtc" or "nvJitLink".

    Neither library reports a patch level, so the size of its file stands for that.
    """
    with _needing(library):
        path = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(library).abs_path
        module = _module(library)
        release = module.nvrtcVersion()[1:] if library == "nvrtc" else module.version()
        return f"{library} {release[0]}.{release[1]} of {Path(path).stat().st_size} bytes"


def _module(library: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{library.lower()}")


@functools.cache
def include_dirs() -> tuple[str, ...]:
    """The folders of the runtime's headers, CCCL and CUTLASS, as far as they are installed."""
    with _needing("cuda-pathfinder"):
        find = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory
        found = [folder for folder in map(find, ("cudart", "cccl")) if folder]
    # PyTorch installs the CUDA runtime's package, but not the two (CCCL and crt) that its headers
    # include. Look for what is missing in an installed toolkit.
    nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
    installed = nvcc.resolve().parents[1] / "include"
    for header in ("cuda/std/version", "crt/mma.h", "cuda_fp16.h"):
        if not any(Path(folder, header).is_file() for folder in found):
            found += [d for d in (installed / "cccl", installed) if (d / header).is_file()]
    package = importlib.util.find_spec("cutlass_library")
    for root in (package and package.submodule_search_locations) or ():
        found.append(Path(root, "source", "include"))
    return tuple(dict.fromkeys(str(folder) for folder in found if Path(folder).is_dir()))


def compile_source(
    text: str, name: str, headers: Mapping[str, str], options: Sequence[str], names: Sequence[str]
) -> CompilerOutput:
    """Compile CUDA C++ with NVRTC.

    `headers` maps the names of in-memory headers to their text. `names` are C++ expressions whose
    mangled symbols are wanted.
    """
    nvrtc = _module("nvrtc")

    def checked(status: Any, *results: Any) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed with {status.name}")
        return results[0] if results else None

    def fetch(what: str) -> bytes:
        data = bytearray(checked(*getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        checked(*getattr(nvrtc, f"nvrtcGet{what}")(program, data))
        return bytes(data)

    contents, files = [h.encode() for h in headers.values()], [h.encode() for h in headers]
    program = checked(
        *nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(files), contents, files)
    )
    try:
        for expression in names:
            checked(*nvrtc.nvrtcAddNameExpression(program, expression.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _text(fetch("ProgramLog"))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompilerLogError(log or status.name)
        symbols = (checked(*nvrtc.nvrtcGetLoweredName(program, n.encode())) for n in names)
        return CompilerOutput(fetch("CUBIN"), _text(fetch("PTX")), tuple(map(_text, symbols)), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def assemble(ptx: str, name: str, options: Sequence[str]) -> bytes:
    """Assemble PTX into a cubin with nvJitLink."""
    link = _module("nvJitLink")
    try:
        handle = link.create(len(options), [*options])
    except link.nvJitLinkError as error:
        raise CompilerLogError(f"nvJitLink refuses the options {' '.join(options)}") from error
    try:
        data = ptx.encode()
        link.add_data(handle, link.InputType.PTX, data, len(data), name)
        link.complete(handle)
        cubin = bytearray(link.get_linked_cubin_size(handle))
        link.get_linked_cubin(handle, cubin)
        return bytes(cubin)
    except link.nvJitLinkError as error:
        log = bytearray(link.get_error_log_size(handle))
        link.get_error_log(handle, log)
        raise CompilerLogError(_text(bytes(log)) or str(error)) from None
    finally:
        link.destroy(handle)


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")
