"""Options that several commands share."""

import argparse
import contextlib
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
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
from ..support import disk, spellings
from ..support.archs import arch_names


def _flag_type[T](parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make `parse` an argparse type, whose errors argparse prints after the flag's name."""

    def parsed(text: str) -> T:
        try:
            return parse(text)
        except Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed


@_flag_type
def path(text: str) -> Path:
    """A shell leaves the `~` of --out=~/model as it is, so it is expanded here."""
    if not text:
        raise ArgumentError("the path is empty")
    return spellings.path(text, "the path")


backends_in = _flag_type(spellings.backends)


@_flag_type
def _archs_in(text: str) -> tuple[str, ...]:
    if not spellings.items(text):
        raise ArgumentError("name at least one architecture, such as sm_90")
    return arch_names(text)


def number[T: (int, float)](kind: type[T], zero: bool = False) -> Callable[[str], T]:
    """The argparse type of a finite number that is positive, or also 0 if `zero`."""

    def parse(text: str) -> T:
        with contextlib.suppress(ValueError):
            value = float(text)  # so that 9.0 and 1e3 are whole numbers too
            if (0 < value < math.inf or (zero and value == 0)) and kind(value) == value:
                return kind(value)
        noun = "a whole number" if kind is int else "a number"
        raise ArgumentError(
            f"expected {noun} {'of 0 or more' if zero else 'above 0'}, got {text!r}"
        )

    return _flag_type(parse)


def add_arch(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--arch",
        "--archs",
        action="extend",
        type=_archs_in,
        help=f"such as sm_80,sm_90 or 9.0 (default: {default})",
    )


def items(values: Sequence[str] | None) -> list[str] | None:
    """A repeated option, each of whose values may be a list with commas."""
    return (
        None if values is None else [item.strip() for value in values for item in value.split(",")]
    )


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
    if source.endswith(".py"):
        source = str(spellings.path(source, "the model's file"))
        with disk.refusing_os_errors(f"read {source}"):
            if not Path(source).is_file():
                raise MissingFileError(f"there is no file {source}")
    try:
        function = getattr(_import(source), name, None)
        if not callable(function):
            raise ArgumentError(f"{source} has no function {name}")
        if isinstance(function, type) or hasattr(function, "forward"):
            raise ArgumentError(
                f"{name} is a model or a class; name a function that returns (model, inputs)"
            )
        built = function()
    except Error:
        raise
    except (Exception, SystemExit) as failure:
        site = site_of(failure)
        where = f" at {site}" if site.line and Path(site.file).suffix == ".py" else ""
        raise UserCodeError(f"{reference} failed{where}: {summary(failure)}") from failure
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise ArgumentError(
            f"{reference} must return (model, inputs) or (model, inputs, dynamic_shapes)"
        )
    from ..api.models import as_model

    return as_model(built[0]), built[1], built[2] if len(built) == 3 else dynamic or None
