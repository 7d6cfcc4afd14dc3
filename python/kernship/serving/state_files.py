"""The files that hold the first value of a model's own state.

Each value is a TensorProto in a .pb file. If it is too large for protobuf, its bytes are ONNX
external data, in a .data file of the same stem.
"""

import math
from pathlib import Path

import onnx
import onnx_ir as ir
import onnx_ir.tensor_adapters
import torch
from google.protobuf.message import DecodeError

from ..errors import FormatError
from ..support import disk

_INLINE_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the name and the shape


def data_file(path: Path) -> Path:
    return path.with_suffix(".data")


def write(path: Path, name: str, value: torch.Tensor) -> None:
    dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    tensor = ir.tensor(dense, name=name)
    if tensor.nbytes > _INLINE_BYTES:
        (tensor,) = ir.external_data.convert_tensors_to_external(
            [tensor], path.parent, data_file(path).name
        )
    path.write_bytes(ir.serde.serialize_tensor(tensor).SerializeToString())


def read(path: Path) -> torch.Tensor:
    try:
        proto = onnx.TensorProto.FromString(disk.read_bytes(path))
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            return _read_external(data_file(path), proto)
        tensor = ir.serde.deserialize_tensor(proto)
        dtype = ir.tensor_adapters.to_torch_dtype(tensor.dtype)
        data = torch.frombuffer(bytearray(tensor.tobytes()) or bytearray(8), dtype=dtype)
        return data[: tensor.size].reshape(tensor.shape.numpy())
    except (DecodeError, ValueError, TypeError, RuntimeError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def _read_external(path: Path, proto: onnx.TensorProto) -> torch.Tensor:
    if [entry.value for entry in proto.external_data if entry.key == "location"] != [path.name]:
        raise ValueError("it refers to a file that is not its own")
    dtype = ir.tensor_adapters.to_torch_dtype(ir.DataType(proto.data_type))
    size = math.prod(proto.dims) * dtype.itemsize
    with disk.refusing_os_errors(f"read {path}"), path.open("rb") as file:
        if path.stat().st_size != size:
            raise ValueError(f"it needs {size} bytes in {path.name}")
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        file.readinto(data.numpy().data)
    return data.view(dtype).reshape([*proto.dims])
