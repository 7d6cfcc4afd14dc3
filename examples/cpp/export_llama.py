"""Export a stock Llama of transformers for generate.cpp, which decodes with no Python.

    python examples/cpp/export_llama.py FOLDER --prompt "Once upon a time" --compare 64

It prints the prompt's token ids, and with --compare the tokens that transformers would add.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaForCausalLM, StaticCache

import kernship as ks


class GreedyStep(torch.nn.Module):
    """Takes one token, adds it to the KV cache, and returns the likeliest next one."""

    def __init__(self, model: LlamaForCausalLM, length: int) -> None:
        super().__init__()
        self.model, config = model, model.config
        self.cache = StaticCache(config, max_cache_len=length)
        self.cache.early_initialization(
            1, config.num_key_value_heads, config.head_dim, model.dtype, model.device
        )

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        return self.model(token, past_key_values=self.cache).logits.argmax(-1)


@torch.no_grad()
def greedy_tokens(model: LlamaForCausalLM, prompt: list[int], count: int) -> list[int]:
    """What transformers generates. Like generate.cpp, it goes on past the end of a text."""
    ids = torch.tensor([prompt], device=model.device)
    tokens = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
    )
    return tokens[0, len(prompt) :].tolist()


def export(model: LlamaForCausalLM, folder: Path, length: int, arch: str | None) -> None:
    token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    step = GreedyStep(model, length)
    ks.compile(step, (token,), "llama", backends=["native"], archs=arch, out_dir=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the export goes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--length", type=int, default=256, help="most tokens, with the prompt's")
    parser.add_argument("--arch", help="such as sm_90; needed where there is no GPU")
    parser.add_argument("--prompt", default="Once upon a time")
    parser.add_argument("--compare", type=int, metavar="COUNT", help="generate so many in Python")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = LlamaForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)
    prompt = AutoTokenizer.from_pretrained(options.model).encode(options.prompt)
    export(model, options.folder, options.length, options.arch)
    print("prompt:", *prompt)
    if options.compare:
        print("transformers:", *greedy_tokens(model, prompt, options.compare))


if __name__ == "__main__":
    main()
