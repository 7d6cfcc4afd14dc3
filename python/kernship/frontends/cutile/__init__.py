"""The front end for cuTile's `ct.launch`."""

import importlib
from typing import Any

from ..plugins import FrontEnd, Watch


def _watch(trace: Watch) -> None:
    ct = importlib.import_module("cuda.tile")

    # Our modules load only once `intercept` has accepted the release, whose names they import.
    def launch(_: object, *args: Any, **kwargs: Any) -> None:
        from .launch import report

        report(trace, *args, **kwargs)

    def search(_: object, *args: Any, **kwargs: Any) -> Any:
        from .internals import BENCHMARKS
        from .tuning import first_config

        for owner, name in BENCHMARKS:
            trace.add_entrance(owner, name)
        return first_config(trace.recorder, *args, **kwargs)

    trace.intercept(ct, "launch", launch)
    trace.intercept(ct.tune, "exhaustive_search", search)


FRONT_END = FrontEnd("cuTile", "cuda-tile", ">=1.9,<1.10", "kernship[cutile]", ("cuda",), _watch)
