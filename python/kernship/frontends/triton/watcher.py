"""Records one trace's launches, and chooses configs where a tuner would."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from ...errors import refusal
from ...symbolic.domain import Point
from ...symbolic.functions import ONE, TRUE, Expr, at_most, equal
from .. import Choice, Recorder
from . import internals, tuning
from .alternatives import compiled_at, problem_at
from .binaries import Compiled
from .call import SYMBOLIC, RequestBuilder, TritonRequest, bind
from .direct import StandIn

type Launch = Callable[..., Any]


class Watcher:
    """`unpatched` gives a context in which a kernel can be compiled in the middle of a trace."""

    direct = StandIn

    def __init__(
        self, recorder: Recorder, winners: tuning.Winners, unpatched: Callable[[], Any]
    ) -> None:
        self._recorder, self._winners, self._unpatched = recorder, winners, unpatched
        self._collected: list[Choice] | None = None

    def launch(
        self, _: Launch, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
    ) -> StandIn:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        mock = internals.MockTensor
        args = tuple(torch.empty(0, dtype=a.dtype) if isinstance(a, mock) else a for a in args)
        bound, options = bind(kernel, args, kwargs)
        builder = RequestBuilder(self._recorder, kernel)
        request = builder.build(bound, options, (1,) if warmup else grid)
        if self._collected is not None:
            self._collected.append(Choice(TRUE, request, builder.tensors))
        elif not warmup:
            self._recorder.launch([Choice(TRUE, request, builder.tensors)])
        constants = {p.name: bound[p.name] for p in kernel.params if p.is_constexpr}
        return StandIn(kernel, constants, options, functools.partial(self._compiled, request))

    def _compiled(self, request: TritonRequest) -> Compiled:
        recorder, arch = self._recorder, self._recorder.target_arch()
        recorder.note(
            f"what the code reads about the binary of {request.name} is fixed at the example's"
        )

        def compile_example() -> Compiled:
            with self._unpatched():
                return compiled_at(request, recorder.domain, recorder.example, arch)

        return recorder.settled(compile_example)

    def tune(self, _: Launch, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder, configs = self._recorder, internals.allowed_configs(tuner, args, kwargs)
        run = functools.partial(tuning.run_config, tuner, args=args, kwargs=kwargs)
        if not configs:
            raise refusal(f"the pruner of {tuning.kernel_of(tuner).__name__} leaves no config")
        if len(configs) == 1 or self._collected is not None or kwargs.get("warmup"):
            return run(configs[0])
        if pin := tuning.PIN.get():
            pin.most_configs = max(pin.most_configs, len(configs))
            configs = [configs[(pin.position + i) % len(configs)] for i in range(len(configs))]
        key = tuning.key_of(tuner, args, kwargs)
        picks = recorder.settled(lambda: self._pick(tuner, key, configs, run))
        # A pre_hook acts on tensors, so each config that has one needs a trace of its own.
        if len(picks) == 1 or any(configs[position].pre_hook for position in picks):
            *others, last = picks
            return run(configs[next((p for p in others if recorder.decide(picks[p])), last)])
        choices = [
            dataclasses.replace(self._collect(run, configs[p]), condition=c)
            for p, c in picks.items()
        ]
        recorder.launch(choices)
        return StandIn(None, {}, {})

    def _buckets(self, key: Mapping[str, object]) -> Iterator[tuple[object, Expr, Point]]:
        """The ranges of the first dynamic key that this launch is reached in, each with a point.

        On one path, every dynamic key is instead held to its present power of four.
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
        """The least that is no smaller, which ties the trace to it."""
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
        self, tuner: Any, key: Mapping[str, object], configs: Sequence[Any], run: Launch
    ) -> dict[int, Expr]:
        """The positions of the configs to use, each with the condition for it."""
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

    def _collect(self, run: Launch, config: Any) -> Choice:
        self._collected = []
        try:
            run(config)
            return self._collected[-1]
        finally:
            self._collected = None

    def _first_fit(
        self, name: str, run: Launch, configs: Sequence[Any], point: Point, arch: int
    ) -> int:
        recorder, problems = self._recorder, []
        for position, config in enumerate(configs):
            with recorder.rehearsal():
                request = self._collect(run, config).request
            assert isinstance(request, TritonRequest)
            with self._unpatched():
                problem = problem_at(request, recorder.domain, point, arch)
            if problem is None:
                return position
            problems.append(problem)
        raise refusal(f"no config of {name} fits sm_{arch}; with the first, {problems[0]}")
