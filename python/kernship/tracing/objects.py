"""Handles what a real argument has and its fake lacks: gradients, attributes, storage offsets."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import Site, refusal, user_site
from ..ir.events import Buffer
from ..support import trees
from .memory import Memory

_TENSOR: Any = torch.Tensor
_CUTS = (torch.Tensor.detach, torch.detach, _TENSOR.data.__get__)
_PLACES = (torch.Tensor.storage_offset, torch.Tensor.untyped_storage, _TENSOR._base.__get__)
# By name, the functions that take a storage offset, and that argument's position.
_STRIDED = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}
# These give a view or a copy, depending on the layout, or let the code choose between the two.
_VIEW_OR_COPY = {"contiguous", "is_contiguous", "reshape", "reshape_as", "flatten", "ravel"}
REQUIRES_GRAD = _TENSOR.requires_grad.__get__


def _name_of(func: Any) -> str:
    """The name of a PyTorch function or method, or of an operator without its overload."""
    return str(getattr(func, "__name__", "")).partition(".")[0]


class Objects:
    """Answers or refuses the user's questions about the real tensors behind the fake inputs.

    Only `ks.jit` registers its inputs, through `stand_for`. An export's inputs are treated as plain
    tensors, with no gradients or extra attributes.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # Real inputs by the id of their fakes. `memory` keeps the fakes alive, so ids stay valid.
        self._examples: dict[int, torch.Tensor] = {}
        self._flagged: set[int] = set()
        self.asked_flags = False
        self.layout_uses: list[tuple[Buffer, Buffer | None]] = []  # see `Trace`
        self.layout_questions: set[tuple[Buffer, Site]] = set()  # see `Trace`
        self.strides_minded: set[Buffer] = set()  # see `Trace`
        self._located: set[Buffer] = set()  # the code has read a storage offset in these

    def stand_for(self, fakes: Sequence[torch.Tensor], examples: Sequence[torch.Tensor]) -> None:
        """Register the real example behind each fake input."""
        self._examples = dict(zip(map(id, fakes), examples, strict=True))
        self._flagged = {key for key, example in self._examples.items() if example.requires_grad}

    def requires_grad(self, tensor: torch.Tensor) -> bool:
        """Gradients are off, so this is true only for inputs that require them and their views."""
        self.asked_flags = True
        return id(tensor) in self._flagged

    def pass_on_flag(self, func: Any, args: tuple[Any, ...], result: Any) -> None:
        """Propagate requires_grad from a call's first argument to the results that view it."""
        if args and id(args[0]) in self._flagged and func not in _CUTS:
            view = self._memory.view
            made = (leaf for leaf in trees.leaves(result) if isinstance(leaf, torch.Tensor))
            self._flagged.update(id(t) for t in made if view(t).buffer is view(args[0]).buffer)

    def note_layout_use(self, func: Any, args: tuple[Any, ...], result: Any) -> None:
        name = _name_of(func)
        if name in ("stride", "contiguous") and isinstance(args[0], torch.Tensor):
            self.strides_minded.add(self._memory.view(args[0]).buffer)
        if args and (name in _VIEW_OR_COPY or name in _STRIDED) and torch.is_tensor(args[0]):
            buffer = self._memory.view(args[0]).buffer
            if buffer.source and buffer.source.is_input:
                made = self._memory.view(result).buffer if torch.is_tensor(result) else buffer
                self.layout_uses.append((buffer, None if name in _STRIDED else made))

    def note_layout_question(self, func: Any, args: tuple[Any, ...]) -> None:
        if _name_of(func) in ("stride", "is_contiguous", "dim_order"):
            buffer = self._memory.view(args[0]).buffer
            if not buffer.source or buffer.source.is_input:
                self.layout_questions.add((buffer, user_site()))

    def copies_to_cpu(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """Whether eager would copy a tensor off the GPU here. A jitted function may not."""
        places = (*args[1:], kwargs.get("device")) if func is torch.Tensor.to else ()
        if func is not torch.Tensor.cpu and not any(
            isinstance(place, str | torch.device) and str(place) == "cpu" for place in places
        ):
            return False
        if self._examples:
            raise refusal("this moves a tensor to the CPU, and an op has only the GPU's memory")
        view = self._memory.view(args[0])
        # Known scalars and the model's own tensors stay as they are, so that .item() can read them.
        return view.buffer.source.is_input if view.buffer.source else bool(view.buffer.sizes)

    def check_call(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Refuse to read .grad or an argument's place in its storage.

        A later call could give a different answer, and no guard could detect that.
        """
        if self._examples and func == _TENSOR.grad.__get__:
            raise refusal("a jitted function cannot read .grad; pass the gradient as an argument")
        position = _STRIDED.get(_name_of(func))
        offset = (*args[position:], kwargs.get("storage_offset"))[0] if position else None
        if func not in _PLACES and offset is None:
            return
        buffer = self._memory.view(args[0] if args else kwargs["input"]).buffer
        if self._examples and buffer.source:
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

    def check_missing_attribute(self, tensor: torch.Tensor, name: str) -> None:
        """Refuse to read an attribute that the real input has and its fake lacks."""
        if id(tensor) in self._examples and hasattr(self._examples[id(tensor)], name):
            raise refusal(f"a jitted function cannot read .{name}; pass it as an argument")
