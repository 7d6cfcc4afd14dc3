"""`scaled_dot_product_attention`, against the formula in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from builtin_support import aten, decomposed
from support import dim

import kernship as ks
from kernship.lowering.builtin import attention_flash, attention_hopper

INF, NAN = math.inf, math.nan
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def formula(q, k, v, mask=None, **options):
    wide = [x.cpu().double() for x in (q, k, v)]
    if mask is not None:
        mask = mask.cpu() if mask.dtype == torch.bool else mask.cpu().double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*wide, mask, **options)


def assert_right(actual, q, k, v, mask=None, **options):
    assert actual.dtype == q.dtype
    expected, tolerance = formula(q, k, v, mask, **options), TOLERANCES[q.dtype]
    actual = actual.cpu().double()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.fixture(params=["as small", "as large"])
def attend(request, device, monkeypatch):
    """Runs the decomposition directly, which takes far less time than capturing an op."""
    if request.param == "as large":
        monkeypatch.setattr(attention_flash, "_UNSPLIT_KEYS", 0)
        monkeypatch.setattr(attention_flash, "_UNPREPARED_SCORES", 0)
    if device == "cpu":
        properties = type("Properties", (), {"multi_processor_count": 132})
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: properties)
    operator = aten.scaled_dot_product_attention.default
    return lambda *args, **options: decomposed(device, operator, *args, **options)


@pytest.fixture
def check(attend):
    return lambda *args, **options: assert_right(attend(*args, **options), *args, **options)


def qkv(batch=2, heads=2, queries=70, keys=150, size=16, *, dtype=torch.float16, **other):
    kv_heads, value_size = other.get("kv_heads", heads), other.get("value_size", size)
    shapes = ((heads, queries, size), (kv_heads, keys, size), (kv_heads, keys, value_size))
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def booleans(*shape):
    return torch.rand(shape) < 0.6


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_each_dtype(check, dtype, causal):
    check(*qkv(dtype=dtype, queries=150, keys=140), is_causal=causal)


@pytest.mark.parametrize(
    "shape", [(2, 2, 70, 150), (2, 1, 70, 150), (2, 1, 1, 150), (70, 150), (1, 2, 70, 1), (1, 1)]
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32], ids=str)
def test_masks_broadcast(check, shape, dtype):
    seen = booleans(*shape)
    mask = seen if dtype == torch.bool else torch.randn(shape).masked_fill(~seen, -INF).to(dtype)
    check(*qkv(), mask)


def test_any_strides(check):
    q, k, v = qkv(size=32)
    mask = torch.randn(150, 70).half().T.expand(2, 2, -1, -1)
    check(q[..., ::2], k[..., 1:17], v.mT.contiguous().mT, mask)


def test_offsets_beyond_32_bits(check, device):
    """Only the few pages that the views cover are ever touched."""
    memory = torch.empty(2**31 + 2**26, dtype=torch.float16, device=device)
    q, k, v = qkv(2, 1, 3, 130)
    far_tokens = memory.as_strided(k.shape, (16, 0, 2**24, 1)).copy_(k)
    far_items = memory.as_strided(q.shape, (2**31 + 16, 0, 16, 1), 1024).copy_(q)
    check(far_items, far_tokens, v)
    check(far_items, v, far_tokens)


@pytest.mark.parametrize(
    ("size", "value_size"), [(0, 3), (1, 1), (72, 72), (192, 128), (256, 256), (300, 130)]
)
def test_head_sizes(check, size, value_size):
    check(*qkv(1, 1, 40, 70, size, value_size=value_size), booleans(40, 70))


@pytest.mark.parametrize("scale", [0.7, -0.3, 0.0, 1e-20])
def test_scales(check, scale):
    check(*qkv(1, dtype=torch.float32), booleans(70, 150), scale=scale)


@pytest.mark.parametrize("queries", [1, 5, 50])
def test_grouped_heads(check, queries):
    tensors = qkv(heads=6, kv_heads=2, queries=queries)
    check(*tensors, booleans(2, 6, queries, 150), enable_gqa=True)
    check(*tensors, is_causal=True, enable_gqa=True)


def test_keys_and_values_in_different_groups(check):
    q, k, v = qkv(heads=6, queries=4)
    check(q, k[:, :2], v[:, :3], enable_gqa=True)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((3,), (), (1,), ()),
        ((2, 3), (1, 3), (1, 3), (2, 1)),
        ((1, 1), (2, 3), (2, 3), (3,)),
        ((2, 3), (2, 1), (2, 1), ()),
        ((3,), (3,), (2, 3), ()),
        ((2, 3, 2), (2, 1, 2), (1, 3, 2), (2, 1, 1)),
    ],
)
def test_ranks_and_broadcast_batches(check, q, k, v, mask):
    tensors = [torch.randn(*outer, n, 8) for outer, n in ((q, 5), (k, 7), (v, 7))]
    check(*tensors, booleans(*mask, 5, 7))


@pytest.mark.parametrize("seed", range(4))
def test_any_operand_may_be_shared_along_any_dimension(check, seed):
    chosen = random.Random(seed)

    def shared(sizes, dropped):
        return [chosen.choice((size, 1)) for size in sizes[dropped:]]

    for _ in range(12):
        outer = [2, 3, 2][chosen.randrange(3) :]
        q, k, v = (shared(outer, chosen.choice((0, 0, 1))) for _ in range(3))
        mask = shared(torch.broadcast_shapes(q, k), chosen.choice((0, 0, 0, 1)))
        dtype = chosen.choice((torch.float32, torch.float64))
        tensors = (torch.randn(*outer, n, 8, dtype=dtype) for outer, n in ((q, 5), (k, 7), (v, 7)))
        check(*tensors, booleans(*mask, *shared((5, 7), 0)))


def test_one_query_pools_each_item_of_a_padded_batch(device):
    fast, query = ks.jit(F.scaled_dot_product_attention, strict=True), torch.randn(1, 2, 1, 16)
    for batch in (2, 5):
        _, k, v = qkv(batch, keys=9, dtype=torch.float32)
        inputs = query, k, v, torch.arange(9) < torch.arange(3, 3 + batch).view(-1, 1, 1, 1)
        assert_right(fast(*(x.to(device) for x in inputs)), *inputs)


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "value_size"])
def test_empty_sizes(check, empty):
    check(*qkv(**{empty: 0}))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(70, 150), (2, 1100)])
def test_a_row_with_no_key_gives_zeros(attend, dtype, queries, keys):
    tensors, seen = qkv(queries=queries, keys=keys, dtype=dtype), booleans(2, 1, queries, keys)
    seen[0, :, 0], seen[1, :, :, :-9] = False, False
    for mask in (seen, seen.to(dtype).log()):
        out = attend(*tensors, mask)
        assert not out[0, :, 0].any()
        assert_right(out, *tensors, mask)


def test_the_lowest_float_is_not_minus_infinity(attend):
    """Every score of the row rounds to that float, so the row is the mean of the values."""
    q, k, v = qkv(dtype=torch.float32)
    out = attend(q, k, v, torch.full((70, 150), torch.finfo(torch.float32).min))
    torch.testing.assert_close(out, v.mean(2, keepdim=True).expand_as(out))


def test_scores_beyond_float16(check):
    q, k, v = qkv()
    check(q * 8192, k * 8192, v)


@pytest.mark.parametrize("special", [NAN, INF, -INF])
@pytest.mark.parametrize("where", range(4))
@pytest.mark.parametrize(("queries", "keys"), [(40, 70), (2, 600)])
def test_special_values_spread_as_in_the_formula(check, special, where, queries, keys):
    tensors = qkv(1, 2, queries, keys, dtype=torch.float32)
    tensors.append(torch.randn(1, 2, queries, keys).masked_fill(booleans(queries, keys), -INF))
    tensors[where][0, 0, 1, 3] = special
    check(*tensors)


@pytest.mark.parametrize("spoiled", [None, 0, 1, 2])
def test_hidden_tiles_are_skipped_unless_they_hide_a_nan(check, monkeypatch, spoiled):
    monkeypatch.setattr(attention_flash, "_SKIP_ROWS", 0)
    monkeypatch.setattr(attention_flash, "_SKIP_KEYS", 0)
    tensors = qkv(1, 4, 150, 601, kv_heads=2)
    seen = torch.ones(150, 601, dtype=torch.bool).tril(300).triu(200)
    seen[:80] = False
    if spoiled is not None:
        tensors[spoiled][0, 0, 5, 1] = NAN
    check(*tensors, seen, enable_gqa=True)


def test_a_nan_in_a_later_key_spreads_only_where_pytorch_adds_a_causal_mask(attend, check):
    q, k, v = qkv(1, 1, 8, 8)
    k[0, 0, 7] = NAN
    assert attend(q, k, v, is_causal=True)[0, 0, :7].isfinite().all()
    check(q[0], k[0], v[0], is_causal=True)


def test_dropout_zeroes_some_weights_and_scales_the_others(device):
    q, k, _ = qkv(1, 1, 64, 32, dtype=torch.float32)
    inputs = tuple(x.to(device) for x in (q, k, torch.eye(32)[None, None]))
    op = ks.capture(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.25), inputs)
    weights, dropped = formula(*inputs).float(), op(*inputs).cpu()
    assert not torch.equal(op(*inputs).cpu(), dropped)
    kept = dropped != 0
    assert 0.7 < kept.float().mean() < 0.8
    torch.testing.assert_close(dropped[kept], weights[kept] / 0.75)


def joined_heads(q, k, v, mask):
    out = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return out.transpose(1, 2).reshape(q.shape[0], q.shape[2], 4 * 16)


def masked(device, batch, queries, keys):
    tensors = (*qkv(batch, 4, queries, keys, kv_heads=2), booleans(batch, 1, queries, keys))
    return tuple(x.to(device) for x in tensors)


def step_names(op):
    return {step.name for variant in op._data.variants for step in variant.steps}


def test_one_op_serves_prefill_decode_and_empty_sizes(device):
    batch, queries, keys = dim("batch", 8), dim("queries", 4096, 0), dim("keys", 4096, 0)
    cached = {0: batch, 2: keys}
    shapes = ({0: batch, 2: queries}, cached, cached, {0: batch, 2: queries, 3: keys})
    op = ks.capture(joined_heads, masked(device, 2, 37, 50), shapes)
    for sizes in [(2, 37, 50), (1, 1, 700), (1, 20, 1100), (3, 1, 1), (2, 40, 0), (2, 0, 3)]:
        inputs = masked(device, *sizes)
        out = op(*inputs).unflatten(2, (4, 16)).transpose(1, 2)
        assert_right(out, *inputs, enable_gqa=True)
    assert all(name.startswith("kernship_attention") or "full" in name for name in step_names(op))


def test_jit_serves_other_lengths_and_writes_the_result_in_place(device):
    fast = ks.jit(lambda *inputs: F.scaled_dot_product_attention(*inputs, enable_gqa=True))
    for sizes in [(3, 37, 50), (5, 21, 64)]:
        inputs = masked(device, *sizes)
        assert_right(fast(*inputs), *inputs, enable_gqa=True)
    (op,) = fast.ops
    assert all(name.startswith("kernship_attention") for name in step_names(op))


@pytest.mark.parametrize(
    ("arch", "size", "dtype"), [("sm_86", 256, torch.float16), ("sm_100", 128, torch.float32)]
)
def test_the_largest_tiles_fit_other_gpus(arch, size, dtype):
    inputs = (*qkv(1, 1, 48, 64, size, dtype=dtype), torch.randn(48, 64))
    op = ks.capture(lambda *x: F.scaled_dot_product_attention(*x), inputs, archs=[arch])
    with ks.emulate(arch):
        assert_right(op(*inputs), *inputs)


def test_a_dynamic_head_size(device):
    example = tuple(x.to(device) for x in qkv(1, 1, 5, 9, 24))
    op = ks.capture(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        example,
        ({3: dim("size", 512)},) * 3,
    )
    for size in (1, 24, 200):
        inputs = [x.to(device) for x in qkv(1, 1, 5, 9, size)]
        assert_right(op(*inputs), *inputs)


@pytest.fixture
def small_calls_offered(monkeypatch):
    monkeypatch.setattr(attention_hopper, "_LEAST_PRODUCTS", {64: 256, 128: 256})
    monkeypatch.setattr(attention_hopper, "_LEAST_QUERIES", {64: 1, 128: 1})


@pytest.mark.usefixtures("small_calls_offered")
@pytest.mark.parametrize(
    ("dtype", "size", "causal", "heads_first"),
    [(torch.float16, 64, True, True), (torch.bfloat16, 128, False, False)],
)
def test_the_hopper_kernel_hands_back_what_it_cannot_do(hopper, dtype, size, causal, heads_first):
    options = {"is_causal": causal, "enable_gqa": True}

    def attention(q, k, v):
        q = q if heads_first else q.transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v, **options)

    def check(q, k, v):
        given = (q if heads_first else q.transpose(1, 2).contiguous(), k, v)
        assert_right(op(*given), q, k, v, **options)

    q, k, v = (x.to(hopper) for x in qkv(1, 4, 70, 70, size, dtype=dtype, kv_heads=2))
    op = ks.capture(attention, (q if heads_first else q.transpose(1, 2).contiguous(), k, v))
    assert "checked_attention" in step_names(op)
    check(q, k, v)
    check(q * 8192, k * 8192, v)
    check(q.abs(), torch.full_like(k, -INF), v)
    misaligned = torch.cat([v.new_zeros(1), v.flatten()])[1:].view_as(v)
    check(q, k, misaligned)


@pytest.mark.usefixtures("small_calls_offered")
def test_an_op_with_the_hopper_kernel_can_be_emulated():
    inputs = qkv(1, 2, 70, 70, 64)
    op = ks.capture(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v), (*inputs,), archs=["sm_90"]
    )
    assert "checked_attention" in step_names(op)
    with ks.emulate():
        assert_right(op(*inputs), *inputs)
