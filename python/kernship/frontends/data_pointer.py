"""The stand-in that `Tensor.data_ptr()` returns during capture."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from ..errors import refusal
from ..ir.events import Buffer
from ..ir.launches import MAX_ALIGNMENT
from ..symbolic.functions import Expr, equal, mod
from .recorder import Recorder


@dataclass(frozen=True, eq=False)
class DataPointer:
    """A tensor's address, which is not known until the op runs.

    The traced code may test its alignment, add an offset to it, and compare it with another for
    equality. Any other use as a number is refused, since that would freeze one address in the op.
    """

    recorder: Recorder
    buffer: Buffer
    # The buffer's address modulo 256. With None, each alignment that the code tests for becomes a
    # requirement on the buffer.
    base: Expr | None
    offset: Expr
    # For a front end that passes the address to a kernel: the tensor that it came from, and the
    # bytes that have been added to it since.
    tensor: torch.Tensor | None = None
    shift: int | torch.SymInt = 0

    def __mod__(self, multiple: object) -> Any:
        if not isinstance(multiple, int) or multiple <= 0 or MAX_ALIGNMENT % multiple:
            raise refusal(f"an address can be tested only for alignment up to {MAX_ALIGNMENT}")
        if self.base is None:
            self.buffer.alignment = max(self.buffer.alignment, multiple)
        return self.recorder.number(mod(self.offset + (self.base or 0), multiple))

    def __and__(self, mask: object) -> Any:
        return self % (mask + 1 if isinstance(mask, int) else mask)

    def __add__(self, count: object) -> "DataPointer":
        if not isinstance(count, int | torch.SymInt):
            self.refuse()
        return replace(
            self, offset=self.offset + self.recorder.expr(count), shift=self.shift + count
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DataPointer):
            self.refuse()
        if self.buffer is not other.buffer and self.buffer.source and other.buffer.source:
            raise refusal("whether two inputs have one address is not known until they are passed")
        return self.buffer is other.buffer and self.recorder.decide(
            equal(self.offset, other.offset)
        )

    def refuse(self, *_: object) -> NoReturn:
        raise refusal(
            "this uses a tensor's address as a number (as in a table of pointers), which would "
            "freeze it in the export; pass the tensors themselves, in a tuple if need be"
        )

    __index__ = __int__ = __float__ = __hash__ = __bool__ = __len__ = refuse
    __sub__ = __floordiv__ = __or__ = __lt__ = __gt__ = __le__ = __ge__ = refuse
