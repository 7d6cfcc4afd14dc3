"""Records one trace's launches, and chooses configs where a tuner would."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
import triton.language as tl

from ...errors import CompileError, refusal
from ...symbolic.domain import Point, is_condition
from ...symbolic.functions import ONE, TRUE, Expr, at_most, equal
from ...symbolic.numbers import SYMBOLIC
from ..cases import Slots
from ..launches import record
from ..plugins import Original
from ..recorder import Recorder
from . import choices, internals, tuning
from .alternatives import compiled_at, problem_at
from .binaries import TritonBinary
from .call import CallBuilder, Constexpr, Role, TritonCall, bind
from .direct import StandIn
from .launch import TritonLaunch


class TritonWatcher:
    """Handles the Triton launches and autotuner calls of one trace.

    `unpatched` gives a context in which a kernel can be compiled in the middle of the trace.
    """

    direct = StandIn

    def __init__(
        self, recorder: Recorder, winners: tuning.Winners, unpatched: Callable[[], Any]
    ) -> None:
        self._recorder, self._winners, self._unpatched = recorder, winners, unpatched
        self._collected: list[TritonLaunch] | None = None
        # For each tuner that was launched, a function that branches on which config it took.
        self.chosen: dict[Any, Callable[[], Any]] = {}

    def launch(
        self, _: Original, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
    ) -> StandIn:
        """Replaces `JITFunction.run`: records the launch instead of running it."""
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        mock = internals.MockTensor
        args = tuple(torch.empty(0, dtype=a.dtype) if isinstance(a, mock) else a for a in args)
        bound, options = bind(kernel, args, kwargs)
        extents = (1,) if warmup else grid({**bound}) if callable(grid) else grid
        given = (*bound.values(), *options.values(), extents)
        with self._recorder.unwatched(v for v in given if type(v) is not tl.dtype):
            slots = Slots(self._recorder)
            call = CallBuilder(slots, kernel).build(bound, options, extents)
            launch = TritonLaunch(call, slots.tensors)
            if self._collected is not None:
                self._collected.append(launch)
            elif not warmup:
                record(self._recorder, launch)
        constants = {p.name: bound[p.name] for p in kernel.params if p.is_constexpr}
        return StandIn(kernel, constants, options, functools.partial(self._compiled, call))

    def _compiled(self, call: TritonCall) -> TritonBinary:
        """Compile for the example's sizes, for code that reads the compiled kernel's attributes."""
        recorder, arch = self._recorder, self._recorder.target_arch()
        # Options such as num_warps are in the metadata, so each of their values needs a trace.
        arguments = [*call.arguments]
        for index, argument in enumerate(arguments):
            is_option = argument.role is Role.SIZED_CONSTANT and not argument.path
            if is_option and not is_condition(argument.value):
                value = Constexpr(int(recorder.number(argument.value)))
                arguments[index] = dataclasses.replace(argument, role=Role.CONSTANT, value=value)
        call = dataclasses.replace(call, arguments=tuple(arguments))

        def compile_example() -> TritonBinary:
            with self._unpatched():
                return compiled_at(call, recorder.domain, recorder.example, arch)

        return recorder.settled(compile_example)

    def tune(self, _: Original, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Replaces `Autotuner.run`: records the launch with chosen configs, and times nothing."""
        recorder, configs = self._recorder, internals.allowed_configs(tuner, args, kwargs)
        run = functools.partial(tuning.run_config, tuner, args=args, kwargs=kwargs)
        if not configs:
            raise refusal(f"the pruner of {tuning.kernel_of(tuner).__name__} leaves no config")
        if len(configs) == 1 or self._collected is not None or kwargs.get("warmup"):
            self.chosen[tuner] = lambda: configs[0]
            return run(configs[0])
        if pin := tuning.PIN.get():
            pin.most_configs = max(pin.most_configs, len(configs))
            configs = [configs[(pin.position + i) % len(configs)] for i in range(len(configs))]
        key = tuning.key_of(tuner, args, kwargs)
        picks = recorder.settled(lambda: self._pick(tuner, key, configs, run))

        def decided() -> Any:
            *others, last = picks
            return configs[next((p for p in others if recorder.decide(picks[p])), last)]

        def disclosed() -> Any:
            if pin and pin.position:  # each node chooses its tactic alone
                raise refusal("the code reads which config an autotuner chose")
            return decided()

        self.chosen[tuner] = disclosed
        if choices.keeps_config(kwargs.get("grid")):
            return run(disclosed())
        # A pre_hook acts on tensors, so each config that has one needs a trace of its own.
        if len(picks) == 1 or any(configs[position].pre_hook for position in picks):
            return run(decided())
        launches = [
            dataclasses.replace(self._collect(run, configs[p]), condition=c)
            for p, c in picks.items()
        ]
        record(recorder, *launches)
        return StandIn(None, {}, {})

    def _buckets(self, key: Mapping[str, object]) -> Iterator[tuple[object, Expr, Point]]:
        """Split the tuner's first symbolic key argument into ranges that are tuned separately.

        For each range in which this launch can be reached, yields the range's upper end, its
        condition, and the sizes to tune at. If only one path is traced there is a single bucket, in
        which every symbolic key argument stays between the same powers of four as in the example.
        """
        recorder = self._recorder
        if recorder.one_path:
            ends = [
                self._power_of_4(recorder.expr(v))
                for v in key.values()
                if isinstance(v, torch.SymInt)
            ]
            yield ends or tuning.BUCKETS[0], TRUE, recorder.example
            return
        size = next((recorder.expr(v) for v in key.values() if isinstance(v, torch.SymInt)), ONE)
        for index, end in enumerate(tuning.BUCKETS):
            above = sympy.Not(at_most(size, tuning.BUCKETS[index - 1])) if index else TRUE
            condition = above if end == tuning.BUCKETS[-1] else above & at_most(size, end)
            if point := recorder.nearest(condition, size, end):
                yield end, condition, point

    def _power_of_4(self, size: Expr) -> int:
        """Round the example's value of `size` up to a power of four.

        The trace then holds only for sizes that round to the same power.
        """
        recorder = self._recorder
        value = int(recorder.domain.value(size, recorder.example) or 0)
        end: int = 4 ** (((max(value, 1) - 1).bit_length() + 1) // 2)
        recorder.decide(at_most(size, end))
        if end > 1:
            recorder.decide(at_most(size, end // 4))
        return end

    def _question(
        self,
        tuner: Any,
        key: Mapping[str, object],
        configs: Sequence[Any],
        bucket: object,
        point: Point,
    ) -> tuning.Question:
        recorder = self._recorder

        def at_point(values: Mapping[str, Any]) -> dict[str, Any]:
            return {
                name: recorder.domain.value(recorder.expr(v), point)
                if isinstance(v, SYMBOLIC)
                else v
                for name, v in values.items()
            }

        static = {name: "dynamic" if isinstance(v, SYMBOLIC) else v for name, v in key.items()}
        settings = [at_point(config.all_kwargs()) for config in configs]
        identity = repr((tuning.kernel_of(tuner).cache_key, static, bucket, settings))
        return tuning.Question(tuner, identity, point, at_point(key), settings)

    def _pick(
        self, tuner: Any, key: Mapping[str, object], configs: Sequence[Any], run: Original
    ) -> dict[int, Expr]:
        """Choose configs: their positions in `configs`, each with the condition for using it.

        An untuned bucket takes the winner of the nearest tuned one. If none is tuned, the first
        config that fits is used, or simply the first while the session is guessing.
        """
        recorder, name = self._recorder, tuning.kernel_of(tuner).__name__
        buckets = [*self._buckets(key)]
        questions = [self._question(tuner, key, configs, end, point) for end, _, point in buckets]
        regions: dict[int, list[tuple[Expr, Expr]]] = {}
        for arch in recorder.archs:
            winners = [
                None if tuning.PIN.get() else self._winners.position(q, arch) for q in questions
            ]
            known = [i for i, winner in enumerate(winners) if winner is not None]
            if len(known) < len(winners):
                how = (
                    "at some sizes, which take their neighbours' config"
                    if known
                    else "and takes the first config that fits"
                )
                recorder.note(f"{name} was not tuned for sm_{arch} {how}")
            point = next((p for _, _, p in buckets if p is recorder.example), buckets[0][2])
            settled = known or self._winners.guessing
            fallback = 0 if settled else self._first_fit(name, run, configs, point, arch)
            for i, (_, condition, _) in enumerate(buckets):
                position = winners[min(known, key=lambda j: abs(i - j))] if known else fallback
                assert position is not None
                regions.setdefault(position, []).append(
                    (equal(recorder.arch, sympy.Integer(arch)), condition)
                )
        return {position: recorder.domain.simplified(where) for position, where in regions.items()}

    def _collect(self, run: Original, config: Any) -> TritonLaunch:
        """The launch that the tuner would make with `config`, without adding it to the trace."""
        self._collected = []
        try:
            run(config)
            return self._collected[-1]
        finally:
            self._collected = None

    def _first_fit(
        self, name: str, run: Original, configs: Sequence[Any], point: Point, arch: int
    ) -> int:
        """The position of the first config that compiles and fits the GPU at `point`."""
        recorder, problems = self._recorder, []
        for position, config in enumerate(configs):
            with recorder.rehearsal():
                call = self._collect(run, config).call
            with self._unpatched():
                problem = problem_at(call, recorder.domain, point, arch)
            if problem is None:
                return position
            problems.append(problem)
        raise refusal(
            f"no config of {name} fits sm_{arch}; with the first, {problems[0]}", kind=CompileError
        )
