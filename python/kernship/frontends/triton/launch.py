"""Adapts a Triton launch to the `Deferred` and `Case` protocols that all front ends share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from ...symbolic.domain import Domain, Region
from ...symbolic.functions import TRUE, Expr
from ..cases import Assumption, Pending, Slots
from . import alternatives, integer_uses
from .call import TritonCall


@dataclass(frozen=True)
class TritonCase:
    """A `Case` that is compiled, after tracing, into the specialisations of one Triton call."""

    call: TritonCall
    assumptions: tuple[Assumption, ...] = ()

    @property
    def name(self) -> str:
        return self.call.name

    def operands(self) -> dict[str, object]:
        return self.call.operands()

    def computed_with(self, if_unsure: bool) -> list[object]:
        names, passed = integer_uses.computed_with(self.call.kernel), self.operands()
        # A parameter may be a tuple, whose items have names such as "strides.0".
        return [value for key, value in passed.items() if key.partition(".")[0] in names]

    def obstacle(self, arch: int) -> None:
        """Triton compiles for every architecture."""

    def start(self, domain: Domain, region: Region, arch: int, aligned: bool) -> Iterable[Pending]:
        return alternatives.start(self.call, domain, region, arch, aligned)


@dataclass(frozen=True)
class TritonLaunch:
    """A launch with its tensors. An autotuned launch may have one of these for each config.

    The call is read when the launch happens, because the next config's hooks may change what the
    arguments and the grid function refer to.
    """

    call: TritonCall
    tensors: Sequence[torch.Tensor]  # by the call's slots
    condition: Expr = TRUE  # for a config, the calls that use it

    def case(self, slots: Slots) -> TritonCase:
        numbers = [slots.add(tensor) for tensor in self.tensors]
        arguments = tuple(
            argument if argument.slot is None else replace(argument, slot=numbers[argument.slot])
            for argument in self.call.arguments
        )
        return TritonCase(replace(self.call, arguments=arguments), (Assumption(self.condition),))
