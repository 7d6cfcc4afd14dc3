"""Measures the GPU time of calls, for `kernship.do_bench` and the kernel library's benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .. import emulation
from ..errors import ArgumentError, ArgumentTypeError, UnavailableError, refusal
from ..support.spellings import plain

_MIN_FLUSH_BYTES = 256 << 20
_MIN_RUNS, _MAX_RUNS, _TRIAL_RUNS = 5, 1000, 2
_MAX_FLUSHES = 256


class Clock(Protocol):
    """A queue of GPU work and the CPU that feeds it. Times are in microseconds."""

    def flush(self) -> object:
        """Enqueue work that fills the L2 cache with other data."""

    def mark(self) -> Any:
        """Enqueue a time stamp."""

    def reached(self, mark: Any) -> bool: ...
    def drain(self) -> None: ...
    def between(self, start: Any, end: Any) -> float: ...
    def host_time(self) -> float: ...


class CudaClock:
    """A `Clock` that uses CUDA events on the current stream."""

    def __init__(self) -> None:
        if emulation.active_arch() is not None or not torch.cuda.is_available():
            raise refusal("timing needs a GPU; emulation is never timed", kind=UnavailableError)
        if torch.cuda.is_current_stream_capturing():
            raise refusal("nothing can be timed while the stream is captured into a graph")
        cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        self._other = torch.zeros(max(_MIN_FLUSH_BYTES, 4 * cache_bytes) // 4, device="cuda")

    def flush(self) -> object:
        # Flush by reading, which leaves clean cache lines. Writing would leave dirty ones, and the
        # timed call would pay for writing them back.
        return self._other.sum()

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def reached(self, mark: Any) -> bool:
        return bool(mark.query())

    def drain(self) -> None:
        torch.cuda.synchronize()

    def between(self, start: Any, end: Any) -> float:
        return 1e3 * float(start.elapsed_time(end))

    def host_time(self) -> float:
        return 1e6 * time.perf_counter()


@dataclass(frozen=True)
class Timing:
    us: float  # the median
    runs: int
    counts_host: bool  # `us` includes CPU time, because the call waits for the GPU


@dataclass(frozen=True)
class _Sample:
    device_us: float
    host_us: float  # the CPU time taken to enqueue the call and one flush
    late: bool  # the GPU began before the CPU had enqueued all of the call, so it may have idled


@dataclass(frozen=True)
class _Entry:
    """A function to time, and how to run it."""

    fn: Callable[[], object]
    flushes: int  # L2 flushes before each run, which keep the GPU busy while the CPU enqueues `fn`
    cost_us: float = 0.0  # the estimated GPU time of one run, including its flushes


def do_bench(fn: Callable[[], object], *, warmup_ms: float = 25, rep_ms: float = 100) -> float:
    """The median time that `fn()` takes on the current stream, in microseconds.

    It runs for about `warmup_ms` untimed, then for about `rep_ms` between events. Before each run
    the L2 cache is filled with other data.
    """
    if not callable(fn):
        raise refusal(
            f"do_bench takes a function of no arguments, got {type(fn).__name__}",
            kind=ArgumentTypeError,
        )
    warmup_ms, rep_ms = plain(warmup_ms), plain(rep_ms)
    if not all(
        isinstance(ms, int | float) and 0 <= ms < float("inf") for ms in (warmup_ms, rep_ms)
    ):
        raise refusal(
            f"warmup_ms and rep_ms must be durations, got {warmup_ms!r} and {rep_ms!r}",
            kind=ArgumentError,
        )
    return measure({"fn": fn}, CudaClock(), warmup_ms, rep_ms)["fn"].us


def measure[Name](
    fns: Mapping[Name, Callable[[], object]], clock: Clock, warmup_ms: float, rep_ms: float
) -> dict[Name, Timing]:
    """Time functions in turns, so that a drift in the GPU's speed affects them alike.

    Each function gets an equal share of the time, so a slow one runs less often.
    """
    for fn in (*fns.values(), clock.flush):
        fn()  # may compile
    clock.drain()
    flush_us = min(s.device_us for s in _run([_Entry(clock.flush, 2)] * 3, clock))
    entries = [_calibrated(fn, clock, flush_us) for fn in fns.values()]
    _run([entries[i] for i in _turns(entries, warmup_ms, 0)], clock)
    order = _turns(entries, rep_ms, _MIN_RUNS)
    samples = [*zip(order, _run([entries[i] for i in order], clock), strict=True)]
    return {
        name: _median([sample for owner, sample in samples if owner == index])
        for index, name in enumerate(fns)
    }


def _calibrated(fn: Callable[[], object], clock: Clock, flush_us: float) -> _Entry:
    """Find how many flushes must precede `fn` to hide the CPU time of enqueueing it."""
    trials = _run([_Entry(fn, 1)] * _TRIAL_RUNS, clock)
    device_us, host_us = min(s.device_us for s in trials), min(s.host_us for s in trials)
    for margin in (1.5, 4):
        flushes = min(1 + int(margin * host_us / flush_us), _MAX_FLUSHES)
        for _ in range(_TRIAL_RUNS):
            (trial,) = _run([_Entry(fn, flushes)], clock)
            if not trial.late:
                return _Entry(fn, flushes, flushes * flush_us + trial.device_us)
    return _Entry(fn, 1, flush_us + device_us)


def _turns(entries: Sequence[_Entry], total_ms: float, least: int) -> list[int]:
    """The order in which to run entries, as indices, with each entry's runs spread evenly."""
    share_us = 1e3 * total_ms / len(entries)
    counts = [min(max(int(share_us / entry.cost_us), least), _MAX_RUNS) for entry in entries]
    slots = (((run + 0.5) / n, index) for index, n in enumerate(counts) for run in range(n))
    return [index for _, index in sorted(slots)]


def _run(entries: Sequence[_Entry], clock: Clock) -> list[_Sample]:
    enqueued = []
    for entry in entries:
        for _ in range(entry.flushes - 1):
            clock.flush()
        began = clock.host_time()
        clock.flush()
        start = clock.mark()
        entry.fn()
        end = clock.mark()
        enqueued.append((start, end, clock.reached(start), clock.host_time() - began))
    clock.drain()
    return [_Sample(clock.between(start, end), host, late) for start, end, late, host in enqueued]


def _median(samples: Sequence[_Sample]) -> Timing:
    """The median of the samples that were not late, or of all samples if too few were on time."""
    timely = [sample for sample in samples if not sample.late]
    counts_host = len(timely) <= _MIN_RUNS // 2
    kept = samples if counts_host else timely
    return Timing(statistics.median(s.device_us for s in kept), len(kept), counts_host)
