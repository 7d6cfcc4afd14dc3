"""Describes a complex tensor as a view of pairs of real numbers.

No buffer of a trace is complex. A complex tensor of sizes `s` is a view, with a derivation of kind
"complex", of a real view of sizes `(*s, 2)`. Only that real view takes part in computations.
"""

import dataclasses

import sympy

from ..ir.events import Derivation, View
from ..symbolic.functions import ONE

_TWO = sympy.Integer(2)


def as_pairs(view: View) -> View:
    """The real view behind a complex one, like `torch.view_as_real`. A real view is unchanged."""
    if not view.dtype.is_complex:
        return view
    if view.derivation is None:
        return _layout_of_pairs(view, Derivation("strided", view))
    return view.derivation.parent


def on_pairs(view: View) -> View:
    """Restate a new view so that it derives from real views only, apart from its last step.

    A complex view with no derivation stands for a new allocation, and gets a real buffer.
    """
    step = view.derivation
    if not (view.dtype.is_complex or (step and step.parent.dtype.is_complex)):
        return view
    if step is None:
        buffer = dataclasses.replace(
            view.buffer,
            dtype=view.dtype.to_real(),
            sizes=(*view.sizes, _TWO),
            order=(*view.buffer.order, len(view.sizes)),
        )
        view = dataclasses.replace(view, buffer=buffer)
    else:
        step = dataclasses.replace(step, parent=as_pairs(step.parent))
        if step.kind == "permute":
            step = dataclasses.replace(step, dims=(*step.dims, len(step.dims)))
        elif step.kind == "bitcast":
            same = view.dtype.to_real() == step.parent.dtype
            step = Derivation("reshape" if same else "strided", step.parent)
    if view.dtype.is_complex:
        step = Derivation("complex", _layout_of_pairs(view, step))
    return dataclasses.replace(view, derivation=step)


def _layout_of_pairs(view: View, derivation: Derivation | None) -> View:
    strides = (*(2 * stride for stride in view.strides), ONE)
    sizes = (*view.sizes, _TWO)
    return View(view.buffer, view.dtype.to_real(), view.offset, sizes, strides, derivation)
