# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sort keys, and bitonic networks that sort them within one program.

A *key* is a signed integer that orders as its value does in PyTorch: both zeros are equal, and NaN
is above everything. A *place* is an element's position in its row. Comparing (key, place) pairs
leaves no ties, which makes the networks stable.

A pair is held as `major` and `minor`, in one of three ways that SHIFT names:

    16  `major` is `key << 16 | place` in 32 bits, and `minor` is unused.
    30  The same in 62 bits, with the key made positive. These bits order alike as a double, and a
        GPU compares doubles in one instruction, on a unit that is otherwise idle here.
    0   Keys of 64 bits leave no room, so `major` is the key and `minor` the place.

A network treats a flat block as runs of 2**BITS *slots*. Triton spreads neighbouring elements over
threads, but neighbouring slots are compared most often. So the lowest SPREAD bits of a slot's
number are the highest bits of its element's, and those comparisons stay within a thread.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def log2(count):
    return count.bit_length() - 1


@triton.constexpr_function
def largest(bits):
    """The largest signed integer of this width."""
    return (1 << (bits - 1)) - 1


@triton.constexpr_function
def key_type(dtype):
    return tl.dtype(f"int{max(dtype.primitive_bitwidth, 8)}")


@triton.constexpr_function
def _infinity_bits(dtype):
    mantissa = dtype.fp_mantissa_width
    return (1 << (dtype.primitive_bitwidth - 1)) - (1 << mantissa)


@triton.constexpr_function
def _distance(bit, count, spread):
    """How far apart the elements are whose slots differ in `bit`."""
    return (count >> spread) << bit if bit < spread else 1 << (bit - spread)


@triton.jit
def last_key(like):
    """The key that sorts last, in the shape and type of `like`."""
    return tl.full(like.shape, largest(like.dtype.primitive_bitwidth), like.dtype)


@triton.jit
def key_of(value, DESCENDING: tl.constexpr):
    KEY: tl.constexpr = key_type(value.dtype)
    if value.dtype.is_floating():
        bits = value.to(KEY, bitcast=True)
        magnitude = bits & last_key(bits)
        key = tl.where(bits < 0, -magnitude, magnitude)
        key = tl.where(magnitude > _infinity_bits(value.dtype), last_key(bits), key)
    elif value.dtype.is_int_unsigned():
        key = value.to(KEY)
        key ^= ~last_key(key)
    else:
        key = value
    if DESCENDING:
        key = ~key
    return key


@triton.jit
def value_of(key, source, mask, DESCENDING: tl.constexpr):
    """Undo `key_of`. Zeros and NaNs lost their sign and payload, and are read from `source`."""
    VALUE: tl.constexpr = source.dtype.element_ty
    if DESCENDING:
        key = ~key
    if VALUE.is_floating():
        value = tl.where(key < 0, -key | ~last_key(key), key).to(VALUE, bitcast=True)
        lost = mask & ((key == 0) | (key == last_key(key)))
        value = tl.where(lost, tl.load(source, lost), value)
    elif VALUE.is_int_unsigned():
        value = (key ^ ~last_key(key)).to(VALUE)
    else:
        value = key
    return value


@triton.constexpr_function
def last_major(shift):
    """The major part of a pair that sorts last."""
    return 1 << 62 if shift == 30 else largest(32 if shift == 16 else 64)


@triton.jit
def pack(key, place, valid, SHIFT: tl.constexpr):
    """The major and minor parts of pairs. Those that are not valid sort last."""
    if SHIFT == 0:
        major = key
    elif SHIFT == 16:
        major = (key.to(tl.int32) << 16) | place.to(tl.int32)
    else:
        major = ((key.to(tl.int64) + 2**31) << 30) | place.to(tl.uint32).to(tl.int64)
    minor = place.to(tl.int32)
    return tl.where(valid, major, last_major(SHIFT)), tl.where(valid, minor, last_key(minor))


@triton.jit
def unpack(major, minor, KEY: tl.constexpr, SHIFT: tl.constexpr):
    if SHIFT == 0:
        key, place = major, minor.to(tl.int64)
    else:
        key = (major >> 30) - 2**31 if SHIFT == 30 else major >> 16
        key, place = key.to(KEY), major.to(tl.int64) & ((1 << SHIFT) - 1)
    return key, place


@triton.jit
def slots(COUNT: tl.constexpr, SPREAD: tl.constexpr):
    """The slot of each element of a block."""
    element = tl.arange(0, COUNT)
    return ((element % (COUNT >> SPREAD)) << SPREAD) | (element // (COUNT >> SPREAD))


@triton.jit
def in_slot_order(x, SPREAD: tl.constexpr):
    if SPREAD > 0:
        x = tl.reshape(tl.trans(tl.reshape(x, [1 << SPREAD, x.numel >> SPREAD])), [x.numel])
    return x


@triton.jit
def _partner(x, DISTANCE: tl.constexpr):
    # The compiler reduces the sum and the difference to one move or shuffle.
    pairs = tl.reshape(x, [x.numel // (2 * DISTANCE), 2, DISTANCE])
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, [x.numel])


@triton.jit
def choose(major, minor, other_major, other_minor, larger, SHIFT: tl.constexpr):
    """The smaller of two pairs, or the larger where `larger` is set."""
    if SHIFT == 30:
        smaller = other_major.to(tl.float64, bitcast=True) < major.to(tl.float64, bitcast=True)
    else:
        smaller = other_major < major
    if SHIFT == 0:
        smaller |= (other_major == major) & (other_minor < minor)
        minor = tl.where(smaller != larger, other_minor, minor)
    return tl.where(smaller != larger, other_major, major), minor


@triton.jit
def exchange(major, minor, larger, BIT: tl.constexpr, SPREAD: tl.constexpr, SHIFT: tl.constexpr):
    """`choose` between each slot and the one whose number differs in BIT."""
    DISTANCE: tl.constexpr = _distance(BIT, major.numel, SPREAD)
    other_minor = _partner(minor, DISTANCE) if SHIFT == 0 else minor
    return choose(major, minor, _partner(major, DISTANCE), other_minor, larger, SHIFT)


@triton.jit
def merge_runs(
    major, minor, slot, falling, BITS: tl.constexpr, SPREAD: tl.constexpr, SHIFT: tl.constexpr
):
    """Sort runs that are bitonic already. Those where `falling` is set end up descending."""
    for bit in tl.static_range(BITS - 1, -1, -1):
        larger = (slot & (1 << bit) != 0) != falling
        major, minor = exchange(major, minor, larger, bit, SPREAD, SHIFT)
    return major, minor


@triton.jit
def sort_runs(
    major, minor, slot, falling, BITS: tl.constexpr, SPREAD: tl.constexpr, SHIFT: tl.constexpr
):
    """Sort each run. Those where `falling` is set end up descending."""
    for bits in tl.static_range(1, BITS):
        major, minor = merge_runs(major, minor, slot, slot & (1 << bits) != 0, bits, SPREAD, SHIFT)
    return merge_runs(major, minor, slot, falling, BITS, SPREAD, SHIFT)
