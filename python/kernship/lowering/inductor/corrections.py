"""Mends the places where Inductor would compute something else than eager PyTorch does."""

import collections
import math
import threading
from typing import Any

import sympy
import torch
from torch._inductor import ir, utils
from torch._inductor.bounds import BoundVars
from torch._inductor.codegen import simd
from torch._inductor.codegen.simd import CantSplit, SIMDKernel
from torch._inductor.codegen.triton import TritonKernelOverrides, TritonOverrides, TritonPrinter
from torch._inductor.graph import GraphLowering
from torch._inductor.index_propagation import IndexPropagation
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.value_ranges import ValueRanges

from ...support import trees
from ...support.patching import Patches
from ...symbolic.functions import cancelled, floor_div

_MAX_INLINED = 200  # operations
_GraphLowering: Any = GraphLowering


class BoundedLowering(_GraphLowering):
    """Keeps the time of code generation linear in the size of the graph.

    Inductor walks an operand once for each use, so repeated squaring would take exponential time.
    A value that is marked to be stored ends the walk. Fusion usually drops the store again.
    """

    def register_operation_list(self, operation_names: list[str]) -> str:
        """Inductor would merge these, such as the parts of a cat, into one "foreach" kernel.

        An op cannot compute the grid of such a kernel.
        """
        return ""

    def run_node(self, node: torch.fx.Node) -> Any:
        result = super().run_node(node)
        if isinstance(result, ir.TensorBox) and not ir.is_storage_and_layout(result):
            operands = (x for x in trees.leaves(node.args) if isinstance(x, torch.fx.Node))
            inlined = 1 + sum(operand.meta.get("inlined", 0) for operand in operands)
            if inlined > _MAX_INLINED:
                result.realize()
            else:
                node.meta["inlined"] = inlined
        return result


def apply(patches: Patches) -> None:
    constant, index_expr = TritonOverrides._shaped_constant, TritonKernelOverrides.index_expr
    masked, divide = TritonKernelOverrides.masked, TritonPrinter._print_IntTrueDiv
    bounds: Any = BoundVars.get_bounds
    split = SIMDKernel._split_iteration_ranges
    fold, thread = IndexPropagation.propagate_sympy, threading.get_ident()

    def signed_constant(value: Any, dtype: torch.dtype, shape: Any) -> Any:
        """Triton reads the literal -0.0 as 0.0."""
        if dtype.is_floating_point and value == 0 and math.copysign(1, value) < 0:
            return f"({constant(0.0, dtype, shape)} * -1.0)"
        return constant(value, dtype, shape)

    def exactly_masked(mask: Any, body: Any, other: Any) -> Any:
        """The value for masked elements is such a literal too, and is read as a float32."""
        result = masked(mask, body, other)
        is_negative_zero = other == 0 and math.copysign(1, other) < 0
        if (result.dtype == torch.float64 and other != 0) or is_negative_zero:
            return ops.where(mask, result, ops.constant(other, result.dtype)).value
        return result

    def divide_sizes(printer: Any, quotient: Any) -> Any:
        """Triton would divide two integers in float32."""
        if threading.get_ident() != thread:
            return divide(printer, quotient)
        return " / ".join(f"tl.cast({printer._print(n)}, tl.float64)" for n in quotient.args)

    def typed_index(expr: Any, dtype: torch.dtype) -> Any:
        """Inductor leaves an int64 `arange` in 32 bits, where arithmetic on it would overflow."""
        value = index_expr(expr, dtype)
        if dtype not in (torch.int32, torch.int64):
            return value
        kernel = V.kernel
        cast = kernel.cse.generate(
            kernel.compute,
            TritonOverrides.to_dtype(value, dtype),
            bounds=value.bounds,
            dtype=dtype,
            shape=value.shape,
        )
        cast.mask_vars = value.mask_vars
        return cast

    def fold_exactly(self: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Inductor folds arithmetic on constants and indices as if numbers had no width."""
        if name in ("constant", "index_expr", "value_expr") or threading.get_ident() != thread:
            return fold(self, name, args, kwargs)
        dtypes = (a.value.dtype for a in args if getattr(a, "is_symbolic", False))
        if any(dtype.is_floating_point or dtype == torch.bool for dtype in dtypes):
            return self.fallback(name, args, kwargs)
        folded: Any = fold(self, name, args, kwargs)
        if getattr(folded, "is_symbolic", False) and not _is_exact(self, name, folded.value):
            return self.fallback(name, args, kwargs)
        return folded

    def unbounded(self: Any) -> Any:
        """Inductor drops the check of an index whose range it knows, but overlooks NaN there."""
        ours = threading.get_ident() == thread
        return collections.defaultdict(ValueRanges.unknown) if ours else bounds(self)

    def split_products(groups: Any, lengths: Any) -> Any:
        """Inductor splits a loop of n * m in two only if m > 1, though it is as right for m = 1."""
        groups, sizes = [*groups], V.graph.sizevars
        exceeds = sizes.statically_known_gt

        def may_exceed(a: Any, b: Any) -> Any:
            return exceeds(a, b) or (b == 1 and a != 1 and sizes.statically_known_geq(a, 1))

        try:
            return split(groups, lengths)
        except CantSplit:
            with Patches(thread) as again:
                again.set_confined(simd, "FloorDiv", lambda a, b: cancelled(floor_div(a, b)))
                again.set(sizes, "statically_known_gt", may_exceed)
                return split(groups, lengths)

    patches.set_confined(SIMDKernel, "_split_iteration_ranges", split_products)
    patches.set_confined(TritonOverrides, "_shaped_constant", signed_constant)
    patches.set_confined(TritonKernelOverrides, "index_expr", typed_index)
    patches.set_confined(TritonKernelOverrides, "masked", exactly_masked)
    patches.set(TritonPrinter, "_print_IntTrueDiv", divide_sizes)
    # A scatter that only writes needs no atomic addition, which is what Inductor misses here.
    patches.set_confined(utils, "needs_fallback_due_to_atomic_add_limitations", lambda _: False)
    patches.set(BoundVars, "get_bounds", unbounded)
    patches.set(IndexPropagation, "propagate_sympy", fold_exactly)


def _is_exact(folder: Any, name: str, folded: Any) -> bool:
    """Whether a folded value is an integer that the kernel's 32-bit index arithmetic can hold."""
    value = sympy.sympify(folded.expr)
    if name == "mod" or folded.dtype not in (torch.int32, torch.int64) or not value.is_integer:
        return False  # Inductor's "mod" is right only for operands that are not negative
    return all(folder.statically_true(bound) for bound in (value >= -(2**31), value < 2**31))
