"""Rewrites a kernel's source, so that Python gives it the meaning that Triton's compiler does."""

import ast
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl

from ....errors import UnsupportedError
from .values import scalar

# The rewritten code reaches a `Helpers` object by this name.
HELPERS = "__kernship__"


class DivergentBranchError(UnsupportedError):
    """A branch's condition is a block whose elements differ."""


def plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def loop(*bounds: Any, step: Any = None, **_: object) -> Iterator[Any]:
    """Replaces `range` and `tl.range`, so the counter is a run-time integer as it is on a GPU."""
    given = [bound for bound in (*bounds, step) if bound is not None]
    if step is not None and len(given) == 2:
        given.insert(0, 0)
    wide = any(isinstance(b, tl.tensor) and b.dtype.primitive_bitwidth == 64 for b in given)
    return (scalar("i64" if wide else "i32", count) for count in range(*given))


def _extreme(builtin: Callable[..., Any], name: str) -> Callable[..., Any]:
    def choose(*values: Any, **options: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(functools.partial(getattr(tl, name), **options), values)
        return builtin(*values)

    return choose


BUILTINS = {"range": loop, "min": _extreme(min, "minimum"), "max": _extreme(max, "maximum")}


class Helpers:
    """What rewritten code calls. `callee` maps a function that it names to the one to run."""

    def __init__(self, semantic: Any, callee: Callable[[Any], Any]) -> None:
        self._semantic, self.callee, self.plain = semantic, callee, plain

    def assigned(self, value: Any) -> Any:
        """A number becomes a run-time value once it is assigned to a variable."""
        return self._semantic.to_tensor(plain(value), False)

    def unpacked(self, values: Any) -> Any:
        return [*map(self.assigned, values)]

    def negated(self, value: Any) -> Any:
        return value.__not__() if isinstance(value, tl.tensor) else not value

    def joined(self, method: str, *operands: Callable[[], Any]) -> Any:
        """`and` or `or`, which only a compile-time operand cuts short."""
        tensors = []
        for operand in operands:
            if isinstance(value := operand(), tl.tensor):
                tensors.append(value)
            elif bool(value) == (method == "logical_or"):
                return value
        return functools.reduce(lambda a, b: getattr(a, method)(b), tensors) if tensors else value

    def truth(self, value: Any) -> bool:
        value = plain(getattr(value, "condition", value))  # tl.condition wraps a loop's test
        if not isinstance(value, tl.tensor):
            return bool(value)
        data = value.handle.data
        if data.size > 1 and data.any() != data.all():
            raise DivergentBranchError("a kernel cannot branch on a block of values")
        return bool(data.flat[0])

    def check(self, condition: Any, message: Any = "") -> None:
        tl.device_assert(self._semantic.to_tensor(condition), message)


def _helper(name: str, *args: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HELPERS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, [*args], []), args[-1])


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        unpacks = isinstance(node.targets[0], ast.Tuple)
        node.value = _helper("unpacked" if unpacks else "assigned", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _helper("callee", node.func)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        method = "logical_and" if isinstance(node.op, ast.And) else "logical_or"
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.copy_location(ast.Lambda(nothing, x), x) for x in node.values)
        return _helper("joined", ast.Constant(method), *operands)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) > 1:
            pairs = zip(node.ops, itertools.pairwise([node.left, *node.comparators]), strict=True)
            links = [ast.copy_location(ast.Compare(a, [op], [b]), a) for op, (a, b) in pairs]
            return self.visit(ast.BoolOp(ast.And(), [*links]))
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot):
            node.left = _helper("plain", node.left)
            node.comparators = [_helper("plain", node.comparators[0])]
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        call = _helper("check", node.test, *filter(None, [node.msg]))
        return ast.copy_location(ast.Expr(call), node)

    def _branch(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _helper("truth", node.test)
        return node

    visit_If = visit_IfExp = visit_While = _branch


@functools.lru_cache(maxsize=1024)
def rewritten(source: str, filename: str, line: int) -> types.CodeType:
    """Code that defines the function in `source`, which starts after `line` of the file."""
    tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(source)))
    return compile(ast.increment_lineno(tree, line), filename, "exec")
