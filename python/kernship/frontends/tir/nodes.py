"""A launcher's TIR as plain data, alike for the two forks of TVM."""

from dataclasses import dataclass
from typing import Any

_BINARY = (
    *("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max", "And", "Or"),
    *("EQ", "NE", "LT", "LE", "GT", "GE", "LShift", "RShift"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
_OPERANDS = {
    **dict.fromkeys(_BINARY, ("a", "b")),
    **dict.fromkeys(("Not", "BitwiseNot"), ("a",)),
    **dict.fromkeys(("Cast", "Evaluate", "Return"), ("value",)),
    "Select": ("condition", "true_value", "false_value"),
    "Let": ("var", "value", "body"),
    "Bind": ("var", "value"),
    "IfThenElse": ("condition", "then_case", "else_case"),
    "For": ("loop_var", "min", "extent", "step", "body"),
}
# Calls in one fork, and nodes in the other.
_KINDS = {
    "if_then_else": "Select",
    "shift_left": "LShift",
    "shift_right": "RShift",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "bitwise_not": "BitwiseNot",
    "ret": "Return",
}
_CALL_ATTRIBUTES = (
    *("launch_params", "descriptor_dtype", "rank", "interleave", "swizzle", "l2_promotion"),
    *("oob_fill", "force_cu_dtype"),
)


@dataclass(frozen=True, slots=True)
class TirNode:
    kind: str  # TVM's class, or the name of a called intrinsic
    dtype: str = ""
    operands: tuple["TirNode", ...] = ()
    value: Any = None  # of a constant; a variable's identity; a message; a call's attributes


NOTHING = TirNode("SeqStmt")


@dataclass(frozen=True)
class TirParameter:
    """Of a function before lowering, or of a kernel."""

    name: str
    variable: TirNode
    dtype: str  # of a buffer's elements, or of a scalar; "handle" for any other pointer
    shape: tuple[TirNode, ...] | None = None
    strides: tuple[TirNode, ...] = ()
    pointee: str = ""  # the type that a bare pointer is declared with


def dtype_of(node: Any) -> str:
    if hasattr(type(node), "ty") and not hasattr(node, "type_annotation"):
        return str(node.ty.dtype) if type(node.ty).__name__ == "PrimType" else "handle"
    return str(getattr(node, "dtype", ""))


def parameters(function: Any) -> tuple[TirParameter, ...]:
    found, buffers = [], getattr(function, "buffer_map", None)
    for variable in function.params:
        buffer = _as_buffer(variable) if buffers is None else buffers.get(variable)
        if buffer is None:
            element = getattr(getattr(variable, "ty", None), "element_type", None)
            name, pointee = str(variable.name), str(getattr(element, "dtype", ""))
            found.append(TirParameter(name, read(variable), dtype_of(variable), pointee=pointee))
        else:
            name = str(getattr(buffer, "name", variable.name))
            shape, strides = (tuple(map(read, side)) for side in (buffer.shape, buffer.strides))
            found.append(TirParameter(name, read(variable), str(buffer.dtype), shape, strides))
    return tuple(found)


def _as_buffer(variable: Any) -> Any:
    return variable.ty if type(variable.ty).__name__ == "BufferType" else None


def _storage(buffer: Any) -> TirNode:
    """The variable that holds a buffer's address."""
    return read(buffer.data if type(buffer).__name__ == "Buffer" else buffer)


def _allocation(buffer: Any) -> TirNode:
    own = type(buffer).__name__ == "Buffer"
    layout = buffer if own else buffer.ty
    scope = str(buffer.scope() if own else layout.storage_scope)
    operands = (_storage(buffer), *map(read, layout.shape))
    return TirNode("AllocBuffer", str(layout.dtype), operands, scope or "global")


def read(node: Any) -> TirNode:
    """The function must stay alive, since a variable goes by its address."""
    kind = type(node).__name__
    match kind:
        case "NoneType":
            return NOTHING
        case "Var" | "SizeVar":
            return TirNode("Var", dtype_of(node), value=(node.__chandle__(), str(node.name)))
        case "IntImm" | "FloatImm":
            return TirNode("Constant", dtype_of(node), value=node.value)
        case "StringImm":
            return TirNode("Constant", "text", value=str(node.value))
        case "Call":
            return _call(node)
        case "SeqStmt":
            return TirNode(kind, operands=tuple(map(read, node.seq)))
        case "AssertStmt":
            message = "".join(str(part.value) for part in node.message_parts)
            return TirNode(kind, operands=(read(node.condition),), value=message)
        case "AttrStmt" if str(node.attr_key) == "tl.assume":
            promise = TirNode(
                "AssertStmt", operands=(read(node.node),), value=str(node.value.value)
            )
            return TirNode("SeqStmt", operands=(promise, read(node.body)))
        case "AttrStmt":
            return read(node.body)
        case "DeclBuffer" if type(node.buffer).__name__ == "Buffer":
            return NOTHING
        case "DeclBuffer":
            return TirNode("Bind", operands=(read(node.buffer), read(node.data)))
        case "AllocBuffer":
            return _allocation(node.buffer)
        case "BufferLoad" | "TensorLoad":
            source = node.buffer if kind == "BufferLoad" else node.source
            return TirNode("Load", dtype_of(node), (_storage(source), *map(read, node.indices)))
        case "BufferStore":
            operands = (read(node.value), _storage(node.buffer), *map(read, node.indices))
            return TirNode("Store", operands=operands)
    operands = tuple(read(getattr(node, name, None)) for name in _OPERANDS.get(kind, ()))
    return TirNode(kind, dtype_of(node), operands)


def _call(node: Any) -> TirNode:
    called = str(getattr(node.op, "name", None) or getattr(node.op, "name_hint", node.op))
    name, given = called.rpartition(".")[2], getattr(node, "attrs", None)
    attributes = {key: getattr(given, key) for key in _CALL_ATTRIBUTES if hasattr(given, key)}
    return TirNode(_KINDS.get(name, name), dtype_of(node), tuple(map(read, node.args)), attributes)
