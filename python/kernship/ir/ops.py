"""An op as plain data. `writer.write` turns it into the op format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import sympy
import torch

from .._native import Access
from ..symbolic.domain import Variable
from ..symbolic.functions import ZERO, Expr, Sizes
from .launches import Alternative
from .products import MatrixProduct


class Place(NamedTuple):
    """Identifies one of an op's buffers. Each kind of buffer is numbered from zero."""

    kind: Literal["input", "output", "held", "temporary"]
    number: int

    @property
    def address(self) -> sympy.Symbol:
        """The symbol for an input's or output's address modulo 256, for guards on alignment."""
        return sympy.Symbol(f"address_{self.kind}{self.number}", integer=True, nonnegative=True)


# The buffer behind each slot of a launch. The slot None is the launch's scratch memory.
type SlotPlaces = Mapping[int | None, Place]


@dataclass(frozen=True)
class Port:
    """An input or output of an op."""

    name: str
    dtype: torch.dtype
    sizes: Sizes
    strides: Sizes
    access: Access = Access.Read
    storage: int = 0  # a written input may overlap only inputs with the same number here
    same_as: int = -1  # the index of an earlier input that must be the same tensor, or -1
    # For an output, the tensor that it is a view of, or -1. Inputs count first, then outputs,
    # then held tensors.
    view_of: int = -1
    offset: Expr = ZERO  # of such a view, in bytes from that tensor's first element


@dataclass(frozen=True)
class HeldTensor:
    """A weight, or state if it is written. It is bound to a context, and is no part of a call."""

    name: str
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    written: bool
    alignment: int  # of its address, in bytes


@dataclass(frozen=True)
class LaunchStep:
    """Runs the first alternative that is built for the GPU and whose guard holds."""

    name: str
    site: str
    alternatives: Sequence[tuple[Expr, Alternative]]  # (guard on sizes and addresses, alternative)
    places: SlotPlaces


@dataclass(frozen=True)
class ProductStep:
    """Calls cuBLASLt."""

    site: str
    product: MatrixProduct
    places: SlotPlaces


@dataclass(frozen=True)
class MemoryStep:
    """A memcpy if there is a source, and otherwise a memset with `pattern`."""

    site: str
    target: tuple[Place, Expr]  # with an offset in bytes
    source: tuple[Place, Expr] | None
    bytes: Expr
    pattern: bytes


@dataclass(frozen=True)
class Variant:
    """One path through an op: the steps to run for the calls that meet `guard`.

    A call takes the first variant whose guard holds. If that variant has a `refusal`, the call is
    rejected with that message.
    """

    guard: Expr
    steps: Sequence[LaunchStep | ProductStep | MemoryStep] = ()
    temporaries: Sequence[Expr] = ()  # the size in bytes of each temporary buffer
    refusal: str = ""


@dataclass(frozen=True)
class OpSpec:
    """A whole op: its signature, its symbols and its variants."""

    name: str
    archs: Sequence[int]
    variables: Mapping[sympy.Symbol, Variable]  # the op stores only those that it uses
    scalars: Sequence[sympy.Symbol]  # the numbers that a call passes, in order
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    variants: Sequence[Variant]
    metadata: str = ""  # JSON for calls from Python (see `calling.Convention`)
    held: Sequence[HeldTensor] = ()
