"""The refusals that no other choice of sizes or ranges would avoid."""

from ...errors import UnsupportedError


class StateError(UnsupportedError):
    """The code uses Python state in a way that an op cannot repeat, whatever the sizes are."""


class SideEffectError(StateError):
    """The code has a side effect, which a later call may no longer have."""
