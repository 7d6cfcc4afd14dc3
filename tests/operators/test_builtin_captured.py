"""The built-in kernels inside ops, at sizes other than the example's."""

import pytest
import torch
import torch.nn.functional as F
from builtin_support import awkward, moved
from support import dim

import kernship as ks


def serves(device, function, make, example, others, dynamic):
    """Capture at the sizes `example`, and compare with the CPU at each of `others`."""
    op = ks.capture(function, moved(make(*example), device), dynamic)
    for sizes in (example, *others):
        inputs = make(*sizes)
        actual = moved(op(*moved(inputs, device)), "cpu")
        torch.testing.assert_close(actual, function(*inputs), equal_nan=True, rtol=1e-4, atol=1e-4)


ROWS, COLUMNS = dim("rows", low=0), dim("columns", high=2**20, low=0)


def test_sort_of_any_length(device):
    serves(
        device,
        lambda x: tuple(x.sort(stable=True, descending=True)),
        lambda *shape: (awkward(shape),),
        (2, 9),
        [(0, 4), (3, 0), (1, 1), (2, 256), (2, 257), (1, 1100)],
        ({0: ROWS, 1: COLUMNS},),
    )


def test_topk_of_rows_far_shorter_than_the_example(device):
    serves(
        device,
        lambda x: tuple(x.topk(5)),
        lambda *shape: (torch.randn(shape),),
        (2, 5000),
        [(0, 9), (1, 5), (3, 70), (1, 40000)],
        ({0: ROWS, 1: dim("columns", high=2**20, low=5)},),
    )


def test_topk_with_k_as_an_argument(device):
    x, best = torch.randn(2, 100, device=device), ks.jit(lambda x, k: x.topk(k).indices)
    for k in (5, 7, 50, 70):
        assert torch.equal(best(x, k), x.topk(k).indices)


def test_long_scan_of_short_rows(device):
    serves(
        device,
        lambda x: x.cumsum(1),
        lambda *shape: (torch.randint(-9, 9, shape, dtype=torch.int32),),
        (2, 9000),
        [(0, 9), (2, 0), (1, 1), (1, 20000)],
        ({0: ROWS, 1: COLUMNS},),
    )


def test_pools_of_any_image(device):
    def pools(x):
        pooled = F.adaptive_avg_pool2d(x, 3), F.max_pool2d(x, 3, 2, 1)
        return *pooled, *F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)

    serves(
        device,
        pools,
        lambda images, height: (torch.randn(images, 2, height, 7),),
        (2, 9),
        [(0, 4), (1, 2), (3, 30)],
        ({0: ROWS, 2: dim("height", low=2)},),
    )


def test_interpolation_of_any_image(device):
    def resize(x):
        return (
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, scale_factor=1.7, mode="nearest"),
            F.interpolate(x, size=(4, 5), mode="nearest-exact"),
        )

    def make(height):
        x = torch.randn(1, 2, height, 3)
        x[0, 1] = torch.inf
        return (x.index_fill(3, torch.tensor([0, 1]), 0).index_fill(2, torch.tensor([0, 1]), 0),)

    serves(device, resize, make, (6,), [(3,), (17,)], ({2: dim("height", low=3)},))


def test_resizing_an_empty_image_is_an_error(emulated):
    def resize(x):
        return F.interpolate(x, size=(3, 3), mode="bicubic")

    op = ks.capture(resize, (torch.randn(1, 2, 4, 4),), ({2: dim("height", low=0)},))
    with pytest.raises(ks.Error):
        op(torch.empty(1, 2, 0, 4))


def test_routing_tokens_to_experts(device):
    def route(scores, tokens):
        experts = scores.topk(2).indices.flatten()
        counts = torch.histc(experts.float(), bins=8, min=0, max=7)
        order = experts.argsort(stable=True)
        sums = tokens.new_zeros(8, 4).index_add(0, experts[order], tokens[order // 2])
        return counts, sums

    serves(
        device,
        route,
        lambda rows: (torch.randn(rows, 8), torch.randint(9, (rows, 4)).bfloat16()),
        (6,),
        [(0,), (1,), (40,)],
        ({0: ROWS}, {0: ROWS}),
    )


def test_histogram_of_integers(device):
    """The CPU has no such kernel, but a GPU does, and mixtures of experts rely on it."""
    count = ks.jit(lambda experts: torch.histc(experts, bins=8, min=0, max=7))
    for tokens in (6, 50):
        experts = torch.randint(8, (tokens,), dtype=torch.int32, device=device)
        assert torch.equal(count(experts), experts.bincount(minlength=8).int())


def test_operators_whose_forms_in_pytorch_read_values(device):
    def summarise(x):
        return x.quantile(0.3), torch.combinations(x, 2), torch.nonzero_static(x > 0, size=4)

    serves(
        device, summarise, lambda n: (torch.randn(n),), (5,), [(2,), (9,)], ({0: dim("n", low=2)},)
    )


def test_masked_scatter_of_any_count(device):
    def make(rows, count):
        return torch.randn(rows, 3), torch.arange(rows)[:, None] < count, torch.randn(count, 3)

    dynamic = ({0: ROWS}, {0: ROWS}, {0: dim("count", low=0)})
    serves(device, torch.masked_scatter, make, (6, 2), [(0, 0), (4, 0), (1, 1), (9, 12)], dynamic)
