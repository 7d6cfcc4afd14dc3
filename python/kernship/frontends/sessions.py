"""What a front end keeps across all the traces of one capture, such as its tuner's results."""

import contextlib
from contextlib import AbstractContextManager

from ..symbolic.domain import Point


class Session:
    """A front end's state for one capture. The default keeps nothing and never autotunes.

    A language with an autotuner overrides these methods. A capture first traces, then runs the
    user's code on the GPU at the sizes that `next_point` gives, and then traces again with the
    configs that the tuner has chosen.
    """

    def opened(self) -> AbstractContextManager[object]:
        """A context that is entered before the front end's first trace and lasts the capture."""
        return contextlib.nullcontext()

    def restart(self, guessing: bool) -> None:
        """Called before each round of traces.

        With `guessing`, a kernel that was not tuned may take any config, even one that does not
        compile: the traces will be made again if `is_untuned` then says so.
        """

    def is_untuned(self, arch: int) -> bool:
        """Whether this round has met a kernel that was not tuned for the architecture."""
        return False

    def next_point(self, arch: int) -> Point | None:
        """Sizes at which to run the user's code for tuning, or None when no more are needed."""
        return None

    def tuning(self, arch: int) -> AbstractContextManager[object]:
        """A context that surrounds each run of the user's code at sizes from `next_point`."""
        return contextlib.nullcontext()
