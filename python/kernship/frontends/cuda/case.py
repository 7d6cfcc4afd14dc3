"""A captured launch: its cases, with tensors replaced by slots and sizes by expressions."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch

from ...errors import Error
from ...symbolic.domain import Domain, Region, is_condition
from ...symbolic.functions import FALSE, TRUE, Expr, Sizes
from .. import Alternative, Built, Choice, Failure, Pointer, Recorder, condition_of, joined
from . import binaries
from .launch import Launch, Outline, number_names
from .packing import pack

# Each value of a size-fed template argument costs a compilation.
MAX_TEMPLATE_VALUES = 32


@dataclass(frozen=True)
class Case:
    outline: Outline
    template: tuple[str | Expr, ...]
    numbers: Sizes
    pointers: tuple[Pointer, ...]
    assumptions: tuple[tuple[Expr, str], ...]


@dataclass(frozen=True)
class _Instance:
    case: Case
    label: str
    guard: Region
    job: binaries.Job


def record(recorder: Recorder, launches: Sequence[Launch]) -> None:
    cases, tensors = [], list[torch.Tensor]()
    for launch in launches:
        pointers = []
        for tensor in launch.tensors:
            pointers.append(Pointer(len(tensors), recorder.offset(tensor)))
            tensors.append(tensor)
        template = tuple(a if isinstance(a, str) else recorder.expr(a) for a in launch.template)
        for argument in template:
            if not isinstance(argument, str):
                recorder.compiled_in(argument)
        assumptions = tuple((condition_of(recorder, c), text) for c, text in launch.assumptions)
        numbers = tuple(map(recorder.expr, launch.numbers))
        cases.append(Case(launch.outline, template, numbers, tuple(pointers), assumptions))
    recorder.launch([Choice(TRUE, CudaRequest(tuple(cases)), tensors)])


@dataclass(frozen=True)
class CudaRequest:
    cases: tuple[Case, ...]  # the first whose assumptions hold runs

    @property
    def name(self) -> str:
        return self.cases[0].outline.kernel.name

    def operands(self) -> dict[str, object]:
        passed: dict[str, object] = {}
        for index, case in enumerate(self.cases):
            outline = case.outline
            own: dict[str, object] = {
                "the kernel": outline.kernel.fingerprint(),
                "the form": repr(outline[1:]),
                **dict(zip(number_names(outline), case.numbers, strict=True)),
                **{f"template argument {i}": _value(a) for i, a in enumerate(case.template)},
                **{f"assumption {i}": holds for i, (holds, _) in enumerate(case.assumptions)},
            }
            passed |= {f"{key} in case {index}" if index else key: v for key, v in own.items()}
        return passed

    def build(self, domain: Domain, region: Region, arch: int) -> Callable[[], Built]:
        instances = [i for case in self.cases for i in _instances(case, domain, region, arch)]

        def finish() -> Built:
            alternatives, failures = list[Alternative](), list[Failure]()
            left: list[Expr] = []  # holds for the calls that may get past the alternatives so far
            for instance in instances:
                if not domain.possible(*region, *left, *instance.guard):
                    continue
                case = instance.case
                try:
                    launch = pack(case.outline, instance.job.result(), case.numbers, case.pointers)
                except binaries.Uncompilable as error:
                    failures.append(Failure((*left, *instance.guard), str(error)))
                    continue
                # With `left`, its limits are not held against calls that never reach it.
                guard = domain.simplified([(*left, *instance.guard)], region)
                launch = dataclasses.replace(launch, label=instance.label, guard=(guard,))
                alternatives.append(_settled(launch, case.outline.kernel.name, domain))
                if not launch.aligned:
                    left.append(sympy.Not(sympy.And(*instance.guard)))
            unserved = [sympy.Not(sympy.And(*instance.guard)) for instance in instances]
            failures += self._unmet(unserved, arch)
            return Built(
                tuple(alternatives), tuple(failures), joined(i.job.files for i in instances)
            )

        return finish

    def _unmet(self, unserved: Sequence[Expr], arch: int) -> list[Failure]:
        """Where no case applies, in the words of the most general one."""
        fitting = [case for case in self.cases if case.outline.kernel.program.target(arch)]
        if not fitting:
            return [Failure((), self.cases[-1].outline.kernel.program.why_not(arch))]
        return [
            Failure((*unserved, sympy.Not(holds)), f"it assumes that {wording}")
            for holds, wording in fitting[-1].assumptions
        ]


def _value(argument: str | Expr) -> object:
    """So that a size and the text that it becomes in a rerun compare equal."""
    if not isinstance(argument, str):
        return argument
    return (
        int(argument)
        if argument.lstrip("-").isdigit()
        else {"true": TRUE, "false": FALSE}.get(argument, argument)
    )


def _instances(case: Case, domain: Domain, region: Region, arch: int) -> Iterator[_Instance]:
    """One for each set of values that the template's arguments take."""
    program = case.outline.kernel.program
    assumed = [holds for holds, _ in case.assumptions]
    if program.target(arch) is None or not domain.possible(*region, *assumed):
        return
    fed = [argument for argument in case.template if not isinstance(argument, str)]
    splits = domain.cases(fed, (*region, *assumed), MAX_TEMPLATE_VALUES) if fed else [(TRUE, [])]
    if splits is None:
        raise Error(
            f"{program.name} is compiled for {', '.join(map(domain.text, fed))}, which takes over "
            f"{MAX_TEMPLATE_VALUES} values. Round it, narrow the ranges, or pass it as an argument"
        )
    for split, values in splits:
        remaining = iter(values)
        template = [a if isinstance(a, str) else _text(a, next(remaining)) for a in case.template]
        guard = domain.simplified([(*assumed, *sympy.And.make_args(split))], region)
        label = f"{program.name}<{', '.join(template)}>" if template else program.entry
        yield _Instance(case, label, (guard,), binaries.submit(program, template, arch))


def _text(expr: Expr, value: int | float) -> str:
    return str(bool(value)).lower() if is_condition(expr) else str(value)


def _settled(launch: Alternative, name: str, domain: Domain) -> Alternative:
    """Limits on floats are settled here if the value is known, and else left to run time."""
    limits = []
    for limit in launch.limits:
        if not limit.on_floats or limit.beyond.free_symbols:
            limits.append(limit)
        elif domain.value(limit.beyond, {}):
            raise Error(f"{name}: {limit.reason}")
    return dataclasses.replace(launch, limits=tuple(limits))
