"""The dtypes that an op's tensors can have."""

import torch

from ..errors import refusal

# Each dtype as the op format stores it: DLPack's type code, and the bits of one element.
DTYPES = {
    torch.int8: (0, 8),
    torch.int16: (0, 16),
    torch.int32: (0, 32),
    torch.int64: (0, 64),
    torch.uint8: (1, 8),
    torch.uint16: (1, 16),
    torch.uint32: (1, 32),
    torch.uint64: (1, 64),
    torch.float16: (2, 16),
    torch.float32: (2, 32),
    torch.float64: (2, 64),
    torch.bfloat16: (4, 16),
    torch.complex32: (5, 32),
    torch.complex64: (5, 64),
    torch.complex128: (5, 128),
    torch.bool: (6, 8),
    torch.float8_e4m3fn: (10, 8),
    torch.float8_e4m3fnuz: (11, 8),
    torch.float8_e5m2: (12, 8),
    torch.float8_e5m2fnuz: (13, 8),
    torch.float8_e8m0fnu: (14, 8),
    torch.float4_e2m1fn_x2: (17, 8),  # DLPack calls this two lanes of 4 bits
}
TORCH_DTYPES = {code: dtype for dtype, code in DTYPES.items()}


def dtype_code(dtype: torch.dtype) -> tuple[int, int]:
    if dtype not in DTYPES:
        raise refusal(f"tensors of dtype {dtype} are not supported")
    return DTYPES[dtype]
