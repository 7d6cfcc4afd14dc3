"""Lowered kernels use programmatic dependent launch where that is safe."""

import re

import torch
import triton
import triton.language as tl
from support import agree

import kernship as ks


@triton.jit
def never_waits(x, out):
    tl.store(out + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)))


def chain(x, weight):
    return (x.sin() @ weight.T).cumsum(1).cos()


def overlaps(op):
    """For each launch, whether its first alternative may start early."""
    launches = op.describe().split("    launch ")[1:]
    return [", pdl" in launch.splitlines()[2] for launch in launches]


def test_each_kernel_waits_before_it_touches_memory(device):
    inputs = torch.randn(1, 8, device=device), torch.randn(16, 8, device=device)
    agree(ks.capture(chain, inputs), chain, *inputs, device=device)
    op = ks.capture(chain, inputs, archs="sm_90")
    assert len(overlaps(op)) >= 3 and all(overlaps(op))
    for code in op.source("ptx").split("// binary ")[1:]:
        assert re.search(r"griddepcontrol\.\w+|(ld|st)\.global", code)[0] == "griddepcontrol.wait"


def test_an_earlier_gpu_gets_plain_launches():
    op = ks.capture(chain, (torch.randn(1, 8), torch.randn(16, 8)), archs="sm_80")
    assert overlaps(op) and not any(overlaps(op))


def test_a_users_kernel_does_not_start_before_an_operator_ends():
    def twice(x):
        y, z = torch.empty_like(x), torch.empty_like(x)
        never_waits[(1,)](x.sin(), y, launch_pdl=True)
        never_waits[(1,)](x, z, launch_pdl=True)
        return y, z

    assert overlaps(ks.capture(twice, (torch.randn(8),), archs="sm_90")) == [True, False, True]
