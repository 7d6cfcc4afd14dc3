"""Every use of a private PyTorch name that calling makes."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_CPU = torch.device("cpu")

bump_versions = torch._C._increment_version
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
any_autocast_enabled = torch._C._is_any_autocast_enabled


def bare_allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """torch.empty_strided(sizes, strides, dtype) on the current device, without the dispatcher."""
    allocator: Callable[..., torch.Tensor] = getattr(
        torch._C._dynamo.guards, f"_empty_strided_{device.type}"
    )
    return allocator


def unwrapped_functions() -> tuple[int, int]:
    """The addresses of at::toDLPackNonOwning and TensorImpl::requires_grad; zeros if in doubt.

    Their names spell out their parameters, so only the place of a tensor's handle needs checking.
    """
    library, sample = ctypes.CDLL(torch._C.__file__), bare_allocator(_CPU)((1,), (1,), torch.int8)
    reader = "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor"
    names = (
        reader if hasattr(library, reader) else f"{reader}b",  # later releases add a bool
        "_ZNK3c1010TensorImpl13requires_gradEv",
    )
    with torch._C.DisableTorchFunction():
        found = (
            ctypes.c_void_p.from_address(id(sample) + object.__basicsize__).value == sample._cdata
        )
    if not found or not all(hasattr(library, name) for name in names):
        return 0, 0
    describe, requires_grad = (ctypes.cast(library[n], ctypes.c_void_p).value or 0 for n in names)
    return describe, requires_grad


def current_gpu() -> Callable[[], int]:
    return torch._C._cuda_getDevice


def has_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it stands for a tensor in one of PyTorch's own traces."""
    return has_dispatch(tensor) and torch._subclasses.fake_tensor.is_fake(tensor)


def hint(number: Any) -> Any:
    """The value of a symbolic number in the call being traced; None if data decides it."""
    return number.node.hint if isinstance(number, torch.SymInt) else number
