"""Finds a term's elements in a kernship node's memory, adding copies where no view has them."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..errors import Site
from ..ir.events import Buffer, Copy, Derivation, Event, Fill, View
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import ONE, ZERO, Sizes, contiguous_strides
from ..tracing.memory import is_packed, root_view
from .terms import Term


def dense_view(dtype: torch.dtype, sizes: Sizes) -> View:
    return root_view(Buffer(dtype, sizes, tuple(range(len(sizes)))))


class Locator:
    """Called with a term, returns a view that holds it once `steps` have run.

    `buffer_of` gives the buffer that holds the term's `base`, densely and in the same order.
    """

    def __init__(
        self, domain: Domain, region: Region, site: Site, buffer_of: Callable[[Term], Buffer]
    ) -> None:
        self._domain, self._region, self._site, self._buffer_of = domain, region, site, buffer_of
        self.steps: list[Event] = []

    def __call__(self, term: Term) -> View:
        sizes, packed = term.sizes, contiguous_strides(term.sizes)
        if term.kind in ("full", "empty"):
            target = dense_view(term.dtype, sizes)
            self.steps.append(Fill(target, (*term.numbers, ZERO)[0], self._site))
            return target
        if term.base is term:
            return View(self._buffer_of(term), term.dtype, ZERO, sizes, packed)
        base = self(term.child)
        if term.kind == "cast":
            return self._copy(base, term.dtype)
        if term.kind in ("reshape", "bitcast", "strided") and not self._domain.proves(
            is_packed(base.sizes, base.strides, range(len(base.sizes))), self._region
        ):
            base = self._copy(base, base.dtype)
        offset, strides = base.offset, [*base.strides]
        dims = term.detail if isinstance(term.detail, tuple) else ()
        if term.kind in ("reshape", "bitcast"):
            strides = [*packed]
        elif term.kind == "strided":
            offset, strides = offset + term.numbers[0] * term.dtype.itemsize, [*term.numbers[1:]]
        elif term.kind == "permute":
            strides = [strides[dim] for dim in dims]
        elif term.kind == "expand":
            kept = zip(base.sizes, strides, strict=True)
            strides = [ZERO] * (len(sizes) - len(strides))
            strides += [ZERO if self._domain.equal(n, ONE, self._region) else s for n, s in kept]
        else:
            offset += term.numbers[0] * strides[dims[0]] * term.dtype.itemsize
            strides[dims[0] : dims[0] + 1] = [strides[dims[0]] * step for step in term.numbers[1:]]
        return replace(
            base,
            dtype=term.dtype,
            offset=offset,
            sizes=sizes,
            strides=tuple(strides),
            derivation=Derivation("strided", root_view(base.buffer)),
        )

    def _copy(self, source: View, dtype: torch.dtype) -> View:
        self.steps.append(Copy(target := dense_view(dtype, source.sizes), source, self._site))
        return target
