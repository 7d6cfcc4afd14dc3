"""The emulator against known values, on what Inductor's kernels use. A GPU must give the same."""

import math

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice
from torch.testing import assert_close

import kernship as ks
from kernship.errors import ExecutionError, UnsupportedError

NAN, INF = math.nan, math.inf


@triton.jit
def _apply(out, x, y, function: tl.constexpr, size: tl.constexpr):
    at = tl.arange(0, size)
    tl.store(out + at, function(tl.load(x + at), tl.load(y + at)))


def applied(function, x, y=None, dtype=None, **options):
    out = torch.empty_like(x, dtype=dtype)
    _apply[(1,)](out, x, x if y is None else y, function, x.numel(), **options)
    return out.cpu()


def same(got, expected):
    assert_close(got, torch.as_tensor(expected, dtype=got.dtype), rtol=0, atol=0, equal_nan=True)


def defined(folder, expression):
    """A @triton.jit function of x and y. Triton reads source from a file."""
    path = folder / "function.py"
    path.write_text(f"@triton.jit\ndef function(x, y):\n    return {expression}\n")
    scope = {"triton": triton, "tl": tl, "libdevice": libdevice, "triton_helpers": triton_helpers}
    scope["__name__"] = "function"
    exec(compile(path.read_text(), str(path), "exec"), scope)
    return scope["function"]


UNARY = {
    **{
        name: getattr(torch, name)
        for name in [
            *("acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf"),
            *("erfc", "erfinv", "exp", "exp2", "expm1", "floor", "isinf", "isnan", "lgamma", "log"),
            *("log10", "log1p", "log2", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
        ]
    },
    "nearbyint": torch.round,
    "rcp_rn": torch.reciprocal,
    "erfcx": torch.special.erfcx,
}
BINARY = {
    **{n: getattr(torch, n) for n in ("atan2", "copysign", "fmod", "hypot", "pow")},
    "mul_rn": torch.mul,
}
FINITE = {
    **{name: getattr(torch.special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
}


@pytest.mark.parametrize("name", [*UNARY, *BINARY, *FINITE])
def test_libdevice(device, tmp_path, name):
    function = defined(tmp_path, f"libdevice.{name}({'x, y' if name in BINARY else 'x'})")
    edges = [1.0, 2.0, 3.0, 4.0] if name in FINITE else [NAN, INF, -INF, -0.0]
    for dtype in (torch.float32, torch.float64):
        x = torch.tensor([*edges, 0.25, 0.5, 2.5, 7.0], dtype=dtype)
        y = x.roll(3)
        expected = BINARY[name](x, y) if name in BINARY else (UNARY | FINITE)[name](x)
        got = applied(function, x.to(device), y.to(device), expected.dtype)
        assert_close(got, expected, equal_nan=True, rtol=1e-5, atol=1e-6)


I32, I64, F32 = torch.int32, torch.int64, torch.float32
FLOATS = [NAN, INF, -3e9, -2.7]
ASSEMBLY = "tl.inline_asm_elementwise('{}', '=f,f,f', [x, y], tl.float32, True, 1)"


@pytest.mark.parametrize(
    ("expression", "x", "y", "dtype", "expected"),
    [
        ("x.to(tl.int32)", FLOATS, None, I32, [0, 2**31 - 1, -(2**31), -2]),
        ("x.to(tl.int64)", FLOATS, None, I64, [-(2**63), 2**63 - 1, -3 * 10**9, -2]),
        ("x.to(tl.uint32)", FLOATS, None, I64, [0, 2**32 - 1, 0, 0]),
        ("x.to(tl.float8e4nv).to(tl.float32)", FLOATS, None, F32, [NAN, 448, -448, -2.75]),
        ("x.to(tl.int1)", [NAN, 0.0, -0.0, 0.1], None, torch.bool, [1, 0, 0, 1]),
        ("tl.maximum(x, y)", [NAN, 1.0], [2.0, NAN], F32, [2, 1]),
        ("tl.minimum(x, y, tl.PropagateNan.ALL)", [NAN, 1.0], [2.0, 3.0], F32, [NAN, 1]),
        ("1 / tl.maximum(x, y)", [0.0, -0.0], [-0.0, 0.0], F32, [INF, INF]),
        ("tl.max(x, 0)", [NAN, 1.0], None, F32, [1, 1]),
        ("triton_helpers.max2(x, 0)", [1.0, NAN], None, F32, [NAN, NAN]),
        ("x // y", [-7, 7], [2, -2], I64, [-3, -3]),
        ("x % y", [-7, 7], [2, -2], I64, [-1, 1]),
        ("triton_helpers.div_floor_integer(x, y)", [-7, 2**62 + 1], [2, 1], I64, [-4, 2**62 + 1]),
        ("x >> y", [-8, 8], [1, 2], I64, [-4, 2]),
        ("(x > 0) + (y > 0)", [1, 1], [1, 0], torch.bool, [0, 1]),
        ("not (x > 0)", [1, 0], None, torch.bool, [0, 1]),
        ("(x.numel - x).to(tl.int32) + (x.numel < x)", [1, 5], None, I32, [1, -2]),
        ("max(x, y)", [1, 5], [3, 2], I64, [3, 5]),
        ("x + tl.full([1], 0.1, tl.float64)", [0.0, 0.0], None, torch.float64, [0.1, 0.1]),
        ("libdevice.llrint(x)", [2.5, -3.5], None, I64, [2, -4]),
        ("libdevice.signbit(x) != 0", [-0.0, 1.0], None, torch.bool, [1, 0]),
        ("libdevice.nextafter(x, y)", [1.0, 1.0], [2.0, 1.0], F32, [1 + 2**-23, 1]),
        ("triton_helpers.frexp(x)[0]", [12.0, 0.0], None, F32, [0.75, 0]),
        ("triton_helpers.frexp(x)[1]", [12.0, 0.0], None, I32, [4, 0]),
        ("x * triton_helpers.constexpr_next_power_of_2(5)", [1, 2], None, I64, [8, 16]),
        ("tl.sort(x)", [3.0, -1.0, 2.0, 0.0], None, F32, [-1, 0, 2, 3]),
        ("tl.argmax(x, 0)", [1, 5, 5, 2], None, I32, [1, 1, 1, 1]),
        ("tl.cumsum(x, 0, reverse=True)", [1, 2, 3, 4], None, I64, [10, 9, 7, 4]),
        ("tl.gather(x, y, 0)", [5, 6, 7, 8], [3, 3, 0, 1], I64, [8, 8, 5, 6]),
        ("tl.histogram(x.to(tl.int32), 32)", [1] * 30 + [0, 2], None, I32, [1, 30, 1] + [0] * 29),
        (ASSEMBLY.format("fma.rn.f32 $0, $1, $2, $1;"), [2.0, 3.0], [4.0, 5.0], F32, [10, 18]),
    ],
)
def test_expression(device, tmp_path, expression, x, y, dtype, expected):
    x, y = torch.tensor(x, device=device), torch.tensor(y or x, device=device)
    same(applied(defined(tmp_path, expression), x, y, dtype), expected)


def test_libdevice_flushes_subnormals_unless_told_not_to(device, tmp_path):
    floor, x = defined(tmp_path, "libdevice.floor(x)"), torch.tensor([-1e-40], device=device)
    same(applied(floor, x), [0])
    same(applied(floor, x, enable_reflect_ftz=False), [-1])


def test_unknown_assembly_is_refused(emulated, tmp_path):
    function = defined(tmp_path, ASSEMBLY.format("min.xorsign.abs.f32 $0, $1, $2;"))
    with pytest.raises(UnsupportedError, match=r"xorsign.* is not emulated"):
        applied(function, torch.ones(2))


@triton.jit
def _rows(x, variance, largest, order, rows: tl.constexpr, size: tl.constexpr):
    row, column = tl.arange(0, rows), tl.arange(0, size)[None, :]
    values = tl.load(x + row[:, None] * size + column)
    zeros, columns = tl.zeros_like(values), tl.broadcast_to(column, values.shape)
    _, m2, count = triton_helpers.welford(values, zeros, zeros + 1, 1)
    tl.store(variance + row, m2 / count)
    tl.store(largest + row, triton_helpers.max_with_index(values, columns, 1)[1])
    _, ranked = triton_helpers.sort_with_index(values, columns, None, 1, True, True)
    tl.store(order + row[:, None] * size + column, ranked)


def test_inductors_reductions_and_sort(device):
    x = torch.randint(9, (4, 64), device=device).float()
    x[1, 7] = x[1, 30] = NAN
    variance, largest, order = x.new_empty(4), x.new_empty(4).long(), torch.empty_like(x).long()
    _rows[(1,)](x, variance, largest, order, 4, 64)
    assert_close(variance, x.var(1, correction=0), equal_nan=True)
    same(largest, x.argmax(1))
    same(order, x.argsort(dim=1, descending=True, stable=True))


@triton.jit
def _compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def _recurrence(x, y):
    return tl.associative_scan((x, y), 0, _compose)[1]


@triton.jit
def _larger(a, b):
    result = b
    if a > b:
        result = a
    return result


@triton.jit
def _running_maximum(x, y):
    return tl.associative_scan(x, 0, _larger)


def test_scans_keep_their_order_and_may_branch(device):
    x, y = torch.randint(-2, 3, (2, 32), device=device)
    states = [0]
    for scale, shift in zip(x.tolist(), y.tolist(), strict=True):
        states.append(states[-1] * scale + shift)
    same(applied(_recurrence, x, y), states[1:])
    x = torch.randn(32, device=device)
    same(applied(_running_maximum, x), x.cummax(0).values.cpu())


@triton.jit
def _random(x, y):
    return tl.randint(0, x.to(tl.int32))


def test_philox_gives_the_published_value(device):
    got = applied(_random, torch.zeros(1, dtype=I64, device=device))
    assert got.item() % 2**32 == 0x6627E8D5


@triton.jit
def _scatter_add(out, index, x, size, block: tl.constexpr):
    at = tl.arange(0, block)
    target = tl.load(index + at)
    tl.device_assert((target >= 0) & (target < size), "index out of bounds")
    tl.atomic_add(out + target, tl.load(x + at), at != 5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, F32, torch.float64, I32, I64])
def test_atomics_add_every_lane(device, dtype):
    index, x = torch.randint(4, (32,), device=device), torch.randint(5, (32,), device=device)
    out = torch.ones(4, dtype=dtype, device=device)
    _scatter_add[(2,)](out, index, x.to(dtype), 4, 32)
    x[5] = 0
    same(out, torch.ones_like(x[:4]).index_add(0, index, 2 * x))


def _checked_scatter(index, x):
    out = torch.zeros_like(x)
    _scatter_add[(1,)](out, index, x, 8, 8, debug=True)
    return out


@pytest.mark.parametrize("captured", [False, True])
def test_a_failed_assertion_stops_the_kernel(emulated, captured):
    index, x = torch.arange(8), torch.ones(8)
    run = ks.capture(_checked_scatter, (index, x)) if captured else _checked_scatter
    assert run(index, x).sum() == 7
    with pytest.raises(ExecutionError, match=r"_scatter_add: index out of bounds"):
        run(index + 2**40, x)


@triton.jit
def _add_one(x, y):
    return x + 1


def _next_float(x):
    out = torch.empty_like(x)
    bits = triton.reinterpret(x, tl.int32)
    _apply[(1,)](triton.reinterpret(out, torch.int32), bits, bits, _add_one, 8)
    return out


@pytest.mark.parametrize("how", ["eager", "jit", "capture"])
def test_reinterpreted_arguments(device, how):
    x = torch.rand(8, device=device)
    run = {
        "eager": lambda: _next_float,
        "jit": lambda: ks.jit(_next_float),
        "capture": lambda: ks.capture(_next_float, (x,)),
    }[how]()
    same(run(x), x.nextafter(x + 1))
