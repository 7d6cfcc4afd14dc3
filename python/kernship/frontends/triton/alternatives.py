"""Chooses the specialisations of a launch that together serve every call in a region."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import sympy

from ..._native import SymbolKind
from ...errors import Error, root_cause
from ...support.archs import ARCHS
from ...symbolic.domain import Domain, Point, Region, is_condition
from ...symbolic.functions import ONE, TRUE, Expr, at_most, divisible, equal, free_symbols, product
from .. import Aligned, Alternative, Built, Failure
from . import binaries, internals
from .binaries import Compiled, Treatment
from .call import Argument, Constant, Role, TritonRequest
from .rounding import divides_alike

# Each value of a size-fed constexpr costs a set of compilations.
MAX_CONSTEXPR_VALUES = 32

type Values = Mapping[int, int | float]  # by index of argument


@dataclass(frozen=True)
class _Job:
    label: str
    guard: Region
    aligned: tuple[Aligned, ...]
    treatments: tuple[Treatment, ...]
    result: Future[Compiled]


def build(request: TritonRequest, domain: Domain, region: Region, arch: int) -> Callable[[], Built]:
    fixed, split, promoted = _sort_constexprs(request, domain, region)
    exprs = [request.arguments[index].value for index in split]
    cases = domain.cases(exprs, region, MAX_CONSTEXPR_VALUES) if split else [(TRUE, [])]
    if cases is None:
        raise Error(_too_many_values(request, split, domain, region))
    groups = []
    for case, values in cases:
        chosen = {**fixed, **dict(zip(split, values, strict=True))}
        planner = _Planner(request, domain, (*region, case), chosen, arch)
        guard = domain.simplified([sympy.And.make_args(case)], region)
        groups.append((guard, list(planner.jobs(guard))))

    def finish() -> Built:
        alternatives: list[Alternative] = []
        failures = []
        for guard, jobs in groups:
            outcomes = [_outcome(request, job, arch) for job in jobs]
            usable = [outcome for outcome in outcomes if isinstance(outcome, Alternative)]
            alternatives += _without_twins(usable)
            if promoted and usable:
                compiled = next(j.result.result() for j in jobs if not j.result.exception())
                known = {compiled.values[i]: request.arguments[i].value for i in promoted}
                if not divides_alike(compiled.operations, known, domain, (*region, guard)):
                    reason = "a division rounds negative run-time values differently"
                    raise Error(_too_many_values(request, promoted, domain, region, reason))
            earlier: list[Expr] = []
            for job, outcome in zip(jobs, outcomes, strict=True):
                if isinstance(outcome, Alternative):
                    earlier.append(sympy.Not(job.guard[-1]))
                elif promoted and not usable:
                    raise Error(_too_many_values(request, promoted, domain, region, outcome))
                else:
                    failures.append(Failure((*job.guard, *earlier), outcome))
        return Built(tuple(alternatives), tuple(failures))

    return finish


def _job_at(request: TritonRequest, domain: Domain, point: Point, arch: int) -> _Job:
    """The specialisation that an eager launch would use at one point."""
    integers = domain.integers()
    region = tuple(equal(symbol, sympy.Integer(point[symbol])) for symbol in integers)
    fixed, split, _ = _sort_constexprs(request, domain, region)
    values = {**fixed, **{i: domain.value(request.arguments[i].value, point) or 0 for i in split}}
    return next(_Planner(request, domain, region, values, arch).jobs(TRUE))


def compiled_at(request: TritonRequest, domain: Domain, point: Point, arch: int) -> Compiled:
    return _job_at(request, domain, point, arch).result.result()


def problem_at(request: TritonRequest, domain: Domain, point: Point, arch: int) -> str | None:
    """Why the launch could not run at one point, or None if it could."""
    outcome = _outcome(request, _job_at(request, domain, point, arch), arch)
    return outcome if isinstance(outcome, str) else None


def _sort_constexprs(
    request: TritonRequest, domain: Domain, region: Region
) -> tuple[Values, list[int], list[int]]:
    """Size-fed constexprs: never read, to split by value, and to pass at run time instead."""
    read = internals.names_read(request.kernel.value)
    unread: dict[int, int | float] = {}
    split, promoted = [], []
    for index, argument in enumerate(request.arguments):
        if argument.role is not Role.SIZED_CONSTANT:
            continue
        if argument.path and request.kernel.value.arg_names[argument.path[0]] not in read:
            unread[index] = 1
        elif not argument.path or domain.cases([argument.value], region, MAX_CONSTEXPR_VALUES):
            split.append(index)
        else:
            promoted.append(index)
    return unread, split, promoted


def _too_many_values(
    request: TritonRequest, indices: Sequence[int], domain: Domain, region: Region, reason: str = ""
) -> str:
    exprs = [request.arguments[index].value for index in indices]
    names = (request.arguments[index].name for index in indices)
    fed = ", ".join(f"{n} = {domain.text(expr)}" for n, expr in zip(names, exprs, strict=True))
    message = (
        f"{request.name} is compiled for {fed}, which takes over {MAX_CONSTEXPR_VALUES} values"
    )
    if reason:
        message += f", and they cannot be passed at run time instead ({reason})"
    for symbol in sorted(free_symbols(exprs), key=str):
        variable = domain.variables[symbol]
        works, fails = variable.low - 1, variable.high
        while fails - works > 1:
            middle = (works + fails) // 2
            few = domain.cases(exprs, (*region, at_most(symbol, middle)), MAX_CONSTEXPR_VALUES)
            works, fails = (works, middle) if few is None else (middle, fails)
        if works >= variable.low and variable.kind != SymbolKind.FloatScalar:
            return f"{message}. A range of {variable.low} to {works} for {variable.name} would work"
    return f"{message}. Narrow the ranges, or pass the value as an ordinary argument"


class _Planner:
    """Lists a launch's specialisations for fixed constexprs, fastest first."""

    def __init__(
        self, request: TritonRequest, domain: Domain, region: Region, values: Values, arch: int
    ) -> None:
        self.request, self.domain, self.region = request, domain, region
        self.values, self.arch = values, arch
        numbered = [*enumerate(request.arguments)]
        integers = [(i, a) for i, a in numbered if a.role is Role.INT]
        self.ones = {
            i
            for i, a in integers
            if a.specialise and not a.type and domain.equal(a.value, ONE, region)
        }
        fits = {i: _fits_32_bits(a.value) for i, a in integers if not a.type}
        self.narrow_if = {i: fit for i, fit in fits.items() if not domain.proves(fit, region)}
        # That an integer, or a pointer's offset, is a multiple of 16.
        facts = {
            i: divisible(a.value, 16)
            for i, a in numbered
            if a.role in (Role.INT, Role.POINTER) and a.align
        }
        self.facts = {i: fact for i, fact in facts.items() if domain.possible(*region, fact)}

    def _implied(self, *premises: Expr) -> frozenset[int]:
        given = (*self.region, *premises)
        return frozenset(i for i, fact in self.facts.items() if self.domain.proves(fact, given))

    def _fact_sets(self) -> dict[frozenset[int], str]:
        """All facts; those that survive one odd size, for each size; and the proved ones."""
        symbols = sorted(free_symbols(self.facts.values()), key=str)
        sets = {frozenset(self.facts): "specialised"}
        for odd in symbols if len(symbols) > 1 else ():
            others = [divisible(symbol, 16) for symbol in symbols if symbol != odd]
            premises = [p for p in others if self.domain.possible(*self.region, p)]
            sets.setdefault(self._implied(*premises), f"any {self.domain.variables[odd].name}")
        sets[self._implied()] = "aligned"
        return dict(sorted(sets.items(), key=lambda item: -len(item[0])))

    def jobs(self, case: Expr) -> Iterator[_Job]:
        proved = self._implied()
        arguments = self.request.arguments
        general = frozenset(i for i in proved if arguments[i].role is Role.INT)
        levels = self._fact_sets()
        levels.setdefault(general, "general")
        for wide in (False, True) if self.narrow_if else (False,):
            for facts, label in levels.items():
                if wide and facts not in (proved, general):
                    continue
                needs = [self.facts[i] for i in sorted(facts - proved)]
                needs += () if wide else self.narrow_if.values()
                if not self.domain.possible(*self.region, *needs):
                    continue
                guard = self.domain.simplified([needs], self.region)
                treatments = tuple(
                    self._treat(i, a, i in facts, wide) for i, a in enumerate(arguments)
                )
                aligned = tuple(
                    Aligned(a.slot, a.value, 16)
                    for i, a in enumerate(arguments)
                    if a.role is Role.DESCRIPTOR or (a.role is Role.POINTER and i in facts)
                )
                result = binaries.submit(self.request, treatments, self.arch)
                name = f"{label}, 64-bit" if wide else label
                yield _Job(name, (case, guard), aligned, treatments, result)

    def _treat(self, index: int, argument: Argument, multiple: bool, wide: bool) -> Treatment:
        if argument.role is Role.CONSTANT:
            return Treatment("constexpr", argument.value)
        if index in self.values:
            value = self.values[index]
            return Treatment(
                "constexpr", Constant(bool(value) if is_condition(argument.value) else value)
            )
        if argument.role is Role.SIZED_CONSTANT:
            if is_condition(argument.value):
                return Treatment("u1")
            return Treatment("fp32" if self.domain.is_float(argument.value) else "i64")
        if index in self.ones:
            return Treatment("constexpr", Constant(1))
        width = "i64" if wide and index in self.narrow_if else "i32"
        return Treatment(argument.type or width, None, multiple)


def _fits_32_bits(value: Expr) -> Expr:
    return sympy.And(at_most(-(2**31), value), at_most(value, 2**31 - 1))


def _outcome(request: TritonRequest, job: _Job, arch: int) -> Alternative | str:
    """The compiled alternative, or why there is none."""
    try:
        compiled = job.result.result()
    except Error:
        raise
    except OSError as error:
        # A full disk says nothing about the kernel, and the op would keep the gap for good.
        raise Error(f"Triton cannot use its files to compile {request.name}: {error}") from error
    except Exception as error:
        return f"it does not compile for sm_{arch}: {_diagnostic(error)}"
    metadata = compiled.metadata
    if metadata.shared > ARCHS[arch].shared_bytes:
        return (
            f"it needs {metadata.shared} bytes of shared memory, "
            f"and sm_{arch} has {ARCHS[arch].shared_bytes}"
        )
    if (getattr(metadata, "tmem_size", 0) or 0) > 512:
        return f"it needs {metadata.tmem_size} columns of tensor memory, and sm_{arch} has 512"
    grid = (request.grid[0] * metadata.num_ctas, *request.grid[1:])
    layout = binaries.parameters(request, job.treatments, metadata)
    return Alternative(
        label=job.label,
        guard=job.guard,
        aligned=job.aligned,
        binary=compiled.binary,
        grid=grid,
        block=(sympy.Integer(32 * metadata.num_warps), ONE, ONE),
        cluster=(sympy.Integer(metadata.num_ctas), ONE, ONE),
        shared_bytes=sympy.Integer(metadata.shared),
        scratch_bytes=metadata.global_scratch_size * product(grid),
        cooperative=bool(metadata.launch_cooperative_grid),
        pdl=bool(metadata.launch_pdl),
        params=tuple(param for _, param in layout),
        written=frozenset(request.arguments[i].slot for i in compiled.written) - {-1},
    )


def _diagnostic(error: BaseException) -> str:
    error = root_cause(error)
    text = getattr(error, "error_message", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:400]


def _without_twins(alternatives: Sequence[Alternative]) -> list[Alternative]:
    """Drop an alternative whose assumptions bought nothing over the one after it."""
    kept: list[Alternative] = []
    for later in alternatives:
        while kept and _is_twin(kept[-1], later):
            kept.pop()
        kept.append(later)
    return kept


def _is_twin(earlier: Alternative, later: Alternative) -> bool:
    weaker = set(later.aligned) <= set(earlier.aligned) and later.guard[-1] in (
        TRUE,
        earlier.guard[-1],
    )
    same = dataclasses.replace(earlier, label=later.label, guard=later.guard, aligned=later.aligned)
    return weaker and same == later
