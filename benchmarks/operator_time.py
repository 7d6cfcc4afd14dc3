"""Device time of typical runs of ordinary operators: `ks.jit` against `torch.compile`.

Both have dynamic shapes, and are compiled at the sizes that are timed.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from replay import SETS, device_times
from report import Row, show
from torch import Tensor

import kernship as ks

LIMIT = 1.05
VOCABULARY = 128256


def floats(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(sizes, device="cuda", dtype=dtype)


def integers(high: int, *sizes: int) -> Tensor:
    return torch.randint(high, sizes, device="cuda")


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    total = x + residual
    wide = total.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(
        x.dtype
    ) * weight, total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    def rotated(x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin

    return rotated(q), rotated(k)


def swiglu(gate: Tensor, up: Tensor) -> Any:
    return F.silu(gate) * up


def masked_softmax(scores: Tensor, mask: Tensor) -> Any:
    return (scores * 0.125 + mask).softmax(-1, dtype=torch.float32).to(scores.dtype)


def causal_mask(padding: Tensor) -> Any:
    positions = torch.arange(padding.shape[1], device=padding.device)
    seen = (positions[:, None] >= positions) & padding[:, None, None, :].bool()
    return torch.where(seen, 0.0, torch.finfo(torch.bfloat16).min).bfloat16()


def embeddings(tokens: Tensor, table: Tensor, positions: Tensor) -> Any:
    return F.embedding(tokens, table) * 8.0 + positions


def token_log_probabilities(logits: Tensor, tokens: Tensor) -> Any:
    return logits.float().log_softmax(-1).gather(-1, tokens)


def top_k_sampling(logits: Tensor, noise: Tensor) -> Any:
    values, tokens = (logits / 0.7).topk(50)
    return tokens.gather(-1, (values.softmax(-1) / noise).argmax(-1, keepdim=True))


def top_p_filter(logits: Tensor) -> Any:
    values, tokens = logits.softmax(-1).sort(descending=True, stable=True)
    return values.masked_fill(values.cumsum(-1) - values > 0.9, 0), tokens


def float32(*sizes: int) -> Tensor:
    return floats(*sizes, dtype=torch.float32)


CASES: dict[Callable[..., Any], Callable[[], tuple[Tensor, ...]]] = {
    add_rms_norm: lambda: (floats(4099, 4096), floats(4099, 4096), floats(4096)),
    layer_norm: lambda: (floats(32, 512, 768), floats(768), floats(768)),
    rope: lambda: (
        *(floats(2, 32, 2047, 128), floats(2, 8, 2047, 128)),
        *(floats(2047, 128), floats(2047, 128)),
    ),
    swiglu: lambda: (floats(2047, 14336), floats(2047, 14336)),
    masked_softmax: lambda: (floats(4, 12, 1021, 1021), floats(4, 1, 1021, 1021)),
    causal_mask: lambda: (integers(2, 8, 2047),),
    embeddings: lambda: (integers(50257, 16, 1024), floats(50257, 768), floats(1024, 768)),
    token_log_probabilities: lambda: (floats(256, VOCABULARY), integers(VOCABULARY, 256, 1)),
    top_k_sampling: lambda: (float32(16, VOCABULARY), float32(16, 50).abs()),
    top_p_filter: lambda: (float32(8, VOCABULARY),),
}


def compare(function: Callable[..., Any]) -> Row:
    sets = [CASES[function]() for _ in range(SETS)]
    ours, theirs = ks.jit(function, strict=True), torch.compile(function, dynamic=True)
    theirs(*sets[0])
    got, want = (torch.utils._pytree.tree_leaves(f(*sets[0])) for f in (ours, function))
    for a, b in zip(got, want, strict=True):
        # Rounding may reorder nearly equal probabilities, and move the edge of a cut.
        if torch.isclose(a.double(), b.double(), rtol=2e-2, atol=1e-6).double().mean() < 0.99:
            raise AssertionError(f"{function.__name__} differs from eager")
    ours_us, theirs_us = device_times([ours, theirs], sets)
    return Row(function.__name__, ours_us, "torch.compile", theirs_us, "us", LIMIT)


def measure(names: list[str] | None = None) -> Iterator[Row]:
    return (compare(function) for function in CASES if not names or function.__name__ in names)


if __name__ == "__main__":
    show(measure(sys.argv[1:]))
