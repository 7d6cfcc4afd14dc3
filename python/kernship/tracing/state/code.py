"""Reads from a function's bytecode which names it can use to reach Python state."""

import dis
import functools
import re
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_SUPER_ATTR", "LOAD_DEREF", "IMPORT_FROM"}
_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_DEREF", "STORE_ATTR"}
# The names of the functions and methods that change a container.
MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "add"}
MUTATORS |= {"discard", "update", "appendleft", "popleft", "rotate", "set", "fill", "setattr"}
MUTATORS |= {"heappush", "heappop", "insort", "insort_right", "__setitem__", "copyto", "put"}
_SEEN_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "pop", "popleft"}
_FORMATTERS = ("str", "repr", "format")
_VARIABLES = {"LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"}
LOCALS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF"}
_SIMPLE = {"LOAD_CONST", *_VARIABLES}
# What functions and classes keep outside their dicts. Error messages name these all the time, and
# each costs a guard some time, so they count only once a line that names them runs.
OWN_FIELDS = {"__name__", "__qualname__", "__doc__", "__module__", "__annotations__"}
OWN_FIELDS |= {"__defaults__", "__kwdefaults__"}
# The attributes in a path such as "a.b", and in the fields of a format string such as "{0.a}".
_DOTTED = re.compile(r"^[\w.]+$|\{\w*\.[\w.]+")

type Instructions = Sequence[dis.Instruction]  # pushes one value; empty if that takes a branch


@dataclass
class CodeFacts:
    """What one function may touch. A function nested in it has facts of its own."""

    globals: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # attributes, and strings that may name one
    # The names whose value is used in some other way than `value["key"]` or `value.get("key")`.
    # If such a value is a dict, all its items may matter.
    used_whole: set[str] = field(default_factory=set)
    passed_on: set[str] = field(default_factory=set)  # the same, but for `value.attribute`
    imports: list[str] = field(default_factory=list)  # a relative one starts with dots
    # For each name on a line that assigns to something, that line.
    stores: dict[str, int] = field(default_factory=dict)
    # The names on each such line, leaving out lines that change things only by calls that we see.
    assigns: dict[int, set[str]] = field(default_factory=dict)
    counts: dict[int, list[str]] = field(
        default_factory=dict
    )  # by line, each x.name of `x.name +=`
    fields: dict[int, set[str]] = field(default_factory=dict)  # the OWN_FIELDS on each line
    formatted: dict[int, set[str]] = field(default_factory=dict)  # variables in f-strings, by line
    # The offsets of calls whose second argument is a literal, as in getattr(x, "name").
    literal_calls: set[int] = field(default_factory=set)
    dict_owners: set[str] = field(default_factory=set)  # the x of each x.__dict__
    # The left and right operands of each `is`, by line.
    identity_tests: dict[int, list[tuple[Instructions, Instructions]]] = field(default_factory=dict)
    compares_identity: bool = False  # one of them has no literal on its right
    compares_with_bool: bool = False  # one of them is `is True` or `is False`
    # It may get attributes by computed names in native code, as in reduce(getattr, path, x).
    gets_any_attribute: bool = False
    # Of `id` and `hash`, those that it leaves to native code to call, as in map(id, items).
    address_functions: set[str] = field(default_factory=set)
    asks_class: bool = False  # it reads `__class__` of something else than self, or matches a class


def facts_of(code: types.CodeType) -> CodeFacts:
    return _facts_of(code, code.co_firstlineno)


@functools.lru_cache(maxsize=8192)
def _facts_of(code: types.CodeType, _line: int) -> CodeFacts:
    facts = CodeFacts()
    ops = [op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "NOP")]
    storing = {_line_of(op) for op in ops if _may_store(op)}
    assigning = {_line_of(op) for op in ops if _may_store(op) and op.argval not in _SEEN_MUTATORS}
    for i, op in enumerate(ops):
        name = op.argval
        if op.opname in _GLOBAL:
            facts.globals.add(name)
        elif op.opname == "IMPORT_NAME":
            package = "." * (ops[i - 2].argval or 0) + name
            members = (f"{package}{'.' * bool(name)}{part}" for part in ops[i - 1].argval or ())
            facts.imports += [package, *members]
        elif op.opcode in dis.hasname:
            facts.names.add(name)
        elif op.opname == "LOAD_CONST":
            facts.names.update(strings := [*_strings(name)])
            facts.used_whole.update(strings)
        if op.opname in _LOADS and not _looks_up_literal(ops[i + 1 : i + 5]):
            facts.used_whole.add(name)
        if op.opname in _LOADS and ops[i + 1].opname not in ("LOAD_ATTR", "STORE_ATTR"):
            facts.passed_on.add(name)
        is_bare = op.opname == "LOAD_GLOBAL" and not (op.arg or 0) & 1
        facts.gets_any_attribute |= op.opname in _LOADS and (
            name in ("attrgetter", "methodcaller", "get_submodule")
            or (is_bare and name == "getattr")
        )
        if is_bare and name in ("id", "hash"):
            facts.address_functions.add(name)
        if isinstance(name, str) and _line_of(op) in storing:
            facts.stores.setdefault(name, _line_of(op))
        if isinstance(name, str) and _line_of(op) in assigning:
            facts.assigns.setdefault(_line_of(op), set()).add(name)
        if type(name) is str and name in OWN_FIELDS and op.opname not in _GLOBAL:
            facts.fields.setdefault(_line_of(op), set()).add(name)
        if op.opname.startswith("FORMAT_") or (op.opname in _GLOBAL and name in _FORMATTERS):
            facts.names.add("__str__")
        if op.opname == "LOAD_ATTR" and name == "__dict__":
            facts.dict_owners.add(str(ops[i - 1].argval))
        if op.opname in ("STORE_ATTR", "STORE_GLOBAL") and any(
            map(_is_augmented, ops[max(i - 2, 0) : i])
        ):
            facts.counts.setdefault(_line_of(op), []).append(name)
        if op.opname == "CALL" and _has_literal_second(ops[max(i - 3, 0) : i], name):
            facts.literal_calls.add(op.offset)
        if op.opname == "IS_OP":
            left, right = _operands(ops, i)
            facts.identity_tests.setdefault(_line_of(op), []).append((left, right))
            facts.compares_identity |= [part.opname for part in right] != ["LOAD_CONST"]
            facts.compares_with_bool |= any(type(part.argval) is bool for part in right)
        if op.opname == "MATCH_CLASS":
            facts.names.add("__match_args__")
        if op.opname in ("FORMAT_VALUE", "FORMAT_SIMPLE") and ops[i - 1].opname in _VARIABLES:
            facts.formatted.setdefault(_line_of(op), set()).add(ops[i - 1].argval)
        is_class = (op.opname, name) == ("LOAD_ATTR", "__class__") and ops[i - 1].argval != "self"
        facts.asks_class |= is_class or op.opname == "MATCH_CLASS"
    return facts


def _line_of(op: dis.Instruction) -> int:
    return (op.positions and op.positions.lineno) or 0


def _operands(ops: Sequence[dis.Instruction], at: int) -> tuple[Instructions, Instructions]:
    """The operands of the instruction at `at`. One that its own line assigns is left empty."""
    same_line = (op for op in ops if _line_of(op) == _line_of(ops[at]))
    stored = {op.argval for op in same_line if op.opname.startswith("STORE_")}
    right = _last_operand(ops, at)
    left = _last_operand(ops, at - len(right)) if right else ()
    left, right = (
        () if any(op.argval in stored for op in operand if op.opname in LOCALS) else operand
        for operand in (left, right)
    )
    return left, right


def _last_operand(ops: Sequence[dis.Instruction], end: int) -> Instructions:
    pushed = 0
    for start in reversed(range(end)):
        if ops[start + 1].is_jump_target or ops[start].opcode in dis.hasjrel:
            break
        pushed += dis.stack_effect(ops[start].opcode, ops[start].arg)
        if pushed == 1:
            return ops[start:end]
    return ()


def _may_store(op: dis.Instruction) -> bool:
    if op.opname == "LOAD_ATTR":
        return op.argval in MUTATORS
    has_out = type(op.argval) is tuple and "out" in op.argval  # the keywords of a call
    return op.opname in _STORES or _is_augmented(op) or has_out


def _is_augmented(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_OP" and op.argrepr.endswith("=")


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings(item)
    elif isinstance(constant, str):
        yield constant
        for path in _DOTTED.findall(constant):
            yield from re.findall(r"\w+", path)


def _is_string(op: dis.Instruction) -> bool:
    return op.opname == "LOAD_CONST" and isinstance(op.argval, str)


def _looks_up_literal(after: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions are `["key"]`, `.get("key")` or `.get("key", default)`."""
    if len(after) < 2:
        return False
    if _is_string(after[0]):
        return after[1].opname in ("BINARY_SUBSCR", "STORE_SUBSCR")
    if (after[0].opname, after[0].argval) != ("LOAD_ATTR", "get") or not _is_string(after[1]):
        return False
    rest = [op.opname for op in after[2:]]
    return rest[:1] == ["CALL"] or (rest[0] in _SIMPLE and rest[1:] == ["CALL"])


def _has_literal_second(before: Sequence[dis.Instruction], count: int) -> bool:
    """Whether the second of a call's `count` arguments, which `before` pushes, is a string."""
    if (
        count not in (2, 3)
        or len(before) < count
        or (count == 3 and before[-1].opname not in _SIMPLE)
    ):
        return False
    # After a jump, as in `a if c else "b"`, the literal is only one of the choices.
    second = before[1 - count :]
    return _is_string(second[0]) and not any(op.is_jump_target for op in second)


def nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code of the functions, lambdas and generators that are defined directly in `code`."""
    return (item for item in code.co_consts if isinstance(item, types.CodeType))
