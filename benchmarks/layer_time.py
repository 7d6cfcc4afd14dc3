"""Device time of the example decoder layer in ONNX Runtime, against torch.compile. Needs Hopper."""

import functools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from report import Row, show

from kernship.runtime import timing

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from decoder_layer import TOLERANCE, DecoderLayer, Shape

SHAPES = [(1, 16), (1, 128), (4, 1024), (1, 8192)]


@torch.no_grad()
def measure() -> Iterator[Row]:
    if torch.cuda.get_device_capability() != (9, 0):
        return
    layer = DecoderLayer(Shape()).cuda()
    peer = torch.compile(layer.plain, fullgraph=True, dynamic=False)
    with tempfile.TemporaryDirectory() as folder:
        compiled = layer.export(folder)
        for batch, length in SHAPES:
            inputs = layer.inputs(batch, length)
            if not max(layer.error(run, inputs) for run in (compiled, peer)) <= TOLERANCE:
                raise AssertionError(f"a result differs from eager at {batch}x{length}")
            calls = {run: functools.partial(run, *inputs) for run in (compiled, peer)}
            ours, theirs = timing.measure(calls, timing.CudaClock(), 50, 300).values()
            what = f"layer, {batch}x{length} tokens" + ", with host" * ours.counts_host
            yield Row(what, ours.us, "torch.compile", theirs.us, "us")


if __name__ == "__main__":
    show(measure())
