"""The private operators of Inductor that draw Philox numbers within a fused kernel."""

from collections.abc import Callable

import torch
from torch._inductor import inductor_prims

# (sizes, seed, "rand" or "randn"), giving float32
draw_floats: Callable[..., torch.Tensor] = inductor_prims.random
# (low, high, sizes, seed), giving int64
draw_integers: Callable[..., torch.Tensor] = inductor_prims.randint
