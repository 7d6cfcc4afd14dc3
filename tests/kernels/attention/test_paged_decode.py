import importlib

import pytest
import torch
from paged_support import check, check_exported, data_for, run, run_unaligned, with_strided_table

import kernship as ks

MODULE = importlib.import_module("kernship.kernels.attention.hopper.paged_decode")
CFG = {"lengths": (70, 0, 33), "page_size": 16, "heads": 4, "kv_heads": 2}


def halves(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def caches(*shape):
    return {"k_cache": halves(*shape), "v_cache": halves(*shape)}


BAD = {
    "q must be torch.bfloat16 or": {"q": torch.ones(3, 4, 128)},
    r"q must be \[batch, heads, size\]": {"q": halves(3, 1, 4, 128)},
    "head size must be 64 or 128": {"q": halves(3, 4, 96), **caches(9, 16, 2, 96)},
    "k_cache must be torch.bfloat16": {"k_cache": halves(9, 16, 2, 128).half()},
    "k_cache must have shape": caches(9, 16, 2, 64),
    "v_cache must have shape": {"v_cache": halves(8, 16, 2, 128)},
    "page size must be a multiple of 16": caches(9, 8, 2, 128),
    "positive multiple of the cache's": caches(9, 16, 3, 128),
    "the cache must have a page": caches(0, 16, 2, 128),
    "last dimension of k_cache must have stride 1": {"k_cache": halves(9, 16, 128, 2).mT},
    "strides of v_cache must be multiples of 16": {"v_cache": halves(9, 16, 2, 132)[..., :128]},
    "page_table must be torch.int32": {"page_table": torch.ones(3, 5).long()},
    "page_table must have shape": {"page_table": torch.ones(2, 5).int()},
    "may name at most": {"page_table": torch.ones(3, 1).int().expand(3, 2**26 + 1)},
    "lengths must be torch.int32": {"lengths": torch.ones(3).long()},
    "lengths must have shape": {"lengths": torch.ones(4).int()},
}


@pytest.mark.parametrize("cause", BAD)
def test_refused(cause, emulated):
    with pytest.raises(ks.Error, match=cause):
        run(MODULE, data_for(MODULE, "cpu", **CFG) | BAD[cause])


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache"])
def test_an_unaligned_address_is_refused(name, hopper):
    data = data_for(MODULE, hopper, **CFG)
    with pytest.raises(ks.Error, match=f"{name}.*16"):
        run_unaligned(MODULE, data, name)


def test_an_exported_op_takes_other_sizes(hopper):
    check_exported(MODULE, hopper, ((5,), (17, 200, 0, 48, 1)), **CFG)


def test_views_give_the_same_bits(hopper):
    data = data_for(MODULE, hopper, **CFG)
    expected = run(MODULE, data)
    mixed = {
        "q": data["q"].mT.contiguous().mT,
        "v_cache": data["v_cache"].permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    }
    for views in (data | mixed, *with_strided_table(data)):
        assert torch.equal(run(MODULE, views), expected)


def test_a_shared_page_hides_the_longer_sequences_tokens(hopper):
    cfg = CFG | {"lengths": (45, 45, 45)}
    data = data_for(MODULE, hopper, **cfg)
    data["page_table"][1:] = data["page_table"][0]
    data["lengths"][1:] = torch.tensor([37, 3])
    check(MODULE, data, run(MODULE, data), **cfg)


def test_bad_data_spoils_only_what_uses_it(hopper):
    cfg = CFG | {"lengths": (200, 40, 0, 20, 90, 33)}
    data = data_for(MODULE, hopper, **cfg)
    data["page_table"][0, 7] = len(data["k_cache"])
    data["q"][1, 3, 5] = data["q"][2, 0, 0] = torch.nan
    data["lengths"][3] = 209
    data["k_cache"][data["page_table"][4, 5], 9, 0, 100] = torch.nan
    out = run(MODULE, data)
    spoilt = torch.zeros(out.shape, dtype=torch.bool, device=hopper)
    spoilt[0] = spoilt[1, 3] = spoilt[3] = spoilt[4, :2] = True
    assert torch.equal(out.isnan(), spoilt)
    check(MODULE, data, out, **cfg)


def test_the_check_notices_one_missing_token(hopper):
    cfg = CFG | {"lengths": (1000,)}
    data = data_for(MODULE, hopper, **cfg)
    out = run(MODULE, data | {"lengths": data["lengths"] - 1})
    with pytest.raises(AssertionError, match="are wrong"):
        check(MODULE, data, out, **cfg)
