"""Matches a launch's arguments to the kernel's declaration, alike for eager and captured calls."""

import math
from collections.abc import Iterator, Sequence

import sympy
import torch

from ...errors import ArgumentTypeError
from ...ir.launches import MAX_ALIGNMENT, Alternative, Limit, Pointer
from ...symbolic.functions import (
    FALSE,
    ZERO,
    Expr,
    Sizes,
    as_number,
    at_most,
    divisible,
    equal,
    product,
)
from .. import floats
from ..cases import Assumption
from ..launches import Address, Argument, Launch, Number, Tiles
from ..packing import TMA_ALIGNMENT, pack
from ..requests import tma_wording
from .binaries import CudaBinary
from .declaration import CudaParameter, Element
from .launch import (
    EVERY_POINTER,
    FLOAT,
    GEOMETRY,
    INT,
    MAP,
    NULL,
    TENSOR,
    Form,
    Outline,
    number_names,
)

_INTEGERS = (Element.BOOL, Element.CHAR, Element.SIGNED, Element.UNSIGNED)


def stated_alignments(outline: Outline) -> list[int]:
    """For each of the launch's tensors, what the user said that the kernel needs."""
    return [
        max(
            [
                TMA_ALIGNMENT if form.kind == MAP else 1,
                *(n for at, n in outline.aligned if at in (position, EVERY_POINTER)),
            ]
        )
        for position, form in enumerate(outline.forms)
        if form.dtype is not None
    ]


def assumptions(outline: Outline, numbers: Sizes, conditions: Sizes) -> Iterator[Assumption]:
    """What must hold of a launch's numbers. `numbers` and `conditions` are as in a CudaLaunch."""
    named = dict(zip(number_names(outline), numbers, strict=True))
    for position, form in enumerate(outline.forms):
        for index in range(form.rank, 2 * form.rank - 1) if form.kind == MAP else ():
            stride = named[f"extent {index} of argument {position}"]
            yield Assumption(divisible(stride, TMA_ALIGNMENT), tma_wording(f"argument {position}"))
    for position, divisor in outline.multiple_of:
        holds = divisible(as_number(named[f"argument {position}"]), divisor)
        yield Assumption(holds, f"argument {position} is a multiple of {divisor}")
    for index, condition in enumerate(conditions):
        yield Assumption(condition, f"item {index} of `assume` holds")


def alternative_of(
    outline: Outline, compiled: CudaBinary, numbers: Sizes, pointers: Sequence[Pointer], label: str
) -> Alternative:
    """Check the arguments against a compiled kernel's declaration, and pack the launch.

    `numbers` are ordered as in a CudaLaunch.
    """
    name, declared, arch = outline.kernel.name, compiled.parameters, compiled.kernel.arch
    if len(outline.forms) != len(declared):
        raise ArgumentTypeError(
            f"{name} takes {len(declared)} arguments ({', '.join(map(str, declared))}), "
            f"got {len(outline.forms)}"
        )
    values = iter(numbers[len(GEOMETRY) :])
    tensors = zip(pointers, stated_alignments(outline), strict=True)
    arguments, limits = list[tuple[str, Argument]](), list[Limit]()
    for position, (form, parameter) in enumerate(zip(outline.forms, declared, strict=True)):
        what = f"argument {position}"
        argument: Argument = None
        if problem := _mismatch(form, parameter, arch):
            raise ArgumentTypeError(f"{what} of {name} is declared {parameter}, {problem}")
        if form.tiling is not None:
            writes = compiled.may_store_tiles and not form.tiling.read_only
            argument = _tiles(form, Address(*next(tensors), written=writes), values)
        elif form.dtype is not None:
            pointer, multiple = next(tensors)
            multiple = max(multiple, parameter.alignment)
            # Every tensor is aligned to the size of its elements, so that needs no guard.
            alignment = multiple if multiple > form.dtype.itemsize else 1
            writes = not parameter.is_const or _casts_const_away(compiled, position)
            argument = Address(pointer, alignment, written=writes)
        elif form is not NULL:
            argument, limit = _number(what, parameter, next(values))
            limits.append(limit)
        arguments.append((what, argument))
    grid, block, cluster = numbers[0:3], numbers[3:6], numbers[6:9]
    launched = sympy.And(*(sympy.Not(equal(n, ZERO)) for n in grid))
    limits += [Limit(beyond & launched, why) for beyond, why in _bounds(compiled, block, cluster)]
    launch = Launch(
        compiled.kernel,
        arguments,
        grid,
        block,
        compiled.directives.get("reqnctapercluster") or cluster,
        shared_bytes=numbers[9],
        cooperative=outline.cooperative,
        pdl=outline.pdl,
    )
    return pack(launch, label=label, limits=[x for x in limits if x.beyond is not FALSE])


def _casts_const_away(compiled: CudaBinary, position: int) -> bool:
    """Whether the kernel stores through this pointer, and no writable one could explain that."""
    writable = {i for i, p in enumerate(compiled.parameters) if p.is_pointer and not p.is_const}
    return any(
        position in (span.position for span in store.base)
        and writable.isdisjoint(span.position for span in store.touched)
        for store in compiled.kernel.stores
    )


def _mismatch(form: Form, parameter: CudaParameter, arch: int) -> str | None:
    """Why an argument does not suit its parameter, as the end of a message; None if it does."""
    element, dtype = parameter.element, parameter.dtype
    if element is Element.POINTER:
        return "which is not supported: an op cannot hold addresses in memory"
    if parameter.is_tensor_map:
        if form.kind != MAP:
            return f"so it takes kernship.tensor_map(...), and was given {form.kind}"
        return None if arch >= 90 else f"and sm_{arch} has no TMA"
    if not parameter.is_pointer:
        if dtype is None or parameter.size != dtype.itemsize:
            return "which is not supported; pass its members one by one"
        return (
            None
            if form is INT or (form is FLOAT and element not in _INTEGERS)
            else f"and was given {form.kind}"
        )
    if form.kind != TENSOR:
        return None if form is NULL else f"so it takes a tensor or None, and was given {form.kind}"
    if parameter.alignment > MAX_ALIGNMENT:
        return f"and alignments over {MAX_ALIGNMENT} bytes cannot be checked"
    takes = [dtype or torch.uint8, *([torch.uint8] if element is Element.CHAR else [])]
    if element is Element.VOID or form.dtype in takes:
        return None
    return f"so it takes a tensor of {' or '.join(map(str, takes))}, and was given {form.dtype}"


def _number(what: str, parameter: CudaParameter, value: Expr) -> tuple[Number, Limit]:
    """A scalar argument, and the limit that refuses values which do not fit its type."""
    dtype, value = parameter.dtype, as_number(value)
    assert dtype is not None
    reason = f"{what} does not fit {parameter}"
    if parameter.element not in _INTEGERS:
        return Number(value, dtype), Limit(floats.overflows(value, dtype), reason, True)
    # The runtime checks every integer against its width, which for a bool is not enough.
    beyond = sympy.Not(at_most(value, 1)) if dtype is torch.bool else FALSE
    return Number(value, dtype), Limit(beyond, reason)


def _tiles(form: Form, base: Address, values: Iterator[Expr]) -> Tiles:
    assert form.tiling is not None
    sizes = [next(values) for _ in range(form.rank)]
    strides = [next(values) for _ in range(form.rank - 1)]
    dtype, box, swizzle, l2_promotion, oob_fill, _ = form.tiling
    return Tiles(base, dtype, sizes, strides, box, (), 0, swizzle, l2_promotion, oob_fill)


def _differs(given: Sizes, wanted: Sequence[int]) -> Expr:
    return sympy.Not(sympy.And(*map(equal, given, map(sympy.Integer, wanted))))


def _bounds(compiled: CudaBinary, block: Sizes, cluster: Sizes) -> Iterator[tuple[Expr, str]]:
    """The blocks and clusters that CUDA or the kernel's attributes rule out, each with a reason."""
    directives = compiled.directives
    most = math.prod(directives.get("maxntid", (1024,)))
    by = "__launch_bounds__" if "maxntid" in directives else "CUDA"
    sane = sympy.And(
        *(
            at_most(1, n) & at_most(n, limit)
            for n, limit in zip(block, (1024, 1024, 64), strict=True)
        )
    )
    yield sympy.Not(sane), "a block must be from 1 x 1 x 1 to 1024 x 1024 x 64 threads"
    yield (
        sympy.Not(at_most(product(block), most)),
        f"the block has over the {most} threads that {by} allows",
    )
    if "reqntid" in directives:
        yield _differs(block, directives["reqntid"]), f"the block must be {directives['reqntid']}"
    clustered = _differs(cluster, (1, 1, 1))
    if fixed := directives.get("reqnctapercluster"):
        yield clustered & _differs(cluster, fixed), f"__cluster_dims__ fixes the cluster at {fixed}"
    if compiled.kernel.arch < 90:
        yield clustered, f"sm_{compiled.kernel.arch} has no clusters"
