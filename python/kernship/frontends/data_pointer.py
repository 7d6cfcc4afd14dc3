"""What data_ptr() returns during capture: enough for alignment tests, and nothing that freezes."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from ..errors import refusal
from ..ir.events import Buffer
from ..symbolic.functions import Expr, equal, mod
from ..tracing.path import Path

_MAX_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Address:
    path: Path
    buffer: Buffer
    base: Expr | None  # the buffer's address modulo 256; with None it is required to be aligned
    offset: Expr
    # For a front end that passes it to a kernel: whose address it is, and the bytes added since.
    tensor: torch.Tensor | None = None
    shift: int | torch.SymInt = 0

    def __mod__(self, multiple: object) -> Any:
        if not isinstance(multiple, int) or multiple <= 0 or _MAX_ALIGNMENT % multiple:
            raise refusal(f"an address can be tested only for alignment up to {_MAX_ALIGNMENT}")
        if self.base is None:
            self.buffer.alignment = max(self.buffer.alignment, multiple)
        return self.path.number(mod(self.offset + (self.base or 0), multiple))

    def __and__(self, mask: object) -> Any:
        return self % (mask + 1 if isinstance(mask, int) else mask)

    def __add__(self, count: object) -> "Address":
        if not isinstance(count, int | torch.SymInt):
            self.refuse()
        return replace(self, offset=self.offset + self.path.expr(count), shift=self.shift + count)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Address):
            self.refuse()
        if self.buffer is not other.buffer and self.buffer.source and other.buffer.source:
            raise refusal("whether two inputs have one address is not known until they are passed")
        return self.buffer is other.buffer and self.path.decide(equal(self.offset, other.offset))

    def refuse(self, *_: object) -> NoReturn:
        raise refusal(
            "this uses a tensor's address as a number (as in a table of pointers), which would "
            "freeze it in the export; pass the tensors themselves, in a tuple if need be"
        )

    __index__ = __int__ = __float__ = __hash__ = __bool__ = __len__ = refuse
    __sub__ = __floordiv__ = __or__ = __lt__ = __gt__ = __le__ = __ge__ = refuse
