"""Compiles one instance of a kernel for one architecture, through a cache on disk."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ... import _native
from ...errors import ArgumentError, CompileError, Error
from ...ir.launches import Files
from ...support import cache, forks, interrupts, log
from .. import images
from ..launches import Kernel
from . import declaration, diagnostics, headers, toolkit
from .declaration import CPP_TYPES, CudaParameter
from .program import CudaProgram, Language

_REVISION = 1  # part of the cache key: the version of this file's options and cache entries
_DECLARED = "kernship_declared"
_TYPE_HEADERS = {
    **{name: header for _, name, header in CPP_TYPES.values() if header},
    r"half2?|__half2": "cuda_fp16.h",
    r"__nv_bfloat162": "cuda_bf16.h",
    r"u?int(8|16|32|64)_t": "stdint.h",
    "CUtensorMap": "cuda.h",
}
_TMA_STORE = re.compile(
    r"cp\.reduce\.async\.bulk\.tensor|cp\.async\.bulk\.tensor\S*?\.global\S*?\.shared"
)


class Uncompilable(Exception):
    """The kernel does not compile. The message says why, and points at the user's source."""


@dataclass(frozen=True)
class CudaBinary:
    """A compiled kernel, with what its declaration and its PTX say about launching it."""

    kernel: Kernel
    parameters: tuple[CudaParameter, ...]
    # PTX directives such as maxntid. Empty if the user supplied a cubin.
    directives: Mapping[str, tuple[int, ...]]
    may_store_tiles: bool  # whether it may write through a tensor map


@dataclass(frozen=True)
class CompileJob:
    """A compilation in the background, and the files that it depends on."""

    result: Callable[[], CudaBinary]  # waits for the compiler
    files: Files | None
    editable: tuple[str, ...]  # the user's own headers


_jobs: dict[Path, Future[images.CompilerOutput]] = {}
os.register_at_fork(after_in_child=_jobs.clear)  # no thread of the child would finish them


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """The compiler threads. Each process id has its own, because threads do not survive a fork."""
    return ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0))), "kernship-nvrtc")


def compilers(program: CudaProgram) -> list[str]:
    """The versions of the compilers that the program needs."""
    names = ["nvrtc", "nvJitLink"] if program.language is Language.PTX else ["nvrtc"]
    return [*map(toolkit.version, names)]


def submit(program: CudaProgram, template: Sequence[str], arch: int) -> CompileJob:
    """Start compiling in the background."""
    target = program.target(arch)
    assert target is not None
    entry = f"{program.entry}<{', '.join(template)}>" if template else program.entry
    if program.language is Language.CPP:
        text = f"{program.text}\n\n{_includes_for(entry)}"
    elif template:
        raise ArgumentError(f"{program.name} is {program.language.value}, so it takes no template")
    else:
        text = _includes_for(program.signature)
        text += f"__global__ void {_DECLARED}({program.signature}) {{}}"
    search = (*program.include_dirs, *toolkit.include_dirs())
    is_file = program.path is not None and program.language is Language.CPP
    name = str(program.path) if is_file else diagnostics.UNNAMED
    scan = functools.partial(
        headers.included_files, text, str(Path(name).parent) if is_file else None, search
    )
    included = scan()
    held = {**included.stand_ins, declaration.PROBE_NAME: declaration.PROBE}
    identity = (
        program,
        text,
        entry,
        target,
        search,
        included.files,
        held,
        _REVISION,
        compilers(program),
    )
    key = images.key_for(identity)
    file = cache.CUBINS.path(key)

    @forks.postponed()
    def produce() -> images.CompilerOutput:
        output = images.load(key) if included.complete else None
        if output is None:
            log.detail(f"compiling {entry} for {target}")
            output = _compile(program, text, name, entry, target, search, held)
            if scan() != included:
                _jobs.pop(file, None)
                raise CompileError(f"a header of {entry} changed while it was being compiled")
            if included.complete:
                images.store(key, output)
        return output

    future = _jobs.get(file) or _pool(os.getpid()).submit(produce)
    if included.complete:
        _jobs[file] = future

    def result() -> CudaBinary:
        try:
            return _describe(program, interrupts.finished(future).result(), arch)
        except toolkit.CompilerLogError as error:
            reason = diagnostics.explain(program, entry, str(error))
            gap = "" if reason.startswith("\n") else " "
            raise Uncompilable(f"it does not compile for {target}:{gap}{reason}") from None

    own = {program.path: _native.digest(program.data)} if program.path else {}
    return CompileJob(
        result, included.files | own if included.complete else None, included.editable
    )


def _includes_for(text: str | None) -> str:
    """The #include lines for the types that a template's arguments or a signature name."""
    needed = (h for name, h in _TYPE_HEADERS.items() if re.search(rf"\b({name})\b", text or ""))
    return "".join(f"#include <{header}>\n" for header in dict.fromkeys(needed))


def _compile(
    program: CudaProgram,
    text: str,
    name: str,
    entry: str,
    target: str,
    search: Sequence[str],
    held: Mapping[str, str],
) -> images.CompilerOutput:
    """Build the cubin. The output's symbols are the kernel's and the parameter probe's.

    `held` has the in-memory headers. For PTX or a cubin, `text` is an empty function with the
    user's signature, which is compiled only to learn the parameter types.
    """
    # Without -default-device, a header that merely declares a CPU function is an error.
    options = [f"-arch={target}", "-default-device", f"--pre-include={declaration.PROBE_NAME}"]
    options += [f"-I{folder}" for folder in search]
    if program.language is not Language.CPP:
        probe = [declaration.probe_for(_DECLARED)]
        (types,) = toolkit.compile_source(text, name, held, options, probe).symbols
        cubin = program.data
        if program.language is Language.PTX:
            cubin = toolkit.assemble(program.text, entry, [f"-arch={target}", *program.options])
        return images.CompilerOutput(cubin, program.text, (entry, types), "")
    if not any(re.match(r"--?std\b", option) for option in program.options):
        options.append("-std=c++20")
    names = [f"&{entry}", declaration.probe_for(entry)]
    output = toolkit.compile_source(text, name, held, [*options, *program.options], names)
    if output.log.strip():
        log.detail(f"{entry}:{diagnostics.explain(program, entry, output.log)}")
    return output


def _describe(program: CudaProgram, output: images.CompilerOutput, arch: int) -> CudaBinary:
    """Read the parameter types and launch directives, and check the types against the cubin."""
    symbol, parameters = output.symbols[0], declaration.read(output.symbols[1])
    kernel = Kernel(program.name, symbol, arch, output.cubin, output.ptx, program.text)
    try:
        widths = kernel.widths
    except Error:
        raise ArgumentError(
            f"there is no kernel {program.entry} in the {program.language.value}"
        ) from None
    declared = [parameter.bytes or 8 for parameter in parameters]
    if widths != declared:
        raise ArgumentError(
            f"the signature of {program.name} has parameters of {declared} bytes, "
            f"and its cubin takes {widths}"
        )
    head = re.search(rf"\.entry\s+{re.escape(symbol)}\s*\([^{{;]*", output.ptx)
    found = re.findall(
        r"\.(maxntid|reqntid|reqnctapercluster)\s+([\d, ]+)", head[0] if head else ""
    )
    return CudaBinary(
        kernel,
        parameters,
        {name: (*map(int, numbers.split(",")), 1, 1)[:3] for name, numbers in found},
        not output.ptx or bool(_TMA_STORE.search(output.ptx)),
    )
