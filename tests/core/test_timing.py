"""ks.do_bench. The clock is faked where the result matters, so nothing here depends on speed."""

import itertools
import math

import pytest
import torch

import kernship as ks


@pytest.mark.parametrize(
    ("fn", "options", "cause"),
    [(None, {}, "takes a function"), (int, {"rep_ms": -1}, "durations"), (int, {}, "needs a GPU")],
)
def test_what_cannot_be_timed_is_refused(emulated, fn, options, cause):
    with pytest.raises(ks.Error, match=rf"test_timing\.py:\d+: .*{cause}"):
        ks.do_bench(fn, **options)


@pytest.mark.gpu
def test_it_runs_the_function_and_gives_a_duration():
    x, calls = torch.zeros(1024, device="cuda"), []
    result = ks.do_bench(lambda: calls.append(x.add_(1)), warmup_ms=1, rep_ms=5)
    assert isinstance(result, float) and 0 < result < math.inf
    assert x[0].item() == len(calls) > 5


@pytest.mark.gpu
def test_it_flushes_before_each_run_and_takes_the_median_in_microseconds(monkeypatch):
    order, readings, real_sum = [], itertools.cycle([2.0, 2.0, 2.0, 90.0, 1.0]), torch.Tensor.sum
    cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size

    def flush(tensor):
        order.append("f" if tensor.nbytes > cache_bytes else "?")
        return real_sum(tensor)

    monkeypatch.setattr(torch.Tensor, "sum", flush)
    monkeypatch.setattr(torch.cuda.Event, "record", lambda _: order.append("|"))
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda *_: next(readings))
    assert ks.do_bench(lambda: order.append("x"), warmup_ms=0, rep_ms=0) == 2000
    assert "".join(order).count("f|x|") == "".join(order).count("|x|") >= 5
