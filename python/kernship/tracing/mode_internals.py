"""The private PyTorch APIs for a thread's stacks of function modes and dispatch modes."""

import contextlib
from collections.abc import Iterator

import torch
from torch.overrides import _get_current_function_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode


def mode_counts() -> tuple[int, int]:
    """The numbers of function modes and of dispatch modes that are on."""
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


@contextlib.contextmanager
def without_modes_above(counts: tuple[int, int]) -> Iterator[None]:
    """Within the block, leave the modes that were entered since `mode_counts` gave `counts`."""
    with contextlib.ExitStack() as stack:
        for kind, top in enumerate((_get_current_function_mode, _get_current_dispatch_mode)):
            while mode_counts()[kind] > counts[kind]:
                mode = top()
                mode.__exit__(None, None, None)
                stack.callback(mode.__enter__)
        yield
