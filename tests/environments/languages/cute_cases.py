"""Wrappers in each style of calling CuTe DSL. They write to an argument, so addresses compare."""

import dataclasses

import cuda.bindings.driver as cuda
import cutlass
import torch
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import (
    from_dlpack,
    make_fake_compact_tensor,
    make_fake_stream,
    make_fake_tensor,
    make_ptr,
)


def stream():
    return cuda.CUstream(torch.cuda.current_stream().cuda_stream)


def dynamic(tensor, **options):
    return from_dlpack(tensor, **options).mark_layout_dynamic()


def by_rows(tensor, multiple=1):
    return from_dlpack(tensor, assumed_align=16).mark_compact_shape_dynamic(0, (0, 1), multiple)


@cute.kernel
def scale_kernel(x, y, a):
    row, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    y[row, column] = x[row, column] * a


@cute.jit
def scale(x, y, a: Float32, stream: cuda.CUstream):
    scale_kernel(x, y, a).launch(grid=[x.shape[0], 1, 1], block=[x.shape[1], 1, 1], stream=stream)


def marked(x, y, a):
    scale(dynamic(x, assumed_align=16), by_rows(y), a, stream())


def unmarked(x, y, a):
    scale(x, y, a, stream=stream())


def narrow(x, y, a):
    cute.compile(scale, dynamic(x, use_32bit_stride=True), dynamic(y), 0.0, stream()).to(0)(
        dynamic(x, use_32bit_stride=True), dynamic(y), Float32(a), stream()
    )


def fakes(columns, multiple=1):
    rows = cute.sym_int(divisibility=multiple)
    x = make_fake_compact_tensor(Float32, (rows, columns), stride_order=(1, 0), assumed_align=16)
    return x, make_fake_tensor(Float32, (rows, columns), (cute.sym_int64(divisibility=4), 1))


kept = {}


def through_ffi(x, y, a):
    if (key := ("ffi", x.shape[1])) not in kept:
        current = make_fake_stream(use_tvm_ffi_env_stream=True)
        options = "--enable-tvm-ffi"
        kept[key] = cute.compile(scale, *fakes(x.shape[1]), Float32(0), current, options=options)
    kept[key](x, y, a)


def handles_through_ffi(x, y, a):
    """Only a miss calls detach."""
    if (compiled := kept.get("handles")) is None:
        examples = (dynamic(t.detach(), enable_tvm_ffi=True) for t in (x, y))
        compiled = cute.compile[cute.EnableTVMFFI](scale, *examples, a, stream())
        kept["handles"] = compiled
    compiled(dynamic(x, enable_tvm_ffi=True), y, a=Float32(a), stream=stream())


@cute.jit
def scale_pointers(x: cute.Pointer, y: cute.Pointer, rows: Int32, a: float):
    layout = cute.make_layout((rows, 4), stride=(8, 1))
    tensors = (cute.make_tensor(x + rows % 3, layout), cute.make_tensor(y, layout))
    scale_kernel(*tensors, a).launch(grid=[rows, 1, 1], block=[4, 1, 1])


def pointers(x, y, a):
    space = cutlass.AddressSpace.gmem
    source = make_ptr(Float32, x.data_ptr(), space, assumed_align=16)
    scale_pointers(source, make_ptr(Float32, y.data_ptr() + 8, space) + 1, x.shape[0], a)


@dataclasses.dataclass
class Pair:
    source: cute.Tensor
    count: cutlass.Int64
    step: cutlass.Constexpr[int]


class Mixed:
    """Scalars of every width, host arithmetic, a fast division, a branch, a loop and a cluster."""

    def __init__(self, columns):
        self.columns = columns

    @cute.kernel
    def kernel(self, x, y, divisor, numbers):
        index, _, _ = cute.arch.thread_idx()
        quotient, remainder = divmod(index, divisor)
        total = x[quotient, remainder]
        for number in numbers:
            total += Float32(number)
        y[index, self.columns - 1] = total

    @cute.jit
    def __call__(
        self,
        pair,
        y,
        a,
        flag,
        half: cutlass.Float16,
        byte: cutlass.Uint8,
        *,
        times: cutlass.Constexpr,
    ):
        x, rows = pair.source, pair.source.shape[0]
        numbers = (
            *(
                a,
                flag,
                half,
                byte,
                pair.count * 2**33,
                (rows - 10) // 4,
                Float32(1.5) / Float32(rows),
            ),
            *(cutlass.min(rows, 5), cutlass.max(rows, 5), rows << 27, (rows - 9) >> 1, rows ^ 5),
            *(cutlass.Uint32(rows - 9) // 3, cutlass.Int8(rows), rows > 7 and rows != 20),
        )
        divisor = cute.fast_divmod_create_divisor(rows)
        for _ in cutlass.range(times):
            self.kernel(x, y, divisor, numbers).launch(
                grid=[cute.round_up(cute.ceil_div(rows, pair.step), 2), 1, 1],
                block=[32, 1, 1],
                cluster=[2, 1, 1],
                smem=rows * 16,
                use_pdl=True,
            )
        if rows > 100:
            scale_kernel(x, y, a).launch(grid=[1, rows, 1], block=[8, 1, 1], cooperative=True)


def mixed(x, y, a):
    pair = Pair(by_rows(x), x.shape[0] + 1, 3)
    Mixed(x.shape[1])(pair, by_rows(y), a, True, a, cutlass.Uint8(x.shape[0] % 256), times=2)


TILE = (8, 8)


@cute.kernel
def tile_kernel(load, source, store, target):
    memory = cutlass.memory.SmemAllocator()
    barrier = memory.allocate_array(cutlass.Int64, 1)
    tile = memory.allocate_tensor(Float32, cute.make_layout(TILE, stride=(8, 1)), 128)
    at = (cute.arch.block_idx()[0], 0)

    def parts(atom, tensor):
        tensor = tensor[None, None, 0] if cutlass.const_expr(cute.rank(tensor) > 2) else tensor
        both = (cute.group_modes(t, 0, 2) for t in (tile, cute.local_tile(tensor, TILE, at)))
        return cpasync.tma_partition(atom, 0, cute.make_layout(1), *both)

    cute.copy(load, *reversed(parts(load, source)), tma_bar_ptr=barrier)
    cute.copy(store, *parts(store, target))


@cute.jit
def copy_tiles(x, y):
    """It is never run, so it does not wait for its loads."""
    layout = cute.make_layout(TILE, stride=(8, 1))
    load = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), x, layout, TILE)
    store = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), y, layout, TILE)
    grid = [cute.round_up(cute.ceil_div(x.shape[0], TILE[0]), 2), 1, 1]
    tile_kernel(*load, *store).launch(grid=grid, block=[1, 1, 1], cluster=[2, 1, 1])


def tiles(x, y, a):
    """The last dimension of the source has one element, and a stride that TMA could not take."""
    source = from_dlpack(x.unsqueeze(2), assumed_align=16).mark_layout_dynamic(1)
    copy_tiles(source, dynamic(y, assumed_align=16))


STYLES = [marked, unmarked, narrow, through_ffi, handles_through_ffi, pointers, mixed, tiles]
