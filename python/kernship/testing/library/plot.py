"""Draws a benchmark's rows under the ceilings of the same run."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import Error
from ...support import disk as paths
from .report import Row, gbps

_FORMATS = ("png", "svg", "pdf")


def require(path: Path) -> None:
    """Fails before the GPU's time is spent."""
    if path.suffix[1:] not in _FORMATS:
        raise Error(f"a plot's name must end in .{', .'.join(_FORMATS)}, got {path}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise Error("a plot needs matplotlib; install kernship[plot]") from None


def figure(rows: Sequence[Row]) -> Any:
    """The roofline, and bandwidth by size, which also has a place for rows with no flops."""
    from matplotlib.figure import Figure

    made = Figure(figsize=(13, 5.5), layout="constrained")
    roofline, by_size = made.subplots(1, 2)
    moving = [row for row in rows if row["bytes"]]
    for index, kernel in enumerate(dict.fromkeys(row["kernel"] for row in moving)):
        own = [row for row in moving if row["kernel"] == kernel]
        counted = [row for row in own if row["flops"]]
        style: dict[str, Any] = {"color": f"C{index % 10}", "marker": "os^D"[index // 10 % 4]}
        by_size.scatter([row["bytes"] for row in own], [*map(gbps, own)], label=kernel, **style)
        roofline.scatter(
            [row["flops"] / row["bytes"] for row in counted],
            [row["flops"] / row["us"] / 1e6 for row in counted],
            **style,
        )
    run = rows[0] if rows else {}
    if run.get("copy_gbps"):
        by_size.axhline(run["copy_gbps"], color="black", label="measured ceiling")
        intensity = np.logspace(-2, 4, 200)
        roof = np.minimum(intensity * run["copy_gbps"] / 1e3, run.get("matmul_tflops") or np.inf)
        roofline.plot(intensity, roof, color="black")
    roofline.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="TFLOP/s")
    by_size.set(xscale="log", xlabel="bytes", ylabel="GB/s")
    made.suptitle(run.get("device", ""))
    made.legend(loc="outside right upper")
    return made


def draw(rows: Sequence[Row], path: Path) -> None:
    image = io.BytesIO()
    figure(rows).savefig(image, format=path.suffix[1:])
    paths.write_bytes(path, image.getvalue())
