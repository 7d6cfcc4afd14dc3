import argparse
import collections
import contextlib
import dataclasses
import io
import itertools
from collections.abc import Collection, Sequence

from ..errors import ArgumentError
from ..support import log
from ..tensorrt import plugin
from ..tensorrt.release import installed
from .options import items, machine
from .result import Result


def _chosen(
    flag: str, kind: str, names: Sequence[str] | None, known: Collection[str]
) -> Sequence[str]:
    for name in items(names) or ():
        if name not in known:
            raise ArgumentError(
                f"{flag}: there is no {kind} {name!r}; choose from {', '.join(known)}"
            )
    return items(names) or [*known]


def run(options: argparse.Namespace) -> Result:
    from ..testing.conformance import BACKENDS, CASES, run_case

    cases, backends = (
        _chosen("--case", "case", options.case, CASES),
        _chosen("--backend", "back end", options.backend, BACKENDS),
    )
    if options.list:
        return Result("\n".join(cases), {"cases": cases})
    if "tensorrt" in backends and options.backend:
        release = installed()
        api = release.choose_api("auto")
        plugin.libraries()
        log.status(f"TensorRT {release}, with plugin API {api}")
    import torch

    # Unlike a user's model, the suite has nothing to lose by emulation; the summary says so.
    emulated = options.emulate or not torch.cuda.is_available()
    where = "emulated" if emulated else f"on {torch.cuda.get_device_name()}"
    log.status(f"running {len(cases)} cases {where}")
    outcomes = []
    with machine(emulated):
        for backend, name in itertools.product(backends, cases):
            with (
                contextlib.nullcontext()
                if options.verbose
                else contextlib.redirect_stderr(io.StringIO())
            ):
                outcome = run_case(CASES[name], backend)
            outcomes.append(outcome)
            print(
                f"{outcome.status:8}{backend:11}{name:29}{outcome.seconds:5.1f} s",
                outcome.detail,
                flush=True,
            )
    counts = collections.Counter(outcome.status for outcome in outcomes)
    text = ", ".join([*(f"{counts[s]} {s}" for s in ("passed", "failed", "skipped")), where])
    return Result(
        text,
        {"emulated": emulated, "results": [*map(dataclasses.asdict, outcomes)]},
        not counts["failed"],
    )
