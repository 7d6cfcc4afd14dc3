"""Adapts a `ks.cuda` launch to the `Deferred` and `Case` protocols that all front ends share."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import sympy

from ...errors import ArgumentError, UnsupportedError
from ...ir.launches import Alternative, Failure, Pointer
from ...symbolic.domain import Domain, Region, is_condition
from ...symbolic.functions import FALSE, TRUE, Expr, Sizes
from ..cases import Assumption, Pending, Slots
from ..recorder import condition_of
from . import binaries
from .launch import CudaLaunch, Outline, number_names
from .packing import alternative_of, assumptions

# Each value of a template argument that depends on a size costs a compilation.
MAX_TEMPLATE_VALUES = 32


@dataclass(frozen=True)
class TracedLaunch:
    """A launch that the traced code made."""

    launch: CudaLaunch

    def case(self, slots: Slots) -> "CudaCase":
        launch, recorder = self.launch, slots.recorder
        template = tuple(a if isinstance(a, str) else recorder.expr(a) for a in launch.template)
        for argument in template:
            if not isinstance(argument, str):
                recorder.compiled_in(argument)
        numbers = tuple(map(recorder.expr, launch.numbers))
        conditions = tuple(condition_of(recorder, condition) for condition in launch.conditions)
        assumed = tuple(assumptions(launch.outline, numbers, conditions))
        pointers = tuple(map(slots.pointer, launch.tensors))
        return CudaCase(launch.outline, template, numbers, pointers, assumed)


@dataclass(frozen=True)
class CudaCase:
    """A traced launch, with tensors replaced by slots and numbers by expressions."""

    outline: Outline
    template: tuple[str | Expr, ...]  # C++ text, or an expression that depends on a size
    numbers: Sizes
    pointers: tuple[Pointer, ...]
    assumptions: tuple[Assumption, ...]

    @property
    def name(self) -> str:
        return self.outline.kernel.name

    def operands(self) -> dict[str, object]:
        return {
            "the kernel": self.outline.kernel.fingerprint(),
            "the form": repr(self.outline[1:]),
            **dict(zip(number_names(self.outline), self.numbers, strict=True)),
            **{f"template argument {i}": _value(a) for i, a in enumerate(self.template)},
        }

    def computed_with(self, if_unsure: bool) -> list[object]:
        return [*self.operands().values()] if if_unsure else []

    def obstacle(self, arch: int) -> str | None:
        return self.outline.kernel.program.obstacle(arch)

    def start(self, domain: Domain, region: Region, arch: int, aligned: bool) -> Iterator[Pending]:
        """Start compiling an instance for each set of values of the template's arguments."""
        program = self.outline.kernel.program
        fed = [argument for argument in self.template if not isinstance(argument, str)]
        splits = domain.cases(fed, region, MAX_TEMPLATE_VALUES) if fed else [(TRUE, [])]
        if splits is None:
            raise UnsupportedError(
                f"{program.name} is compiled for {', '.join(map(domain.text, fed))}, which takes "
                f"over {MAX_TEMPLATE_VALUES} values. Round it, narrow the ranges, or pass it as an "
                "argument"
            )
        for split, values in splits:
            left = iter(values)
            template = [a if isinstance(a, str) else _text(a, next(left)) for a in self.template]
            label = f"{program.name}<{', '.join(template)}>" if template else program.entry
            job = binaries.submit(program, template, arch)
            finish = functools.partial(self._finish, job, label, domain)
            yield Pending(tuple(sympy.And.make_args(split)), finish, job.files)

    def _finish(
        self, job: binaries.CompileJob, label: str, domain: Domain
    ) -> list[Alternative | Failure]:
        try:
            compiled = job.result()
        except binaries.Uncompilable as error:
            return [Failure((), str(error))]
        alternative = alternative_of(self.outline, compiled, self.numbers, self.pointers, label)
        return [_check_constant_limits(alternative, self.name, domain)]


def _value(argument: str | Expr) -> object:
    """A template argument in a form that compares equal between a trace and its rerun.

    A symbolic argument of the trace is C++ text in the rerun, which uses plain integers.
    """
    if not isinstance(argument, str):
        return argument
    return (
        int(argument)
        if argument.lstrip("-").isdigit()
        else {"true": TRUE, "false": FALSE}.get(argument, argument)
    )


def _text(expr: Expr, value: int | float) -> str:
    """The C++ text for one value of a symbolic template argument."""
    return str(bool(value)).lower() if is_condition(expr) else str(value)


def _check_constant_limits(launch: Alternative, name: str, domain: Domain) -> Alternative:
    """Check the limits on floats whose values are known, and leave the rest to run time."""
    limits = []
    for limit in launch.limits:
        if not limit.on_floats or limit.beyond.free_symbols:
            limits.append(limit)
        elif domain.value(limit.beyond, {}):
            raise ArgumentError(f"{name}: {limit.reason}")
    return dataclasses.replace(launch, limits=tuple(limits))
