"""The inputs of an engine build, and checks that TensorRT supports a model's dtypes and ranks."""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch

from .. import _native, emulation
from ..errors import UnavailableError, UnsupportedError
from ..serving import bundle
from ..serving.manifest import Manifest
from ..serving.tf32 import Tf32Rule
from .release import Release, import_tensorrt, installed

# The dtypes that a plugin can be given in every supported release.
_ALWAYS = {"float32", "float16", "int32"}
# These need TensorRT 10. TensorRT 8 silently narrows int64, and has int8 only as a quantised type.
_FROM_10 = {"bfloat16", "float8_e4m3fn", "int8", "int64"}
# These can be a model's inputs and outputs, but must be cast before they reach a plugin.
_CAST = {"bool", "uint8"}
_MAX_RANK = 8


class EngineRecipe:
    """All that determines an engine: the export, the GPU, the TensorRT release and the options.

    `model` is the exported model, with the node attributes that depend on this TensorRT filled in.
    `tf32` follows PyTorch's settings unless it is given.
    """

    def __init__(self, path: Path, device: torch.device, tf32: bool | None = None) -> None:
        trt, self.release = import_tensorrt(), installed()
        if emulation.active_arch() is not None and not getattr(trt, "emulated", False):
            raise UnavailableError("TensorRT needs a GPU, and cannot run under kernship.emulate()")
        self.path, self.device = path, device
        self.model, self.manifest = bundle.read(path)
        check_types(self.model, self.manifest, self.release)
        self.api = self.release.choose_api(self.manifest.plugin_api)
        self.tf32 = Tf32Rule(self.model).allows() if tf32 is None else tf32
        gpu, arch, _, _ = _native.device_info(device.index or 0)
        self.machine = re.sub(r"[^\w.]+", "-", f"trt{trt.__version__} {gpu} sm_{arch}")
        self.aliased: set[str] = set()
        """The state outputs that must be bound to the same buffer as their input."""
        for node in _ours(self.model):
            if self.api == "v2" and self.release.major >= 10:
                node.attribute.append(onnx.helper.make_attribute("plugin_version", "1-v2"))
            if self.api == "v3" and self.release.has_aliasing:
                self._alias_state(node)

    @property
    def stem(self) -> str:
        """The start of the engine's file name."""
        return f"{self.manifest.stem}.{self.machine}-{self.api}{'-tf32' * self.tf32}"

    def _alias_state(self, node: onnx.NodeProto) -> None:
        """Tell TensorRT which of the node's outputs update a state input in place.

        Only state is aliased, because TensorRT would just as readily let a node overwrite any other
        input of the caller's.
        """
        pairs = zip(node.input, node.output, strict=False)
        found = {
            i: new for i, (old, new) in enumerate(pairs) if self.manifest.state.get(old) == new
        }
        if not found:
            return
        outputs = _native.Op.parse(bundle.op_of(node)).data().outputs
        # The attribute is a bit mask, and TensorRT's ONNX parser truncates integers to 32 bits.
        kept = [i for i in found if i < 31 and outputs[i].input == i]
        self.aliased |= {found[i] for i in kept}
        for attribute in node.attribute:
            if attribute.name == "aliased":
                attribute.i = sum(1 << i for i in kept)


def _ours(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for node in bundle.nodes(model.graph) if node.domain == bundle.DOMAIN)


def check_types(model: onnx.ModelProto, manifest: Manifest, release: Release) -> None:
    """Refuse dtypes and ranks that TensorRT would reject with an obscure error, or would narrow."""
    passable = _ALWAYS | _FROM_10 if release.major >= 10 else _ALWAYS

    def check(what: str, dtype: str, rank: int, allowed: set[str]) -> None:
        if rank > _MAX_RANK:
            raise UnsupportedError(f"{what} has {rank} dimensions, and TensorRT allows {_MAX_RANK}")
        if dtype in allowed:
            return
        if dtype in _CAST:
            advice = "; export again with 'tensorrt' among the back ends"
            raise UnsupportedError(
                f"{what} is {dtype}, which TensorRT cannot pass to a plugin"
                + advice * ("tensorrt" not in manifest.backends)
            )
        lack = "needs TensorRT 10 or later" if dtype in _FROM_10 else "TensorRT does not have"
        raise UnsupportedError(f"{what} is {dtype}, which {lack}")

    for value in (*model.graph.input, *model.graph.output):
        kind, is_state = value.type.tensor_type, value.name in manifest.state
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        what = f"the state {value.name}" if is_state else value.name
        check(what, dtype, len(kind.shape.dim), passable if is_state else passable | _CAST)
    for text, name in {bundle.op_of(node): node.name for node in _ours(model)}.items():
        op = _native.Op.parse(text).data()
        ports: list[_native.Input | _native.Output] = [*op.inputs, *op.outputs]
        for port in ports:
            dtype = _native.dtype_name(port.dtype_code, port.dtype_bits)
            check(f"{port.name} of node {name}", dtype, len(port.sizes), passable)
    if manifest.has_float64:
        raise UnsupportedError(
            "an ordinary operator works in float64, which TensorRT does not have"
        )
    if release.major < 10 and has_half(model.graph) and (node := _float32_node(model)):
        raise UnsupportedError(
            f"the model has float16, and TensorRT {release} could then run its float32 operator "
            f"{node.op_type} in float16 too; use TensorRT 10 or later"
        )


def _named(graph: onnx.GraphProto, dtype: int) -> set[str]:
    """The values that the graph declares with this dtype."""
    values = (*graph.input, *graph.output, *graph.value_info)
    return {value.name for value in values if value.type.tensor_type.elem_type == dtype}


def has_half(graph: onnx.GraphProto) -> bool:
    return bool(_named(graph, onnx.TensorProto.FLOAT16))


def _float32_node(model: onnx.ModelProto) -> onnx.NodeProto | None:
    """An ordinary operator that reads float32 values, other than to cast them."""
    nodes: list[onnx.NodeProto] = [*bundle.nodes(model.graph)]
    wide = onnx.TensorProto.FLOAT
    branches = (a.g for node in nodes for a in node.attribute if a.HasField("g"))
    floats = {name for graph in (model.graph, *branches) for name in _named(graph, wide)}
    for node in nodes:
        if node.op_type == "Cast":
            floats.update(
                node.output if onnx.helper.get_node_attr_value(node, "to") == wide else ()
            )
        elif node.domain != bundle.DOMAIN and node.op_type != "Shape" and floats & {*node.input}:
            return node
    return None
