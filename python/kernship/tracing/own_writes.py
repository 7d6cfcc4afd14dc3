"""Stops a run on copies before it changes a real tensor or generator.

Copies are made of what a trace has written. A run that takes another path may write more.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ..frontends import substitutes
from ..support import trees
from . import internals


class RealWriteError(Exception):
    """The run was about to change a real tensor or generator."""


class OwnWrites(internals.OperatorHook):
    """Within this mode, operators may write only `copies`, and the tensors that they have made."""

    def __init__(self, copies: Iterable[torch.Tensor]) -> None:
        super().__init__(self._operate)
        self._own = _storages([*copies])
        self._stopped = False

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        if self._stopped:  # the code may have caught the error
            raise RealWriteError

    def _operate(self, operator: Any, args: Any, kwargs: Any) -> Any:
        named = internals.named_arguments(operator, args, kwargs)
        written = internals.written_arguments(operator)
        if named.get("training"):  # batch norm does not declare these
            written += named.keys() & {"running_mean", "running_var"}
        if named.get("generator") or not _storages([named[name] for name in written]) <= self._own:
            self._stopped = True
            raise RealWriteError
        given = set() if operator is torch.ops.aten.lift_fresh.default else _storages(named)
        result = operator(*args, **kwargs)
        self._own |= _storages(result) - given
        return result


def _storages(tree: Any) -> set[int]:
    tensors = filter(torch.is_tensor, map(substitutes.of, trees.leaves(tree)))
    return {*map(internals.storage_id, tensors)}
