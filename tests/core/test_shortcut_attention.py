"""Attention whose plain call drops a causal mask that a compiler's path keeps."""

import pytest
import torch
import torch.nn.functional as F
from support import refused_at
from torch._subclasses.fake_tensor import FakeTensor

import kernship as ks

UNPROVEN = "could not be shown to give the same results"


def is_plain(x):
    return not isinstance(x, FakeTensor) and not torch.compiler.is_compiling()


def attention(window=None, causal=True, lowest=False):
    """Attention to fewer heads of keys, whose shortcut needs no mask and no copies of those."""

    def function(query, keys, mask):
        if is_plain(query) and mask.all():  # refused
            return F.scaled_dot_product_attention(
                query, keys, keys, is_causal=causal, enable_gqa=True
            )
        places = torch.arange(query.shape[2], device=query.device)
        seen = (places <= places[:, None]) & mask[:, None, None]
        if window:
            seen = seen & (places[:, None] - places < window)
        if lowest:
            seen = torch.where(seen, 0.0, torch.finfo(query.dtype).min)
        keys = keys.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(query, keys, keys, seen)

    return function


def attention_inputs(device, length, kept):
    query, keys = (torch.randn(2, heads, length, 16, device=device) for heads in (4, 2))
    return query, keys, (torch.arange(length, device=device) < kept).repeat(2, 1)


@pytest.mark.parametrize("lowest", [False, True])
def test_attention_with_and_without_a_mask_is_proved_the_same(device, lowest):
    function = attention(lowest=lowest)
    fast = ks.jit(function, strict=True)
    for length, kept in ((5, 5), (9, 4), (9, 9)):
        torch.testing.assert_close(
            fast(*(inputs := attention_inputs(device, length, kept))),
            function(*inputs),
            atol=1e-4,
            rtol=1e-4,
        )
    assert len(fast.ops) == 1


def test_the_lowest_float16_does_not_count_as_masking(device):
    query, keys, mask = attention_inputs(device, 4, 4)
    with refused_at(function := attention(lowest=True), UNPROVEN):
        ks.jit(function, strict=True)(query.half(), keys.half(), mask)


def test_a_shortcut_that_forgets_the_window_is_taken_only_for_shorter_sequences(device):
    function = attention(window=40)
    fast = ks.jit(function, strict=True)
    fast(*attention_inputs(device, 4, 4))
    with refused_at(function, UNPROVEN):
        fast(*attention_inputs(device, 41, 41))


def export_attention(function, device):
    length = torch.export.Dim("length", min=1, max=64)
    shapes = {2: length}, {2: length}, {1: length}
    inputs = attention_inputs(device, 5, 3)
    return ks.compile(function, inputs, dynamic_shapes=shapes, backends=["native"])


def prefill(lowest=False, causal=True):
    """Attention to a cache, whose shortcut cuts the unused end off."""

    def function(query, keys, values, mask):
        length, grouped = query.shape[2], query.shape[1] != keys.shape[1]
        seen = torch.arange(length, device=query.device)[:, None] >= torch.arange(
            keys.shape[2], device=query.device
        )
        if is_plain(query) and mask.all():
            keys, values, seen = keys[:, :, :length], values[:, :, :length], seen[:, :length]
            options = {"is_causal": True} if causal else {"attn_mask": seen}
            return F.scaled_dot_product_attention(
                query, keys, values, enable_gqa=grouped, **options
            )
        seen = seen & mask[:, None, None]
        if lowest:
            seen = torch.where(seen, 0.0, torch.finfo(query.dtype).min).to(query.dtype)
        return F.scaled_dot_product_attention(query, keys, values, seen, enable_gqa=grouped)

    return function


def check_unused_keys(fast, function, query, keys, mask):
    """What lies beyond the last query is never seen without padding, and spreads with it."""
    clean = function(query, keys, keys, mask)
    for junk in (torch.nan, torch.inf):
        dirty = keys.index_fill(2, torch.tensor(query.shape[2], device=keys.device), junk)
        torch.testing.assert_close(fast(query, dirty, dirty, mask), clean, atol=0.03, rtol=0)
    padded = mask.clone()
    padded[1, 1] = False
    wanted = function(query, keys, keys, padded)
    torch.testing.assert_close(fast(query, keys, keys, padded), wanted, atol=0.03, rtol=0)
    assert fast(query, dirty, dirty, padded).isnan().all()


def prefill_inputs(device, dtype=torch.float32, heads=2, length=5, room=9):
    query, keys = (
        torch.randn(2, *sizes, 16, device=device, dtype=dtype)
        for sizes in ((heads, length), (2, room))
    )
    return query, keys, torch.ones(2, room, dtype=torch.bool, device=device)


@pytest.mark.parametrize(
    ("dtype", "heads", "options"),
    [
        (torch.bfloat16, 4, {}),
        (torch.float32, 2, {"lowest": True}),
        (torch.float32, 2, {"causal": False}),
        (torch.float32, 4, {}),
        (torch.float64, 2, {}),
    ],
)
def test_the_unused_end_of_a_cache_may_hold_anything(device, dtype, heads, options):
    fast = ks.jit(function := prefill(**options), strict=True)
    for length, room in ((5, 9), (70, 150)):
        check_unused_keys(fast, function, *prefill_inputs(device, dtype, heads, length, room))


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_the_unused_end_of_an_exports_cache_may_hold_anything(device, backend):
    (query, keys, mask), function = prefill_inputs(device), prefill()
    compiled = ks.compile(function, (query, keys, keys + 1, mask), backends=[backend])
    check_unused_keys(compiled, function, query, keys, mask)


def test_a_later_key_is_hidden_where_the_plain_call_drops_its_mask(device):
    (query, keys, mask), function = prefill_inputs(device), prefill()
    dirty = keys.index_fill(2, torch.tensor(3, device=device), torch.nan)
    result = ks.jit(function, strict=True)(query, dirty, keys, mask)
    wanted = function(query, keys, keys, mask).index_fill(
        2, torch.tensor([3, 4], device=device), torch.nan
    )
    torch.testing.assert_close(result, wanted, atol=1e-4, rtol=0, equal_nan=True)


def test_a_mask_that_is_written_again_is_tested_again(device):
    def function(query, keys, masks):
        places, results = torch.arange(5, device=query.device), []
        seen = masks.new_empty(2, 1, 5, 5)
        for mask in masks:
            seen.copy_((places <= places[:, None]) & mask[:, None, None])
            query = query + 1
            if not torch.compiler.is_compiling() and mask.all():
                results.append(F.scaled_dot_product_attention(query, keys, query, is_causal=True))
            else:
                results.append(F.scaled_dot_product_attention(query, keys, query, seen))
        return results

    query, keys, mask = prefill_inputs(device, room=5)
    fast, keys[:, :, 4] = ks.jit(function, strict=True), torch.nan
    for padded in (0, 1):
        masks = mask.repeat(2, 1, 1)
        masks[padded, 0, 1] = False
        results = fast(query, keys, masks)
        assert results[padded].isnan().all() and results[1 - padded][:, :, :4].isfinite().all()


def test_only_the_plain_call_may_drop_a_causal_mask(device):
    def function(query, mask):
        if not torch.compiler.is_compiling() and mask.all():  # refused
            seen = torch.ones(5, 5, dtype=torch.bool, device=query.device).tril()
            return F.scaled_dot_product_attention(query, query, query, seen)
        return F.scaled_dot_product_attention(query, query, query, is_causal=True)

    with refused_at(function, UNPROVEN):
        ks.jit(function, strict=True)(*prefill_inputs(device)[::2])


def test_an_export_takes_the_path_for_fake_tensors_if_it_is_the_same(device):
    compiled, inputs = export_attention(attention(), device), attention_inputs(device, 7, 7)
    torch.testing.assert_close(compiled(*inputs), attention()(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mistake", [{"causal": False}, {"window": 40}])
def test_an_export_whose_path_for_fake_tensors_differs_is_refused(device, mistake):
    with refused_at(function := attention(**mistake), UNPROVEN):
        export_attention(function, device)
