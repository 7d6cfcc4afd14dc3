"""Device time of jitted `scaled_dot_product_attention` against the back end that PyTorch picks."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from replay import SETS, device_times
from report import Row, show

import kernship as ks

LIMIT = 1.15


class Case(NamedTuple):
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    mask: str  # one of those in `mask_of`, "causal" or "none"


CASES = [
    Case("prefill", 1, 32, 8, 4096, 4096, 128, "left-padded"),
    Case("prefill", 4, 32, 8, 1021, 1021, 128, "left-padded"),
    Case("prefill", 2, 16, 16, 2048, 2048, 128, "random"),
    Case("prefill", 4, 32, 32, 1024, 1024, 128, "additive"),
    Case("prefill", 2, 32, 8, 4096, 4096, 128, "causal"),
    Case("encoder", 32, 12, 12, 512, 512, 64, "padded"),
    Case("encoder", 16, 12, 12, 384, 384, 64, "additive"),
    Case("encoder", 32, 12, 12, 197, 197, 64, "none"),
    Case("encoder", 2, 24, 24, 4096, 4096, 64, "none"),
    Case("decode", 1, 32, 8, 1, 4096, 128, "padded"),
    Case("decode", 16, 32, 8, 1, 2051, 128, "padded"),
    Case("decode", 1, 32, 8, 1, 32768, 128, "none"),
]


def mask_of(case: Case) -> torch.Tensor | None:
    shape = (case.batch, 1, case.queries, case.keys)
    key = torch.arange(case.keys, device="cuda")
    query = key[-case.queries :, None]
    padding = torch.randint(case.keys // 4, (case.batch, 1, 1, 1), device="cuda")
    match case.mask:
        case "left-padded":
            return (key <= query) & (key >= padding.minimum(query))
        case "padded":
            return key < case.keys - padding
        case "random":
            return torch.rand(shape, device="cuda") < 0.7
        case "additive":
            return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    return None


def inputs_of(case: Case) -> tuple[torch.Tensor | None, ...]:
    query = (case.batch, case.heads, case.queries, case.size)
    cached = (case.batch, case.kv_heads, case.keys, case.size)
    tensors = (torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in (query, cached, cached))
    return (*tensors, mask_of(case))


def compare(case: Case) -> Row:
    causal, grouped = case.mask == "causal", case.heads != case.kv_heads

    def attention(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)

    ours, sets = ks.jit(attention, strict=True), [inputs_of(case) for _ in range(SETS)]
    torch.testing.assert_close(ours(*sets[0]), attention(*sets[0]), rtol=0.02, atol=0.02)
    mine, theirs = device_times((ours, attention), sets)
    what = f"{case.name} {case.batch}x{case.keys} {case.mask}"
    return Row(what, mine, "PyTorch's attention", theirs, "us", LIMIT)


def measure() -> Iterator[Row]:
    yield from map(compare, CASES)


if __name__ == "__main__":
    show(measure())
