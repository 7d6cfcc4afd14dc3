# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""The convolution kernel. `convolution_launch.py` launches it.

A program computes a tile whose *rows* are output pixels and whose *columns* are output channels. A
*tap* is one position in a filter. Spatial axes are numbered from the last.

In a transposed convolution, the outputs that lie a whole number of strides apart form a *phase*.
They all use the same few taps, on neighbouring inputs. So each phase is an ordinary convolution
with a smaller filter, and no zeros are inserted between the inputs.
"""

import math

import triton
import triton.language as tl

from ...emulation import ROUND_FOR_TF32_PRODUCT
from .common_kernels import sum_type

_ROUNDING = tl.constexpr(ROUND_FOR_TF32_PRODUCT)


@triton.constexpr_function
def _common(stride, dilation):
    return math.gcd(stride, dilation)


@triton.constexpr_function
def _inverse(value, modulus):
    return pow(value, -1, modulus)


@triton.jit
def _multiple(value, VECTOR: tl.constexpr):
    """`value`, which is a multiple of `VECTOR`, in a form from which Triton sees that."""
    return value // VECTOR * VECTOR


@triton.jit
def _cast(values, dtype: tl.constexpr):
    result = ()
    for index in tl.static_range(len(values)):
        result += (tl.cast(values[index], dtype),)
    return result


@triton.jit
def _divided(value, divisor):
    """The quotient and the remainder of two numbers that are not negative."""
    quotient = value // divisor
    return quotient, value - quotient * divisor


@triton.jit
def _window(
    index, phase, axis, taps, DILATION: tl.constexpr, PHASES: tl.constexpr,
    TRANSPOSED: tl.constexpr, X_VECTOR: tl.constexpr, W_VECTOR: tl.constexpr, TERM: tl.constexpr,
):  # fmt: skip
    """How the rows at `index` of one phase walk along an axis.

    Returns the offsets of the first tap in the input and in the weight, and a tuple of:

    count        the number of taps in a phase
    x_pace       the distance between taps in the input
    w_pace       that in the weight
    skipped      the number of leading taps that this phase does not have
    low, high    for each row, the range of the taps that meet the input
    """
    size, _, stride, padding, x_step, w_step = axis
    x_step, w_step = _multiple(x_step, X_VECTOR), _multiple(w_step, W_VECTOR)
    COMMON: tl.constexpr = _common(PHASES, DILATION)
    PERIOD: tl.constexpr = PHASES // COMMON
    PACE: tl.constexpr = DILATION // COMMON
    count = (taps + PERIOD - 1) // PERIOD
    if TRANSPOSED:
        shift = phase + padding
        tap = shift // COMMON % PERIOD * _inverse(PACE, PERIOD) % PERIOD
        present = tl.where(shift % COMMON == 0, (taps - tap + PERIOD - 1) // PERIOD, 0)
        # Later taps meet earlier inputs, so the walk starts from the last tap.
        tap += (count - 1) * PERIOD
        origin = index + (shift - tap * DILATION) // PHASES
        w_start, w_pace, skipped = tap * w_step, -PERIOD * w_step, (count - present).to(TERM)
    else:
        origin = index * stride - padding
        w_start, w_pace, skipped = 0, w_step, 0
    low = tl.minimum(tl.maximum(tl.cdiv(-origin, PACE), skipped), count).to(TERM)
    high = tl.minimum(tl.maximum(tl.cdiv(size - origin, PACE), low), count).to(TERM)
    return origin * x_step, w_start, (count, PACE * x_step, w_pace, skipped, low, high)


@triton.jit
def _tap_bits(windows, BITS: tl.constexpr):
    """For each row, a word of `BITS` in which the bits of the taps that meet the input are set.

    The inner loop is short of integer units, and tests one bit far faster than all axes' bounds.
    """
    one = tl.full([], 1, tl.int32 if BITS == 32 else tl.int64)
    bits, apart = one, 1
    for axis in tl.static_range(len(windows)):
        count, _, _, _, low, high = windows[axis]
        every_tap = ((one << count * apart) - 1) // ((one << apart) - 1)
        bits *= ((one << high * apart) - (one << low * apart)) & every_tap
        apart *= count
    return bits[:, None]


@triton.jit
def _tap(number, windows, bits):
    """What is known of the taps with these numbers.

    Returns their offsets in the input and in the weight, whether they meet the input in each row,
    and whether the weight has them.
    """
    x_offset, w_offset, present, rest = 0, 0, True, number
    inside = True if bits is None else bits & (tl.full([], 1, bits.dtype) << number) != 0
    for axis in tl.static_range(len(windows)):
        count, x_pace, w_pace, skipped, low, high = windows[axis]
        rest, tap = _divided(rest, count) if axis < len(windows) - 1 else (0, rest)
        x_offset += tap * x_pace
        w_offset += tap * w_pace
        present = present & (tap >= skipped)
        if bits is None:
            inside = inside & (tap >= low[:, None]) & (tap < high[:, None])
    return x_offset, w_offset, inside, present


@triton.jit
def _rounded(x):
    """Tensor cores drop the bits that TF32 lacks, which would shrink every layer's results."""
    return tl.inline_asm_elementwise(_ROUNDING, "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _products(
    total, terms, windows, bits, share, DEPTH: tl.constexpr, RUN: tl.constexpr,
    RAGGED: tl.constexpr, TRANSPOSED: tl.constexpr, TF32: tl.constexpr,
):  # fmt: skip
    """The sums as matrix products, whose left operand is gathered from the input as it is loaded.

    The terms come in runs of `RUN` channels of one tap. Each split takes `share` steps of `DEPTH`
    terms. With `RAGGED`, some of those terms lie beyond the last channel.
    """
    x, weight, x_at, w_at, _, taps, inputs, x_channel, w_input = terms
    lane = tl.arange(0, DEPTH)[None, :]
    first = tl.program_id(1) * share
    for step in range(first, first + share):
        run = step if RUN == DEPTH else step * (DEPTH // RUN) + lane // RUN
        block, number = _divided(run, taps)
        channel = block * RUN + lane % RUN
        x_tap, w_tap, inside, present = _tap(number, windows, bits)
        real = channel < inputs if RAGGED else True
        left = tl.load(x + (x_at + (x_tap + channel * x_channel)), inside & real, 0)
        wanted = present & real if TRANSPOSED else real
        right = tl.load(weight + (w_at[:, None] + (w_tap + channel * w_input)), wanted, 0)
        if TF32:
            total = tl.dot(_rounded(left), tl.trans(_rounded(right)), total, input_precision="tf32")
        else:
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    return total


@triton.jit
def _one_by_one(total, terms, windows, bits, SKIP_PADDING: tl.constexpr, UNROLL: tl.constexpr):
    """The sums one term at a time. With `SKIP_PADDING`, no weight is multiplied by the padding."""
    x, weight, x_at, w_at, live, taps, inputs, x_channel, w_input = terms
    for channel in range(inputs):
        for number in tl.range(taps, loop_unroll_factor=UNROLL):
            x_tap, w_tap, inside, present = _tap(number, windows, bits)
            left = tl.load(x + (x_at + (x_tap + channel * x_channel)), inside & live[None, :], 0)
            right = tl.load(weight + (w_at + (w_tap + channel * w_input)), live & present, 0)
            more = total + left.to(total.dtype) * right.to(total.dtype)[None, :]
            total = tl.where(inside, more, total) if SKIP_PADDING else more
    return total


@triton.jit
def _store(total, bias, place):
    out, rows, real, columns, live = place
    if bias is not None:
        total += tl.load(bias, live & (tl.program_id(1) == 0), 0).to(total.dtype)[None, :]
    tl.store(out + (rows[:, None] + columns[None, :]), total, real[:, None] & live[None, :])


_NUMBERS = [
    *("bias", "bias_step", "images", "groups", "inputs", "outputs", "share"),
    *("x_image", "x_channel", "w_group", "w_output", "w_input"),
    *(
        f"{name}{axis}"
        for name in ("size", "length", "stride", "padding", "x_step", "w_step")
        for axis in range(3)
    ),
]


@triton.jit(do_not_specialize=_NUMBERS)
def kernship_convolution(
    x, weight, bias, out, bias_step: tl.int64,
    images: tl.int64, groups: tl.int64, inputs: tl.int64, outputs: tl.int64, share: tl.int64,
    x_image: tl.int64, x_channel: tl.int64,
    w_group: tl.int64, w_output: tl.int64, w_input: tl.int64,
    size0: tl.int64, length0: tl.int64, stride0: tl.int64, padding0: tl.int64,
    x_step0: tl.int64, w_step0: tl.int64,
    size1: tl.int64, length1: tl.int64, stride1: tl.int64, padding1: tl.int64,
    x_step1: tl.int64, w_step1: tl.int64,
    size2: tl.int64, length2: tl.int64, stride2: tl.int64, padding2: tl.int64,
    x_step2: tl.int64, w_step2: tl.int64,
    filter_sizes, DILATIONS: tl.constexpr, PHASES: tl.constexpr, TRANSPOSED: tl.constexpr,
    X_VECTOR: tl.constexpr, W_VECTOR: tl.constexpr, OUT_VECTOR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LONG: tl.constexpr, TAP_BITS: tl.constexpr, SKIP_PADDING: tl.constexpr,
    DEPTH: tl.constexpr = 0, RUN: tl.constexpr = 0, RAGGED: tl.constexpr = False,
    TF32: tl.constexpr = False, ONE_TO_ONE: tl.constexpr = False, UNROLL: tl.constexpr = 1,
):  # fmt: skip
    """The grid is (tiles of columns * phases * tiles of rows, splits).

    `inputs` and `outputs` count one group's channels. An axis has `size` inputs and `length`
    outputs. `out` is dense, with the splits outermost. With `WIDE`, offsets have 64 bits, and with
    `LONG`, so do the numbers of a sum's terms.

    With a `DEPTH`, a tile lies within one group and is a sum of matrix products. Without, it may
    span groups. `ONE_TO_ONE` says that each of those has one input and one output.

    A `VECTOR` above 1 says that a tensor's channels are adjacent, and that their number and its
    other strides are multiples of it. For the weight, these are the inputs, or with `ONE_TO_ONE`
    the groups. Sizes are run-time values, so that a model's layers share few binaries.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    TERM: tl.constexpr = tl.int64 if LONG else tl.int32
    inputs, share = _cast((inputs, share), TERM)
    filter_sizes = _cast(filter_sizes, TERM) if LONG else filter_sizes
    axes = (
        _cast((size0, length0, stride0, padding0, x_step0, w_step0), INDEX),
        _cast((size1, length1, stride1, padding1, x_step1, w_step1), INDEX),
        _cast((size2, length2, stride2, padding2, x_step2, w_step2), INDEX),
    )
    images, groups, outputs = _cast((images, groups, outputs), INDEX)
    x_image, x_channel = _cast((x_image, 1 if X_VECTOR > 1 else x_channel), INDEX)
    w_group, w_output, w_input = _cast((w_group, w_output, w_input), INDEX)
    VECTOR: tl.constexpr = X_VECTOR if X_VECTOR > W_VECTOR else W_VECTOR

    # The columns. `x_at` and `w_at` gather the offsets of each sum's first term.
    program, lane = tl.program_id(0).to(INDEX), tl.arange(0, COLUMNS)
    channels = _multiple(groups * outputs, OUT_VECTOR)
    if DEPTH:
        inputs, outputs = _multiple(inputs, VECTOR), _multiple(outputs, OUT_VECTOR)
        per_group = tl.cdiv(outputs, COLUMNS)
        across = per_group * groups
        group, output = program % across // per_group, program % per_group * COLUMNS + lane
        column, live = group * outputs + output, output < outputs
        x_at = group * inputs * x_channel
        w_at = tl.minimum(output, outputs - 1) * _multiple(w_output, W_VECTOR)
        w_at += group * _multiple(w_group, W_VECTOR)
        w_input = tl.cast(1, INDEX) if W_VECTOR > 1 else w_input
    else:
        across = tl.cdiv(channels, COLUMNS)
        column = program % across * COLUMNS + lane
        live = column < _multiple(channels, VECTOR)
        if ONE_TO_ONE:
            x_at, inputs = (column * x_channel)[None, :], 1
            w_at = column if W_VECTOR > 1 else column * w_group
        else:
            x_at = (column // outputs * inputs * x_channel)[None, :]
            w_at = column // outputs * w_group + column % outputs * w_output
    program = program // across

    # The rows
    phases = ()
    for axis in tl.static_range(len(PHASES)):
        phases += (program % PHASES[axis],)
        program = program // PHASES[axis]
    row = program * ROWS + tl.arange(0, ROWS)
    windows, taps, real, pixel, area = (), 1, True, 0, 1
    for axis in tl.static_range(len(PHASES)):
        length = axes[axis][1]
        row, index = _divided(row, tl.cdiv(length, PHASES[axis]))
        x_start, w_start, window = _window(
            index, phases[axis], axes[axis], filter_sizes[axis], DILATIONS[axis], PHASES[axis],
            TRANSPOSED, X_VECTOR, W_VECTOR, TERM,
        )  # fmt: skip
        windows += (window,)
        taps *= window[0]
        x_at += x_start[:, None]
        w_at += w_start
        position = index * PHASES[axis] + phases[axis]
        if TRANSPOSED:
            real = real & (position < length)
        pixel += position * area
        area *= length
    real = real & (row < images)
    image = tl.minimum(row, images - 1)  # spare rows read the last image
    x_at += (image * _multiple(x_image, X_VECTOR))[:, None]

    image += tl.program_id(1) * images
    rows = (image * area + pixel) * channels if CHANNELS_LAST else image * area * channels + pixel
    if bias is not None:
        bias += column * bias_step
    place = (out, rows, real, column if CHANNELS_LAST else column * area, live)
    zeros = tl.zeros([ROWS, COLUMNS], sum_type(x.dtype.element_ty))
    terms = (x, weight, x_at, w_at, live, taps, inputs, x_channel, w_input)
    bits = _tap_bits(windows, TAP_BITS) if TAP_BITS else None
    if DEPTH:
        total = _products(zeros, terms, windows, bits, share, DEPTH, RUN, RAGGED, TRANSPOSED, TF32)
        # A product multiplies the padding too, and an infinite weight turns that into NaN.
        if SKIP_PADDING and tl.max((total != total).to(tl.int32)) != 0:
            _store(_one_by_one(zeros, terms, windows, bits, True, 1), bias, place)
            return
    else:
        total = _one_by_one(zeros, terms, windows, bits, SKIP_PADDING, UNROLL)
    _store(total, bias, place)
