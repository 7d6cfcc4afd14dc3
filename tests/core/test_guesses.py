"""A trace guesses an input's layout, the GPU and a kernel's config. No result may rest on that."""

import pytest
import torch
import triton
import triton.language as tl
from support import ROWS, agree, compile_onnx, dim, export, refused_at

import kernship as ks
from kernship.errors import GuardError
from kernship.frontends.triton import tuning
from kernship.testing.conformance.kernels import (
    add_one,
    affine,
    affine_kernel,
    row_sum,
    row_sum_kernel,
)


def other_layouts(device):
    return torch.randn(3, 4, device=device).t(), torch.randn(4, 6, device=device)[:, ::2]


def asserts_on_one_and_branches_on_another(x, y):
    assert y.is_contiguous()
    return x + y if x.is_contiguous() else x - y


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: x * 2 if x.is_contiguous() else x * 3,
        lambda x, y: x if x.is_contiguous() else y,
        lambda x, y: y * x.stride(0),
        lambda x, y: y + 1 if (x * 2).stride(0) == 1 else y,
        lambda x, y: affine(y, 1 if x.stride(1) == 1 else 5, 0),
        asserts_on_one_and_branches_on_another,
    ],
)
def test_a_model_that_computes_with_a_layout_requires_it(device, model):
    x, y = torch.randn(2, 4, 3, device=device)
    compiled = ks.compile(model, (x.clone(), y.clone()), backends=["onnx"])
    agree(compiled, model, x, y, device=device)
    for other in other_layouts(device):
        with pytest.raises(GuardError, match="x must be laid out as in the example"):
            compiled(other, y)


def copies_if_need_be(x):
    if not x.is_contiguous():
        x = x.contiguous()
    return add_one(x)


def insists(x):
    assert x.stride(-1) == 1
    return add_one(x)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (copies_if_need_be, lambda x: x + 1),
        (insists, lambda x: x + 1),
        (
            lambda x: row_sum(x[1:, 1:] * 2) + row_sum(x[1:]),
            lambda x: 3 * x[1:].sum(1) - 2 * x[1:, 0],
        ),
    ],
)
def test_a_model_that_only_adapts_to_a_layout_takes_any(device, model, expected):
    shapes = ({0: dim("rows", low=2)},)
    compiled = ks.compile(model, (torch.randn(4, 3),), backends=["onnx"], dynamic_shapes=shapes)
    for other in other_layouts(device):
        torch.testing.assert_close(compiled(other), expected(other))


def multiprocessors():
    return torch.cuda.get_device_properties(0).multi_processor_count


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * multiprocessors(),
        lambda x: x + 1 if multiprocessors() > 100 else x - 1,
        lambda x: x.new_zeros(multiprocessors()),
        lambda x: affine(x, 1 / multiprocessors(), 0),
    ],
)
def test_a_result_of_the_multiprocessor_count_is_refused_on_other_gpus(kind, function):
    x = torch.randn(4)
    with ks.emulate("sm_80"):
        run = export(kind, function, x)
        with ks.target("sm_80"):
            expected = function(x)
        torch.testing.assert_close(run(x), expected)
    with ks.emulate("sm_86"), pytest.raises(ks.Error, match=r"multiprocessors, which was 108"):
        run(x)


@triton.jit
def partial_sums(x, sums, n, PROGRAMS: tl.constexpr):
    total = 0.0
    for i in range(tl.program_id(0), n, PROGRAMS):
        total += tl.load(x + i)
    tl.store(sums + tl.program_id(0), total)


def test_a_schedule_for_one_gpu_runs_on_others(kind):
    def total(x):
        count = multiprocessors() * (2 if "A100" in torch.cuda.get_device_name() else 1) // 8
        sums = x.new_empty(count)
        partial_sums[(count,)](x, sums, len(x), count)
        return sums.sum()

    x = torch.randn(50)
    with ks.emulate("sm_80"):
        run = export(kind, total, x)
    with ks.emulate("sm_86"):
        torch.testing.assert_close(run(x), x.sum())


def by_name(x):
    return x * 2 if "A100" in torch.cuda.get_device_name() else x  # refused


def by_memory(x):
    return x[: torch.cuda.get_device_properties(0).total_memory >> 36]  # refused


def by_registers(x):
    compiled = affine_kernel.warmup(x, x, len(x), 2.0, 1.0, BLOCK=16, grid=(1,))
    return x * compiled.n_regs  # refused


@pytest.mark.parametrize("function", [by_name, by_memory, by_registers])
def test_a_result_of_an_estimate_that_cannot_be_checked_is_refused(emulated, function):
    with refused_at(function, "may be different when it runs"):
        ks.capture(function, (torch.randn(8),))


def test_a_warmed_up_kernel_has_the_options_of_the_call(device):
    def warps(x):
        count = min(triton.next_power_of_2(len(x)), 4)
        compiled = affine_kernel.warmup(x, x, 1, 2.0, 1.0, BLOCK=16, grid=(1,), num_warps=count)
        return torch.full_like(x, compiled.metadata.num_warps)

    op = ks.capture(warps, (torch.ones(8),), ROWS)
    assert [op(torch.ones(n, device=device))[0].item() for n in (1, 2, 3, 9)] == [1, 2, 4, 4]


@triton.jit
def block_sums(x, sums, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + i, i < n, 0.0)))


@pytest.fixture
def tuned(emulated, monkeypatch):
    """Takes blocks of 4 up to 16 elements, and of 32 above."""
    monkeypatch.setattr(tuning.Winners, "position", lambda _, q, arch: int(q.key["n"] > 16))
    return triton.autotune([triton.Config({"BLOCK": n}) for n in (4, 32)], ["n"])(block_sums)


@pytest.mark.parametrize("way", ["best_config", "grid"])
def test_code_sees_the_config_that_the_op_uses(tuned, way):
    def total(x):
        sums, block = x.new_empty(len(x)), None

        def remembering(meta):
            nonlocal block
            block = meta["BLOCK"]
            return (triton.cdiv(len(x), block),)

        if way == "grid":
            tuned[remembering](x, sums, len(x))
        else:
            tuned[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, sums, len(x))
            block = tuned.best_config.kwargs["BLOCK"]
        return sums[: triton.cdiv(len(x), block)].sum()

    assert total(torch.ones(9)) == 9  # which leaves a best_config behind
    op = ks.capture(total, (torch.ones(40),), ROWS)
    assert [op(torch.ones(n)).item() for n in (9, 16, 17, 64)] == [9, 16, 17, 64]
    assert tuned.best_config.kwargs == {"BLOCK": 4}


def test_a_tuners_cache_cannot_be_read(tuned):
    def count(x):
        tuned[(1,)](x, x, len(x))
        return x * len(tuned.cache)  # refused

    with refused_at(count, "read its best_config"):
        ks.capture(count, (torch.ones(4),))


def test_a_buffer_that_python_reads_cannot_be_state(emulated):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.ones(2))

        def forward(self, x):
            y = x * self.steps[1].item()
            self.steps.add_(1)
            return y

    with pytest.raises(ks.Error, match="steps is both written and read into Python"):
        compile_onnx(Counter(), (torch.ones(3),))


class PaddedRows(torch.nn.Module):
    def __init__(self, remembers):
        super().__init__()
        self.register_buffer("rows", torch.randn(3, 8)[:, :5])
        self.step = self.rows.stride(0) if remembers else None

    def forward(self, x):
        y, step = torch.empty_like(x), self.step or self.rows.stride(0)
        row_sum_kernel[(3,)](self.rows, y, 5, step, 1, BLOCK=8)  # refused
        return x + y


def test_the_strides_of_a_weight_with_gaps_must_be_read_in_the_call(emulated):
    model, x = PaddedRows(remembers=False), torch.randn(3)
    torch.testing.assert_close(compile_onnx(model, (x,))(x), x + model.rows.sum(1))
    with refused_at(PaddedRows.forward, "stores weights densely"):
        compile_onnx(PaddedRows(remembers=True), (x,))


@pytest.mark.parametrize("move", [lambda x: x.cpu(), lambda x: x.to("cpu")])
def test_moving_to_the_cpu_makes_a_copy(device, kind, move):
    x = torch.zeros(4, device=device)
    y = export(kind, lambda x: move(x).add_(1), x)(x)
    assert (x.tolist(), y.tolist()) == ([0] * 4, [1] * 4)


def test_a_default_dtype_that_the_code_sets_is_not_dropped(emulated):
    def thirds(x):
        torch.set_default_dtype(torch.float64)
        try:
            return x / 3  # refused
        finally:
            torch.set_default_dtype(torch.float32)

    agree(ks.capture(thirds, (torch.ones(4),)), thirds, torch.randn(4))
    with refused_at(thirds, "takes its dtype from the default"):
        ks.capture(thirds, (torch.arange(4),))


@triton.jit
def scale_kernel(x, y, SCALE: tl.constexpr, SHIFT: tl.constexpr):
    value = tl.load(x) * SCALE
    tl.store(y, value >> SHIFT if SHIFT else value)


def test_a_constexpr_that_is_passed_at_run_time_keeps_double_precision(device):
    def scale(x, factor):
        scale_kernel[(1,)](x, x, factor, 0)
        return x

    x = torch.ones(1, dtype=torch.float64, device=device)
    assert ks.capture(scale, (x, 0.5))(x, 0.1).item() == 0.1


def test_a_constexpr_is_not_widened_where_a_product_must_wrap(emulated):
    def mix(x):
        scale_kernel[(1,)](x, x, len(x), 20)  # refused

    with refused_at(mix, "wrap around"):
        ks.capture(mix, (torch.ones(4, dtype=torch.int32),), ROWS)
