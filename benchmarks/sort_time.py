"""Device time of the sort, top-k and long scan that ops use, against PyTorch's. Needs a GPU."""

import statistics

import torch

from kernship.lowering.builtin import order, scans

CALLS = 10  # in each CUDA graph
SHAPES = [(1, 32000), (1, 152000), (8, 128256), (64, 32000), (64, 152000)]


def microseconds(function, *args):
    function(*args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            function(*args)
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / CALLS)
    return statistics.median(times)


def compare(name, ours, theirs, x, *args):
    torch.testing.assert_close(ours(x, *args)[0], theirs(x, *args)[0], rtol=0.02, atol=0)
    mine, reference = microseconds(ours, x, *args), microseconds(theirs, x, *args)
    case = f"{name} {[*x.shape]} {str(x.dtype).removeprefix('torch.')}"
    print(f"{case:36} {mine:8.1f} µs, PyTorch {reference:8.1f} µs, ratio {mine / reference:.2f}")


def main():
    print(torch.cuda.get_device_name())
    for dtype in (torch.float32, torch.bfloat16):
        for shape in SHAPES:
            x = torch.randn(shape, device="cuda", dtype=dtype)
            compare("top 50", order.topk, torch.topk, x, 50)
            compare("sort", order.sort, torch.sort, x, -1, True)
            if dtype == torch.float32:
                compare("cumsum", scans.cumsum, torch.cumsum, x.abs(), -1)
    for shape, k in (((16, 8), 2), ((16, 256), 8), ((8192, 128), 8)):
        compare(f"top {k}", order.topk, torch.topk, torch.randn(shape, device="cuda"), k)


if __name__ == "__main__":
    main()
