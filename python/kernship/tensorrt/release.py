"""Finds the installed TensorRT's version, and chooses the plugin API to use with it."""

import importlib
import re
from dataclasses import dataclass
from typing import Any

from ..errors import ArgumentError, UnavailableError, refusal, summary
from ..support import settings

APIS = ("auto", "v2", "v3")


@dataclass(frozen=True, order=True)
class Release:
    """A TensorRT version."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def series(self) -> str:
        """The name of the group of releases that can share one plugin library.

        That is the major version, except that 10.0 to 10.2 form their own series, "10.0": a plugin
        for them cannot alias an output to an input.
        """
        return "10.0" if self.major == 10 and not self.has_aliasing else str(self.major)

    @property
    def has_aliasing(self) -> bool:
        return self >= Release(10, 3)

    def check(self) -> "Release":
        if not Release(8, 6) <= self < Release(12, 0):
            raise UnavailableError(f"kernship works with TensorRT 8.6 to 11, and this is {self}")
        return self

    def choose_api(self, asked: str) -> str:
        """Use `asked`; if it is "auto", KERNSHIP_PLUGIN_API; then the default for this release."""
        if asked == "auto":
            asked = (settings.setting("PLUGIN_API") or "auto").lower()
            check_api(asked, "KERNSHIP_PLUGIN_API")
        if asked == "v3" and self.major < 10:
            raise ArgumentError(f"plugin API v3 needs TensorRT 10 or later, and this is {self}")
        if asked == "v2" and self.major > 10:
            raise ArgumentError(f"plugin API v2 ends with TensorRT 10, and this is {self}; use v3")
        return asked if asked != "auto" else "v2" if self.major < 10 else "v3"


def check_api(api: object, name: str) -> None:
    if api not in APIS:
        raise refusal(f"{name} must be 'auto', 'v2' or 'v3', got {api!r}", kind=ArgumentError)


def import_tensorrt() -> Any:
    try:
        return importlib.import_module("tensorrt")
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "tensorrt":
            raise UnavailableError(
                "TensorRT is not installed; pip install 'kernship[trt]'"
            ) from None
        raise UnavailableError(
            f"TensorRT is installed, and fails to load: {summary(error)}"
        ) from None


def installed() -> Release:
    version = str(getattr(import_tensorrt(), "__version__", "unknown"))
    match = re.match(r"(\d+)\.(\d+)", version)
    if match is None:
        raise UnavailableError(
            f"the module 'tensorrt' has the version {version!r}, so it is not TensorRT"
        )
    return Release(int(match[1]), int(match[2])).check()
