"""Follows pointer parameters through a kernel's PTX, to its stores and into memory.

`ptx.uses` errs towards finding a write. This reports only what the instructions plainly show, so
that it can overrule a declaration.
"""

import collections
import re
from typing import NamedTuple

from .ptx import Span, instructions, loaded_parameters, names_in

# For instructions whose result is still an address, the operands that may be the address.
_KEEPS_ADDRESS = {
    "mov": slice(1, 2),
    "cvta": slice(1, 2),
    "add": slice(1, 3),
    "selp": slice(1, 3),
    "mad": slice(3, 4),
}
_STORE = re.compile(r"(st|atom|red)\.(?!.*\b(shared|local|param)\b)")


class MemoryStore(NamedTuple):
    """The parameters that reach one store to global memory."""

    base: frozenset[Span]  # its address is one of these plus an offset
    touched: frozenset[Span]  # its address is computed from these in any way
    value: frozenset[Span]  # what it stores is one of these plus an offset


def stores(ptx: str, entry: str) -> set[MemoryStore]:
    """The stores of the kernel `entry`. Building a TMA descriptor counts as storing its address."""
    parameters, body = instructions(ptx, entry) or ([], [])
    positions = {name: position for position, name in enumerate(parameters)}
    seeds: list[tuple[str, Span]] = []
    exact, loose = (collections.defaultdict[str, set[str]](set) for _ in range(2))
    found: list[tuple[list[str], list[str]]] = []  # the registers of each address and value
    for opcode, operands in body:
        names = [*map(names_in, operands)]
        if _STORE.match(opcode):
            found.append((names[opcode.startswith("atom")], names[-1]))
        elif opcode.startswith("tensormap."):
            found.append((names[0], ["the descriptor"]))
            for name in names[-1] if ".global_address" in opcode else ():
                exact[name].add("the descriptor")
        elif any(operand.startswith("[") for operand in operands):
            seeds += loaded_parameters(positions, opcode, operands)
        else:
            for edges, sources in ((loose, slice(1, None)), (exact, _addresses(opcode, operands))):
                for name in (name for group in names[sources] for name in group):
                    edges[name].update(names[0])
    surely, maybe = _reached(seeds, exact), _reached(seeds, loose)

    def held(spans: dict[str, set[Span]], registers: list[str]) -> frozenset[Span]:
        return frozenset(span for register in registers for span in spans.get(register, ()))

    return {MemoryStore(held(surely, a), held(maybe, a), held(surely, v)) for a, v in found}


def _addresses(opcode: str, operands: list[str]) -> slice:
    """The operands of an instruction that, if they hold an address, make its result one too."""
    kind = opcode.partition(".")[0]
    rounds = kind == "and" and operands[-1].strip().startswith("-")
    steps_back = kind == "sub" and not names_in(operands[-1])
    return slice(1, 2) if rounds or steps_back else _KEEPS_ADDRESS.get(kind, slice(0))


def _reached(seeds: list[tuple[str, Span]], edges: dict[str, set[str]]) -> dict[str, set[Span]]:
    """For each register, the parameters that flow into it along `edges`."""
    held, pending = collections.defaultdict[str, set[Span]](set), [*seeds]
    while pending:
        name, span = pending.pop()
        if span not in held[name]:
            held[name].add(span)
            pending += [(target, span) for target in edges.get(name, ())]
    return held
