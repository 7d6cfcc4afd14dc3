"""The conformance suite through the test host, with each plugin interface."""

import pytest

from kernship.testing.conformance import CASES, run_case


@pytest.mark.parametrize("name", CASES)
def test_case(device, tensorrt, plugin_api, name):
    outcome = run_case(CASES[name], "tensorrt")
    if outcome.status == "skipped":
        pytest.skip(outcome.detail)
    assert outcome.status == "passed", outcome.detail
