"""Operators that exports once got wrong or refused, each with its right value.

Each runs as an op and as an ONNX model, but for the faults that only a model had.
"""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import ROWS, agree, dim, export
from torch import nn

import kernship as ks
from kernship.testing.conformance.kernels import add_one

INF, NAN = math.inf, math.nan
T = torch.tensor


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def heads(*rows, dtype=torch.float32):
    """One head, in which each token has the same value in all 16 channels."""
    return T(rows, dtype=dtype)[None, None, :, None].repeat(1, 1, 1, 16)


LEFT_PADDED = T([[False, False, False], [False, True, False], [False, True, True]])
LARGE = heads(200, 200, dtype=torch.float16)

# Each is a function, its inputs, and its result.
FAULTS = {
    "epsilon": (lambda x: x / (x.norm() + 1e-8), [torch.zeros(4)], torch.zeros(4)),
    "factor_near_one": (lambda x: x * 1.000005, [T([2.0**20] * 2)], T([2.0**20 + 5.25] * 2)),
    "pad_then_max_pool": (
        lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 2),
        [-torch.ones(1, 1, 4, 4)],
        T([[[[0.0, 0, 0], [0, -1, 0], [0, 0, 0]]]]),
    ),
    "row_with_no_key": (
        attend,
        [heads(0, 0, 0), heads(1, 1, 1), heads(9, 2, 4), LEFT_PADDED],
        heads(0, 2, 3),
    ),
    "row_with_no_key_additive": (
        attend,
        [heads(0, 0, 0), heads(1, 1, 1), heads(9, 2, 4), LEFT_PADDED.float().log()],
        heads(0, 2, 3),
    ),
    "half_mean": (torch.mean, [torch.full((4096,), 50.0).half()], T(50.0).half()),
    "half_scores": (
        F.scaled_dot_product_attention,
        [LARGE, LARGE.clone(), heads(1, 3, dtype=torch.float16)],
        heads(2, 2, dtype=torch.float16),
    ),
    "logsigmoid": (F.logsigmoid, [T([-30.0])], T([-30.0])),
    "log1p": (torch.log1p, [T([1e-8])], T([1e-8])),
    "scatter_mean": (
        lambda x, i, source: x.scatter_reduce(0, i, source, "mean", include_self=False),
        [T([7.0]), T([0, 0]), T([1.0, 3.0])],
        T([2.0]),
    ),
    "divisor_override": (
        lambda x: F.avg_pool2d(x, 2, divisor_override=1),
        [torch.ones(1, 1, 2, 2)],
        T([[[[4.0]]]]),
    ),
    "batch_statistics": (
        lambda x, mean, var: (F.batch_norm(x, mean, var, None, None, True, 0.5, 1e-12), mean, var),
        [T([[1.0], [5.0]]), T([0.0]), T([1.0])],
        (T([[-1.0], [1.0]]), T([1.5]), T([4.5])),
    ),
    "large_floor_division": (
        lambda a, b: a.div(b, rounding_mode="floor"),
        [T([2**24 + 1, -(2**60) - 1]), T([1, 2])],
        T([2**24 + 1, -(2**59) - 1]),
    ),
    "argmax_of_nan": (torch.argmax, [T([1, NAN, 3])], T(1)),
    "topk_of_nan": (lambda x: tuple(x.topk(2)), [T([1, NAN, 3])], (T([NAN, 3]), T([1, 2]))),
    "topk_of_minus_infinity": (lambda x: x.topk(2).values, [T([-INF, 1, -INF])], T([1, -INF])),
    "bool_plus_bool": (lambda a: a + a, [T([True, False])], T([True, False])),
    "cast_to_fp8": (
        lambda x: x.to(torch.float8_e4m3fn).float(),
        [T([1.06, 1.07, -448])],
        T([1, 1.125, -448]),
    ),
    "two_clamps": (
        lambda x: (x.clamp(-3, 1).relu(), x.relu().clamp(-2, 1)),
        [T([-5, 0.5, 4])],
        (T([0, 0.5, 1]),) * 2,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_right_value(device, kind, name):
    function, inputs, expected = FAULTS[name]
    run = export(kind, function, *(tensor.to(device, copy=True) for tensor in inputs))
    actual = run(*(tensor.to(device, copy=True) for tensor in inputs))
    torch.testing.assert_close(
        actual, expected, rtol=1e-6, atol=0, equal_nan=True, check_device=False
    )


def test_a_sum_over_an_empty_axis(device, kind):
    shapes = ({1: dim("n", low=0)},)
    run = export(kind, lambda x: x.sum(1), torch.ones(2, 3), dynamic_shapes=shapes)
    assert [run(torch.ones(2, n, device=device)).tolist() for n in (3, 0)] == [[3, 3], [0, 0]]


def test_bytes_viewed_as_fp8_are_a_result(device, kind):
    def function(x):
        made = (x + 8).view(torch.float8_e4m3fn)
        return made, made, x.view(torch.float8_e4m3fn), made.T

    x = T([[0x38, 0xC0]], dtype=torch.uint8, device=device)
    results = export(kind, function, x, dynamic_shapes=ROWS)(x)
    assert {result.dtype for result in results} == {torch.float8_e4m3fn}
    values = [result.float().tolist() for result in results]
    assert values == [[[2, -4]], [[2, -4]], [[1, -2]], [[2], [-4]]]


def test_float16_linear_kernel_linear(device):
    first, second = (nn.Linear(8, 8).to(device, torch.float16) for _ in range(2))

    def model(x):
        return second(add_one(first(x)))

    compiled = export("model", model, torch.randn(4, 8).half(), dynamic_shapes=ROWS)
    agree(compiled, model, torch.randn(5, 8).half(), device=device, tolerance=4e-3)


def test_a_depthwise_convolution_over_a_length_that_may_be_1(device):
    convolution = nn.Conv1d(8, 8, 4, padding=3, groups=8).to(device)

    def model(x):
        y = F.silu(convolution(x.transpose(1, 2))[:, :, : x.shape[1]])
        return add_one(y.transpose(1, 2).contiguous()), add_one(
            convolution(x.transpose(1, 2))[:, :, : x.shape[1]].transpose(1, 2).contiguous()
        )

    shapes = ({0: dim("batch"), 1: dim("length")},)
    compiled = export("model", model, torch.randn(2, 5, 8), dynamic_shapes=shapes)
    for sizes in ((1, 1), (2, 1), (1, 6), (3, 4)):
        agree(compiled, model, torch.randn(*sizes, 8), device=device, tolerance=2e-3)


BAD_INDICES = {
    "embedding": lambda table, index: F.embedding(index, table),
    "cache_write": lambda table, index: table.index_copy_(0, index, table.new_ones(1, 2)),
}


def use_a_bad_index(name, kind, device):
    table = torch.zeros(4, 2, device=device)
    run = export(kind, BAD_INDICES[name], table, T([0], device=device))
    run(table, T([3], device=device))
    print("the last good index ran", flush=True)
    with pytest.raises((ks.Error, RuntimeError), match=r"out of (bounds|range)|assert|launch fail"):
        run(table, T([4], device=device)).cpu()
    print("the bad index failed", flush=True)


@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_past_the_end_is_an_error(device, kind, name):
    if device == "cpu":
        use_a_bad_index(name, kind, device)
        return
    # As in eager, the failed assertion ends the CUDA context, and perhaps the process.
    code = f"import sys; sys.path[:0] = {sys.path}; import {__name__} as tests; "
    code += f"tests.use_a_bad_index({name!r}, {kind!r}, 'cuda')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "the last good index ran" in done.stdout, done.stderr
    assert "the bad index failed" in done.stdout or done.returncode < 0, done.stderr
    assert "out of bounds" in done.stdout + done.stderr
