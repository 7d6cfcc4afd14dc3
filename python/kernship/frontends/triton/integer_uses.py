"""Finds from a kernel's source the parameters that it uses for more than stepping through memory.

A stride is normally multiplied by an index and added to a pointer, so any stride that describes the
tensor will do. Its value matters if the kernel divides it, compares it, or stores it.
"""

import ast
import functools
from collections.abc import Iterable

from . import internals
from .call import Constexpr

type _Origins = frozenset[str]  # the parameters that a value is derived from

_NONE: _Origins = frozenset()
_STEPPING = (ast.Add, ast.Sub, ast.Mult, ast.LShift)
_REMARKS = {"assume", "static_assert", "device_assert", "static_print", "device_print"}
_TYPES = {"dtype", "type", "shape"}
_BOUNDS = {"range", "static_range", "arange", "min", "max", "minimum", "maximum"}


@functools.lru_cache(maxsize=256)
def computed_with(kernel: Constexpr) -> _Origins:
    """The names of the parameters whose values matter to the kernel."""
    return frozenset(_ParameterFlow(kernel.value, ()).computed)


class _ParameterFlow:
    """Follows the parameters of one function through its body. `callers` are those around it."""

    def __init__(self, function: internals.JITFunction, callers: tuple[object, ...]) -> None:
        self._scope, self._callers = internals.scope_of(function, {}), (*callers, function.fn)
        self._variables = {name: frozenset([name]) for name in function.arg_names}
        self.computed, self.returned = set[str](), set[str]()
        self._run(function.parse().body[0].body)

    def _run(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            match node:
                case ast.Assign(targets, value):
                    for target in targets:
                        self._assign(target, value)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, value)
                case ast.AugAssign(target, operator, value):
                    self._assign(target, ast.BinOp(target, operator, value))
                case ast.Return(ast.expr() as value):
                    self.returned |= self._origins(value)
                case ast.If(test, body, other):
                    self.computed |= self._origins(test)
                    self._maybe_run(body)
                    self._maybe_run(other)
                case ast.For(_, test, body) | ast.While(test, body):
                    for _ in range(2):  # the second turn sees what the first has assigned
                        self.computed |= self._origins(test)
                        self._maybe_run(body)
                case ast.With(_, body):
                    self._run(body)
                case _:
                    self._origins(node)

    def _maybe_run(self, statements: Iterable[ast.stmt]) -> None:
        before = {**self._variables}
        self._run(statements)
        self._variables |= {name: old | self._variables[name] for name, old in before.items()}

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        pairs = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = [*zip(target.elts, value.elts, strict=False)]
        for names, origins in [(names, self._origins(item)) for names, item in pairs]:
            self._variables |= {n.id: origins for n in ast.walk(names) if isinstance(n, ast.Name)}

    def _origins(self, node: ast.AST) -> _Origins:
        match node:
            case ast.Name(name):
                return self._variables.get(name, _NONE)
            case ast.Attribute(_, name) if name in _TYPES:
                return _NONE
            case ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return _NONE
            case ast.Call():
                return self._call(node)
        origins = self._all(ast.iter_child_nodes(node))
        if isinstance(node, ast.Compare) or (
            isinstance(node, ast.BinOp) and not isinstance(node.op, _STEPPING)
        ):
            self.computed |= origins
        return origins

    def _all(self, nodes: Iterable[ast.AST]) -> _Origins:
        return _NONE.union(*map(self._origins, nodes))

    def _call(self, node: ast.Call) -> _Origins:
        callee = internals.named_by(node.func, self._scope)
        if isinstance(callee, internals.JITFunction) and callee.fn not in self._callers:
            return self._call_jitted(callee, node)
        name = str(getattr(callee, "__name__", None) or ast.unparse(node.func).rpartition(".")[2])
        if name in _REMARKS:
            return _NONE
        origins = self._all(ast.iter_child_nodes(node))
        if name == "store" or name.startswith("atomic_"):
            stored = (word for word in node.keywords if word.arg in ("value", "val"))
            self.computed |= self._all((*node.args[1:], *stored))
            return _NONE
        if name in _BOUNDS:
            self.computed |= origins
        return _NONE if name == "load" else origins

    def _call_jitted(self, callee: internals.JITFunction, node: ast.Call) -> _Origins:
        given = dict(zip(callee.arg_names, map(self._origins, node.args), strict=False))
        given |= {word.arg: self._origins(word.value) for word in node.keywords}
        if not any(given.values()):
            return _NONE
        flow = _ParameterFlow(callee, self._callers)
        self.computed.update(*(given.get(name, _NONE) for name in flow.computed))
        return _NONE.union(*(given.get(name, _NONE) for name in flow.returned))
