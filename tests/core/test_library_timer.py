"""The timer's logic, on a simulated device. Nothing here reads a real clock."""

import pytest

from kernship.runtime import timing


class SimulatedClock:
    """Work starts when the host has enqueued it and the device has finished what came before."""

    def __init__(self):
        self.host = self.device = 0.0
        self.history = []

    def enqueue(self, name, host_us, device_us):
        self.host += host_us
        self.device = max(self.device, self.host) + device_us
        self.history.append(name)

    def flush(self):
        self.enqueue("flush", 10, 90)

    def mark(self):
        self.enqueue("mark", 2, 0)
        return self.device

    def reached(self, mark):
        return mark <= self.host

    def drain(self):
        self.host = max(self.host, self.device)

    def between(self, start, end):
        return end - start

    def host_time(self):
        return self.host


@pytest.fixture
def clock():
    return SimulatedClock()


def launches(clock, name, count, host_us, device_us):
    return lambda: [clock.enqueue(name, host_us, device_us) for _ in range(count)]


@pytest.mark.parametrize(("count", "host_us"), [(1, 3), (1, 150), (200, 12), (1, 9000)])
def test_the_hosts_time_is_not_counted(clock, count, host_us):
    fns = {"ours": launches(clock, "a", 1, 3, 2.5), "slow": launches(clock, "b", count, host_us, 2)}
    timings = timing.measure(fns, clock, 5, 50)
    assert {name: t.us for name, t in timings.items()} == {"ours": 2.5, "slow": 2 * count}
    assert not any(t.counts_host for t in timings.values())


def test_runs_that_the_host_was_late_for_are_dropped(clock):
    calls = []

    def stalling():
        calls.append(None)
        clock.enqueue("a", 5000 if len(calls) > 5 and len(calls) % 4 else 3, 2)

    (result,) = timing.measure({"a": stalling}, clock, 0, 10).values()
    assert (result.us, result.counts_host) == (2, False)


def test_a_call_that_waits_for_the_device_is_flagged(clock):
    def waiting():
        clock.enqueue("a", 5, 2)
        clock.drain()
        clock.enqueue("a", 5, 2)

    timings = timing.measure({"waits": waiting, "b": launches(clock, "b", 1, 3, 4)}, clock, 0, 10)
    assert (timings["waits"].us, timings["waits"].counts_host) == (9, True)
    assert (timings["b"].us, timings["b"].counts_host) == (4, False)


def test_calls_take_turns_and_each_follows_a_flush(clock):
    timings = timing.measure({n: launches(clock, n, 1, 3, 2) for n in "ab"}, clock, 0, 20)
    runs = timings["a"].runs
    turn = ["flush", "mark", "a", "mark", "flush", "mark", "b", "mark"]
    assert runs > 100
    assert clock.history[-len(turn) * runs :] == turn * runs


def test_a_slow_call_leaves_a_fast_one_its_runs_within_the_budget(clock):
    fns = {"fast": launches(clock, "a", 1, 3, 2), "slow": launches(clock, "b", 1, 3, 1000)}
    timings = timing.measure(fns, clock, 0, 50)
    assert timings["fast"].runs > 10 * timings["slow"].runs >= 200
    assert 50_000 < clock.device < 60_000
