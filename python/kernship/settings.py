"""Settings that come from the environment."""

import os
from pathlib import Path


def setting(name: str) -> str | None:
    return os.environ.get(f"KERNSHIP_{name}") or os.environ.get(f"KERNEL_LENS_{name}")


def debug() -> bool:
    return (setting("DEBUG") or "0").lower() not in ("0", "false", "off", "no")


def cache_dir() -> Path:
    if chosen := setting("CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernship"
