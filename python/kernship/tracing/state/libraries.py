"""Tells which code of Python's and PyTorch's own may read the user's state."""

import functools
import sysconfig
from pathlib import Path

import torch

_STDLIB, _TORCH = Path(sysconfig.get_path("stdlib")), Path(torch.__file__).parent
# Library code that reads only its own state, or files that do not change.
_SELF_CONTAINED = {"importlib", "inspect.py", "linecache.py", "traceback.py", "warnings.py", "re"}
_SELF_CONTAINED |= {"logging", "platform.py", "sysconfig.py", "typing.py", "site-packages"}
_TORCH_SETTINGS = (
    "__init__.py",
    "backends/",
    "random.py",
    "cuda/random.py",
    "nn/",
    "distributed/",
    "compiler/",
)
_TORCH_HELPERS = ("utils/", "amp/", "autograd/function.py")


@functools.cache
def library_role(file: str) -> str | None:
    """How library code takes part: "globals" if its own globals matter, "names" if it may read the
    attributes of the user's objects, and None if it reads nothing of the user's."""
    if file.startswith("<frozen "):
        return None if "importlib" in file or "zipimport" in file else "names"
    path = Path(file)
    if path.is_relative_to(_TORCH):
        inner = path.relative_to(_TORCH).as_posix()
        if inner.startswith(_TORCH_SETTINGS):
            return "globals"
        return "names" if inner.startswith(_TORCH_HELPERS) else None
    inside = path.is_relative_to(_STDLIB) and path.relative_to(_STDLIB).parts[0]
    return "names" if inside and inside not in _SELF_CONTAINED else None


def is_stdlib(file: str) -> bool:
    return file.startswith("<frozen ") or _in_stdlib(file)


@functools.cache
def _in_stdlib(file: str) -> bool:
    return Path(file).is_relative_to(_STDLIB) and "site-packages" not in Path(file).parts
