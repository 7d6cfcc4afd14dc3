"""Gives the separate outputs of a captured op or an export the sharing that they had in eager.

Other hosts need each output in a buffer of its own. For a call from Python, the op's metadata lists
a case under "sharing" for each way in which the results can share memory:
- "objects": for each output, the first tensor that is the same Python object. Tensors are numbered
  inputs first, and then outputs.
- "layouts": an op without steps that accepts the calls of this case. Each of its outputs that is a
  view, or that has a view, gives the eager layout of a result. Absent if nothing needs rearranging.
- "orders": for each input of an export, the order of its dimensions in the example's memory.
- "copied": the inputs of an export of which the code makes a copy in some layouts.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _native
from ..errors import Error, GuardError, refusal
from .tensors import described, output_dtypes
from .views import view_in_layout, view_of


class Sharing:
    """The stored cases of one op or export. Raises ValueError if they are damaged."""

    def __init__(self, cases: Any, signature: _native.OpData) -> None:
        inputs, outputs = len(signature.inputs), len(signature.outputs)
        try:
            self._cases = [_Case(case, inputs, outputs) for case in cases]
        except (Error, KeyError, TypeError) as error:
            raise ValueError(f"the sharing of its results cannot be read: {error}") from None
        self.rearranges = any(case.binding for case in self._cases)
        """Whether a call must `restore` its outputs. Otherwise the next two lists say it all."""
        objects = self._cases[0].objects if self._cases and not self.rearranges else []
        self.firsts = [n - inputs if n >= inputs else i for i, n in enumerate(objects)]
        """For each output, the first one that is the same object."""
        self.firsts += range(len(objects), outputs)
        self.new_views = [number >= inputs for number in objects]
        """For each output, whether it is not an argument itself. Empty if that was not stored."""

    def restore(
        self,
        outputs: Sequence[torch.Tensor],
        given: Sequence[torch.Tensor],
        bound: Sequence[torch.Tensor],
        scalars: Sequence[Any],
        state: Mapping[str, torch.Tensor],
    ) -> Sequence[torch.Tensor]:
        """The results of a call on `given`, which ran on `bound`: the same tensors, or copies.

        `state` has the model's own tensors, of which results may be views too.
        """
        if not self.rearranges:
            return outputs
        held = [state[name] for name in self._cases[0].names[len(given) :]]
        given, tensors, objections = [*given, *held], described([*bound, *held]), []
        for case in self._cases:
            try:
                layouts = case.binding.infer(tensors, [*scalars]) if case.binding else []
            except GuardError as error:
                objections.append(str(error))
            else:
                return case.restore(outputs, given, layouts)
        raise refusal("; ".join(objections), kind=GuardError)


class _Case:
    """One way in which the results share memory."""

    def __init__(self, stored: dict[str, Any], inputs: int, outputs: int) -> None:
        self.objects: list[int] = stored["objects"]
        self.binding = None
        self._orders, self._copied = stored.get("orders"), {*stored.get("copied", ())}
        self.names: list[str] = []
        ranks = None
        if "layouts" in stored:
            op = _native.Op.parse(base64.b64decode(stored["layouts"]))
            data, self.binding = op.data(), _native.Binding(op)
            self._bases, self._dtypes = [o.input for o in data.outputs], output_dtypes(data)
            self.names = [item.name for item in data.inputs]
            inputs, ranks = len(data.inputs), [[*range(len(i.sizes))] for i in data.inputs]
        if (
            len(self.objects) > outputs
            or any(n not in range(inputs + i + 1) for i, n in enumerate(self.objects))
            or (self.binding and not len(self._bases) >= len(self.objects) == outputs)
            or (self._orders and [*map(sorted, self._orders)] != ranks)
        ):
            raise ValueError("the sharing of its results does not fit its signature")

    def restore(
        self, outputs: Sequence[torch.Tensor], given: Sequence[torch.Tensor], layouts: list[Any]
    ) -> list[torch.Tensor]:
        inputs, made = len(given), [*outputs]
        bases = {base - inputs for base in self._bases if base >= inputs}
        for index in sorted(bases):
            sizes, strides, _ = layouts[index]
            if index < len(outputs) and outputs[index].stride() == tuple(strides):
                continue
            base = outputs[0].new_empty_strided(sizes, strides, dtype=self._dtypes[index])
            if index < len(outputs):
                made[index] = fill(base, outputs[index])
            else:
                made.append(base)
        for index, (output, number) in enumerate(zip(outputs, self.objects, strict=True)):
            source = self._bases[index]
            if inputs <= number < inputs + index:
                made[index] = made[number - inputs]
            elif source >= inputs:
                view = view_of(made[source - inputs], output.dtype, *layouts[index])
                # A base that is a result has all the values already.
                made[index] = view if source - inputs < len(outputs) else fill(view, output)
            elif source >= 0:
                part = self._of_input(given, source, number, output.dtype, layouts[index])
                # The output may be a view of the host's copy of that input, as may other outputs.
                made[index] = _copy_of(output) if part is None else part
        return made[: len(outputs)]

    def _of_input(
        self,
        given: Sequence[torch.Tensor],
        index: int,
        number: int,
        dtype: torch.dtype,
        layout: Any,
    ) -> torch.Tensor | None:
        """A result that is an input or views it. None if eager may copy an input so laid out."""
        tensor = given[index]
        if not self._orders or tensor.permute(self._orders[index]).is_contiguous():
            return tensor if number < len(given) else view_of(tensor, dtype, *layout)
        if index in self._copied:
            return None
        if number < len(given):
            return tensor
        return view_in_layout(tensor, self._orders[index], dtype, *layout)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return fill(tensor.new_empty(tensor.shape), tensor)


def fill(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Copy `values` into `target`, which may be expanded, and return `target`."""
    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
    raw = torch.uint8 if target.itemsize == 1 else target.dtype  # PyTorch cannot copy all of these
    target[once].view(raw).copy_(values[once].view(raw))
    return target
