"""Kernels with unusual launchers. As a script, it compares their ops with TileLang's launches."""

import tilelang
import tilelang.language as T
import torch
from support import dim

import kernship as ks

HOPPER = {"kind": "cuda", "arch": "sm_90a"}


def clustered_gemm():
    m, k = T.dynamic("m"), T.dynamic("k")

    @T.prim_func
    def main(
        a: T.Tensor((m, k), T.bfloat16),
        b: T.Tensor((128, k), T.bfloat16),
        c: T.Tensor((m, 128), T.bfloat16),
        alpha: T.float32,
    ):
        with T.ClusterKernel(2, T.ceildiv(m, 64), threads=128, cluster_dims=2) as (x, y):
            left, right, out = (T.alloc_shared((64, 64), T.bfloat16) for _ in range(3))
            sums = T.alloc_fragment((64, 64), T.float32)
            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=2):
                T.copy(a[y * 64, step * 64], left)
                T.copy(b[x * 64, step * 64], right)
                T.gemm(left, right, sums, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                out[i, j] = sums[i, j] * alpha
            T.copy(out, c[y * 64, x * 64])

    return main


def three_launches():
    n, pitch = T.dynamic("n"), T.dynamic("pitch")

    @T.prim_func
    def main(
        x: T.StridedTensor((n, 8), (pitch, 1), T.float32),
        y: T.Tensor((2 * n + 1,), T.int64),
        shift: T.int32,
        big: T.int64,
        flag: T.bool,
    ):
        with T.Kernel(T.min(n, 7), T.truncdiv(shift - 9, 2) + 9, threads=(8, 2)) as (i, j):
            T.pdl_sync()
            y[i] = T.cast(x[i, j % 8], T.int64) + big + T.if_then_else(flag, shift, 0)
        if n > 4:
            with T.Kernel(n // 2, threads=32) as i:
                y[i] += 1
                T.sync_grid()
                y[i + 1] += 1
        for turn in T.serial(2):
            with T.Kernel(turn + 1, threads=32) as i:
                y[i] += turn * shift

    return main


def main():
    from tvm_launcher import compare

    def halves(m, k, other=None):
        shapes = ((m, k), (128, k), (other or m, 128))
        return (*(torch.ones(shape, dtype=torch.bfloat16) for shape in shapes), m / 3)

    def unchained(seen):
        seen.pdl = False  # which TileLang's runtime sets on any cluster, even if it never waits

    gemm = tilelang.compile(clustered_gemm(), target=HOPPER)
    k = dim("k", 4096)
    shapes = ({0: dim("m", 9999), 1: k}, {1: k}, {0: dim("rows", 9999)}, None)
    op = ks.capture(lambda *a: gemm(*a), halves(5, 64), (shapes,), "sm_90")
    calls = [halves(1, 8), halves(65, 200), halves(1001, 64), halves(4, 12), halves(4, 64, 5)]
    compare("gemm", gemm, op, calls, adjust=unchained)

    def mixed(n, shift, length=None):
        y = torch.ones(length or 2 * n + 1, dtype=torch.int64)
        return torch.ones(n, 24)[:, 4:12], y, shift, -(2**40), True

    three = tilelang.compile(three_launches(), target=HOPPER)
    shapes = ({0: dim("n")}, {0: dim("length", 200)}, dim("shift"), None, None)
    op = ks.capture(lambda *a: three(*a), mixed(3, 2), (shapes,), "sm_90")
    calls = [mixed(n, shift) for n in (1, 4, 5, 33) for shift in (2, 8, 12)]
    compare("three", three, op, [*calls, mixed(4, 2, length=8)])


if __name__ == "__main__":
    main()
