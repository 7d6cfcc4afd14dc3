"""Wraps the private PyTorch APIs that tracing uses, to keep them in one file."""

import contextlib
import functools
import gc
import inspect
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedFakeTensorException,
    UnsupportedOperatorException,
    in_kernel_invocation_manager,
)
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy import functions as sympy_functions
from torch.utils._sympy.value_ranges import ValueRanges

from ..errors import is_user_file, refusal
from ..runtime.internals import hint_of
from ..runtime.internals import set_lazy_bits as set_lazy_bits
from ..support import trees
from ..support.patching import Patches
from ..symbolic.functions import Expr, FAdd, FMul, FSub, real
from ..symbolic.numbers import SYMBOLIC

__all__ = ["SYMBOLIC", "FakeTensor"]

type Operator = Any  # an overload such as torch.ops.aten.add.Tensor

DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)
CANNOT_FAKE = (UnsupportedOperatorException, UnsupportedFakeTensorException)
_TESTS_FOR_FAKES = (
    (torch._subclasses.fake_tensor, "is_fake"),
    (torch._subclasses.fake_tensor, "maybe_get_fake_mode"),
    (torch._guards, "detect_fake_mode"),
)
# The methods of SymNode that record no guard. `wrap_int` makes a node of the other operand.
_REMEMBERED = (
    *("add", "sub", "mul", "int_floordiv", "mod", "sym_max", "sym_min", "wrap_int"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
)


# ShapeEnv's methods are typed as cache objects, which a type checker lets no subclass override.
_ShapeEnv: Any = ShapeEnv


class Environment(_ShapeEnv):
    """A ShapeEnv that forwards all questions about sizes, so PyTorch never specialises or assumes.

    `decide` returns an expression's value in this trace, and may record a guard. `known` returns
    the value if it is the same for all declared sizes, and None otherwise. `hint` returns the value
    in this trace without recording anything.
    """

    def __init__(
        self,
        path: object,
        decide: Callable[[Expr], Expr],
        known: Callable[[Expr], Expr | None],
        hint: Callable[[Expr], Expr],
    ) -> None:
        super().__init__(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.path, self._decide, self._known, self._hint = path, decide, known, hint

    def evaluate_expr(self, orig_expr: Expr, *_: Any, **__: Any) -> Expr:
        return self._decide(orig_expr)

    def guard_or_defer_runtime_assert(self, orig_expr: Expr, *_: Any, **__: Any) -> bool:
        return bool(self._decide(orig_expr))

    def _maybe_evaluate_static(self, expr: Expr, *, compute_hint: bool = False, **_: Any) -> Expr:
        return self._hint(expr) if compute_hint else self._known(expr)

    def size_hint(self, expr: Expr, **_: Any) -> Expr:
        return self._hint(expr)

    def bound_sympy(self, expr: Expr, *_: Any, **__: Any) -> Any:
        return ValueRanges.unknown_int()

    def replace(self, expr: Expr) -> Expr:
        return expr

    def _simplify_floor_div(self, expr: Expr) -> Expr:
        return expr

    def _constrain_range_for_size(self, *_: Any, **__: Any) -> None:
        pass

    def number(self, expr: Expr, hint: int | float) -> Any:
        """Wrap `expr` as a SymFloat or SymInt whose value in this trace is `hint`."""
        if isinstance(hint, float):
            return torch.SymFloat(SymNode(expr, self, float, hint))
        return hint if expr.is_Integer else torch.SymInt(SymNode(expr, self, int, hint))


def expr_of(number: Any) -> Expr:
    return number.node.expr


def environment_of(number: Any) -> Any:
    return number.node.shape_env


def path_of(number: Any) -> Any:
    """The `TracePath` of a symbolic number, or None if the number is not from one of our traces."""
    environment = getattr(number.node, "shape_env", None)
    return environment.path if isinstance(environment, Environment) else None


def keep_float_order(patches: Patches) -> None:
    """Stop sympy from regrouping float arithmetic, which would change its rounding.

    Also stop it from taking a float to equal itself, since `a != a` is a test for NaN.
    """

    def comparing(name: str) -> Any:
        original = getattr(SymNode, name)

        def method(self: Any, other: Any) -> Any:
            if self.pytype is float and self.expr == other.expr:
                self.guard_float("", 0)
            return original(self, other)

        return method

    def ordered(original: Any, function: Any, on_hints: Any) -> Any:
        def method(self: Any, other: Any) -> Any:
            if self.pytype is not float:
                return original(self, other)
            hint = on_hints(float(self.hint), float(other.hint))
            return SymNode(function(self.expr, other.expr), self.shape_env, float, hint)

        return method

    def wrap_float(self: Any, value: float) -> Any:
        return SymNode(real(value), self.shape_env, float, value, constant=value)

    patches.set(SymNode, "add", ordered(SymNode.add, FAdd, float.__add__))
    patches.set(SymNode, "sub", ordered(SymNode.sub, FSub, float.__sub__))
    patches.set(SymNode, "mul", ordered(SymNode.mul, FMul, float.__mul__))
    patches.set(SymNode, "wrap_float", wrap_float)
    for name in ("eq", "ne", "le", "ge"):
        patches.set(SymNode, name, comparing(name))


def remember_arithmetic(patches: Patches, environment: Environment) -> None:
    """Compute each sum, product or comparison of a trace's integers only once.

    Equal layers repeat them thousands of times, and PyTorch spends far longer on one than sympy.
    """

    def remembering(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        known: dict[object, Any] = {}

        def method(self: Any, other: Any) -> Any:
            if self.shape_env is not environment or self.pytype is not int:
                return original(self, other)
            if type(other) is int:
                key: object = other
            elif type(other) is SymNode and other.shape_env is environment and other.pytype is int:
                key = self._expr, other._expr
            else:
                return original(self, other)
            if (result := known.get(key)) is None:
                result = known[key] = original(self, other)
            return result

        return method

    for name in _REMEMBERED:
        patches.set(SymNode, name, remembering(getattr(SymNode, name)))


def fake_mode(environment: Environment) -> FakeTensorMode:
    mode = FakeTensorMode(shape_env=environment, allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators on fake tensors without the trace recording them."""
    with (
        torch._C.DisableTorchFunction(),
        torch.utils._python_dispatch._disable_current_modes(),
        enable_python_dispatcher(),
        mode,
    ):
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run operators on real tensors without the trace recording them."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


# Enough to read a fake tensor's layout unobserved, since that dispatches no operator.
without_function_modes = torch._C.DisableTorchFunction


class Layout(NamedTuple):
    """All that there is to know about a fake tensor but its storage. Numbers may be symbolic."""

    dtype: torch.dtype
    device: torch.device
    sizes: Sequence[Any]
    strides: Sequence[Any]
    offset: Any


def plain_layout(tensor: FakeTensor) -> Layout | None:
    """The tensor's layout, or None if it has further properties, such as a known value."""
    if tensor.constant is not None or tensor.requires_grad or tensor.layout != torch.strided:
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    sizes, strides = tensor.shape, tensor.stride()
    return Layout(tensor.dtype, tensor.fake_device, sizes, strides, tensor.storage_offset())


def fake_with(mode: FakeTensorMode, layout: Layout, base: FakeTensor | None) -> FakeTensor:
    """A fake tensor in the storage of `base`, or else in a new one. No operator is faked for it."""
    dtype, device, sizes, strides, offset = layout
    with torch._C.DisableTorchFunction(), in_kernel_invocation_manager(mode):
        if base is None:
            meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
        else:
            meta = torch.as_strided(base, sizes, strides, offset)
        return FakeTensor(mode, meta, device)


ATTENTION_SWITCHES: dict[str, Callable[[], bool]] = {  # whether each back end is enabled
    "cudnn": torch._C._get_cudnn_sdp_enabled,
    "flash": torch._C._get_flash_sdp_enabled,
    "efficient": torch._C._get_mem_efficient_sdp_enabled,
    "math": torch._C._get_math_sdp_enabled,
}


def unfused_attention(*args: Any, **kwargs: Any) -> Any:
    """`scaled_dot_product_attention` by its math back end, even if that is disabled."""
    return torch.ops.aten._scaled_dot_product_attention_math.default(*args, **kwargs)[0]


def layout_settings() -> tuple[object, ...]:
    """PyTorch's settings on which the dtype or the strides of an operator's result may depend."""
    return (
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
    )


def report_device(patches: Patches, device: torch.device) -> None:
    """Make fake tensors report `device` to the user's code, and their true device to other code.

    This needs a patch because FakeTensor implements `.device` itself.
    """
    actual = vars(FakeTensor)["device"].fget

    def seen(tensor: FakeTensor) -> Any:
        return device if is_user_file(sys._getframe(1).f_code.co_filename) else actual(tensor)

    patches.set(FakeTensor, "device", property(seen))


def report_missing(patches: Patches, report: Callable[[torch.Tensor, str], None]) -> None:
    """Call `report` whenever the user's code looks up an attribute that a fake tensor lacks."""

    def missing(tensor: FakeTensor, name: str) -> Any:
        if is_user_file(sys._getframe(1).f_code.co_filename):
            report(tensor, name)
        raise AttributeError(f"'Tensor' object has no attribute '{name}'")

    patches.set(FakeTensor, "__getattr__", missing)


BUFFER_MARK = "_is_buffer"  # the attribute that makes a tensor an instance of nn.Buffer


def report_class(patches: Patches, class_of: Callable[[torch.Tensor], type]) -> None:
    """Make a fake tensor's `__class__`, which isinstance reads too, the class of the real one.

    Its `__dict__` is not the real one's, so reading that is refused.
    """

    def seen_class(tensor: FakeTensor) -> type:
        asker = sys._getframe(1)
        if asker.f_code.co_name == "__instancecheck__":  # Parameter has one in Python
            asker = asker.f_back or asker
        return class_of(tensor) if is_user_file(asker.f_code.co_filename) else type(tensor)

    def seen_dict(tensor: FakeTensor) -> Any:
        if is_user_file(sys._getframe(1).f_code.co_filename):
            raise refusal("this reads the __dict__ of a tensor; pass the values as arguments")
        return own_dict.__get__(tensor)

    own_dict = vars(torch.Tensor)["__dict__"]
    members = {"__class__": property(seen_class), "__dict__": property(seen_dict, own_dict.__set__)}
    # These two can be set only through the class's dict. Setting an ordinary attribute before and
    # after that empties Python's cache of the class's attributes, also when the patches are undone.
    patches.set(FakeTensor, "_kernship_before", members)
    for name, member in members.items():
        patches.set(gc.get_referents(vars(FakeTensor))[0], name, member)
    patches.set(FakeTensor, "_kernship_after", members)


def hide_fakes(
    patches: Patches, mode: FakeTensorMode, admits: Callable[[], bool]
) -> dict[int, object]:
    """Let `admits` answer when the user's code asks PyTorch whether a tensor of `mode` is fake.

    Returns the replacements by the ids of the originals, for code that has imported one by name.
    """

    def hidden(value: Any) -> Any:
        is_ours = isinstance(value, FakeTensor) and value.fake_mode is mode
        return None if is_ours and not admits() else value

    def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        def test(*args: Any, **kwargs: Any) -> Any:
            if is_user_file(sys._getframe(1).f_code.co_filename):
                args, kwargs = trees.map_leaves((args, kwargs), hidden)
            return original(*args, **kwargs)

        return test

    replacements: dict[int, object] = {}
    for owner, name in _TESTS_FOR_FAKES:
        original = getattr(owner, name)
        replacements[id(original)] = replacement(original)
        patches.set(owner, name, replacements[id(original)])
    return replacements


def report_text(patches: Patches, report: Callable[[], None]) -> None:
    """Call `report` whenever the user's code prints or formats a fake tensor."""
    original = FakeTensor.__repr__

    def text(tensor: FakeTensor) -> str:
        if is_user_file(sys._getframe(1).f_code.co_filename):
            report()
        return str(original(tensor))

    patches.set(FakeTensor, "__repr__", text)


def report_hash(patches: Patches, report: Callable[[torch.Tensor], None]) -> None:
    """Call `report` whenever the user's code uses a fake tensor as a key, or puts it in a set."""

    def identity(tensor: FakeTensor) -> int:
        if is_user_file(sys._getframe(1).f_code.co_filename):
            report(tensor)
        return id(tensor)

    patches.set(FakeTensor, "__hash__", identity)


def report_storage_address(patches: Patches, report: Callable[[], None]) -> None:
    """Call `report` whenever the user's code asks for the address of a fake tensor's storage."""
    original = torch.UntypedStorage.data_ptr

    def address(storage: torch.UntypedStorage) -> int:
        if storage.device.type == "meta" and is_user_file(sys._getframe(1).f_code.co_filename):
            report()
        return int(original(storage))

    patches.set(torch.UntypedStorage, "data_ptr", address)


def quieten_fakes(patches: Patches) -> None:
    """Keep fake tensors from touching a GPU, and from logging the operators that fail on them.

    We retry such operators, or report the user's line.
    """
    patches.set_confined(sys.modules[FakeTensor.__module__], "init_gpu_context", lambda _: None)
    patches.set(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)


class OperatorHook(TorchDispatchMode):
    """Sends every dispatched operator to `handle`.

    Under inference mode, composite operators such as linear arrive before they are decomposed.
    """

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import all of torch._dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


def looks_channels_last(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """PyTorch's own judgement, in which the strides at sizes of 1 count."""
    return bool(torch._prims_common.are_strides_like_channels_last_or_false(sizes, strides))


def written_arguments(operator: Operator) -> list[str]:
    """The names of the arguments that an operator declares that it writes."""
    return [a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]


def storage_id(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata)


def is_real(value: object) -> bool:
    """Whether the value is a tensor, and no fake."""
    return issubclass(type(value), torch.Tensor) and not issubclass(type(value), FakeTensor)


def is_subclass_with_dispatch(tensor: torch.Tensor) -> bool:
    return class_has_dispatch(type(tensor))


def class_has_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def lazy_bits(tensor: torch.Tensor) -> tuple[bool, bool]:
    """Whether the tensor stands for the conjugate of its memory, and whether for the negative."""
    with torch._C.DisableTorchFunction():
        return tensor.is_conj(), tensor.is_neg()


def added_to(tensor: torch.Tensor) -> str | None:
    """What the traced code has given a fake tensor besides its values, in words for a message."""
    with unobserved():
        if tensor.requires_grad or "_is_param" in vars(tensor):
            return "requires_grad set, or the class Parameter"
    name = added_attribute(tensor)
    return name and f"the attribute .{name}"


def added_attribute(tensor: torch.Tensor) -> str | None:
    """The name of an attribute that the traced code has given a fake tensor."""
    pytorchs = re.compile(
        r"_?fake_|constant$|real_tensor|pytype|dispatch_keys|_debug|.*_(memo|capsule)"
    )
    return next((name for name in vars(tensor) if not pytorchs.match(name)), None)


def operand_names(operator: Operator) -> list[str]:
    """The arguments that are tensors, lists of tensors, or numbers of any type."""
    kinds = {a.name: str(a.type) for a in operator._schema.arguments}
    return [name for name, kind in kinds.items() if "Tensor" in kind or "number" in kind]


def returns_tensors(operator: Operator) -> bool:
    return any("Tensor" in str(result.type) for result in operator._schema.returns)


def is_overload(operator: object) -> bool:
    return isinstance(operator, torch._ops.OpOverload)


@functools.lru_cache(maxsize=4096)
def is_pure_aten(operator: object) -> bool:
    """Whether this is one of PyTorch's own operators, and changes none of its arguments."""
    overload: Operator = operator
    return is_overload(overload) and overload.namespace == "aten" and not is_mutating(overload)


def is_composite(operator: Operator) -> bool:
    return bool(operator._can_decompose())


@functools.cache
def has_autocast_rule(operator: Operator) -> bool:
    name = operator.name()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(name) and has_kernel(name, "AutocastCUDA")


def is_mutating(operator: Operator) -> bool:
    return bool(operator._schema.is_mutable)


def decompose(operator: Operator, args: Any, kwargs: Any) -> Any:
    with enable_python_dispatcher():
        return operator.decompose(*args, **kwargs)


def call_kernel(operator: Operator, args: Any, kwargs: Any) -> Any:
    """Run what a composite operator runs on a GPU, without going through function modes again."""
    if body := operator.py_kernels.get(torch._C.DispatchKey.CompositeImplicitAutograd):
        return body(*args, **kwargs)
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with enable_python_dispatcher():
        return torch.library.get_kernel(operator, "CUDA").call_boxed(keys, *args, **kwargs)


def decomposition(operator: Operator) -> Callable[..., Any] | None:
    found: Callable[..., Any] | None = torch._decomp.decomposition_table.get(operator)
    return found


def custom_body(operator: Operator) -> Callable[..., Any] | None:
    """The Python function behind a torch.library.custom_op or triton_op."""
    definition = None if operator.namespace == "prims" else OPDEFS.get(operator.name())
    bodies = definition._backend_fns if definition else {}
    return bodies.get("cuda") or bodies.get(None)


def named_arguments(operator: Operator, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by name, defaults included."""
    defaults = _defaults(operator)
    given = dict(zip(defaults, args, strict=False)) | kwargs
    return {name: given.get(name, default) for name, default in defaults.items()}


@functools.cache
def _defaults(operator: Operator) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


@functools.cache
def functional_twin(operator: Operator) -> tuple[Operator, list[str]] | None:
    """The functional form of an in-place or out= operator, and its written arguments' names."""
    schema = operator._schema
    targets = written_arguments(operator)
    wanted = [(a.name, str(a.type)) for a in schema.arguments if not a.is_out]
    name = schema.name.partition("::")[2].removesuffix("_")
    packet = getattr(torch.ops.aten, name, None) if operator.namespace == "aten" else None
    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        arguments = [(a.name, str(a.type)) for a in twin._schema.arguments]
        fits = arguments[: len(wanted)] == wanted and len(twin._schema.returns) == len(targets)
        optional = all(a.has_default_value() for a in twin._schema.arguments[len(wanted) :])
        if fits and optional and not twin._schema.is_mutable:
            return twin, targets
    return None


def pure_twin(operator: Operator) -> tuple[Operator, list[str]] | None:
    """For an operator that updates some arguments, the form that returns them after its results.

    Also returns the names of those arguments.
    """
    schema = operator._schema
    targets = written_arguments(operator)
    packet = getattr(torch.ops.aten, f"{schema.name.partition('::')[2]}_functional", None)
    if packet is None or operator.namespace != "aten" or any(a.is_out for a in schema.arguments):
        return None
    return packet.default, targets


def dim_kind(dim: object) -> str | None:
    """The name of a torch.export.Dim hint (AUTO, DYNAMIC or STATIC), or None for anything else."""
    return dim.type.name if isinstance(dim, torch.export.dynamic_shapes._DimHint) else None


def linear_form(dim: Any) -> tuple[Any, int, int]:
    """Returns (root, scale, shift) such that `dim` is root * scale + shift."""
    if not isinstance(dim, torch.export.dynamic_shapes._DerivedDim):
        return dim, 1, 0
    shift = int(dim.fn(sympy.Integer(0)))
    return dim.root, int(dim.fn(sympy.Integer(1))) - shift, shift


def uncompiled(model: Any) -> Any:
    """The module or function that was given to torch.compile, or else `model` itself."""
    if isinstance(model, torch._dynamo.OptimizedModule):
        return model._orig_mod
    return torch._dynamo.eval_frame.innermost_fn(model) if inspect.isfunction(model) else model


def float_function(name: str, number: Any) -> Any:
    """math's sqrt, log, log2 or exp of a symbolic float."""
    function = getattr(sympy_functions, f"OpaqueUnaryFn_{name}", None)
    expr = (function or sympy.Function(f"OpaqueUnaryFn_{name}", real=True))(expr_of(number))
    return environment_of(number).number(expr, getattr(math, name)(hint_of(number)))


def float_power(base: Any, exponent: float) -> Any:
    """`base ** exponent` for a symbolic float of either sign."""
    return base.__float_pow__(float(exponent))
