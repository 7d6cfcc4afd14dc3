"""PyTorch's back ends for attention on a GPU, and the layout that each gives its result.

| Back end | Takes | The result |
|---|---|---|
| math | Anything | Is contiguous |
| efficient | Four dimensions, 16 or 32 bits | Has tokens before heads |
| cudnn | Four dimensions, 16 bits | Follows the query |
| flash | The same, with no mask | Follows the query, or has heads padded to a multiple of 8 |

Each has further limits, which vary with the GPU, the sizes and the release. So any that is enabled
and takes the call by this table may be eager's choice. See `attention_probes`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from ..ir.events import Compute, Event, Trace, View
from ..symbolic.functions import ONE, TRUE, Expr, at_most, divisible, equal
from . import internals, seeded
from .internals import Operator
from .memory import Memory

aten = torch.ops.aten

type Strides = tuple[int, ...]
type Evaluate = Callable[[Sequence[Expr]], tuple[int, ...]]  # gives the values in one call

OPERATORS = (aten.scaled_dot_product_attention.default, seeded.attention)
_PLAIN, _TOKENS_FIRST = (0, 1, 2, 3), (0, 2, 1, 3)
_FLASH_ALIGNMENT = 8
_EFFICIENT_MAY_GROUP = torch.__version__ >= "2.12"  # until then, keys need the query's heads


def _may_take(dtype: torch.dtype, ranks: Sequence[int], has_mask: bool) -> list[str]:
    """The back ends that may take such a call if they are enabled."""
    if {*ranks} != {4} or dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return ["math"]
    if dtype == torch.float32:
        return ["efficient", "math"]
    return ["cudnn", *([] if has_mask else ["flash"]), "efficient", "math"]


def _described(tensors: Sequence[Any]) -> tuple[torch.dtype, list[int], bool]:
    """The arguments of `_may_take`, for a query, a key, a value and perhaps a mask."""
    ranks = [len(x.sizes) if isinstance(x, View) else x.dim() for x in tensors[:3]]
    return tensors[0].dtype, ranks, len(tensors) > 3


def _operands[T](operator: Operator, tensors: Sequence[T]) -> Sequence[T]:
    return tensors[1:] if operator is seeded.attention else tensors  # without the seed


def back_ends(operator: Operator, tensors: Sequence[Any]) -> tuple[str, ...]:
    """Those from which eager would now choose, for a call with these tensors or their views."""
    if operator not in OPERATORS:
        return ()
    able = _may_take(*_described(_operands(operator, tensors)))
    return tuple(name for name in able if internals.ATTENTION_SWITCHES[name]())


def skips_hidden_keys(dtype: torch.dtype, rank: int, grouped: bool) -> bool:
    """Whether eager has a fused kernel for such a call, which reads no key that `is_causal` hides.

    Its math back end adds a mask instead, which lets a NaN in such a key spread.
    """
    is_fused = _may_take(dtype, [rank], has_mask=False) != ["math"]
    return is_fused and not (grouped and dtype == torch.float32)


def is_call(event: Event) -> bool:
    return isinstance(event, Compute) and event.operator in OPERATORS


def settings_of(trace: Trace) -> list[Callable[[], bool]]:
    """The switches of the back ends that might take any of the trace's calls."""
    calls = (e for e in trace.events if isinstance(e, Compute) and is_call(e))
    able = (_may_take(*_described(_operands(e.operator, e.views))) for e in calls)
    return [internals.ATTENTION_SWITCHES[name] for name in sorted({*itertools.chain(*able)})]


def shape_function(operator: Operator, args: Any, kwargs: Any) -> Any:
    """What to run on fake tensors. They are on the CPU, which lacks most of the back ends."""
    if operator is not OPERATORS[0] or internals.ATTENTION_SWITCHES["math"]():
        return operator
    tensors = _tensors(internals.named_arguments(operator, args, kwargs))
    is_valid = len({x.dtype for x in tensors[:3]}) == 1 and back_ends(operator, tensors)
    return internals.unfused_attention if is_valid else operator


def _tensors(named: dict[str, Any]) -> list[torch.Tensor]:
    return [*filter(torch.is_tensor, named.values())]


def likely_order(memory: Memory, operator: Operator, named: dict[str, Any]) -> Sequence[int] | None:
    """The order of dimensions that a trace gives the result: that of PyTorch's usual choice."""
    query, enabled = named["query"], back_ends(operator, _tensors(named))
    ranks = {named[name].dim() for name in ("query", "key", "value")}
    is_grouped = named.get("enable_gqa") or named.get("grouped")
    if ranks != {4} or not enabled:
        return None
    if enabled[0] in ("cudnn", "flash"):
        orders = ((*outer, 3) for outer in itertools.permutations(range(3)))
        return next((order for order in orders if memory.lies_in(query, order)), None)
    if enabled[0] == "math" or (is_grouped and "math" in enabled):
        return _PLAIN
    return _TOKENS_FIRST


def cases(call: Compute) -> Iterator[tuple[Expr, Expr]]:
    """Pairs of conditions on sizes, between which `layouts` or the views of a result may differ."""
    query, key, *_ = _operands(call.operator, call.views)
    *outer, width = result_of(call).sizes
    yield from ((equal(size, ONE), at_most(2, size)) for size in outer)
    same_heads = equal(query.sizes[1], key.sizes[1])
    yield same_heads, sympy.Not(same_heads)
    # A width of 1 has no case of its own, as 2 shows all that it would.
    wide = at_most(1 if width == 1 else 2, width)
    aligned = divisible(width, _FLASH_ALIGNMENT) if "flash" in call.back_ends else TRUE
    yield aligned & wide, sympy.Not(aligned) & wide


def result_of(call: Compute) -> View:
    assert call.results[0] is not None
    return call.results[0]


def layouts(call: Compute, evaluate: Evaluate) -> list[Strides]:
    """The strides that eager may give the result of a call with four dimensions."""
    query, key, *_ = _operands(call.operator, call.views)
    sizes, given = evaluate(result_of(call).sizes), evaluate(query.strides)
    found = [_dense(_PLAIN, sizes)] if "math" in call.back_ends else []
    same_heads = evaluate(query.sizes)[1] == evaluate(key.sizes)[1]
    if "efficient" in call.back_ends and (same_heads or _EFFICIENT_MAY_GROUP):
        found.append(_dense(_TOKENS_FIRST, sizes))
    if (given[3] == 1 or evaluate(query.sizes)[3] == 1) and {"cudnn", "flash"} & {*call.back_ends}:
        if spare := -sizes[3] % _FLASH_ALIGNMENT:
            padded = (*sizes[:3], sizes[3] + spare)
            found += [_dense(_PLAIN, padded)] if "flash" in call.back_ends else []
        else:
            found += _following(evaluate(query.sizes), given, sizes)
    return found


@functools.lru_cache(maxsize=256)
def _following(query: Sequence[int], strides: Strides, sizes: Sequence[int]) -> list[Strides]:
    """The strides of a result that is laid out like the query."""
    like = torch.empty_like(torch.empty_strided(query, strides, device="meta")).stride()
    if query == sizes:
        return [like]
    # cuDNN sorts the query's strides. Releases differ in where that puts a stride of 0.
    orders = (sorted(range(4), key=lambda dim: -by[dim]) for by in (like, strides))
    return [_dense(order, sizes) for order in orders]


def _dense(order: Sequence[int], sizes: Sequence[int]) -> Strides:
    strides, step = [0] * len(sizes), 1
    for dim in reversed(order):
        strides[dim], step = step, step * sizes[dim]
    return tuple(strides)
