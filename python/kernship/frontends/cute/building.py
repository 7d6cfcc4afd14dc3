"""Compiles host functions for an architecture, once for each IR that they trace to."""

import collections
import contextlib
import hashlib
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...errors import Error, refusal, root_cause
from ...support.patching import Patches
from . import handles, internals
from .internals import Traced
from .program import CuteProgram

_ATTRIBUTE = "_kernship_origin"
_KEPT = 256
_builds: collections.OrderedDict[str, "CuteBuild"] = collections.OrderedDict()


@dataclass(frozen=True, eq=False)
class CuteBuild:
    compiled: Any
    program: CuteProgram
    types: tuple[str, ...] | None  # of the host function's parameters, before they were lowered
    key: str = ""


@dataclass(frozen=True)
class CuteRecipe:
    function: Any
    compile: Callable[[], Any]
    interface: str  # what shapes the result's Python side, and is not in the IR


@dataclass(eq=False)
class Origin:
    """What is known of a result of cute.compile."""

    build: CuteBuild
    recipe: CuteRecipe | None = None  # None if it was compiled outside a trace
    arch: str = ""
    declared: list[Any] = field(default_factory=list)  # the run-time arguments that it was given
    targets: set[int] = field(default_factory=set)  # the architectures of the traces that made it
    others: dict[int, CuteBuild] = field(default_factory=dict)


class _Stop(BaseException):
    """Ends a compilation once the IR is there. The DSL would wrap an Exception."""


def arch_name(arch: int, preferred: str | None = None) -> str:
    """With the suffix that the DSL picks on such a GPU, unless the user has picked another."""
    if preferred and re.fullmatch(f"sm_{arch}[af]?", preferred):
        return preferred
    return f"sm_{arch}a" if arch >= 90 else f"sm_{arch}"


def build(recipe: CuteRecipe, arch: str) -> tuple[CuteBuild, Traced]:
    compiled, traced, key = _run(recipe, arch, _builds.__contains__)
    if compiled is None:
        _builds.move_to_end(key)
        return _builds[key], traced
    made = CuteBuild(compiled, internals.program_of(compiled), traced.types, key)
    if "link-libraries" not in traced.text:  # whose files may change
        _builds[key] = made
        if len(_builds) > _KEPT:
            _builds.popitem(last=False)
    return made, traced


def _run(recipe: CuteRecipe, arch: str, enough: Callable[[str], bool]) -> tuple[Any, Traced, str]:
    found: list[tuple[Traced, str]] = []

    def on_traced(traced: Traced) -> None:
        key = hashlib.sha256((recipe.interface + traced.text).encode()).hexdigest()
        found.append((traced, key))
        if enough(key):
            raise _Stop

    compiled = None
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            internals.compiling(recipe.function, arch, folder, handles.is_traced, on_traced),
            _without_data(),
            contextlib.suppress(_Stop),
        ):
            compiled = recipe.compile()
    except internals.Failure as failure:
        if isinstance(cause := root_cause(failure), Error):
            raise cause from None
        text = " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(failure)).split())
        name = recipe.function.__name__
        raise RuntimeError(f"CuTe DSL cannot compile {name} for {arch}: {text[:600]}") from failure
    return compiled, *found[0]


@contextlib.contextmanager
def _without_data() -> Iterator[None]:
    def refuse(*_: object, **__: object) -> None:
        raise refusal(
            "this compiles a PyTorch tensor's address or contents into a function, which would "
            "freeze them; pass the tensor as an argument"
        )

    def guarded(original: Any) -> Any:
        return lambda *a, **k: (refuse if threading.get_ident() == thread else original)(*a, **k)

    thread = threading.get_ident()
    with Patches() as patches:
        for name in ("data_ptr", "item", "__dlpack__"):
            patches.set(torch.Tensor, name, guarded(getattr(torch.Tensor, name)))
        yield


def set_origin(origin: Origin) -> None:
    setattr(origin.build.compiled, _ATTRIBUTE, origin)


def origin_of(compiled: Any) -> Origin:
    if not hasattr(compiled, _ATTRIBUTE):
        set_origin(Origin(CuteBuild(compiled, internals.program_of(compiled), None)))
    origin: Origin = getattr(compiled, _ATTRIBUTE)
    return origin


def was_watched(value: object) -> bool:
    origin = vars(value).get(_ATTRIBUTE) if issubclass(type(value), internals.Compiled) else None
    return origin is not None and origin.recipe is not None


def differ(old: object, new: object) -> bool:
    """Whether traces have compiled these for the same GPU and argument types, to other code."""
    a, b = origin_of(old), origin_of(new)
    is_like = a.build.types == b.build.types and not a.targets.isdisjoint(b.targets)
    return is_like and a.build.key != b.build.key


def for_arch(origin: Origin, arch: int) -> CuteBuild:
    own = origin.build.program.arch
    if own in (None, arch):
        return origin.build
    if origin.recipe is None:
        raise refusal(
            f"this function was compiled for sm_{own} before the capture, and the op is for "
            f"sm_{arch}; call cute.compile inside the wrapper, or give it "
            f"options='--gpu-arch {arch_name(arch)}'"
        )
    if arch not in origin.others:
        if _run(origin.recipe, origin.arch, lambda _: True)[2] != origin.build.key:
            raise refusal(
                f"this function was compiled for sm_{own}, and cannot be compiled again for "
                f"sm_{arch}, because what it was compiled from has changed since"
            )
        origin.others[arch] = build(origin.recipe, arch_name(arch))[0]
    return origin.others[arch]
