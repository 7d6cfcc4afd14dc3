"""Kernels with unusual launchers. As a script, it compares their ops with TVM's own launches."""

import torch
import tvm
from support import dim
from tvm.script import tirx as T

import kernship as ks

TILE = "cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group"


@T.prim_func
def scaled(x_: T.handle, y_: T.handle, factor: T.float32):
    n = T.int32()
    x = T.match_buffer(x_, (n,), "float32")
    y = T.match_buffer(y_, (n,), "float32")
    T.device_entry()
    block = T.cta_id([(n + 63) // 64])
    thread = T.thread_id([64])
    if block * 64 + thread < n:
        y[block * 64 + thread] = x[block * 64 + thread] * factor


@T.prim_func
def summed(y_: T.handle, total: T.Buffer((1,), "float32")):
    n = T.int32()
    y = T.match_buffer(y_, (n,), "float32")
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    for i in range(n):
        total[0] = total[0] + y[i]


@T.prim_func
def stored(out_: T.handle, count: T.int64):
    rows, pitch = T.int32(), T.int32()
    out = T.match_buffer(out_, (rows, 32), "float32", strides=(pitch, 1))
    tiles: T.let[T.TensorMap()] = T.tvm_stack_alloca("tensormap", 1)
    T.call_packed(
        "runtime.cuTensorMapEncodeTiled",
        *(tiles, "float32", 2, out.data, 32, rows, pitch * 4, 32, 8, 1, 2, 0, 3, 2, 1),
    )
    T.device_entry()
    T.cta_id_in_cluster([2])
    block = T.cta_id([T.max(T.truncdiv(rows - 9, 4), 1) * 2])
    T.thread_id([32])
    tile = T.alloc_buffer((8, 32), "float32", scope="shared.dyn")
    T.attr({"tirx.dyn_smem_bytes": 1024})
    tile[0, 0] = T.Cast("float32", count)
    T.ptx[TILE](T.address_of(tiles), 0, block * 8, tile.ptr_to([0, 0]))


@T.prim_func
def given_tiles(tiles: T.TensorMap()):
    T.device_entry()
    T.cta_id([1])
    T.thread_id([32])
    tile = T.alloc_buffer((8, 32), "float32", scope="shared")
    T.ptx[TILE](T.address_of(tiles), 0, 0, tile.ptr_to([0, 0]))


def built(function, target=None):
    target = tvm.target.Target(target or {"kind": "cuda", "arch": "sm_90a"})
    with target:
        return tvm.compile(tvm.IRModule({"main": function}), target, tir_pipeline="tirx")


def main():
    import tirx_example
    from tvm_launcher import compare

    def pair(n, other=None):
        return torch.ones(n), torch.ones(other or n), n / 7

    op = ks.capture(scaled, pair(5), ({0: dim("n", 999)}, {0: dim("m", 999)}, None), "sm_90")
    compare("scaled", built(scaled), op, [pair(1), pair(64), pair(65), pair(5, 6)])

    def padded(rows, pitch):
        return torch.ones(rows, pitch), 2**40 + rows

    eager = built(stored)
    shapes = ({0: dim("rows"), 1: dim("pitch", low=33)}, dim("count", 2**41))
    op = ks.capture(lambda x, n: built(stored)(x[:, :32], n), padded(9, 40), shapes, "sm_90")
    calls = [padded(rows, pitch) for rows in (2, 9, 17, 64) for pitch in (36, 64)]
    compare("stored", eager, op, [*calls, padded(9, 37)], view=lambda x, n: (x[:, :32], n))

    def matrices(rows, dtype=torch.float16):
        shapes = ((rows, 1024), (512, 1024), (rows, 512))
        return tuple(torch.ones(shape, dtype=dtype) for shape in shapes)

    rows = {0: dim("rows", 9999)}
    op = ks.capture(tirx_example.gemm_kernel, matrices(5), (rows, None, rows), "sm_90")
    calls = [*map(matrices, (1, 17, 1001)), matrices(5, torch.bfloat16)]
    compare("gemm", built(tirx_example.gemm_kernel), op, calls)


if __name__ == "__main__":
    main()
