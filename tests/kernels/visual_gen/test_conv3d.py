import pytest
import torch
import torch.nn.functional as F
from support import compile_onnx, dim

import kernship as ks
from kernship.kernels import conv3d

X, W = torch.ones(1, 3, 4, 4, 8).half(), torch.ones(8, 3, 3, 3, 8).half()
BAD = {
    "x must be torch.bfloat16 or torch.float16": lambda: conv3d(X.float(), W.float()),
    "x must have 5 dimensions": lambda: conv3d(X[0], W),
    "weight must have shape": lambda: conv3d(X, W[..., :4]),
    "bias must have shape": lambda: conv3d(X, W, X.flatten()),
    "weight reaches past the padded frames": lambda: conv3d(X, W, dilation=(2, 1, 1)),
    "stride along the width must be 1 or 2": lambda: conv3d(X, W, stride=(1, 1, 3)),
    "stride must be one value or 3": lambda: conv3d(X, W, stride=(1, 1)),
    "padding must be from 0": lambda: conv3d(X, W, padding=-1),
    "padding must hold integers": lambda: conv3d(X, W, padding="same"),
}


@pytest.mark.parametrize("cause", BAD)
def test_refused(cause, emulated):
    with pytest.raises(ks.Error, match=cause):
        BAD[cause]()


def integers(*shape, device):
    return torch.randint(-1, 2, shape).half().to(device)


def expected(x, weight, **options):
    x, weight = (t.double().movedim(-1, 1) for t in (x, weight))
    return F.conv3d(x, weight, **options).movedim(1, -1).half()


def test_one_export_serves_every_video(kind, hopper):
    weight, options = integers(16, 3, 3, 3, 8, device=hopper), {"padding": 1}
    layer = (ks.capture if kind == "op" else compile_onnx)(
        lambda x, weight: conv3d(x, weight, **options),
        (integers(1, 3, 4, 5, 8, device=hopper), weight),
        dynamic_shapes=({1: dim("frames", 64), 2: dim("height", 512), 3: dim("width", 512)}, None),
        archs=["sm_90"],
    )
    for sizes in [(1, 1, 1), (2, 9, 17), (3, 2, 40)]:
        x = integers(1, *sizes, 8, device=hopper)
        assert torch.equal(layer(x, weight), expected(x, weight, **options))


def test_a_nan_reaches_only_the_positions_that_see_it(hopper):
    x, weight = integers(2, 2, 9, 17, 8, device=hopper), integers(8, 3, 3, 3, 8, device=hopper)
    x[0, 1, 8, 16, 3] = torch.nan
    seen = torch.zeros(2, 2, 9, 17, 8, dtype=torch.bool, device=hopper)
    seen[0, :, 7:, 15:] = True
    assert torch.equal(conv3d(x, weight, padding=1).isnan(), seen)
