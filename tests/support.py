"""Helpers for comparing exports with eager runs."""

import contextlib
import functools
import inspect
import queue
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kernship as ks
from kernship.runtime.tensors import scratch_copies
from kernship.serving import bundle
from kernship.support import trees

ROOT = Path(__file__).parents[1]


def output_of(*command, **options):
    done = subprocess.run(command, text=True, capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dim(name, high=64, low=1):
    return torch.export.Dim(name, min=low, max=high)


ROWS = ({0: dim("rows")},)


# Each back end makes an export take longer, so most tests ask for one.
compile_onnx = functools.partial(ks.compile, backends=["onnx"])
compile_native = functools.partial(ks.compile, backends=["native"])


def export(kind, function, *inputs, **options):
    """As an "op", an ONNX "model" or a "native" one; each is called like the function."""
    make = {"op": ks.capture, "model": compile_onnx, "native": compile_native}[kind]
    return make(function, inputs, **options)


def outcome(function, inputs, device):
    """The results and the inputs afterwards, of a run on copies."""
    tensors = [leaf for leaf in trees.leaves(inputs) if isinstance(leaf, torch.Tensor)]
    copies = scratch_copies(tensors, torch.device(device))
    remaining = iter(copies)
    given = trees.map_leaves(
        inputs, lambda leaf: next(remaining) if isinstance(leaf, torch.Tensor) else leaf
    )
    exported = isinstance(function, ks.Op | ks.Compiled | ks.Jitted)
    as_cuda = contextlib.nullcontext() if exported or device != "cpu" else ks.target("sm_90")
    with torch.no_grad(), as_cuda:
        result = function(*given)
    return [*trees.leaves(result), *copies]


def agree(exported, eager, *inputs, device="cpu", tolerance=1e-5):
    actual, expected = outcome(exported, inputs, device), outcome(eager, inputs, device)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def node_types(compiled):
    return [node.op_type for node in bundle.nodes(bundle.read(compiled.onnx_path)[0].graph)]


def node_ops(compiled):
    """The ops of a model's kernel nodes."""
    ops = bundle.ops(bundle.read(compiled.onnx_path)[0])
    return [op for name, op in ops.items() if not name.startswith("check")]


@contextlib.contextmanager
def refused_at(function, cause):
    """The refusal must name the line of `function` that ends with "# refused"."""
    lines, first = inspect.getsourcelines(function)
    line = first + next(i for i, text in enumerate(lines) if text.rstrip().endswith("# refused"))
    place = re.escape(f"{inspect.getsourcefile(function)}:{line}: ")
    with pytest.raises(ks.Error, match=f"^{place}.*{cause}"):
        yield


def python_calls(function, *args, **kwargs):
    """The files of the Python frames that a call enters, outside the emulator's handler."""
    entered, depth = [], 0

    def watch(frame, event, _):
        nonlocal depth
        if event == "call":
            if depth == 0 and frame.f_code.co_name not in ("handle_launch", "<lambda>"):
                entered.append(frame.f_code.co_name)
            depth += 1
        depth -= event == "return"

    sys.setprofile(watch)
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return entered


class Tally:
    """Counts what traced code does, where a capture neither sees nor undoes it."""

    def __init__(self):
        self._marks = queue.SimpleQueue()

    def add(self):
        self._marks.put(None)

    def __len__(self):
        return self._marks.qsize()
