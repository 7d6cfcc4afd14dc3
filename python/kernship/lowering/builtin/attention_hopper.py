"""Offers attention without a mask to the library's Hopper kernel.

That kernel does not cover every case: scores beyond 10^7, or a row of -inf, give it NaN. So it
reports any result that is not finite, and the Triton kernel that follows it then does the work
again. Otherwise that kernel's programs return at once. Where the Hopper kernel cannot run at all,
because of alignment or emulation, a failure is reported in its place.
"""

import ctypes
import importlib
import math
from typing import Any

import torch
from torch import Tensor

from ... import _native, emulation
from ..primitives import launch
from .attention_kernels import kernship_attention_status
from .common import known

_LIBRARY_MODULE = "kernship.kernels.attention.hopper.attention"
_STATUS_PARAMETER = 4
# With less work than this, the two further launches cost more than the kernel saves.
_LEAST_PRODUCTS = {64: 2**32, 128: 2**31}  # by head size
_LEAST_QUERIES = {64: 384, 128: 128}


def _report_failure(emulated: _native.EmulatedLaunch) -> None:
    status = int.from_bytes(emulated.param(_STATUS_PARAMETER, 8), "little")
    ctypes.c_int32.from_address(status + 4).value = 1


emulation.register_stand_in("checked_attention", _report_failure)


def _at_least(count: Any, least: int) -> Any:
    """1 or 0, with no guard."""
    return torch.sym_min(count // least, 1)


def suits(q: Tensor, k: Tensor, v: Tensor, size: Any, value_size: Any) -> bool:
    """Whether the kernel takes such tensors, at least at some sizes."""
    return (
        q.dtype in (torch.float16, torch.bfloat16)
        and isinstance(size, int)
        and size in (64, 128)
        and known(size == value_size)
        and all(known(x.stride(3) == 1) and known(x.shape[0] == q.shape[0]) for x in (q, k, v))
    )


def worth_offering(q: Tensor, k: Tensor, size: int, causal: bool) -> Any:
    """1 for the calls that go to the Hopper kernel, and 0 for the others."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    factors = (torch.sym_min(count, 2**24) for count in (batch * heads * queries, keys))
    worth = _at_least(math.prod(factors), _LEAST_PRODUCTS[size] // (2 * size))
    worth = torch.sym_min(worth, _at_least(queries, _LEAST_QUERIES[size]))
    if causal:
        # The kernel's diagonal ends at the last key, and PyTorch's starts at the first.
        apart = torch.sym_max(queries - keys, keys - queries)
        worth = torch.sym_min(worth, 1 - torch.sym_min(apart, 1))
    return worth


def offer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    heads_first: bool,
    size: int,
    causal: bool,
    scale: float,
    when: Any,
) -> Tensor:
    """Launch the kernel if `when` is 1, and return the status that it leaves."""
    status = q.new_empty(2, dtype=torch.int32)
    launch(kernship_attention_status, (when,), status, FAILED=0, num_warps=1)
    tokens_first = (
        x.as_strided((x.shape[0], x.shape[2], x.shape[1], size), x.transpose(1, 2).stride())
        for x in (q, k, v)
    )
    blocks = when * torch.cuda.get_device_properties(0).multi_processor_count
    library = importlib.import_module(_LIBRARY_MODULE)
    case = library.checked_case(*tokens_first, out, heads_first, status, causal, scale, blocks)
    launch(kernship_attention_status, (when,), status, FAILED=1, num_warps=1, preferred=case)
    return status
