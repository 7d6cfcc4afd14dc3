"""One launch as the user wrote it, split into a fixed `Outline` and its numbers and tensors."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...errors import ArgumentError, ArgumentTypeError, refusal
from ...ir.launches import MAX_ALIGNMENT
from ...support.spellings import plain
from .arguments import Mapped, Strided, Tiling
from .declaration import CPP_TYPES
from .function import CudaFunction, Multiples

EVERY_POINTER = -1
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
_SEQUENCES = (tuple, list)


class Form(NamedTuple):
    """The type of a launch's argument, without its value."""

    kind: str  # as a message calls it: "a tensor", "an int" and so on
    dtype: torch.dtype | None = None
    rank: int = 0
    tiling: Tiling | None = None


TENSOR, MAP = "a tensor", "a tensor map"
NULL, INT, FLOAT = Form("None"), Form("an int"), Form("a float")
GEOMETRY = (
    *(f"{what} {axis}" for what in ("grid", "block", "cluster") for axis in "xyz"),
    "shared_bytes",
)


@functools.cache
def _tensor_form(dtype: torch.dtype, rank: int) -> Form:
    return Form(TENSOR, dtype, rank)


class Outline(NamedTuple):
    """The part of a launch that stays the same when its numbers and tensors change."""

    kernel: CudaFunction
    forms: tuple[Form, ...]
    aligned: Multiples
    multiple_of: Multiples
    conditions: int  # the number of items in `assume`
    pdl: bool
    cooperative: bool


def number_names(outline: Outline) -> list[str]:
    """A name for each item of `CudaLaunch.numbers`."""
    names = [*GEOMETRY]
    for position, form in enumerate(outline.forms):
        if form in (INT, FLOAT):
            names.append(f"argument {position}")
        elif form.kind == MAP:
            names += [f"extent {i} of argument {position}" for i in range(2 * form.rank - 1)]
    return names


class CudaLaunch:
    """A launch that has not run, as `kernel[grid, block].case(...)` returns it.

    `numbers` starts with the values that GEOMETRY names. Then come, in the arguments' order, each
    scalar argument and each tensor map's sizes and strides. `conditions` holds the items of
    `assume`.
    """

    __slots__ = ("conditions", "numbers", "outline", "template", "tensors")

    def __init__(
        self,
        kernel: CudaFunction,
        geometry: Sequence[Any],
        args: Sequence[Any],
        /,
        *,
        template: Any = (),
        shared_bytes: Any = 0,
        cluster: Any = 1,
        pdl: bool = False,
        cooperative: bool = False,
        aligned: int | Mapping[int, int] | None = None,
        multiple_of: Mapping[int, int] | None = None,
        assume: Any = (),
        **unknown: object,
    ) -> None:
        if unknown:
            raise refusal(
                f"a launch has no option {next(iter(unknown))}. Arguments go by position; the "
                "options are template, shared_bytes, cluster, pdl, cooperative, aligned, "
                "multiple_of and assume",
                kind=ArgumentTypeError,
            )
        self.numbers = [
            *geometry,
            *extents(cluster, "cluster"),
            _whole(shared_bytes, "shared_bytes"),
        ]
        self.tensors: list[torch.Tensor] = []
        self.template = tuple(map(_template_argument, _items(template)))
        forms = tuple([self._add(kernel, position, value) for position, value in enumerate(args)])
        alignments = kernel.aligned + parse_aligned(aligned)
        for position, _ in alignments:
            if position != EVERY_POINTER and (
                position >= len(forms) or forms[position] in (INT, FLOAT)
            ):
                raise refusal(
                    f"aligned names argument {position}, which is not a tensor", kind=ArgumentError
                )
        multiples = kernel.multiple_of + parse_multiples(multiple_of)
        for position, _ in multiples:
            if position >= len(forms) or forms[position] is not INT:
                raise refusal(
                    f"multiple_of names argument {position}, which is not an int",
                    kind=ArgumentError,
                )
        self.conditions = [*map(bool_or_symbol, _items(assume))]
        self.outline = Outline(
            kernel, forms, alignments, multiples, len(self.conditions), bool(pdl), bool(cooperative)
        )

    def _add(self, kernel: CudaFunction, position: int, value: Any) -> Form:
        """Append an argument's tensor and numbers to this launch's lists, and return its form."""
        kind = type(value)
        if kind is float or (kind is int and INT64_MIN <= value <= INT64_MAX):
            self.numbers.append(value)
            return INT if kind is int else FLOAT
        if isinstance(value, torch.Tensor):
            if value.layout is not torch.strided or not value.is_contiguous():
                raise refusal(
                    f"argument {position} of {kernel.name} is not contiguous, and a pointer has no "
                    "strides. Pass .contiguous(), or kernship.strided(...) if the kernel is told "
                    "the strides",
                    kind=ArgumentError,
                )
            self.tensors.append(value)
            return _tensor_form(value.dtype, value.dim())
        if value is None:
            return NULL
        if isinstance(value, Strided):
            self.tensors.append(value.tensor)
            return _tensor_form(value.tensor.dtype, value.tensor.dim())
        if isinstance(value, Mapped):
            tensor, (sizes, strides) = value.tensor, value.extents()
            self.tensors.append(tensor)
            self.numbers += (*sizes, *strides)
            return Form(MAP, tensor.dtype, tensor.dim(), value.tiling)
        value = plain(value)
        if isinstance(value, int | torch.SymInt | torch.SymBool | numbers.Integral):
            symbolic = isinstance(value, torch.SymInt | torch.SymBool)
            self.numbers.append(value if symbolic else _whole(int(value), f"argument {position}"))
            return INT
        if isinstance(value, float | torch.SymFloat | numbers.Real):
            self.numbers.append(value if isinstance(value, torch.SymFloat) else float(value))
            return FLOAT
        raise refusal(
            f"argument {position} of {kernel.name} has type {type(value).__name__}; a kernel takes "
            "tensors, numbers, None and kernship.tensor_map(...)",
            kind=ArgumentTypeError,
        )


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, _SEQUENCES) else (value,)


def _whole(value: Any, what: str) -> Any:
    """Check that `value` is a symbolic int or fits int64. `what` names it in errors."""
    if type(value) is int:
        if not INT64_MIN <= value <= INT64_MAX:
            raise refusal(
                f"{what} is {value}, which does not fit 64 bits with a sign", kind=ArgumentError
            )
        return value
    if isinstance(value, torch.SymInt):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return _whole(int(value), what)
    raise refusal(
        f"{what} must be given in integers, got {type(value).__name__}", kind=ArgumentTypeError
    )


def extents(value: Any, what: str) -> tuple[Any, ...]:
    """Check a grid, block or cluster, and pad it with ones to three dimensions."""
    if type(value) is int and INT64_MIN <= value <= INT64_MAX:
        return value, 1, 1
    items = _items(value)
    if not 1 <= len(items) <= 3:
        raise refusal(f"{what} must be one to three integers, got {len(items)}", kind=ArgumentError)
    return (*[_whole(item, what) for item in items], 1, 1)[:3]


def bool_or_symbol(condition: Any) -> Any:
    if isinstance(condition, bool | torch.SymBool):
        return condition
    if getattr(getattr(condition, "dtype", None), "kind", None) == "b" and not condition.shape:
        return bool(condition)  # a NumPy bool
    raise refusal(
        f"assume takes conditions on sizes, got {type(condition).__name__}", kind=ArgumentTypeError
    )


def _template_argument(value: Any) -> Any:
    """A template argument as C++ text. A symbolic one is kept until its values are known."""
    value = plain(value)
    if isinstance(value, torch.dtype) and value in CPP_TYPES:
        return CPP_TYPES[value][1]
    if type(value) is int:
        return str(value)
    if isinstance(value, str | torch.SymInt | torch.SymBool):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, numbers.Integral):
        return str(int(value))
    raise refusal(
        f"a template argument is a real dtype, an int, a bool or C++ text, got {value!r}",
        kind=ArgumentTypeError,
    )


def parse_multiples(given: Mapping[int, int] | None, what: str = "multiple_of") -> Multiples:
    if given is None:
        return ()
    if isinstance(given, Mapping):
        given = {plain(position): plain(n) for position, n in given.items()}
    if not isinstance(given, Mapping) or not all(
        type(position) is int and position >= 0 and type(n) is int and n >= 1
        for position, n in given.items()
    ):
        raise refusal(
            f"{what} must map arguments' positions to positive integers, got {given!r}",
            kind=ArgumentError,
        )
    return tuple(given.items())


def parse_aligned(given: int | Mapping[int, int] | None) -> Multiples:
    if given is None:
        return ()
    given = plain(given)
    pairs = (
        ((EVERY_POINTER, given),) if isinstance(given, int) else parse_multiples(given, "aligned")
    )
    for _, multiple in pairs:
        if multiple < 1 or MAX_ALIGNMENT % multiple:
            raise refusal(
                f"an alignment must be a power of two up to {MAX_ALIGNMENT}, got {multiple}",
                kind=ArgumentError,
            )
    return pairs
