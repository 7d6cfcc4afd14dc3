"""What a call from Python must have in common with the example, besides its layouts and constants.

A call may spell an argument differently from the example, such as a tuple for a list or 2 for 2.0,
unless export found that the code tells the two apart. The metadata then has a `Demand` for that
argument under "demands". Files from before that key have none.
"""

import dataclasses
import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import Error, GuardError, refusal
from ..support import spellings, trees
from . import internals, names

SUBCLASS = "any other class"
"""Among the classes that a container may have: the code does not look past its plain class."""
PACKED, AS_GIVEN = "packed", "as given"
"""Besides a number, a stride may be the extent of the dimension inside it, or the call's own."""


class Topic(enum.StrEnum):
    """What a `Demand` is about, and so what its `values` are."""

    CLASS = "class"  # the example's class, and then the others that will do
    FLOAT = "float"  # none, or the least and greatest magnitude of an int that will do instead
    NOT_NUMPY = "not numpy"  # the classes of NumPy's scalars that it must not have
    NO_WRAPPING = "no wrapping"  # a NumPy dtype, and the magnitude from which it may wrap around
    BY_POSITION = "by position"  # none: the argument must not be given by keyword
    GRADIENT_FLAG = "requires_grad"  # the example's flag
    LACKS = "lacks"  # an attribute that the tensor must not have
    NO_OFFSET = "no offset"  # none: the tensor must start its storage
    NO_VIEW = "no view"  # none: the tensor must be all of its storage, and have no base
    STRIDES = "strides"  # for each dimension from the innermost: its index, and its stride
    EMPTY_STRIDES = "empty strides"  # the same, for a tensor with no elements
    ALIGNED = "aligned"  # the number of bytes that its address must be a multiple of
    SAME = "same"  # the path of the argument that this one must be
    DISTINCT = "distinct"  # the paths of the arguments that it must not be
    NO_AUTOCAST = "no autocast"  # the dtype that autocast must not cast to; the path is empty


@dataclass(frozen=True)
class Demand:
    """A condition on the argument at `path`. The code at `site` depends on it."""

    topic: Topic
    path: trees.KeyPath
    site: str
    values: list[Any] = field(default_factory=list)

    def stored(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def unmet(self, given: Mapping[trees.KeyPath, Any]) -> str | None:
        """What the argument must be, if it is not. `given` has each part of a call by its path."""
        value = given[self.path]
        match self.topic:
            case Topic.CLASS if not self._has_class(value):
                wanted, got = self.values[0].partition("#")[0], type(value)
                return (
                    f"have the example's class {wanted.removeprefix('builtins:').replace(':', '.')}"
                    f" and not {got.__qualname__}"
                )
            case Topic.FLOAT if not isinstance(spellings.plain(value), float):
                if not self.values or not self.values[0] <= abs(int(value)) <= self.values[1]:
                    return f"be a float, such as {float(value)}"
            case Topic.NOT_NUMPY if f"numpy:{type(value).__name__}" in self.values:
                if (plain := spellings.plain(value)) is not value:
                    return f"be Python's {type(plain).__name__} and not NumPy's"
            case Topic.NO_WRAPPING if str(getattr(value, "dtype", "")) == self.values[0]:
                if abs(int(value)) >= self.values[1]:
                    return f"be Python's int and not a {self.values[0]}, which may wrap around"
            case Topic.GRADIENT_FLAG if value.requires_grad != self.values[0]:
                return f"have requires_grad={self.values[0]}, as in the example"
            case Topic.LACKS if hasattr(value, self.values[0]):
                return f"have no attribute .{self.values[0]}, as in the example"
            case Topic.NO_OFFSET | Topic.NO_VIEW if not lies_as_traced(value, self.topic):
                return "be no view of another tensor (pass a clone)"
            case Topic.STRIDES | Topic.EMPTY_STRIDES if self.topic is strides_topic(value):
                if wanted_strides := other_strides(value, self.values):
                    return f"have the strides {wanted_strides} and not {value.stride()}"
            case Topic.ALIGNED if value.data_ptr() % self.values[0]:
                return f"have an address that is a multiple of {self.values[0]} (pass a clone)"
            case Topic.NO_AUTOCAST if torch.is_autocast_enabled("cuda"):
                if str(torch.get_autocast_dtype("cuda")) in self.values:
                    return "be made outside torch.autocast, which an export does not follow"
            case Topic.SAME | Topic.DISTINCT:
                same = self.topic is Topic.SAME
                for other in self.values:
                    if (given[tuple(other)] is value) != same:
                        how = "the same object as" if same else "another object than"
                        return f"be {how} {trees.name_of(other)}, as in the example"
        return None

    def error(self, wanted: str) -> Error:
        subject = trees.name_of(self.path) or "the call"
        return refusal(
            f"{subject} must {wanted}, since {self.site} depends on that", kind=GuardError
        )

    def _has_class(self, value: object) -> bool:
        kind = type(spellings.plain(value))
        if any(names.is_name_of(name, kind) for name in self.values):
            return True
        return SUBCLASS in self.values and names.name_of(plain_class(value)) in self.values


def lies_as_traced(tensor: torch.Tensor, topic: Topic) -> bool:
    """Whether the tensor has the place in its storage that a trace takes it to have."""
    if tensor.storage_offset() or topic is Topic.NO_OFFSET:
        return not tensor.storage_offset()
    is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes
    return is_whole and internals.base_of(tensor) is tensor


def strides_topic(tensor: torch.Tensor) -> Topic:
    return Topic.STRIDES if tensor.numel() else Topic.EMPTY_STRIDES


def other_strides(tensor: torch.Tensor, rules: Sequence[Any]) -> tuple[int, ...] | None:
    """The strides that a trace takes the tensor to have, if it has others where no host looks.

    That is where a stride reaches no element. `rules` are the values of `Topic.STRIDES`.
    """
    if tensor.dim() != len(rules):  # the call is refused for that
        return None
    wanted, packed = [*tensor.stride()], 1
    for dim, rule in rules:
        wanted[dim] = {PACKED: packed, AS_GIVEN: wanted[dim]}.get(rule, rule)
        packed = wanted[dim] * tensor.shape[dim] if rule != 0 else packed
    free = (dim for dim, size in enumerate(tensor.shape) if size == 1 or not tensor.numel())
    return (*wanted,) if any(wanted[dim] != tensor.stride(dim) for dim in free) else None


def plain_class(container: object) -> type:
    """The class that stands for all containers of this one's kind."""
    return next(kind for kind in (list, tuple, dict, Mapping) if isinstance(container, kind))


def read(stored: Any, kinds: Mapping[trees.KeyPath, str]) -> list[Demand]:
    """The stored demands. Raises ValueError if they are damaged.

    `kinds` says for each path whether it leads to a "tensor", "scalar", "constant" or "container".
    """
    try:
        demands = [Demand(Topic(d["topic"]), (*d["path"],), d["site"], d["values"]) for d in stored]
        if all(_fits(demand, kinds) for demand in demands):
            return demands
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError("its demands on the arguments cannot be read")


def _fits(demand: Demand, kinds: Mapping[trees.KeyPath, str]) -> bool:
    kind, types = kinds[demand.path] if demand.path else "call", [*map(type, demand.values)]
    match demand.topic:
        case Topic.NO_AUTOCAST:
            return kind == "call"
        case Topic.CLASS:
            return {*types} == {str} and (kind == "container" or SUBCLASS not in demand.values)
        case Topic.NOT_NUMPY:
            return kind in ("scalar", "constant") and {*types} == {str}
        case Topic.NO_WRAPPING:
            return kind in ("scalar", "constant") and types == [str, int]
        case Topic.BY_POSITION:
            return len(demand.path) == 1
        case Topic.FLOAT:
            return kind == "scalar" and types in ([], [int, int])
        case Topic.NO_OFFSET | Topic.NO_VIEW:
            return kind == "tensor"
        case Topic.ALIGNED:
            return kind == "tensor" and types == [int] and demand.values[0] > 0
        case Topic.STRIDES | Topic.EMPTY_STRIDES:
            rules = dict(demand.values)
            known = all(type(rule) is int or rule in (PACKED, AS_GIVEN) for rule in rules.values())
            dims = sorted(dim for dim in rules if type(dim) is int)
            return kind == "tensor" and known and dims == [*range(len(demand.values))]
        case Topic.GRADIENT_FLAG | Topic.LACKS:
            return kind == "tensor" and types == [str if demand.topic is Topic.LACKS else bool]
        case _:
            return all(tuple(other) in kinds for other in demand.values)


def check(demands: Sequence[Demand], given: Mapping[trees.KeyPath, Any]) -> None:
    for demand in demands:
        if wanted := demand.unmet(given):
            raise demand.error(wanted)


def check_keywords(demands: Sequence[Demand], keywords: Collection[str]) -> None:
    for demand in demands:
        if demand.topic is Topic.BY_POSITION and demand.path[0] in keywords:
            raise demand.error("be given by position")
