"""Each random operator follows the distribution that eager PyTorch draws from."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import compile_onnx, dim, export

import kernship as ks

COUNT = 8192


def assert_same_distribution(ours, theirs, what):
    """The two-sample Kolmogorov-Smirnov test, at a level of about 1e-5."""
    assert (ours.shape, ours.dtype, ours.stride()) == (theirs.shape, theirs.dtype, theirs.stride())
    if ours.is_complex():
        ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
    a, b = (t.cpu().double().flatten().sort().values for t in (ours, theirs))
    assert a.isfinite().all(), what
    points = torch.cat([a, b])
    ranks = [torch.searchsorted(t, points, right=True) / len(t) for t in (a, b)]
    assert (ranks[0] - ranks[1]).abs().max() < 3.5 / math.sqrt(len(a)), what


def like(x, dtype=None):
    return torch.empty_like(x, dtype=dtype)


GROUPS = {
    "uniform": lambda x: {
        "rand": torch.rand(x.shape, device=x.device),
        "transposed": torch.rand_like(x.view(64, -1).T),
        "half": like(x, torch.float16).uniform_(-3, 5),
        "double": torch.rand_like(x, dtype=torch.float64),
        "out": torch.rand(x.shape, out=like(x, torch.bfloat16)),
    },
    "normal": lambda x: {
        "randn": torch.randn_like(x),
        "double": like(x, torch.float64).normal_(3, 0.5),
        "tensor mean": torch.normal(x, 2.0),
        "tensor std": torch.normal(1.0, x),
        "broadcast": torch.normal(x[:64, None] * 5, x[:128]),
        "numbers": torch.normal(-1.0, 3.0, x.shape, device=x.device),
    },
    "complex": lambda x: {
        "randn": torch.randn_like(x, dtype=torch.complex64),
        "rand": torch.rand_like(x, dtype=torch.complex128),
    },
    "integers": lambda x: {
        "randint": torch.randint(-3, 4, x.shape, device=x.device),
        "like": torch.randint_like(x, 10),
        "uint8": like(x, torch.uint8).random_(),
        "bool": like(x, torch.bool).random_(),
        "int64": like(x, torch.int64).random_(),
        "every int64": like(x, torch.int64).random_(-(2**63), None),
        "large": torch.randint(2**40, 2**41, x.shape, device=x.device),
        "up to a size": torch.randint(x.shape[0], x.shape, device=x.device, dtype=torch.int32),
    },
    "transformed": lambda x: {
        "exponential": like(x).exponential_(4),
        "geometric": like(x, torch.int32).geometric_(0.2),
        "cauchy": like(x).cauchy_(1, 3),
        "log_normal": like(x, torch.bfloat16).log_normal_(0.5, 0.7),
        "bernoulli": torch.bernoulli(x * x),
        "bernoulli_": like(x, torch.bool).bernoulli_(0.2),
        "a fair coin": like(x).bernoulli_(),
        "part of a tensor": torch.cat([x, x])[::2].exponential_().contiguous(),
    },
    "layers": lambda x: {
        "dropout": F.dropout(x, 0.3),
        "in place": F.dropout(x + 1, 0.6, inplace=True),
        "channels": F.dropout1d(x.view(1, -1, 1), 0.3).flatten(),
        "alpha": F.alpha_dropout(x, 0.2, training=True),
        "rrelu": F.rrelu(x - 0.8, 0.1, 0.9, training=True),
        "gumbel": F.gumbel_softmax(x.view(-1, 2)),
    },
    "poisson": lambda x: {str(r): torch.poisson(x * 0 + r) for r in (0, 0.7, 9.9, 10, 1234.5)},
    "gamma": lambda x: {
        **{str(alpha): torch._standard_gamma(x * 0 + alpha) for alpha in (0.3, 1, 40)},
        "dirichlet": torch._sample_dirichlet(x.view(-1, 4) + 0.5),
    },
    "binomial": lambda x: {
        f"{n}, {p}": torch.binomial(x * 0 + n, x[:1] * 0 + p)
        for n, p in ((5, 0.3), (30, 0.9), (21, 0.5), (1000, 0.8), (7, 1), (7, 0), (0, 0.5))
    },
}


@pytest.mark.parametrize("group", GROUPS)
def test_draws_are_distributed_as_eagers(device, group):
    is_slow = device == "cpu" and group in ("poisson", "gamma", "binomial")
    x = torch.linspace(0, 1, COUNT // 8 if is_slow else COUNT, device=device)
    ours, theirs = ks.jit(GROUPS[group])(x), GROUPS[group](x)
    for name, expected in theirs.items():
        assert_same_distribution(ours[name], expected, name)


@pytest.mark.filterwarnings("ignore:.*out of bounds")
def test_rounding_never_reaches_an_open_bound(device):
    def draw(x):
        coarse = like(x, torch.bfloat16)
        return torch.rand_like(coarse), coarse.clone().random_(990, 1000), coarse.uniform_(1, 1.01)

    unit, whole, narrow = ks.jit(draw)(torch.zeros(COUNT, device=device))
    assert 0.99 < unit.max() < 1
    assert whole.unique().tolist() == [992, 996]
    assert narrow.unique().tolist() == [1]


def test_float64_draws_have_more_digits_than_float32(device):
    x = torch.zeros(64, dtype=torch.float64, device=device)
    for drawn in ks.jit(lambda x: (torch.rand_like(x), torch.randn_like(x)))(x):
        assert (drawn.float().double() != drawn).all()


def test_dropout_scales_what_it_keeps_and_does_nothing_outside_training(device):
    def layers(x):
        return F.dropout(x, 0.25), F.dropout(x, 1.0), F.dropout(x, 0.5, False), F.rrelu(x)

    x = torch.randn(512, device=device).bfloat16()
    x[:8] = math.nan
    some, none, same, leaky = ks.jit(layers)(x)
    kept = some != 0
    torch.testing.assert_close(some[kept], (x * (1 / 0.75))[kept], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(none, x * 0, equal_nan=True)
    torch.testing.assert_close(leaky, F.rrelu(x), equal_nan=True)
    assert some[:8].isnan().all()
    assert same is x


def test_randperm_permutes_at_every_size(device):
    op = ks.jit(lambda x: torch.randperm(x.shape[0], device=x.device, dtype=torch.int32))
    for size in (100, 37, 1, 0):
        order = op(torch.zeros(size, device=device))
        assert order.dtype == torch.int32
        assert sorted(order.tolist()) == [*range(size)]
        assert size < 2 or order.tolist() != [*range(size)]


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (3, False), (200, True)])
def test_multinomial_follows_the_weights(device, count, replacement):
    rows = (10_000 if device == "cuda" else 450) // count
    weights = torch.tensor([0, 5, 1, 0, 2, 12, 0.0], device=device).repeat(rows, 1)
    ours = ks.jit(lambda w: torch.multinomial(w, count, replacement))(weights)
    theirs = torch.multinomial(weights, count, replacement)
    assert ours.unique().tolist() == [1, 2, 4, 5]
    assert_same_distribution(ours, theirs, "all draws")
    assert_same_distribution(ours[:, -1], theirs[:, -1], "the last of each row")
    assert replacement or all(len({*row}) == count for row in ours.tolist())


# On a GPU these are device-side assertions, as in eager, which would end the process's other tests.
@pytest.mark.parametrize(
    ("function", "bad", "cause"),
    [
        (torch.bernoulli, [[0.5, 1.5], [-0.1, 0], [math.nan, 0]], "from 0 to 1"),
        (torch.poisson, [[1, -1.0], [math.nan, 1]], "non-negative"),
        (lambda std: torch.normal(0.0, std), [[1, -1.0]], "std >= 0"),
        (
            lambda weights: torch.multinomial(weights, 1),
            [[0, 0.0], [2, -1.0], [1, math.inf], [math.nan, 1]],
            "invalid multinomial",
        ),
        (lambda w: torch.multinomial(w, 4, True), [[0, 0.0], [2, -1.0]], "invalid multinomial"),
    ],
)
def test_invalid_values_of_parameters_raise(emulated, function, bad, cause):
    op = ks.capture(lambda x: function(x), (torch.ones(2),))
    op(torch.ones(2))
    for values in bad:
        with pytest.raises(ks.Error, match=cause):
            op(torch.tensor(values))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.uniform_(2, 1), "from"),
        (lambda x: x.bernoulli_(1.5), "p to be in"),
        (lambda x: x.normal_(0, -1), "std >= 0"),
        (lambda x: x.exponential_(0), "lambda > 0"),
        (lambda x: x.long().uniform_(), "not implemented for 'Long'"),
        (lambda x: torch.randint(3, 3, (2,)), "less than"),
        (lambda x: torch.randint(0, 300, (2,), dtype=torch.uint8), "out of bounds"),
        (lambda x: torch.multinomial(x, 3), "without replacement"),
        (lambda x: torch.dropout(x, 2, False), "between 0 and 1"),
        (lambda x: x.normal_(generator=torch.Generator()), "is given a generator"),
        (lambda x: (torch.manual_seed(3), torch.rand(2))[1], "sets PyTorch's generator"),
        (lambda x: torch.rand(2**16, 2**17), "more than 2..32"),
    ],
)
def test_what_cannot_be_drawn_is_refused_with_the_users_line(function, cause):
    before = torch.get_rng_state()
    line = function.__code__.co_firstlineno
    with pytest.raises(ks.Error, match=f"(?s)test_random_distributions.py:{line}.*{cause}"):
        ks.capture(function, (torch.ones(2),), archs="sm_90")
    assert torch.equal(torch.get_rng_state(), before)


def test_only_the_sizes_with_too_many_draws_are_refused(device, kind):
    def outer(x):
        return torch.rand(x.shape[0], x.shape[0], device=x.device).amax(1)

    x = torch.zeros(8, device=device)
    run = export(kind, outer, x, dynamic_shapes=({0: dim("n", 2**17)},))
    assert run(x[:5]).unique().shape == (5,)
    with pytest.raises(ks.Error, match=r"more than 2..32"):
        run(x.new_zeros(2**16 + 1))


def test_a_rate_of_dropout_may_be_an_argument(device):
    fast, x = ks.jit(lambda x, p: F.dropout(x, p)), torch.ones(COUNT, device=device)
    for p in (0.5, 0.125):
        assert_same_distribution(fast(x, p), F.dropout(x, p), p)


def test_attention_with_dropout_is_exported(device):
    def attend(q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    # With equal scores and these values, the result is the matrix of weights.
    q, v = torch.zeros(1, 2, 32, 32, device=device), torch.eye(32, device=device).repeat(1, 2, 1, 1)
    weights = compile_onnx(attend, (q, v))(q, v)
    assert weights.unique().tolist() == [0, 1 / 16]
    assert 0.45 < (weights == 0).float().mean() < 0.55


@pytest.mark.parametrize("square", [False, True])
def test_a_stored_draw_fuses_with_its_reduction_down_to_size_1(device, square):
    def draw(x):
        noisy = x + torch.rand_like(x)
        return noisy, noisy.amax(1)

    rows = dim("n")
    sizes = ({0: rows, 1: rows if square else dim("m")},)
    op = ks.capture(draw, (torch.zeros(8, 8, device=device),), sizes)
    for shape in ((5, 5), (1, 1)) if square else ((5, 33), (7, 1), (1, 9)):
        x = torch.arange(math.prod(shape), device=device).float().view(shape)
        noisy, largest = op(x)
        # A draw just under 1 may round the sum up to the next integer, as in eager.
        assert ((x < noisy) & (noisy <= x + 1)).all()
        assert torch.equal(largest, noisy.amax(1))
