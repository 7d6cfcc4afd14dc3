"""Stands in for `ct.tune.exhaustive_search`, which needs real tensors."""

import math
from collections.abc import Sequence
from typing import Any

from cuda.tile import tune

from ...errors import refusal, user_site
from ..recorder import Recorder


def first_config(recorder: Recorder, search_space: Sequence[Any], *_: Any, **__: Any) -> Any:
    """Any config could have won, so the first is a result that the caller must be ready for.

    This leaves no mark in the trace, since callers keep the result and do not ask in a rerun.
    """
    if len(search_space) == 0:
        raise refusal("the search space is empty")
    recorder.note(f"the search at {user_site().short} is not timed: its first config is taken")
    first = tune.Measurement(
        config=search_space[0], mean_us=math.nan, num_samples=0, error_margin_us=math.nan
    )
    return tune.TuningResult(best=first, successes=(first,), failures=())
