"""Time per token of the example Llama (SmolLM2-135M's shape, bfloat16, batch 1, a cache of 256).

Liger's kernels break torch.compile's graph, so that peer gets the same weights in plain PyTorch,
which it compiles whole.
"""

import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from report import Row, show
from transformers.models.llama import modeling_llama

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import llama

STEPS, ROUNDS = 64, 5
ROTATE = modeling_llama.apply_rotary_pos_emb


class PlainCache(llama.PreallocatedCache):
    def update(
        self, key: torch.Tensor, value: torch.Tensor, layer: int, *_: Any
    ) -> list[torch.Tensor]:
        pair = zip(self.tensors[2 * layer : 2 * layer + 2], (key, value), strict=True)
        return [cache.index_copy_(2, self.positions, new) for cache, new in pair]


class PlainDecoder(llama.Decoder):
    cache_type = PlainCache


def without_liger(step: Callable[..., Any]) -> Callable[..., Any]:
    """Liger replaces the rotation in the module, for every model at once."""

    def plain_step(*inputs: Any) -> Any:
        patched, modeling_llama.apply_rotary_pos_emb = modeling_llama.apply_rotary_pos_emb, ROTATE
        result = step(*inputs)
        modeling_llama.apply_rotary_pos_emb = patched
        return result

    return plain_step


class Generator:
    """Greedy decoding that waits for each token, as a server that streams them does."""

    def __init__(self, step: Callable[..., Any], decoder: llama.Decoder) -> None:
        self.step, self.cache = step, decoder.empty_cache(1)
        self.token = torch.zeros(1, 1, dtype=torch.int64, device="cuda")
        self.position = torch.zeros(1, dtype=torch.int64, device="cuda")
        # Without this, torch.compile gives up on CUDA graphs for a model that writes its inputs.
        for tensor in (self.token, self.position, *self.cache):
            torch._dynamo.mark_static_address(tensor)

    def logits(self) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self.step(self.token, self.position, self.cache)

    def milliseconds(self) -> float:
        self.position.zero_()
        began = time.perf_counter()
        for _ in range(STEPS):
            self.token.copy_(self.logits().argmax(-1, keepdim=True))
            self.position += 1
            self.token.item()
        return (time.perf_counter() - began) * 1000 / STEPS


@torch.no_grad()
def measure() -> Iterator[Row]:
    plain = PlainDecoder(llama.seeded(torch.bfloat16).cuda(), room=256)
    decoder = llama.Decoder(llama.with_liger(copy.deepcopy(plain.llama)), room=256)
    with tempfile.TemporaryDirectory() as folder:
        compiled = decoder.export(out_dir=folder, backends=["onnx"])
        steps = {
            "eager": decoder,
            "torch.compile": without_liger(torch.compile(plain, fullgraph=True)),
            "torch.compile, CUDA graphs": without_liger(
                torch.compile(plain, fullgraph=True, mode="reduce-overhead")
            ),
            "kernship": compiled,
            "kernship, CUDA graphs": lambda *inputs: compiled.run(inputs, cuda_graph=True),
        }
        generators = {name: Generator(step, decoder) for name, step in steps.items()}
        expected = generators["eager"].logits().float()
        for name, generator in generators.items():
            if not (generator.logits().float() - expected).norm() < 0.04 * expected.norm():
                raise AssertionError(f"{name} differs from eager")
            generator.milliseconds()
        rounds = [{n: g.milliseconds() for n, g in generators.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in steps}
    for ours in ("kernship", "kernship, CUDA graphs"):
        for peer in ("eager", "torch.compile", "torch.compile, CUDA graphs"):
            yield Row(f"token, {ours}", times[ours], peer, times[peer], "ms")


if __name__ == "__main__":
    show(measure())
