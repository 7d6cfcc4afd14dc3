"""Chooses how the attention kernel divides its work."""

from collections.abc import Iterator
from typing import NamedTuple

from ...support.archs import ARCHS


class AttentionTiles(NamedTuple):
    """The sizes of a program's tiles, and how it is compiled."""

    rows: int
    keys: int
    warps: int
    stages: int
    occupancy: int = 1  # programs per multiprocessor, up to which the keys are split
    split_keys: int = 512  # the fewest keys that are worth a split of their own
    lag: bool = False
    registers: int | None = None  # a limit per thread, so that more programs run at once
    precision: str = "tf32x3"


def choose(arch: int, few: bool, width: int, itemsize: int, mask_itemsize: int) -> AttentionTiles:
    """The fastest tiles that fit in shared memory.

    `few` says that there are few rows, and `width` is the larger head size after padding.
    """
    room = ARCHS[arch].shared_bytes
    for tiles in _shrinking(_fastest(few, width, itemsize)):
        if _shared_bytes(tiles, width, itemsize, mask_itemsize) <= room:
            break
    return tiles


def _fastest(few: bool, width: int, itemsize: int) -> AttentionTiles:
    if few:
        return AttentionTiles(16, 128 // itemsize, 4, 3, occupancy=2, split_keys=128)
    if itemsize == 4:
        return AttentionTiles(64, 32, 4, 2)
    return AttentionTiles(64, 64, 4, 3) if width <= 64 else AttentionTiles(128, 64, 8, 3)


def _shrinking(tiles: AttentionTiles) -> Iterator[AttentionTiles]:
    """`tiles`, and then ever smaller ones."""
    yield tiles
    for name, most in (("stages", 2), ("keys", 32), ("rows", 64), ("keys", 16), ("rows", 16)):
        tiles = tiles._replace(**{name: min(getattr(tiles, name), most)})
        yield tiles._replace(warps=min(tiles.warps, max(tiles.rows // 16, 4)))
    yield tiles._replace(warps=4, stages=1)


def _shared_bytes(tiles: AttentionTiles, width: int, itemsize: int, mask_itemsize: int) -> int:
    """An upper estimate. Float32 operands are held twice more, as their high and low parts."""
    queries, keys = (count * width * itemsize for count in (tiles.rows, tiles.keys))
    stage = 2 * keys + tiles.rows * tiles.keys * mask_itemsize
    parts = queries + 2 * keys if itemsize == 4 else 0
    return queries + tiles.stages * stage + parts + 2048
