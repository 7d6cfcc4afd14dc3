"""Every private PyTorch name that the harness uses."""

import contextlib

_NO_LIMIT = 1 << 20


def compiling_every_shape() -> contextlib.AbstractContextManager[object]:
    """Make torch.compile compile each shape separately, however many there are.

    Past its limit of recompilations, it would run a baseline eagerly, and that would be timed.
    """
    from torch._dynamo import config

    patch: contextlib.AbstractContextManager[object] = config.patch(
        recompile_limit=_NO_LIMIT,
        accumulated_recompile_limit=_NO_LIMIT,
        automatic_dynamic_shapes=False,
        suppress_errors=False,
    )
    return patch
