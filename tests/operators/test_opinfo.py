"""A seeded share of the comparison with eager on OpInfo's samples, and tests of its judgement."""

import math
import os
import subprocess
import sys

import pytest
import torch
from operators.opinfo import cases, eager, judging, report, trial
from support import ROOT
from torch.utils import _pytree as pytree

SHARE = 0.15  # of about 2,700 cases: one sample of each operator, in two dtypes, on two targets


def test_a_share_of_the_samples_agrees_with_eager(device, tmp_path):
    """It runs in processes of its own, which a failed device-side assertion may end."""
    out = tmp_path / "records.jsonl"
    options = ["--samples=1", f"--share={SHARE}", f"--device={device}", "--jobs=1", f"--out={out}"]
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-m", "operators.opinfo", *options],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    records = [*map(report.Record.from_json, out.read_text().splitlines())]
    assert sum(record.compared for record in records) > 400, done.stdout
    assert report.share_that_ran(records) >= 0.95, done.stdout


class StandIn:
    """The little of an OpInfo entry that judging reads."""

    def __init__(self, function):
        self.op, self.full_name = function, function.__name__


class UnaryUfuncInfo(StandIn):
    """Judging knows an elementwise operator by the name of its entry's class."""


def verdict(kind, operator, ours, x):
    """How `ours(x)` differs from `operator(x)`, or None."""
    case = cases.Case(cases.Entry(kind(operator)), x.dtype, 0, 0, *pytree.tree_flatten((x, (), {})))
    got = eager.outcome(lambda x: pytree.tree_leaves(ours(x)), [x], "cpu")
    return trial.difference(case, [x], got, *eager.reference(case, [x], "cpu"), "cpu")


def last_of_equals(x):
    values, indices = x.flip(0).sort(stable=True)
    return values, len(x) - 1 - indices


CANCELLING = torch.tensor([1e4, 1e-3, -1e4, 2e-3] * 8)
TIES = torch.tensor([2.0, 1.0, 2.0, 1.0])


@pytest.mark.parametrize(
    ("kind", "operator", "ours", "x"),
    [
        (StandIn, torch.sum, lambda x: x.sort().values.cumsum(0)[-1] + 1e-3, CANCELLING),
        (StandIn, torch.sort, last_of_equals, TIES),
        (StandIn, torch.rand_like, torch.rand_like, TIES),
        (UnaryUfuncInfo, torch.exp, lambda x: x.exp().nextafter(x), TIES),
    ],
)
def test_rounding_and_open_choices_are_accepted(kind, operator, ours, x):
    assert verdict(kind, operator, ours, x) is None


@pytest.mark.parametrize(
    ("kind", "operator", "ours", "x"),
    [
        (UnaryUfuncInfo, torch.log1p, lambda x: (1 + x).log(), torch.tensor([1e-8, 5.0])),
        (UnaryUfuncInfo, torch.neg, lambda x: 0 - x, torch.zeros(1)),
        (UnaryUfuncInfo, torch.exp, lambda x: x.float().exp().double(), TIES.double()),
        (UnaryUfuncInfo, torch.exp, lambda x: x.exp().double(), TIES),
        (UnaryUfuncInfo, torch.abs, lambda x: x.float().long(), torch.tensor([2**24 + 1])),
        (StandIn, torch.mean, lambda x: x.sum() / len(x), torch.full((2000,), 50.0).half()),
        (StandIn, torch.sum, lambda x: x.half().sum().float(), TIES / 7),
        (StandIn, torch.amax, lambda x: x.nan_to_num().amax(), torch.tensor([1, math.nan])),
        (StandIn, torch.sort, lambda x: (x.sort().values, torch.tensor([1, 1, 0, 2])), TIES),
        (StandIn, torch.sort, lambda x: (x.sort().values, torch.arange(4)), TIES),
        (StandIn, torch.clone, lambda x: x.zero_() + TIES, TIES),
    ],
)
def test_faults_are_found(kind, operator, ours, x):
    assert verdict(kind, operator, ours, x)


@pytest.mark.parametrize(
    ("on_gpu", "on_cpu", "accepted"),
    [(math.nan, math.inf, True), (math.nan, 0.0, True), (-0.0, 0.0, True), (1.0, 2.0, False)],
)
def test_the_cpu_counts_only_where_pytorch_leaves_the_result_open(on_gpu, on_cpu, accepted):
    expected, ours = [torch.tensor([on_gpu])], [torch.tensor([on_cpu])]
    terms = {"epsilon": 2.0**-23, "elementwise": True, "signed_zeros": True}
    assert judging.different_values(ours, expected, list, lambda: None, **terms)
    assert accepted != bool(judging.different_values(ours, expected, list, lambda: ours, **terms))
