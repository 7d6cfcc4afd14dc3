"""Runs a launch at once, outside any trace, as an op in which every number is a run-time scalar."""

import json
from collections.abc import Iterable, Sequence

import sympy
import torch

from ... import _native, emulation
from ..._native import Access, SymbolKind
from ...errors import CompileError, Error, GuardError, UnsupportedError, located, refusal
from ...ir import writer
from ...ir.launches import MAX_ALIGNMENT, Aligned, Pointer
from ...ir.ops import LaunchStep, OpSpec, Place, Port, SlotPlaces, Variant
from ...runtime.caller import Caller
from ...runtime.tensors import arch_of, device_of
from ...symbolic.domain import Variable
from ...symbolic.functions import TRUE, ZERO, Expr, Sizes, divisible, equal
from .. import substitutes
from ..cases import Assumption
from . import binaries
from .launch import INT64_MAX, INT64_MIN, CudaLaunch, number_names
from .packing import alternative_of, assumptions, stated_alignments


def run(launches: Sequence[CudaLaunch]) -> None:
    """Run the first launch that supports this GPU and whose assumptions hold."""
    problems = []
    for launch in launches:
        prepared = _prepared(launch)
        problem = prepared.obstacle or prepared.run(launch)
        if problem is None:
            return
        problems.append((prepared.obstacle is None, f"{launch.outline.kernel.name}: {problem}"))
    # Report the problem of the last, most general launch, preferring one that supports this GPU.
    fits_gpu, message = max(reversed(problems), key=lambda item: item[0])
    raise refusal(message, kind=GuardError if fits_gpu else UnsupportedError)


def _prepared(launch: CudaLaunch) -> "Prepared":
    outline, tensors, emulated = launch.outline, launch.tensors, emulation.active_arch()
    device = tensors[0].get_device() if tensors else emulated or device_of([], []).index
    key = (outline, launch.template, device, emulated)
    prepared: Prepared | None = outline.kernel.prepared.get(key)
    if prepared is None:
        prepared = outline.kernel.prepared[key] = Prepared(launch)
    return prepared


def _misalignment(tensor: torch.Tensor) -> int:
    try:
        return tensor.data_ptr() % MAX_ALIGNMENT
    except RuntimeError:  # it has no memory of its own, which the op refuses if the launch runs
        return 0


class Prepared:
    """An op for the launches that differ only in numbers, and in tensors' sizes and addresses.

    The kernel is compiled only once a launch meets its assumptions. A second op, which has no steps
    and takes addresses in place of tensors, says which assumption a launch breaks.
    """

    def __init__(self, launch: CudaLaunch) -> None:
        self._outline = outline = launch.outline
        self._variables: dict[sympy.Symbol, Variable] = {}
        name = outline.kernel.name
        self._names = [f"argument {i}" for i, form in enumerate(outline.forms) if form.dtype]
        gpu = device_of([f"{argument} of {name}" for argument in self._names], launch.tensors)
        self._arch = emulation.active_arch() or arch_of(gpu)
        self.obstacle = outline.kernel.program.obstacle(self._arch)
        self._numbers = tuple(map(self._scalar, number_names(outline), launch.numbers))
        self._flags = [self._scalar(f"assume {i}", 0) for i in range(outline.conditions)]
        self._addresses = [self._scalar(f"address({argument})", 0) for argument in self._names]
        stated = [Aligned(slot, ZERO, n) for slot, n in enumerate(stated_alignments(outline))]
        self._checker = self._checker_for(stated)
        self._caller: Caller | None = None

    def run(self, launch: CudaLaunch) -> str | None:
        """Run the launch and return None, or return the text of the assumption that it breaks."""
        scalars = [*launch.numbers, *map(int, launch.conditions)]
        arguments = (*substitutes.each(launch.tensors), *scalars)
        if self._caller and self._caller.attempt(arguments) is not NotImplemented:
            return None
        scalars += map(_misalignment, launch.tensors)
        if self._caller is None and not self._checker.refusal(scalars):
            self._compile(launch)
        if problem := self._checker.refusal(scalars):
            return problem
        assert self._caller is not None
        self._caller(arguments)
        return None

    def _compile(self, launch: CudaLaunch) -> None:
        kernel, slots = self._outline.kernel, range(len(self._names))
        pointers = [Pointer(slot, ZERO) for slot in slots]
        try:
            job = binaries.submit(kernel.program, launch.template, self._arch)
            kernel.watch(job.editable)
            packed = alternative_of(self._outline, job.result(), self._numbers, pointers, "")
        except binaries.Uncompilable as error:
            raise refusal(f"{kernel.name}: {error}", kind=CompileError) from None
        except Error as error:
            raise located(error) from None
        places: SlotPlaces = {slot: Place("input", slot) for slot in slots}
        variants = [
            *self._refusals(packed.aligned, [place.address for place in places.values()]),
            *(Variant(limit.beyond, refusal=limit.reason) for limit in packed.limits),
            Variant(TRUE, [LaunchStep("the launch", "", [(TRUE, packed)], places)]),
        ]
        inputs = [self._input(slot, launch.tensors[slot], slot in packed.written) for slot in slots]
        op = self._op(inputs, [*self._numbers, *self._flags], variants)
        # The declaration may ask for more alignment than the user stated. The checker comes first,
        # so that no other thread finds the new op with the old checker.
        self._checker = self._checker_for(packed.aligned)
        self._caller = Caller(op, minds_gradients=False)

    def _refusals(self, aligned: Iterable[Aligned], addresses: Sequence[Expr]) -> list[Variant]:
        """A variant for each assumption, which refuses the launches that break it."""
        conditions = tuple(sympy.Not(equal(flag, ZERO)) for flag in self._flags)
        assumed = [*assumptions(self._outline, self._numbers, conditions)]
        assumed += [
            Assumption(
                divisible(addresses[item.slot], item.multiple),
                f"{self._names[item.slot]} is aligned to {item.multiple} bytes",
            )
            for item in aligned
            if item.multiple > 1
        ]
        return [Variant(sympy.Not(c), refusal=f"it assumes that {text}") for c, text in assumed]

    def _checker_for(self, aligned: Iterable[Aligned]) -> _native.Binding:
        variants = [*self._refusals(aligned, self._addresses), Variant(TRUE)]
        scalars = [*self._numbers, *self._flags, *self._addresses]
        return _native.Binding(self._op([], scalars, variants))

    def _op(
        self, inputs: Sequence[Port], scalars: Sequence[Expr], variants: Sequence[Variant]
    ) -> _native.Op:
        name, variables = self._outline.kernel.name, self._variables
        arguments = {port.name: {"tensor": i} for i, port in enumerate(inputs)}
        arguments |= {variables[symbol].name: {"scalar": i} for i, symbol in enumerate(scalars)}
        metadata = json.dumps({"arguments": arguments, "result": {"constant": "None"}})
        return writer.write(
            OpSpec(name, [self._arch], variables, scalars, inputs, [], variants, metadata)
        )

    def _input(self, slot: int, tensor: torch.Tensor, written: bool) -> Port:
        """Any sizes and strides will do, and the tensors may overlap as they may in C++."""
        name = self._names[slot]
        sizes, strides = (
            self._sizes(f"{name} {what}", tensor.dim()) for what in ("size", "stride")
        )
        return Port(name, tensor.dtype, sizes, strides, Access.Write if written else Access.Read)

    def _scalar(self, name: str, example: float) -> sympy.Symbol:
        kind = SymbolKind.FloatScalar if isinstance(example, float) else SymbolKind.IntScalar
        return self._add(Variable(name, kind, INT64_MIN, INT64_MAX))

    def _sizes(self, name: str, rank: int) -> Sizes:
        sizes = (Variable(f"{name} {dim}", SymbolKind.Size, 0, INT64_MAX) for dim in range(rank))
        return tuple(map(self._add, sizes))

    def _add(self, variable: Variable) -> sympy.Symbol:
        """Named after the variable, so that threads that compile at once make the same symbols."""
        is_integer = variable.kind != SymbolKind.FloatScalar
        symbol = sympy.Symbol(variable.name, real=True, integer=is_integer or None)
        self._variables[symbol] = variable
        return symbol
