"""Turns OpInfo's samples into functions of tensors, and selects among them by a seed."""

import dataclasses
import functools
import random
import re

import numpy as np
import torch
from torch.utils import _pytree as pytree


def operators(pattern):
    """OpInfo's entries by name. Importing them takes seconds, and changes PyTorch's settings."""
    from torch.testing._internal import common_methods_invocations as database

    # Random operators are wrapped in a call of torch.manual_seed, which is no part of them.
    database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    return {op.full_name: op for op in database.op_db if re.fullmatch(pattern, op.full_name)}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=32)
def _samples(entry, dtype, seed):
    """They are made on the CPU, so that a failure on a GPU can be repeated without one."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        samples = entry.op.sample_inputs("cpu", dtype, set_seed=False)
        return [(sample.input, tuple(sample.args), dict(sample.kwargs)) for sample in samples]
    except (RuntimeError, AssertionError):  # making them takes an operator that the CPU lacks
        return []


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One operator of OpInfo."""

    op: object

    def dtypes(self):
        """Those that CUDA supports, with float32 first."""
        supported = self.op.supported_dtypes("cuda")
        return sorted(supported, key=lambda dtype: (dtype != torch.float32, name_of(dtype)))

    def selection(self, options):
        """The dtype and index of each sample to run, in a seeded order."""
        chance, dtypes = random.Random(f"{options.seed} {self.op.full_name}"), self.dtypes()
        if options.dtypes and options.dtypes != ["all"]:
            dtypes = [dtype for dtype in dtypes if name_of(dtype) in options.dtypes]
        count = len(_samples(self, dtypes[0], options.seed)) if dtypes else 0
        indices = chance.sample(range(count), count)[: options.samples]
        for index in indices if options.index is None else [options.index] * (count > 0):
            others = dtypes[1:]
            if others and not options.dtypes:
                others = [chance.choice(others)]
            yield from ((dtype, index) for dtype in (dtypes[0], *others))

    def case(self, dtype, index, seed):
        """Some dtypes have fewer samples than others, so the index wraps round."""
        if not (samples := _samples(self, dtype, seed)):
            return None
        first, args, kwargs = samples[index % len(samples)]
        if self.op.is_factory_function or self.op.name.startswith("signal.windows"):
            kwargs = kwargs | {"device": "cpu"}
        leaves, structure = pytree.tree_flatten((first, args, kwargs))
        return Case(self, dtype, index, seed, leaves, structure)


@dataclasses.dataclass
class Case:
    """One sample. Its tensors are inputs, and its other arguments are constants."""

    entry: Entry
    dtype: torch.dtype
    index: int
    seed: int
    leaves: list
    structure: pytree.TreeSpec

    @property
    def name(self):
        return self.entry.op.full_name

    @property
    def tensors(self):
        """A sample that has none gets an unused one, since a model must have an input."""
        tensors = [leaf.detach() for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        return tensors or [torch.zeros(1, dtype=torch.bool)]

    @property
    def arguments(self):
        """The positional arguments and the named ones."""
        first, args, kwargs = pytree.tree_unflatten(self.leaves, self.structure)
        return (first, *args), kwargs

    @property
    def is_elementwise(self):
        return type(self.entry.op).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")

    def chance(self, purpose):
        return random.Random(f"{self.seed} {self.name} {self.dtype} {self.index} {purpose}")

    def data_positions(self):
        """Which tensors hold data, as opposed to indices, lengths or masks."""
        tensors = self.tensors
        floats = {i for i, t in enumerate(tensors) if t.is_floating_point() or t.is_complex()}
        own = {i for i, t in enumerate(tensors) if t.dtype == self.dtype} - floats
        if own and self.entry.dtypes()[0] == torch.float32:
            # An integer tensor holds data if the same sample in float32 has floats in its place.
            twin = self.entry.case(torch.float32, self.index, self.seed).tensors
            alike = len(twin) == len(tensors)
            own = {i for i in own if (twin[i].is_floating_point() if alike else i == 0)}
        return floats | own

    def function(self, device, retype=lambda dtype: dtype):
        """The sample as a function from tensors to a flat tuple of results."""

        def constant(leaf):
            if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf == "cpu"):
                return device
            return retype(leaf) if isinstance(leaf, torch.dtype) else leaf

        slots = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        constants = [None if i in slots else constant(x) for i, x in enumerate(self.leaves)]
        operator, structure = self.entry.op.op, self.structure

        def sample(*tensors):
            given = dict(zip(slots, tensors, strict=False))
            leaves = [given.get(i, leaf) for i, leaf in enumerate(constants)]
            first, args, kwargs = pytree.tree_unflatten(leaves, structure)
            return tuple(pytree.tree_leaves(operator(first, *args, **kwargs)))

        return sample

    def __str__(self):
        def brief(leaf):
            is_tensor = isinstance(leaf, torch.Tensor)
            return f"{name_of(leaf.dtype)}{[*leaf.shape]}" if is_tensor else leaf

        return f"{self.name}{pytree.tree_map(brief, self.arguments)}"
