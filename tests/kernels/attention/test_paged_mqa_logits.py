import importlib

import pytest
import torch
from paged_support import check, check_exported, data_for, run, run_unaligned, with_strided_table

import kernship as ks
from kernship import kernels

MODULE = importlib.import_module("kernship.kernels.attention.hopper.paged_mqa_logits")
CFG = {"lengths": (150, 0, 33), "page_size": 64, "heads": 64}


def e4m3(*shape):
    return torch.ones(shape).to(torch.float8_e4m3fn)


BAD = {
    "q must be torch.float8_e4m3fn": {"q": torch.ones(3, 64, 128).to(torch.float8_e5m2)},
    "q must be 128 wide": {"q": e4m3(3, 64, 64)},
    "between 1 and 128 heads": {"q": e4m3(3, 129, 128)},
    "k_cache must be torch.float8_e4m3fn": {"k_cache": torch.ones(5, 64, 128).byte()},
    "k_cache must be 128 wide": {"k_cache": e4m3(5, 64, 132)},
    "page size must be a multiple of 16": {"k_cache": e4m3(5, 24, 128)},
    "strides of k_cache must be multiples of 16": {"k_cache": e4m3(5, 64, 132)[..., :128]},
    "k_scales must be torch.float32": {"k_scales": torch.ones(5, 64).half()},
    "k_scales must have shape": {"k_scales": torch.ones(4, 64)},
    "last dimension of k_scales must have stride 1": {"k_scales": torch.ones(64, 5).T},
    "strides of k_scales must be multiples of 16": {"k_scales": torch.ones(5, 65)[:, :64]},
    "weights must have shape": {"weights": torch.ones(3, 32)},
    "lengths must be torch.int32": {"lengths": torch.ones(3).long()},
}


@pytest.mark.parametrize("cause", BAD)
def test_refused(cause, emulated):
    with pytest.raises(ks.Error, match=cause):
        run(MODULE, data_for(MODULE, "cpu", **CFG) | BAD[cause])


@pytest.mark.parametrize("name", ["q", "k_cache", "k_scales"])
def test_an_unaligned_address_is_refused(name, hopper):
    data = data_for(MODULE, hopper, **CFG)
    with pytest.raises(ks.Error, match=f"{name}.*16"):
        run_unaligned(MODULE, data, name)


def test_an_exported_op_takes_other_sizes(hopper):
    check_exported(MODULE, hopper, ((5,), (17, 400, 0, 64, 1)), **CFG)


def test_views_give_the_same_bits(hopper):
    data = data_for(MODULE, hopper, **CFG)
    expected = run(MODULE, data)
    swapped = {
        name: data[name].transpose(0, 1).contiguous().transpose(0, 1)
        for name in ("q", "k_cache", "weights")
    }
    for views in (data | swapped, *with_strided_table(data)):
        assert torch.equal(run(MODULE, views), expected)


def test_bad_data_spoils_only_what_uses_it(hopper):
    cfg = CFG | {"lengths": (150, 40, 20, 70), "page_size": 16}
    data = data_for(MODULE, hopper, **cfg)
    data["page_table"][0, 5] = len(data["k_cache"])
    data["q"].view(torch.uint8)[1, 3, 5] = 0x7F
    data["lengths"][2] = 161
    data["k_cache"].view(torch.uint8)[data["page_table"][3, 4], 2, 100] = 0xFF
    logits = run(MODULE, data)
    spoilt = torch.zeros(logits.shape, dtype=torch.bool, device=hopper)
    spoilt[0, 80:96] = spoilt[1, :40] = spoilt[2] = spoilt[3, 66] = True
    assert torch.equal(logits.isnan(), spoilt)
    check(MODULE, data, logits, **cfg)


def test_the_check_notices_one_missing_head(hopper):
    data = data_for(MODULE, hopper, **CFG)
    fewer = data["weights"].clone()
    fewer[:, -1] = 0
    logits = run(MODULE, data | {"weights": fewer})
    with pytest.raises(AssertionError, match="are wrong"):
        check(MODULE, data, logits, **CFG)


def test_the_logits_feed_topk_in_one_op(hopper):
    @ks.jit
    def choose(*arguments):
        logits = kernels.paged_mqa_logits(*arguments)
        return logits, kernels.topk(logits, 40, lengths=arguments[-1], index_dtype=torch.int32)[1]

    data = data_for(MODULE, hopper, **CFG)
    logits, chosen = choose(*data.values())
    check(MODULE, data, logits, **CFG)
    best = logits.sort(descending=True, stable=True).indices[:, :40]
    assert torch.equal(chosen, torch.where(best < data["lengths"][:, None], best, -1).int())
