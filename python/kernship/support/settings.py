"""Settings that come from the environment."""

import os
from pathlib import Path


def setting(name: str) -> str | None:
    """The variable KERNSHIP_<name>, or else KERNEL_LENS_<name>."""
    return os.environ.get(f"KERNSHIP_{name}") or os.environ.get(f"KERNEL_LENS_{name}")


def switch(name: str) -> bool | None:
    """An on/off setting. None if it is unset or "auto"."""
    value = (setting(name) or "auto").lower()
    return None if value == "auto" else value not in ("0", "false", "off", "no")


def debug() -> bool:
    return bool(switch("DEBUG"))


def cache_dir() -> Path:
    if chosen := setting("CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernship"
