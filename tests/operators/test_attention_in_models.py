"""What `scaled_dot_product_attention` launches in the forms in which models call it."""

import pytest
import torch
import torch.nn.functional as F

import kernship as ks


def values(device, *shape):
    return torch.randn(shape, device=device).half()


def launched(function, *arguments):
    """The names of the launches, after a check of the result and of what was written."""
    fast, copies = ks.jit(function), [x.clone() for x in arguments]
    got, want = (fast(*copies), copies), (function(*arguments), [*arguments])
    torch.testing.assert_close(got, want, rtol=4e-3, atol=4e-3)
    (op,) = fast.ops
    return [step.name for variant in op._data.variants for step in variant.steps]


def expanded(x):
    batch, heads, tokens, size = x.shape
    return x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(batch, heads * 3, tokens, size)


def interleaved(x):
    return x.repeat_interleave(3, 1)


def tiled(x):
    """Whole copies of all heads, which is another order than that of grouped queries."""
    batch, heads, tokens, size = x.shape
    return x[:, None].expand(-1, 3, -1, -1, -1).reshape(batch, heads * 3, tokens, size)


def decoding(device):
    cached = (values(device, 1, 2, 256, 16) for _ in "kv")
    return values(device, 1, 6, 1, 16), *cached, torch.rand(1, 1, 1, 256, device=device) < 0.5


@pytest.mark.parametrize("repeat", [expanded, interleaved])
def test_repeated_heads_are_not_copied(device, repeat):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask)

    assert all(
        name.startswith("kernship_attention") for name in launched(attend, *decoding(device))
    )


def test_other_repetitions_keep_their_meaning(device):
    def attend(q, k, v, mask):
        pairs = ((tiled(k), tiled(v)), (expanded(k), tiled(v)))
        return [F.scaled_dot_product_attention(q, *pair, mask) for pair in pairs]

    launched(attend, *decoding(device))


def test_repeated_heads_hold_the_values_from_before_an_update(device):
    def attend(q, k, v, mask):
        keys, repeated = expanded(k.clone()), expanded(v)
        k.mul_(2)
        return F.scaled_dot_product_attention(q, keys, repeated, mask)

    launched(attend, *decoding(device))


def test_a_short_masked_attention_reads_views_and_its_mask_where_they_are(device):
    def attend(x, mask):
        q, k, v = (x * 0.5).view(*x.shape[:2], 3, 2, 16).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)

    mask = torch.rand(2, 1, 150, 150, device=device) < 0.5
    scaling, *others = launched(attend, values(device, 2, 150, 96), mask)
    assert "mul" in scaling
    assert set(others) <= {"kernship_attention", "kernship_attention_merge"}


@pytest.mark.parametrize(("heads", "merges"), [(1, True), (12, False)])
def test_keys_are_not_split_where_their_own_queries_fill_the_gpu(device, heads, merges):
    def attend(x):
        x = x.view(1, 1, -1, 1).expand(-1, heads, -1, 64).contiguous()
        return F.scaled_dot_product_attention(x, x, x)

    names = launched(attend, values(device, 40))
    assert ("kernship_attention_merge" in names) == merges
