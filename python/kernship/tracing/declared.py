"""Reads the user's `dynamic_shapes`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import ArgumentError, refusal
from ..support import spellings, trees

_MAX_STRIDE = 2**40


@dataclass(frozen=True)
class DeclaredSizes:
    """The `SizeRule` of an export: sizes vary as `dynamic_shapes` says, on every path."""

    dynamic_shapes: Any
    default_max: int | None = None

    one_path = False
    floats_vary = True
    exact_strides = ()
    images = None

    def declarations(
        self, function: Callable[..., Any], arguments: Mapping[str, Any], fixed: Collection[str]
    ) -> dict[str, Any]:
        declared = self.dynamic_shapes
        if hasattr(declared, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
            declared = declared.dynamic_shapes(function, tuple(arguments.values()))
        return _declarations(arguments, declared)

    def max_stride(self, example: int) -> int:
        return _MAX_STRIDE


def _declarations(arguments: Mapping[str, Any], dynamic_shapes: Any) -> dict[str, Any]:
    """The entry of `dynamic_shapes` for each leaf of the nested arguments, by the leaf's name."""
    found: dict[str, Any] = {}
    entries: dict[trees.KeyPath, Any] = {(): _spread(arguments, dynamic_shapes)}
    for path, value in trees.walk(arguments):
        entry = spellings.plain(entries.get(path))
        items, name = trees.children(value), trees.name_of(path)
        if entry is None or entry is False:
            continue
        if items is None:
            found[name] = entry
            continue
        if entry is True:
            entry = dict.fromkeys(items, True)
        elif isinstance(entry, tuple | list) and len(entry) == len(items):
            entry = dict(zip(items, entry, strict=True))
        if not isinstance(entry, Mapping) or not set(entry) <= set(items):
            raise refusal(
                f"dynamic_shapes must have one entry for each of {[*items]}"
                f"{f' in {name}' if name else ''}, got {entry!r}",
                kind=ArgumentError,
            )
        entries |= {(*path, key): item for key, item in entry.items()}
    return found


def _spread(arguments: Mapping[str, Any], dynamic_shapes: Any) -> Any:
    """Give each item of *args its own entry in `dynamic_shapes`.

    torch.export describes *args with one tuple, under the parameter's name or at its position. Here
    the items are separate arguments, named args0, args1 and so on.
    """
    if isinstance(dynamic_shapes, Mapping):
        spread: dict[str, Any] = {}
        for name, entry in dynamic_shapes.items():
            rest = (
                name not in arguments
                and f"{name}0" in arguments
                and isinstance(entry, tuple | list)
            )
            spread |= (
                {f"{name}{i}": item for i, item in enumerate(entry)} if rest else {name: entry}
            )
        return spread
    if isinstance(dynamic_shapes, tuple | list) and 0 < len(dynamic_shapes) < len(arguments):
        *first, last = dynamic_shapes
        if isinstance(last, tuple) and [*arguments][len(first)].endswith("0"):
            return [*first, *last]
    return dynamic_shapes
