"""Finds kernel modules, in the package and in overlays, and chooses among them.

An overlay is a folder of further kernel modules, which an environment variable names.
"""

import contextlib
import fnmatch
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import ArgumentError, Error, UserCodeError, site_of, summary
from . import protocol
from .protocol import KernelCase, KernelModule, ModuleSource

BUILT_IN = Path(__file__).parents[2] / "kernels"
_SETTINGS = ("KERNSHIP_OVERLAY_PATHS", "TIRX_KERNELS_OVERLAY_PATHS")

# The folder of each helper module that an overlay imported by a bare name (`import _helper`).
# Another folder may have a different helper of the same name.
_bare_helpers: dict[str, Path] = {}


@dataclass(frozen=True)
class Problem:
    """A file or overlay folder that could not be loaded, and why."""

    path: Path
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


@dataclass(frozen=True)
class Registry:
    """The kernel modules that were found, by name, and the problems met while loading them."""

    kernels: dict[str, KernelModule]
    problems: list[Problem]

    def select(
        self,
        names: Sequence[str] | None = None,
        categories: Sequence[str] | None = None,
        major: int | None = None,
    ) -> list[KernelModule]:
        """The kernels that match. Names and categories may be shell patterns.

        With `major`, only kernels that run on a GPU of that major compute capability are kept.
        """
        kernels = self.kernels.values()
        named = _matching("kernel", names, self.kernels)
        kinds = _matching("category", categories, sorted({k.meta["category"] for k in kernels}))
        return [
            k
            for k in kernels
            if k.name in named
            and k.meta["category"] in kinds
            and (major is None or k.runs_on(major))
        ]

    def problems_among(
        self, names: Sequence[str] | None, categories: Sequence[str] | None
    ) -> list[Problem]:
        """The problems in files that a selection may have meant, judging by their paths."""

        def fits(texts: Sequence[str], patterns: Sequence[str] | None) -> bool:
            return not patterns or any(fnmatch.filter(texts, pattern) for pattern in patterns)

        return [
            problem
            for problem in self.problems
            if fits([problem.path.stem], names) and fits(problem.path.parts[-3:-1], categories)
        ]


def labelled(cases: Sequence[KernelCase], labels: Sequence[str] | None) -> list[KernelCase]:
    """The cases whose labels match one of these shell patterns, or all if there are none."""
    chosen = _matching("config", labels, dict.fromkeys(case.label for case in cases))
    return [case for case in cases if case.label in chosen]


def _matching(kind: str, patterns: Sequence[str] | None, known: Collection[str]) -> set[str]:
    found = set() if patterns else set(known)
    for pattern in patterns or ():
        matches = [pattern] if pattern in known else fnmatch.filter(known, pattern)
        if not matches:
            choices = ", ".join([*known][:40]) + (", ..." if len(known) > 40 else "")
            raise ArgumentError(f"there is no {kind} {pattern!r}; choose from {choices or 'none'}")
        found.update(matches)
    return found


def overlays() -> list[Path]:
    entries = (entry for name in _SETTINGS for entry in os.environ.get(name, "").split(os.pathsep))
    folders = (Path(entry).expanduser().resolve() for entry in entries if entry.strip())
    return [folder for folder in dict.fromkeys(folders) if folder != BUILT_IN.resolve()]


def discover(roots: Sequence[Path] | None = None) -> Registry:
    """Load the kernel modules under `roots`: by default the package's, and then each overlay's.

    If two kernels have the same name, the first is kept and the second is reported as a problem.
    """
    kernels: dict[str, KernelModule] = {}
    problems = []
    importlib.invalidate_caches()
    for root in [BUILT_IN, *overlays()] if roots is None else roots:
        if not root.is_dir():
            problems.append(Problem(root, "this overlay is not a folder"))
        for file in _files(root):
            try:
                kernel = load(ModuleSource(root, file))
            except Error as error:
                problems.append(Problem(file, str(error)))
                continue
            if kernel and (first := kernels.setdefault(kernel.name, kernel)) is not kernel:
                reason = f"duplicate name: {kernel.name!r} is taken by {first.source.file}"
                problems.append(Problem(file, reason))
    ordered = sorted(kernels.values(), key=lambda k: (k.meta["category"], k.name))
    return Registry({kernel.name: kernel for kernel in ordered}, problems)


def _files(root: Path) -> list[Path]:
    """The files under `root` that may be kernel modules.

    A file in a subfolder of `<domain>/<level>/` counts only if its text mentions KERNEL_META.
    """
    places = {file: file.relative_to(root).parts for file in sorted(root.glob("*/**/*.py"))}
    return [
        file
        for file, parts in places.items()
        if not any(part[0] in "_." for part in parts)
        and (len(parts) <= 3 or b"KERNEL_META" in file.read_bytes())
    ]


def load(source: ModuleSource) -> KernelModule | None:
    """Import and validate a kernel module. Returns None if the file is only a helper."""
    built_in = source.root == BUILT_IN
    package = "kernship.kernels" if built_in else _overlay_package(source.root)
    name = ".".join((package, *source.file.relative_to(source.root).with_suffix("").parts))
    try:
        with contextlib.nullcontext() if built_in else _helpers_in(source.file.parent):
            module = importlib.import_module(name)
    except (Exception, SystemExit) as failure:
        site = site_of(failure)
        where = f" at {site.short}" if Path(site.file).is_relative_to(source.root) else ""
        raise UserCodeError(f"importing it failed{where}: {summary(failure)}") from failure
    if not protocol.is_kernel(module):
        return None
    protocol.validate(module)
    return KernelModule(source, module)


def _overlay_package(root: Path) -> str:
    """A package per overlay, so that relative imports work and equal file names do not clash."""
    name = f"kernship_overlay_{hashlib.sha256(os.fsencode(root)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(root)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


@contextlib.contextmanager
def _helpers_in(folder: Path) -> Iterator[None]:
    """Lets `import _helper` find the file in this folder, and not another folder's."""
    for name in [name for name, home in _bare_helpers.items() if home != folder]:
        del _bare_helpers[name]
        for loaded in [key for key in sys.modules if key.partition(".")[0] == name]:
            del sys.modules[loaded]
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for entry in folder.iterdir():
            file = getattr(sys.modules.get(entry.stem), "__file__", None)
            if file and Path(file).is_relative_to(entry) and entry.stem != "__main__":
                _bare_helpers[entry.stem] = folder
