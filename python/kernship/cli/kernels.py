"""`kernship kernels`. The library is imported late, since every command builds this parser."""

import argparse
import collections
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ArgumentError, UnavailableError
from ..support import log
from ..support.disk import refusing_os_errors
from .options import add_arch, items, machine, number, path
from .result import Result

if TYPE_CHECKING:
    from ..testing.library.protocol import KernelModule
    from ..testing.library.report import Row
    from ..testing.library.tasks import Action, Settings, TaskOutcome


def add_parser(commands: Any) -> None:
    summary = "list, test, time or build the library's kernels and those of overlays"
    parser = commands.add_parser("kernels", help=summary, description=summary)
    actions = parser.add_subparsers(dest="action", required=True)

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        sub: argparse.ArgumentParser = actions.add_parser(name, help=summary, description=summary)
        for option in ("--kernel", "--config", "--category"):
            sub.add_argument(option, action="append", help="names or patterns (default: all)")
        sub.add_argument(
            "--cc", type=number(int), help="keep what runs on this major version, such as 9"
        )
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument("-v", "--verbose", action="store_true", help="say more about each step")
        if name != "list":
            sub.add_argument(
                "-j", "--jobs", type=number(int), help="worker processes (default: none)"
            )
            sub.add_argument(
                "--timeout",
                type=number(float),
                default=300,
                help="seconds that a worker may spend on a config (default: 300)",
            )
        return sub

    action("list", "name the kernels")
    test = action("test", "check each of CONFIGS")
    test.add_argument("--emulate", action="store_true", help="run Triton kernels without a GPU")
    bench = action("bench", "check and time each of BENCH_CONFIGS against its baselines")
    bench.add_argument(
        "--rep-ms", type=number(float), default=50, help="timing per config (default: 50)"
    )
    bench.add_argument("--save", type=path, help="keep the JSON in this file as rows come")
    bench.add_argument("--compare", type=path, help="a saved run to compare with")
    bench.add_argument("--load", type=path, help="show a saved run in place of timing")
    bench.add_argument("--plot", type=path, help="draw the roofline to a .png, .svg or .pdf file")
    bench.add_argument("--strict", action="store_true", help="fail if a row misses a target")
    build = action("build", "capture each of CONFIGS to a .ksop file")
    add_arch(build, "this GPU, or else each kernel's own")
    build.add_argument(
        "-o", "--out", "--out-dir", type=path, default=Path("ksops"), help="default: ksops"
    )


def run(options: argparse.Namespace) -> Result:
    return {"list": _list, "test": _test, "bench": _bench, "build": _build}[options.action](options)


def _select(options: argparse.Namespace) -> tuple[list["KernelModule"], int]:
    """The kernels, and the count of broken modules that might have been among them."""
    from ..testing.library import registry

    if options.cc is not None and options.cc >= 30:
        raise ArgumentError(f"--cc is a major version such as 9, got {options.cc}")
    found = registry.discover()
    for problem in found.problems:
        log.note(f"warning: {problem}")
    kernels = found.select(items(options.kernel), items(options.category), options.cc)
    return kernels, len(found.problems_among(items(options.kernel), items(options.category)))


def _list(options: argparse.Namespace) -> Result:
    from ..testing.library import registry, report

    kernels, _ = _select(options)
    if options.config:
        both = [case for k in kernels for bench in (False, True) for case in k.cases(bench)]
        having = {case.kernel.name for case in registry.labelled(both, items(options.config))}
        kernels = [kernel for kernel in kernels if kernel.name in having]
    rows = [
        {
            "kernel": kernel.name,
            "category": kernel.meta["category"],
            "from": f"sm_{kernel.meta['compute_capability']}0",
            "configs": str(len(kernel.cases())),
            "to time": str(len(kernel.cases(bench=True))),
            "overlay": "" if kernel.source.root == registry.BUILT_IN else str(kernel.source.file),
        }
        for kernel in kernels
    ]
    return Result(report.table(rows) or "no kernels", [kernel.meta for kernel in kernels])


class _Run:
    """The chosen cases, and what has become of them."""

    def __init__(self, options: argparse.Namespace, action: "Action") -> None:
        from ..testing.library import registry
        from ..testing.library.tasks import Task

        kernels, self._broken = _select(options)
        if not kernels:
            raise ArgumentError("no kernel fits these options")
        cases = [case for kernel in kernels for case in kernel.cases(bench=action == "warm")]
        cases = registry.labelled(cases, items(options.config))
        self._options, self._tasks = options, [Task.of(action, case) for case in cases]
        self._order = {(task.kernel, task.label): i for i, task in enumerate(self._tasks)}
        self.counts = collections.Counter[str]()

    def outcomes(self, settings: "Settings") -> Iterator["TaskOutcome"]:
        from ..testing.library import schedule

        options = self._options
        with contextlib.closing(
            schedule.run(self._tasks, settings, options.jobs, options.timeout)
        ) as outcomes:
            for outcome in outcomes:
                if outcome.task.action != "ceilings" or outcome.status == "failed":
                    self.counts[outcome.status] += 1
                yield outcome

    def in_order(self, rows: Sequence["Row"]) -> list["Row"]:
        return sorted(rows, key=lambda row: self._order[row["kernel"], row["config"]])

    @property
    def ok(self) -> bool:
        return self.counts["passed"] > 0 and not self.counts["failed"] and not self._broken

    def __str__(self) -> str:
        parts = [f"{self.counts[status]} {status}" for status in ("passed", "failed", "skipped")]
        return ", ".join(parts + [f"{self._broken} could not be loaded"] * bool(self._broken))


def _line(outcome: "TaskOutcome") -> str:
    task, detail = outcome.task, outcome.detail or " ".join(outcome.data.get("paths", ()))
    name = f"{task.kernel} {task.label}" if task.kernel else task.action
    return f"{outcome.status:8}{name:48}{outcome.seconds:6.1f} s  {detail}".rstrip()


def _each(run: _Run, settings: "Settings", where: str) -> Result:
    rows = []
    for outcome in run.outcomes(settings):
        print(_line(outcome), flush=True)
        names = {"kernel": outcome.task.kernel, "config": outcome.task.label}
        rows.append(names | {"status": outcome.status, "detail": outcome.detail} | outcome.data)
    rows = run.in_order(rows)
    failed = [f"  {row['kernel']} {row['config']}" for row in rows if row["status"] == "failed"]
    lines = [*(["failed:", *failed] if failed else []), f"{run}, {where}"]
    return Result("\n".join(lines), rows, run.ok)


def _test(options: argparse.Namespace) -> Result:
    import torch

    from .. import emulation
    from ..testing.library.tasks import Settings

    run = _Run(options, "test")
    with machine(options.emulate) if not emulation.active_arch() else contextlib.nullcontext():
        if arch := emulation.active_arch():
            return _each(run, Settings(arch // 10), "emulated")
        major = torch.cuda.get_device_capability()[0]
        return _each(run, Settings(major), f"on {torch.cuda.get_device_name()}")


def _build(options: argparse.Namespace) -> Result:
    import torch

    from ..runtime.tensors import arch_of
    from ..support.archs import parse_archs
    from ..testing.library.tasks import Settings

    wanted = options.arch or (torch.cuda.is_available() and arch_of(torch.device("cuda")))
    numbers = parse_archs(wanted) if wanted else ()
    run, archs = _Run(options, "build"), tuple(f"sm_{arch}" for arch in numbers)
    with refusing_os_errors(f"make the folder {options.out}"):
        options.out.mkdir(parents=True, exist_ok=True)
    settings = Settings(archs=archs, or_own_archs=not options.arch, out=options.out)
    where = [*archs, *["each kernel's own architecture"] * settings.or_own_archs]
    return _each(run, settings, f"for {(', ' if options.arch else ' or ').join(where)}")


def _bench_settings(options: argparse.Namespace) -> "Settings":
    import torch

    from .. import emulation
    from ..testing.library.tasks import Settings

    if emulation.active_arch() is not None or not torch.cuda.is_available():
        raise UnavailableError("there is no GPU, and bench needs one; emulation is never timed")
    return Settings(torch.cuda.get_device_capability()[0], rep_ms=options.rep_ms)


def _bench(options: argparse.Namespace) -> Result:
    from ..testing.library import plot, report

    saved = report.load(options.compare) if options.compare else []
    if options.plot:
        plot.require(options.plot)
    if options.load:
        if any((options.kernel, options.config, options.category, options.cc, options.save)):
            raise ArgumentError("--load shows a whole saved run; it goes with --compare and --plot")
        rows = [report.compared(row, saved) for row in report.load(options.load)]
        lines, ok = list[str](), True
    else:
        run = _Run(options, "warm")
        rows, lines = _timed_rows(run, _bench_settings(options), saved, options.save)
        ok = run.ok
    if options.plot and rows:
        plot.draw(rows, options.plot)
    missed = options.strict and any(row["misses"] for row in rows)
    return Result("\n".join([report.text(rows), *lines]).strip(), rows, ok and not missed)


def _timed_rows(
    run: _Run, settings: "Settings", saved: Sequence["Row"], file: Path | None
) -> tuple[list["Row"], list[str]]:
    """The rows, and lines about the configs that have none."""
    from ..testing.library import report

    rows: list[Row] = []
    lines, ceilings = [], {}
    if file and not file.exists():
        report.save(rows, file)  # fails now if it is going to
    for outcome in run.outcomes(settings):
        if outcome.status != "passed":
            lines.append(_line(outcome))
            log.note(lines[-1])
        elif outcome.task.action == "ceilings":
            ceilings = outcome.data
        else:
            names = {"kernel": outcome.task.kernel, "config": outcome.task.label}
            row = report.compared(names | outcome.data | ceilings, saved)
            rows = run.in_order([*rows, row])
            log.status(" ".join(filter(None, report.cells(row).values())))
            if file:
                report.save(rows, file)
    return rows, [*lines, str(run)]
