"""A lowered function: its launcher, and the compiled kernels that the launcher names."""

import inspect
import json
import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import refusal
from ...support import log
from .. import images
from ..launches import Kernel
from . import nodes
from .nodes import TirNode, TirParameter


@dataclass(frozen=True)
class Device:
    kernel: Kernel
    parameters: tuple[TirParameter, ...]
    tags: tuple[str, ...]  # what the launcher passes after the kernel's own arguments


@dataclass(frozen=True)
class TirProgram:
    name: str
    parameters: tuple[TirParameter, ...]  # before lowering
    packed: tuple[
        TirParameter, ...
    ]  # the launcher's: a handle, the arguments, their count, a result
    body: TirNode
    devices: dict[str, Device]
    skips_empty: bool  # whether to launch nothing for an empty grid is in keeping with the language
    functions: tuple[Any, ...]  # kept alive for the sake of their variables


def launch_tags(function: Any) -> list[str]:
    return [str(tag) for tag in function.attrs.get("tirx.kernel_launch_params", ())]


def program(
    original: Any,
    launcher: Any,
    kernels: Iterable[Any],
    source: str,
    output: images.CompilerOutput,
    arch: int,
    tags_of: Callable[[Any], Sequence[str]],
    *,
    skips_empty: bool,
) -> TirProgram:
    devices = {}
    for function in kernels:
        entry = str(function.attrs["global_symbol"])
        kernel = Kernel(entry, entry, arch, output.cubin, output.ptx, source)
        devices[entry] = Device(kernel, nodes.parameters(function), tuple(tags_of(function)))
    return TirProgram(
        name_of(original),
        nodes.parameters(original),
        nodes.parameters(launcher),
        nodes.read(launcher.body),
        devices,
        skips_empty,
        (original, launcher),
    )


def name_of(function: Any) -> str:
    return str(function.attrs.get("global_symbol", "main"))


def identifier(name: str) -> str:
    plain = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{plain}_" if keyword.iskeyword(plain) else plain


def signature_of(names: Iterable[str]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(identifier(name), kind) for name in names])


def target_for(given: Any, arch: int) -> dict[str, Any]:
    """The user's target, moved to the architecture that is being traced."""
    if hasattr(given, "export"):
        given = {key: given.export()[key] for key in ("kind", "arch") if key in given.export()}
    elif isinstance(given, str):
        given = json.loads(given) if given.startswith("{") else {"kind": given}
    kind, own = (str((given or {}).get(key, "auto")) for key in ("kind", "arch"))
    if kind not in ("auto", "cuda", "cutedsl") and not kind.startswith("nvidia/"):
        raise refusal(f"this kernel is compiled for {kind}, and an op runs on CUDA")
    same = re.fullmatch(rf"sm_{arch}[af]?", own)
    return {"kind": "cuda", "arch": own if same else f"sm_{arch}{'a' * (arch >= 90)}"}


def compiled(
    name: str,
    source: str,
    identity: object,
    own_headers: bool,
    build: Callable[[], images.CompilerOutput],
) -> images.CompilerOutput:
    """`identity` stands for the compiler and its options. The user's headers are not tracked."""
    key = images.key_for((source, identity))
    cacheable = not own_headers and not re.search(r'#\s*include\s*(?:"|<[./])', source)
    if cacheable and (output := images.load(key)):
        return output
    log.detail(f"compiling {name}")
    output = build()
    if cacheable:
        images.store(key, output)
    return output


class Programs[T]:
    """What has been lowered, by a function's structure, since each trace may define it anew."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, object], list[tuple[Any, T]]] = {}

    def get(self, function: Any, options: object, lower: Callable[[], T]) -> T:
        import tvm_ffi

        alike = self._known.setdefault((tvm_ffi.structural_hash(function), options), [])
        for other, lowered in alike:
            if tvm_ffi.structural_equal(function, other):
                return lowered
        alike.append((function, lower()))
        return alike[-1][1]


def complaint(failure: Exception) -> str:
    """A compiler's message, without the generated source that TVM puts around it."""
    text = str(failure).rpartition("Compilation error:")[2].partition("\nCommand:")[0].strip()
    lines = text.splitlines()
    first = next((at for at, line in enumerate(lines) if re.search(r"\berror\b *[:#]", line)), 0)
    return "\n".join(lines[first : first + 20]) or type(failure).__name__
