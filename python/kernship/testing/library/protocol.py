"""What a kernel module must define, and how its functions are called."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ...errors import ArgumentError
from ...support.archs import ARCHS

_META_TYPES = {"name": str, "category": str, "compute_capability": int}
# The KERNEL_META key that replaces compute_capability for code that runs only on the listed archs.
_LISTED = "runtime_cuda_archs"
_FUNCTIONS = (
    *("get_kernel", "prepare_data", "check_correctness", "run_test"),
    *("get_baselines", "get_work", "get_dynamic_shapes"),
)


@dataclass(frozen=True)
class ModuleSource:
    """Where a kernel module's file is, which is enough for another process to load it."""

    root: Path
    file: Path


@dataclass(frozen=True)
class KernelModule:
    """An imported and validated Python module that defines one kernel of the library."""

    source: ModuleSource
    module: ModuleType

    @property
    def meta(self) -> dict[str, Any]:
        return _completed(self.module.KERNEL_META)

    @property
    def name(self) -> str:
        return str(self.meta["name"])

    def runs_on(self, major: int) -> bool:
        if listed := _listed_archs(self.meta):
            return any(arch // 10 == major for arch in listed)
        return bool(self.meta["compute_capability"] <= major)

    def builds_for(self, arch: int) -> bool:
        return self.runs_on(arch // 10) and arch in (_listed_archs(self.meta) or [arch])

    @property
    def own_archs(self) -> list[int]:
        """The known archs that the module lists, or if it lists none, the oldest that it fits."""
        fitting = [arch for arch in ARCHS if self.builds_for(arch)]
        return fitting if _listed_archs(self.meta) else fitting[:1]

    @property
    def needs(self) -> str:
        """The GPUs that the kernel requires, as text for a message."""
        listed = self.meta.get(_LISTED)
        return " or ".join(listed) if listed else f"sm_{self.meta['compute_capability']}0 or later"

    def cases(self, bench: bool = False) -> list["KernelCase"]:
        chosen = getattr(self.module, "BENCH_CONFIGS", None) if bench else None
        return [KernelCase(self, config) for config in chosen or self.module.CONFIGS]


@dataclass(frozen=True)
class KernelCase:
    """A kernel with one of its configs."""

    kernel: KernelModule
    config: Mapping[str, Any]

    @property
    def label(self) -> str:
        return str(self.config["label"])

    def defines(self, function: str) -> bool:
        return getattr(self.kernel.module, function, None) is not None

    def call(self, function: str, *args: Any) -> Any:
        """Call one of the module's functions, with the config's entries as keyword arguments.

        The function gets the keys that it has parameters for. If it takes `**cfg`, it also gets all
        other keys, except those meant for the harness.
        """
        if not self.defines(function):
            raise ArgumentError(f"it needs a function {function}")
        target = getattr(self.kernel.module, function)
        parameters = inspect.signature(target).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        keywords = {
            key: value
            for key, value in self.config.items()
            if key in parameters or (takes_any and not _is_ours(key, value))
        }
        return target(*args, **keywords)


def _listed_archs(meta: Mapping[str, Any]) -> list[int]:
    listed = meta.get(_LISTED, ())
    matches = [re.fullmatch(r"sm_(\d+)[af]?", str(arch)) for arch in listed or ()]
    if not isinstance(listed, list | tuple) or not all(matches):
        raise ArgumentError(f"{_LISTED} is a list such as ['sm_100a'], got {listed!r}")
    return [int(match[1]) for match in matches if match]


def _completed(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata, with compute_capability defaulting to that of the oldest listed arch."""
    listed = _listed_archs(meta)
    return {**({"compute_capability": min(listed) // 10} if listed else {}), **meta}


def _is_ours(key: str, value: object) -> bool:
    """Whether a config entry is meant for the harness, and not for the module's functions."""
    # A number under "ci" is more likely a count of input channels.
    return key == "label" or (key == "ci" and isinstance(value, bool))


def is_kernel(module: ModuleType) -> bool:
    """Whether the module is meant to be a kernel module, valid or not, rather than a helper."""
    return any(hasattr(module, name) for name in ("KERNEL_META", "CONFIGS", "get_kernel"))


def validate(module: ModuleType) -> None:
    _validate_meta(getattr(module, "KERNEL_META", None))
    _validate_configs("CONFIGS", getattr(module, "CONFIGS", None))
    if getattr(module, "BENCH_CONFIGS", None):
        _validate_configs("BENCH_CONFIGS", module.BENCH_CONFIGS)
    given = {name: getattr(module, name, None) for name in _FUNCTIONS}
    required = () if given["run_test"] else ("get_kernel", "prepare_data", "check_correctness")
    for name, function in given.items():
        if not callable(function) and (name in required or function is not None):
            raise ArgumentError(f"it needs a function {name}")


def _validate_meta(meta: object) -> None:
    if not isinstance(meta, dict):
        raise ArgumentError(f"it needs a dict KERNEL_META, with the keys {', '.join(_META_TYPES)}")
    meta = _completed(meta)
    for key, kind in _META_TYPES.items():
        if type(meta.get(key)) is not kind or not meta[key]:
            raise ArgumentError(
                f"KERNEL_META needs a {kind.__name__} {key!r}, got {meta.get(key)!r}"
            )
    if not 0 < meta["compute_capability"] < 30:
        raise ArgumentError(
            f"compute_capability is a major version such as 9, got {meta['compute_capability']}"
        )
    target = meta.get("bandwidth_target")
    if target is not None and not (isinstance(target, int | float) and 0 < target <= 1):
        raise ArgumentError(f"bandwidth_target is a share such as 0.95, got {target!r}")


def _validate_configs(name: str, configs: object) -> None:
    if not isinstance(configs, list | tuple) or not configs:
        raise ArgumentError(f"it needs a list {name} with at least one dict")
    labels = set()
    for index, config in enumerate(configs):
        label = config.get("label") if isinstance(config, Mapping) else None
        if not isinstance(label, str) or not label:
            raise ArgumentError(
                f"{name}[{index}] must be a dict with a str 'label', got {config!r}"
            )
        if label in labels:
            raise ArgumentError(f"{name} has the label {label!r} twice")
        labels.add(label)
