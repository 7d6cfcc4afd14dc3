"""Stock models of transformers as one op each."""

import copy

import pytest
import torch
import transformers
from support import python_calls

import kernship as ks

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def tokens(count, device):
    return torch.randint(3, 50, (1, count), device=device)


def llama(device, dtype):
    config = transformers.LlamaConfig(vocab_size=50, num_key_value_heads=1, **SIZES)
    return transformers.LlamaForCausalLM(config).to(device, dtype).eval()


def check(actual, expected, dtype):
    assert type(actual) is type(expected) and [*actual] == [*expected]
    for name in expected.keys() - {"past_key_values"}:
        assert getattr(actual, name) is actual[name]
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(actual[name], expected[name], atol=tolerance, rtol=tolerance)


def check_one_op(model, calls):
    fast = ks.jit(model, strict=True)
    for call in calls:
        check(fast(**call), model(**call), model.dtype)
    assert python_calls(fast, **calls[0]) == []
    assert len(fast.ops) == 1


def test_bert_at_any_length(device):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **SIZES))
    calls = [
        {
            "input_ids": tokens(length, device),
            "attention_mask": (torch.arange(length, device=device) < kept).long()[None],
        }
        for length, kept in ((5, 5), (19, 11), (2, 1))
    ]
    check_one_op(model.to(device).eval(), calls)


def test_vit(device):
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)
    model = transformers.ViTForImageClassification(config).to(device, torch.bfloat16).eval()
    image = torch.randn(1, 3, 8, 8, device=device, dtype=torch.bfloat16)
    check_one_op(model, [{"pixel_values": image}])


@pytest.mark.runs_python
def test_a_llama_that_attends_both_ways_once_it_drops_its_mask(device):
    model, ids = llama(device, torch.float32), tokens(6, device)
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    check(ks.jit(model)(**call), model(**call), model.dtype)


def test_llamas_prefill_keeps_packed_sequences_apart(device):
    calls = [
        {
            "input_ids": tokens(len(positions), device),
            "position_ids": torch.tensor([positions], device=device),
            "use_cache": False,
        }
        for positions in ([0, 1, 2, 3, 4], [0, 1, 2, 0, 1, 2, 3])
    ]
    check_one_op(llama(device, torch.float32), calls)


def test_llama_fills_a_static_cache_at_any_length(device):
    model = llama(device, torch.float32)
    fast = ks.jit(model, strict=True)
    for length, padded in ((5, 0), (9, 2), (16, 0)):
        ours, theirs = (transformers.StaticCache(model.config, max_cache_len=16) for _ in range(2))
        for cache in (ours, theirs):
            cache.early_initialization(1, 1, model.config.head_dim, model.dtype, device)
        places = torch.arange(16, device=device)[None]
        mask = (places < length - padded).long()
        call = {"input_ids": tokens(length, device), "attention_mask": mask}
        check(
            fast(**call, past_key_values=ours), model(**call, past_key_values=theirs), model.dtype
        )
    assert len(fast.ops) == 1


def test_llama_decodes_into_the_callers_cache(device):
    model = llama(device, torch.bfloat16)
    fast, places = ks.jit(model, strict=True), torch.arange(16, device=device)
    for start in (3, 5):  # each with a new cache
        ours = transformers.StaticCache(model.config, max_cache_len=16)
        model(tokens(start, device), past_key_values=ours)
        theirs = copy.deepcopy(ours)
        for position in (start, start + 1):
            call = {
                "input_ids": tokens(1, device),
                "attention_mask": (places <= position).long()[None],
                "position_ids": torch.tensor([[position]], device=device),
            }
            result = fast(**call, past_key_values=ours)
            check(result, model(**call, past_key_values=theirs), model.dtype)
            assert result.past_key_values is ours and ours.get_seq_length() == position + 1
        torch.testing.assert_close(ours.layers[1].keys, theirs.layers[1].keys, atol=0.05, rtol=0.05)
    assert python_calls(fast, **call, past_key_values=ours) == []
    assert len(fast.ops) == 1
