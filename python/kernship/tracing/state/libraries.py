"""Tells which code of Python's, PyTorch's and NumPy's own may read state that a result shows."""

import copy
import functools
import pickle
import sysconfig
import types
from pathlib import Path

import numpy as np
import torch

from ...errors import is_within
from .internals import MODULE_CALLS

_STDLIB = Path(sysconfig.get_path("stdlib"))
_TORCH, _NUMPY = Path(torch.__file__).parent, Path(np.__file__).parent
# Library code that reads only its own caches, or files that do not change, or that `StateWatch`
# has handlers for.
_SELF_CONTAINED = {"importlib", "inspect.py", "linecache.py", "traceback.py", "warnings.py", "re"}
_SELF_CONTAINED |= {"logging", "platform.py", "sysconfig.py", "typing.py", "site-packages"}
# The parts of PyTorch that carry a call to the trace, or that do not run on real tensors at all.
_MACHINERY = (
    *("_subclasses/", "fx/", "_ops.py", "_tensor.py", "overrides.py", "_library/", "_dynamo/"),
    *("_compile.py", "_functorch/", "_jit_internal.py", "_logging/", "utils/_python_dispatch.py"),
)
# Python's pickler is native code. It lets other threads run only within these methods.
_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "persistent_id", "reducer_override"}
_SETTINGS = ("__init__.py", "backends/", "random.py", "cuda/random.py", "nn/", "distributed/")


@functools.cache
def is_followed(file: str) -> bool:
    """Whether what this library code reads counts as read by the code that calls it."""
    if file.startswith("<frozen "):
        return "importlib" not in file and "zipimport" not in file
    path = Path(file)
    if is_within(path, _TORCH):
        return not str(path).removeprefix(f"{_TORCH}/").startswith(_MACHINERY)
    if is_within(path, _NUMPY):
        return True
    return is_within(path, _STDLIB) and path.relative_to(_STDLIB).parts[0] not in _SELF_CONTAINED


@functools.cache
def holds_settings(file: str) -> bool:
    """Whether this is a part of PyTorch whose globals a model may set, as with a global hook."""
    return file.startswith(tuple(f"{_TORCH}/{part}" for part in _SETTINGS))


def walks_objects(code: types.CodeType) -> bool:
    """Whether this library code goes through the user's objects, as to copy, save or list them."""
    if code.co_filename == torch.nn.modules.module.__file__:
        return code.co_name not in MODULE_CALLS
    return code.co_name in _PICKLING or code.co_filename in (copy.__file__, pickle.__file__)


def is_stdlib(file: str) -> bool:
    return file.startswith("<frozen ") or _in_stdlib(file)


@functools.cache
def _in_stdlib(file: str) -> bool:
    return Path(file).is_relative_to(_STDLIB) and "site-packages" not in Path(file).parts
