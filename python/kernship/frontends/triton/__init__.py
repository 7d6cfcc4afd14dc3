"""The Triton front end."""

from collections.abc import Callable

import triton

from ...support.patching import Patches
from ..plugins import FrontEnd
from . import hooks


class _TritonFrontEnd(FrontEnd):
    def release(self) -> str:
        """Triton's version, which is not checked here.

        Installing kernship checks it, and PyTorch ships Triton under several distribution names.
        """
        return str(triton.__version__)

    def new_session(self) -> hooks.TritonSession:
        return hooks.TritonSession()

    def answer_queries(
        self, patches: Patches, arch: Callable[[], int], multiprocessors: Callable[[], int]
    ) -> None:
        hooks.answer_queries(patches, arch, multiprocessors)


FRONT_END = _TritonFrontEnd("Triton", "triton", "", "triton", ("triton",), hooks.watch)
