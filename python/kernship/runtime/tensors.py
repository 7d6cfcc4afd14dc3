"""PyTorch tensors as the runtime sees them."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from .. import _native, emulation
from ..errors import ArgumentError, UnavailableError, refusal
from ..ir.dtypes import DTYPES, TORCH_DTYPES, dtype_code
from . import internals

# A tensor for the native extension: (address, dtype code, dtype bits, device, sizes, strides).
type Described = tuple[int, int, int, int, Sequence[int], Sequence[int]]


def _dtypes(tensors: Sequence[_native.Input | _native.Output], subject: str) -> list[torch.dtype]:
    codes = [(tensor.dtype_code, tensor.dtype_bits) for tensor in tensors]
    for code in set(codes) - TORCH_DTYPES.keys():
        raise refusal(f"{subject} {_native.dtype_name(*code)}, which is not supported")
    return [TORCH_DTYPES[code] for code in codes]


def input_dtypes(op: _native.OpData) -> dict[str, torch.dtype]:
    names = (tensor.name for tensor in op.inputs)
    return dict(zip(names, _dtypes(op.inputs, f"op {op.name} takes"), strict=True))


def output_dtypes(op: _native.OpData) -> list[torch.dtype]:
    return _dtypes(op.outputs, f"op {op.name} returns")


def check_plain(tensors: Sequence[torch.Tensor]) -> None:
    """Refuse tensors that are not ordinary strided memory of a supported dtype."""
    for tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor):
            raise refusal("a lazy module's parameter has no values until that module has run once")
        if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_nested:
            raise refusal("sparse, nested and lazily negated tensors are not supported")
        if internals.is_transformed(tensor):
            raise refusal(
                "a tensor inside torch.func's grad, jvp or vmap has no plain data that a kernel "
                "could read"
            )
        if tensor.is_conj():
            raise refusal("a lazily conjugated tensor is not supported; call .resolve_conj() on it")
        dtype_code(tensor.dtype)


def real_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as real numbers, with the parts along a last dimension; or else `tensor`."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def described(tensors: Sequence[torch.Tensor]) -> list[Described]:
    check_plain(tensors)
    return [(t.data_ptr(), *DTYPES[t.dtype], t.get_device(), t.shape, t.stride()) for t in tensors]


def device_of(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> torch.device:
    """The one device that a call runs on: a GPU, or the CPU under emulation."""
    emulated = emulation.active_arch() is not None
    if not tensors:
        if not emulated and not torch.cuda.is_available():
            raise refusal(
                "there is no GPU; to run without one, use `with kernship.emulate():`",
                kind=UnavailableError,
            )
        return torch.device("cpu") if emulated else torch.device(torch.cuda.current_device())
    device = tensors[0].device
    for name, tensor in zip(names, tensors, strict=True):
        if emulated and not tensor.is_cpu:
            raise refusal(
                f"{name} is on device {tensor.device}; emulation takes CPU tensors",
                kind=ArgumentError,
            )
        if not emulated and not tensor.is_cuda:
            raise refusal(
                f"{name} is on device {tensor.device}, and must be on a CUDA device; "
                "to run without a GPU, use `with kernship.emulate():`",
                kind=ArgumentError,
            )
        if tensor.device != device:
            raise refusal(
                f"{name} is on device {tensor.device}, and {names[0]} is on {device}",
                kind=ArgumentError,
            )
    return device


def arch_of(gpu: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(gpu)
    return major * 10 + minor


def allows_tf32(kind: str) -> bool:
    """Whether PyTorch may now use TF32 for float32 operators: "matmul", "conv" or "rnn"."""
    # Without cuDNN, PyTorch computes the other kinds as matrix products.
    by_cudnn = kind != "matmul" and torch.backends.cudnn.enabled
    backend = getattr(torch.backends.cudnn, kind) if by_cudnn else torch.backends.cuda.matmul
    return bool(backend.fp32_precision == "tf32")


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of a tensor's first byte and of the one past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def overlapping[Key](tensors: Mapping[Key, torch.Tensor]) -> Iterator[tuple[Key, Key]]:
    """The pairs of tensors whose extents in memory intersect."""
    extents = {key: _extent(tensor) for key, tensor in tensors.items()}
    open_ones: list[Key] = []
    for key in sorted(extents, key=extents.__getitem__):
        start, end = extents[key]
        if start < end:
            open_ones = [other for other in open_ones if extents[other][1] > start]
            yield from ((other, key) for other in open_ones)
            open_ones.append(key)


def scratch_copies(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Copy tensors to `device`, keeping their strides, alignment, lazy bits and shared memory."""
    storages: dict[tuple[torch.device, int], torch.UntypedStorage] = {}
    copies: dict[int, torch.Tensor] = {}
    for tensor in tensors:
        source = tensor.untyped_storage()
        key = (tensor.device, source.data_ptr())
        if key not in storages:
            storages[key] = torch.UntypedStorage(source.nbytes(), device=device).copy_(source)
        copies[id(tensor)] = torch.empty(0, dtype=tensor.dtype, device=device).set_(
            storages[key], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        internals.set_lazy_bits(copies[id(tensor)], tensor.is_conj(), tensor.is_neg())
    return [copies[id(tensor)] for tensor in tensors]
