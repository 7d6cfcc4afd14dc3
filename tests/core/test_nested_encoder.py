"""An encoder that would use nested tensors is refused with the remedy."""

import pytest
import torch

import kernship as ks


def test_the_refusal_names_the_option(emulated):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1).eval()
    inputs = torch.ones(1, 3, 4), torch.tensor([[False, False, True]])
    with pytest.raises(ks.Error, match=r"test_nested_encoder.*enable_nested_tensor=False"):
        ks.compile(lambda x, mask: encoder(x, src_key_padding_mask=mask), inputs)
