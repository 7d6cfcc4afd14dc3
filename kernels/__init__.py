"""Ready kernels: `from kernship.kernels import rmsnorm`.

Each lives in `<domain>/<name>.py` or `<domain>/<architecture>/<name>.py`, and loads on first use.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def _find_modules() -> dict[str, str]:
    root = Path(__file__).parent
    files = (
        file.relative_to(root) for depth in ("*/*.py", "*/*/*.py") for file in root.glob(depth)
    )
    public = (file for file in files if not any(part.startswith("_") for part in file.parts))
    return {file.stem: ".".join(file.with_suffix("").parts) for file in public}


_MODULES = _find_modules()


def __getattr__(name: str) -> Any:
    module = _MODULES.get(name)
    if module is None:
        raise AttributeError(f"there is no kernel {name!r}; there are {', '.join(__dir__())}")
    globals()[name] = getattr(importlib.import_module(f".{module}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(_MODULES)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a domain would otherwise hide the kernel that has its name, such as `gemm`.
        if not (isinstance(value, ModuleType) and name in _MODULES):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
