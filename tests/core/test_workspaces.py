"""A tensor that is kept from the first call is exported only if it carries nothing to the next."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from support import refused_at

import kernship as ks
from kernship.testing.conformance.kernels import affine, affine_into

UP_TO_16 = ({0: torch.export.Dim("n", min=1, max=16)},)


class Model(torch.nn.Module):
    def __init__(self, step, make=torch.empty):
        super().__init__()
        self.step, self.make, self.kept = step, make, None

    def forward(self, x):
        if self.kept is None:
            self.kept = self.make(64)  # refused
        return self.step(x, self.kept)


@triton.jit
def put_kernel(x, y, count, HOW: tl.constexpr):
    index = tl.arange(0, 16)
    value = tl.load(x + index, index < count)
    if HOW == "adds":
        tl.store(y + index, value + tl.load(y + index), index < count)
    elif HOW == "atomic":
        tl.atomic_add(y + index, value, index < count)
    elif HOW == "positive":
        tl.store(y + index, value, (index < count) & (value > 0))
    elif HOW == "branch":
        if tl.load(x) > 0:
            tl.store(y + index, value, index < count)
    elif HOW == "gaps":
        tl.store(y + 2 * index, value, index < count)
    elif HOW == "short":
        tl.store(y + index, value, index < count - 1)
    elif HOW == "loop":
        for start in range(0, count, 4):
            part = start + tl.arange(0, 4)
            tl.store(y + part, tl.load(x + part, part < count), part < count)
    elif HOW == "tile":
        rows, columns = index[:, None], tl.arange(0, 4)[None, :]
        tl.store(y + rows * 3 + columns, value[:, None], (rows < count) & (columns < 3))


def by_kernel(how, width=1):
    def step(x, kept):
        put_kernel[(1,)](x, kept, len(x), how)
        return kept[: len(x) * width] * 2

    return pytest.param(step, id=how)


def reads_past_a_copy(x, kept):
    kept[: len(x)] = x
    return kept[:16] * 2


def reads_past_a_launch(x, kept):
    affine_into(x, kept, 2.0, 0.0)
    return affine(kept[:16], 1.0, 0.0)


def clears_another_part(x, kept):
    kept[32:] = 0
    return kept[: len(x)].add_(x) * 2


def returns_it(x, kept):
    kept[: len(x)] = x
    return kept


def reads_on_another_path(x, kept):
    if len(x) > 4:
        kept[:4] = x[:4]
    return kept[:4] * 2


CARRY = [reads_past_a_copy, reads_past_a_launch, clears_another_part, returns_it]
CARRY += map(by_kernel, ["adds", "atomic", "positive", "branch", "gaps", "short"])


@pytest.mark.parametrize("step", CARRY)
def test_what_an_earlier_call_wrote_may_be_read(emulated, step):
    with refused_at(Model.forward, "self.kept, and a later call depends on that"):
        ks.capture(Model(step), (torch.ones(8),), UP_TO_16)


@pytest.mark.parametrize("make", [torch.empty, torch.zeros])
def test_one_path_reads_what_another_wrote(emulated, make):
    with refused_at(Model.forward, "self.kept, and a later call depends on that"):
        ks.capture(Model(reads_on_another_path, make), (torch.ones(8),), UP_TO_16)


def zeroes_first(x, kept):
    put_kernel[(1,)](x, kept.zero_(), len(x), "atomic")
    return kept * 2


def writes_in_parts(x, kept):
    kept[: len(x)] = x
    kept[len(x) :] = 3
    return kept * 2


def writes_a_column(x, kept):
    kept.view(16, 4)[: len(x), 1] = x
    return kept.view(16, 4)[: len(x), 1] * 2


def passes_between_kernels(x, kept):
    affine_into(x, kept, 2.0, 0.0, block=4)
    return affine(kept[: len(x)], 3.0, 1.0)


SCRATCH = [zeroes_first, writes_in_parts, writes_a_column, passes_between_kernels]


@pytest.mark.parametrize("step", [*SCRATCH, by_kernel("loop"), by_kernel("tile", 3)])
def test_scratch_is_exported(emulated, step):
    make = torch.zeros if step is zeroes_first else torch.empty
    op, eager = ks.capture(Model(step, make), (torch.ones(8),), UP_TO_16), Model(step, make)
    for n in (16, 3, 1):
        assert op(torch.arange(1.0, n + 1)).tolist() == eager(torch.arange(1.0, n + 1)).tolist()


@functools.cache
def of_size(n):
    return torch.zeros(n)


def test_a_tensor_that_is_cached_by_its_size(emulated):
    def adds(x):
        return of_size(len(x)).add_(x) * 2  # refused

    with refused_at(adds, "a tensor in the cache of of_size"):
        ks.capture(adds, (torch.ones(8),), UP_TO_16)
    op = ks.capture(lambda x: of_size(len(x)).copy_(x) * 2, (torch.ones(8),), UP_TO_16)
    assert op(torch.ones(3)).tolist() == [2] * 3
