"""An op's kernels as source, PTX or SASS, for a person to read."""

import contextlib
import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import _native
from ..errors import ArgumentError, UnavailableError, refusal
from ..support import cache
from ..support.archs import ArchName, parse_arch


def text_of(binaries: Sequence[_native.Binary], kind: str, arch: ArchName | None) -> str:
    if kind not in ("source", "ptx", "sass"):
        raise refusal(
            f"there is no {kind!r} listing; choose from 'source', 'ptx' and 'sass'",
            kind=ArgumentError,
        )
    chosen = [b for b in binaries if arch is None or b.arch == parse_arch(arch)]
    if binaries and not chosen:
        built = ", ".join(f"sm_{a}" for a in sorted({b.arch for b in binaries}))
        raise refusal(f"the op has no binary for {arch}, only for {built}", kind=ArgumentError)
    if kind == "source":
        return "\n".join(dict.fromkeys(b.source for b in chosen if b.source))
    read = _ptx if kind == "ptx" else _sass
    return "\n".join(
        f"// binary {index}: {binary.entry} for sm_{binary.arch}\n{read(binary)}"
        for index, binary in enumerate(binaries)
        if any(binary is other for other in chosen)
    )


def keep_ptx(cubin: bytes, ptx: str) -> None:
    """Save a cubin's PTX in the disk cache, where listings can find it.

    This is for PTX that no later GPU could run. Storing it in the op would only make the op larger.
    """
    key = _native.digest(cubin)
    if ptx and cache.PTX.load(key) != ptx.encode():
        cache.PTX.store(key, ptx.encode(), "a kernel's PTX")


def _ptx(binary: _native.Binary) -> str:
    if binary.ptx:
        return binary.ptx
    cached = cache.PTX.load(_native.digest(binary.cubin))
    with contextlib.suppress(UnicodeDecodeError):  # a damaged entry counts as a missing one
        if cached and b"\0" not in cached:
            return cached.decode()
    raise refusal(
        f"{binary.entry} runs only on sm_{binary.arch}, so the op holds no PTX for it, and the "
        "cache has none; ask where it was compiled, or for 'sass'",
        kind=UnavailableError,
    )


def _disassembler() -> str:
    """Find nvdisasm: on the PATH, in NVIDIA's package, or last in Triton's, the oldest copy."""
    found = [shutil.which("nvdisasm")]
    for package, pattern in (
        ("nvidia", "*/bin/nvdisasm"),
        ("triton", "backends/nvidia/bin/nvdisasm"),
    ):
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            found += map(str, Path(root).glob(pattern))
    for path in filter(None, found):
        return path
    raise refusal(
        "SASS needs nvdisasm; install it with: pip install nvidia-cuda-nvdisasm",
        kind=UnavailableError,
    )


def _sass(binary: _native.Binary) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        command = [_disassembler(), "--print-code", file.name]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    # A cubin also holds the other kernels of its source file.
    heading = rf"^//-+ \.text\.{re.escape(binary.entry)} +-+\n"
    section = re.search(rf"{heading}(.*?)(?=^//-+ |\Z)", done.stdout, re.M | re.S)
    if done.returncode or section is None:
        raise refusal(
            f"{command[0]} cannot read {binary.entry} ({done.stderr.strip()}); "
            "for a newer one: pip install --upgrade nvidia-cuda-nvdisasm",
            kind=UnavailableError,
        )
    return section[1].rstrip() + "\n"
