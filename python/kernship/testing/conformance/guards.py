"""Whatever a binary was compiled to assume is checked."""

import torch
from torch import Tensor

from .harness import ConformanceCase, Target, dim, exact, refused
from .kernels import affine_into


def _add_one_into(x: Tensor, y: Tensor) -> Tensor:
    return affine_into(x, y, 1, 1, block=2048)


@ConformanceCase
def masked_lengths(t: Target) -> None:
    length = {0: dim("length", 5000)}
    run = t.export(_add_one_into, t.randn(1024), t.randn(1024), dynamic_shapes=(length, length))
    for count in (1, 15, 16, 17, 1023, 5000):
        x, room = t.randn(count), torch.full((count + 64,), -7.0, device=t.device)
        run(x, room[:count])
        exact(room, torch.cat([x + 1, torch.full((64,), -7.0, device=t.device)]))
    with refused("5001, outside the range 1 to 5000"):
        run(t.randn(5001), t.randn(5001))


@ConformanceCase
def misaligned_views(t: Target) -> None:
    count = 2**20
    source, target = (t.randn(count + 8, dtype=torch.float16) for _ in range(2))
    run = t.export(_add_one_into, source[:count], target[:count])
    for start, other in ((0, 0), (1, 0), (3, 3), (8, 8), (0, 1)):
        x, y = source[start : start + count], target[other : other + count]
        run(x, y)
        exact(y, x + 1)


@ConformanceCase
def wrong_arguments(t: Target) -> None:
    length = {0: dim("length", 64)}
    run = t.export(_add_one_into, t.randn(8), t.randn(8), dynamic_shapes=(length, length))
    x, y = t.randn(8), t.randn(8)
    before = y.clone()
    with refused("x must have dtype float32, got float16"):
        run(x.half(), y)
    with refused("x must have rank 1"):
        run(x[None], y)
    with refused("x is on device"):
        run(x.to("meta" if t.emulated else "cpu"), y)
    with refused(r"y must have shape \[length\], got \[8\]"):
        run(t.randn(9), y)
    with refused("overlap"):
        run(y[:4], y[2:6])
    exact(y, before)
    exact(run(x, y), x + 1)
