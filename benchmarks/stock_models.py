"""Unedited models of transformers with seeded bfloat16 weights, and a typical call of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

CACHE_LENGTH = 256

LLAMAS = {
    "llama": {  # Llama-3.2-1B
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "smol": {  # SmolLM2-135M
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
    },
}


@dataclass
class Workload:
    """`make` gives each contestant a module of its own. They all share the weights."""

    make: Callable[[], "Call"]
    inputs: tuple[torch.Tensor, ...]


class Call(torch.nn.Module):
    """Calls a model with tensors alone, and returns one tensor to compare first."""

    def __init__(self, model: Any, result: str) -> None:
        super().__init__()
        self.model, self.result = model, result

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> Any:
        output = self.model(x) if mask is None else self.model(x, attention_mask=mask)
        return (getattr(output, self.result),)

    def start_over(self) -> None:
        """Forget earlier calls."""


class Decode(Call):
    """One token for each sequence, with a preallocated cache."""

    def __init__(self, model: Any, batch: int) -> None:
        super().__init__(model, "logits")
        config = model.config
        self.cache = transformers.StaticCache(config, max_cache_len=CACHE_LENGTH)
        self.cache.early_initialization(
            batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device
        )

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> Any:
        output = self.model(x, attention_mask=mask, past_key_values=self.cache, use_cache=True)
        return output.logits, output.logits.argmax(-1)

    def start_over(self) -> None:
        self.cache.reset()


def _seeded(kind: Any, config: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return kind(config).to(torch.bfloat16).eval()


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(30000, (batch, length), device="cuda")


def _mask(batch: int, length: int) -> torch.Tensor:
    return torch.ones(batch, length, dtype=torch.int64, device="cuda")


def _llama(name: str) -> Any:
    config = transformers.LlamaConfig(**LLAMAS[name], tie_word_embeddings=True, use_cache=False)
    return _seeded(transformers.LlamaForCausalLM, config)


def decode(name: str, batch: int, liger: bool = False) -> Workload:
    model = _llama(name)
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        model(_tokens(1, 1))  # its first call logs a warning, which a strict ks.jit refuses
    return Workload(lambda: Decode(model, batch), (_tokens(batch, 1), _mask(batch, CACHE_LENGTH)))


def prefill(name: str) -> Workload:
    model = _llama(name)
    return Workload(lambda: Call(model, "logits"), (_tokens(1, 2048),))


def bert(batch: int, length: int = 128, **sizes: int) -> Workload:
    model = _seeded(transformers.BertModel, transformers.BertConfig(**sizes))
    inputs = _tokens(batch, length), _mask(batch, length)
    return Workload(lambda: Call(model, "last_hidden_state"), inputs)


def images(name: str, batch: int) -> Workload:
    if name == "vit":
        model = _seeded(
            transformers.ViTForImageClassification, transformers.ViTConfig(num_labels=1000)
        )
    else:
        config = transformers.ResNetConfig(num_labels=1000)
        model = _seeded(transformers.ResNetForImageClassification, config)
    pixels = torch.randn(batch, 3, 224, 224, device="cuda", dtype=torch.bfloat16)
    return Workload(lambda: Call(model, "logits"), (pixels,))
