"""Handles what a real argument has and its fake lacks: gradients, attributes, storage offsets."""

import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, get_args

import torch

from ..errors import Site, refusal, user_site
from ..ir.events import Buffer, LayoutCall, LayoutEffect, View
from ..support import trees
from ..support.patching import Patches
from . import internals
from .identity import IdentityWatch, may_confuse_tuples
from .memory import Memory
from .state.errors import StateError
from .state.snapshot import Snapshot
from .state.watch import StateWatch

_TENSOR: Any = torch.Tensor
_CUTS = (torch.Tensor.detach, torch.detach, _TENSOR.data.__get__)
PLACES: Any = (torch.Tensor.storage_offset, torch.Tensor.untyped_storage)
PLACES += (_TENSOR._base.__get__, _TENSOR._is_view, _TENSOR.is_set_to)
# By name, the functions that take a storage offset, and that argument's position.
_STRIDED = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}
# These give a view or a copy, depending on the layout, or let the code choose between the two.
_VIEW_OR_COPY = {"contiguous", "is_contiguous", "reshape", "reshape_as", "flatten", "ravel"}
_UNGUARDED = {
    **{
        getattr(_TENSOR, n).__get__: n
        for n in ("grad", "grad_fn", "is_leaf", "retains_grad", "_version", "_cdata")
    },
    **{getattr(_TENSOR, n): n for n in ("is_inference", "is_pinned", "is_shared", "register_hook")},
}
_ASKS_DEVICE = (_TENSOR.device.__get__, _TENSOR.is_cuda.__get__, _TENSOR.is_cpu.__get__)
_ASKS_GRADIENT = (torch.Tensor.requires_grad_, _TENSOR.requires_grad.__set__)
REQUIRES_GRAD = _TENSOR.requires_grad.__get__


def _name_of(func: Any) -> str:
    """The name of a PyTorch function or method, or of an operator without its overload."""
    return str(getattr(func, "__name__", "")).partition(".")[0]


def _layout_effect(name: str, kwargs: Mapping[str, Any]) -> LayoutEffect | None:
    if name in _STRIDED:
        return LayoutEffect.ADDRESSES
    if name in _VIEW_OR_COPY:
        return LayoutEffect.COPY
    is_new = name == "clone" or name.endswith("_like") or kwargs.get("copy")
    has_format = kwargs.get("memory_format") not in (None, torch.preserve_format)
    return LayoutEffect.FORMAT if has_format and not is_new else None


def flag_set_by(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool | None:
    """The value to which a call sets requires_grad of its first argument, if it sets it."""
    if func not in _ASKS_GRADIENT:
        return None
    return bool((*args[1:], kwargs.get("requires_grad", True))[0])


def offset_given_to(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The storage offset in a call such as as_strided, or None. No argument comes after it."""
    position = _STRIDED.get(_name_of(func))
    return (*args[position:], kwargs.get("storage_offset"))[0] if position else None


def listed_classes(classes: Any) -> Iterator[type]:
    """The classes in the second argument of isinstance."""
    if isinstance(classes, type):
        yield classes
    else:
        for part in classes if isinstance(classes, tuple) else get_args(classes):
            yield from listed_classes(part)


class Objects:
    """Answers or refuses the user's questions about the real tensors behind the fake inputs.

    As it is, this class serves `ks.jit`, whose guards check the answers. An export has `Questions`,
    which leaves `_examples` empty and `_jitted` false.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # Real inputs by the id of their fakes. `memory` keeps the fakes alive, so ids stay valid.
        self._examples: dict[int, torch.Tensor] = {}
        self._jitted = self.on_gpu = False
        self._flagged: set[int] = set()
        self.asked_flags = self.enables_gradients = False
        # Of the tensors that are no arguments, by their indices among the `Constants`:
        self.flags_asked: set[int] = set()  # those whose requires_grad the code has read
        self.devices_asked: set[int] = set()  # those that it was told are on the call's GPU
        self.updated: set[int] = set()  # as in `Trace`
        self.returned: list[object] = []  # the objects in the result that outlive the call
        self.layout_calls: list[LayoutCall] = []  # see `Trace`
        self.layout_questions: set[tuple[View, Site]] = set()  # see `Trace`
        self.failed_views: list[tuple[View, Site]] = []  # see `Trace`
        self.strides_minded: set[Buffer] = set()  # see `Trace`
        self.data_views: list[View] = []  # see `Trace`
        self.absent: set[tuple[int, str]] = set()  # attributes that inputs were found to lack
        self.uses_default_dtype = False
        self.inference: list[bool] = []  # see `StateWatch`
        self._modes: dict[Buffer, bool | None] = {}  # the innermost of those where each was made
        self.result_mode: bool | None = None  # that of the new results
        self._on_host: set[Buffer] = set()  # in eager, these would be in the CPU's memory
        self._fakes: Sequence[torch.Tensor] = ()
        self._located: set[Buffer] = set()  # the code has read a storage offset in these
        self._identities: IdentityWatch | None = None
        self.compares_tuples: Site | None = None  # where it may tell equal ones apart

    def stand_for(self, fakes: Sequence[torch.Tensor], examples: Sequence[torch.Tensor]) -> None:
        """Register the real example behind each fake input."""
        self._examples = dict(zip(map(id, fakes), examples, strict=True))
        self._fakes, self._jitted = fakes, True
        self._flagged = {key for key, example in self._examples.items() if example.requires_grad}

    def class_of(self, fake: torch.Tensor) -> type:
        """The class of the real tensor that a fake stands for."""
        real = self._examples.get(id(fake))
        return torch.Tensor if real is None else type(real)

    def note_class_question(self, value: Any, classes: Any = None) -> None:
        """The code asks whether `value` is of these classes, or else what its class is."""
        if id(value) in map(id, self._fakes) and torch.nn.Buffer in listed_classes(classes):
            self.check_missing_attribute(value, internals.BUFFER_MARK)

    def asked_class(self, fake: torch.Tensor) -> type:
        """`class_of`, for code that asks for the class itself."""
        self.note_class_question(fake)
        return self.class_of(fake)

    def note_arguments(self, arguments: Sequence[Any]) -> None:
        """The function is about to be called with these."""

    def watch_identities(self, patches: Patches, state: StateWatch) -> None:
        """From now on, see what the user's code compares with `is`."""

        def compared(left: object, right: object, site: Site) -> None:
            if not self.compares_tuples and may_confuse_tuples(left, right, state.snapshot):
                self.compares_tuples = site

        self._identities = IdentityWatch(state, compared, bools=False)

    def on_code(self, code: types.CodeType) -> None:
        """One of the user's functions starts for the first time."""
        if self._identities:
            self._identities.add(code)

    def finish_identities(self, site: Site) -> None:
        if self._identities:
            self._identities.finish(site)

    def note_origin(
        self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any
    ) -> None:
        """Note if a call's result has the default dtype, and where and how eager makes it."""
        if not self._jitted:
            return
        if func in _ASKS_DEVICE and internals.is_real(args[0]):
            self._note_constant(args[0], self.devices_asked)
        name, leaves = _name_of(func), trees.leaves((args, kwargs))
        given = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.uses_default_dtype |= name == "result_type" or not (given or kwargs.get("dtype"))
        if func == _TENSOR.data.__get__:
            self.data_views.append(self._memory.view(result))
        for made in filter(torch.is_tensor, trees.leaves(result)):
            self._modes.setdefault(self._memory.view(made).buffer, [None, *self.inference][-1])
        place = "cuda" if name == "cuda" else kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], torch.device | str | int):
            place = args[1]
        if place is not None:
            on_host = str(place).startswith("cpu")
        elif given and not self._on_host:
            return
        else:
            on_host = all(self._memory.view(x).buffer in self._on_host for x in given)
        for made in filter(torch.is_tensor, trees.leaves(result)):
            (self._on_host.add if on_host else self._on_host.discard)(
                self._memory.view(made).buffer
            )

    def _note_constant(self, tensor: torch.Tensor, indices: set[int]) -> None:
        source = self._memory.view(tensor).buffer.source
        if source and not source.is_input:
            indices.add(source.index)

    def as_in_eager(self, result: Any) -> Any:
        """The user's own tensor where a call gives its fake, as `self.total.add_(1)` does."""
        return self._memory.original(result) if self._jitted else result

    def position_if_lasting(self, state: Snapshot, value: object) -> int | None:
        """Add an object of the result to `returned`, if it was there before the call."""
        value = self._memory.original(value)
        if id(value) not in state.objects:
            return None
        if id(value) not in map(id, self.returned):
            self.returned.append(value)
        return [*map(id, self.returned)].index(id(value))

    def check_results(self, result: Any, state: Snapshot, site: Site) -> None:
        """Refuse what the real tensors would have and an op's would lack."""
        results = [leaf for leaf in trees.leaves(result) if isinstance(leaf, internals.FakeTensor)]
        for extra in filter(None, map(internals.added_to, self._fakes)):
            raise refusal(f"this gives an argument {extra}", site, kind=StateError)
        if self.on_gpu and any(self._memory.view(x).buffer in self._on_host for x in results):
            raise refusal("this returns a tensor in the CPU's memory", site, kind=StateError)
        buffers = (self._memory.view(x).buffer for x in results)
        modes = {self._modes.get(buffer) for buffer in buffers if not buffer.source}
        if len(modes) > 1:
            message = "this makes only some of its results under torch.inference_mode"
            raise refusal(message, site, kind=StateError)
        self.result_mode = next(iter(modes), None)
        for read in state.identified_tensors():
            if id(read.value) in map(id, self._examples.values()):
                message = f"this may test whether an argument is {read.label}"
                raise refusal(message, site, kind=StateError)

    def requires_grad(self, tensor: torch.Tensor) -> bool:
        """Whether the real tensor requires gradients. A view inherits its base's flag."""
        self._note_constant(tensor, self.flags_asked)
        self.asked_flags |= self._memory.own(tensor) is tensor
        return self._is_flagged(tensor)

    def _is_flagged(self, tensor: Any) -> bool:
        if internals.is_real(tensor):
            with internals.unobserved():
                return bool(tensor.requires_grad)
        return id(tensor) in self._flagged

    def text_of(self, placeholder: Callable[[], str]) -> str:
        """What str() gives for a tensor. `placeholder` makes a text without the values."""
        self.refuse_text()

    def refuse_text(self) -> NoReturn:
        raise refusal("this turns a tensor into text", kind=StateError)

    def refuse_storage_address(self) -> NoReturn:
        raise refusal("this needs the address of a storage, which is not known until a call")

    def refuse_gradients(self) -> None:
        """The code turns gradients on, which matters if an input requires them."""
        self.asked_flags = self.enables_gradients = True
        if self._flagged:
            raise refusal("this needs the gradient of an argument", kind=StateError)

    def pass_on_flag(self, func: Any, args: tuple[Any, ...], result: Any) -> None:
        """Propagate requires_grad from a call's first argument to the results that view it."""
        if args and func not in _CUTS and self._is_flagged(args[0]):
            view = self._memory.view
            made = (leaf for leaf in trees.leaves(result) if isinstance(leaf, torch.Tensor))
            self._flagged.update(id(t) for t in made if view(t).buffer is view(args[0]).buffer)

    def note_layout_use(
        self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any, entries: int
    ) -> None:
        """A call has returned, and the journal now has so many `entries`."""
        name, tensor = _name_of(func), args[0] if args else kwargs.get("input")
        if not isinstance(tensor, torch.Tensor):
            return
        if name in ("stride", "contiguous"):
            self.strides_minded.add(self._memory.view(tensor).buffer)
        if effect := _layout_effect(name, kwargs):
            given = self._memory.view(tensor)
            made = self._memory.view(result) if torch.is_tensor(result) else given
            if made.dtype == given.dtype:
                call = LayoutCall(effect, given, made.buffer, user_site(), entries)
                self.layout_calls.append(call)

    def note_failure(self, func: Any, args: tuple[Any, ...]) -> None:
        if _name_of(func) in ("view", "view_as"):
            self.failed_views.append((self._memory.view(args[0]), user_site()))

    def note_layout_question(self, func: Any, args: tuple[Any, ...], by_user: bool) -> None:
        name = _name_of(func)
        # The first two come through PyTorch's Python code, whoever calls them.
        if name in ("dim_order", "sym_stride") or (by_user and name in ("stride", "is_contiguous")):
            self.layout_questions.add((self._memory.view(args[0]), user_site()))

    def copies_to_cpu(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """Whether eager would copy a tensor off the GPU here. A jitted function may not."""
        places = (*args[1:], kwargs.get("device")) if func is torch.Tensor.to else ()
        if func is not torch.Tensor.cpu and not any(
            isinstance(place, str | torch.device) and str(place) == "cpu" for place in places
        ):
            return False
        if self._jitted:
            raise refusal("this moves a tensor to the CPU, and an op has only the GPU's memory")
        view = self._memory.view(args[0])
        # Known scalars and the model's own tensors stay as they are, so that .item() can read them.
        return view.buffer.source.is_input if view.buffer.source else bool(view.buffer.sizes)

    def check_properties(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Refuse to read or set what a real tensor has besides its layout and its values."""
        if self._jitted and (fact := _UNGUARDED.get(func)):
            raise refusal(
                f"a jitted function cannot read .{fact}; pass it as an argument", kind=StateError
            )
        is_setter = _name_of(func) in ("__set__", "requires_grad_")
        matters = self._jitted or any(map(torch.is_tensor, args[1:]))
        if (
            is_setter
            and matters
            and func != _TENSOR.data.__set__
            and self._memory.view(args[0]).buffer.source
        ):
            raise refusal(
                "this sets a property of a tensor that outlives the call", kind=StateError
            )
        if self._jitted and (flag_set_by(func, args, kwargs) or kwargs.get("requires_grad")):
            raise refusal("this asks for a gradient, which an op cannot give", kind=StateError)

    def check_call(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Refuse to read an argument's place in its storage.

        A later call could give a different answer, and no guard could detect that.
        """
        offset = offset_given_to(func, args, kwargs)
        if func not in PLACES and offset is None:
            return
        buffer = self._memory.view(args[0] if args else kwargs["input"]).buffer
        if self._jitted and buffer.source:
            raise refusal(
                "this depends on where an argument lies in its storage, which a jitted function "
                "cannot see; slice the argument instead"
            )
        # An export takes each argument to start its storage. An offset that is counted from the
        # tensor's own is then right wherever the argument really lies.
        if offset is None:
            self._located.add(buffer)
        elif buffer.source and buffer not in self._located:
            raise refusal(
                "this offset is counted from the start of a storage, which an export cannot see; "
                "give it as x.storage_offset() plus a number, or slice the tensor"
            )

    def call_with_offsets(
        self, run: Callable[..., Any], func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        """`run(args, kwargs)` for a call by the user's code, which may count storage offsets."""
        return run(args, kwargs)

    def check_missing_attribute(self, tensor: torch.Tensor, name: str) -> None:
        """Refuse to read an attribute that the real input has and its fake lacks."""
        if id(tensor) in self._examples and hasattr(self._examples[id(tensor)], name):
            raise refusal(f"a jitted function cannot read .{name}; pass it as an argument")
        self.absent.update((i, name) for i, fake in enumerate(self._fakes) if fake is tensor)
