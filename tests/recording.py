"""A driver that notes each launch, cut into parameters by the cubin's own table."""

import os
import struct
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest
import snippets
import torch
from common import COLUMNS, WIDTH
from support import node_ops, output_of

import kernship as ks
from kernship import _native, emulation
from kernship.frontends import requests

EXAMPLES = Path(__file__).parents[1] / "examples" / "frontends"


class Map(NamedTuple):
    """What was given to cuTensorMapEncodeTiled."""

    address: int
    sizes: tuple
    strides: tuple
    box: tuple
    element_strides: tuple
    dtype: int
    interleave: int
    swizzle: int
    l2_promotion: int
    oob_fill: int

    @classmethod
    def of(cls, data):
        address, *n = struct.unpack_from("<Q5Q4Q5II5B5B", data)
        rank = n[14]
        lists = (n[:rank], n[5 : 4 + rank], n[9 : 9 + rank], n[15 : 15 + rank])
        return cls(address, *map(tuple, lists), *n[20:])


@dataclass
class Seen:
    entry: str
    grid: tuple
    block: tuple
    cluster: tuple
    shared_bytes: int
    pdl: bool
    cooperative: bool
    params: list
    cubin: bytes = field(repr=False)

    @classmethod
    def of(cls, launch, widths, cubin=b""):
        geometry = map(tuple, (launch.grid, launch.block, launch.cluster))
        flags = (launch.shared_bytes, launch.pdl, launch.cooperative)
        params = [launch.param(i, width) for i, width in enumerate(widths)]
        return cls(launch.entry, *geometry, *flags, params, cubin)

    def unpack(self, layout):
        return struct.unpack(f"<{layout}", b"".join(self.params))

    @property
    def words(self):
        """Parameters of up to eight bytes as signed integers, and the others as they are."""
        return [int.from_bytes(p, "little", signed=True) if len(p) <= 8 else p for p in self.params]


class Recording:
    """Runs only Triton's kernels, such as those of strided copies."""

    def __init__(self, interpret):
        self.launches, self.cubins, self._interpret = [], {}, interpret

    def learn(self, artifact):
        """Needed for an op or an export from another process."""
        for op in node_ops(artifact) if isinstance(artifact, ks.Compiled) else [artifact]:
            self.cubins |= {_native.digest(b.cubin): b.cubin for b in op._data.binaries}
        return artifact

    def handle(self, launch):
        if (cubin := self.cubins.get(launch.digest)) is None:
            return self._interpret(launch)
        self.launches.append(Seen.of(launch, _native.param_bytes(cubin, launch.entry), cubin))
        return None

    def of(self, function, *inputs):
        """The result of a call, and its launches."""
        self.launches = []
        return function(*inputs), self.launches


@pytest.fixture
def driver(monkeypatch):
    recording, plain = Recording(emulation.handle_launch), requests.pack

    def pack(launch, slots):
        recording.cubins[_native.digest(launch.kernel.cubin)] = launch.kernel.cubin
        return plain(launch, slots)

    # It stands in for kernship's own code. A trace would undo the writes of a user's function.
    pack.__code__ = pack.__code__.replace(co_filename=requests.__file__)
    monkeypatch.setattr(requests, "pack", pack)
    # A graph's first node has no edge, so it would not show that it asked for PDL.
    monkeypatch.setenv("KERNSHIP_GRAPHS", "0")
    monkeypatch.setattr(emulation, "handle_launch", recording.handle)
    with ks.emulate():
        yield recording


def snippet_launch(driver, language, folder):
    """Of the op on a language's page, for 1025 numbers."""
    op = snippets.run(f"docs/languages/{language}.md", folder)["op"]
    _, (seen,) = driver.of(driver.learn(op), torch.ones(1025))
    return seen


def run_example(name, folder, *archs):
    flags = [word for arch in archs or ["sm_90"] for word in ("--arch", arch)]
    command = [sys.executable, EXAMPLES / f"{name}.py", *flags, "--out", folder]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output_of(*command, env=environment)
    return folder


def example_launches(driver, folder, language, rows):
    """Runs an example's files, and gives each op's launch with its tensors' addresses.

    The layer must launch the same two kernels.
    """
    x, found = torch.ones(rows, WIDTH, dtype=torch.float16), []
    for name, shape in (("rmsnorm", (WIDTH,)), ("gemm", (COLUMNS, WIDTH))):
        op, weight = ks.Op.load(folder / f"{language}_{name}.ksop"), x.new_ones(shape)
        y, (seen,) = driver.of(driver.learn(op), x, weight)
        assert y.shape == (rows, shape[0])
        assert not any(given["written"] for given in op.summary()["inputs"])
        found.append((seen, *(tensor.data_ptr() for tensor in (x, weight, y))))
    _, launched = driver.of(driver.learn(ks.load(folder / f"{language}_layer")), x)
    assert [(s.cubin, s.grid) for s in launched] == [(s.cubin, s.grid) for s, *_ in found]
    return found
