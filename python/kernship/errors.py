"""Refusals, and the user's line that they point at."""

import functools
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

_PACKAGE = Path(__file__).parent
_FRAMEWORKS = {"torch", "triton", "sympy", "numpy", "mpmath", "onnxscript", "onnx_ir"}
_COMPILED = (".pxi", ".pyx", ".c", ".cc", ".cpp", ".h")  # extensions add such frames to tracebacks
_STDLIB = Path(sysconfig.get_path("stdlib"))


class Error(Exception):
    """kernship refuses: it could not be sure of the right result."""


class VerificationError(Error):
    """An export disagrees with the eager model."""


@dataclass(frozen=True)
class Site:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def short(self) -> str:
        """Without the folder, for text that is stored in an op."""
        return f"{Path(self.file).name}:{self.line}"


UNKNOWN_SITE = Site("<unknown>", 0)


@functools.cache
def is_user_file(file: str) -> bool:
    """Whether code in this file is a model's or a kernel library's, not a framework's or ours."""
    path = Path(file)
    if file.startswith("<frozen ") or path.suffix in _COMPILED:
        return False
    if path.is_relative_to(_PACKAGE):
        return any(
            path.is_relative_to(_PACKAGE / name) for name in ("testing/conformance", "kernels")
        )
    for marker in ("site-packages", "dist-packages"):
        if marker in path.parts[:-1]:
            return path.parts[path.parts.index(marker) + 1] not in _FRAMEWORKS
    if path.is_relative_to(_STDLIB):
        return False
    loaded = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    return not any(root and path.is_relative_to(Path(root).parent) for root in loaded)


def add_frameworks(packages: Iterable[str]) -> None:
    if not _FRAMEWORKS.issuperset(packages):
        _FRAMEWORKS.update(packages)
        is_user_file.cache_clear()


def user_site(outside: Path | None = None) -> Site:
    """The innermost line of the user's code on the stack; with `outside`, not in that folder."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if is_user_file(file) and not (outside and Path(file).is_relative_to(outside)):
            return Site(file, frame.f_lineno)
        frame = frame.f_back
    return UNKNOWN_SITE


def site_of(error: BaseException) -> Site:
    """The innermost line of the user's code that an exception passed through."""
    sites = [Site(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return next((site for site in reversed(sites) if is_user_file(site.file)), None) or user_site()


def refusal(message: str, site: Site | None = None) -> Error:
    return Error(f"{site or user_site()}: {message}")


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def summary(error: BaseException) -> str:
    """An exception in one line."""
    lines = str(error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0]}" if lines else "")
