"""Runs a launch at once, as an op of one step in which every number is a run-time scalar."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch

from ... import _native, emulation
from ..._native import Access, StepKind, SymbolKind
from ...errors import Error, refusal
from ...runtime.op import Op
from ...runtime.tensors import arch_of, device_of, dtype_code
from ...symbolic.encoding import Lowering
from ...symbolic.functions import TRUE, ZERO
from .. import Alternative, Pointer
from ..tables import alternative_table
from . import binaries
from .launch import Launch, number_names
from .packing import pack, stated_alignments

_LOW, _HIGH = -(2**63), 2**63 - 1


@dataclass
class Prepared:
    """For the launches that differ only in their numbers and their tensors' sizes and addresses."""

    arch: int
    obstacle: str | None  # why it never runs on this GPU
    positions: list[int]  # of the tensors among the arguments
    aligned: list[tuple[int, int]]  # slots and multiples; the declaration's join on compiling
    op: Op | None = None


def run(launches: Sequence[Launch]) -> None:
    problems = []
    for launch in launches:
        prepared = _prepared(launch)
        problem = _unmet(launch, prepared)
        if problem is None and prepared.op is None:
            _compile(launch, prepared)
            problem = _unmet(launch, prepared)
        if problem is None:
            assert prepared.op is not None
            prepared.op(*launch.tensors, *launch.numbers)
            return
        problems.append((prepared.obstacle is None, f"{launch.outline.kernel.name}: {problem}"))
    # In the words of the most general case that is for this GPU.
    raise refusal(max(reversed(problems), key=lambda item: item[0])[1])


def _prepared(launch: Launch) -> Prepared:
    outline, tensors, emulated = launch.outline, launch.tensors, emulation.active_arch()
    device = tensors[0].get_device() if tensors else emulated or device_of([], []).index
    key = (outline, launch.template, device, emulated)
    prepared = outline.kernel.prepared.get(key)
    if prepared is None:
        positions = [i for i, form in enumerate(outline.forms) if form.dtype is not None]
        gpu = device_of([f"argument {i} of {outline.kernel.name}" for i in positions], tensors)
        arch, program = emulated or arch_of(gpu), outline.kernel.program
        obstacle = None if program.target(arch) else program.why_not(arch)
        aligned = [(slot, n) for slot, n in enumerate(stated_alignments(outline)) if n > 1]
        prepared = outline.kernel.prepared[key] = Prepared(arch, obstacle, positions, aligned)
    return prepared


def _unmet(launch: Launch, prepared: Prepared) -> str | None:
    if prepared.obstacle is not None:
        return prepared.obstacle
    for holds, wording in launch.assumptions:
        if not holds:
            return f"it assumes that {wording}"
    for slot, multiple in prepared.aligned:
        if launch.tensors[slot].data_ptr() % multiple:
            position = prepared.positions[slot]
            return f"it assumes that argument {position} is aligned to {multiple} bytes"
    return None


def _compile(launch: Launch, prepared: Prepared) -> None:
    kernel = launch.outline.kernel
    symbols = _Symbols()
    numbers = tuple(map(symbols.scalar, number_names(launch.outline), launch.numbers))
    pointers = [Pointer(slot, ZERO) for slot in range(len(launch.tensors))]
    try:
        job = binaries.submit(kernel.program, launch.template, prepared.arch)
        kernel.watch(job.editable)
        alternative = pack(launch.outline, job.result(), numbers, pointers)
    except binaries.Uncompilable as error:
        raise refusal(f"{kernel.name}: {error}") from None
    except Error as error:
        raise refusal(str(error)) from None
    # In this order, so that another thread never finds the op without its alignments.
    prepared.aligned = [(item.slot, item.multiple) for item in alternative.aligned]
    prepared.op = _op(launch, prepared.positions, alternative, symbols)


class _Symbols:
    def __init__(self) -> None:
        self._declared: dict[sympy.Symbol, _native.Symbol] = {}
        self.lower = Lowering(self._declared.__getitem__)
        self.lower(ZERO)  # so that fields left at their default name a valid expression

    def _add(self, name: str, kind: SymbolKind, low: int) -> sympy.Symbol:
        is_float = kind == SymbolKind.FloatScalar
        symbol = sympy.Symbol(name, real=True) if is_float else sympy.Symbol(name, integer=True)
        self._declared[symbol] = _native.Symbol(name=name, kind=kind, min=low, max=_HIGH)
        self.lower(symbol)  # scalars are passed in the order in which they are first met
        return symbol

    def scalar(self, name: str, value: float) -> sympy.Symbol:
        kind = SymbolKind.FloatScalar if isinstance(value, float) else SymbolKind.IntScalar
        return self._add(name, kind, _LOW)

    def sizes(self, name: str, rank: int) -> list[int]:
        return [self.lower(self._add(f"{name}{dim}", SymbolKind.Size, 0)) for dim in range(rank)]


def _op(launch: Launch, positions: Sequence[int], step: Alternative, symbols: _Symbols) -> Op:
    lower, name = symbols.lower, launch.outline.kernel.name
    inputs = [
        _input(tensor, position, slot in step.written, symbols)
        for slot, (tensor, position) in enumerate(zip(launch.tensors, positions, strict=True))
    ]
    variants = [_native.Variant(guard=lower(x.beyond), refusal=x.reason) for x in step.limits]
    table = alternative_table(step, lower, TRUE, 0, lambda slot: slot or 0)
    steps = [_native.Step(kind=StepKind.Launch, name="the launch", alternatives=[table])]
    variants.append(_native.Variant(guard=lower(TRUE), steps=steps))
    arguments = {item.name: {"tensor": i} for i, item in enumerate(inputs)}
    arguments |= {label: {"scalar": i} for i, label in enumerate(number_names(launch.outline))}
    data = _native.OpData(
        name=name,
        symbols=lower.pool.symbols(),
        exprs=lower.pool.exprs(),
        inputs=inputs,
        variants=variants,
        archs=[step.binary.arch],
        binaries=[_native.Binary(**vars(step.binary))],
        metadata=json.dumps({"arguments": arguments, "result": {"constant": "None"}}),
    )
    return Op(_native.Op.build(data).serialize())


def _input(tensor: torch.Tensor, position: int, written: bool, symbols: _Symbols) -> _native.Input:
    """Of any sizes and strides. All inputs share storage 0, so they may overlap as in C++."""
    code, bits = dtype_code(tensor.dtype)
    return _native.Input(
        name=f"argument {position}",
        dtype_code=code,
        dtype_bits=bits,
        sizes=symbols.sizes(f"argument {position} size ", tensor.dim()),
        strides=symbols.sizes(f"argument {position} stride ", tensor.dim()),
        access=Access.Write if written else Access.Read,
    )
