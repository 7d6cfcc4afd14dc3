import importlib

import pytest
import torch
from paged_support import check, check_exported, data_for, run, run_unaligned, with_strided_table

import kernship as ks

MODULE = importlib.import_module("kernship.kernels.attention.hopper.mla_decode")
CFG = {"lengths": (70, 0, 33), "page_size": 32, "heads": 16}


def halves(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


BAD = {
    "q must be torch.bfloat16 or": {"q": torch.ones(3, 16, 576)},
    "q must be 576 wide": {"q": halves(3, 16, 512)},
    "q must have a head": {"q": halves(3, 0, 576)},
    "cache must be torch.bfloat16": {"cache": halves(6, 32, 576).half()},
    r"cache must be \[pages, page_size, 576\]": {"cache": halves(6, 32, 1, 576)},
    "cache must be 576 wide": {"cache": halves(6, 32, 640)},
    "page size must be a multiple of 16": {"cache": halves(6, 1, 576)},
    "last dimension of cache must have stride 1": {"cache": halves(6, 576, 32).mT},
    "strides of cache must be multiples of 16": {"cache": halves(6, 32, 578)[..., :576]},
    r"page_table must be \[batch, width\]": {"page_table": torch.ones(3).int()},
    "lengths must have shape": {"lengths": torch.ones(3, 1).int()},
}


@pytest.mark.parametrize("cause", BAD)
def test_refused(cause, emulated):
    with pytest.raises(ks.Error, match=cause):
        run(MODULE, data_for(MODULE, "cpu", **CFG) | BAD[cause])


@pytest.mark.parametrize("name", ["q", "cache"])
def test_an_unaligned_address_is_refused(name, hopper):
    data = data_for(MODULE, hopper, **CFG)
    with pytest.raises(ks.Error, match=f"{name}.*16"):
        run_unaligned(MODULE, data, name)


def test_an_exported_op_takes_other_sizes(hopper):
    check_exported(MODULE, hopper, ((5,), (17, 200, 0, 64, 1)), **CFG)


def test_views_give_the_same_bits(hopper):
    data = data_for(MODULE, hopper, **CFG)
    expected = run(MODULE, data)
    swapped = {
        name: data[name].transpose(0, 1).contiguous().transpose(0, 1) for name in ("q", "cache")
    }
    for views in (data | swapped, *with_strided_table(data)):
        assert torch.equal(run(MODULE, views), expected)


def test_bad_data_spoils_only_what_uses_it(hopper):
    cfg = CFG | {"lengths": (300, 40, 0, 20, 33)}
    data = data_for(MODULE, hopper, **cfg)
    data["page_table"][0, 7] = -1
    data["q"][1, 3, 570] = data["q"][2, 0, 0] = torch.nan
    data["lengths"][3] = 321
    out = run(MODULE, data)
    spoilt = torch.zeros(out.shape, dtype=torch.bool, device=hopper)
    spoilt[0] = spoilt[1, 3] = spoilt[3] = True
    assert torch.equal(out.isnan(), spoilt)
    check(MODULE, data, out, **cfg)


def test_the_check_notices_one_missing_token(hopper):
    cfg = CFG | {"lengths": (700,)}
    data = data_for(MODULE, hopper, **cfg)
    out = run(MODULE, data | {"lengths": data["lengths"] - 1})
    with pytest.raises(AssertionError, match="are wrong"):
        check(MODULE, data, out, **cfg)
