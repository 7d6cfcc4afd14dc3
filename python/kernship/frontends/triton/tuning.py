"""Stands in for an autotuner's choice of config."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import internals
from .request import SYMBOLIC

type Key = tuple[int, tuple[object, ...]]


@dataclass
class Winners:
    """What each tuner picked when the example ran on a GPU."""

    configs: dict[Key, Any] = field(default_factory=dict)
    wanted: bool = False  # whether a trace met a tuner with something to choose

    def position(self, key: Key, allowed: Sequence[Any]) -> int | None:
        """Where the tuner's own pick stands among the allowed configs."""
        self.wanted = True
        winner = self.configs.get(key)
        settings = [repr(config.all_kwargs()) for config in allowed]
        wanted = winner and repr(winner.all_kwargs())
        return settings.index(wanted) if wanted in settings else None


def key_of(
    tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any], plain: Callable[[Any], object]
) -> Key:
    """The tuner's own cache key, with `plain` giving the example's value of a symbolic size."""
    named = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
    values = [named[name] for name in tuner.keys if name in named]
    shown = [plain(v) if isinstance(v, SYMBOLIC) else v for v in values]
    key = [v if isinstance(v, numbers.Real) else type(v).__name__ for v in shown]
    return id(tuner), (*key, *(v.dtype for v in named.values() if isinstance(v, torch.Tensor)))


def run_config(tuner: Any, config: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Launch as the tuner does once it has chosen."""
    if config.pre_hook is not None:
        named = dict(zip(tuner.arg_names, args, strict=False))
        config.pre_hook({**named, **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def kernel_of(wrapper: Any) -> Any:
    while not isinstance(wrapper, internals.JITFunction):
        wrapper = wrapper.fn
    return wrapper
