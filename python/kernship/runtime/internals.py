"""Every use of PyTorch's private API that is needed to call an op."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from ..symbolic.numbers import SYMBOLIC

_CPU = torch.device("cpu")
REPLICATE = "_replicate_for_data_parallel"  # a method of nn.Module

bump_versions = torch._C._increment_version
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
any_autocast_enabled = torch._C._is_any_autocast_enabled


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of this module runs a hook of its own, or one for all modules."""
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_forward_hooks
    )


def bare_allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """torch.empty_strided(sizes, strides, dtype) on the current device, without the dispatcher."""
    allocator: Callable[..., torch.Tensor] = getattr(
        torch._C._dynamo.guards, f"_empty_strided_{device.type}"
    )
    return allocator


def call_in_mode(inference: bool, make: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    """Call `make` under `torch.inference_mode(inference)`, at a fraction of its cost."""
    with torch._C._InferenceMode(inference):
        return make(*args)


@functools.cache
def cpp_address(mangled_name: str) -> int:
    """The address of one of PyTorch's C++ functions, or 0 if this release has none of that name.

    A mangled name encodes the types of the parameters, so a function that has changed is not found.
    """
    function = getattr(ctypes.CDLL(torch._C.__file__), mangled_name, None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


def unwrapped_functions() -> tuple[int, ...]:
    """What lets the extension avoid the cost of PyTorch's wrappers, or zeros.

    That is the addresses of at::toDLPackNonOwning, TensorImpl::requires_grad and bump_version, and
    then `tensor_object_bytes` and `_negation_bit`. The extension also has to know where a Python
    tensor object keeps its C++ handle, which is checked here.
    """
    reader = "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor"
    describe = cpp_address(reader) or cpp_address(f"{reader}b")  # later releases add a bool
    requires_grad = cpp_address("_ZNK3c1010TensorImpl13requires_gradEv")
    bump_version = cpp_address("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE")
    sample = bare_allocator(_CPU)((1,), (1,), torch.int8)
    with torch._C.DisableTorchFunction():
        if _word(id(sample) + object.__basicsize__) == sample._cdata and describe and requires_grad:
            size = tensor_object_bytes(sample)
            return describe, requires_grad, bump_version, size, *_negation_bit(sample, size)
    return (0,) * 6


def _negation_bit(sample: torch.Tensor, size: int) -> tuple[int, int]:
    """The offset and mask of the one bit that lazy negation sets in a C++ tensor, or zeros."""
    before = int.from_bytes(ctypes.string_at(sample._cdata, size), "little")
    set_lazy_bits(sample, False, True)
    gained = int.from_bytes(ctypes.string_at(sample._cdata, size), "little") ^ before
    if gained.bit_count() != 1 or gained & before:
        return 0, 0
    offset, bit = divmod(gained.bit_length() - 1, 8)
    return offset, 1 << bit


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def tensor_object_bytes(sample: torch.Tensor) -> int:
    """The size of a tensor's C++ object, or 0 if it is not laid out as `Fingerprints` expects."""
    storage = sample.untyped_storage()
    if (
        _word(sample._cdata + 16) != storage._cdata
        or _word(storage._cdata + 16) != storage.data_ptr()
    ):
        return 0
    measure = ctypes.CDLL(None).malloc_usable_size
    # The allocator sometimes gives a larger block than was asked for.
    others = [bare_allocator(_CPU)((1,), (1,), torch.int8) for _ in range(16)]
    return int(min(measure(ctypes.c_void_p(tensor._cdata)) for tensor in others))


def raw_stream(device: int) -> int:
    """The address of a GPU's current stream, which is far cheaper to get than a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


def current_gpu() -> Callable[[], int]:
    return torch._C._cuda_getDevice


def has_dispatch(tensor: torch.Tensor) -> bool:
    """Whether the tensor is of a subclass that overrides `__torch_dispatch__`."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_torch_function(tensor: torch.Tensor) -> bool:
    """Whether the tensor is of a subclass that takes part in PyTorch's functions."""
    handler = type(tensor).__torch_function__
    return (
        type(tensor) is not torch.Tensor and handler is not torch._C._disabled_torch_function_impl
    )


def may_change_functions(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class has a `__torch_function__` that could compute other values.

    Those of PyTorch and of torchvision only choose the class of a result.
    """
    package = getattr(type(tensor).__torch_function__, "__module__", None) or ""
    return has_torch_function(tensor) and package.partition(".")[0] not in ("torch", "torchvision")


def is_dynamo_working() -> bool:
    """Whether this thread is within torch.compile's compiler, as opposed to the compiled code."""
    return torch._guards.CompileContext.try_get() is not None


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether this is a fake tensor, such as PyTorch's own tracers use."""
    return has_dispatch(tensor) and torch._subclasses.fake_tensor.is_fake(tensor)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether this is one of the wrappers that torch.func's grad, jvp and vmap pass around."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def set_lazy_bits(tensor: torch.Tensor, conjugate: bool, negative: bool) -> None:
    torch._C._set_conj(tensor, conjugate and tensor.dtype.is_complex)
    torch._C._set_neg(tensor, negative)


def in_dual_level() -> bool:
    """Whether forward-mode differentiation is under way, so that tensors may have tangents."""
    return forward_ad._current_level >= 0


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows this one to be a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def hint_of(number: Any) -> Any:
    """The value of a symbolic number in the call being traced; None if data decides it."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number
