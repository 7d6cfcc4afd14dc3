"""Tells whether a difference from the eager model is one that two right programs could have.

No fixed tolerance can tell: rounding errors grow with a model's depth, and one of them can change
an argmax. So the eager model runs again with other rounding errors, with ties broken the other way,
and with other contents in unwritten memory. A right export is about as near as those runs are.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..errors import UserCodeError, VerificationError
from ..support import trees
from ..tracing import internals
from .comparing import as_numbers, compare, tolerance_for, widened

_JITTERED_RUNS = 6
_MARGIN = 4  # how many times as far from eager as the furthest jittered run an export may be
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These give values and their indices, and do not promise which of equal values comes first.
_SELECTIONS = {"kthvalue", "median", "mode", "nanmedian", "sort", "topk"}


type _Named = Mapping[str, torch.Tensor]


def check_within_rounding(
    actual: _Named, expected: _Named, rerun: Callable[["Jitter"], _Named], tf32: bool
) -> None:
    """Raise VerificationError if the example's results differ by more than rounding.

    `rerun` computes `expected` again, within the mode that it is given.
    """
    doubts: dict[str, tuple[Spread, VerificationError]] = {}
    for name, tensor in actual.items():
        try:
            compare(tensor, expected[name], tolerance_for(tensor, tf32), f"the example's {name}")
        except VerificationError as error:
            doubts[name] = Spread(expected[name]), error
    for number in range(_JITTERED_RUNS):
        if not doubts:
            return
        jittered = rerun(jitter := Jitter(number, tf32))
        if jitter.saw_a_race:
            raise UserCodeError("the example scatters several values to one element")
        for name, (spread, _) in [*doubts.items()]:
            spread.add(jittered[name])
            if spread.covers(actual[name]):
                del doubts[name]
    for _, failure in doubts.values():
        raise failure


class Jitter(internals.OperatorHook):
    """Within this mode, each operator's float results are off by about a rounding error.

    Runs 2n and 2n + 1 have opposite errors, so that one of them tips any close comparison. `tf32`
    says that float32 operators may have TF32's precision.
    """

    def __init__(self, run: int, tf32: bool) -> None:
        super().__init__(self._operate)
        self._run, self._tf32 = run, tf32
        self._generators: dict[torch.device, torch.Generator] = {}
        # Whether an operator wrote one element twice, which leaves the winner to chance.
        self.saw_a_race = False

    def _operate(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__ if operator.namespace == "aten" else ""
        named = internals.named_arguments(operator, args, kwargs)
        self.saw_a_race |= _writes_twice(name.strip("_"), named)
        if internals.is_mutating(operator) or operator.is_view:
            return operator(*args, **kwargs)
        if name in _SELECTIONS and self._run % 2 and "dim" in named and not named.get("stable"):
            tensor, dim = args[0], named["dim"]
            values, indices = operator(tensor.flip(dim), *args[1:], **kwargs)
            return values, (tensor.shape[dim] - 1 if tensor.dim() else 0) - indices
        result = operator(*args, **kwargs)
        given = {*map(internals.storage_id, _tensors((args, kwargs)))}
        for tensor in _tensors(result):
            if name in _ALLOCATIONS:
                numbers = as_numbers(tensor)
                numbers.fill_(torch.nan if numbers.is_floating_point() else self._run % 2)
            elif internals.storage_id(tensor) not in given:
                self.shake(tensor)
        return result

    def shake(self, tensor: torch.Tensor) -> None:
        """Add rounding errors in place."""
        tensor = as_numbers(tensor)
        if not tensor.is_floating_point() or tensor.itemsize == 1 or 0 in tensor.stride():
            return
        size = torch.finfo(tensor.dtype).eps * (1.5 if tensor.itemsize == 2 else 64)
        size = 2.0**-10 if self._tf32 and tensor.dtype == torch.float32 else size
        device = tensor.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._run // 2)
        exact = widened(tensor)
        noise = torch.empty_like(exact).uniform_(-1, 1, generator=self._generators[device])
        moved = (exact + exact * noise * (-size if self._run % 2 else size)).to(tensor.dtype)
        # Floats may become indices, which must stay valid. So whole numbers are left alone, and no
        # other number reaches the next whole one away from zero.
        whole = tensor.trunc()
        tensor.copy_(moved.where((tensor != whole) & (moved.trunc().abs() <= whole.abs()), tensor))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in trees.leaves(tree) if isinstance(leaf, torch.Tensor)]


def _writes_twice(name: str, named: dict[str, Any]) -> bool:
    """Whether this call is a scatter that assigns to some element more than once."""
    if named.get("accumulate") or "reduce" in named or "value" in named:
        return False
    if name not in ("index_copy", "index_put", "index_put_impl", "scatter"):
        return False
    counts = torch.zeros_like(named["self"], dtype=torch.int32)
    if name == "scatter":
        counts.scatter_add_(named["dim"], named["index"], counts.new_ones(named["index"].shape))
    elif name == "index_copy":
        counts.index_add_(named["dim"], named["index"], counts.new_ones(named["source"].shape))
    elif named["values"].numel() > 1:
        torch.ops.aten.index_put_(counts, named["indices"], counts.new_ones(()), True)
    return bool((counts > 1).any())


class _Distance(NamedTuple):
    unlike: int  # elements that differ where no size can be put on it: integers, NaN and infinities
    norm: float  # of the other differences


class Spread:
    """How far the jittered runs have moved one tensor from `expected`, its plain eager value."""

    def __init__(self, expected: torch.Tensor) -> None:
        self._expected = as_numbers(expected)
        self._defined = torch.ones_like(self._expected, dtype=torch.bool)
        self._furthest = _Distance(0, 0.0)

    def add(self, jittered: torch.Tensor) -> None:
        jittered = as_numbers(jittered)
        if jittered.is_floating_point():
            # Unwritten memory is NaN in a jittered run, and may be anything in the others.
            self._defined &= ~widened(jittered).isnan()
        found = self._distance(jittered)
        self._furthest = _Distance(*map(max, found, self._furthest))  # type: ignore[arg-type]

    def covers(self, actual: torch.Tensor) -> bool:
        found = self._distance(as_numbers(actual))
        return all(n <= _MARGIN * most for n, most in zip(found, self._furthest, strict=True))

    def _distance(self, tensor: torch.Tensor) -> _Distance:
        if not tensor.is_floating_point():
            return _Distance(int((tensor != self._expected).sum()), 0.0)
        a, b = widened(tensor), widened(self._expected)
        differs = self._defined & (a != b) & ~(a.isnan() & b.isnan())
        finite = a.isfinite() & b.isfinite()
        gaps = torch.where(differs & finite, a - b, 0)
        norm = torch.linalg.vector_norm(gaps, dtype=torch.float64)
        return _Distance(int((differs & ~finite).sum()), float(norm))
