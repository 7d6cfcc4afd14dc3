"""The private PyTorch APIs for a thread's stacks of function modes and dispatch modes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import _get_current_function_mode
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode


def mode_counts() -> tuple[int, int]:
    """The numbers of function modes and of dispatch modes that are on."""
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


@contextlib.contextmanager
def without_modes_above(counts: tuple[int, int]) -> Iterator[None]:
    """Within the block, leave the modes that were entered since `mode_counts` gave `counts`."""
    with contextlib.ExitStack() as stack:
        for kind, top in enumerate((_get_current_function_mode, _get_current_dispatch_mode)):
            while mode_counts()[kind] > counts[kind]:
                mode: Any = top()
                mode.__exit__(None, None, None)
                stack.callback(mode.__enter__)
        yield


def flag_restorer() -> Callable[[], None]:
    """A function that, in a forked child, puts back PyTorch's flags for "a dispatch mode is on".

    They are process-wide, so a child inherits those of a thread that it does not have.
    """
    process, scope = os.getpid(), vars(_python_dispatch)
    flags = {name: on for name, on in scope.items() if name.startswith("_is_in_")}

    def restore() -> None:
        if os.getpid() != process:
            scope.update(flags)
            with TorchDispatchMode():  # leaving a mode passes the flags on to C++
                pass

    return restore
