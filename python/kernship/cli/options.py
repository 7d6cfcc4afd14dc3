"""Options that several commands share."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import (
    ArgumentError,
    Error,
    MissingFileError,
    UnavailableError,
    UserCodeError,
    site_of,
    summary,
)


def items(values: Sequence[str] | None) -> list[str] | None:
    """A repeated option, each of whose values may be a list with commas."""
    return None if values is None else [item for value in values for item in value.split(",")]


def machine(emulated: bool) -> contextlib.AbstractContextManager[None]:
    import torch

    from ..api.emulate import emulate

    if not emulated and not torch.cuda.is_available():
        raise UnavailableError("there is no GPU; pass --emulate to run without one")
    return emulate() if emulated else contextlib.nullcontext()


def _import(source: str) -> Any:
    if not source.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).absolute()
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def build_model(reference: str, dynamic: bool) -> tuple[Any, Any, Any]:
    """The model, example inputs and dynamic shapes that FILE.py:NAME or MODULE:NAME returns."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ArgumentError(
            f"name the model as FILE.py:FUNCTION or MODULE:FUNCTION, got {reference!r}"
        )
    if source.endswith(".py") and not Path(source).is_file():
        raise MissingFileError(f"there is no file {source}")
    try:
        function = getattr(_import(source), name, None)
        if not callable(function):
            raise ArgumentError(f"{source} has no function {name}")
        built = function()
    except Error:
        raise
    except Exception as failure:
        site = site_of(failure)
        where = f" at {site}" if site.line and Path(site.file).suffix == ".py" else ""
        raise UserCodeError(f"{reference} failed{where}: {summary(failure)}") from failure
    if not isinstance(built, tuple) or len(built) not in (2, 3):
        raise ArgumentError(
            f"{reference} must return (model, inputs) or (model, inputs, dynamic_shapes)"
        )
    return built[0], built[1], built[2] if len(built) == 3 else dynamic or None
