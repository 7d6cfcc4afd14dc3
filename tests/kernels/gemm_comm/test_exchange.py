"""The products between ranks. Small integers make every sum exact."""

import pytest
import torch
from support import compile_onnx, dim

import kernship as ks
from kernship.kernels import allgather_gemm, gemm_reduce_scatter

BOTH = pytest.mark.parametrize("kernel", [allgather_gemm, gemm_reduce_scatter], ids=["in", "out"])


def new_buffers(ranks, device, rows=200, columns=300):
    size = max(k.buffer_bytes(ranks, rows, columns) for k in (allgather_gemm, gemm_reduce_scatter))
    return tuple(torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(ranks))


def problem(kernel, ranks, rows, device, width=264, depth=72):
    """Every rank's x, weight and result."""
    x_rows = rows if kernel is allgather_gemm else ranks * rows
    x, weight = (torch.randint(-1, 2, (ranks, n, depth), device=device) for n in (x_rows, width))
    x, weight = x.float(), weight.float()
    if kernel is allgather_gemm:
        y = x.flatten(0, 1) @ weight.mT
    else:
        y = (x @ weight.mT).sum(0).unflatten(0, (ranks, rows))
    return x.half(), weight.half(), y.half()


def failed(buffers):
    return [bool(buffer[0]) for buffer in buffers]


def test_buffers_serve_call_after_call_of_any_size_and_kind(hopper):
    buffers = new_buffers(2, hopper)
    for rows in (140, 3, 0, 3, 3, 70):
        for kernel in (allgather_gemm, gemm_reduce_scatter, gemm_reduce_scatter):
            x, weight, y = problem(kernel, 2, rows, hopper)
            assert torch.equal(kernel(x, weight, buffers, None), y)
    assert failed(buffers) == [False, False]


@BOTH
def test_a_late_rank_costs_the_others_nans_and_never_a_wrong_number(kernel, hopper):
    buffers = new_buffers(2, hopper)
    x, weight, y = problem(kernel, 2, 5, hopper)
    early, late = (kernel(x[r], weight[r], buffers, r, timeout_us=5) for r in (0, 1))
    assert early[-5:].isnan().all() and torch.equal(early[:-5], y[0, :-5])
    assert torch.equal(late, y[1])
    assert failed(buffers) == [True, False]

    # The rank that failed must not run ahead, and write over what the other may still be reading.
    before = buffers[1].clone()
    assert kernel(x[0], weight[0], buffers, 0, timeout_us=2**31 - 1)[-5:].isnan().all()
    assert torch.equal(buffers[1], before)
    assert kernel(x[1], weight[1], buffers, 1, timeout_us=5)[:5].isnan().all()

    for buffer in buffers:
        buffer.zero_()
    assert torch.equal(kernel(x, weight, buffers, None), y)


@BOTH
@pytest.mark.parametrize("differs", ["rows", "dtype", "kernel"])
def test_ranks_that_disagree_fail_without_waiting(kernel, differs, hopper):
    buffers = new_buffers(2, hopper)
    other = {allgather_gemm, gemm_reduce_scatter}.difference([kernel]).pop()
    first = other if differs == "kernel" else kernel
    x, weight, _ = problem(first, 2, 6 if differs == "rows" else 5, hopper, 72, 72)
    if differs == "dtype":
        x, weight = x.bfloat16(), weight.bfloat16()
    first(x[0], weight[0], buffers, 0, timeout_us=5)
    x, weight, _ = problem(kernel, 2, 5, hopper, 72, 72)
    assert kernel(x[1], weight[1], buffers, 1, timeout_us=2**31 - 1)[:5].isnan().all()
    assert failed(buffers) == [True, True]


def test_what_lies_past_the_depth_is_not_sent(hopper):
    x, weight, _ = problem(allgather_gemm, 2, 9, hopper)
    x[..., 67:] = torch.nan
    x, weight = x[..., :67], weight[..., :67]
    expected = (x.flatten(0, 1).float() @ weight.float().mT).half()
    assert torch.equal(allgather_gemm(x, weight, new_buffers(2, hopper), None), expected)


@BOTH
def test_one_export_serves_every_row_count(kernel, kind, hopper):
    x, weight, _ = problem(kernel, 2, 4, hopper)
    rows = dim("rows", 100)
    shapes = ({1: rows if kernel is allgather_gemm else 2 * rows}, None, None, None)
    buffers = new_buffers(2, hopper)
    layer = (ks.capture if kind == "op" else compile_onnx)(
        lambda x, weight, first, second: kernel(x, weight, (first, second), None),
        (x, weight, *buffers),
        dynamic_shapes=shapes,
        archs=["sm_90"],
    )
    for count in (1, 70, 9):
        x, weight, y = problem(kernel, 2, count, hopper)
        assert torch.equal(layer(x, weight, *buffers), y)


def test_one_rank_exports_as_an_op_and_not_in_a_model(hopper):
    x, weight, y = problem(allgather_gemm, 2, 4, hopper)
    buffers = new_buffers(2, hopper)

    def layer(x, weight, first, second, rank):
        return allgather_gemm(x, weight, (first, second), rank, timeout_us=5)

    op = ks.capture(layer, (x[1], weight[1], *buffers, 1), archs=["sm_90"])
    layer(x[0], weight[0], *buffers, 0)
    assert torch.equal(op(x[1], weight[1], *buffers, 1), y[1])
    with pytest.raises(ks.Error, match="a model may copy the buffers"):
        compile_onnx(lambda *args: layer(*args, 0), (x[0], weight[0], *buffers), archs=["sm_90"])


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_on_streams_of_their_own_that_drift_apart(ranks):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    streams = [torch.cuda.Stream() for _ in range(ranks)]
    # One is left for the kernels that delay a rank.
    share = (torch.cuda.get_device_properties().multi_processor_count - 1) // ranks
    calls = [
        (kernel, *problem(kernel, ranks, rows, "cuda", 2056, 1000))
        for rows in (1031, 7, 7, 300, 1031) * 4
        for kernel in (allgather_gemm, gemm_reduce_scatter, allgather_gemm)
    ]

    def run(timeout_us):
        buffers, results = new_buffers(ranks, "cuda", 1031, 2056), []
        torch.cuda.synchronize()
        for index, (kernel, x, weight, _) in enumerate(calls):
            for rank, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    if index * 7 % 11 == rank:
                        torch.cuda._sleep(3_000_000)
                    options = {"multiprocessors": share, "timeout_us": timeout_us}
                    results.append(kernel(x[rank], weight[rank], buffers, rank, **options))
        torch.cuda.synchronize()
        return results, failed(buffers)

    run(1)  # to load code and allocate waits for the GPU, on which the other ranks are waiting
    results, failures = run(2_000_000)
    assert not any(failures)
    assert all(map(torch.equal, results, (y for *_, ys in calls for y in ys)))


X, W = torch.ones(4, 16).half(), torch.ones(8, 16).half()
A, B = new_buffers(2, "cpu")
BAD = {
    "buffers must be a tuple": (X, W, A, 0),
    "from 1 to 8 buffers": (X, W, new_buffers(9, "cpu", 1, 1), 0),
    r"buffers\[1\] must be torch.uint8": (X, W, (A, B.char()), 0),
    "a buffer of its own": (X, W, (A, A), 0),
    r"buffers\[1\] is smaller than buffer_bytes": (X, W, (A, B[:16000]), 0),
    "% 16 == 0": (X, W, (A, B[8:]), 0),
    "rank must be from 0 to one less": (X, W, (A, B), 2),
    "rank must be an integer": (X, W, (A, B), 0.0),
    "x must have 3 dimensions": (X, W, (A, B), None),
    r"weight must have shape \[2,": (X.expand(2, 4, 16), W.expand(3, 8, 16), (A, B), None),
}


@BOTH
@pytest.mark.parametrize("cause", BAD)
def test_refused(kernel, cause, emulated):
    with pytest.raises(ks.Error, match=cause):
        kernel(*BAD[cause])


def test_more_is_refused(emulated):
    with pytest.raises(ks.Error, match="rows of x must divide evenly"):
        gemm_reduce_scatter(X[:3], W, (A, B), 0)
    with pytest.raises(ks.Error, match="weight must have at least one row"):
        allgather_gemm(X, W[:0], (A, B), 0)
    with pytest.raises(ks.Error, match="multiprocessors must be from 1"):
        allgather_gemm(X, W, (A, B), 0, multiprocessors=0)
    with pytest.raises(ks.Error, match="timeout_us must be from 1"):
        allgather_gemm(X, W, (A, B), 0, timeout_us=0)
