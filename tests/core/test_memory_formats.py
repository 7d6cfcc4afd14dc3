"""Code whose values depend on the layout that an operator gives its result."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import compile_native, dim, export, refused_at

import kernship as ks
from kernship.errors import GuardError
from kernship.tracing import formats, stride_probes

pytestmark = pytest.mark.usefixtures("backend_settings")


def batches_of_one(device="cpu"):
    """The same image twice. Only the first looks channels-last to PyTorch."""
    image = torch.randn(3, 3, 2, generator=torch.manual_seed(0)).to(device)
    return image[None].permute(0, 3, 1, 2), image.permute(2, 0, 1)[None]


def clip_if_contiguous(y):
    y.flatten().relu_()  # refused
    return y


def pool(x):
    return F.avg_pool2d(x, 2, 1)


def pool_and_clip(x):
    return clip_if_contiguous(pool(x))


def clip_if_converted(x):
    (y := x.clone()).to(memory_format=torch.channels_last).relu_()
    return y


@pytest.mark.parametrize(
    "function",
    [
        pool_and_clip,
        lambda x: clip_if_contiguous(F.interpolate(x, scale_factor=2)),
        lambda x: clip_if_contiguous(F.pad(x, (1, 1))),
        lambda x: clip_if_contiguous(torch.cat([x, x], 1)),
        lambda x: (y := pool(x)) * y.stride(1),
        lambda x: pool(x).as_strided((4,), (1,)) + 0,
        clip_if_converted,
    ],
)
def test_a_jitted_call_has_its_own_strides_at_sizes_of_1(device, function):
    fast = ks.jit(function, strict=True)
    for x in batches_of_one(device):
        torch.testing.assert_close(fast(x), function(x))


def test_a_convolution_follows_the_strides_of_both_arguments(device):
    torch.backends.cudnn.allow_tf32 = False

    def function(x, w):
        return clip_if_contiguous(F.conv2d(x, w))

    fast = ks.jit(function, strict=True)
    gray, w = torch.randn(2, 3, 3, 1, device=device), torch.randn(4, 1, 2, 2, device=device)
    for arguments in (
        (gray.view(2, 1, 3, 3), w),
        (gray.permute(0, 3, 1, 2), w),
        (gray.view(2, 1, 3, 3), w.to(memory_format=torch.channels_last)),
    ):
        torch.testing.assert_close(fast(*arguments), function(*arguments))


def test_a_larger_batchs_variant_does_not_serve_a_batch_of_one(device):
    fast = ks.jit(pool_and_clip, strict=True)
    for x in (
        torch.randn(4, 3, 3, 2, device=device).permute(0, 3, 1, 2),
        batches_of_one(device)[1],
    ):
        torch.testing.assert_close(fast(x), pool_and_clip(x))


def test_strides_that_a_trace_does_not_know_are_refused(device):
    def function(x):
        return pool_and_clip(x * 2)

    fast, (usual, other) = ks.jit(function, strict=True), batches_of_one(device)
    torch.testing.assert_close(fast(usual), function(usual))
    with refused_at(clip_if_contiguous, "whether a tensor is channels-last"):
        fast(other)


@triton.jit
def copy_kernel(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, offsets < count), offsets < count)


def writes_only_what_it_reads_again(x):
    y = pool(x)
    out = y.new_empty(y.shape)
    copy_kernel[(1,)](y.contiguous(), out, y.numel(), BLOCK=64)
    return (out + y).flatten(1).relu_()


def test_a_layout_that_changes_no_value_is_left_free(device):
    function = writes_only_what_it_reads_again
    fast, calls = ks.jit(function, strict=True), batches_of_one(device)
    exported = compile_native(function, (calls[0].cpu(),))
    for x in (*calls, calls[0].contiguous()):
        torch.testing.assert_close(exported(x), function(x))
    for x in calls:
        torch.testing.assert_close(fast(x), function(x))
    assert len(fast.ops) == 1


def test_ordinary_code_is_not_probed(emulated, monkeypatch):
    for module in (formats, stride_probes):
        monkeypatch.setattr(module, "run_layout_probe", None)

    def function(x):
        return pool(x).relu_().flatten(1) + 1

    x = batches_of_one()[0]
    for fast in (ks.jit(function, strict=True), compile_native(function, (x,))):
        torch.testing.assert_close(fast(x), function(x))


@pytest.mark.parametrize("kind", ["op", "model", "native"])
def test_an_export_demands_the_strides_that_decide_a_format(emulated, kind):
    usual, other = batches_of_one()
    exported = export(kind, pool_and_clip, usual, dynamic_shapes=({0: dim("batch", 4)},))
    torch.testing.assert_close(exported(usual), pool_and_clip(usual))
    with pytest.raises(GuardError, match="must have the strides"):
        exported(other)


def test_an_example_whose_format_an_export_would_lose_is_refused(emulated):
    def function(x, w):
        return clip_if_contiguous(F.conv2d(x, w))

    gray = torch.randn(2, 3, 3, 1).permute(0, 3, 1, 2)
    with refused_at(clip_if_contiguous, "depends on the strides of x"):
        compile_native(function, (gray, torch.randn(4, 1, 2, 2)))


def write_the_copy(x):
    y = x * 2
    z = y.contiguous()
    z += 1
    return y + z


def write_the_original(x):
    y = x * 2
    z = y if y.is_contiguous() else y.contiguous()
    y += 1
    return z


@pytest.mark.parametrize(
    "function",
    [
        write_the_copy,
        write_the_original,
        lambda x: clip_if_contiguous(x * 2),
        lambda x: (x * 2).as_strided((4,), (1,)),
    ],
)
def test_a_model_demands_a_layout_that_matters_through_a_new_tensor(emulated, function):
    x = torch.randn(2, 8)
    exported = compile_native(function, (x,))
    torch.testing.assert_close(exported(x), function(x))
    with pytest.raises(GuardError, match="must be laid out as in the example"):
        exported(x.t().contiguous().t())


def test_only_the_input_whose_layout_matters_is_held_to_it(emulated):
    def function(x, other):
        return write_the_copy(x) + other

    x, other = torch.randn(2, 8), torch.randn(8, 2).t()
    exported = compile_native(function, (x, other.contiguous()))
    torch.testing.assert_close(exported(x, other), function(x, other))
