"""Compiles one instance of a kernel for one architecture, through a cache on disk."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ... import _native, emulation
from ...errors import Error
from ...runtime import listings
from ...support import log
from .. import Binary, Files, images
from . import declaration, diagnostics, headers, toolkit
from .declaration import CPP_TYPES, Parameter
from .program import Language, Program

_REVISION = 1  # of the options and the cache entry that this file makes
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
    """Says why, against the user's source."""


@dataclass(frozen=True)
class Compiled:
    binary: Binary
    parameters: tuple[Parameter, ...]
    directives: Mapping[str, tuple[int, ...]]  # such as maxntid; none are known of a ready cubin
    may_store_tiles: bool  # through a tensor map


@dataclass(frozen=True)
class Job:
    result: Callable[[], Compiled]  # waits
    files: Files | None
    editable: tuple[str, ...]  # the user's own headers


_jobs: dict[Path, Future[images.Output]] = {}


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0))), "kernship-nvrtc")


def compilers(program: Program) -> list[str]:
    names = ["nvrtc", "nvJitLink"] if program.language is Language.PTX else ["nvrtc"]
    return [*map(toolkit.version, names)]


def submit(program: Program, template: Sequence[str], arch: int) -> Job:
    """Start compiling in the background."""
    target = program.target(arch)
    assert target is not None
    entry = f"{program.entry}<{', '.join(template)}>" if template else program.entry
    if program.language is Language.CPP:
        text = f"{program.text}\n\n{_includes_for(entry)}"
    elif template:
        raise Error(f"{program.name} is {program.language.value}, so it takes no template")
    else:
        text = _includes_for(program.signature)
        text += f"__global__ void {_DECLARED}({program.signature}) {{}}"
    search = (*program.include_dirs, *toolkit.include_dirs())
    is_file = program.path is not None and program.language is Language.CPP
    name = str(program.path) if is_file else diagnostics.UNNAMED
    scan = functools.partial(
        headers.reach, text, str(Path(name).parent) if is_file else None, search
    )
    reach = scan()
    held = {**reach.stand_ins, declaration.PROBE_NAME: declaration.PROBE}
    identity = (
        program,
        text,
        entry,
        target,
        search,
        reach.files,
        held,
        _REVISION,
        compilers(program),
    )
    file = images.file_for(identity)

    def produce() -> images.Output:
        output = images.load(file) if reach.complete else None
        if output is None:
            log.detail(f"compiling {entry} for {target}")
            output = _compile(program, text, name, entry, target, search, held)
            if scan() != reach:
                _jobs.pop(file, None)
                raise Error(f"a header of {entry} changed while it was being compiled")
            if reach.complete:
                images.store(file, output)
        return output

    future = _jobs.get(file) or _pool(os.getpid()).submit(produce)
    if reach.complete:
        _jobs[file] = future

    def result() -> Compiled:
        try:
            return _describe(program, future.result(), target, arch)
        except toolkit.CompileError as error:
            reason = diagnostics.explain(program, entry, str(error))
            gap = "" if reason.startswith("\n") else " "
            raise Uncompilable(f"it does not compile for {target}:{gap}{reason}") from None

    own = {program.path: _native.digest(program.data)} if program.path else {}
    return Job(result, reach.files | own if reach.complete else None, reach.editable)


def _includes_for(text: str | None) -> str:
    """For the types that a template's arguments or a signature name."""
    needed = (h for name, h in _TYPE_HEADERS.items() if re.search(rf"\b({name})\b", text or ""))
    return "".join(f"#include <{header}>\n" for header in dict.fromkeys(needed))


def _compile(
    program: Program,
    text: str,
    name: str,
    entry: str,
    target: str,
    search: Sequence[str],
    held: Mapping[str, str],
) -> images.Output:
    # Without -default-device, a header that merely declares a host function is an error.
    options = [f"-arch={target}", "-default-device", f"--pre-include={declaration.PROBE_NAME}"]
    options += [f"-I{folder}" for folder in search]
    if program.language is not Language.CPP:
        probe = [declaration.probe_for(_DECLARED)]
        (types,) = toolkit.compile_source(text, name, held, options, probe).symbols
        cubin = program.data
        if program.language is Language.PTX:
            cubin = toolkit.assemble(program.text, entry, [f"-arch={target}", *program.options])
        return images.Output(cubin, program.text, (entry, types), "")
    if not any(re.match(r"--?std\b", option) for option in program.options):
        options.append("-std=c++20")
    names = [f"&{entry}", declaration.probe_for(entry)]
    output = toolkit.compile_source(text, name, held, [*options, *program.options], names)
    if output.log.strip():
        log.detail(f"{entry}:{diagnostics.explain(program, entry, output.log)}")
    return output


def _describe(program: Program, output: images.Output, target: str, arch: int) -> Compiled:
    symbol, parameters = output.symbols[0], declaration.read(output.symbols[1])
    try:
        widths = _native.param_bytes(output.cubin, symbol)
    except Error:
        raise Error(f"there is no kernel {program.entry} in the {program.language.value}") from None
    declared = [parameter.bytes or 8 for parameter in parameters]
    if widths != declared:
        raise Error(
            f"the signature of {program.name} has parameters of {declared} bytes, "
            f"and its cubin takes {widths}"
        )
    portable = "" if target[-1].isalpha() else output.ptx
    if not portable:
        listings.keep_ptx(output.cubin, output.ptx)
    for image in filter(None, (output.cubin, portable.encode())):
        emulation.register_opaque(image, emulation.Opaque(program.name, output.cubin, output.ptx))
    head = re.search(rf"\.entry\s+{re.escape(symbol)}\s*\([^{{;]*", output.ptx)
    found = re.findall(
        r"\.(maxntid|reqntid|reqnctapercluster)\s+([\d, ]+)", head[0] if head else ""
    )
    return Compiled(
        Binary(symbol, arch, output.cubin, portable, program.text),
        parameters,
        {name: (*map(int, numbers.split(",")), 1, 1)[:3] for name, numbers in found},
        not output.ptx or bool(_TMA_STORE.search(output.ptx)),
    )
