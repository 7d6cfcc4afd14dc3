"""Finds from a kernel's PTX what it may write through, and how wide its memory accesses are."""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_NOISE = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/|^\s*\.loc\b[^\n]*', re.S | re.M)
_NAME = re.compile(r"(?<![\w$.])[%$A-Za-z_][\w$]*")
_INSTRUCTION = re.compile(r"(?:[\s{}]|[\w$]+\s*:(?!:))*(?:@\s*!?\s*[%\w$]+\s+)?([\w.:]*)(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_LOADS = ("ld.", "ldu.", "ldmatrix.", "wmma.load.", "tex.", "tld4.", "suld.")
_HARMLESS = ("prefetch", "cp.async.bulk.prefetch.", "fence.", "setp.", "applypriority.")
_WHOLE = 1 << 16
VECTOR = 16  # the bytes of an access whose width is not known


class Span(NamedTuple):
    """A range of bytes within the kernel parameter at `position`."""

    position: int
    start: int = 0
    stop: int = _WHOLE
    by_address: bool = False  # a register holds the parameter's address, not its contents

    def overlaps(self, other: "Span") -> bool:
        return self.position == other.position and max(self.start, other.start) < min(
            self.stop, other.stop
        )


class Uses(NamedTuple):
    """What a kernel does through its parameters."""

    written: frozenset[Span]  # these reach a call, or a store as its address or its value
    widest: dict[Span, int]  # the widest memory access through each span, in bytes


def is_portable(ptx: str) -> bool:
    """Whether later architectures can run this PTX: its target has no suffix, as sm_90a has."""
    return bool(re.search(r"^\s*\.target\s+sm_\d+\b", ptx, re.M))


def uses(ptx: str, entry: str) -> Uses | None:
    """Analyse the kernel `entry`. Returns None if it is not found in the PTX.

    The order of instructions is ignored, and an unknown instruction with a memory operand counts as
    a store, so this errs towards writes.
    """
    if (parsed := instructions(ptx, entry)) is None:
        return None
    flow = _Flow(parsed[0])
    for opcode, operands in parsed[1]:
        flow.add(opcode, operands)
    return flow.uses()


def instructions(ptx: str, entry: str) -> tuple[list[str], list[tuple[str, list[str]]]] | None:
    """The names of a kernel's parameters, and each instruction's opcode and operands."""
    found = re.search(
        rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)[^{{;]*\{{", text := _NOISE.sub("", ptx)
    )
    if found is None:
        return None
    names = [
        _NAME.findall(declaration)[-1] for declaration in found[1].split(",") if found[1].strip()
    ]
    body = []
    for statement in _body(text, found.end()).split(";"):
        opcode, rest = _INSTRUCTION.fullmatch(statement).groups()  # type: ignore[union-attr]
        if opcode and not opcode.startswith(".") and (operands := _OPERAND.findall(rest)):
            body.append((opcode, operands))
    return names, body


def names_in(operand: str) -> list[str]:
    return _NAME.findall(operand)


def loaded_parameters(
    positions: Mapping[str, int], opcode: str, operands: list[str]
) -> Iterator[tuple[str, Span]]:
    """For a load straight from a parameter, each register and the bytes that it receives."""
    place = re.fullmatch(r"\[\s*([\w$]+)\s*(?:\+\s*(\d+)\s*)?\]", operands[-1].strip())
    bits = re.search(r"\.[bsuf](\d+)$", opcode)
    if place and bits and place[1] in positions:
        width = int(bits[1]) // 8
        for index, register in enumerate(_NAME.findall(operands[0])):
            start = int(place[2] or 0) + index * width
            yield register, Span(positions[place[1]], start, start + width)


def _body(text: str, start: int) -> str:
    """The text from `start`, which is just after an opening brace, to the matching brace."""
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : brace.start()]
    return text[start:]


class _Flow:
    """A data-flow graph of a kernel's registers, which follows parameters to stores and calls.

    Seeds are the names that start out holding a parameter or its address. An edge leads from an
    instruction's input to its output. Sinks are the names that a store or a call uses.
    """

    def __init__(self, parameters: list[str]) -> None:
        self._positions = {name: position for position, name in enumerate(parameters)}
        self._seeds = [(name, Span(at, by_address=True)) for name, at in self._positions.items()]
        self._edges = collections.defaultdict[str, set[tuple[str, bool]]](set)  # True for a load
        self._sinks: set[str] = set()
        self._widths = collections.defaultdict[str, int](int)

    def add(self, opcode: str, operands: list[str]) -> None:
        if opcode.startswith(_HARMLESS):
            return
        first, others = _NAME.findall(operands[0]), _NAME.findall(" ".join(operands[1:]))
        is_load = opcode.startswith(_LOADS)
        self._note_widths(opcode, operands)
        if is_load and (spans := [*loaded_parameters(self._positions, opcode, operands)]):
            self._seeds += spans
        elif opcode.startswith("cp."):
            self._sinks.update(first)
            # What is copied out of the parameters themselves may be a pointer or a descriptor.
            if ".tensor" not in opcode:
                self._link(others, ["the copied"], True)
                self._sinks.add("the copied")
        elif not is_load and (opcode.startswith("call") or any(o[0] == "[" for o in operands)):
            self._sinks.update(first, others)
        else:
            self._link(others, first, is_load)

    def _note_widths(self, opcode: str, operands: list[str]) -> None:
        plain = re.fullmatch(
            r"(?:ldu?|st|atom|red)\..*?(?:v(\d)\.)?b?[bsuf](\d+)(?:x(\d))?", opcode
        )
        width = int(plain[1] or 1) * int(plain[2]) * int(plain[3] or 1) // 8 if plain else VECTOR
        # A pointer that is stored or passed to a call cannot be followed, so it gets width VECTOR.
        stores = opcode.startswith(("st.", "call"))
        for operand in operands:
            if operand[0] == "[" or stores:
                for name in _NAME.findall(operand):
                    own = width if operand[0] == "[" else VECTOR
                    self._widths[name] = max(self._widths[name], own)

    def _link(self, sources: list[str], targets: list[str], is_load: bool) -> None:
        for source in sources:
            self._edges[source].update((target, is_load) for target in targets)

    def uses(self) -> Uses:
        held, pending = set(self._seeds), [*self._seeds]
        while pending:
            name, span = pending.pop()
            for target, is_load in self._edges.get(name, ()):
                # A load through a pointer gives plain data, which is not followed. A load through a
                # parameter's own address gives the parameter's contents, which are.
                item = (target, Span(span.position) if is_load else span)
                if (span.by_address or not is_load) and item not in held:
                    held.add(item)
                    pending.append(item)
        widest = collections.defaultdict[Span, int](int)
        for name, span in held:
            if not span.by_address:
                widest[span] = max(widest[span], self._widths[name])
        return Uses(frozenset(span for name, span in held if name in self._sinks), widest)
