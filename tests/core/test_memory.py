"""Mutation, aliasing, initialisation and layout."""

import pytest
import torch
import triton
import triton.language as tl
from packaging.version import Version
from support import ROWS, agree, compile_onnx, dim, export, node_ops, node_types, refused_at

import kernship as ks
from kernship.assembly.analysis import analyse
from kernship.onnx.model import onnx_options
from kernship.testing.conformance.kernels import add_one, affine_into, row_sum
from kernship.tracing.declared import DeclaredSizes
from kernship.tracing.driver import may_be_written


@triton.jit
def for_kernel(x, y, n):
    for _ in range(n):
        tl.store(y, tl.load(x) + 1)
        x += 1
        y += 1


@triton.jit
def while_kernel(x, y, n):
    left = n + 0
    while left > 0:
        tl.store(y, tl.load(x) + 1)
        x, y, left = x + 1, y + 1, left - 1


@triton.jit
def atomic_kernel(x, y, n):
    index = tl.arange(0, 64)
    tl.atomic_add(y + index, tl.load(x + index, index < n), index < n)


@triton.jit(noinline=True)
def put(where, value):
    tl.store(where, value)


@triton.jit
def call_kernel(x, y, n):
    put(y + n - 1, tl.load(x))


@triton.jit
def integer_kernel(x, y, n):
    tl.store((y.to(tl.int64) + 4).to(tl.pointer_type(tl.float32)), tl.load(x))


@triton.jit
def block_kernel(x, y, n):
    value = tl.load(tl.make_block_ptr(x, (n,), (1,), (0,), (64,), (0,)), boundary_check=(0,))
    tl.store(tl.make_block_ptr(y, (n,), (1,), (0,), (64,), (0,)), value, boundary_check=(0,))


@pytest.mark.parametrize(
    "kernel", [for_kernel, while_kernel, atomic_kernel, call_kernel, integer_kernel, block_kernel]
)
def test_writes_are_found_and_reads_are_not_writes(device, kernel):
    if kernel is block_kernel and Version(triton.__version__) >= Version("3.9"):
        pytest.skip("this Triton has no block pointers")

    def model(x, y):
        kernel[(1,)](x, y, len(x))

    inputs = (torch.randn(5), torch.randn(5))
    compiled = compile_onnx(model, inputs)
    assert [*compiled.manifest.state] == ["y"]
    agree(compiled, model, *inputs, device=device)


@triton.jit
def either_kernel(x, y, n):
    target = y
    if n > 3:
        target = x
    tl.store(target, 7.0)


def test_a_pointer_chosen_at_run_time_writes_both(device):
    def model(x, y):
        either_kernel[(1,)](x, y, len(x))

    compiled = export("model", model, torch.randn(5), torch.randn(5), dynamic_shapes=ROWS * 2)
    for rows in (2, 5):
        agree(compiled, model, torch.randn(rows), torch.randn(rows), device=device)


@triton.jit
def rotate_kernel(x, y, n):
    index = tl.arange(0, 64)
    tl.store(y + (index + 1) % n, tl.load(x + index, index < n), index < n)


def increment(x):
    return affine_into(x, x, 1, 1)


def rotate_copy_back(x):
    rotate_kernel[(1,)](x.clone(), x, len(x))
    return x


def shared_storage(x):
    y = add_one(x)
    affine_into(y[:2], y[2:4], 2, 0)
    return y, y[1:]


def old_value_outlives_write(x):
    old = x.clone()
    increment(x)
    return old, x


def partial_fills(x):
    y = torch.zeros(len(x), 4, device=x.device)
    y[:, 1] = len(x)
    y[0] = 0.5
    y[1:, 2:] = add_one(x)[1:, None]
    return y, torch.full((3,), -(2**40), device=x.device), torch.ones_like(x, dtype=torch.bool)


def conversions(x):
    y = add_one(x.half()).to(torch.bfloat16)
    z = torch.empty_like(x, dtype=torch.int16)
    z[1:] = y[1:]
    z[0] = 3
    return add_one(y.double()), z, increment(y.clone()).bool()


def skipped_at_some_sizes(x):
    return add_one(x) if len(x) > 5 else x


def written_at_some_sizes(x):
    y = x if len(x) % 2 else x.clone()
    return increment(y)


def padded_at_some_sizes(x):
    room = x.new_zeros(len(x) + 3 if len(x) > 5 else len(x))
    affine_into(x, room[: len(x)], 2, 0)
    return room[: len(x)]


def reshaped_in_place(x):
    y = add_one(x)
    y.unsqueeze_(0).t_()
    return increment(y)


@pytest.mark.parametrize(
    "wrapper",
    [
        rotate_copy_back,
        shared_storage,
        old_value_outlives_write,
        partial_fills,
        conversions,
        skipped_at_some_sizes,
        written_at_some_sizes,
        padded_at_some_sizes,
        reshaped_in_place,
    ],
)
def test_steps(device, kind, wrapper):
    run = export(kind, wrapper, torch.randn(8), dynamic_shapes=({0: dim("n", low=4)},))
    for rows in (4, 5, 8, 33):
        agree(run, wrapper, torch.randn(rows), device=device)
    assert kind == "op" or "If" not in node_types(run)


def test_a_strided_copy_of_at_most_one_row_may_have_none(device):
    def wrapper(x, y):
        y[1:, ::2] = x[1:, ::2]

    shapes = ({0: dim("n", 2)},) * 2
    op = ks.capture(wrapper, (torch.ones(2, 4), torch.ones(2, 4)), shapes)
    x, y = torch.ones(2, 4, device=device), torch.zeros(2, 4, device=device)
    op(x[:1], y[:1])
    assert not y.any()
    op(x, y)
    assert y.tolist() == [[0, 0, 0, 0], [1, 0, 1, 0]]


def reader_before(x):
    before = x.tanh()
    increment(x)
    return before


def reader_of_both(x):
    old = x.clone()
    shifted = x.tanh()
    increment(x)
    return old * x + shifted


def reader_through_view(x):
    before = x.view(-1, 1).t().t().clone()
    increment(x)
    return before + x[:, None]


def two_writers(x):
    middle = increment(x) @ x
    return middle, affine_into(x, x, 1, 1).add_(middle)


def operator_writes(x):
    x.mul_(2)
    x[1:].add_(add_one(x)[:-1])
    torch.sin(x, out=x)
    return x.sum()


@pytest.mark.parametrize(
    ("model", "copies"),
    [
        (reader_before, False),
        (reader_of_both, True),
        (reader_through_view, True),
        (two_writers, True),
        (operator_writes, False),
    ],
)
def test_state_among_operators(device, model, copies):
    compiled = export("model", model, torch.randn(8), dynamic_shapes=({0: dim("n", low=2)},))
    for rows in (2, 8):
        agree(compiled, model, torch.randn(rows), device=device)
    assert any("copies the whole of x" in note for note in compiled.notes) == copies


def test_two_states_swap(device):
    def model(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    inputs = (torch.randn(6), torch.randn(6))
    agree(compile_onnx(model, inputs), model, *inputs, device=device)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x):
        return x * increment(self.count)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_module_buffer_is_state(device, cuda_graph):
    model, x = Counter(), torch.ones(4, device=device)
    compiled = compile_onnx(model, (x,))
    assert compiled.verify().checked
    assert [compiled.run((x,), cuda_graph=cuda_graph)[0].item() for _ in range(3)] == [1, 2, 3]
    assert compiled.state["count"].tolist() == [3] * 4
    assert model.count.tolist() == [0] * 4
    assert not compiled.notes
    assert ks.load(compiled.out_dir)(x)[0].item() == 1
    compiled.reset_state()
    assert compiled(x)[0].item() == 1


def test_augmented_assignment_to_a_buffer_is_state(device):
    class Total(Counter):
        def forward(self, x):
            self.count += add_one(x)
            return self.count * 2

    model, x = Total(), torch.ones(4, device=device)
    compiled = compile_onnx(model, (x,))
    assert [compiled(x)[0].item() for _ in range(3)] == [4, 8, 12]
    assert model.count.tolist() == [0] * 4


def test_tuning_would_run_on_a_copy_of_a_written_parameter(emulated):
    written, read = (torch.nn.Parameter(torch.ones(4)) for _ in range(2))

    def model(x):
        return increment(written) * x * read

    with analyse(model, (torch.ones(4),), onnx_options(DeclaredSizes(None))) as analysis:
        assert [*map(id, may_be_written(analysis.job, analysis.paths))] == [id(written)]


def test_written_inputs_that_share_memory_are_refused(emulated):
    base = torch.randn(8)
    with pytest.raises(ks.Error, match="y is written and shares memory with x"):
        compile_onnx(lambda x, y: affine_into(x, y, 1, 1), (base[:4], base[2:6]))


@triton.autotune(
    [triton.Config({"BLOCK": block}) for block in (64, 256)], key=["n"], reset_to_zero=["total"]
)
@triton.jit
def sum_kernel(x, total, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + index, index < n, 0.0)))


def test_tuning_and_zero_fills_leave_sums_exact(device, kind):
    def wrapper(x):
        total = torch.zeros(1, device=x.device)
        sum_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total, len(x))
        return total

    run = export(kind, wrapper, torch.ones(100), dynamic_shapes=({0: dim("n", 2000)},))
    assert [run(torch.ones(n, device=device)).item() for n in (100, 1000, 100)] == [100, 1000, 100]


LAYOUTS = {
    "transpose": lambda x: x.t(),
    "step": lambda x: x[::2, 1::2],
    "broadcast": lambda x: x[:1].expand(5, -1),
    "column": lambda x: x[:, 3, None],
    "diagonal": lambda x: x.diagonal()[None],
    "windows": lambda x: x[0].unfold(0, 5, 3),
    "last_row": lambda x: x[-1:],
    "split": lambda x: x.split([7, 70], 1)[1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_kernel_gets_the_strides_of_its_buffer(device, kind, layout):
    def wrapper(x):
        view = LAYOUTS[layout](add_one(x))
        return row_sum(view), view

    run = export(kind, wrapper, torch.randn(1, 77), dynamic_shapes=ROWS)
    for rows in (1, 2, 9):
        agree(run, wrapper, torch.randn(rows, 77), device=device, tolerance=1e-4)


def test_a_channels_last_convolution_feeds_a_kernel(device):
    convolution = torch.nn.Conv2d(3, 4, 3).to(device, memory_format=torch.channels_last)

    def model(x):
        y = convolution(x)
        return add_one(y), row_sum(y[0, :, 1])

    def image(batch, height):
        return torch.randn(batch, 3, height, 6).contiguous(memory_format=torch.channels_last)

    shapes = ({0: dim("batch"), 2: dim("height", low=4)},)
    compiled = export("model", model, image(2, 6), dynamic_shapes=shapes)
    for sizes in ((2, 6), (1, 4), (3, 9)):
        agree(compiled, model, image(*sizes), device=device, tolerance=2e-3)


def test_what_nothing_outside_reads_is_workspace(emulated):
    def model(x):
        for _ in range(5):
            x = add_one(x)
        return x.sin()

    (op,) = node_ops(export("model", model, torch.randn(8), dynamic_shapes=ROWS))
    assert len(op.summary()["outputs"]) == 1
    assert op.describe().count("bytes\n") == 2


def test_a_tensor_that_is_no_input_is_refused_in_an_op(emulated):
    weight = torch.randn(4)

    def wrapper(x):
        x.copy_(weight)  # refused

    with refused_at(wrapper, "not among the inputs"):
        ks.capture(wrapper, (torch.randn(4),))
