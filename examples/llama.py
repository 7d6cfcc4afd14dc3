"""Export a Liger-patched transformers Llama with a KV cache, and generate text with it.

    python examples/llama.py --prompt "The capital of France is"

One export serves prefill and decode. Needs transformers and liger-kernel.
With no GPU it only exports.
"""

import argparse
from typing import Any

import torch
import triton
import triton.language as tl
from liger_kernel.transformers import apply_liger_kernel_to_llama
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import kernship as ks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@triton.jit
def append_kernel(cache, new, positions, room, per_batch, per_head, per_token, SIZE: tl.constexpr):
    """cache[batch, head, positions[token]] = new[batch, head, token]"""
    token, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, column = tl.load(positions + token), tl.arange(0, SIZE)
    source = new + batch * per_batch + head * per_head + token * per_token + column
    target = cache + ((batch * tl.num_programs(1) + head) * room + position) * SIZE + column
    tl.store(target, tl.load(source), (position >= 0) & (position < room))


class PreallocatedCache:
    """What a transformers attention layer asks of a cache, over tensors that the caller owns."""

    def __init__(self, tensors: list[Tensor], positions: Tensor) -> None:
        self.tensors, self.positions = tensors, positions

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any) -> list[Tensor]:
        pair = self.tensors[2 * layer : 2 * layer + 2]
        for cache, new in zip(pair, (key, value), strict=True):
            batch, heads, length, size = new.shape
            assert new.stride(3) == 1
            append_kernel[length, heads, batch](
                cache,
                new,
                self.positions,
                cache.shape[2],
                *new.stride()[:3],
                SIZE=size,
                num_warps=1,
            )
        return pair


class Decoder(nn.Module):
    """Tokens [batch, length] at `positions` [length] in, the last token's logits out."""

    cache_type = PreallocatedCache

    def __init__(self, llama: nn.Module, room: int) -> None:
        super().__init__()
        self.llama, self.room = llama.eval(), room

    def forward(self, tokens: Tensor, positions: Tensor, cache: list[Tensor]) -> Tensor:
        future = torch.arange(self.room, device=tokens.device) > positions[:, None]
        mask = future.to(self.llama.dtype) * torch.finfo(self.llama.dtype).min
        hidden = self.llama.model(
            tokens,
            attention_mask=mask[None, None],
            position_ids=positions[None],
            past_key_values=self.cache_type(cache, positions),
        ).last_hidden_state
        return self.llama.lm_head(hidden[:, -1])

    def empty_cache(self, batch: int) -> list[Tensor]:
        config, like = self.llama.config, self.llama.lm_head.weight
        sizes = (batch, config.num_key_value_heads, self.room, config.head_dim)
        return [like.new_zeros(sizes) for _ in range(2 * config.num_hidden_layers)]

    def export(self, **options: Any) -> ks.Compiled:
        batch = torch.export.Dim("batch", min=1, max=16)
        length = torch.export.Dim("length", min=1, max=self.room)
        inputs = (torch.zeros(2, 4, dtype=torch.int64), torch.arange(4), self.empty_cache(2))
        shapes = ([batch, length], [length], [{0: batch}] * len(inputs[2]))
        return ks.compile(self, inputs, "llama", dynamic_shapes=shapes, **options)


def with_liger(llama: nn.Module) -> nn.Module:
    apply_liger_kernel_to_llama(model=llama, fused_linear_cross_entropy=False)
    return llama


def seeded(dtype: torch.dtype, layers: int = 30, vocabulary: int = 49152) -> nn.Module:
    """SmolLM2-135M's architecture with random weights, for where it cannot be downloaded."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            nn.init.uniform_(parameter, 0.5, 1.5)
    return model.to(dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--out", default="build/llama")
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    llama = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.prompt, return_tensors="pt").input_ids
    llama = with_liger(llama.cuda() if on_gpu else llama)
    decoder = Decoder(llama, room=tokens.shape[1] + options.tokens)
    compiled = decoder.export(out_dir=options.out, archs=None if on_gpu else ["sm_80", "sm_90"])
    print(f"Exported {compiled.out_dir}")
    if not on_gpu:
        return
    tokens, cache, done = tokens.cuda(), decoder.empty_cache(1), 0
    for _ in range(options.tokens):
        positions = torch.arange(done, tokens.shape[1], device="cuda")
        logits = compiled.run((tokens[:, done:], positions, cache))
        tokens, done = torch.cat([tokens, logits.argmax(-1, keepdim=True)], 1), tokens.shape[1]
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
