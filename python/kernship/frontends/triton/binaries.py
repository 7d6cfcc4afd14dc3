"""Compiles one specialisation of a kernel, and describes its parameters."""

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import sympy

from ... import _native, emulation
from ..._native import ParamKind
from ...errors import Error
from ...runtime import listings
from ...symbolic.functions import ZERO, Expr, equal
from .. import Binary, Param, Pointer, TensorMap
from . import internals
from .call import Argument, Constant, Role, TritonRequest
from .writes import written_params

_L2_PROMOTION_128B = 2


@dataclass(frozen=True)
class Treatment:
    """What the compiler is told about one argument."""

    type: str  # Triton's name for it, or "constexpr"
    constant: Constant | None = None
    multiple_of_16: bool = False


@dataclass(frozen=True)
class Compiled:
    binary: Binary
    metadata: Any
    written: frozenset[int]  # indices of arguments
    operations: list[internals.Operation]
    values: dict[int, int]  # by argument, its value in `operations`


class Compiler:
    """Compiles in the background, each specialisation once."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0))), "kernship-compile")
        self._jobs: dict[object, Future[Compiled]] = {}

    def submit(
        self, request: TritonRequest, treatments: tuple[Treatment, ...], arch: int
    ) -> Future[Compiled]:
        names = tuple(argument.name for argument in request.arguments)
        key = (request.kernel, request.structure, names, treatments, arch)
        if key not in self._jobs:
            hash(request.kernel.value)  # hashing a kernel from several threads can deadlock
            self._jobs[key] = self.pool.submit(_compile, request, treatments, arch)
        return self._jobs[key]


_compilers: list[Compiler] = []
_assumed: dict[str, set[int]] = {}  # by cubin, the parameters that must be multiples of 16


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    _compilers.append(Compiler())
    try:
        yield
    finally:
        _compilers.pop().pool.shutdown(cancel_futures=True)


def submit(
    request: TritonRequest, treatments: tuple[Treatment, ...], arch: int
) -> Future[Compiled]:
    return _compilers[-1].submit(request, treatments, arch)


def _compile(request: TritonRequest, treatments: tuple[Treatment, ...], arch: int) -> Compiled:
    from .interpreter import run_packed

    kernel, pairs = request.kernel.value, [*zip(request.arguments, treatments, strict=True)]
    compiled = internals.compile_kernel(
        kernel,
        request.nested(lambda index: treatments[index].type),
        {a.path: t.constant.value for a, t in pairs if t.constant and a.path},
        [a.path for a, t in pairs if t.multiple_of_16],
        {a.name: t.constant.value for a, t in pairs if t.constant and not a.path},
        arch,
    )
    metadata = compiled.metadata
    if metadata.profile_scratch_size:
        raise Error("kernels that are instrumented for profiling cannot be exported")
    # From sm_90 on Triton targets features that later architectures lack.
    ptx = compiled.asm["ptx"] if arch < 90 else ""
    if not ptx:
        listings.keep_ptx(compiled.asm["cubin"], compiled.asm["ptx"])
    binary = Binary(metadata.name, arch, compiled.asm["cubin"], ptx, kernel.src)
    layout = parameters(request, treatments, metadata)
    widths = _native.param_bytes(binary.cubin, binary.entry)
    if widths != [param.bytes for _, param in layout]:
        raise Error(
            f"this release of Triton passes parameters in a way that kernship does not know: "
            f"expected widths {[param.bytes for _, param in layout]}, and the cubin has {widths}"
        )
    operations = internals.operations(compiled)
    params, reached = written_params(operations, binary.entry)
    owners = [*zip((index for index, _ in layout if index is not None), params, strict=True)]
    written = frozenset(index for index, value in owners if value in reached)
    # Specialisations that come out as the same code need only what all of them assumed.
    multiples = {
        i for i, (a, _) in enumerate(layout) if a is not None and treatments[a].multiple_of_16
    }
    assumed = _assumed.setdefault(_native.digest(binary.cubin), multiples)
    assumed &= multiples
    frozen = internals.globals_compiled_in(kernel)
    run = functools.partial(
        run_packed, request, treatments, layout, assumed, binary, metadata, frozen
    )
    for image in filter(None, (binary.cubin, ptx.encode())):
        emulation.register(image, run)
    return Compiled(binary, metadata, written, operations, dict(owners))


def parameters(
    request: TritonRequest, treatments: tuple[Treatment, ...], metadata: Any
) -> list[tuple[int | None, Param]]:
    """The kernel's parameters in order, each with the index of the argument that it comes from."""
    layout: list[tuple[int | None, Param]] = []
    maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
    for index, (argument, treatment) in enumerate(zip(request.arguments, treatments, strict=True)):
        if argument.role is Role.DESCRIPTOR:
            layout += [(index, param) for param in _descriptor(argument, next(maps, None))]
        elif argument.role is Role.POINTER:
            layout.append((index, _pointer(argument.name, Pointer(argument.slot, argument.value))))
        elif treatment.constant is None:
            layout.append((index, _number(argument.name, treatment.type, argument.value)))
    scratch = Pointer(None, ZERO) if metadata.global_scratch_size else None
    return [*layout, (None, _pointer("scratch", scratch)), (None, _pointer("profile", None))]


def _pointer(name: str, pointer: Pointer | None) -> Param:
    return Param(name, ParamKind.Pointer if pointer else ParamKind.Null, 8, pointer)


def _number(name: str, triton_type: str, value: Expr) -> Param:
    prefix = triton_type.rstrip("0123456789")
    bits = int(triton_type.removeprefix(prefix))
    kinds = {"i": ParamKind.Int, "u": ParamKind.UInt, "fp": ParamKind.Float, "bf": ParamKind.BFloat}
    if bits == 1 and isinstance(value, sympy.Expr):
        value = sympy.Not(equal(value, ZERO))
    return Param(name, kinds[prefix], max(bits // 8, 1), value)


def _descriptor(argument: Argument, tma: dict[str, Any] | None) -> list[Param]:
    descriptor, name = argument.descriptor, argument.name
    assert descriptor is not None
    base = Pointer(argument.slot, argument.value)

    def extents(size_type: str) -> list[Param]:
        sizes = [_number(f"{name}.size", size_type, size) for size in descriptor.sizes]
        return sizes + [_number(f"{name}.stride", "i64", stride) for stride in descriptor.strides]

    if tma is None:
        # Without the hardware unit, Triton lowers a descriptor to a pointer and plain numbers.
        padding = _number(f"{name}.padding", "i1", sympy.sympify(descriptor.nan_padding))
        rounding = [_number(f"{name}.tf32", "i1", sympy.false)] * internals.DESCRIPTORS_ROUND
        return [_pointer(name, base), *extents("i64"), padding, *rounding, *extents("i32")]
    if tma["fp4_padded"] or tma.get("is_im2col"):
        raise Error(f"{name} is a padded 4-bit or an im2col descriptor, which cannot be exported")
    tensor_map = TensorMap(
        base,
        internals.TMA_DTYPE_DEVICE_TO_HOST[tma["elem_type"]],
        descriptor.sizes[::-1],
        tuple(stride * tma["elem_size"] for stride in descriptor.strides[-2::-1]),
        tuple(tma["block_size"][::-1]),
        tma["swizzle"],
        _L2_PROMOTION_128B,
        int(descriptor.nan_padding),
    )
    return [Param(name, ParamKind.TensorMap, 128, tensor_map), *extents("i32")]
