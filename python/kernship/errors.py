"""The errors that kernship raises, and the user's line that they point at."""

import contextlib
import functools
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from errno import ENOENT
from pathlib import Path
from types import CodeType, FrameType

_PACKAGE = Path(__file__).parent
_COMMAND = str(_PACKAGE / "cli" / "__init__.py")
_FRAMEWORKS = {"torch", "triton", "sympy", "numpy", "mpmath", "onnx_ir"}
_COMPILED = (".pxi", ".pyx", ".c", ".cc", ".cpp", ".h")  # extensions add such frames to tracebacks
_STDLIB = Path(sysconfig.get_path("stdlib"))


class Error(Exception):
    """The base of every error that kernship raises."""


class UnsupportedError(Error):
    """The code may be right, but kernship cannot be sure of capturing or running it faithfully."""


class ArgumentError(Error, ValueError):
    """An argument has a value that is not allowed."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type, or the number of arguments is wrong."""


class GuardError(ArgumentError):
    """A call is outside what its op was built for, such as a size beyond the declared range."""


class UserCodeError(Error):
    """The user's own code raised while kernship ran it. That exception is the `__cause__`."""


class CompileError(Error):
    """A kernel does not compile, or does not fit the GPU."""


class UnavailableError(Error):
    """This machine lacks something: a GPU, its driver, a package or a compiler."""


class ExecutionError(Error):
    """The CUDA driver, ONNX Runtime or TensorRT reported a failure."""


class FileError(Error, OSError):
    """A file cannot be read or written."""

    errno: int | None = None  # an ordinary attribute, which unlike OSError's own survives pickling


class MissingFileError(FileError, FileNotFoundError):
    """There is no such file, folder or export."""

    errno: int | None = ENOENT


class FormatError(Error):
    """A file is damaged, is of another kind, or was written by a later release."""


class VerificationError(Error):
    """An export disagrees with the eager model."""


class _Thread(threading.local):
    refusals: list[Error] | None = None  # those made within `no_refusal_caught`


_thread = _Thread()


class _Abandoned(BaseException):
    """Ends a trace that is bound to fail. The user's `except Exception` lets it pass."""


def stop_if_refusal_caught() -> None:
    """Within `no_refusal_caught`, keep code that has caught a refusal from going on."""
    if _thread.refusals and sys.exception() is None and _catcher_of(_thread.refusals[-1]):
        raise _Abandoned


@contextlib.contextmanager
def no_refusal_caught() -> Iterator[None]:
    """If code outside kernship catches a refusal in this block, raise it again at the end.

    A trace's fake tensors are refused where real ones are not. Code that catches such a refusal
    leads the trace into a branch that no real call takes, whether that branch returns or raises.
    """
    outer, made = _thread.refusals, list[Error]()
    _thread.refusals = made
    try:
        yield
    except Error:
        raise
    except (Exception, _Abandoned):
        _raise_first_caught(made)
        raise
    else:
        _raise_first_caught(made)
    finally:
        _thread.refusals = outer
        if outer is not None:
            outer.extend(made)


def _catcher_of(error: Error) -> "Site | None":
    """The line outside kernship at which an error was caught, if it was."""
    # The traceback of a caught error starts in the frame that caught it.
    if (catcher := error.__traceback__) is None:
        return None
    site = Site(catcher.tb_frame.f_code.co_filename, catcher.tb_lineno)
    return site if is_user_file(site.file) or not Path(site.file).is_relative_to(_PACKAGE) else None


def _raise_first_caught(refusals: Iterable[Error]) -> None:
    for error in refusals:
        if site := _catcher_of(error):
            raise type(error)(
                f"{error}. The code around {site} caught this error, but real calls might not "
                "raise it, so kernship cannot follow that branch"
            ) from error


@dataclass(frozen=True)
class Site:
    """A line of source code, usually the user's, that an error or a traced event points at."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def short(self) -> str:
        """The text "file:line" without the folder, for text that is stored in an op."""
        return f"{Path(self.file).name}:{self.line}"


UNKNOWN_SITE = Site("<unknown>", 0)


def is_within(path: Path, folder: Path) -> bool:
    """A much quicker `path.is_relative_to(folder)`, for a folder with an absolute path."""
    return f"{path}/".startswith(f"{folder}/")


@functools.cache
def is_user_file(file: str) -> bool:
    """Whether a file holds model or kernel code, as opposed to a framework or kernship itself.

    The kernel library and the conformance cases inside kernship count as the user's code.
    """
    path = Path(file)
    if file.startswith("<frozen ") or path.suffix in _COMPILED:
        return False
    if is_within(path, _PACKAGE):
        return any(is_within(path, _PACKAGE / name) for name in ("testing/conformance", "kernels"))
    for marker in ("site-packages", "dist-packages"):
        if marker in path.parts[:-1]:
            return path.parts[path.parts.index(marker) + 1] not in _FRAMEWORKS
    if is_within(path, _STDLIB):
        return False
    loaded = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    return not any(root and is_within(path, Path(root).parent) for root in loaded)


@functools.cache
def is_library_file(file: str) -> bool:
    """Whether a file belongs to kernship's own library of kernels."""
    return Path(file).is_relative_to(_PACKAGE / "kernels")


def add_frameworks(packages: Iterable[str]) -> None:
    """Treat these packages as frameworks, so that errors do not point at lines inside them."""
    if not _FRAMEWORKS.issuperset(packages):
        _FRAMEWORKS.update(packages)
        is_user_file.cache_clear()


def user_site(outside: Path | None = None) -> Site:
    """The innermost line of the user's code on the stack, skipping files under `outside`.

    The search ends at the `kernship` command, since the script that starts it is not to blame.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != _COMMAND:
        file = frame.f_code.co_filename
        if is_user_file(file) and not (outside and Path(file).is_relative_to(outside)):
            return Site(file, frame.f_lineno)
        frame = frame.f_back
    return UNKNOWN_SITE


def lines_of(codes: Iterable[CodeType]) -> set[Site]:
    """Every line of these functions."""
    return {Site(code.co_filename, n) for code in codes for *_, n in code.co_lines() if n}


def site_of(error: BaseException) -> Site:
    """The innermost line of the user's code that an exception passed through."""
    sites = [Site(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return next((site for site in reversed(sites) if is_user_file(site.file)), None) or user_site()


def refusal(
    message: str,
    site: Site | None = None,
    *,
    kind: type[Error] = UnsupportedError,
    outside: Path | None = None,
) -> Error:
    """An error of class `kind` whose text starts with `site`, by default the user's current line.

    A library of kernels passes its own folder as `outside`, to name the line that called it.
    """
    stop_if_refusal_caught()
    site = site or user_site(outside)
    error = kind(message if site == UNKNOWN_SITE else f"{site}: {message}")
    if _thread.refusals is not None:
        _thread.refusals.append(error)
    return error


def located(error: Error, site: Site | None = None) -> Error:
    """The same error, with the user's line in front of its text."""
    return refusal(str(error), site, kind=type(error))


def file_error(doing: str, cause: OSError) -> FileError:
    """A `FileError` with the text "cannot {doing}: {reason}" and the errno of `cause`."""
    kind = MissingFileError if isinstance(cause, FileNotFoundError) else FileError
    error = kind(f"cannot {doing}: {cause.strerror or cause}")
    error.errno = cause.errno
    return error


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def summary(error: BaseException) -> str:
    """An exception in one line."""
    lines = str(error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0]}" if lines else "")
