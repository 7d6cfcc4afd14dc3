"""The CUDA C++ front end."""

from .arguments import strided, tensor_map
from .kernel import CudaKernel, cuda, first_of

__all__ = ["CudaKernel", "cuda", "first_of", "strided", "tensor_map"]
