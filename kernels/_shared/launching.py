"""Finding a kernel's source, and checking its arguments."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

import kernship as ks
from kernship.errors import ArgumentError, ArgumentTypeError, refusal

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@functools.cache
def kernel_beside(module_file: str, entry: str, archs: tuple[str, ...] | None = None) -> Any:
    """`entry` of the .cu file that has the module's name."""
    source = Path(module_file).with_suffix(".cu")
    return ks.cuda(source, entry, include_dirs=[Path(__file__).parent], archs=archs)


def refuse(message: str, kind: type[ks.Error] = ArgumentError) -> NoReturn:
    """At the line that called the library."""
    raise refusal(message, kind=kind, outside=Path(__file__).parents[1])


def require(holds: Any, message: str) -> None:
    if not holds:
        refuse(message)


def require_tensor(
    name: str,
    tensor: Any,
    dtypes: torch.dtype | Sequence[torch.dtype] = FLOATS,
    shape: Sequence[Any] | None = None,
) -> None:
    if not isinstance(tensor, torch.Tensor):
        refuse(f"{name} must be a tensor", ArgumentTypeError)
    allowed = [dtypes] if isinstance(dtypes, torch.dtype) else dtypes
    if tensor.dtype not in allowed:
        refuse(f"{name} must be {' or '.join(map(str, allowed))}, got {tensor.dtype}")
    if shape is not None and (
        tensor.dim() != len(shape) or any(a != b for a, b in zip(tensor.shape, shape, strict=True))
    ):
        refuse(f"{name} must have shape {[*shape]}, got {[*tensor.shape]}")


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b
