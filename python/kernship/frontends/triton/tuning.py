"""Stands in for an autotuner's choice of config, and keeps the winners of real tuning on disk."""

import contextlib
import contextvars
import hashlib
import json
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton

from ...errors import Error
from ...support import disk as paths
from ...support import log, settings
from ...symbolic.domain import Point
from . import internals
from .call import SYMBOLIC

# Upper ends of the ranges of a dynamic key that are tuned apart. The last range has no end, and is
# tuned at this size.
BUCKETS = (1, 16, 128, 1024, 4096)


@dataclass
class Pin:
    """Each tuner takes the first config that fits from `position` on, whatever was measured."""

    position: int
    most_configs: int = 0  # of any tuner that has been met


PIN = contextvars.ContextVar[Pin | None]("pin", default=None)


@contextlib.contextmanager
def pinned(position: int) -> Iterator[Pin]:
    token = PIN.set(pin := Pin(position))
    try:
        yield pin
    finally:
        PIN.reset(token)


def key_of(tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, object]:
    """What the tuner's own cache goes by: its key arguments, and the dtypes of all."""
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
    """Which of some configs is fastest for one kernel, key and bucket."""

    tuner: Any
    identity: str  # the same in every process
    point: Point  # where to run the user's code to find out
    key: dict[str, object]  # there
    configs: list[dict[str, Any]]  # there


class Winners:
    def __init__(self) -> None:
        self._answers: dict[tuple[str, int], int | None] = {}
        self._open: dict[tuple[str, int], Question] = {}
        self._visited: list[Point] = []
        # While set, an untuned kernel takes its first config, without compiling to see if it fits.
        self.guessing = False

    @staticmethod
    def _file(identity: str, arch: int) -> Path:
        digest = hashlib.sha256(f"{triton.__version__} {identity}".encode()).hexdigest()[:32]
        return settings.cache_dir() / "tuning" / f"sm_{arch}-{digest}.json"

    def position(self, question: Question, arch: int) -> int | None:
        """Of the winner among the question's configs; None if it has not been tuned."""
        key = (question.identity, arch)
        if key not in self._answers:
            try:
                found = json.loads(paths.read_bytes(self._file(*key)))["position"]
            except (Error, ValueError, KeyError, TypeError):
                found = None
            self._answers[key] = found if found in range(len(question.configs)) else None
        if self._answers[key] is None:
            self._open.setdefault(key, question)
        return self._answers[key]

    def forget_wishes(self) -> None:
        self._open, self._visited = {}, []

    def lacks(self, arch: int) -> bool:
        return any(wanted == arch for _, wanted in self._open)

    def next_point(self, arch: int) -> Point | None:
        """Sizes at which running the user's code would answer an open question."""
        for (_, wanted), question in self._open.items():
            if wanted == arch and question.point not in self._visited:
                self._visited.append(question.point)
                return question.point
        return None

    def observe(self, tuner: Any, key: dict[str, object], arch: int) -> None:
        """A tuner has just run on the GPU."""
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
                try:
                    paths.write_bytes(self._file(identity, arch), json.dumps(record).encode())
                except Error as error:
                    log.note(f"the result of tuning is not kept: {error}")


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
