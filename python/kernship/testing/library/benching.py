"""Times one case against its baselines, and measures what the GPU can do at best."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...errors import ArgumentError
from ...runtime import timing
from . import checking, data, failures, internals, stages
from .protocol import KernelCase
from .stages import Data, Stage

_WARMUP_SHARE = 0.1


class Contest:
    """The benchmark of one case against its baselines.

    Between `warm_up` and `time` it holds compiled code but no tensors. `failed` maps each baseline
    that failed to the reason.
    """

    def __init__(self, case: KernelCase, failed: Mapping[str, str]) -> None:
        self._case, self._chain = case, checking.kernel_stages(case)
        self._baselines: dict[str, list[Stage]] = {}
        self.failed = dict(failed)

    def warm_up(self, announce: Callable[[str | None], None]) -> None:
        """Run each baseline once, to compile it.

        `announce` is called with each baseline's name before it runs, and with None at the end. If
        a baseline kills the process, the parent then knows which one it was.
        """
        if not self._case.defines("get_baselines") or "get_baselines" in self.failed:
            return
        offered: dict[str, Any] = {}
        announce("get_baselines")
        self._attempt("get_baselines", lambda: offered.update(self._case.call("get_baselines")))
        given = data.prepare(self._case)

        def run(name: str) -> None:
            chain = stages.stages_of(offered[name])
            with internals.compiling_every_shape():
                checking.run_once(chain, _own_copy(chain, given))
            self._baselines[name] = chain

        for name in [name for name in offered if name not in self.failed]:
            announce(name)
            self._attempt(name, functools.partial(run, name))
            torch.cuda.empty_cache()
        announce(None)

    def _attempt(self, name: str, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as failure:
            if failures.context_is_lost():
                raise
            self.failed[name] = failures.describe(failure)

    def time(self, clock: timing.Clock, rep_ms: float) -> dict[str, Any]:
        given = data.prepare(self._case)
        fns: dict[str | None, Callable[[], object]] = {
            None: functools.partial(stages.run, self._chain, given)
        }
        for name, chain in self._baselines.items():
            fns[name] = functools.partial(stages.run, chain, _own_copy(chain, given))
        work = self._work(given)
        timings = self._measure(fns, clock, rep_ms)
        ours = timings.pop(None)
        return {
            "us": ours.us,
            **work,
            "baselines": {name: result.us for name, result in timings.items()},
            "runs": ours.runs,
            "bandwidth_target": self._case.kernel.meta.get("bandwidth_target"),
            "failed_baselines": self.failed,
            "counts_host": [self._case.kernel.name] * ours.counts_host
            + [name for name, result in timings.items() if result.counts_host],
        }

    def _measure(
        self, fns: dict[str | None, Callable[[], object]], clock: timing.Clock, rep_ms: float
    ) -> dict[str | None, timing.Timing]:
        """Time the functions. The key None is the kernel, and the other keys are baselines.

        If a baseline fails only when it is run repeatedly, it is dropped and the timing restarts.
        """
        running: str | None = None

        def call(name: str | None) -> None:
            nonlocal running
            running = name
            fns[name]()
            running = None

        while True:
            calls = {name: functools.partial(call, name) for name in fns if name not in self.failed}
            try:
                with torch.no_grad(), internals.compiling_every_shape():
                    return timing.measure(calls, clock, _WARMUP_SHARE * rep_ms, rep_ms)
            except Exception as failure:
                if running is None or failures.context_is_lost():
                    raise
                self.failed[running], running = failures.describe(failure), None

    def _work(self, given: Data) -> dict[str, int]:
        """The bytes and flops of one run, from `get_work`. Bytes default to the tensors' sizes."""
        work = self._case.call("get_work") if self._case.defines("get_work") else {}
        if not isinstance(work, Mapping) or not all(
            key in ("bytes", "flops") and isinstance(value, int | float) and value >= 0
            for key, value in work.items()
        ):
            raise ArgumentError(f"get_work must return a dict of 'bytes' and 'flops', got {work!r}")
        moved = work["bytes"] if "bytes" in work else self._bytes_touched(given)
        return {"bytes": int(moved), "flops": int(work.get("flops", 0))}

    def _bytes_touched(self, given: Data) -> int:
        touched = []
        for stage in self._chain:
            with torch.no_grad():
                result = stage(given)
            touched += data.tensors_in((stage.arguments(given), result))
            given = stages.with_results(given, result)
        return data.bytes_of(touched)


def _own_copy(chain: list[Stage], given: Data) -> Data:
    """The data, with copies of the entries that a baseline takes.

    A baseline may write its inputs, which must not change what the others are timed on.
    """
    taken = {name: value for name, value in given.items() if any(s.takes(name) for s in chain)}
    return given | data.copy_of(taken)


def ceilings(clock: timing.Clock, copy_bytes: int, matmul_size: int) -> dict[str, Any]:
    """Measure the GPU's best rates: the bandwidth of a copy, and the TFLOP/s of a bfloat16 matmul.

    The bandwidth counts both the bytes that the copy reads and those that it writes.
    """
    device = data.current_device()
    source = torch.rand(copy_bytes // 4, device=device)
    target = torch.empty_like(source)
    a, b = torch.randn(2, matmul_size, matmul_size, dtype=torch.bfloat16, device=device)
    copy = timing.measure({"": lambda: target.copy_(source)}, clock, 50, 50)[""]
    matmul = timing.measure({"": lambda: a @ b}, clock, 0, 10)[""]
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else str(device),
        "copy_gbps": 2 * source.nbytes / copy.us / 1e3,
        "matmul_tflops": 2 * matmul_size**3 / matmul.us / 1e6,
    }
