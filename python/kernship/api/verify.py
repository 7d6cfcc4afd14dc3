"""Compares an export with the eager model at the boundary sizes of every variant."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from .. import emulation
from ..assembly.analysis import Analysis, analyse
from ..errors import UnsupportedError, UserCodeError, VerificationError, site_of, summary
from ..ir.events import LaunchEvent
from ..onnx.model import ModelBuilder, onnx_options
from ..runtime.tensors import device_of, scratch_copies
from ..serving.bundle import Manifest
from ..support import log, trees
from ..symbolic.domain import Point
from ..symbolic.functions import at_most, divisible, product
from ..tracing import eager
from ..tracing.declared import DeclaredSizes
from ..tracing.rerun import edges

# An element may be off by tolerance * (its magnitude + the root mean square of its tensor).
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 5e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FP8_TOLERANCE = 0.25
_MAX_ELEMENTS, _MAX_EMULATED_ELEMENTS, _MAX_EMULATED_PROGRAMS = 2**28, 2**21, 600


@dataclass
class Report:
    """The result of `Compiled.verify`.

    `checked` maps each set of sizes that was tried to its largest error, as a fraction of the
    allowed error. `skipped` maps each set that was left out to the reason.
    """

    emulated: bool
    checked: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        how = "under emulation" if self.emulated else "on the GPU"
        lines = [f"the export agrees with the eager model {how} at {len(self.checked)} sizes"]
        lines += [f"  ok       {at}" for at in self.checked]
        return "\n".join([*lines, *(f"  skipped  {at}: {why}" for at, why in self.skipped.items())])


class Reference:
    """Runs the eager model to check an export, at sizes that it chooses from the model's traces."""

    def __init__(self, analysis: Analysis, buffers: Mapping[str, torch.Tensor]) -> None:
        self._analysis, self._buffers = analysis, buffers
        self._signature, self._domain = analysis.job.signature, analysis.job.signature.domain

    def _points(self) -> Iterator[Point]:
        """The sizes to try: the example, each trace's extremes, and each specialised kernel's."""
        domain, kernels = self._domain, self._analysis.kernels
        sizes = domain.integers()
        runnable = [sympy.Not(gap.region[0]) for gap in self._analysis.gaps]
        yield self._signature.example
        for trace in self._analysis.paths.traces:
            region = (*trace.region, *runnable)
            found = [*edges(domain, region), *(domain.corner(region, [size]) for size in sizes)]
            # Also try each size at an odd value of 17 or more, which exceeds one block of most
            # kernels, and sizes that satisfy the guard of each specialised kernel.
            wishes = {(w,) for s in sizes for w in [at_most(17, s) & sympy.Not(divisible(s, 2))]}
            for event in trace.events:
                if isinstance(event, LaunchEvent):
                    wishes |= {a.guard for a in kernels.alternatives(event.request)}
            for wish in sorted(wishes, key=str):
                found.append(domain.find([*region, *wish]) and domain.typical([*region, *wish]))
            yield from ({**self._signature.example, **point} for point in found if point)

    def _too_large(self, point: Point, emulated: bool) -> bool:
        trace = next(
            t for t in self._analysis.paths.traces if self._domain.contains(t.region, point)
        )

        def count(exprs: Any) -> float:
            value = self._domain.value(product(exprs), point)
            return math.inf if value is None else value

        elements = max(
            count(sizes)
            for sizes in {
                view.buffer.sizes
                for view in (
                    *trace.inputs,
                    *(view for entry in trace.journal for _, view in entry.results),
                )
                if view.buffer.source is None or view.buffer.source.is_input
            }
        )
        if not emulated:
            return elements > _MAX_ELEMENTS
        launches = (e.request for e in trace.events if isinstance(e, LaunchEvent))
        programs = sum(
            count(a.grid) for r in launches for a in self._analysis.kernels.alternatives(r)[:1]
        )
        return elements > _MAX_EMULATED_ELEMENTS or programs > _MAX_EMULATED_PROGRAMS

    def verify(
        self, run: Callable[[Any, dict[str, torch.Tensor]], Any], tolerance: float | None
    ) -> Report:
        """Compare the export with the eager model; raises VerificationError if they differ.

        `run(arguments, state)` runs the export. `state` holds the model's own buffers, by name.
        """
        device, progress = device_of([], []), log.Progress()
        report = Report(emulated=device.type == "cpu")
        for point in self._points():
            at = self._domain.point_text(point)
            if at in report.checked or at in report.skipped:
                continue
            if point is not self._signature.example and self._too_large(point, report.emulated):
                report.skipped[at] = "too large" + " to emulate" * report.emulated
                continue
            progress(f"verifying at {at}")
            tensors = eager.inputs_at(self._signature, point)
            try:
                expected = self._eager(tensors, point, device)
            except Exception as failure:
                if point is self._signature.example:
                    raise UserCodeError(
                        f"{site_of(failure)}: the eager model fails: {summary(failure)}"
                    ) from failure
                report.skipped[at] = f"the eager model fails: {summary(failure)}"
                continue
            given = scratch_copies(tensors, device)
            state = {
                n: t.detach().to(device, copy=True).contiguous() for n, t in self._buffers.items()
            }
            result = run(self._signature.arguments(given, point.__getitem__), state)
            actual = self._named(result, given, state)
            if [*actual] != [*expected]:
                raise VerificationError(
                    f"at {at} the export has {[*actual]}, and the eager model {[*expected]}"
                )
            errors = [
                _compare(actual[n], expected[n], tolerance, f"at {at}, {n}") for n in expected
            ]
            report.checked[at] = max(errors)
        return report

    def verify_rows(self, run: Callable[[Any, dict[str, torch.Tensor]], Any]) -> None:
        """Check that each row gives the same result in a batch as it does alone.

        The first dimension of every tensor must be the batch.
        """
        signature, device = self._signature, device_of([], [])
        rows = signature.tensors[0].sizes[0]
        count = min(3, self._domain.variables[rows].high)
        point = {**signature.example, rows: count}
        if not any(self._domain.contains(t.region, point) for t in self._analysis.paths.traces):
            raise UnsupportedError(f"the model cannot run {count} rows")
        if self._too_large(point, device.type == "cpu"):
            raise UnsupportedError(
                "the example is too large for one" + " without a GPU" * (device.type == "cpu")
            )
        # Integer inputs are made by repeating the example, and equal rows could hide their effect
        # on each other. Rotate each row by a different amount.
        batch = [
            torch.stack([row.flatten().roll(at).view_as(row) for at, row in enumerate(tensor)])
            for tensor in eager.inputs_at(signature, point)
        ]
        if all((tensor == tensor[0]).all() for tensor in batch):
            raise UnsupportedError("the example's integers are all the same")

        def outcome(part: slice) -> dict[str, torch.Tensor]:
            given = [tensor[part].to(device, copy=True) for tensor in batch]
            return self._named(run(signature.arguments(given, point.__getitem__), {}), given, {})

        together = outcome(slice(count))
        for row in range(count):
            for name, alone in outcome(slice(row, row + 1)).items():
                try:
                    _compare(together[name][row : row + 1], alone, None, name)
                except VerificationError:
                    raise VerificationError(f"row {row} of {name} is different alone") from None

    def _named(
        self, result: Any, inputs: list[torch.Tensor], state: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The tensors to compare after a run (outputs, inputs and state), named for messages."""
        outputs = [leaf for leaf in trees.leaves(result) if isinstance(leaf, torch.Tensor)]
        named = {f"output {i}": tensor for i, tensor in enumerate(outputs)}
        named |= {
            f"input {s.name} afterwards": t
            for s, t in zip(self._signature.tensors, inputs, strict=True)
        }
        return named | {
            f"{name} afterwards": tensor.detach().clone() for name, tensor in state.items()
        }

    def _eager(
        self, tensors: list[torch.Tensor], point: Point, device: torch.device
    ) -> dict[str, torch.Tensor]:
        job, arch = self._analysis.job, emulation.active_arch()
        given = scratch_copies(tensors, device)
        with eager.on_copies(
            job.function, job.constants.tensors, [*self._buffers.values()], device
        ):
            with eager.target(arch) if arch else contextlib.nullcontext():
                result = job.function(*self._signature.arguments(given, point.__getitem__))
            return self._named(result, given, self._buffers)


def reference_for(
    model: Callable[..., Any], inputs: tuple[Any, ...], dynamic_shapes: Any, manifest: Manifest
) -> Reference:
    """Capture the model again, to verify an export that was loaded."""
    options = onnx_options(DeclaredSizes(dynamic_shapes), manifest.archs)
    with analyse(model, inputs, options) as analysis:
        builder = ModelBuilder(analysis, "reference", "tensorrt" in manifest.backends)
        return Reference(analysis, builder.build().buffers)


def _compare(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float | None, what: str
) -> float:
    """Return the largest error as a fraction of the allowed error; raise if that exceeds 1."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise VerificationError(
            f"{what} is {actual.dtype} {[*actual.shape]} in the export, "
            f"and {expected.dtype} {[*expected.shape]} in the eager model"
        )
    if actual.numel() == 0:
        return 0.0
    if expected.is_floating_point():
        wide = torch.float64 if expected.dtype == torch.float64 else torch.float32
        a, b = actual.to(wide), expected.to(wide)
        scale = b.nan_to_num(0.0, 0.0, 0.0).abs()
        typical = scale.double().square().mean().sqrt()
        allowed = (scale + typical) * (
            _TOLERANCES.get(expected.dtype, _FP8_TOLERANCE) if tolerance is None else tolerance
        )
        same = (a == b) | (a.isnan() & b.isnan())
        shares = torch.where(same, 0.0, ((a - b).abs() / allowed).nan_to_num(math.inf, math.inf))
    else:
        shares = torch.where(actual == expected, 0.0, math.inf)
    worst = float(shares.max())
    if worst > 1:
        index = tuple(int(i) for i in torch.unravel_index(shares.argmax(), shares.shape))
        raise VerificationError(
            f"{what} differs from the eager model in {int((shares > 1).sum())} of {shares.numel()} "
            f"elements; at {[*index]} it is {actual[index].item()} "
            f"instead of {expected[index].item()}"
        )
    return worst
