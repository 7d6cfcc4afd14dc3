"""Gives calls of `scaled_dot_product_attention` that mean the same thing the same arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from ...ir.events import Compute, HiddenKeys
from ...symbolic.functions import ZERO, Expr, Sizes
from ..attention import skips_hidden_keys
from .algebra import Algebra
from .values import ElementValue, Pattern, TensorValue, indices, uniform

MASKED_OUT = torch.finfo(torch.bfloat16).min  # a score can outweigh the lowest float16


class AttentionCall(NamedTuple):
    event: Compute
    hidden_keys: HiddenKeys
    has_mask: bool  # and no `is_causal`


type AttentionCalls = Mapping[TensorValue, Sequence[AttentionCall]]  # by their result


def respelled(algebra: Algebra, given: Mapping[str, Any], sizes: Sizes) -> dict[str, Any]:
    """The arguments to change, so that there is a mask, and a key for each head of queries."""
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if given["is_causal"] and mask:
        return {}
    if given["enable_gqa"]:
        key, value = (_with_heads(algebra, x, query.sizes[-3]) for x in (key, value))
    formulas, rows, columns = algebra.formulas, sizes[-2], key.sizes[-2]
    scores, (row, column) = (*sizes[:-1], columns), indices(2)
    full, causal = uniform(True, scores, torch.bool), formulas.not_negative(row - column, scores)
    mask = causal if given["is_causal"] else algebra.expanded(mask or full, scores)
    if isinstance(mask, Pattern) and mask.dtype.is_floating_point:
        # The two kinds of mask differ for a row that is all masked out, which these do not have.
        bools = formulas.combined(_attends, [mask], scores, torch.bool)
        mask = bools if bools in (full, causal) else mask
    # No query sees the keys beyond the last query's position.
    if mask == causal and formulas.is_negative(rows - columns - 1, ()):
        mask = _cut(algebra, mask, -1, rows)
        key, value = (_cut(algebra, x, -2, rows) for x in (key, value))
    return {"key": key, "value": value, "attn_mask": mask, "is_causal": False, "enable_gqa": False}


def hidden_keys(algebra: Algebra, given: Mapping[str, Any]) -> HiddenKeys:
    """What `respelled` leaves out: how this call treats hidden keys, if it is causal."""
    query, key = given["query"], given["key"]
    if given["is_causal"] and skips_hidden_keys(query.dtype, len(query.sizes), given["enable_gqa"]):
        return HiddenKeys.SKIPPED
    is_cut = algebra.formulas.is_negative(key.sizes[-2] - query.sizes[-2] - 1, ())
    return HiddenKeys.CUT if is_cut else HiddenKeys.READ


def to_follow(ours: AttentionCalls, plain: AttentionCalls) -> dict[Compute, HiddenKeys] | None:
    """Those of our calls that read more hidden keys than the plain one, and what that one does.

    None if they differ in some other way, which `lowering/dropped_masks.py` could not make up for.
    """
    found = {}
    for result in ours.keys() & plain.keys():
        ways = {call.hidden_keys for call in plain[result]}
        if ways == {call.hidden_keys for call in ours[result]}:
            continue
        for call in (call for call in ours[result] if {call.hidden_keys} != ways):
            if len(ways) > 1 or call.hidden_keys > max(ways) or not call.has_mask:
                return None
            found[call.event] = max(ways)
    return found


def _attends(added: float) -> ElementValue:
    return True if abs(added) == 0 else False if added <= MASKED_OUT else None


def _with_heads(algebra: Algebra, value: TensorValue, heads: Expr) -> TensorValue:
    """`value`, with each head repeated until there are that many."""
    *outer, own, tokens, width = value.sizes
    places = [*indices(len(value.sizes) + 1)]
    del places[-3]
    repeats = algebra.formulas.size(sympy.cancel(heads / own)) if own != ZERO else ZERO
    apart = algebra.taken(value, places, (*outer, own, repeats, tokens, width))
    return algebra.reshaped(apart, (*outer, heads, tokens, width))


def _cut(algebra: Algebra, value: TensorValue, dim: int, size: Expr) -> TensorValue:
    sizes = [*value.sizes]
    sizes[dim] = size
    return algebra.taken(value, indices(len(sizes)), (*sizes,))
