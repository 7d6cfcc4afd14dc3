"""Turns a call of `ct.launch` into a launch of the trace."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...errors import CompileError, refusal
from ...symbolic.functions import TRUE, ZERO
from .. import launches
from ..launches import Address, Int, Launch, Number
from ..plugins import Watch
from ..recorder import Recorder
from . import alternatives, arguments, binaries, internals, sharing
from .alternatives import TileFacts
from .arguments import Array, TileScalar
from .binaries import TileBinary, TileCompileFailure
from .facts import MULTIPLE, Fact, Kind
from .signatures import TileSignature

_MAX_GRID = 2**24 - 1  # cuTile's launcher refuses more, because `ct.bid` could then be wrong


def report(
    trace: Watch,
    stream: Any,
    grid: Any,
    kernel: Any,
    values: Any,
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> None:
    recorder = trace.recorder
    _check(stream, grid, kernel)
    given, arch = arguments.read(recorder, kernel, values), recorder.target_arch()
    passed = [*arguments.passed(given)]
    arrays = [item for item in passed if isinstance(item, Array)]
    shared = recorder.settled(lambda: sharing.labels(recorder, arrays))

    def compiled(facts: TileFacts) -> TileBinary:
        with trace.aside():
            return binaries.compiled(kernel, TileSignature(given, facts, shared), arch)

    def case(facts: TileFacts) -> Launch:
        binary, ordered = compiled(facts), sorted(facts, key=repr)
        assume = [(fact.holds(arrays), fact.wording(arrays)) for fact in ordered]
        assume += [(x <= _MAX_GRID, f"grid x is at most {_MAX_GRID}") for x in grid[:1]]
        aligned = [a for i, a in enumerate(arrays) if Fact(i, Kind.ALIGNED) in facts]
        # The driver takes the true block, cluster and shared memory from the cubin, and runs
        # the host code in it that makes any TMA descriptors.
        return Launch(
            binary.kernel,
            [*_packed(passed, aligned, binary.written)],
            grid,
            block=[1],
            pdl=bool(programmatic_dependent_launch),
            assume=assume,
        )

    levels = recorder.settled(lambda: _usable(recorder, arrays, compiled))
    launches.record(recorder, *map(case, levels))


def _check(stream: Any, grid: Any, kernel: Any) -> None:
    if not internals.is_kernel(kernel):
        raise refusal(f"ct.launch needs a @ct.kernel, and got a {type(kernel).__name__}")
    if getattr(stream, "cuda_stream", stream) != 0:
        raise refusal(
            "an op runs on its caller's stream, so ct.launch must be given "
            "torch.cuda.current_stream(), called within the wrapper"
        )
    integers = isinstance(grid, tuple) and all(isinstance(n, int | torch.SymInt) for n in grid)
    if not integers or len(grid) > 3 or any(isinstance(n, bool) for n in grid):
        raise refusal("the grid of ct.launch must be a tuple of at most three ints")


def _usable(
    recorder: Recorder, arrays: Sequence[Array], compiled: Callable[[TileFacts], TileBinary]
) -> list[TileFacts]:
    """The planned specialisations that compile."""
    levels, errors = [], []
    for facts in alternatives.plan(recorder, arrays):
        try:
            compiled(facts)
            levels.append(facts)
        except TileCompileFailure as error:
            errors.append(error)
    if not levels:
        # Any exception but a refusal rules out only the sizes on this path.
        near, example = recorder.nearest(TRUE, ZERO, 0) or {}, recorder.example
        if all(near.get(symbol) == example[symbol] for symbol in recorder.domain.integers()):
            raise refusal(str(errors[0]), kind=CompileError) from errors[0].__cause__
        raise errors[0]
    for failure in errors:
        recorder.note(f"a specialisation is left out: {failure}")
    return levels


def _packed(
    passed: Sequence[Array | TileScalar], aligned: Sequence[Array], written: frozenset[int]
) -> Iterator[tuple[str, Address | Number]]:
    for position, item in enumerate(passed):
        if isinstance(item, TileScalar):
            yield item.name, Number(item.value, item.dtype)
            continue
        alignment = MULTIPLE if item in aligned else 1
        yield item.name, Address(item.tensor, alignment, written=position in written)
        numbers: dict[str, Sequence[Int]] = {"shape": item.sizes, "strides": item.strides}
        for label, values in numbers.items():
            for dim, value in enumerate(values):
                yield f"{item.name}.{label}[{dim}]", Number(value, item.index)
