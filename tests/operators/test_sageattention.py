"""SageAttention's wrapper, unedited. It mixes a mean, an update in place and casts with kernels."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import kernship as ks


@pytest.mark.parametrize(
    ("device", "dtype", "size", "options"),
    [
        ("emulated", torch.bfloat16, 64, {"is_causal": True}),
        pytest.param("gpu", torch.bfloat16, 64, {"is_causal": True}, marks=pytest.mark.gpu),
        pytest.param("gpu", torch.float16, 128, {"tensor_layout": "NHD"}, marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
def test_sageattn_under_jit_at_lengths_that_were_not_traced(device, dtype, size, options):
    from sageattention import sageattn

    fast, tokens_first = ks.jit(sageattn), "tensor_layout" in options

    def swapped(x):
        return x.transpose(1, 2) if tokens_first else x

    # With an odd number of blocks of 64 keys, the causal kernel reads past the end of its scales.
    for length in (250, 121, 380):
        q, k, v = (torch.randn(2, heads, length, size).to(device, dtype) for heads in (6, 3, 3))
        k += 1  # gives the wrapper a mean to subtract
        exact = F.scaled_dot_product_attention(
            q, k, v, is_causal="is_causal" in options, enable_gqa=True
        )
        q, k, v = (swapped(x).contiguous() for x in (q, k, v))
        their_k = k.clone()
        with contextlib.nullcontext() if device == "cuda" else ks.target("sm_90"):
            theirs = sageattn(q, their_k, v, **options)
        ours = fast(q, k, v, **options)
        # The mean may round differently, which moves a few of the 8-bit keys by one step.
        torch.testing.assert_close(k, their_k, rtol=0, atol=4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.02)
        torch.testing.assert_close(swapped(ours), exact, rtol=0, atol=0.1)
    assert len(fast.ops) == 1
