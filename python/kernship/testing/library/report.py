"""Benchmark results, one row per case: checks them against targets, prints and saves them."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import FormatError
from ...support import disk

type Row = dict[str, Any]

_SLOWER_BY, _SLOWER_BY_US = 0.03, 0.3
_LARGE_BYTES = 256 * 10**6


def gbps(row: Row) -> float:
    return float(row["bytes"] / row["us"] / 1e3)


def is_slower(us: float, other: float) -> bool:
    """Whether `us` exceeds `other` by both the relative and the absolute margin."""
    return us > other * (1 + _SLOWER_BY) and us > other + _SLOWER_BY_US


def misses(row: Row) -> list[str]:
    """The targets that a row misses: its fastest "baseline", and "bandwidth" for large cases."""
    found = []
    if row["baselines"] and is_slower(row["us"], min(row["baselines"].values())):
        found.append("baseline")
    due = (row.get("bandwidth_target") or 0) * (row.get("copy_gbps") or 0)
    if row["bytes"] >= _LARGE_BYTES and gbps(row) < due:
        found.append("bandwidth")
    return found


def compared(row: Row, saved: Sequence[Row]) -> Row:
    """The row with its `misses`, and with `saved_us` if the saved run has its config."""
    row = {key: value for key, value in row.items() if key != "saved_us"} | {"misses": misses(row)}
    for other in saved:
        if (other["kernel"], other["config"]) == (row["kernel"], row["config"]):
            row["saved_us"] = other["us"]
            row["misses"] = misses(row) + ["saved"] * is_slower(row["us"], other["us"])
    return row


def cells(row: Row) -> dict[str, str]:
    """The text of each table column for one row."""
    us, baselines = row["us"], row["baselines"]
    best = min(baselines, key=baselines.get, default=None)
    notes = [f"MISS:{miss}" for miss in row["misses"]]
    notes += [f"failed:{name}" for name in row.get("failed_baselines", ())]
    notes += [f"host-time:{name}" for name in row.get("counts_host", ())]
    return {
        "kernel": row["kernel"],
        "config": row["config"],
        "µs": f"{us:.2f}",
        "GB/s": f"{gbps(row):.0f}",
        "of copy": f"{gbps(row) / row['copy_gbps']:.1%}" if row.get("copy_gbps") else "",
        "TFLOP/s": f"{row['flops'] / us / 1e6:.1f}" if row["flops"] else "",
        "best baseline": best or "",
        "its µs": f"{baselines[best]:.2f}" if best else "",
        "speedup": f"{baselines[best] / us:.2f}x" if best else "",
        "saved µs": f"{row['saved_us']:.2f}" if "saved_us" in row else "",
        "change": f"{us / row['saved_us'] - 1:+.1%}" if "saved_us" in row else "",
        "notes": " ".join(notes),
    }


def table(rows: Sequence[dict[str, str]]) -> str:
    """Format rows as a table. Numeric columns are aligned right, and empty ones are left out."""
    columns = []
    for title in rows[0] if rows else ():
        texts = [row[title] for row in rows]
        numeric = all(text.strip("+-%x").replace(".", "").isdigit() for text in texts if text)
        width = max(map(len, (title, *texts)))
        if any(texts):
            columns.append([t.rjust(width) if numeric else t.ljust(width) for t in (title, *texts)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def text(rows: Sequence[Row]) -> str:
    lines = [table([*map(cells, rows)])]
    failed: dict[tuple[str, str], tuple[str, str]] = {}
    for row in rows:
        for name, reason in row.get("failed_baselines", {}).items():
            failed.setdefault((row["kernel"], name), (row["config"], reason))
    lines += [f"{k} {c}: baseline {n} failed: {reason}" for (k, n), (c, reason) in failed.items()]
    if rows and rows[0].get("copy_gbps"):
        lines.append(
            f"{rows[0].get('device', 'GPU')}: a copy moves {rows[0]['copy_gbps']:.0f} GB/s"
        )
    lines.append(f"{sum(bool(row['misses']) for row in rows)} of {len(rows)} rows miss a target")
    return "\n".join(lines)


def save(rows: Sequence[Row], path: Path) -> None:
    disk.write_bytes(path, json.dumps(rows, indent=1).encode())


def load(path: Path) -> list[Row]:
    try:
        rows = json.loads(disk.read_bytes(path))
    except ValueError as error:
        raise FormatError(f"{path} is not JSON: {error}") from None
    if not isinstance(rows, list) or not all(map(_is_row, rows)):
        keys = "kernel, config, us, bytes, flops and baselines"
        raise FormatError(f"{path} is not a saved run, which is an array of objects with {keys}")
    return rows


def _is_row(row: object) -> bool:
    if not isinstance(row, dict) or not isinstance(row.get("baselines"), dict):
        return False
    times = [row.get("us"), *row["baselines"].values()]
    return (
        all(isinstance(row.get(key), str) for key in ("kernel", "config"))
        and all(isinstance(row.get(key), int | float) for key in ("bytes", "flops"))
        and all(isinstance(us, int | float) and 0 < us < math.inf for us in times)
    )
