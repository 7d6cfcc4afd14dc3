"""What `kernship.cuda` was given to compile, checked and in one form."""

import enum
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ... import _native
from ...errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingFileError,
    Site,
    file_error,
    located,
    refusal,
    user_site,
)
from ...support import spellings
from ...support.archs import parse_arch

type SourceOrPath = str | bytes | os.PathLike[str]

# Compiler options that are refused, each with advice. They would change what is read or produced
# without the cache or the op knowing.
_RESERVED = {
    r"-I|--include-path|-include|--pre-include|-no-source-include|--no-source-include": (
        "use include_dirs and #include"
    ),
    r"-arch|--gpu-architecture|-gencode": "use archs",
    r"-rdc|--relocatable|-dc$|--device-c$|-dlto|--dlink|-lto|-ptx$|--?optix|--?[\w-]*pch": (
        "a kernel is compiled whole, straight to a cubin"
    ),
}
_PTX_START = re.compile(r"(?:\s|//[^\n]*\n|/\*.*?\*/)*+\.version\s", re.S)
_PTX_TARGET = re.compile(r"^\s*\.target\s+sm_(\d+)([af]?)", re.M)


class Language(enum.Enum):
    CPP = "CUDA C++"
    PTX = "PTX"
    CUBIN = "a cubin"


@dataclass(frozen=True)
class CudaProgram:
    """A kernel's source or binary, with its entry point and its compiler settings."""

    language: Language
    data: bytes
    path: str | None
    entry: str
    signature: str | None
    include_dirs: tuple[str, ...]
    options: tuple[str, ...]
    archs: tuple[str, ...] | None  # such as "sm_90a"; None for all
    site: Site = field(compare=False, repr=False)

    @property
    def text(self) -> str:
        return "" if self.language is Language.CUBIN else self.data.decode("utf-8-sig", "replace")

    @property
    def name(self) -> str:
        return self.entry.partition("<")[0].strip()

    def target(self, arch: int) -> str | None:
        """The compiler's target for `arch`, such as "sm_90a"; None if the kernel is not for it."""
        target: str | None = f"sm_{arch}"
        if self.archs is not None:
            target = next((name for name in self.archs if parse_arch(name) == arch), None)
        if target is None or self.language is Language.CPP:
            return target
        own, specific = self._built_for()
        fits = arch == own or (arch > own and not specific)
        return f"sm_{arch}{specific if self.language is Language.PTX else ''}" if fits else None

    def _built_for(self) -> tuple[int, str]:
        """The architecture of the given PTX or cubin, and a letter if it runs on no later one."""
        if self.language is Language.CUBIN:
            # The architecture is in the ELF header's flags, one byte later from ABI version 8 on.
            return self.data[48 + (self.data[8] >= 8)], "a"
        match = _PTX_TARGET.search(self.text)
        return (int(match[1]), match[2]) if match else (0, "")

    def obstacle(self, arch: int) -> str | None:
        """Why the kernel cannot be built for an architecture, or None if it can."""
        if self.target(arch):
            return None
        if self.archs is not None and arch not in map(parse_arch, self.archs):
            return f"it is written for {', '.join(self.archs)}, not for sm_{arch}"
        own, specific = self._built_for()
        suffix = specific if self.language is Language.PTX else ""
        return (
            f"it is {self.language.value} for sm_{own}{suffix}, and cannot be built for sm_{arch}"
        )


def path_of(source: object) -> str | None:
    """The file that `source` names, if it is not the code itself."""
    if isinstance(source, str):
        named = source.endswith((".cu", ".cuh", ".ptx", ".cubin")) and not re.search(
            "[\n;{]", source
        )
    else:
        named = isinstance(source, os.PathLike)
    return str(spellings.path(source, "the source").absolute()) if named else None


def make_program(
    source: SourceOrPath,
    entry: str,
    signature: str | None,
    include_dirs: Iterable[str],
    defines: Mapping[str, object],
    options: Iterable[str],
    archs: Iterable[str] | None,
) -> CudaProgram:
    path = path_of(source)
    if path is not None:
        try:
            source = Path(path).read_bytes()
        except OSError as error:
            raise located(file_error(f"read {path}", error)) from None
    if not isinstance(source, str | bytes):
        raise refusal(
            f"the source must be text, bytes or a path, got {type(source).__name__}",
            kind=ArgumentTypeError,
        )
    if not isinstance(entry, str) or not re.fullmatch(r"(::)?[\w$][^\n\0;]*", entry):
        raise refusal(f"the entry must be a kernel's name, got {entry!r}", kind=ArgumentError)
    data = source.encode() if isinstance(source, str) else source
    language = _language(data, entry)
    if language is not Language.CUBIN:
        data = data.rstrip(b"\0")
        if b"\0" in data:
            raise refusal("the source is neither UTF-8 text nor a cubin", kind=ArgumentError)
    if language is Language.CPP and signature is not None:
        raise refusal(
            "signature is for PTX and cubins; C++ declares its own parameters", kind=ArgumentError
        )
    if language is not Language.CPP and not isinstance(signature, str):
        raise refusal(
            f"{language.value} does not say its parameters' types; declare them, as in "
            'signature="const float* x, float* y, int n"',
            kind=ArgumentError,
        )
    for folder in include_dirs:
        if not Path(folder).is_dir():
            raise refusal(f"the include folder {folder} does not exist", kind=MissingFileError)
    flags = (*(_define(*item) for item in defines.items()), *map(_option, options))
    targets = None if archs is None else tuple(map(_target, archs))
    return CudaProgram(
        language, data, path, entry, signature, tuple(include_dirs), flags, targets, user_site()
    )


def _language(data: bytes, entry: str) -> Language:
    if not data.startswith(b"\x7fELF"):
        is_ptx = _PTX_START.match(data.decode("utf-8-sig", "replace"))
        return Language.PTX if is_ptx else Language.CPP
    try:
        _native.param_bytes(data, entry)
    except Exception as error:
        raise refusal(str(error), kind=ArgumentError) from None
    return Language.CUBIN


def _define(name: str, value: object) -> str:
    if not (isinstance(name, str) and name.isidentifier() and isinstance(value, int | float | str)):
        raise refusal(
            f"a define is a name and a plain number or text, got {name!r}: {value!r}",
            kind=ArgumentError,
        )
    return f"-D{name}={int(value) if isinstance(value, bool) else value}"


def _option(option: str) -> str:
    if not isinstance(option, str):
        raise refusal(f"an option must be text, got {option!r}", kind=ArgumentTypeError)
    for pattern, advice in _RESERVED.items():
        if re.match(pattern, option.strip()):
            raise refusal(f"the option {option} is not allowed; {advice}", kind=ArgumentError)
    return option


def _target(name: str) -> str:
    arch, specific = parse_arch(name), str(name).endswith("a")
    if specific and arch < 90:
        raise refusal(f"there is no sm_{arch}a; such targets start with sm_90a", kind=ArgumentError)
    return f"sm_{arch}{'a' * specific}"
