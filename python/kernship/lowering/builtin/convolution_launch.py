"""The primitive that launches our convolution, and its choice of tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..primitives import ONE_PATH, launch, primitive, settled, typical
from .common import blocks, fixed, known, power_of_two
from .convolution_kernels import kernship_convolution
from .layouts import dense_strides

_DOT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FULL_GRID = 128  # about as many programs as a large GPU has multiprocessors
_MAX_SPLITS, _LEAST_SHARE = 8, 8  # a split takes at least this many steps


class ConvolutionAxis(NamedTuple):
    """What the kernel is told about a spatial axis at run time."""

    size: Any = 0
    length: Any = 0
    stride: Any = 0
    padding: Any = 0
    x_step: Any = 0
    w_step: Any = 0


def group_channels(weight: Tensor, transposed: bool, groups: int) -> tuple[Any, Any]:
    """The numbers of input and output channels in one group."""
    first, second = settled(weight.shape[0]) // groups, settled(weight.shape[1])
    return (first, second) if transposed else (second, first)


def is_depthwise(inputs: Any, groups: int) -> bool:
    return groups > 1 and known(inputs == 1)


def uses_products(dtype: torch.dtype, inputs: Any, groups: int) -> bool:
    """Whether the sums are matrix products, which need channels-last operands to be fast."""
    return dtype in _DOT_DTYPES and not is_depthwise(inputs, groups)


@primitive
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    groups: int,
    tf32: bool,
    channels_last: bool,
) -> Tensor:
    """`aten.convolution`, whose result has these spatial `lengths`, as parts that add up to it.

    The parts are [parts, batch, *lengths, channels], or with the channels before the lengths.
    Several parts are float32.
    """
    inputs, outputs = group_channels(weight, transposed, groups)
    filter_sizes, dilations = [*map(settled, weight.shape[2:])], [*map(int, dilation)]
    phases = [int(step) if transposed else 1 for step in stride]
    periods = (n // math.gcd(n, spacing) for n, spacing in zip(phases, dilations, strict=True))
    taps = [*map(blocks, filter_sizes, periods)]
    rows = x.shape[0] * math.prod(map(blocks, lengths, phases))
    first, second, *w_steps = weight.stride()
    w_group = first * (inputs if transposed else outputs)
    w_output, w_input = (second, first) if transposed else (first, second)

    splits, share = 1, 0
    if uses_products(x.dtype, inputs, groups):
        tiles = _product_tiles(rows, groups * math.prod(phases), inputs, outputs, x.dtype, tf32)
        across, runs = groups * blocks(outputs, tiles["COLUMNS"]), blocks(inputs, tiles["RUN"])
        steps = blocks(runs * math.prod(taps), tiles["DEPTH"] // tiles["RUN"])
        splits = 1 if transposed else _splits(rows, tiles["ROWS"], across, steps)
        share, stored = blocks(steps, splits), outputs
        tiles["RAGGED"] = not known(splits * share * tiles["DEPTH"] == inputs * math.prod(taps))
        x_vector = _vector(x, 1, inputs)
        w_vector = _vector(weight, 0 if transposed else 1, inputs)
    else:
        one_to_one = known(inputs == 1) and known(outputs == 1)
        tiles = _term_tiles(groups * outputs, taps, channels_last) | {"ONE_TO_ONE": one_to_one}
        across, stored = blocks(groups * outputs, tiles["COLUMNS"]), groups * outputs
        x_vector = _vector(x, 1, groups) if one_to_one else 1
        w_vector = _vector(weight, 0, groups) if one_to_one else 1

    image = (*lengths, groups * outputs) if channels_last else (groups * outputs, *lengths)
    shape, dtype = (splits, x.shape[0], *image), torch.float32 if splits > 1 else x.dtype
    out = x.new_empty_strided(shape, dense_strides(shape), dtype=dtype)
    fields = (x.shape[2:], lengths, stride, padding, x.stride()[2:], w_steps)
    axes = [*map(ConvolutionAxis, *fields)][::-1] + [ConvolutionAxis()] * (3 - len(lengths))
    spacing = zip(x.shape[2:], stride, padding, filter_sizes, dilations, strict=True)
    margins = sum(size + step + 2 * pad + n * apart for size, step, pad, n, apart in spacing)
    launch(
        kernship_convolution,
        (across * math.prod(phases) * blocks(rows, tiles["ROWS"]), splits),
        *(x, weight, bias, out, 0 if bias is None else bias.stride(0)),
        *(x.shape[0], groups, inputs, outputs, share, *x.stride()[:2], w_group, w_output, w_input),
        *(field for axis in axes for field in axis),
        fixed(filter_sizes[::-1]),
        DILATIONS=(*dilations[::-1],),
        PHASES=(*phases[::-1],),
        TRANSPOSED=transposed,
        X_VECTOR=x_vector,
        W_VECTOR=w_vector,
        OUT_VECTOR=_most_per_access(stored, out) if channels_last else 1,
        CHANNELS_LAST=channels_last,
        WIDE=not _may_assume(_reach(x) + _reach(weight) + out.numel() + margins < 2**31 - 2**10),
        LONG=not _may_assume(inputs * math.prod(filter_sizes) < 2**30),
        TAP_BITS=next((bits for bits in (32, 64) if known(math.prod(taps) < bits - 1)), 0),
        # 0 * inf is NaN. PyTorch multiplies by the padding, unless transposed or depthwise.
        SKIP_PADDING=transposed or is_depthwise(inputs, groups),
        **tiles,
    )
    return out


def _may_assume(condition: Any) -> bool:
    """Whether a shortcut may rely on `condition`. Only under `ks.jit` is that worth a guard."""
    return bool(condition) if ONE_PATH.get() else known(condition)


def _reach(x: Tensor) -> Any:
    """An upper bound of the offsets in `x`."""
    return sum(size * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _most_per_access(channels: Any, x: Tensor) -> int:
    """How many channels one access of up to 16 bytes can always take."""
    return math.gcd(channels, 16 // x.itemsize) if isinstance(channels, int) else 1


def _vector(x: Tensor, dim: int, channels: Any) -> int:
    """The kernel's `VECTOR` for a tensor whose channels lie along `dim`."""
    vector = _most_per_access(channels, x)
    if vector == 1 or not known(x.stride(dim) == 1):
        return 1
    others = (d for d in range(x.dim()) if d != dim and not known(x.shape[d] == 1))
    return vector if sum(x.stride(d) % vector for d in others) == 0 else 1


def _product_tiles(
    rows: Any, copies: int, inputs: Any, outputs: Any, dtype: torch.dtype, tf32: bool
) -> dict[str, Any]:
    """The tiles for `copies` products of this typical size. They fit every GPU's shared memory."""
    rows, inputs, outputs = typical(rows), typical(inputs), typical(outputs)
    tensor_cores = dtype != torch.float32 or tf32
    depth = 128 // dtype.itemsize if tensor_cores else 16
    # The longest run that wastes little on channels beyond the last.
    runs = (depth >> halvings for halvings in range(depth.bit_length()))
    run = next((n for n in runs if 3 * blocks(inputs, n) * n <= 4 * inputs), 1)
    columns = power_of_two(outputs, 16, 128)
    programs = copies * blocks(rows, 128) * blocks(outputs, columns)
    tiles: dict[str, Any] = {"DEPTH": depth, "RUN": run, "TF32": tf32 and dtype == torch.float32}
    if not tensor_cores or programs < _FULL_GRID // 2:
        return tiles | {"ROWS": 64, "COLUMNS": min(columns, 64), "num_warps": 4, "num_stages": 4}
    tiles |= {"ROWS": 128, "COLUMNS": columns, "num_warps": 8, "num_stages": 3}
    # With few enough registers, two programs share a multiprocessor.
    return tiles | {"maxnreg": 128 if run >= 8 and dtype.itemsize == 2 else None}


def _splits(rows: Any, tile_rows: int, across: Any, steps: Any) -> int:
    """Into how many parts to split the sums, so that a small call still fills the GPU."""
    programs = blocks(typical(rows), tile_rows) * typical(across)
    splits = min(_FULL_GRID // max(programs, 1), typical(steps) // _LEAST_SHARE, _MAX_SPLITS)
    if splits < 2:
        return 1
    return splits if _may_assume(rows <= 8 * typical(rows)) else 1  # parts would slow a large call


def _term_tiles(channels: Any, taps: Sequence[Any], channels_last: bool) -> dict[str, Any]:
    """The tiles for sums that are taken one term at a time."""
    columns = power_of_two(typical(channels), 1, 64 if channels_last else 8)
    unrolled = (n for n in (math.prod(taps), taps[-1]) if isinstance(n, int) and 0 < n <= 9)
    return {"ROWS": min(2048 // columns, 128), "COLUMNS": columns, "UNROLL": next(unrolled, 1)}
