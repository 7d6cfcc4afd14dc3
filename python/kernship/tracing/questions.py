"""Answers what an export's code asks about its arguments, as the example would, and notes it.

`leeway` then finds out which of the answers matter. The code may not change what it can ask about,
since a call would not repeat that on the caller's tensors.
"""

import enum
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, cast

import torch

from ..errors import Site, is_user_file, refusal, user_site
from ..ir.events import Asked
from ..support import trees
from ..support.patching import Patches
from ..symbolic.numbers import PLAIN_CLASSES
from . import internals
from .identity import UNKNOWN, IdentityWatch
from .memory import Memory
from .objects import PLACES, Objects, flag_set_by, listed_classes, offset_given_to
from .respelling import NUMPY_CLASSES, Respelling, Stranger
from .signature import Signature, TensorSpec
from .state.snapshot import Snapshot
from .state.values import is_constant, same
from .state.watch import StateWatch

TEXT_MATTERS = (
    "what the code computes depends on the text of a tensor, whose values an export cannot see; "
    "use that text only to print or log it"
)
_IS_HELD = (
    "this tests whether the argument {} is a {} that the code holds, which a call of an "
    "export cannot check; pass a bool that says so"
)
_GRAD = vars(torch.Tensor.__base__)["grad"].__get__
_SHIFT = 2**20 + 1  # in elements; it is odd, so that a test of alignment fails
_CONTAINERS = (list, tuple, dict, Mapping)
_SCALARS = (int, float, str)


class Questions(Objects):
    """What an export has in place of `Objects`. It notes the questions in `asked`."""

    def __init__(
        self, memory: Memory, signature: Signature, respelling: Respelling, asked: Asked
    ) -> None:
        super().__init__(memory)
        self._signature, self._respelling, self._asked = signature, respelling, asked
        self._indices: dict[int, int] = {}  # of the fake inputs, by their ids
        # The tensors and containers among the arguments, with their paths, by their ids.
        self._parts: dict[int, tuple[trees.KeyPath, object]] = {}
        self._scalars: dict[trees.KeyPath, object] = {}  # among the arguments
        self._sought: dict[int, Site] = {}  # inputs that were compared with something unknown
        self._containers_compared: list[tuple[Any, object, Site]] = []  # arguments, and with what
        self._objection: tuple[str, Site] | None = None
        self._texts = 0

    def stand_for(self, fakes: Sequence[torch.Tensor], examples: Sequence[torch.Tensor]) -> None:
        self._fakes = fakes
        self._indices = {id(fake): index for index, fake in reversed([*enumerate(fakes)])}
        flipped = self._respelling.other_flags
        self._flagged = {
            key for key, i in self._indices.items() if examples[i].requires_grad != (i in flipped)
        }

    def watch_identities(self, patches: Patches, state: StateWatch) -> None:
        self._identities = IdentityWatch(state, self._compared, bools=True)
        internals.report_hash(patches, lambda fake: self._compared(fake, UNKNOWN, user_site()))

    def note_arguments(self, arguments: Sequence[Any]) -> None:
        if self._identities:
            parts = self._signature.parts(arguments)
            self._parts = {
                id(part): (path, part)
                for path, part in reversed(parts.items())
                if torch.is_tensor(part) or trees.children(part) is not None
            }
            self._scalars = {
                path: x for path, x in parts.items() if _plain_class(x) in NUMPY_CLASSES
            }

    def _note_numpy(self, value: object, classes: Any, site: Site) -> None:
        """If `value` is an argument, note which of NumPy's scalars would get another answer.

        The question is whether it is of these classes, or with None what it is exactly.
        """
        plain = _plain_class(value)
        paths = [path for path, scalar in self._scalars.items() if scalar is value]
        for kind in NUMPY_CLASSES.get(plain, ()):
            if classes is None or isinstance(kind(), classes) != isinstance(plain(), classes):
                self._asked.numbers |= plain is not str
                for path in paths:
                    self._asked.numpy_classes.setdefault((path, kind), site)

    def _compared(self, left: object, right: object, site: Site) -> None:
        self._asked.numbers |= type(right) is bool
        if left is right and type(left) is bool:
            self._note_numpy(left, None, site)
        indices = [self._indices[id(x)] for x in (left, right) if id(x) in self._indices]
        others = [x for x in (left, right) if id(x) not in self._indices]
        if id(left) in self._parts and id(right) in self._parts:
            pair = self._parts[id(left)][0], self._parts[id(right)][0]
            self._asked.pairs.setdefault(pair, site)
            return
        for part, other in ((left, right), (right, left)):
            if id(part) in self._parts and not torch.is_tensor(part):
                self._containers_compared.append((part, other, site))
        if all(x is UNKNOWN for x in others):
            self._asked.identity = self._asked.identity or site
            self._sought |= dict.fromkeys(indices, site)
        elif indices and internals.is_real(others[0]):
            self._objection = _IS_HELD.format(self._name(indices[0]), "tensor"), site
        elif all(any(issubclass(type(x), c) for x in others) for c in (enum.Enum, torch.SymInt)):
            self._asked.scalar_classes = site

    def _name(self, index: int) -> str:
        return self._signature.tensors[index].name

    def class_of(self, fake: torch.Tensor) -> type:
        if (index := self._indices.get(id(fake))) is None:
            return torch.Tensor
        return self._respelling.classes.get(index, type(self._signature.examples[index]))

    def note_class_question(self, value: object, classes: Any = None) -> None:
        super().note_class_question(value, classes)
        kind = type(value)
        if id(value) in self._indices:
            subclasses = _subclasses(classes, (torch.Tensor,))
            if classes is None or not all(map(internals.class_has_dispatch, subclasses)):
                self._asked.classes.setdefault(self._indices[id(value)], user_site())
        elif issubclass(kind, Stranger):
            if classes is None or _subclasses(classes, _CONTAINERS):
                Stranger.noticed()
        elif issubclass(kind, (*_SCALARS, *internals.SYMBOLIC)):
            self._note_numpy(value, classes, user_site())
            # A call turns NumPy's scalars into Python's, and takes no bool for a number.
            subclasses = _subclasses(classes, _SCALARS)
            if any(c.__module__ not in ("builtins", "numpy") for c in subclasses):
                self._asked.scalar_classes = user_site()

    def requires_grad(self, tensor: torch.Tensor) -> bool:
        source = self._memory.view(tensor).buffer.source
        if source and source.is_input:
            self._asked.flags.setdefault(source.index, user_site())
        return self._is_flagged(tensor)

    def check_properties(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().check_properties(func, args, kwargs)
        if func == _GRAD and self._may_have_gradient(args[0]):
            raise refusal("an export cannot read .grad; pass the gradient as an argument")
        if (flag := flag_set_by(func, args, kwargs)) is None:
            return
        if id(args[0]) not in self._indices and not internals.is_real(args[0]):
            (self._flagged.add if flag else self._flagged.discard)(id(args[0]))
        elif flag != self.requires_grad(args[0]):
            raise refusal(
                "this changes requires_grad of a tensor that outlives the call, which a call of "
                "the export would not do; use .detach() first"
            )

    def _may_have_gradient(self, tensor: torch.Tensor) -> bool:
        with internals.unobserved():
            return id(tensor) in self._indices or (
                internals.is_real(tensor) and tensor.grad is not None
            )

    def call_with_offsets(
        self, run: Callable[..., Any], func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        offset = offset_given_to(func, args, kwargs)
        if func not in PLACES and offset is None:
            return run(args, kwargs)
        source = self._memory.view(args[0] if args else kwargs["input"]).buffer.source
        shift = _SHIFT if source in self._respelling.shifted else 0
        if offset is None:
            is_offset = func is torch.Tensor.storage_offset
            if source:
                asked = self._asked.offsets if is_offset else self._asked.storages
                asked.setdefault(source, user_site())
            return run(args, kwargs) + shift if is_offset else run(args, kwargs)
        if "storage_offset" in kwargs:
            return run(args, {**kwargs, "storage_offset": offset - shift})
        return run((*args[:-1], offset - shift), kwargs)

    def check_missing_attribute(self, tensor: torch.Tensor, name: str) -> None:
        if (index := self._indices.get(id(tensor))) is None:
            return
        if hasattr(self._signature.examples[index], name):
            raise refusal(
                f"an export cannot read .{name} of {self._name(index)}; pass it as an argument"
            )
        self._asked.attributes.setdefault((index, name), user_site())

    def text_of(self, placeholder: Callable[[], str]) -> str:
        self._asked.text = self._asked.text or user_site()
        self._texts += 1
        text = self._respelling.text
        return _TensorText(placeholder() if text is None else text * self._texts)

    def check_results(self, result: Any, state: Snapshot, site: Site) -> None:
        if self._objection:
            raise refusal(*self._objection)
        for index, fake in enumerate(self._fakes):
            if attribute := internals.added_attribute(fake):
                raise refusal(
                    f"this gives {self._name(index)} the attribute .{attribute}, which a call of "
                    "the export would not do; return the value instead",
                    site,
                )
        if self._asked.identity:
            self._check_unknown_operands(state, self._asked.identity)
        self._check_containers(state)

    def _check_containers(self, state: Snapshot) -> None:
        """Refuse a test that could find a tuple, list or dict of a call among the code's own."""
        compared = self._containers_compared
        if unknown := self._asked.identity:
            # A container with tensors is left to `_check_unknown_operands`, which looks for those.
            parts = (
                p for _, p in self._parts.values() if not any(map(torch.is_tensor, trees.leaves(p)))
            )
            compared = [*compared, *((part, UNKNOWN, unknown) for part in parts)]
        for part, other, site in compared:
            held = (read.value for read in state.reads if not (read.library or read.argument))
            if other is not UNKNOWN:
                held = (x for x in [other] if id(x) in state.objects or is_constant(x))
            if any(_could_be(part, x) for value in held for x in _within(value)):
                name = trees.name_of(self._parts[id(part)][0])
                raise refusal(_IS_HELD.format(name, type(part).__name__), site)

    def _check_unknown_operands(self, state: Snapshot, site: Site) -> None:
        """Refuse a test of identity that could find an argument among the code's own tensors."""
        held = [read.value for read in state.objects.values() if internals.is_real(read.value)]
        for index, spec in enumerate(self._signature.tensors):
            example = self._signature.examples[index]
            with internals.unobserved():
                found = any(
                    x is example or (index in self._sought and _fits(x, spec)) for x in held
                )
            if found:
                raise refusal(_IS_HELD.format(spec.name, "tensor"), self._sought.get(index, site))


def _plain_class(value: object) -> type:
    return PLAIN_CLASSES.get(type(value), type(value))


def _within(value: object) -> Iterator[object]:
    """The value and the constants inside it, which a snapshot does not list separately."""
    yield value
    if type(value) in (tuple, list, set, frozenset, dict):
        constants = filter(is_constant, cast(Iterable[object], value))
        yield from (inner for item in constants for inner in _within(item))


def _could_be(argument: Any, held: Any) -> bool:
    """Whether a call could pass `held` for this part of the traced arguments."""
    if torch.is_tensor(argument):
        return issubclass(type(held), torch.Tensor)
    if (items := trees.children(argument)) is None:
        return not is_constant(argument) or same(argument, held)
    if not issubclass(type(held), tuple | list | dict):
        return False
    others = trees.children(held) or {}
    return items.keys() == others.keys() and all(_could_be(items[k], others[k]) for k in items)


def _fits(tensor: torch.Tensor, spec: TensorSpec) -> bool:
    """Whether a call could pass this tensor for this input."""
    sizes = zip(spec.sizes, tensor.shape, strict=False)
    alike = (tensor.dtype, tensor.dim()) == (spec.dtype, len(spec.sizes))
    return alike and all(wanted.free_symbols or wanted == size for wanted, size in sizes)


def _subclasses(classes: Any, bases: tuple[type, ...]) -> list[type]:
    """Those of the classes that are derived from one of `bases`."""
    return [
        c
        for c in listed_classes(classes)
        if issubclass(c, bases) and c not in (*bases, MutableMapping)
    ]


def _refusing(name: str) -> Callable[..., Any]:
    def method(text: str, *operands: Any) -> Any:
        if is_user_file(sys._getframe(1).f_code.co_filename):
            raise refusal(TEXT_MATTERS)
        return getattr(str, name)(text, *operands)

    return method


_TESTS = ("__eq__", "__ne__", "__hash__", "__contains__", "startswith", "endswith", "find", "count")
_TensorText: type[str] = type("tensor's text", (str,), {name: _refusing(name) for name in _TESTS})
