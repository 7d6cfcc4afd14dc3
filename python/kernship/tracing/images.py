"""Keeps the sizes of convolved images constant under `ks.jit`, until a call has other ones.

Most models only ever see one size of image. With symbols for it, every layer's sizes are quotients,
and generating code takes several times as long.
"""

import torch

from ..ir.events import Compute, Event
from .path import TracePath

_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten._convolution.default)


class ImageSizes:
    """What the captures of one jitted function have seen."""

    def __init__(self) -> None:
        self._first: dict[str, int | float] = {}  # by the name of an input's size
        self._vary = False

    def notice(self, event: Event, path: TracePath) -> None:
        """If `event` convolves in two or three dimensions, fix the sizes that those depend on."""
        if not (path.symbolic and isinstance(event, Compute) and event.operator in _CONVOLUTIONS):
            return
        sizes = event.views[0].sizes[2:]
        symbols = sorted({s for size in sizes for s in size.free_symbols}, key=str)
        for symbol in symbols if len(sizes) > 1 else ():
            name, value = path.domain.variables[symbol].name, path.point[symbol]
            self._vary |= self._first.setdefault(name, value) != value
            if not self._vary:
                path.pin(symbol)
