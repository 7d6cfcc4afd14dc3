"""The tensors that a case runs on: its own, with special values among them, and at other sizes."""

import math

import torch

from kernship.runtime.tensors import scratch_copies

from . import rules

_SHARE = 0.3  # of a tensor's elements that become special
_LARGE = [2**24 + 1, 2**24 + 2, 2**31 + 2**8, 2**40 + 2**17, 2**53 + 1]


def _special_floats(limits):
    subnormal = limits.smallest_normal / 4
    large = [float(n) for n in (1000, 30000, *_LARGE) if n <= limits.max]
    return {
        "NaN": [math.nan],
        "infinities": [math.inf, -math.inf],
        "signed zeros": [0.0, -0.0],
        "tiny values": [1e-4, 1e-8, -1e-8, 1e-20, limits.smallest_normal, subnormal, -subnormal],
        "large integers": [*large, *(-n for n in large)],
    }


def _special_values(kind, dtype):
    if dtype.is_floating_point:
        return _special_floats(torch.finfo(dtype))[kind]
    if kind != "large integers" or dtype == torch.bool:
        return []
    # Not the least integer: dividing that by -1 is undefined, and stops a CPU.
    limits = torch.iinfo(dtype)
    values = [limits.max, limits.max - 1, *(n for n in _LARGE if n < limits.max)]
    return [*values, *(-n for n in values if limits.min < 0)]


def _seeded(case, tensors, kind):
    """Copies of the tensors with values of this kind among their data, or None if none fit."""
    chance, copies, changed = case.chance(kind), scratch_copies(tensors, torch.device("cpu")), False
    for position in sorted(case.data_positions() - rules.unseeded(case, kind)):
        tensor = copies[position]
        dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
        # Writing to the storage serves every layout, expanded tensors included.
        memory = torch.empty(0, dtype=dtype).set_(tensor.untyped_storage())
        if tensor.numel() and (values := _special_values(kind, dtype)):
            # Vary the share, as many NaNs would leave no row of a reduction without one.
            count = math.ceil(len(memory) * _SHARE * chance.random() ** 2)
            places = chance.sample(range(len(memory)), count)
            special = torch.tensor(chance.choices(values, k=count), dtype=dtype)
            bits = getattr(torch, f"int{8 * dtype.itemsize}")  # some dtypes have no index_put
            memory.view(bits)[places] = special.view(bits)
            changed = True
    return copies if changed else None


class Variants:
    """A case's inputs. If `dynamic`, all dimensions of one seeded size may vary together."""

    def __init__(self, case, dynamic):
        self._case, self.example = case, case.tensors
        sizes = sorted({size for tensor in self.example for size in tensor.shape if size > 1})
        self._size = case.chance("size").choice(sizes) if dynamic and sizes else None
        if self._size:  # an op keeps the layout of its example, which other sizes must share
            self.example = [t.clone(memory_format=torch.contiguous_format) for t in self.example]

    def _varying(self, tensor):
        return [dim for dim, size in enumerate(tensor.shape) if size == self._size]

    @property
    def dynamic_shapes(self):
        if not self._size:
            return None
        size = torch.export.Dim("size", min=0, max=2 * self._size + 3)
        return tuple(dict.fromkeys(self._varying(t), size) or None for t in self.example)

    def _resized(self, tensor, size):
        for dim in self._varying(tensor):
            tensor = tensor[(slice(None),) * dim + (torch.arange(size) % self._size,)]
        return tensor.contiguous()

    def __iter__(self):
        """Each variant but the example: its name and its tensors."""
        for kind in _special_floats(torch.finfo()):
            if tensors := _seeded(self._case, self.example, kind):
                yield kind, tensors
        for size in (0, 1, self._size + 3) if self._size else ():
            if rules.may_resize(self._case, size):
                yield f"size {self._size} as {size}", [self._resized(t, size) for t in self.example]
