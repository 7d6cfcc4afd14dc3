"""Code whose values depend on the layout of an attention's result, which each back end chooses."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import dim, export, refused_at
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernship as ks
from kernship.testing.conformance.kernels import add_one
from kernship.tracing import attention_probes

PLAIN, TOKENS_FIRST, BATCH_INSIDE = (0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)
BACK_ENDS = {
    "math": SDPBackend.MATH,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
VARIES = "varies with the back end.*contiguous.*strides"


def query(device="cpu", order=TOKENS_FIRST, sizes=(2, 3, 5, 16), dtype=torch.float16):
    values = torch.randn(sizes, generator=torch.manual_seed(0))
    return torch.empty_permuted(sizes, order, dtype=dtype, device=device).copy_(values)


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


def eager(function, q, name="math"):
    """Eager under one back end. Without a GPU, the layout is made as that back end makes it."""
    if q.is_cuda:
        with sdpa_kernel(BACK_ENDS[name]):
            return function(attend(q))
    with sdpa_kernel(SDPBackend.MATH):
        y = attend(q)
    order = {"math": [*range(y.dim())], "efficient": TOKENS_FIRST}.get(name)
    like = torch.empty_permuted(y.shape, order, dtype=y.dtype) if order else torch.empty_like(q)
    return function(like.copy_(y))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-2)


def after_attention(function):
    return lambda q: function(attend(q))


@triton.jit
def copy_kernel(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, tl.load(source + index, index < count), index < count)


@triton.jit
def gather_kernel(source, target, heads, tokens, width, s0, s1, s2, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    start = row // (heads * tokens) * s0 + row // tokens % heads * s1 + row % tokens * s2
    values = tl.load(source + start + column, column < width)
    tl.store(target + row * width + column, values, column < width)


def as_it_lies(y):
    out = y.new_empty(y.shape)
    copy_kernel[(triton.cdiv(y.numel(), 256),)](y, out, y.numel(), BLOCK=256)  # refused
    return out


def gathered(y, *strides):
    out, rows = y.new_empty(y.shape), y.shape[0] * y.shape[1] * y.shape[2]
    gather_kernel[(rows,)](y, out, *y.shape[1:], *strides, BLOCK=32)  # refused
    return out


def by_strides(y):
    return gathered(y, *y.stride()[:3])


def by_address(y):
    return y.as_strided((40,), (1,)) + 0  # refused


def beyond_a_slice(y):
    return y[0, 0, 0].as_strided((40,), (1,)) + 0  # refused


def clip_through_a_reshape(y):
    y.transpose(1, 2).flatten(2).relu_()  # refused
    return y + 0


def clip_through_contiguous(y):
    y.contiguous().relu_()  # refused
    return y + 0


def add_a_stride(y):
    return y + y.stride(1)  # refused


def catch_a_view(y):
    try:
        return y.view(-1) + 1  # refused
    except (RuntimeError, ValueError):
        return y.reshape(-1) + 2


# Each with the function that has the line to blame.
DEPENDENT = {
    "kernel": (as_it_lies, as_it_lies),
    "kernel after an operator": (lambda y: as_it_lies(y * 2), as_it_lies),
    "kernel after a clone": (lambda y: as_it_lies(y.clone()), as_it_lies),
    "kernel after an unused copy": (lambda y: y.contiguous() + as_it_lies(y), as_it_lies),
    "kernel with some strides": (lambda y: gathered(y, *y.stride()[:2], y.shape[3]), gathered),
    **{
        function.__name__: (function, function)
        for function in (
            *(by_address, beyond_a_slice, clip_through_a_reshape, clip_through_contiguous),
            *(add_a_stride, catch_a_view),
        )
    },
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_code_that_depends_on_the_back_end_is_refused(device, name):
    function, blamed = DEPENDENT[name]
    q = query(device)
    assert (eager(function, q, "math") - eager(function, q, "efficient")).abs().max() > 0.5
    with refused_at(blamed, VARIES):
        ks.jit(after_attention(function), strict=True)(q)


@pytest.mark.parametrize("kind", ["op", "model", "native"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_export_refuses_it_too(emulated, kind, dtype):
    with refused_at(as_it_lies, VARIES):
        export(kind, after_attention(as_it_lies), query(order=PLAIN, dtype=dtype))


def test_a_view_that_works_in_the_trace_may_be_caught_in_eager(emulated):
    with pytest.raises(ks.Error, match=VARIES):
        ks.jit(after_attention(catch_a_view), strict=True)(query(order=PLAIN))


def test_two_attentions_may_get_different_back_ends(emulated):
    def function(q):
        masked = F.scaled_dot_product_attention(q, q, q, q.new_zeros(5, 5))
        return gathered(masked, *attend(q).stride()[:3])

    with refused_at(gathered, VARIES):
        ks.jit(function, strict=True)(query())


def test_attention_with_dropout_has_the_same_layouts(emulated):
    def function(q):
        return as_it_lies(F.scaled_dot_product_attention(q, q, q, dropout_p=0.5))

    with refused_at(as_it_lies, VARIES):
        ks.jit(function, strict=True)(query())


@pytest.mark.parametrize("order", [PLAIN, TOKENS_FIRST, BATCH_INSIDE])
@pytest.mark.parametrize("function", [as_it_lies, clip_through_a_reshape])
def test_a_jitted_call_follows_the_only_enabled_back_end(device, function, order):
    fast, q = ks.jit(after_attention(function), strict=True), query(device, order)
    for name, back_end in BACK_ENDS.items():
        with sdpa_kernel(back_end):
            actual = fast(q)
        close(actual, eager(function, q, name))
    with refused_at(function, VARIES):
        fast(q)


@pytest.mark.parametrize("name", BACK_ENDS)
def test_the_code_may_choose_the_back_end_itself(device, name):
    def function(q):
        with sdpa_kernel(BACK_ENDS[name]):
            return as_it_lies(attend(q))

    q = query(device)
    for ours in (ks.jit(function, strict=True), ks.capture(function, (q,))):
        close(ours(q), eager(as_it_lies, q, name))


@pytest.mark.runs_python
def test_a_refused_function_is_captured_once_one_back_end_is_left(device):
    fast, q = ks.jit(after_attention(as_it_lies)), query(device)
    close(fast(q), as_it_lies(attend(q)))
    assert not fast.ops
    with sdpa_kernel(SDPBackend.MATH):
        close(fast(q), eager(as_it_lies, q))
    assert len(fast.ops) == 1


def test_the_gaps_that_flash_attention_leaves_count(device):
    q = query(device, PLAIN, (2, 3, 5, 12))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert device == "cpu" or attend(q).stride() == (240, 80, 16, 1)
        with refused_at(as_it_lies, VARIES):
            ks.jit(after_attention(as_it_lies), strict=True)(q)


def test_back_ends_that_agree_leave_nothing_to_refuse(device):
    function = after_attention(as_it_lies)
    fused = [BACK_ENDS[name] for name in ("efficient", "flash", "cudnn")]
    for q, enabled in (
        (query(device), fused),
        (query(device, dtype=torch.float64), None),
        (query(device, sizes=(2, 1, 5, 16)), None),
        (query(device)[0], None),
    ):
        with sdpa_kernel(enabled) if enabled else contextlib.nullcontext():
            actual = ks.jit(function, strict=True)(q)
        close(actual, eager(as_it_lies, q, "efficient" if enabled else "math"))


def test_a_variant_for_one_query_does_not_serve_more(device):
    fast, q = ks.jit(after_attention(as_it_lies), strict=True), query(device, sizes=(2, 3, 1, 16))
    close(fast(q), eager(as_it_lies, q))
    with refused_at(as_it_lies, VARIES):
        fast(query(device))


def rows_of_heads(y):
    """The reshape is dense under every back end, but for a batch of one."""
    return as_it_lies(y.transpose(1, 2).flatten(0, 1))


def test_every_size_on_the_path_counts(device):
    function, q, one = after_attention(rows_of_heads), query(device), query(device)[:1]
    assert (eager(rows_of_heads, one) - eager(rows_of_heads, one, "efficient")).abs().max() > 0.5
    fast = ks.jit(function, strict=True)
    close(fast(q), eager(rows_of_heads, q))
    with refused_at(as_it_lies, VARIES):
        fast(one)
    with refused_at(as_it_lies, "batch = 1"):
        ks.capture(function, (q,), dynamic_shapes=({0: dim("batch", 4)},))


INDEPENDENT = {
    "strides": by_strides,
    "strides after an operator": lambda y: by_strides(y * 2),
    "contiguous": lambda y: as_it_lies(y.contiguous()),
    "turned and contiguous": lambda y: as_it_lies(y.transpose(1, 2).contiguous()),
    "contiguous if need be": lambda y: as_it_lies(y if y.is_contiguous() else y.contiguous()),
    "a write that is read once": lambda y: y.transpose(1, 2).flatten(2).relu_(),
}


@pytest.mark.parametrize("order", [PLAIN, TOKENS_FIRST])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_code_that_is_right_for_every_layout_is_captured(device, name, order):
    function, q = INDEPENDENT[name], query(device, order)
    whole, shapes = after_attention(function), ({0: dim("batch", 4)},)
    for ours in (ks.jit(whole, strict=True), ks.capture(whole, (q,), dynamic_shapes=shapes)):
        actual = ours(q)
        for back_end in BACK_ENDS:
            close(actual, eager(function, q, back_end))


def test_a_cuda_kernel_may_be_given_the_strides(hopper):
    source = """__global__ void first(const float* y, float* out, int s0, int s1, int s2) {
        int row = (blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + blockIdx.z;
        out[row] = y[blockIdx.x * s0 + blockIdx.y * s1 + blockIdx.z * s2];
    }"""
    kernel = ks.cuda(source, "first")

    def function(q):
        y, out = attend(q), q.new_empty(q.shape[:3])
        kernel[tuple(out.shape), 1](ks.strided(y), out, *y.stride()[:3])
        return out

    q = query(hopper, dtype=torch.float32)
    close(ks.jit(function, strict=True)(q), attend(q)[..., 0])


def test_a_view_fails_where_it_does_in_eager(device):
    def merged(y):
        return y.transpose(1, 2).view(y.shape[0], y.shape[2], -1) + 1

    fast, q = ks.jit(after_attention(merged), strict=True), query(device)
    close(fast(q), eager(merged, q, "flash"))
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(ks.Error, match="view"):
        fast(q)


@pytest.mark.parametrize("order", [PLAIN, TOKENS_FIRST])
@pytest.mark.parametrize(
    "function",
    [
        lambda y: add_one(y.transpose(1, 2).flatten(2)),
        lambda y: add_one(y.transpose(1, 2).contiguous().view(y.shape[0], y.shape[2], -1)),
        lambda y: add_one(F.linear(y * 2, torch.eye(16, dtype=y.dtype))),
    ],
)
def test_ordinary_code_is_not_probed(emulated, monkeypatch, function, order):
    monkeypatch.setattr(attention_probes, "run_result_probe", None)
    whole, q = after_attention(function), query(order=order)
    shapes = ({0: dim("batch", 4), 2: dim("tokens", 64)},)
    fast = ks.jit(whole, strict=True)
    for ours in (fast, export("native", whole, q, dynamic_shapes=shapes)):
        for x in (q, query(order=order, sizes=(3, 3, 7, 16))):
            close(ours(x), eager(function, x))
    assert len(fast.ops) == 1
