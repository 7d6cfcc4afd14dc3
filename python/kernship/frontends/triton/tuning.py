"""Stands in for an autotuner's choice of config, and keeps the winners of real tuning on disk."""

import contextlib
import contextvars
import hashlib
import json
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton

from ...support import cache, log
from ...symbolic.domain import Point
from ...symbolic.numbers import SYMBOLIC
from . import internals

# An autotuner's key argument that is symbolic is split into ranges ("buckets") that are tuned
# separately. These are their upper ends. The last range has no end, and is tuned at the last size
# here.
BUCKETS = (1, 16, 128, 1024, 4096)


@dataclass
class Pin:
    """Overrides tuning: each autotuner takes the first config that fits from `position` on.

    Measured winners are ignored. Exporting once per position gives a model its tactics.
    """

    position: int
    most_configs: int = 0  # the largest number of configs of any tuner that has been met


PIN = contextvars.ContextVar[Pin | None]("pin", default=None)


@contextlib.contextmanager
def pinned(position: int) -> Iterator[Pin]:
    token = PIN.set(pin := Pin(position))
    try:
        yield pin
    finally:
        PIN.reset(token)


def key_of(tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, object]:
    """What the tuner's own cache goes by: its key arguments, and the dtypes of all tensors."""
    named = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
    plain = (numbers.Real, *SYMBOLIC)
    keyed = {name: named[name] for name in tuner.keys if name in named}
    key = {
        n: v if isinstance(v, plain) else repr(v)
        for n, v in keyed.items()
        if not isinstance(v, torch.Tensor)
    }
    return key | {
        f"{n}.dtype": str(v.dtype) for n, v in named.items() if isinstance(v, torch.Tensor)
    }


@dataclass(frozen=True)
class Question:
    """Asks which of an autotuner's configs is fastest for one kernel, key and bucket."""

    tuner: Any
    identity: str  # identifies the question, and is the same in every process
    point: Point  # the sizes at which to run the user's code to find out
    # The tuner's key, and each config's settings, evaluated at `point`.
    key: dict[str, object]
    configs: list[dict[str, Any]]


def _cache_key(identity: str, arch: int) -> str:
    digest = hashlib.sha256(f"{triton.__version__} {identity}".encode()).hexdigest()[:32]
    return f"sm_{arch}-{digest}"


def stored_position(key: str, configs: int) -> int | None:
    """The winner among `configs` configs that the cache holds. None if it is missing or damaged."""
    try:
        found = json.loads(cache.TUNING.load(key) or b"{}")["position"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return found if type(found) is int and 0 <= found < configs else None


class Winners:
    """The fastest config for each `Question` and architecture, backed by the disk cache.

    A question without an answer stays open until `observe` sees the real autotuner answer it.
    """

    def __init__(self) -> None:
        self._answers: dict[tuple[str, int], int | None] = {}
        self._open: dict[tuple[str, int], Question] = {}
        self._visited: list[Point] = []
        # While set, an untuned kernel takes its first config, without compiling to see if it fits.
        self.guessing = False

    def position(self, question: Question, arch: int) -> int | None:
        """The winner's index in `question.configs`, or None if it has not been tuned."""
        key = (question.identity, arch)
        if key not in self._answers:
            self._answers[key] = stored_position(_cache_key(*key), len(question.configs))
        if self._answers[key] is None:
            self._open.setdefault(key, question)
        return self._answers[key]

    def restart(self, guessing: bool) -> None:
        """Forget the open questions. The next traces ask again those that still matter."""
        self._open, self._visited, self.guessing = {}, [], guessing

    def lacks(self, arch: int) -> bool:
        """Whether any question is open for this architecture."""
        return any(wanted == arch for _, wanted in self._open)

    def next_point(self, arch: int) -> Point | None:
        """Sizes at which running the user's code would answer an open question."""
        for (_, wanted), question in self._open.items():
            if wanted == arch and question.point not in self._visited:
                self._visited.append(question.point)
                return question.point
        return None

    def observe(self, tuner: Any, key: dict[str, object], arch: int) -> None:
        """Save the choice of a tuner that has just run on the GPU, if it answers a question."""
        best = getattr(tuner, "best_config", None)
        for (identity, wanted), question in [*self._open.items()]:
            asked = (question.tuner, question.key, wanted) == (tuner, key, arch)
            if asked and best is not None and best.all_kwargs() in question.configs:
                position = self._answers[identity, arch] = question.configs.index(best.all_kwargs())
                del self._open[identity, arch]
                record = {
                    "kernel": kernel_of(tuner).__name__,
                    "position": position,
                    "config": str(best),
                }
                entry, name = json.dumps(record).encode(), _cache_key(identity, arch)
                cache.TUNING.store(name, entry, "the result of tuning", log.note)


def run_config(tuner: Any, config: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Launch as the tuner does once it has chosen."""
    if config.pre_hook is not None:
        named = dict(zip(tuner.arg_names, args, strict=False))
        config.pre_hook({**named, **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def kernel_of(wrapper: Any) -> Any:
    """The @triton.jit function inside any autotuner and heuristics wrappers."""
    while not isinstance(wrapper, internals.JITFunction):
        wrapper = wrapper.fn
    return wrapper
