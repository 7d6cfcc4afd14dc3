"""Finds the arrays of a launch that may overlap.

cuTile reorders loads and stores across arrays unless it is told that they may.
"""

from collections.abc import Sequence

from ..recorder import Recorder
from .arguments import Array


def labels(recorder: Recorder, arrays: Sequence[Array]) -> dict[int, int]:
    """For each array that shares its storage, the number of the first one on that storage."""
    storages = [recorder.storage(array.tensor) for array in arrays]
    return {i: storages.index(s) for i, s in enumerate(storages) if storages.count(s) > 1}
