import pytest

from kernship.testing.conformance import BACKENDS, CASES, ConformanceCase, run_case
from kernship.testing.conformance.kernels import add_one


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "tensorrt"])
def test_case(device, backend, name):
    outcome = run_case(CASES[name], backend)
    if outcome.status == "skipped":
        pytest.skip(outcome.detail)
    assert outcome.status == "passed", outcome.detail


def test_a_wrong_result_fails_its_case(emulated):
    @ConformanceCase
    def wrong(t):
        x = t.randn(5)
        t.agrees(t.export(add_one, x), add_one, lambda x: x + 2, x)

    assert run_case(wrong, "op").status == "failed"
