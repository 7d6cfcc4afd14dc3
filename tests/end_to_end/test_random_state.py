"""Random programs read and write Python state, which also changes at random between their calls.

Each program exists twice, with separate state. One copy runs under `ks.jit` and one as it is, and
the two must return the same and be left in the same state.
"""

import os
import random

import pytest
import torch

import kernship as ks

pytestmark = pytest.mark.runs_python

SEEDS = int(os.environ.get("KERNSHIP_TEST_PROGRAMS", "12"))
WORLD = """
import collections, dataclasses, os, types
import torch

@dataclasses.dataclass
class Config:
    gain: int = 1
    extra: list = dataclasses.field(default_factory=lambda: [1, 2])

class Slotted:
    __slots__ = ["level"]

class Base(torch.nn.Module):
    shared = 1

class Layer(Base):
    def __init__(self):
        super().__init__()
        self.step, self.config = 1, Config()
    @property
    def doubled(self):
        return 2 * self.config.gain
    def forward(self):
        return self.step + self.training

GLOBAL, TABLE, ITEMS, MEMBERS = 1, {"a": 1, "b": 2}, [1, [2]], {1}
model = torch.nn.ModuleDict({"first": Layer(), "rest": torch.nn.ModuleList([Layer()])})
slotted, space, recent = Slotted(), types.SimpleNamespace(x=1), collections.deque([1], 2)
slotted.level = 1

def with_default(value=1):
    return value

def make_cell():
    value = 1
    def put(new):
        nonlocal value
        value = new
    return lambda: value, put

get_cell, put_cell = make_cell()
"""
READS = [
    "GLOBAL",
    "TABLE['a']",
    "TABLE.get('c', 0)",
    "sum(TABLE.values())",
    "next(iter(TABLE.values()))",
    "len(ITEMS)",
    "ITEMS[1][0]",
    "int(2 in MEMBERS)",
    "recent[0]",
    "slotted.level",
    "getattr(space, 'y', 0)",
    "sum(vars(space).values())",
    "with_default()",
    "get_cell()",
    "model.first()",
    "model['first'].shared",
    "model.first.doubled",
    "sum(model.first.config.extra)",
    "sum(layer() for layer in model.rest)",
    "int(model.rest[0].config is model.first.config)",
    "config.gain",
    "int(os.environ.get(NAME, 0))",
    "int(torch.is_grad_enabled())",
]
WRITES = [
    "globals()['GLOBAL'] = {}",
    "TABLE['a'] = {}",
    "TABLE['c'] = {}",
    "TABLE.pop('c', {})",
    "TABLE['a'] = TABLE.pop('a') + {}",
    "ITEMS.append({})",
    "ITEMS[1] = [{}]",
    "ITEMS[1][0] = {}",
    "MEMBERS.add({})",
    "MEMBERS.discard({})",
    "recent.append({})",
    "slotted.level = {}",
    "space.y = {}",
    "space.x += {}",
    "with_default.__defaults__ = ({},)",
    "put_cell({})",
    "model.train({} > 1)",
    "Base.shared = {}",
    "model.first.shared = {}",
    "model.first.step = {}",
    "model.first.config = Config({})",
    "model.first.config.gain = {}",
    "model.first.config.extra.append({})",
    "model.rest[0].config = model.first.config if {} > 1 else Config()",
    "model.rest.append(Layer()); model.rest[-1].step = {}",
    "model.first.register_forward_hook(lambda m, a, y: y + {})",
    "os.environ[NAME] = '{}'",
]


def program(rng):
    lines = ["total = 0"]
    for _ in range(rng.randint(3, 8)):
        read, other = rng.sample(READS, 2)
        lines.append(
            rng.choice(
                [
                    f"total = 3 * total + {read}",
                    f"total += {read} if len(x) > 4 else {other}",
                    f"total += {read} if {other} % 2 else 7",
                ]
            )
        )
    for _ in range(rng.choice([0, 0, 1, 2])):
        write = rng.choice(WRITES).format(rng.randint(1, 3))
        lines.insert(rng.randint(1, len(lines)), f"if {rng.choice(READS)} == 1: {write}")
    return "\n    ".join(["def function(x, config):", *lines, "return x[1:], total"])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_jit_is_the_plain_function(emulated, monkeypatch, seed):
    rng = random.Random(seed)
    source, worlds = program(rng), []
    for name in ("SOME_PLAIN", "SOME_JITTED"):
        monkeypatch.setenv(name, "0")
        worlds.append({"NAME": name, "__name__": __name__})
        exec(compile(WORLD + source, "program.py", "exec"), worlds[-1])
    functions = worlds[0]["function"], ks.jit(worlds[1]["function"])
    history = []
    for _ in range(24):
        if rng.random() < 0.5:
            history.append(rng.choice(WRITES).format(rng.randint(1, 3)))
            for world in worlds:
                exec(history[-1], world)
        x, gain, outcomes = torch.ones(rng.choice([3, 6, 9])), rng.choice([1, 1, 1, 2]), []
        with torch.set_grad_enabled(rng.random() < 0.8):
            for function, world in zip(functions, worlds, strict=True):
                world["config"] = config = world["Config"](gain)
                view, total = function(x, config)
                outcomes.append([view.shape, total, *(eval(read, world) for read in READS)])
        assert outcomes[0] == outcomes[1], "\n".join([source, *history])
    if " == 1: " not in source:  # it writes nothing, so nothing keeps it from being captured
        assert functions[1].ops
