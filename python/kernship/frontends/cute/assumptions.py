"""What a compiled function assumes of its arguments, and the DSL does not check."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import cute

from ...errors import refusal
from .. import host
from . import internals
from .datatypes import Type, flattened
from .facts import CuteFacts
from .handles import TracedTensor
from .memory import Location

_MEMREF = re.compile(r'!cute\.memref<(\w+), [^"]*"\(([^()]*)\):\(([^()]*)\)">')
_DYNAMIC = re.compile(r"\?(?:\{(i64)? ?(?:i32)? ?(?:div=(\d+))?\})?")
_MANGLED = re.compile(r"FakeTensor(?=[A-Z])|Tensor(?:gmem|generic)_?o")
_LONGEST_NAME = 180


@dataclass(frozen=True)
class CuteLayout:
    """A tensor's type. An entry is a number, or begins with "?" if it is dynamic."""

    element: str
    sizes: tuple[str, ...]
    strides: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "CuteLayout | None":
        if not text.startswith("!cute.memref"):
            return None
        if (found := _MEMREF.fullmatch(text)) is None:
            raise refusal(f"a tensor of the type {text} cannot be exported")
        sizes, strides = (tuple(filter(None, part.split(","))) for part in found.groups()[1:])
        return cls(found[1], sizes, strides)

    def dynamic(self, tensor: TracedTensor, name: str, facts: CuteFacts) -> list[tuple[int, Any]]:
        """The widths and values of the entries that are passed. The others must be the tensor's."""
        wanted = f"{name} was compiled for {self.element} of rank {len(self.sizes)}"
        element = internals.element_text(tensor.element_type)
        facts.require((element, len(tensor.shape)) == (self.element, len(self.sizes)), wanted)
        passed = []
        parts = (("size", self.sizes, tensor.shape), ("stride", self.strides, tensor.stride))
        for what, entries, values in parts:
            for dim, (entry, value) in enumerate(zip(entries, values, strict=True)):
                subject = f"the {what} of dimension {dim} of {name}"
                if entry.startswith("?"):
                    bits = 64 if "i64" in entry else 32
                    facts.require(host.fits(value, bits), f"{subject} does not fit {bits} bits")
                    passed.append((bits, value))
                else:
                    facts.require(value == int(entry), f"{subject} was compiled as {entry}")
        return passed


def check_types(texts: Sequence[str], arguments: Sequence[Any], facts: CuteFacts) -> None:
    """Alignments and divisibilities, as the host function's types state them."""
    if len(texts) != len(arguments):
        raise refusal("the compiler has changed the parameters of this function")
    for index, (text, argument) in enumerate(zip(texts, arguments, strict=True)):
        leaves = flattened(argument)
        if (alignment := re.search(r"align<(\d+)>", text)) and isinstance(leaves[0], Location):
            leaves[0].assume_aligned(int(alignment[1]))
        multiples = [int(found[2] or 1) for found in _DYNAMIC.finditer(text)]
        for multiple, value in zip(multiples, leaves[-len(multiples) :], strict=bool(multiples)):
            facts.require(
                value % multiple == 0,
                f"a size or stride of run-time argument {index} was compiled as a multiple "
                f"of {multiple}",
            )


def check_offsets(kinds: Sequence[Type], arguments: Sequence[Any], facts: CuteFacts) -> None:
    """In a dynamic layout with no 64-bit entry, the DSL computes offsets in 32 bits."""
    for index, (kind, argument) in enumerate(zip(kinds, arguments, strict=True)):
        widths, leaves = {leaf.bits for _, leaf in [*kind.leaves()][1:]}, flattened(argument)
        if widths == {32} and isinstance(leaves[0], Location):
            tensor = leaves[0].tensor
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            complaint = f"run-time argument {index} is too large for its 32-bit layout"
            facts.require(last < 2**31, complaint)


def check_declared(declared: Sequence[Any], passed: Sequence[Any], facts: CuteFacts) -> None:
    """What only cute.compile's own arguments say: signedness, and which sizes are one symbol."""
    kinds = (internals.FakeTensor, internals.RuntimeTensor)
    declared, passed = ([x for x in part if isinstance(x, kinds)] for part in (declared, passed))
    symbols: dict[int, Any] = {}
    for fake, tensor in zip(declared, passed, strict=False) if len(declared) == len(passed) else ():
        facts.require(
            fake.element_type is tensor.element_type,
            f"a tensor of {tensor.element_type} was compiled as {fake.element_type}",
        )
        entries = zip((*fake.shape, *fake.stride), (*tensor.shape, *tensor.stride), strict=True)
        for entry, value in entries:
            if isinstance(entry, cute.SymInt):
                first = symbols.setdefault(id(entry), value)
                facts.require(value == first, "sizes that were compiled as one sym_int differ")


def check_name(symbol: str, tensors: Sequence[TracedTensor], facts: CuteFacts) -> None:
    """For a compilation that nobody watched, whose types are gone.

    What is left is a name that spells them without punctuation, and may be cut short.
    """
    starts = [found.start() for found in _MANGLED.finditer(symbol)]
    spellings = [symbol[a:b] for a, b in zip(starts, [*starts[1:], None], strict=False)]
    if len(symbol) >= _LONGEST_NAME:
        spellings = spellings[:-1]
    elif len(spellings) != len(tensors):
        spellings = []
    for index, (spelling, tensor) in enumerate(zip(spellings, tensors, strict=False)):
        values = (*tensor.shape, *tensor.stride)
        mask = (*tensor.dynamic_shapes_mask, *tensor.dynamic_strides_mask)
        fake = spelling.startswith("Fake")
        start = (
            f"FakeTensor{tensor.element_type.__name__}" if fake else r"Tensor(?:gmem|generic)_?o"
        )
        varying = r"[A-Za-z_]*?(?:i64_?)?div(\d+?)" if fake else r"(?:i64_?)?(?:div(\d+?))?"
        entries = [
            varying if varies else str(int(n)) for n, varies in zip(values, mask, strict=True)
        ]
        found = re.match("_*".join([start, *entries]) + "(?:_|$)", spelling)
        facts.require(found, f"tensor {index} is not marked, typed or sized as it was compiled")
        dynamic = [value for value, varies in zip(values, mask, strict=True) if varies]
        for value, multiple in zip(dynamic, found.groups("1") if found else (), strict=True):
            complaint = (
                f"a size or stride of tensor {index} was compiled as a multiple of {multiple}"
            )
            facts.require(value % int(multiple) == 0, complaint)
