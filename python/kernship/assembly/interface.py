"""What the back ends of an export have in common: its names, its state and its signature."""

import base64
import functools
import json
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from ..errors import refusal
from ..ir.events import LaunchEvent, LayoutCall, LayoutEffect, Source, Trace
from ..ir.ops import Port
from ..runtime.tensors import overlapping
from ..serving.manifest import Manifest
from ..serving.scalars import carrier_names
from ..symbolic.functions import Sizes, contiguous_strides
from .analysis import Analysis
from .assembler import Assembly, TracedVariant
from .merging import common_result, merge_sizes
from .sharing import stored_sharing


def dense_port(name: str, dtype: torch.dtype, sizes: Sizes) -> Port:
    return Port(name, dtype, sizes, contiguous_strides(sizes))


def _calls_on_inputs(trace: Trace) -> Iterator[tuple[int, LayoutCall]]:
    sources = ((call.given.buffer.source, call) for call in trace.layout_calls)
    return ((source.index, call) for source, call in sources if source and source.is_input)


class ModelInterface:
    """How a traced model is called. The constructor refuses a model that no back end can take.

    The model's `state` is every argument or tensor of its own that it writes. The value that such
    a tensor has after a run is called "<name>.new".
    """

    def __init__(self, analysis: Analysis, name: str) -> None:
        self.analysis, self.name, self._job = analysis, name, analysis.job
        self._signature, self._domain = self._job.signature, self._job.signature.domain
        self._traces = traces = analysis.paths.traces
        if not self._signature.tensors:
            raise refusal("a model needs at least one tensor among its inputs", self._job.site)
        self._result = common_result(traces, self._domain, self._job.site)
        self.state = sorted(analysis.written, key=lambda s: (not s.is_input, s.index))
        self.names = self._name_sources()
        self._check_state()
        self.buffers = {self.names[s]: self.tensor(s) for s in self.state if not s.is_input}
        """The model's own tensors that it updates."""
        self.returned = self._returned_state()
        self.inputs = [
            dense_port(self.names[Source(True, i)], spec.dtype, spec.sizes)
            for i, spec in enumerate(self._signature.tensors)
        ]

    def tensor(self, source: Source) -> torch.Tensor:
        tensors = self._signature.examples if source.is_input else self._job.constants.tensors
        return tensors[source.index]

    def _name_sources(self) -> dict[Source, str]:
        """A unique name for each input and constant, from its argument or module attribute."""
        model = getattr(self._job.function, "__self__", self._job.function)
        known: dict[int, str] = {}
        for prefix, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
            own = (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
                *vars(module).items(),
            )
            for key, value in own:
                known.setdefault(id(value), f"{prefix}.{key}".lstrip("."))
        wanted = {Source(True, i): spec.name for i, spec in enumerate(self._signature.tensors)}
        for i, tensor in enumerate(self._job.constants.tensors):
            wanted[Source(False, i)] = known.get(id(tensor), f"constant{i}")
        names, taken = {}, {"output", "__metadata__"}  # safetensors keeps the second for itself
        taken |= {f"output{i}" for i in range(len(self._traces[0].outputs))}
        for symbol in self._signature.scalars:
            scalar = self._domain.variables[symbol].name
            taken.update(carrier_names(scalar, self._domain.is_float(symbol)))
        for source, name in wanted.items():
            while name in taken:
                name += "_"
            names[source] = name
            taken |= {name, f"{name}.new"}
        return names

    def _check_state(self) -> None:
        """Refuse a written tensor that Python also reads, or that shares memory with another."""
        site = self._job.site
        for source in self.state:
            name = self.names[source]
            if not source.is_input and source.index in self._job.constants.inspected:
                raise refusal(
                    f"{name} is both written and read into Python, which would freeze it", site
                )
        for pair in overlapping({source: self.tensor(source) for source in self.names}):
            written, other = pair if pair[0] in self.state else reversed(pair)
            if written in self.state:
                raise refusal(
                    f"{self.names[written]} is written and shares memory with "
                    f"{self.names[other]}; pass their common base once, and take the views inside",
                    site,
                )

    def _returned_state(self) -> dict[int, Source]:
        """The outputs, by position, that are an input tensor which the model wrote and returned."""
        returned = {}
        for index, view in enumerate(self._traces[0].outputs):
            source = view.buffer.source
            if (
                source
                and source.is_input
                and source in self.state
                and all(t.outputs[index] == t.inputs[source.index] for t in self._traces)
            ):
                returned[index] = source
        return returned

    @functools.cached_property
    def outputs(self) -> list[Port]:
        lead, ports = self._traces[0].outputs, []
        for index, view in enumerate(lead):
            sizes = merge_sizes({t: t.outputs[index].sizes for t in self._traces}, self._domain)
            name = "output" if len(lead) == 1 else f"output{index}"
            if index in self.returned:
                name = f"{self.names[self.returned[index]]}.new"
            ports.append(dense_port(name, view.dtype, sizes))
        return ports

    @property
    def tests_alignment(self) -> bool:
        """Whether the code was told that some address is aligned, and so may rely on that."""
        launches = (e for trace in self._traces for e in trace.events if isinstance(e, LaunchEvent))
        return any(view.buffer.alignment > 1 for launch in launches for view in launch.views)

    def _fixed_layouts(self) -> dict[str, list[int]]:
        """The inputs for which another layout would change the result, with the example's order.

        For instance, `x.contiguous().add_(1)` writes the caller's tensor only if it is contiguous.
        """
        fixed = set[int]()
        for trace in self._traces:
            writes = self.analysis.writes(trace)
            fixed |= trace.laid_out
            for index, call in _calls_on_inputs(trace):
                # Making a copy is its first write.
                is_written = writes[call.given.buffer] or writes[call.made] > 1
                if is_written or call.effect is LayoutEffect.ADDRESSES:
                    fixed.add(index)
        buffers = [view.buffer for view in self._traces[0].inputs]
        return {self.names[Source(True, i)]: [*buffers[i].order] for i in sorted(fixed)}

    @functools.cached_property
    def sharing(self) -> list[dict[str, Any]]:
        """How the results share memory with each other, the arguments and the model's state."""
        ports = {Source(True, i): port for i, port in enumerate(self.inputs)}
        orders = [spec.order for spec in self._signature.tensors]
        for buffer in (view.buffer for trace in self._traces for view in trace.outputs):
            if (source := buffer.source) and source in self.state and source not in ports:
                tensor = self.tensor(source)
                sizes = tuple(map(sympy.Integer, tensor.shape))
                ports[source] = dense_port(self.names[source], tensor.dtype, sizes)
                orders.append(buffer.order[: len(sizes)])
        sources = {source: index for index, source in enumerate(ports)}
        copied = {index for trace in self._traces for index, _ in _calls_on_inputs(trace)}
        copied = copied.union(*(trace.laid_out for trace in self._traces))
        layouts = {"orders": orders, "copied": sorted(copied)}
        cases = stored_sharing(
            self.analysis, self.name, [*ports.values()], sources, views_inputs=False
        )
        return [case | layouts if "layouts" in case else case for case in cases]

    def manifest(self) -> Manifest:
        """The manifest, without all that describes an ONNX graph or a file."""
        analysis = self.analysis
        signature = Assembly(
            analysis,
            self.name,
            [*self.inputs],
            self.outputs,
            analysis.refusals(),
            takes_scalars=True,
        )
        signature.add(TracedVariant((), self._signature.example, [], {}))
        metadata = json.dumps({"sharing": self.sharing} | analysis.call_rules())
        return Manifest(
            name=self.name,
            archs=[f"sm_{arch}" for arch in self._signature.archs],
            arguments=self._signature.trees,
            result=self._result,
            inputs=[port.name for port in self.inputs],
            scalars={},
            ranges={},
            outputs=[port.name for port in self.outputs],
            state={self.names[source]: f"{self.names[source]}.new" for source in self.state},
            aligned=[],
            layouts=self._fixed_layouts(),
            batching_obstacle="it has no ONNX graph",
            notes=analysis.notes(),
            signature=base64.b64encode(signature.finish(metadata=metadata).serialize()).decode(),
        )
