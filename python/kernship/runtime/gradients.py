"""Makes a gradient through an op or an export an error, so that it is never silently left out.

Neither has a backward pass. If an input needs a gradient, the call still runs, but every tensor
that it makes or writes joins autograd's graph through a node whose backward pass raises.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..errors import Site, UnsupportedError, refusal, summary, user_site
from . import internals
from .containers import tensors_in

_ADVICE = "Call it under torch.no_grad(), or detach its inputs, if no gradient should pass"


class _NoBackward(torch.autograd.Function):
    """Links `outputs` to `inputs` in autograd's graph. An output that is an input was written."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[str, Site], outputs: list[torch.Tensor], *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*(output for output in outputs if output is inputs[0]))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        name, site = ctx.call
        raise refusal(
            f"a gradient is needed through this call of {name}, which has no backward pass. "
            f"{_ADVICE}; otherwise call it from a torch.autograd.Function that has a backward",
            site,
            kind=UnsupportedError,
        )


def barrier(
    name: str, names: Sequence[str], tensors: Sequence[torch.Tensor], written: Collection[int]
) -> "Barrier | None":
    """The `Barrier` for a call that is about to run, or None if no input needs a gradient.

    `names` are those of `tensors`, and `written` has the indices of those that the call writes. A
    forward-mode gradient would be due during the call, so an input with a tangent is refused.
    """
    for input_name, tensor in zip(names, tensors, strict=True) if internals.in_dual_level() else ():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise refusal(
                f"{input_name} has a forward-mode gradient, which {name} cannot carry on; "
                "detach it if no gradient should pass"
            )
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return Barrier(name, names, tensors, written)
    return None


class Barrier:
    """Stops backward passes at one call. Run the call on `tensors`, then `close` its result."""

    def __init__(
        self,
        name: str,
        names: Sequence[str],
        tensors: Sequence[torch.Tensor],
        written: Collection[int],
    ) -> None:
        self._call = (name, user_site())
        # Autograd records a write to a view in the history of the tensor that it is a view of.
        owners = [internals.base_of(t) if i in written else t for i, t in enumerate(tensors)]
        sources = [tensor for tensor in owners if tensor.requires_grad]
        # A leaf such as a parameter can have no history. Writing one starts it afresh, as an
        # optimiser's step does, and loses a gradient only if other inputs need one.
        restarted = {id(owners[i]) for i in written if _is_parameter(owners[i])}
        flows = any(id(tensor) not in restarted for tensor in sources)
        changed = [i for i in written if flows and _is_differentiable(owners[i])]
        for i in changed:
            if id(owners[i]) in restarted or owners[i].is_inference():
                kind = "a leaf that needs a gradient"
                kind = kind if id(owners[i]) in restarted else "an inference tensor"
                raise refusal(
                    f"{name} writes {names[i]}, which is {kind}, so the gradient of its other "
                    f"inputs would be lost. {_ADVICE}"
                )
        self._changed = {id(owners[i]): owners[i] for i in changed}
        # The call may return an input as it is. Unless that input is put behind the barrier itself,
        # the call gets a detached one, so that the result can have a history of its own.
        self.tensors = [
            t.detach() if t.requires_grad and i not in changed else t for i, t in enumerate(tensors)
        ]
        self._given = {*map(id, tensors)}
        # Link to the inputs' histories now, since the call's writes change them.
        try:
            (self._link,) = _NoBackward.apply(self._call, [sources[0].new_empty(0)], *sources)
        except RuntimeError as error:
            raise refusal(
                f"autograd cannot follow an input of {name}: {summary(error)} {_ADVICE}"
            ) from error

    def close[Result](self, result: Result) -> Result:
        """Put the call's results, and the inputs that it wrote, behind the barrier."""
        made = {
            id(leaf): leaf
            for leaf in tensors_in(result)
            if _is_differentiable(leaf) and id(leaf) not in self._given
        }
        if made:
            _NoBackward.apply(self._call, [*made.values()], self._link)
        for tensor in self._changed.values():
            _NoBackward.apply(self._call, [tensor], tensor, self._link)
        return result


def _is_parameter(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _is_differentiable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
