import importlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import compile_onnx, dim, node_ops

import kernship as ks
from kernship.kernels import attention
from kernship.kernels._shared.hopper import SHARED_BYTES
from kernship.kernels.attention.hopper._attention_reference import assert_attention

module = importlib.import_module(attention.__module__)


def random(*shape, device="cpu"):
    return torch.randn(*shape, dtype=torch.bfloat16, device=device)


def packing(queries, keys, device="cpu"):
    offsets = {"cu_seqlens_q": queries, "cu_seqlens_k": keys}
    return {
        name: torch.tensor(at, dtype=torch.int32, device=device) for name, at in offsets.items()
    }


def checked(q, k, v, **options):
    out = attention(q, k, v, **options)
    assert_attention(out, q, k, v, **options)
    return out


X, PACKED, TWO = random(2, 5, 4, 64), random(5, 4, 64), packing([0, 2, 5], [0, 2, 5])
BAD = {
    "q must be torch.bfloat16 or": lambda: attention(X.float(), X, X),
    "v must be torch.bfloat16, got": lambda: attention(X, X, X.half()),
    r"q must be \[batch, tokens": lambda: attention(PACKED, PACKED, PACKED),
    r"k must be \[tokens, heads, size\] with": lambda: attention(PACKED, X, X, **TWO),
    "head size must be 64 or 128": lambda: attention(*[X[..., :32]] * 3),
    "k must have shape": lambda: attention(X, X[:1], X[:1]),
    "v must have shape": lambda: attention(X, X, X[:, :4]),
    "heads must divide": lambda: attention(X, X[:, :, :3], X[:, :, :3]),
    r"at most 2\^30 tokens": lambda: attention(X, *[X[:, :1].expand(2, 2**30 + 1, 4, 64)] * 2),
    "scale must be positive": lambda: attention(X, X, X, scale=0.0),
    "between 1e-30 and 1e30": lambda: attention(X, X, X, scale=math.nan),
    "give both": lambda: attention(*[PACKED] * 3, cu_seqlens_q=TWO["cu_seqlens_q"]),
    "cu_seqlens_k must be torch.int32": lambda: attention(
        *[PACKED] * 3, **TWO | {"cu_seqlens_k": torch.tensor([0, 2, 5])}
    ),
    r"must be \[sequences \+ 1\]": lambda: attention(*[PACKED] * 3, **packing([], [])),
    "cu_seqlens_k must have shape": lambda: attention(*[PACKED] * 3, **packing([0, 5], [0])),
}


@pytest.mark.parametrize("cause", BAD)
def test_refused(cause, emulated):
    with pytest.raises(ks.Error, match=cause):
        BAD[cause]()


def test_another_gpu_is_refused():
    with pytest.raises(ks.Error, match="sm_90a"):
        ks.capture(lambda x: attention(x, x, x), (X,), archs=["sm_80"])


def test_an_address_that_tma_cannot_take_is_refused(hopper):
    x = X.to(hopper)
    with pytest.raises(ks.Error, match="16"):
        attention(x, x.new_zeros(x.numel() + 1)[1:].view(x.shape), x)


def test_every_tuning_fits_in_shared_memory():
    for size, causal, ragged in itertools.product((64, 128), (False, True), (False, True)):
        assert module._shared_bytes(size, module._tuning(size, causal, ragged)) <= SHARED_BYTES


@pytest.mark.parametrize("ragged", [False, True])
def test_one_export_serves_other_batches_and_lengths(ragged, hopper):
    def case(queries, keys):
        cfg = module._config("", queries, 2, 1, 64, keys=keys, causal=True, ragged=ragged)
        return cfg, module.prepare_data(**cfg)

    cfg, data = case([5] * 2, [7] * 2)
    shapes = module.get_dynamic_shapes(**cfg)
    op = ks.capture(
        module.get_kernel(**cfg), (*data.values(),), [*map(shapes.get, data)], ["sm_90"]
    )
    for lengths in ([1], [1]), ([70] * 3, [130] * 3), ([200], [9]), ([3], [0]), ([0], [3]):
        cfg, data = case(*lengths)
        data = {name: x if x is None else x.to(hopper) for name, x in data.items()}
        module.check_correctness(data | {"out": op(*data.values())}, **cfg)


def test_exports_inside_a_model():
    def layer(qkv):
        return attention(*qkv.tanh().split([4, 2, 2], 2), causal=True) + 1

    shapes = ({0: dim("batch"), 1: dim("tokens", 2**15)},)
    model = compile_onnx(
        layer, (random(2, 5, 8, 128).half(),), dynamic_shapes=shapes, archs=["sm_90"]
    )
    (op,) = node_ops(model)
    assert sum(not variant["refusal"] for variant in op.summary()["variants"]) == 1


VIEWS = {
    "fused": lambda x: x[:, :, :4].split([2, 1, 1], 2),
    "head-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2).split(2, 2),
    "one batch of keys": lambda x: [x[:, :, :2], *x[:1, :, 2:4].expand(2, -1, -1, -1).split(1, 2)],
    "every other token": lambda x: x[:, ::2].split(2, 2),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_are_read_in_place(name, hopper):
    views = VIEWS[name](random(2, 37, 6, 64, device=hopper))
    checked(*views)
    op = ks.capture(lambda *views: attention(*views), (*views,), archs=["sm_90"])
    steps = [step["kind"] for variant in op.summary()["variants"] for step in variant["steps"]]
    assert steps == ["launch"]


def test_strides_that_tma_cannot_take_are_copied(hopper):
    q, k = random(1, 9, 2, 67, device=hopper)[..., :64], random(1, 20, 64, 2, device=hopper).mT
    checked(q, k, random(1, 20, 2, 128, device=hopper)[..., ::2])


@pytest.mark.parametrize("causal", [False, True])
def test_the_unused_part_of_a_cache_is_not_seen(causal, hopper):
    k, v = cache = random(2, 2, 150, 1, 128, device=hopper)
    cache[:, :, :3] = cache[:, :, 140:] = math.nan
    checked(random(2, 20, 1, 128, device=hopper), k[:, 3:140], v[:, 3:140], causal=causal)


@pytest.mark.parametrize(("causal", "size"), [(False, 64), (True, 128)])
def test_neighbours_change_no_bit_of_a_sequence(causal, size, hopper):
    q, k, v = (3 * random(tokens, 1, size, device=hopper) for tokens in (60, 330, 330))
    options = packing([0, 20, 41, 60], [0, 10, 310, 330], hopper) | {"causal": causal}
    expected = checked(q, k, v, **options)[20:41]
    q[:20] *= 50
    for garbage in math.nan, math.inf:
        k[:10] = k[310:] = v[:10] = v[310:] = q[41:] = garbage
        assert torch.equal(attention(q, k, v, **options)[20:41], expected)


LOW, HIGH = -(2**31), 2**31 - 1


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (([0, 100, 40, 150], [0, 90, 20, 60]), ([0, 100, 100, 150], [0, 90, 90, 90])),
        (([LOW, -1, 30, HIGH], [-7, 5, HIGH, LOW]), ([0, 0, 30, 150], [0, 5, 140, 140])),
        (([150, 100, 50, 0], [0, 50, 100, 140]), ([150] * 4, [0, 50, 100, 140])),
        (([9, 20, 70, 80], [HIGH, 0, 10, 20]), ([9, 20, 70, 80], [140] * 4)),
        (([30], [30]), ([0], [0])),
    ],
)
def test_bad_offsets_are_clamped_and_put_in_order(given, meant, hopper):
    q, k, v = (random(tokens, 1, 128, device=hopper) for tokens in (150, 140, 140))
    out = attention(q, k, v, **packing(*given, hopper))
    assert_attention(out, q, k, v, **packing(*meant, hopper))


def test_offsets_may_have_gaps(hopper):
    x, spaced = random(9, 1, 64, device=hopper), packing([0, 9, 4, 9, 9], [0, 9, 7, 9, 9], hopper)
    checked(x, x, x, **{name: offsets[::2] for name, offsets in spaced.items()})


def test_a_nan_reaches_the_rows_that_see_it_and_not_those_that_see_nothing(hopper):
    q, k, v = (random(1, tokens, 2, 64, device=hopper) for tokens in (40, 30, 30))
    k[0, 12, 0, 5] = v[0, 0, 1] = math.nan
    out = attention(q, k, v, causal=True)[0]
    assert (out[:10] == 0).all()
    assert out[10:22, 0].isfinite().all()
    assert out[22:, 0].isnan().all()
    assert out[10:, 1].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_huge_scores_give_the_best_keys_value_or_no_number(dtype, hopper):
    q, k, v = (random(1, tokens, 1, 64, device=hopper).to(dtype) for tokens in (64, 200, 200))
    best = v[0, (q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(1)]
    for scale, must in (1e5, True), (1e8, False), (1e12, False):
        out = attention(q, k, v, scale=scale)[0]
        right = torch.isclose(out, best, rtol=2 * torch.finfo(dtype).eps, atol=0)
        assert (right if must else right | ~out.isfinite()).all()


@pytest.mark.parametrize("keys", [1, 8])
def test_weights_near_the_top_of_float32_never_give_zeros(keys, hopper):
    # Rounding leaves such scores up to 256 above their shift. Equal keys make the total overflow.
    q, k = (random(1, tokens, 1, 64, device=hopper) for tokens in (1024, 1))
    v = torch.full((1, keys, 1, 64), 2**-5, dtype=q.dtype, device=hopper)
    out = attention(q, k.repeat(1, keys, 1, 1), v, scale=3e8)
    finite = out[out.isfinite()]
    assert len(finite) > 0
    torch.testing.assert_close(finite, torch.full_like(finite, 2**-5), rtol=2**-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shift", [-1, 1])
def test_the_check_fails_for_a_diagonal_that_is_off_by_one_key(dtype, shift):
    q, k, v = (random(1, tokens, 1, 64).to(dtype) for tokens in (16, 16384, 16384))

    def with_diagonal(offset):
        mask = torch.ones(16, 16384, dtype=torch.bool).tril(offset)
        heads_first = (x.transpose(1, 2).double() for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, mask).transpose(1, 2).to(dtype)

    assert_attention(with_diagonal(16384 - 16), q, k, v, causal=True)
    with pytest.raises(AssertionError, match="are wrong"):
        assert_attention(with_diagonal(16384 - 16 + shift), q, k, v, causal=True)
