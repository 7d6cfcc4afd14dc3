"""Plots benchmark results against the peak bandwidth and FLOP rate measured in the same run."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ArgumentError, UnavailableError
from ...support import disk
from .report import Row, gbps

_FORMATS = ("png", "svg", "pdf")


def require(path: Path) -> None:
    """Check that a plot can be drawn for `path`, before any GPU time is spent on the benchmark."""
    if path.suffix[1:] not in _FORMATS:
        raise ArgumentError(f"a plot's name must end in .{', .'.join(_FORMATS)}, got {path}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise UnavailableError("a plot needs matplotlib; install kernship[plot]") from None


def figure(rows: Sequence[Row]) -> Any:
    """Two plots: the roofline, and bandwidth against size, which also shows rows with no flops."""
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
    disk.write_bytes(path, image.getvalue())
