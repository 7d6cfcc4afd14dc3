"""Writes ops in the format of src/op/op.fbs. No other Python code fills the format's tables."""

import sympy

from .. import _native
from .._native import ExprKind, ParamKind, StepKind, SymbolKind
from ..errors import FormatError, UnsupportedError
from ..symbolic.encoding import Encoder
from ..symbolic.functions import ZERO, Expr
from .dtypes import dtype_code
from .launches import Alternative, Binary, Pointer, TensorMap
from .ops import (
    HeldTensor,
    LaunchStep,
    MemoryStep,
    OpSpec,
    Place,
    Port,
    ProductStep,
    SlotPlaces,
    Variant,
)


def write(spec: OpSpec) -> _native.Op:
    """Build the native op. It goes through the same verifier as an op loaded from a file."""
    try:
        return _native.Op.build(_Writer(spec).tables())
    except FormatError as error:  # no file is at fault: the op is past one of the format's limits
        raise UnsupportedError(str(error)) from None


def symbols_used(spec: OpSpec) -> set[sympy.Symbol]:
    """The symbols that appear anywhere in the op."""
    writer = _Writer(spec)
    writer.tables()
    return writer.declared


def _held(tensor: HeldTensor) -> _native.Held:
    code, bits = dtype_code(tensor.dtype)
    return _native.Held(
        name=tensor.name,
        dtype_code=code,
        dtype_bits=bits,
        sizes=tensor.sizes,
        strides=tensor.strides,
        written=tensor.written,
        alignment=tensor.alignment,
    )


class _Writer:
    """Converts one `OpSpec` into the format's tables, collecting its symbols and binaries."""

    def __init__(self, spec: OpSpec) -> None:
        self._spec = spec
        self.declared: set[sympy.Symbol] = set()
        self._binaries: dict[Binary, int] = {}
        self._addresses = {
            place.address: (place, port)
            for place, port in (
                *((Place("input", i), port) for i, port in enumerate(spec.inputs)),
                *((Place("output", i), port) for i, port in enumerate(spec.outputs)),
            )
        }
        self._encode = Encoder(self._declare)
        # Expression 0 is the default of every field, so it has to exist.
        self._encode(ZERO)
        # A call passes its scalars in the order in which they are declared.
        for scalar in spec.scalars:
            self._encode(scalar)

    def tables(self) -> _native.OpData:
        spec = self._spec
        inputs = [
            _native.Input(**self._port(p), access=p.access, storage=p.storage, same_as=p.same_as)
            for p in spec.inputs
        ]
        outputs = [
            _native.Output(**self._port(p), input=p.view_of, offset=self._encode(p.offset))
            for p in spec.outputs
        ]
        variants = [*map(self._variant, spec.variants)]
        return _native.OpData(
            name=spec.name,
            symbols=self._encode.pool.symbols(),
            exprs=self._encode.pool.exprs(),
            inputs=inputs,
            outputs=outputs,
            variants=variants,
            archs=spec.archs,
            binaries=[
                _native.Binary(
                    entry=b.entry, arch=b.arch, cubin=b.cubin, ptx=b.ptx, source=b.source
                )
                for b in self._binaries
            ],
            metadata=spec.metadata,
            held=[*map(_held, spec.held)],
        )

    def _declare(self, symbol: sympy.Symbol) -> _native.Symbol:
        self.declared.add(symbol)
        if symbol not in self._addresses:
            return self._spec.variables[symbol].declaration()
        place, port = self._addresses[symbol]
        name, buffer = f"address({port.name})", self._buffer(place)
        return _native.Symbol(name=name, kind=SymbolKind.Address, max=255, buffer=buffer)

    def _buffer(self, place: Place) -> int:
        """The format numbers all buffers in one sequence, with the kinds in this order."""
        spec = self._spec
        first = {"input": 0, "output": len(spec.inputs)}
        first["held"] = first["output"] + len(spec.outputs)
        first["temporary"] = first["held"] + len(spec.held)
        return first[place.kind] + place.number

    def _pointer(self, place: Place, offset: Expr) -> _native.Pointer:
        return _native.Pointer(self._buffer(place), self._encode(offset))

    def _port(self, port: Port) -> dict[str, object]:
        code, bits = dtype_code(port.dtype)
        return {
            "name": port.name,
            "dtype_code": code,
            "dtype_bits": bits,
            "sizes": [*map(self._encode, port.sizes)],
            "strides": [*map(self._encode, port.strides)],
        }

    def _variant(self, variant: Variant) -> _native.Variant:
        if variant.refusal:
            guard = self._refusal_guard(variant.guard)
            return _native.Variant(guard=guard, refusal=variant.refusal)
        steps = [*map(self._step, variant.steps)]
        temporaries = [*map(self._encode, variant.temporaries)]
        return _native.Variant(
            guard=self._encode(variant.guard), temporaries=temporaries, steps=steps
        )

    def _refusal_guard(self, condition: Expr) -> int:
        """Encode a refusing variant's guard so that it is false if the SM count is unknown.

        Hosts also infer shapes without a GPU, and pass a multiprocessor count of 0 to do so. A
        refusal that depends on the count must not apply then.
        """
        encode, variables = self._encode, self._spec.variables
        guard = encode(condition)
        for symbol in condition.free_symbols & variables.keys():
            if variables[symbol].kind == SymbolKind.Multiprocessors:
                guard = encode.node(ExprKind.Select, encode(symbol), guard, encode(ZERO))
        return guard

    def _step(self, step: LaunchStep | ProductStep | MemoryStep) -> _native.Step:
        if isinstance(step, LaunchStep):
            return self._launch(step)
        return self._product(step) if isinstance(step, ProductStep) else self._memory(step)

    def _product(self, step: ProductStep) -> _native.Step:
        encode, product, matrices = self._encode, step.product, []
        for matrix in product.matrices:
            code, bits = dtype_code(matrix.dtype)
            matrices.append(
                _native.Matrix(
                    role=matrix.role,
                    start=self._pointer(step.places[matrix.start.slot], matrix.start.offset),
                    dtype_code=code,
                    dtype_bits=bits,
                    by_columns=matrix.by_columns,
                    leading=encode(matrix.leading),
                    batch_stride=encode(matrix.batch_stride),
                )
            )
        table = _native.Product(
            batches=encode(product.batches),
            rows=encode(product.rows),
            columns=encode(product.columns),
            depth=encode(product.depth),
            matrices=matrices,
            alpha=product.alpha,
            beta=product.beta,
            fast=product.fast,
            scratch=-1 if product.scratch_bytes == 0 else self._buffer(step.places[None]),
        )
        return _native.Step(
            kind=StepKind.Product, name="a matrix product", site=step.site, product=[table]
        )

    def _memory(self, step: MemoryStep) -> _native.Step:
        return _native.Step(
            kind=StepKind.Copy if step.source else StepKind.Fill,
            name="a copy" if step.source else "a fill",
            site=step.site,
            target=self._pointer(*step.target),
            source=self._pointer(*(step.source or step.target)),
            bytes=self._encode(step.bytes),
            pattern=int.from_bytes(step.pattern, "little"),
            pattern_bytes=len(step.pattern),
        )

    def _launch(self, step: LaunchStep) -> _native.Step:
        alternatives = [self._alternative(*pair, step.places) for pair in step.alternatives]
        return _native.Step(
            kind=StepKind.Launch, name=step.name, site=step.site, alternatives=alternatives
        )

    def _alternative(
        self, guard: Expr, alternative: Alternative, places: SlotPlaces
    ) -> _native.Alternative:
        encode, params, maps = self._encode, [], list[_native.TensorMap]()
        for param in alternative.params:
            value, index = param.value, 0
            if isinstance(value, TensorMap):
                maps.append(self._tensor_map(value, places))
                value, index = ZERO, len(maps) - 1
            elif isinstance(value, Pointer):
                value, index = value.offset, self._buffer(places[value.slot])
            is_float = param.kind in (ParamKind.Float, ParamKind.BFloat)
            params.append(
                _native.Param(
                    name=param.name,
                    kind=param.kind,
                    bytes=param.bytes,
                    value=(encode.real if is_float else encode)(ZERO if value is None else value),
                    index=index,
                    member_at=param.member_at,
                )
            )
        return _native.Alternative(
            label=alternative.label,
            guard=encode(guard),
            binary=self._binaries.setdefault(alternative.binary, len(self._binaries)),
            grid=_native.Dim3(*map(encode, alternative.grid)),
            block=_native.Dim3(*map(encode, alternative.block)),
            cluster=_native.Dim3(*map(encode, alternative.cluster)),
            shared_bytes=encode(alternative.shared_bytes),
            cooperative=alternative.cooperative,
            pdl=alternative.pdl,
            params=params,
            tensor_maps=maps,
        )

    def _tensor_map(self, source: TensorMap, places: SlotPlaces) -> _native.TensorMap:
        return _native.TensorMap(
            base=self._pointer(places[source.base.slot], source.base.offset),
            dtype=source.dtype,
            sizes=[*map(self._encode, source.sizes)],
            strides=[*map(self._encode, source.strides)],
            box=source.box,
            element_strides=source.element_strides or [1] * len(source.box),
            interleave=source.interleave,
            swizzle=source.swizzle,
            l2_promotion=source.l2_promotion,
            oob_fill=source.oob_fill,
        )
