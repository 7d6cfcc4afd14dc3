"""Casts between all dtypes, and operators on 8-bit floats, compared bit for bit with eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import kernship as ks

BYTE_FLOATS = [
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same(ours, eagers):
    """Equal bits, except that any NaN may stand for any other."""
    for index, (a, b) in enumerate(zip(ours, eagers, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = a.cpu(), b.cpu()
        differs = a.view(SAME_WIDTH[a.itemsize]) != b.view(SAME_WIDTH[a.itemsize])
        differs &= ~(a.double().isnan() & b.double().isnan())
        assert not differs.any(), (index, a.dtype, differs.nonzero()[:4].tolist())


def every_byte(dtype, device="cpu"):
    return torch.arange(256, device=device).to(torch.uint8).view(dtype)


def around_every_tie():
    """Every bfloat16, which includes each tie between 8-bit floats, and its float32 neighbours."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    return torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)


def to_and_from_bytes(x, codes):
    encoded = [x.to(dtype) for dtype in BYTE_FLOATS]
    return (*encoded, *(codes.view(dtype).float() for dtype in BYTE_FLOATS))


def test_every_8_bit_float_is_encoded_and_decoded_as_in_eager(device):
    inputs = around_every_tie().to(device), every_byte(torch.uint8, device)
    assert_same(ks.capture(to_and_from_bytes, inputs)(*inputs), to_and_from_bytes(*inputs))


def test_a_gpu_without_8_bit_instructions_converts_them_too():
    inputs = around_every_tie(), every_byte(torch.uint8)
    with ks.emulate("sm_80"):
        assert_same(ks.capture(to_and_from_bytes, inputs)(*inputs), to_and_from_bytes(*inputs))


def samples(dtype, device):
    """Values of `dtype`, with some at which rounding twice differs from rounding once."""
    if dtype.itemsize == 1 and dtype != torch.bool:
        return every_byte(dtype, device)
    if not dtype.is_floating_point:
        ties = [2**n + 2 ** (n - 8) + 1 for n in (10, 30, 40, 62)]
        edges = [0, 1, 17, 255, 256, 465, 2049, 65519, 65520, 2**31, 2**63 - 1, *ties]
        return torch.tensor([*edges, *(-n for n in edges)]).to(dtype).to(device)
    ties = [1 + 2.0**-n + 2.0**-40 for n in (3, 4, 8, 11)]
    edges = [0.0, 1e-300, 1e-40, 0.5, 1.5, 100.9, 200, 300, 465, 4e4, 7e4, 3e9, 1e19, 1e300, *ties]
    edges += [math.inf, math.nan]
    return torch.tensor([*edges, *(-n for n in edges)], dtype=torch.float64).to(dtype).to(device)


def where_defined(result, x):
    """Zero the integers that were made from floats out of range, which C++ leaves undefined.

    A GPU's results for them are compared, since eager is consistent there.
    """
    if x.is_cuda or not x.is_floating_point() or result.dtype not in INTEGERS:
        return result
    limits = torch.iinfo(torch.int32 if result.dtype == torch.uint8 else result.dtype)
    inside = (x.double() >= float(limits.min)) & (x.double() < float(limits.max))
    return result.view(SAME_WIDTH[result.itemsize]) * inside


def check_casts(pairs, device, fused):
    inputs = {source: samples(source, device) for source, _ in pairs}

    def casts(*tensors):
        given = dict(zip(inputs, tensors, strict=True))
        made = [given[source].to(target) for source, target in pairs]
        # Only an operator brings the copies beside it into generated code.
        return [*made, tensors[0].flip(0)] if fused else made

    op, origins = ks.capture(casts, (*inputs.values(),)), [inputs[source] for source, _ in pairs]
    assert_same(*(map(where_defined, run(*inputs.values()), origins) for run in (op, casts)))


def test_casts_in_generated_code(device):
    """Each dtype is a source and a target. To save time, only a GPU gets every pair."""
    every = [*enumerate([torch.bool, *FLOATS, *INTEGERS, *BYTE_FLOATS])]
    step = 1 if device == "cuda" else 6
    check_casts([(a, b) for i, a in every for j, b in every if (i + j) % step == 0], device, True)


def test_casts_to_integers_and_bool_in_a_lone_copy(device):
    targets = (torch.bool, torch.int8, torch.uint8, torch.uint16)
    check_casts([(torch.float32, dtype) for dtype in targets], device, False)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("source", [torch.float64, torch.int64])
def test_a_wide_number_is_rounded_as_often_as_in_eager(device, source, fused):
    check_casts([(source, torch.float16), (source, torch.bfloat16)], device, fused)


def test_a_cast_rounds_although_its_result_is_never_stored(device):
    def round_trips(x):
        return [x.to(dtype).double() + 0 for dtype in (*FLOATS[:3], *BYTE_FLOATS)]

    x = samples(torch.float64, device)
    assert_same(ks.capture(round_trips, (x,))(x), round_trips(x))


def moves(x, order, cache, number):
    cache[order[:3]] = x[:3]
    return (
        torch.cat([x, x[1:]]),
        x[order],
        x.t().contiguous(),
        x.flip(1),
        x.gather(0, order[:, None].expand(-1, 16)),
        torch.where(order > 7, x, x.t()),
        x.masked_fill(order > 7, 2.0),
        F.pad(x, (1, 1), value=4.0),
        torch.full_like(x, number),
    )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu])
def test_moving_8_bit_floats_keeps_their_bits(device, dtype):
    x, order = every_byte(dtype, device).view(16, 16), (torch.arange(16, device=device) * 5) % 16
    cache, expected_cache = (torch.zeros(16, 16, dtype=torch.uint8, device=device) for _ in "ab")
    results = ks.capture(moves, (x, order, cache.view(dtype), 1.0))(
        x, order, cache.view(dtype), 8.0
    )
    # Eager lacks some of these operators for these dtypes, so it gets bytes.
    expected = [*moves(x.view(torch.uint8), order, expected_cache, 0)]
    two, four, eight = torch.tensor([2.0, 4.0, 8.0]).to(dtype).view(torch.uint8).tolist()
    expected[6] = x.view(torch.uint8).masked_fill(order > 7, two)
    expected[7] = F.pad(x.view(torch.uint8), (1, 1), value=four)
    expected[8] += eight
    assert {result.dtype for result in results} == {dtype}
    assert_same([cache, *(r.view(torch.uint8) for r in results)], [expected_cache, *expected])


def test_comparing_8_bit_floats_goes_by_their_values(device):
    def compare(x):
        return x == x.flip(0), x != x, x.isnan(), x == 0

    x = every_byte(torch.float8_e5m2, device)
    assert_same(ks.capture(compare, (x,))(x), compare(x.float()))


def test_a_conversion_within_one_buffer(device):
    def pack(memory):
        memory[:16].view(torch.float8_e4m3fn).copy_(memory[64:].view(torch.float32))

    ours, eagers = (torch.linspace(-500, 500, 32, device=device).view(torch.uint8) for _ in "ab")
    ks.capture(pack, (ours,))(ours)
    pack(eagers)
    assert_same([ours], [eagers])


def test_quantising_is_one_kernel(device):
    def quantise(x, scale):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)

    x, scale = torch.linspace(-900, 900, 999, device=device), torch.tensor(1.5, device=device)
    op = ks.capture(quantise, (x, scale), ({0: Dim("n", min=2, max=4096)}, None))
    assert max(len(variant.steps) for variant in op._native.data().variants) == 1
    assert_same([op(x, scale)], [quantise(x, scale)])


def test_a_model_multiplies_8_bit_floats(device, tmp_path):
    generator, dtype = torch.Generator().manual_seed(0), torch.float8_e4m3fn
    # With small integers and these scales, every sum is exact in any order.
    x, weight = torch.randint(-4, 5, (2, 16, 32), generator=generator).float().to(device)
    weight, scale = weight.to(dtype), torch.tensor(0.25, device=device)

    def linear(x):
        outputs = (torch.bfloat16, dtype)
        return [
            torch._scaled_mm(x.to(dtype), weight.t(), scale, scale, None, None, d) for d in outputs
        ]

    compiled = ks.compile(linear, (x,), backends=["onnx"], out_dir=tmp_path)
    exact = x @ weight.float().t() / 16
    assert_same(compiled(x), [exact.bfloat16(), exact.to(dtype)])
