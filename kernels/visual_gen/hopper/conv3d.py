"""A convolution over video, with the channels last."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import kernship as ks

from ..._shared import hopper
from ..._shared.hopper import matmul
from ..._shared.hopper import matmul_cases as cases
from ..._shared.hopper.matmul import BROAD, MAX_SIZE, PAIRED, SQUARE, Tiling
from ..._shared.jitting import forward_only
from ..._shared.launching import ceil_div, require, require_tensor
from ..._shared.row_cases import Config, Data, assert_rounded, random

_TILINGS = (PAIRED, BROAD._replace(cluster=2), SQUARE._replace(cluster=2))
_PATCH = (8, 16)  # the lines and columns of a tile's 128 rows
_AXES = ("frames", "height", "width")

type Triple = int | Sequence[int]
type Padding = int | Sequence[int | Sequence[int]]


class _Axis(NamedTuple):
    """As in the kernel."""

    outputs: Any
    taps: int
    stride: int
    dilation: int
    padding: int


def _integers(name: str, given: Any, count: int, least: int) -> list[int]:
    """Fixed for each variant, as a layer's are, which keeps the sizes' expressions short."""
    values = _each(name, given, count)
    require(
        all(isinstance(n, Integral | torch.SymInt) for n in values), f"{name} must hold integers"
    )
    values = [*map(int, values)]
    require(all(least <= n <= MAX_SIZE for n in values), f"{name} must be from {least} to 2^30")
    return values


def _each(name: str, given: Any, count: int) -> list[Any]:
    values = [*given] if isinstance(given, tuple | list) else [given] * count
    require(len(values) == count, f"{name} must be one value or {count}, got {len(values)}")
    return values


def _axes(sizes: Any, taps: Any, stride: Triple, padding: Padding, dilation: Triple) -> list[_Axis]:
    strides, dilations = _integers("stride", stride, 3, 1), _integers("dilation", dilation, 3, 1)
    paddings = [_integers("padding", each, 2, 0) for each in _each("padding", padding, 3)]
    axes = []
    for name, size, count, step, gap, (before, after) in zip(
        _AXES, sizes, taps, strides, dilations, paddings, strict=True
    ):
        padded, reach = before + size + after, (count - 1) * gap + 1
        require(size >= 1 and count >= 1, f"the {name} of x and of weight must be at least 1")
        require(reach <= padded, f"weight reaches past the padded {name} of x")
        require(padded <= MAX_SIZE, f"the padded {name} of x may be at most 2^30")
        if name != "frames":
            require(step <= 2, f"the stride along the {name} must be 1 or 2")
            require(size >= step, f"the {name} of x must be at least its stride")
        axes.append(_Axis((padded - reach) // step + 1, count, step, gap, before))
    return axes


@forward_only
def conv3d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Triple = 1,
    padding: Padding = 0,
    dilation: Triple = 1,
) -> torch.Tensor:
    """`torch.nn.functional.conv3d` with the channels last, summed in float32 and rounded once.

    `x` is `[batch, frames, height, width, channels]`, `weight` is `[out, frames, height, width,
    channels]` and `bias` is `[out]`, all bfloat16 or all float16. The result is laid out as `x` is.
    For PyTorch's `channels_last_3d` tensors, `permute(0, 2, 3, 4, 1)` gives these without a copy.

    `stride`, `padding` and `dilation` are one integer or three. An axis's padding may also be
    `(before, after)`, as in the causal `((2, 0), 1, 1)`. Strides along height and width are 1 or 2.

    Work is rounded up to 8 lines by 16 columns of the result, and to 64 channels of `x`.
    """
    require_tensor("x", x, hopper.HALVES)
    require_tensor("weight", weight, x.dtype)
    for name, tensor in (("x", x), ("weight", weight)):
        require(tensor.dim() == 5, f"{name} must have 5 dimensions, got {tensor.dim()}")
    (batch, *sizes, channels), (width, *taps, _) = x.shape, weight.shape
    require(channels >= 1, "x must have at least one channel")
    require_tensor("weight", weight, x.dtype, [width, *taps, channels])
    taps = [*map(int, taps)]
    frames, lines, columns = _axes(sizes, taps, stride, padding, dilation)
    if bias is not None:
        require_tensor("bias", bias, x.dtype, [width])
        bias = bias.contiguous()
    shape = (batch, frames.outputs, lines.outputs, columns.outputs)
    patches = math.prod((*shape[:2], *map(ceil_div, shape[2:], _PATCH)))
    rows, blocks = patches * math.prod(_PATCH), math.prod(taps) * ceil_div(channels, 64)
    require(rows <= MAX_SIZE, "the result may have at most 2^30 positions, in whole patches")
    require(width <= MAX_SIZE and blocks <= MAX_SIZE // 64, "weight is too large")

    x, y = hopper.for_tma(x), x.new_empty(*shape, width)
    by_tap = hopper.for_tma(weight.flatten(1, 3)).transpose(0, 1)

    def phase(line: int, column: int) -> Any:
        part = x[
            :, :, line % lines.stride :: lines.stride, column % columns.stride :: columns.stride
        ]
        box = (1, 1, *_PATCH, 64)
        return ks.tensor_map(part, box, swizzle=128, l2_promotion=256, read_only=True)

    phases = [phase(line, column) for line in (0, 1) for column in (0, 1)]

    def case(tiling: Tiling, condition: Any) -> Any:
        maps = matmul.operand_map(by_tap, tiling.columns // 2), matmul.result_map(y, phases[0])
        counts = (math.prod(shape), patches, width, channels, blocks, *frames, *lines, *columns)
        return matmul.persistent_case(
            *(hopper.hopper_kernel(__file__, "conv3d"), tiling, x.dtype),
            (*phases, *maps, y, bias, *counts),
            tiling.tiles(rows, width, False),
            assume=condition,
        )

    ks.first_of(*(case(*choice) for choice in matmul.by_speed(_TILINGS, rows, width)))
    return y


KERNEL_META = hopper.meta("conv3d", "visual_gen")


def _config(shape: tuple[int, ...], channels: int, out: int, note: str = "", **more: Any) -> Config:
    label = f"{'x'.join(map(str, shape))}-{channels}-to-{out}{note and '-'}{note}"
    defaults = {"taps": (3, 3, 3), "stride": 1, "padding": 1, "dilation": 1}
    return {"label": label, "shape": shape, "channels": channels, "out": out, **defaults, **more}


CONFIGS = [
    _config((2, 2, 9, 19), 72, 40, bias=True),
    _config((0, 2, 4, 4), 8, 8),
    _config((1, 1, 1, 1), 1, 1, dtype="float16"),
    _config((1, 3, 5, 16), 8, 264, "causal", padding=((2, 0), 1, 1), bias=True),
    _config((3, 1, 7, 33), 136, 250, "pointwise", taps=(1, 1, 1), padding=0, dtype="float16"),
    _config((1, 5, 19, 35), 3, 13, "strided", stride=2, padding=(1, (0, 1), 1), bias=True),
    _config((1, 7, 4, 40), 16, 8, "mixed", taps=(2, 1, 4), stride=(3, 1, 2), padding=(0, 2, 5)),
    _config((1, 5, 21, 9), 8, 16, "dilated", taps=(2, 3, 2), stride=(1, 2, 1), dilation=(3, 2, 5)),
    _config((1, 2, 6, 6), 24, 8, "channels-first", channels_first=True),
    _config((1, 1, 9, 15), 8, 504, taps=(1, 3, 3), padding=(0, 1, 1), bias=True),
    _config((1, 8, 62, 61), 72, 248, large=True),
    _config((2, 5, 45, 77), 200, 520, bias=True, large=True),
    _config((1, 9, 130, 131), 96, 99, "strided", stride=2, dtype="float16", large=True),
]
BENCH_CONFIGS = [
    *(_config((1, 8, 64, 64), *pair) for pair in ((128, 128), (256, 256), (512, 512))),
    *(_config((1, 8, 64, 64), *pair) for pair in ((128, 256), (256, 512), (512, 128))),
    _config((1, 8, 64, 64), 384, 384, "bias", bias=True),
    _config((1, 8, 128, 128), 256, 256, "strided", stride=2),
]


def get_kernel(stride: Triple, padding: Padding, dilation: Triple) -> Any:
    return lambda x, weight, bias: conv3d(x, weight, bias, stride, padding, dilation)


def prepare_data(
    shape: tuple[int, ...],
    channels: int,
    out: int,
    taps: tuple[int, ...],
    dtype: str = "bfloat16",
    bias: bool = False,
    channels_first: bool = False,
) -> Data:
    x = random((*shape, channels), dtype)
    weight = cases.weights((out, math.prod(taps) * channels), dtype).view(out, *taps, channels)
    if channels_first:
        x, weight = (t.movedim(-1, 1).contiguous().movedim(1, -1) for t in (x, weight))
    return {"x": x, "weight": weight, "bias": random((out,), dtype) if bias else None}


def check_correctness(outputs: Data, stride: Triple, padding: Padding, dilation: Triple) -> None:
    pads = [n for each in _each("padding", padding, 3)[::-1] for n in _each("padding", each, 2)]
    x, weight = (outputs[name].double().movedim(-1, 1) for name in ("x", "weight"))
    x, bias = F.pad(x, pads), 0 if outputs["bias"] is None else outputs["bias"].double()
    exact, magnitude = (
        F.conv3d(f(x), f(weight), stride=stride, dilation=dilation).movedim(1, -1) + f(bias)
        for f in (lambda value: value, abs)
    )
    assert outputs["out"].dtype == outputs["x"].dtype, "wrong dtype"
    assert_rounded(outputs["out"], exact, cases.truncation(weight[0].numel()) * magnitude)


def get_dynamic_shapes() -> dict[str, Any]:
    sizes = {"batch": (0, 8), "frames": (1, 128), "height": (2, 1024), "width": (2, 1024)}
    dims = (torch.export.Dim(name, min=low, max=high) for name, (low, high) in sizes.items())
    return {"x": dict(enumerate(dims))}


def get_baselines(stride: Any, padding: Any, dilation: Any) -> dict[str, Any]:
    def cudnn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return F.conv3d(
                x.movedim(-1, 1), weight.movedim(-1, 1), bias, stride, padding, dilation
            )

    return {"cuDNN": cudnn}


def get_work(
    shape: tuple[int, ...], channels: int, out: int, taps: tuple[int, ...], **cfg: Any
) -> dict[str, int]:
    axes = _axes(shape[1:], taps, cfg["stride"], cfg["padding"], cfg["dilation"])
    rows, depth = shape[0] * math.prod(axis.outputs for axis in axes), math.prod(taps) * channels
    moved = 2 * (math.prod(shape) * channels + out * (depth + rows))
    return {"bytes": moved, "flops": 2 * rows * out * depth}
