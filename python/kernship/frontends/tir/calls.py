"""What TVM's runtime does for a launcher: it encodes TMA descriptors and launches kernels."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import refusal
from ...support.archs import ARCHS
from ..cuda.arguments import Mapped
from ..launches import Address, Argument, Launch, Number, Tiles
from .expressions import Real, torch_dtype
from .program import Device, TirProgram

# The values of CUtensorMapDataType that TVM gives to its types.
_MAP_DTYPES = {
    **dict.fromkeys(("uint8", "int8", "float8_e4m3fn", "float8_e5m2"), 0),
    "uint16": 1,
    "uint32": 2,
    "int32": 3,
    "uint64": 4,
    "int64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
    "float4_e2m1fn": 14,
}
PDL, COOPERATIVE = "tirx.use_programtic_dependent_launch", "tirx.use_cooperative_launch"
CLUSTER = tuple(f"tir.cluster_dim_{axis}" for axis in "xyz")
_SHARED = "tirx.use_dyn_shared_memory"
_EXTENTS = {
    f"{prefix}{axis}": (what, index)
    for index, axis in enumerate("xyz")
    for prefix, what in (
        ("blockIdx.", "grid"),
        ("threadIdx.", "block"),
        ("clusterCtaIdx.", "cluster"),
        ("tir.cluster_dim_", "cluster"),
        ("preferredClusterCtaIdx.", "wish"),  # which a driver is free to ignore
    )
}


@dataclass(frozen=True)
class TirPointer:
    tensor: torch.Tensor
    offset: Any = 0  # in bytes


@dataclass
class TirDescriptor:
    """A place on the launcher's stack."""

    tiles: Tiles | None = None


def _encode(
    target: TirDescriptor, dtype: int, base: TirPointer, rank: int, numbers: Sequence[Any]
) -> int:
    """`numbers` are the driver's: sizes, strides, box, element strides and the four modes."""
    if not isinstance(target, TirDescriptor) or not isinstance(base, TirPointer):
        raise refusal("a TMA descriptor must lie on the launcher's stack and describe a tensor")
    rest = iter(numbers)
    sizes, strides, box, steps, modes = (
        [*itertools.islice(rest, count)] for count in (rank, rank - 1, rank, rank, 4)
    )
    address = Address(base.tensor, offset=base.offset)
    fixed = [[*map(int, items)] for items in (box, steps, modes)]
    target.tiles = Tiles(address, dtype, sizes, strides, fixed[0], fixed[1], *fixed[2])
    return 0


def described(given: Mapped) -> TirDescriptor:
    """For a function that takes its descriptors from the caller."""
    dtype, box, swizzle, l2_promotion, oob_fill, _ = given.tiling
    base = Address(given.tensor)
    return TirDescriptor(
        Tiles(base, dtype, *given.extents(), box, (), 0, swizzle, l2_promotion, oob_fill)
    )


def _map_dtype(name: object, forced: int = -1) -> int:
    if forced < 0 and str(name) not in _MAP_DTYPES:
        raise refusal(f"TMA cannot describe elements of {name}")
    return _MAP_DTYPES[str(name)] if forced < 0 else forced


def encode_with_attributes(values: Sequence[Any], given: Mapping[str, Any]) -> int:
    modes = [given[key] for key in ("interleave", "swizzle", "l2_promotion", "oob_fill")]
    dtype = _map_dtype(given["descriptor_dtype"], given["force_cu_dtype"])
    return _encode(values[0], dtype, values[1], given["rank"], [*values[2:], *modes])


def _encode_for_tvm(values: Sequence[Any]) -> int:
    target, name, rank, base, *numbers = values
    return _encode(target, _map_dtype(name, *numbers[4 * rank + 3 :]), base, rank, numbers)


def _encode_for_tilelang(values: Sequence[Any]) -> int:
    target, dtype, rank, base, *numbers = values
    del numbers[rank]  # the innermost stride
    return _encode(target, dtype, base, rank, numbers)


ENCODERS: dict[str, Callable[[Sequence[Any]], int]] = {
    "runtime.cuTensorMapEncodeTiled": _encode_for_tvm,
    "__tvm_tensormap_create_tiled": _encode_for_tilelang,
}


def launch(
    device: Device,
    values: Sequence[Any],
    tags: Sequence[str],
    skips_empty: bool,
    assumed: Sequence[tuple[Any, str]],
) -> Launch:
    count, name = len(device.parameters), device.kernel.name
    valued = _valued(tags)
    for tag in valued:
        if tag not in _EXTENTS and tag != _SHARED:
            raise refusal(f"{name} is launched with {tag}, which an op cannot express")
    if len(values) != count + len(valued):
        raise refusal(f"the launch of {name} does not have one value for each of {valued}")
    given = dict(zip(valued, values[count:], strict=True))
    shared_bytes = given.pop(_SHARED, 0)
    extents = {what: [1, 1, 1] for what, _ in _EXTENTS.values()}
    for tag, value in given.items():
        what, axis = _EXTENTS[tag]
        extents[what][axis] = value
    if not skips_empty:
        wording = "its grid is not empty, since TVM would then run a block all the same"
        assumed = [*assumed, *((extent != 0, wording) for extent in extents["grid"])]
    return Launch(
        device.kernel,
        [(p.name, _argument(device, at, values[at])) for at, p in enumerate(device.parameters)],
        extents["grid"],
        extents["block"],
        extents["cluster"],
        shared_bytes,
        cooperative=COOPERATIVE in tags,
        pdl=PDL in tags,
        assume=tuple(assumed),
    )


def check_room(program: TirProgram) -> None:
    """Refuses a program whose fixed blocks or shared memory are too large for its architecture."""
    pending = [program.body]
    while pending:
        node = pending.pop()
        pending += node.operands
        if node.kind == "tvm_call_packed" and (
            device := program.devices.get(node.operands[0].value)
        ):
            values = node.operands[1 + len(device.parameters) :]
            pairs = zip(_valued(device.tags), values, strict=False)
            fixed = {tag: value.value for tag, value in pairs if value.kind == "Constant"}
            threads = math.prod(fixed.get(f"threadIdx.{axis}", 1) for axis in "xyz")
            if threads > 1024 or fixed.get(_SHARED, 0) > ARCHS[device.kernel.arch].shared_bytes:
                raise refusal(f"{device.kernel.name} does not fit sm_{device.kernel.arch}")


def _valued(tags: Sequence[str]) -> list[str]:
    return [tag for tag in tags if tag not in (PDL, COOPERATIVE)]


def _argument(device: Device, position: int, value: Any) -> Argument:
    parameter = device.parameters[position]
    match value:
        case TirPointer(tensor, offset) if device.kernel.widths[position] == 8:
            return Address(tensor, device.kernel.widest_access(position), offset)
        case TirDescriptor(tiles) if tiles is not None:
            return tiles
        case None:
            return None
        case Real(number, dtype):
            return Number(number, dtype)
        case int() | torch.SymInt() | torch.SymBool() if parameter.dtype != "handle":
            return Number(value, torch_dtype(parameter.dtype))
    raise refusal(
        f"{parameter.name} of {device.kernel.name} is neither a tensor, a number nor a TMA "
        "descriptor that its launcher encodes"
    )
