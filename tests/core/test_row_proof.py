"""Requests share a batch only if the data flow proves that each gets the result it would alone."""

import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from support import ROWS, dim
from torch import nn

import kernship as ks
from kernship.onnx.model import onnx_options
from kernship.onnx.rows.proof import batching_obstacle
from kernship.testing.conformance.kernels import add_one
from kernship.tracing.declared import DeclaredSizes
from kernship.tracing.driver import traced

GENERATOR = torch.Generator().manual_seed(0)
W, TABLE = torch.randn(4, 4, generator=GENERATOR), torch.randn(8, 4, 4, generator=GENERATOR)
ORDER = torch.tensor([2, 0, 3, 1])


def obstacle(model, shape=(2, 4, 4), sizes=None):
    options = onnx_options(DeclaredSizes((sizes or {0: dim("rows", 6)},)), ["sm_90"])
    with traced(lambda x: model(x), (torch.ones(shape),), options) as tracing:
        job, paths = tracing.job, tracing.paths
        return batching_obstacle(job.signature, paths.traces, paths.gaps, job.site)


@torch.no_grad()
def rows_are_independent(model, shape=(2, 4, 4)):
    x = torch.randn(6, *shape[1:], generator=torch.Generator().manual_seed(1))
    alone = torch.cat([model(row.clone()) for row in x.split(1)])
    together = ((model(x[:count].clone()), alone[:count]) for count in range(2, 7))
    return all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True)
        for a, b in together
    )


def written(x, where, value):
    y = x.clone()
    y[where] = value
    return y


def attention(x):
    rows, length, _ = x.shape
    q, k, v = (F.linear(x, w).view(rows, length, 2, 2).transpose(1, 2) for w in TABLE[:3])
    scores = q.reshape(rows * 2, length, 2).bmm(k.reshape(rows * 2, length, 2).mT)
    return (scores.softmax(-1).view(rows, 2, length, length) @ v).transpose(1, 2).flatten(2)


def aliased_only_for_one_row(x):
    y = x + 0
    y.transpose(0, 1).contiguous().add_(1)
    return y


# Each takes and gives [rows, 4, 4].
SEPARATE = [
    lambda x: (x / x.abs().amax((1, 2), keepdim=True) * 7).round(),
    lambda x: F.linear(x.view(-1, 4), W, W[0]).relu_().view(len(x), -1).view_as(x),
    lambda x: x.transpose(0, 1).reshape(-1, 4).softmax(1).view(4, -1, 4).transpose(0, 1),
    lambda x: (W @ x.flatten(1)[:, :4].T).T[:, None] + x,
    lambda x: torch.einsum("b...j,jk->b...k", x, W) + torch.einsum("bij,bjk->bik", x, x),
    lambda x: x.transpose(0, 1).sum(0)[:, None] + x.var(-1)[..., None] + (x @ W[0])[:, None],
    lambda x: torch.cat([W[:1].expand(len(x), 1, 4), x[:, 2:], W[1].repeat(len(x), 1, 1)], 1),
    lambda x: torch.stack([x, -x]).mean(0) + x.new_ones(len(x), 4, 1),
    lambda x: x.gather(2, x.argsort(2)) + x.scatter(1, x.argsort(1), x) + x.topk(4).values,
    lambda x: x[:, ORDER] + x.index_select(2, ORDER) + W[x.argmax(1)] + F.embedding(x.argmin(1), W),
    lambda x: x.flip(1).roll(1, 2).cumsum(1).tril() + F.pad(x, (1, -1)),
    lambda x: written(x, (slice(None), 0), x[:, 1] * 2) + written(x, (..., slice(2)), 0),
    lambda x: F.instance_norm(x, weight=W[0]) + F.rms_norm(x, [4]) + F.layer_norm(x, [4, 4]),
    lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :1] > -9),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1).half().float(),
    attention,
]
MIXING = [
    (lambda x: (x / x.abs().max() * 127).round() * x.abs().max() / 127, "max may work across"),
    (lambda x: x.clamp(max=x.sum()), "sum may work across"),
    (lambda x: x.softmax(0), "softmax may work across"),
    (lambda x: x.cumsum(-3), "cumsum may work across"),
    (lambda x: x.roll(1), "roll may work across"),
    (lambda x: x.flip(0), "flip may work across"),
    (lambda x: x - x[:1], "only some of the rows"),
    (lambda x: written(x, 0, 0), "only some of the rows"),
    (lambda x: x / x.shape[0], "div uses the number of rows"),
    (lambda x: x + torch.full((1,), x.shape[0]), "a fill uses the number of rows"),
    (lambda x: x + torch.arange(x.shape[0])[:, None, None], "arange uses the number of rows"),
    (lambda x: x + TABLE[: x.shape[0]], "slice .* does not keep the rows apart"),
    (lambda x: TABLE.gather(2, x.argsort(2)), "gather may work across"),
    (lambda x: x * 2 if x.shape[0] > 4 else x, "may depend on the number of rows"),
    (lambda x: x.mT if x.shape[0] == 1 else x, "may depend on the number of rows"),
    (aliased_only_for_one_row, "may depend on the number of rows"),
    (lambda x: x.transpose(0, 1).reshape(x.shape), "does not keep the rows apart"),
    (lambda x: x.view(4, -1, 4).transpose(0, 1), "does not keep the rows apart"),
    (lambda x: x.transpose(0, 1).reshape(-1, 4).add(x.view(-1, 4)).view_as(x), "different rows"),
    (lambda x: (x[:, None] * x).sum(1), "mul combines different rows"),
    (lambda x: x + x[:, 0].T @ x[:, 0], "matmul may work across"),
    (lambda x: x + torch.einsum("bij,bjk->ik", x, x), "einsum may work across"),
    (lambda x: F.batch_norm(x, None, None, training=True), "batch_norm.* may work across"),
    (lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(0, 1), "across"),
    (lambda x: x.as_strided(x.shape, (1, 1, 1)), "other strides"),
]


@pytest.mark.parametrize("model", SEPARATE)
def test_operators_that_keep_rows_apart(model):
    assert rows_are_independent(model)
    assert obstacle(model) == ""


@pytest.mark.parametrize(("model", "why"), MIXING)
def test_operators_that_mix_rows(model, why):
    assert not rows_are_independent(model)
    assert re.search(why, obstacle(model))


def test_ordinary_models_are_proved():
    images = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Dropout(), nn.Linear(4, 2), nn.PReLU(), nn.LogSoftmax(1)),
    )
    assert obstacle(images.eval(), (2, 3, 8, 8), ROWS[0]) == ""
    lengths = {0: dim("rows"), 1: dim("length")}
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    for model in (encoder, attention, lambda x: x[:, 0].contiguous()):
        assert obstacle(model, (2, 5, 4), lengths) == ""
    for first in (True, False):
        lstm = nn.LSTM(4, 4, batch_first=first)
        assert bool(obstacle(lambda x: lstm(x)[0])) != first  # noqa: B023


def refusing_three_rows(x):
    assert x.shape[0] != 3
    return x


def asserting_a_total(x):
    torch._assert_async(x.sum() < 100)
    return x


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (add_one, "it is not known whether the kernel"),
        (lambda x: x.renorm(2, 0, 1), "it is not known whether renorm"),
        (lambda x: x + torch.rand(4), "draws random numbers"),
        (refusing_three_rows, "cannot run where rows == 3"),
        (asserting_a_total, "sum may work across"),
    ],
)
def test_what_is_unknown_is_not_proved(model, why):
    assert why in obstacle(model)


def random_step(choose):
    """An operator along random dimensions. All but the rows have size 4, so most shapes agree."""
    a, b = choose.randrange(3), choose.randrange(3)
    return choose.choice(
        [
            lambda x: x.transpose(a, b).softmax(-1).transpose(a, b),
            lambda x: x.transpose(a, b).reshape(x.shape),
            lambda x: (
                x.movedim(a, b).flatten(0, 1).cumsum(1).view_as(x.movedim(a, b)).movedim(b, a)
            ),
            lambda x: x - x.transpose(0, a).mean(b, keepdim=True).transpose(0, a),
            lambda x: x * x.select(a, 0).unsqueeze(a),
            lambda x: x.sort(a).values + x.flip(b),
            lambda x: written(x.transpose(0, a), (slice(None),) * b + (0,), 1).transpose(0, a),
            lambda x: torch.cat([x, x], a).chunk(2, a)[1],
            lambda x: torch.stack([x, x * x], a).sum(a),
            *choose.sample(SEPARATE, 3),
        ]
    )


def test_no_random_program_that_mixes_rows_is_proved():
    verdicts = []
    for seed in range(int(os.environ.get("KERNSHIP_TEST_SEEDS", "24"))):
        choose = random.Random(seed)
        first, second = random_step(choose), random_step(choose)

        def model(x, first=first, second=second):
            return second(first(x).contiguous())

        verdicts.append(proved := not obstacle(model))
        assert not proved or rows_are_independent(model), seed
    assert {*verdicts} == {True, False}


def test_a_repository_batches_what_is_proved_or_asked_for(emulated, tmp_path, capfd):
    def batches(model, **options):
        ks.compile(model, (torch.ones(2, 4),), "m", ["onnx"], dynamic_shapes=ROWS)
        config = ks.model_repository("m", tmp_path / "models", **options).read_text()
        assert ("dynamic_batching" in config) == ("max_batch_size: 64" in config)
        return "dynamic_batching" in config

    def quantised(x):
        scale = x.abs().max() / 32767
        return (x / scale).round() * scale

    assert batches(lambda x: F.linear(x, W))
    assert not batches(lambda x: F.linear(x, W), batching=False)
    assert "will not share" not in capfd.readouterr().err
    assert not batches(quantised)
    line = quantised.__code__.co_firstlineno + 1
    assert f"test_row_proof.py:{line}: max may work across the rows" in capfd.readouterr().err
    assert not batches(add_one)
    assert "--batching on" in capfd.readouterr().err
    assert batches(add_one, batching="on")


def test_a_kill_never_leaves_a_mixing_model_under_a_batching_config(
    emulated, tmp_path, monkeypatch
):
    def export(model, folder):
        x = torch.ones(2, 4)
        return ks.compile(
            model, (x,), "m", ["onnx"], dynamic_shapes=ROWS, out_dir=tmp_path / folder
        )

    def then_look(source, target, replace=os.replace):
        replace(source, target)
        is_mixing = ks.load(config.parent / "1").manifest.id == mixing.manifest.id
        seen.add((is_mixing, "dynamic_batching" in config.read_text()))

    proved, mixing = export(lambda x: x.softmax(1), "a"), export(lambda x: x.softmax(0), "b")
    config, seen = ks.model_repository(proved, tmp_path / "models"), set()
    monkeypatch.setattr(os, "replace", then_look)
    for compiled in (mixing, proved):
        ks.model_repository(compiled, tmp_path / "models")
    assert seen == {(False, True), (False, False), (True, False)}
