"""Finds the files that a compilation can read, since NVRTC does not list them."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ... import _native
from . import toolkit

_INTEGERS = [
    f"{sign}int{width}_t" for sign in ("", "u") for width in ("8", "16", "32", "64", "ptr")
]
_FLOAT_LIMITS = {
    "FLT_MAX": "0x1.fffffep127f",
    "FLT_MIN": "0x1p-126f",
    "FLT_EPSILON": "0x1p-23f",
    "DBL_MAX": "0x1.fffffffffffffp1023",
    "DBL_MIN": "0x1p-1022",
    "DBL_EPSILON": "0x1p-52",
}
_C_LIBRARY = {
    "assert": "",
    "float": "\n".join(
        f"#ifndef {name}\n#define {name} {value}\n#endif" for name, value in _FLOAT_LIMITS.items()
    ),
    "limits": "#include <cuda/std/climits>",
    "math": "#ifndef INFINITY\n#define INFINITY __builtin_bit_cast(float, 0x7f800000)\n#endif\n"
    "#ifndef NAN\n#define NAN __builtin_bit_cast(float, 0x7fc00000)\n#endif",
    "stddef": "namespace std { using ::size_t; using ::ptrdiff_t; }",
    "stdint": "#include <cuda/std/cstdint>\n"
    + "".join(f"using cuda::std::{n}; namespace std {{ using ::{n}; }}\n" for n in _INTEGERS),
    "stdio": "",
    "stdlib": "",
}
# NVRTC has the C library's device functions built in, but not its headers. Kernels written for
# nvcc include them, and so does cuda.h, which declares CUtensorMap.
STAND_INS = {
    name: f"#pragma once\n{text}\n"
    for stem, text in _C_LIBRARY.items()
    for name in (f"{stem}.h", f"c{stem}")
}

_COMMENT_OR_STRING = re.compile(
    r'("(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\')|//[^\n]*|/\*.*?\*/', re.S
)
_CUTLASS_STD = re.compile(r"CUDA_STD_HEADER\((\w+)\)")
_INCLUDE = re.compile(
    r'(?:#[ \t]*include(_next)?\b|__has_include[ \t]*\()[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|\w)'
)


@dataclass(frozen=True)
class IncludedFiles:
    """The headers that a source may include, directly or not.

    Includes are followed whatever `#if` surrounds them, so this may list too many.
    """

    # By path, each file's digest. None marks a path that was searched in vain, where a new file
    # would hide another.
    files: dict[str, str | None]
    editable: tuple[str, ...]  # the existing files among `files` that are not NVIDIA's
    complete: bool  # false if the user's code names a header through a macro
    stand_ins: dict[str, str]  # the STAND_INS that no real header of the same name replaces


def included_files(text: str, folder: str | None, search: Sequence[str]) -> IncludedFiles:
    """Find the headers that source `text` in `folder` includes, given the include path `search`."""
    nvidia = tuple(f"{d}{os.sep}" for d in search if d in toolkit.include_dirs())
    files: dict[str, str | None] = {}
    seen: set[tuple[str, str | None]] = set()
    stand_ins = dict(STAND_INS)
    complete, pending = True, [(_includes(_bare(text)), folder, True)]
    while pending:
        includes, beside, by_user = pending.pop()
        for name, quoted, every in includes:
            complete &= bool(name) or not by_user
            wanted = (name, beside if quoted or every else None)
            if not name or wanted in seen:
                continue
            seen.add(wanted)
            if name in STAND_INS:
                pending.append((_includes(STAND_INS[name]), None, False))
            for path in _candidates(name, wanted[1], search):
                theirs = path.startswith(nvidia)
                found = _read_once(path) if theirs else _read(path, bare=True)
                if found and path not in files:
                    pending.append((found[1], path.rpartition(os.sep)[0], not theirs))
                if found or not theirs:
                    files[path] = found[0] if found else None
                if found:
                    stand_ins.pop(name, None)
                if found and not every:
                    break
    editable = tuple(path for path in files if files[path] and not path.startswith(nvidia))
    return IncludedFiles(files, editable, complete, stand_ins)


def _candidates(name: str, beside: str | None, search: Sequence[str]) -> Iterator[str]:
    """The paths at which to look for a header, starting with the folder `beside` if given."""
    for folder in (beside, *search) if beside else search:
        # Resolve a path with "..", which could otherwise reach one file under ever longer names.
        path = Path(folder, name)
        yield str(path.resolve() if ".." in name else path)


type _Includes = list[tuple[str, bool, bool]]  # name (empty for a macro), quoted, include_next


def _includes(text: str) -> _Includes:
    text = _CUTLASS_STD.sub(r"<cuda/std/\1>", text)
    return [(m[2] or m[3] or "", bool(m[2]), bool(m[1])) for m in _INCLUDE.finditer(text)]


def _bare(text: str) -> str:
    """The source text without line continuations and comments."""
    return _COMMENT_OR_STRING.sub(lambda m: m[1] or " ", re.sub(r"\\\r?\n", "", text))


def _read(path: str, bare: bool = False) -> tuple[str, _Includes] | None:
    """A file's digest and includes, or None if it cannot be read. `bare` skips comments."""
    try:
        data = Path(path).read_bytes()
    except OSError:
        return None
    text = data.decode(errors="replace")
    return _native.digest(data), _includes(_bare(text) if bare else text)


_read_once = functools.cache(_read)
