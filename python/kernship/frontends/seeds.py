"""The launch that gives a run fresh seeds. It is the only one that takes the random state."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import sympy

from .._native import ParamKind
from ..ir.launches import Alternative, Built, Param
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import ONE, ZERO
from .requests import LaunchRequest

SEEDS_PER_LAUNCH = 256


@dataclass(frozen=True)
class SeedRequest:
    """Fills slot 0 with `SEEDS_PER_LAUNCH` seeds of int64. It implements `ir.launches.Request`.

    `batch` numbers such launches within a trace, so that no two look alike and get merged.
    """

    batch: int

    @property
    def name(self) -> str:
        return "kernship_seeds"

    def operands(self) -> dict[str, object]:
        return {"batch": self.batch}

    def computed_with(self, if_unsure: bool) -> list[object]:
        return []

    def build(self, domain: Domain, region: Region, arch: int) -> Callable[[], Built]:
        wait = self._as_triton().build(domain, region, arch)

        def finish() -> Built:
            built = wait()
            return replace(built, alternatives=tuple(map(_with_state, built.alternatives)))

        return finish

    def _as_triton(self) -> LaunchRequest:
        """The launch with the seeds' own address standing in for the state's."""
        from .seed_kernels import kernship_seeds
        from .triton.call import Constexpr, Role, TritonArgument, TritonCall
        from .triton.launch import TritonCase

        general = functools.partial(TritonArgument, specialise=False, align=False)
        arguments = (
            general("state", (0,), Role.POINTER, ZERO, "*i64", 0),
            general("seeds", (1,), Role.POINTER, ZERO, "*i64", 0),
            general("batch", (2,), Role.INT, sympy.Integer(self.batch), "i32"),
            TritonArgument("COUNT", (3,), Role.CONSTANT, Constexpr(SEEDS_PER_LAUNCH)),
        )
        call = TritonCall(Constexpr(kernship_seeds), arguments, (0, 1, 2, 3), (ONE, ONE, ONE))
        return LaunchRequest((TritonCase(call),))


def _with_state(launch: Alternative) -> Alternative:
    state = Param("state", ParamKind.RandomState, 8, None)
    return replace(launch, params=(state, *launch.params[1:]))
