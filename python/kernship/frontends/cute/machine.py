"""Runs a module's host code over symbolic numbers. A branch on one is a branch of the trace."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...errors import refusal
from ..host import as_integer
from . import addresses, reals
from .datatypes import Type, flattened, parse
from .facts import CuteFacts
from .integers import PREDICATES, Integers
from .memory import Frame, Location, MemorySlot, Symbol, decoded, encoded, reinterpreted
from .program import Block, CuteProgram, Function, Instruction, Value
from .tma import Descriptors

_MAX_BLOCKS = 100_000
_DYNAMIC_INDEX = -(2**31)
_BINARY = {
    *("add", "sub", "mul", "sdiv", "udiv", "srem", "urem", "shl", "lshr", "ashr", "and", "or"),
    *("xor", "intr.smin", "intr.smax", "intr.umin", "intr.umax"),
}
_CARRIERS = {"store", "insertvalue", "extractvalue", "call", "select", "freeze"}  # of undefined
_IGNORED = {"intr.lifetime.start", "intr.lifetime.end"}

type Values = dict[Value, Any]


class Machine:
    def __init__(
        self, program: CuteProgram, facts: CuteFacts, call: Callable[[str, list[Any]], Any]
    ) -> None:
        """`call` is given every call that the code makes."""
        self._program, self._facts, self._call = program, facts, call
        self._integers, self._reals = Integers(facts), reals.Reals(facts)
        self._descriptors = Descriptors(facts)
        self._blocks = 0

    def run(self, name: str, arguments: Sequence[Any]) -> Any:
        function, index = self._program.functions[name], 0
        values: Values = {}
        while (block := function.blocks[index]) and self._blocks < _MAX_BLOCKS:
            self._blocks += 1
            values.update(zip(block.arguments, arguments, strict=True))
            self._skip_doubling(function, index, values)
            *body, last = block.instructions
            for instruction in body:
                result = self._step(instruction, function, values)
                if instruction.result:
                    values[instruction.result] = result
            arguments = [values[operand] for operand in last.operands]
            if last.name == "return":
                return arguments[0] if arguments else None
            index, arguments = self._jump(last, arguments)
        raise refusal("the host function loops for too long to be exported")

    def _jump(self, last: Instruction, operands: list[Any]) -> tuple[int, list[Any]]:
        if last.name == "br":
            return last.successors[0], operands
        if last.name != "cond_br" or operands[0] is None:
            raise refusal(f"the host function's llvm.{last.name} cannot be exported")
        split = 1 + last.attributes["operandSegmentSizes"][1]
        if self._facts.branch(operands[0]):
            return last.successors[0], operands[1:split]
        return last.successors[1], operands[split:]

    def _skip_doubling(self, function: Function, index: int, values: Values) -> None:
        """Finishes `while power < n: power *= 2; count += 1`, which prepares a fast division.

        Followed turn by turn, it would split the trace at every power of two.
        """
        head = function.blocks[index]
        bound = _doubled_up_to(function, head, index)
        if bound is None:
            return
        (power, count), n = head.arguments, values[bound]
        start = values[power]
        if power.type.bits != 32 or not isinstance(start, int) or start.bit_count() != 1:
            return
        if start > 0 and self._facts.branch(n >= 1):
            turns = torch.sym_max((n - 1).bit_length() - (start.bit_length() - 1), 0)
            values[count] = self._integers.wrapped(values[count] + turns, count.type.bits)
            values[power] = n  # it ends the loop, and nothing else reads it

    def _step(self, instruction: Instruction, function: Function, values: Values) -> Any:
        name, attributes = instruction.name, instruction.attributes
        operands = [values[operand] for operand in instruction.operands]
        if name in _IGNORED:
            return None
        if name not in _CARRIERS and any(operand is None for operand in operands):
            raise refusal("the host function computes with a value that it has not set")
        match name:
            case "call" if "callee" in attributes:
                return self._call(attributes["callee"], operands)
            case "store":
                word, slot = instruction.operands[0], _on_host(operands[1])
                slot.store(word.type, operands[0])
                return self._descriptors.stored(slot, word, function, values)
            case "intr.assume":
                if isinstance(place := [*operands, None][1], Location):
                    place.assume_aligned(operands[2])
                return self._facts.require(operands[0], "a cute.assume does not hold")
            case "intr.trap":
                raise ValueError("the host function traps, as a failed assertion does")
        if instruction.result is None:
            raise refusal(f"the host function's llvm.{name} cannot be exported")
        kind = instruction.result.type
        match name:
            case "mlir.constant":
                return _constant(attributes["value"], kind)
            case "mlir.zero":
                return kind.assembled(decoded(leaf, bytes(leaf.size)) for _, leaf in kind.leaves())
            case "mlir.poison" | "mlir.undef":
                return kind.assembled(None for _ in kind.leaves())
            case "mlir.addressof":
                return Symbol(attributes["global_name"])
            case "alloca":
                return MemorySlot(Frame(parse(attributes["elem_type"]).size * int(operands[0])))
            case "load":
                if isinstance(operands[0], Symbol) and operands[0].name in self._program.handles:
                    return operands[0]
                return _on_host(operands[0]).load(kind)
            case "getelementptr":
                return _element(instruction, operands)
            case "extractvalue" | "extractelement":
                whole = operands[0]
                for position in attributes.get("position") or [int(operands[1])]:
                    whole = whole[position]
                return whole
            case "insertvalue":
                return _inserted(operands[0], attributes["position"], operands[1])
            case "insertelement":
                return _inserted(operands[0], [int(operands[2])], operands[1])
            case "freeze" | "addrspacecast":
                return operands[0]
            case "select" if instruction.operands[0].type.bits == 1:
                if all(map(addresses.is_number, operands)):
                    return self._integers.select(*operands)
                return operands[1] if self._facts.branch(operands[0]) else operands[2]
        source = instruction.operands[0].type if operands else kind
        if "aggregate" not in (kind.name, source.name):
            return self._compute(instruction, operands, source, kind, function)
        if name == "bitcast":
            leaves = zip(source.leaves(), flattened(operands[0]), strict=True)
            data = b"".join(encoded(leaf, item) for (_, leaf), item in leaves)
            return kind.assembled(decoded(t, data[at : at + t.size]) for at, t in kind.leaves())
        raise refusal(f"the host function's llvm.{name} of vectors cannot be exported")

    def _compute(
        self,
        instruction: Instruction,
        operands: list[Any],
        source: Type,
        kind: Type,
        function: Function,
    ) -> Any:
        name, integers, floats = instruction.name, self._integers, self._reals
        short, first = name.removeprefix("intr."), [*operands, 0][0]
        plain = source.is_float or all(map(addresses.is_number, operands))
        if name in _BINARY:
            if plain:
                return integers.binary(short, first, operands[1], kind.bits)
            checking = function is self._program.functions.get(self._program.ffi_entry or "")
            return addresses.binary(short, first, operands[1], checking)
        match name:
            case "icmp":
                predicate = PREDICATES[instruction.attributes["predicate"]]
                if plain:
                    return integers.compare(predicate, first, operands[1], source.bits)
                return addresses.compare(predicate, *operands)
            case "bitcast" | "ptrtoint" | "inttoptr" if source.size == kind.size:
                return reinterpreted(first, source, kind)
            case _ if not plain:
                raise refusal(f"the host function's {short} of an address cannot be exported")
            case "sext":
                return -as_integer(first) if source.bits == 1 else first
            case "zext":
                return integers.unsigned(first, source.bits)
            case "trunc":
                return integers.wrapped(first, kind.bits)
            case "intr.abs":
                return integers.wrapped(torch.sym_max(first, -first), kind.bits)
            case "sitofp" if source.bits > 1:
                return floats.of_integer(first, kind)
            case "uitofp":
                return floats.of_integer(integers.unsigned(first, source.bits), kind)
            case "fpext" | "fptrunc":
                return floats.exact(first, source)
            case "fptosi" | "fptoui":
                real, low = float(floats.exact(first, source)), -(name == "fptosi") << kind.bits - 1
                fits = math.isfinite(real) and low <= int(real) < low + 2**kind.bits
                self._facts.require(fits, f"the host function's {real} overflows {kind.bits} bits")
                return integers.wrapped(int(real), kind.bits)
            case "fneg":
                return first * -1.0
            case "fadd" | "fsub" | "fmul" | "fdiv":
                return floats.arithmetic(name, first, operands[1], kind)
            case "fcmp":
                predicate = instruction.attributes["predicate"]
                return floats.compare(int(predicate), first, operands[1], source)
            case _ if name != short and short in reals.LIBRARY:
                return floats.function(short, operands, kind)
        raise refusal(f"the host function's llvm.{name} cannot be exported")


def _constant(value: Any, kind: Type) -> Any:
    if kind.name == "int" and isinstance(value, int):
        return decoded(kind, (value % 2**kind.bits).to_bytes(kind.size, "little"))
    if kind.is_float and isinstance(value, float):
        return value
    if isinstance(value, bytes) and len(value) == kind.size:
        return kind.assembled(decoded(leaf, value[at : at + 1]) for at, leaf in kind.leaves())
    raise refusal(f"the host function's constant {value} cannot be exported")


def _on_host(pointer: Any) -> MemorySlot:
    if isinstance(pointer, MemorySlot):
        return pointer
    what = "a tensor's elements" if isinstance(pointer, Location) else "memory outside it"
    raise refusal(f"the host function reads or writes {what}; in an op only kernels can")


def _element(instruction: Instruction, operands: list[Any]) -> Any:
    base, dynamic = operands[0], iter(operands[1:])
    first, *rest = (
        next(dynamic) if index == _DYNAMIC_INDEX else index
        for index in instruction.attributes["rawConstantIndices"]
    )
    kind = parse(instruction.attributes["elem_type"])
    offset = first * kind.size
    for index in rest:
        at, kind = kind.fields[int(index)]
        offset += at
    if isinstance(base, Location | MemorySlot):
        return base.moved(offset)
    if offset == 0:
        return base
    raise refusal("the host function adds to an address that is not a tensor's")


def _inserted(whole: Any, position: Sequence[int], item: Any) -> Any:
    if not position:
        return item
    at = position[0]
    return (*whole[:at], _inserted(whole[at], position[1:], item), *whole[at + 1 :])


def _doubled_up_to(function: Function, head: Block, index: int) -> Value | None:
    """The bound, if this block heads a loop that only doubles one number and counts in another."""
    if len(head.arguments) != 2 or [i.name for i in head.instructions] != ["icmp", "cond_br"]:
        return None
    (power, count), (test, jump) = head.arguments, head.instructions
    body = function.blocks[jump.successors[0]]
    if [i.name for i in body.instructions] != ["mul", "add", "br"]:
        return None
    double, increment, back = body.instructions
    readers = {i for b in function.blocks for i in b.instructions if power in i.operands}
    constants = [function.makers.get(i.operands[1]) for i in (double, increment)]
    matches = (
        PREDICATES[test.attributes["predicate"]] == "ult"
        and test.operands[0] is power
        and test.operands[1] not in head.arguments
        and jump.operands == (test.result, power, count)
        and body.arguments == (double.operands[0], increment.operands[0])
        and [c and c.attributes.get("value") for c in constants] == [2, 1]
        and (back.successors, back.operands) == ((index,), (double.result, increment.result))
        and readers == {test, jump}
    )
    return test.operands[1] if matches else None
