"""Lowers one run of ordinary operators to launches, generating code once for equal runs."""

import contextvars
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import Error, root_cause, summary
from ..ir.events import Buffer, Copy, LaunchEvent, View
from ..ir.products import ProductEvent
from ..support import interrupts
from ..support.patching import Patches
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import Expr
from .inductor import codegen, graph, kernels, tuning
from .inductor.graph import ValueLoweringError
from .inductor.shapes import Shapes
from .inductor.wrapper import HostCode, NoKernelError
from .primitives import LIBRARIES, ONE_PATH, PROVER, CannotLowerError
from .runs import BoundRun, OperatorRun
from .transfers import same_elements


@dataclass(frozen=True)
class FusionTarget:
    """What code is generated for."""

    arch: int
    multiprocessors: int
    wide: bool  # indices have 64 bits
    gpu: torch.device | None  # to tune on
    with_libraries: bool  # cuBLASLt may be called


@dataclass(frozen=True)
class _Generated:
    """A run's generated code, which is right for all calls that meet `guards`."""

    module: kernels.GeneratedModule
    symbols: list[Expr]
    floats: list[Expr]
    origins: dict[str, int]
    guards: Region
    fixed: list[Expr]


@dataclass
class Fused:
    """A run's launches, and the copies after them; or why there are none. Holds under `guards`."""

    events: list[LaunchEvent | ProductEvent | Copy]
    guards: Region
    fixed: list[Expr]  # expressions that the guards allow only one value
    failure: ValueLoweringError | None = None


class Fuser:
    """Lowers the runs of one capture."""

    def __init__(self, domain: Domain, one_path: bool) -> None:
        self._domain, self._one_path = domain, one_path
        self._generated: dict[tuple[OperatorRun, FusionTarget], list[_Generated]] = {}

    def fuse(self, bound: BoundRun, region: Region, point: Point, target: FusionTarget) -> Fused:
        """Lower a run for the calls in `region` that are like the one at `point`."""
        # One set of kernels is best for a size of 1 too, but Inductor is written for sizes from 2.
        for least in (1, 2):
            shapes = Shapes(bound.run, self._domain, region, point, least)
            fused = self._attempt(bound, shapes, target)
            if not (fused.failure and shapes.meanings):
                break
        return fused

    def _attempt(self, bound: BoundRun, shapes: Shapes, target: FusionTarget) -> Fused:
        interrupts.check()
        tokens: list[contextvars.Token[Any]] = [
            ONE_PATH.set(self._one_path),
            LIBRARIES.set(target.with_libraries),
            PROVER.set(shapes.proves),
        ]
        try:
            with codegen.targeting(target.arch, target.multiprocessors, target.wide) as patches:
                code = self._code(bound.run, shapes, target)
                shapes.guards |= dict.fromkeys(code.guards)
                events = self._events(bound, code, shapes, target, patches)
        except Error:
            raise
        except Exception as error:
            if not isinstance(failure := error, ValueLoweringError):
                ours = isinstance(cause := root_cause(error), CannotLowerError)
                failure = ValueLoweringError(
                    str(cause) if ours else f"cannot be lowered: {summary(cause)}"
                )
                failure.__cause__ = error
            return Fused([], tuple(shapes.guards), [], failure)
        finally:
            for token in tokens:
                token.var.reset(token)
        return Fused(events, tuple(shapes.guards), [*shapes.fixed, *code.fixed])

    def _code(self, run: OperatorRun, shapes: Shapes, target: FusionTarget) -> _Generated:
        known = self._generated.setdefault((run, target), [])
        symbols = shapes.integers
        for code in known:
            if code.symbols == symbols and self._domain.contains(code.guards, shapes.point):
                return code
        traced = graph.trace(run, shapes, codegen.decompositions())
        strides = [shapes.numbers(strides) for _, strides in run.outputs]
        interrupts.check()
        module = kernels.parse(codegen.generate(traced.module, traced.inputs, shapes.mode, strides))
        guards, fixed = tuple(shapes.guards), [*shapes.fixed]
        known.append(_Generated(module, symbols, traced.floats, traced.origins, guards, fixed))
        return known[-1]

    def _events(
        self,
        bound: BoundRun,
        code: _Generated,
        shapes: Shapes,
        target: FusionTarget,
        patches: Patches,
    ) -> list[LaunchEvent | ProductEvent | Copy]:
        def choose(kernel: kernels.GeneratedKernel, arguments: Any) -> Mapping[str, Any]:
            with patches.lifted():
                return tuning.choose(target.arch, target.gpu, shapes.value, kernel, arguments)

        host = HostCode(shapes, bound.site, choose, target.wide)
        try:
            results = host.run(code.module, code.symbols, code.floats, bound.inputs)
        except NoKernelError as error:
            name = ".".join(str(error).removesuffix("_").split(".")[:2]).removesuffix("_")
            blamed = (index for op, index in code.origins.items() if op.startswith(f"{name}."))
            reason = f"needs {name} with arguments for which kernship has no kernel"
            raise ValueLoweringError(reason, next(blamed, None)) from None
        return self._stored(host, results, bound, tuple(shapes.guards))

    def _stored(
        self, host: HostCode, results: Sequence[View], bound: BoundRun, guards: Region
    ) -> list[LaunchEvent | ProductEvent | Copy]:
        """The launches, writing straight into the run's outputs where the layouts agree."""
        renamed: dict[Buffer, Buffer] = {}
        copied: list[tuple[View, View]] = []
        for result, output in zip(results, bound.outputs, strict=True):
            if (
                result.buffer in host.allocated - renamed.keys()
                and self._domain.equal(result.buffer.bytes, output.buffer.bytes, guards)
                and same_elements(result, output, self._domain, guards)
            ):
                renamed[result.buffer] = output.buffer
            else:
                copied.append((output, dataclasses.replace(result, sizes=output.sizes)))

        def moved(view: View) -> View:
            return dataclasses.replace(view, buffer=renamed.get(view.buffer, view.buffer))

        return [
            *(dataclasses.replace(e, views=tuple(map(moved, e.views))) for e in host.launches),
            *(Copy(output, moved(result), bound.site) for output, result in copied),
        ]
