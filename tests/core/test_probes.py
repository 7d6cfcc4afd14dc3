"""Code that depends on a layout or on the GPU in a way that only some other answers reveal."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from support import export

import kernship as ks
from kernship.errors import GuardError
from kernship.testing.conformance.kernels import affine, row_sum

CUBE, X = torch.arange(81.0).view(3, 3, 3, 3), torch.full((4,), 1 / 3)


def needs_dense_rows(x, y):
    assert x.stride(-1) == 1
    return y * x.stride(0)


@pytest.mark.parametrize(
    ("model", "other"),
    [
        (lambda x, y: y if x.stride(2) == 1 else -y, CUBE.mT),
        (lambda x, y: y if x.transpose(1, 2).is_contiguous() else -y, CUBE.transpose(1, 2)),
        (lambda x, y: y if x.stride() == y.stride() else -y, CUBE.mT),
        (lambda x, y: y if x.stride(0) else -y, CUBE[0].expand_as(CUBE)),
        (lambda x, y: y if x.dim_order()[-1] == 3 else -y, CUBE.mT),
        (needs_dense_rows, CUBE.repeat(1, 1, 1, 2)[..., :3]),
    ],
)
def test_a_test_for_one_layout_makes_the_model_require_its_own(emulated, model, other):
    compiled = ks.compile(model, (CUBE.clone(), CUBE.clone()), backends=["onnx"])
    assert torch.equal(compiled(CUBE, CUBE + 1), model(CUBE, CUBE + 1))
    assert not torch.equal(model(other, CUBE), model(CUBE, CUBE))
    with pytest.raises(GuardError, match="x must be laid out as in the example"):
        compiled(other, CUBE)


def test_a_model_that_writes_an_input_and_passes_its_strides_takes_any_layout(emulated):
    def step(cache, x):
        cache[1].copy_(x[0])
        return row_sum(cache.mul_(2)) + row_sum(x)

    compiled = ks.compile(step, (torch.ones(3, 4), torch.ones(3, 4)), backends=["onnx"])
    x, ours, theirs = torch.randn(4).expand(3, 4), torch.ones(4, 3).t(), torch.ones(4, 3).t()
    torch.testing.assert_close(compiled(ours, x), step(theirs, x))
    assert torch.equal(ours, theirs)


def properties():
    return torch.cuda.get_device_properties(0)


def outcomes(run, function, archs=("sm_80", "sm_86", "sm_90"), reset=lambda: None):
    """The GPUs on which `run` is refused. On the others it must give eager's result."""
    refused = []
    for arch in archs:
        with ks.emulate(arch):
            reset()
            with ks.target(arch):
                expected = function(X)
            try:
                assert torch.equal(run(X), expected)
            except ks.Error as error:
                assert "the result depends on" in str(error)
                refused.append(arch)
    return refused


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x: x + x if torch.cuda.get_device_capability() >= (8, 9) else -x, ["sm_90"]),
        (
            lambda x: -x if triton.runtime.driver.active.get_current_target().arch < 90 else x + x,
            ["sm_90"],
        ),
        (lambda x: x[: properties().shared_memory_per_block_optin >> 16] + 1, ["sm_86", "sm_90"]),
        (lambda x: x + x if properties().multi_processor_count == 132 else -x, ["sm_86", "sm_90"]),
        (lambda x: affine(x, 2.0, 0.0) if properties().major >= 8 else None, []),
    ],
)
def test_a_later_gpu_is_refused_where_eager_would_differ(kind, function, refused):
    with ks.emulate("sm_80"):
        run = export(kind, function, X)
    assert outcomes(run, function) == refused


def test_a_comparison_with_one_name_is_found(emulated):
    with pytest.raises(ks.Error, match="depends on the GPU's name"):
        ks.capture(lambda x: -x if properties().name == "NVIDIA H200" else x + x, (X,))


@pytest.mark.parametrize("way", ["lru_cache", "dict"])
def test_a_cached_answer_serves_no_other_gpu(way):
    known = {}

    def in_dict():
        if "major" not in known:
            known["major"] = properties().major
        return known["major"]

    @functools.cache
    def in_cache():
        return properties().major

    @functools.cache
    def is_hopper():
        return in_cache() == 9

    def reset():
        known.clear(), in_cache.cache_clear(), is_hopper.cache_clear()

    def scale(x):
        return x * in_dict() if way == "dict" else x * in_cache() + is_hopper()

    with ks.emulate("sm_80"):
        both, one = (ks.capture(scale, (X,), archs=archs) for archs in ("8.0,9.0", "8.0"))
    assert not known and not in_cache.cache_info().currsize
    assert outcomes(both, scale, reset=reset) == []
    assert outcomes(one, scale, reset=reset) == ["sm_90"]


@triton.jit
def count_per_multiprocessor(counts):
    tl.atomic_add(counts + tl.extra.cuda.smid(), 1.0)


def test_scratch_for_each_multiprocessor_ties_an_op_to_their_number():
    def programs(x):
        counts = x.new_zeros(properties().multi_processor_count)
        count_per_multiprocessor[(500,)](counts)
        return counts.sum()

    with ks.emulate("sm_80"):
        op = ks.capture(programs, (X,))
    with ks.emulate("sm_90"), pytest.raises(ks.Error, match=r"reads %smid.* was 108"):
        op(X)
