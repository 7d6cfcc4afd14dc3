"""Tuning and `verify()` hand cuTile and TileLang a copy of a model's tensor."""

import cuda.tile as ct
import pytest
import torch
from cuda.tile import launch
from cuda.tile.tune import _tune, exhaustive_search
from state_copies import on_copy
from test_tilelang import fill_function
from tilelang import JITKernel

from kernship.frontends.tilelang.internals import UncompiledKernel


@ct.kernel
def fill(y):
    ct.store(y, (0,), ct.full((8,), 1.0, ct.float32))


def by_attribute(y):
    ct.launch(torch.cuda.current_stream(), (1,), fill, (y,))


def by_name(y):
    launch(torch.cuda.current_stream(), (1,), fill, (y,))


@pytest.mark.parametrize("wrapper", [by_attribute, by_name])
def test_cutile(monkeypatch, wrapper):
    def spy(stream, grid, kernel, values):
        given.extend(values)

    y, given = torch.ones(8), []
    monkeypatch.setattr(ct, "launch", spy)
    monkeypatch.setitem(globals(), "launch", spy)
    assert [id(on_copy(wrapper, y)())] == [*map(id, given)]


def test_cutiles_search(monkeypatch):
    def wrapper(y):
        exhaustive_search([1], torch.cuda.current_stream(), lambda _: (1,), fill, lambda _: (y,))
        y.add_(1)

    y, given = torch.ones(8), []
    monkeypatch.setattr(_tune, "_benchmark", lambda *args: given.extend(args[3]) or 1.0)
    copy = on_copy(wrapper, y)()
    assert {*map(id, given)} == {id(copy)}


def test_tilelang(monkeypatch):
    def wrapper(y):
        kernel(y, y[1:, 0].contiguous(), 1.0)

    y, given, kernel = torch.ones(5, 4), [], UncompiledKernel(fill_function(4), {})
    monkeypatch.setattr(JITKernel, "__call__", lambda _, y, *rest: given.append(y))
    assert [id(on_copy(wrapper, y)())] == [*map(id, given)]
