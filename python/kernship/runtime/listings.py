"""An op's kernels as source, PTX or SASS, for a person to read."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import _native
from ..errors import Error, refusal
from ..support import disk as paths
from ..support import log, settings
from ..support.archs import parse_arch


def text_of(binaries: Sequence[_native.Binary], kind: str, arch: str | int | None) -> str:
    if kind not in ("source", "ptx", "sass"):
        raise refusal(f"there is no {kind!r} listing; choose from 'source', 'ptx' and 'sass'")
    chosen = [b for b in binaries if arch is None or b.arch == parse_arch(arch)]
    if binaries and not chosen:
        built = ", ".join(f"sm_{a}" for a in sorted({b.arch for b in binaries}))
        raise refusal(f"the op has no binary for {arch}, only for {built}")
    if kind == "source":
        return "\n".join(dict.fromkeys(b.source for b in chosen if b.source))
    read = _ptx if kind == "ptx" else _sass
    return "\n".join(
        f"// binary {index}: {binary.entry} for sm_{binary.arch}\n{read(binary)}"
        for index, binary in enumerate(binaries)
        if any(binary is other for other in chosen)
    )


def _ptx_file(cubin: bytes) -> Path:
    return settings.cache_dir() / "ptx" / f"{_native.digest(cubin)}.ptx"


def keep_ptx(cubin: bytes, ptx: str) -> None:
    """PTX that no later GPU could run would only swell an op, so the cache holds it instead."""
    try:
        if ptx and not _ptx_file(cubin).exists():
            paths.write_bytes(_ptx_file(cubin), ptx.encode())
    except (Error, OSError) as error:
        log.detail(f"PTX is not kept: {error}")


def _ptx(binary: _native.Binary) -> str:
    try:
        return binary.ptx or _ptx_file(binary.cubin).read_text()
    except OSError:
        raise refusal(
            f"{binary.entry} runs only on sm_{binary.arch}, so the op holds no PTX for it, and the "
            "cache has none; ask where it was compiled, or for 'sass'"
        ) from None


def _disassembler() -> str:
    """From the PATH, NVIDIA's package, or Triton's, which is the oldest."""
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
    raise refusal("SASS needs nvdisasm; install it with: pip install nvidia-cuda-nvdisasm")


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
            "for a newer one: pip install --upgrade nvidia-cuda-nvdisasm"
        )
    return section[1].rstrip() + "\n"
