"""The request that a trace keeps for one launch, in whichever language."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import sympy

from .. import _native
from ..errors import Error, GuardError, UnsupportedError, located
from ..ir.launches import Alternative, Built, Failure, Pointer, TensorMap, joined
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import TRUE, Expr
from .cases import Assumption, Case, Deferred, Pending, Slots
from .launches import Argument, Launch, Struct, Tiles
from .packing import TMA_ALIGNMENT, pack
from .recorder import condition_of


@dataclass(frozen=True)
class LaunchRequest:
    """One launch in a trace, as a list of cases of which the first that applies runs.

    It implements `ir.launches.Request` for every front end.
    """

    cases: tuple[Case, ...]
    aligned: bool = False  # each tensor's buffer is known to start at a multiple of 16 bytes

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """A request is a key for each launch that repeats it, and has many parts to hash."""
        return hash((self.cases, self.aligned))

    @functools.cached_property
    def on_aligned_buffers(self) -> "LaunchRequest":
        return dataclasses.replace(self, aligned=True)

    @classmethod
    def of(cls, given: Sequence[Launch | Deferred], slots: Slots) -> "LaunchRequest":
        cases = (_packed(c, slots) if isinstance(c, Launch) else c.case(slots) for c in given)
        return cls(tuple(cases))

    @property
    def name(self) -> str:
        return self.cases[0].name

    def operands(self) -> dict[str, object]:
        passed: dict[str, object] = {}
        for index, case in enumerate(self.cases):
            own = case.operands() | {"what it assumes": sympy.And(*_conditions(case))}
            passed |= {f"{key} in case {index}" if index else key: v for key, v in own.items()}
        return passed

    def computed_with(self, if_unsure: bool) -> list[object]:
        return [value for case in self.cases for value in case.computed_with(if_unsure)]

    def build(self, domain: Domain, region: Region, arch: int) -> Callable[[], Built]:
        """Start compiling for every call in `region`, and return a function that waits for it."""
        usable = [case for case in self.cases if case.obstacle(arch) is None]
        if not usable:
            failure = Failure((), self.cases[-1].obstacle(arch) or "", UnsupportedError)
            return lambda: Built((), (failure,))
        started = [
            (assumed, [*case.start(domain, (*region, *assumed), arch, self.aligned)])
            for case in usable
            if domain.possible(*region, *(assumed := _conditions(case)))
        ]

        def finish() -> Built:
            outcomes = [*_outcomes(started, domain, region), *_unmet(usable)]
            return Built(
                tuple(item for item in outcomes if isinstance(item, Alternative)),
                tuple(item for item in outcomes if isinstance(item, Failure)),
                joined(pending.files for _, group in started for pending in group),
            )

        return finish


def _conditions(case: Case) -> Region:
    """The conditions that a case assumes, without those that are trivially true."""
    return tuple(holds for holds, _ in case.assumptions if holds is not TRUE)


def _outcomes(
    started: Sequence[tuple[Region, Sequence[Pending]]], domain: Domain, region: Region
) -> Iterator[Alternative | Failure]:
    """Each case's alternatives and failures, narrowed to calls that can get as far as that case.

    Calls that an earlier case is sure to take are left out, so a case's limits and compiler errors
    are not held against calls that never reach it.
    """
    taken: list[Expr] = []  # for each earlier case, the calls that it takes at any alignment
    for assumed, group in started:
        overlapping = [calls for calls in taken if domain.possible(*region, *assumed, calls)]
        sure = []
        for pending in group:
            where = (*map(sympy.Not, overlapping), *assumed, *pending.region)
            if not domain.possible(*region, *where):
                continue
            guard = domain.simplified([where], region)
            for outcome in pending.result():
                if isinstance(outcome, Failure):
                    yield dataclasses.replace(outcome, region=(guard, *outcome.region))
                    continue
                yield dataclasses.replace(outcome, guard=(guard, *outcome.guard))
                if not outcome.aligned:
                    sure.append(sympy.And(guard, *outcome.guard))
        taken.append(sympy.Or(*sure))


def _unmet(cases: Sequence[Case]) -> Iterator[Failure]:
    """Failures for the calls that no case applies to.

    Each message quotes an assumption of the last case, which is the most general.
    """
    *earlier, last = cases
    passed_by = [sympy.Not(sympy.And(*_conditions(case))) for case in earlier]
    for holds, wording in last.assumptions:
        if wording and holds is not TRUE:
            yield Failure((*passed_by, sympy.Not(holds)), f"it assumes that {wording}", GuardError)


def tma_wording(name: str) -> str:
    """The `Assumption.wording` for TMA's requirement on the strides of argument `name`."""
    return f"the strides of {name} are multiples of {TMA_ALIGNMENT} bytes, as TMA needs"


@dataclass(frozen=True)
class _CompiledCase:
    """The `Case` for a `Launch`, whose kernel was already compiled during the trace."""

    alternative: Alternative
    assumptions: tuple[Assumption, ...]

    @property
    def name(self) -> str:
        return self.alternative.label

    def operands(self) -> dict[str, object]:
        launch = self.alternative
        passed: dict[str, object] = {
            "the binary": _native.digest(launch.binary.cubin),
            "the grid": launch.grid,
            "the block": launch.block,
            "the cluster": launch.cluster,
            "the shared memory": launch.shared_bytes,
        }
        for index, param in enumerate(launch.params):
            value = param.value
            if isinstance(value, TensorMap):
                value = (value.base.offset, *value.sizes, *value.strides, *value.box)
            elif isinstance(value, Pointer):
                value = value.offset
            passed[f"parameter {index} ({param.name})"] = value
        return passed

    def computed_with(self, if_unsure: bool) -> list[object]:
        """These languages take the strides from the tensors themselves."""
        return []

    def obstacle(self, arch: int) -> str | None:
        return (
            None if arch == self.alternative.binary.arch else f"it was not compiled for sm_{arch}"
        )

    def start(self, domain: Domain, region: Region, arch: int, aligned: bool) -> Iterable[Pending]:
        return [Pending((), lambda: [self.alternative])]


def _packed(launch: Launch, slots: Slots) -> _CompiledCase:
    """Turn a `Launch` into a case, adding what CUDA and TMA require to its own assumptions."""
    try:
        alternative = pack(launch, slots)
    except Error as error:
        raise located(error) from None
    stated = [
        *launch.assume,
        (math.prod(launch.block) <= 1024, "a block has at most 1024 threads, as CUDA needs"),
        *(
            (stride % TMA_ALIGNMENT == 0, tma_wording(name))
            for name, argument in launch.arguments
            for tiles in _tiles_in(argument)
            for stride in tiles.strides
        ),
    ]
    assumed = (Assumption(condition_of(slots.recorder, holds), text) for holds, text in stated)
    open_ones = dict.fromkeys(item for item in assumed if item.holds is not TRUE)
    return _CompiledCase(alternative, tuple(open_ones))


def _tiles_in(argument: Argument) -> list[Tiles]:
    members = argument.members.values() if isinstance(argument, Struct) else [argument]
    return [member for member in members if isinstance(member, Tiles)]
