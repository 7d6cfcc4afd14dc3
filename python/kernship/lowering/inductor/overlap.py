"""Lets each of lowering's kernels be launched while the one before it still runs.

This is programmatic dependent launch. A kernel first waits for its predecessor to finish, and then
lets its successor start, so that only the launches overlap, and no access to memory does.
"""

import ast
import dataclasses
import functools
from typing import Any

import torch
import triton

from ...frontends.triton.call import Constexpr, Role, TritonArgument, TritonCall
from . import kernels

_PROLOGUE = ast.parse("tl.extra.cuda.gdc_wait(); tl.extra.cuda.gdc_launch_dependents()").body
_OPTION = TritonArgument("launch_pdl", (), Role.CONSTANT, Constexpr(True))


def overlapping(call: TritonCall) -> TritonCall:
    """The launch with that prologue, if the target has it and the kernel does not wait itself."""
    if torch.cuda.get_device_capability() < (9, 0) or _OPTION in call.arguments:
        return call
    kernel = Constexpr(_waiting(call.kernel))
    return dataclasses.replace(call, kernel=kernel, arguments=(*call.arguments, _OPTION))


@functools.lru_cache(maxsize=4096)
def _waiting(original: Constexpr) -> Any:
    kernel = original.value
    function: Any = ast.parse(kernel.src).body[0]
    function.body[:0] = _PROLOGUE
    return triton.jit(
        kernels.define(ast.unparse(function) + "\n", function.name, kernel.fn.__globals__),
        do_not_specialize=kernel.do_not_specialize,
        do_not_specialize_on_alignment=kernel.do_not_specialize_on_alignment,
        debug=kernel.debug,
    )
