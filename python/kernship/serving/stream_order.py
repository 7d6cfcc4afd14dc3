"""Keeps calls that update one state in order on the GPU, whatever their streams."""

import torch

from ..runtime import internals


class StreamOrder:
    """Its user holds a lock from `follow` until the call is enqueued."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._handle: tuple[int, int] | None = None  # its device and its address

    def follow(self, state: torch.Tensor) -> None:
        """Make the current stream of the state's device wait for the previous call's."""
        index = state.get_device()
        if index < 0 or (handle := (index, internals.raw_stream(index))) == self._handle:
            return
        # A capture cannot wait for work outside it, and its replays are its owner's to order.
        if torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream(index)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        self._stream, self._handle = stream, handle
