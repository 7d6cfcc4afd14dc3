"""Lets an attention act as the plain call's does where that would drop its causal mask.

A mask is added to the scores, so a NaN or an infinity in a hidden key spreads. A plain call that
uses `is_causal=True` instead, or cuts off the unused end of a cache, never reads such a key. The op
always has the mask, so it tests on the device whether the mask is the causal one.
`builtin/attention.py` implements both operators here.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

import torch

from ..ir.events import Buffer, Compute, Copy, Event, Fill, HiddenKeys, Operand, View
from ..tracing import internals
from ..tracing.memory import root_view
from .runs import memory_key

_library = torch.library.Library("kernship_masks", "DEF")
_library.define("is_causal(Tensor mask, SymInt queries, SymInt keys) -> Tensor")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor attn_mask, float? scale, "
    "bool enable_gqa, Tensor dropped, bool skips_hidden) -> Tensor"
)
IS_CAUSAL, ATTENTION = (
    torch.ops.kernship_masks.is_causal.default,
    torch.ops.kernship_masks.attention.default,
)
_KEPT_ARGUMENTS = ("query", "key", "value", "attn_mask", "scale", "enable_gqa")


def with_tests(events: Sequence[Event]) -> list[Event]:
    """The events, with one test of each mask that may be dropped, however many layers use it."""
    tests: dict[Hashable, tuple[int, Compute]] = {}  # each with the position that it takes
    changed = [*events]
    for position, event in enumerate(events):
        if not isinstance(event, Compute) or event.plain_keys is None:
            continue
        positional, named = event.arguments
        given = internals.named_arguments(event.operator, positional, dict(named))
        query, key, mask = (event.views[given[n].index] for n in ("query", "key", "attn_mask"))
        start = 1 + max(_writes_of(mask.buffer, events[:position]), default=-1)
        test = _test_of(mask, query, key, event)
        _, test = tests.setdefault((start, mask, test.numbers), (start, test))
        arguments = (
            *(given[name] for name in _KEPT_ARGUMENTS),
            Operand(True, len(event.views)),
            event.plain_keys is HiddenKeys.SKIPPED,
        )
        views = (*event.views, *filter(None, test.results))
        changed[position] = dataclasses.replace(
            event, operator=ATTENTION, arguments=(arguments, ()), views=views, plain_keys=None
        )
    for start, test in sorted(tests.values(), key=lambda placed: -placed[0]):
        changed.insert(start, test)
    return changed


def _test_of(mask: View, query: View, key: View, call: Compute) -> Compute:
    operands = Operand(True, 0), Operand(False, 0), Operand(False, 1)
    lengths, result = (query.sizes[-2], key.sizes[-2]), root_view(Buffer(torch.bool, (), ()))
    return Compute(IS_CAUSAL, (operands, ()), (mask,), lengths, (result,), call.site)


def _writes_of(buffer: Buffer, events: Sequence[Event]) -> Iterator[int]:
    """The positions of the events that may change what the buffer holds."""
    for position, event in enumerate(events):
        views = event.results if isinstance(event, Compute) else event.views
        written = filter(None, views[:1] if isinstance(event, Copy | Fill) else views)
        if any(memory_key(view.buffer) == memory_key(buffer) for view in written):
            yield position
