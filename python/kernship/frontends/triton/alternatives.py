"""Chooses the specialisations of a launch that together serve every call in a region.

Triton specialises a kernel on its arguments: which are multiples of 16, which equal 1, and which
need 64 bits. An op cannot compile when it runs, so it holds several specialisations, each with a
guard that says when it applies.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import sympy

from ..._native import SymbolKind
from ...errors import Error, FileError, UnsupportedError, root_cause
from ...ir.launches import Alternative, Failure
from ...support import interrupts
from ...support.archs import ARCHS
from ...symbolic.domain import Domain, Point, Region, is_condition
from ...symbolic.functions import ONE, TRUE, Expr, at_most, divisible, equal, free_symbols, product
from ..cases import Pending
from ..launches import Launch
from ..packing import pack
from . import binaries, internals
from .binaries import TritonBinary
from .call import Constexpr, Role, TritonArgument, TritonCall
from .parameters import Treatment, parameters
from .rounding import divides_alike
from .stores import sole_stores
from .wrapping import mixes_wider_bits

# Each value of a constexpr that depends on a size costs a set of compilations.
MAX_CONSTEXPR_VALUES = 32

type ConstexprValues = Mapping[int, int | float]  # by index of argument


@dataclass(frozen=True)
class _Job:
    """One specialisation that is being compiled, with the condition on sizes that it needs."""

    label: str
    guard: Expr
    treatments: tuple[Treatment, ...]
    result: Future[TritonBinary]


def start(
    call: TritonCall, domain: Domain, region: Region, arch: int, aligned: bool
) -> Iterator[Pending]:
    """Start compiling a group of specialisations for each set of values of the constexprs."""
    fixed, split, promoted = _sort_constexprs(call, domain, region)
    exprs = [call.arguments[index].value for index in split]
    cases = domain.cases(exprs, region, MAX_CONSTEXPR_VALUES) if split else [(TRUE, [])]
    if cases is None:
        raise UnsupportedError(_too_many_values(call, split, domain, region))

    def finish(case: Expr, planner: _Planner, jobs: Sequence[_Job]) -> list[Alternative | Failure]:
        outcomes = [_outcome(call, job, arch) for job in jobs]
        if aligned and any(isinstance(outcome, str) for outcome in outcomes):
            # Code for any alignment has no asynchronous copies, and so may need less shared memory.
            jobs = [*planner.jobs()]
            outcomes = [_outcome(call, job, arch) for job in jobs]
        usable = [outcome for outcome in outcomes if isinstance(outcome, Alternative)]
        if promoted and usable:
            compiled = next(j.result.result() for j in jobs if not j.result.exception())
            known = {compiled.values[i]: call.arguments[i].value for i in promoted}
            if not divides_alike(compiled.operations, known, domain, (*region, case)):
                reason = "a division rounds negative run-time values differently"
                raise UnsupportedError(_too_many_values(call, promoted, domain, region, reason))
            if mixes_wider_bits(compiled.operations, known):
                reason = "a product of loaded integers would no longer wrap around"
                raise UnsupportedError(_too_many_values(call, promoted, domain, region, reason))
        failures, earlier = [], list[Expr]()
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, Alternative):
                earlier.append(sympy.Not(job.guard))
            elif promoted and not usable:
                raise UnsupportedError(_too_many_values(call, promoted, domain, region, outcome))
            else:
                failures.append(Failure((job.guard, *earlier), outcome))
        return [*_without_twins(usable), *failures]

    for case, values in cases:
        chosen = {**fixed, **dict(zip(split, values, strict=True))}
        planner = _Planner(call, domain, (*region, case), chosen, arch)
        result = functools.partial(finish, case, planner, [*planner.jobs(aligned)])
        yield Pending(tuple(sympy.And.make_args(case)), result)


def _job_at(call: TritonCall, domain: Domain, point: Point, arch: int) -> _Job:
    """The specialisation that an eager launch would use at one point."""
    integers = domain.integers()
    region = tuple(equal(symbol, sympy.Integer(point[symbol])) for symbol in integers)
    fixed, split, _ = _sort_constexprs(call, domain, region)
    values = {**fixed, **{i: domain.value(call.arguments[i].value, point) or 0 for i in split}}
    return next(_Planner(call, domain, region, values, arch).jobs())


def compiled_at(call: TritonCall, domain: Domain, point: Point, arch: int) -> TritonBinary:
    """The binary that an eager launch would use at one point."""
    return interrupts.finished(_job_at(call, domain, point, arch).result).result()


def problem_at(call: TritonCall, domain: Domain, point: Point, arch: int) -> str | None:
    """Why the launch could not run at one point, or None if it could."""
    outcome = _outcome(call, _job_at(call, domain, point, arch), arch)
    return outcome if isinstance(outcome, str) else None


def _sort_constexprs(
    call: TritonCall, domain: Domain, region: Region
) -> tuple[ConstexprValues, list[int], list[int]]:
    """Sort the constexprs that depend on sizes into three groups, by argument index.

    The kernel never reads the first group, so each gets the value 1. The second group is compiled
    once for each value. The third has too many values for that, and is "promoted": passed as
    ordinary run-time arguments.
    """
    read = internals.names_read(call.kernel.value)
    unread: dict[int, int | float] = {}
    split, promoted = [], []
    for index, argument in enumerate(call.arguments):
        if argument.role is not Role.SIZED_CONSTANT:
            continue
        if argument.path and call.kernel.value.arg_names[argument.path[0]] not in read:
            unread[index] = 1
        elif not argument.path or domain.cases([argument.value], region, MAX_CONSTEXPR_VALUES):
            split.append(index)
        else:
            promoted.append(index)
    return unread, split, promoted


def _too_many_values(
    call: TritonCall, indices: Sequence[int], domain: Domain, region: Region, reason: str = ""
) -> str:
    """The message for constexprs with too many values. It suggests a range, if one would work."""
    exprs = [call.arguments[index].value for index in indices]
    names = (call.arguments[index].name for index in indices)
    fed = ", ".join(f"{n} = {domain.text(expr)}" for n, expr in zip(names, exprs, strict=True))
    message = f"{call.name} is compiled for {fed}, which takes over {MAX_CONSTEXPR_VALUES} values"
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
    """Lists a launch's specialisations for fixed values of its constexprs, fastest first.

    A "fact" is that one argument is a multiple of 16. Each specialisation assumes a set of facts,
    given as argument indices.
    """

    def __init__(
        self,
        call: TritonCall,
        domain: Domain,
        region: Region,
        values: ConstexprValues,
        arch: int,
    ) -> None:
        self.call, self.domain, self.region = call, domain, region
        self.values, self.arch = values, arch
        numbered = [*enumerate(call.arguments)]
        integers = [(i, a) for i, a in numbered if a.role is Role.INT]
        self.ones = {
            i
            for i, a in integers
            if a.specialise and not a.type and domain.equal(a.value, ONE, region)
        }
        fits = {i: _fits_32_bits(a.value) for i, a in integers if not a.type}
        self.narrow_if = {i: fit for i, fit in fits.items() if not domain.proves(fit, region)}
        # By argument, the condition that an integer, or a pointer's offset, is a multiple of 16.
        facts = {
            i: divisible(a.value, 16)
            for i, a in numbered
            if a.role in (Role.INT, Role.POINTER) and a.align
        }
        self.facts = {i: fact for i, fact in facts.items() if domain.possible(*region, fact)}

    def _implied(self, *premises: Expr) -> frozenset[int]:
        """The facts that provably hold in the region, given `premises`."""
        given = (*self.region, *premises)
        return frozenset(i for i, fact in self.facts.items() if self.domain.proves(fact, given))

    def _fact_sets(self) -> dict[frozenset[int], str]:
        """The sets of facts to compile for, largest first, each with its label.

        They are: all facts; for each size, the facts that hold if only the other sizes are
        multiples of 16; and the facts that hold throughout the region.
        """
        symbols = sorted(free_symbols(self.facts.values()), key=str)
        sets = {frozenset(self.facts): "specialised"}
        for odd in symbols if len(symbols) > 1 else ():
            others = [divisible(symbol, 16) for symbol in symbols if symbol != odd]
            premises = [p for p in others if self.domain.possible(*self.region, p)]
            sets.setdefault(self._implied(*premises), f"any {self.domain.variables[odd].name}")
        sets[self._implied()] = "aligned"
        return dict(sorted(sets.items(), key=lambda item: -len(item[0])))

    def jobs(self, aligned: bool = False) -> Iterator[_Job]:
        """Start compiling each specialisation. Those with 64-bit integers come last.

        With `aligned`, leave out those that only a misaligned buffer would need.
        """
        proved = self._implied()
        arguments = self.call.arguments
        general = frozenset(i for i in proved if aligned or arguments[i].role is Role.INT)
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
                result = binaries.submit(self.call, treatments, self.arch)
                name = f"{label}, 64-bit" if wide else label
                yield _Job(name, guard, treatments, result)

    def _treat(self, index: int, argument: TritonArgument, multiple: bool, wide: bool) -> Treatment:
        """What to tell the compiler about one argument.

        `multiple` says that it is a multiple of 16. `wide` selects 64 bits for integers that may
        not fit 32.
        """
        if argument.role is Role.CONSTANT:
            return Treatment("constexpr", argument.value)
        if index in self.values:
            value = self.values[index]
            return Treatment(
                "constexpr", Constexpr(bool(value) if is_condition(argument.value) else value)
            )
        if argument.role is Role.SIZED_CONSTANT:
            if is_condition(argument.value):
                return Treatment("u1")
            if not self.domain.is_float(argument.value):
                return Treatment("i64")
            # A constexpr takes the precision of the tensor that it is combined with.
            has_doubles = any("fp64" in other.type for other in self.call.arguments)
            return Treatment("fp64" if has_doubles else "fp32")
        if index in self.ones:
            return Treatment("constexpr", Constexpr(1))
        width = "i64" if wide and index in self.narrow_if else "i32"
        return Treatment(argument.type or width, None, multiple)


def _fits_32_bits(value: Expr) -> Expr:
    return sympy.And(at_most(-(2**31), value), at_most(value, 2**31 - 1))


def _outcome(call: TritonCall, job: _Job, arch: int) -> Alternative | str:
    """The compiled alternative, or why there is none."""
    try:
        compiled = interrupts.finished(job.result).result()
    except Error:
        raise
    except OSError as error:
        # A full disk says nothing about the kernel. If it counted as a failure to compile, the op
        # would refuse these calls for good.
        raise FileError(f"Triton cannot use its files to compile {call.name}: {error}") from error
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
    grid = (call.grid[0] * metadata.num_ctas, *call.grid[1:])
    layout = parameters(call, job.treatments, metadata, compiled.written)
    launch = Launch(
        compiled.kernel,
        [(passed.name, passed.value) for passed in layout],
        grid,
        block=[32 * metadata.num_warps],
        cluster=[metadata.num_ctas],
        shared_bytes=metadata.shared,
        cooperative=bool(metadata.launch_cooperative_grid),
        pdl=bool(metadata.launch_pdl),
    )
    scratch_bytes = metadata.global_scratch_size * product(grid)
    packed = pack(launch, label=job.label, guard=(job.guard,), scratch_bytes=scratch_bytes)
    return dataclasses.replace(packed, sole_stores=functools.partial(sole_stores, call, compiled))


def _diagnostic(error: BaseException) -> str:
    """A compiler error's root cause, on one line of limited length."""
    error = root_cause(error)
    text = getattr(error, "error_message", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:400]


def _without_twins(alternatives: Sequence[Alternative]) -> list[Alternative]:
    """Drop each alternative that is the same launch as the next, which assumes no more."""
    kept: list[Alternative] = []
    for later in alternatives:
        while kept and _is_twin(kept[-1], later):
            kept.pop()
        kept.append(later)
    return kept


def _is_twin(earlier: Alternative, later: Alternative) -> bool:
    """Whether `later` makes the same launch as `earlier`, and accepts all of its calls."""
    weaker = set(later.aligned) <= set(earlier.aligned) and later.guard[-1] in (
        TRUE,
        earlier.guard[-1],
    )
    same = dataclasses.replace(earlier, label=later.label, guard=later.guard, aligned=later.aligned)
    return weaker and same == later
