"""Whether a constexpr can become a run-time value without changing how a product wraps around.

A constexpr takes the width of the integers that it multiplies, but is passed in 64 bits at run
time. That only helps an offset. A hash, however, overflows on purpose and then mixes its bits.
"""

from collections.abc import Collection, Sequence

from .internals import Operation

_RESHAPES = {"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape"}
_EXTENSIONS = {"arith.extsi", "arith.extui"}
_PRODUCTS = {"arith.muli", "arith.shli"}
_MIXERS = {"arith.shrsi", "arith.shrui", "arith.remsi", "arith.remui"}


def mixes_wider_bits(operations: Sequence[Operation], promoted: Collection[int]) -> bool:
    """Whether a widened product of loaded integers is shifted right or reduced by a modulus.

    `promoted` holds the id of each IR value that was a constexpr.
    """
    constexprs, loaded, widened, products = {*promoted}, set[int](), set[int](), set[int]()
    for op in operations:
        operands = {*op.operands}
        if op.name == "tt.load":
            loaded.update(op.results)
        if not (op.name.startswith("arith.") or op.name in _RESHAPES):
            continue
        if op.name in _MIXERS and op.operands[0] in products:
            return True
        for kind in (constexprs, loaded, widened, products):
            if operands & kind and op.name != "arith.trunci":
                kind.update(op.results)
        if op.name in _EXTENSIONS and operands & loaded:
            widened.update(op.results)
        if op.name in _PRODUCTS and operands & widened and operands & constexprs:
            products.update(op.results)
    return False
