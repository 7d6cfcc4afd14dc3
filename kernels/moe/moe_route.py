"""Each token's experts and their weights, from the router's logits."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._shared.jitting import forward_only
from .._shared.launching import ceil_div, kernel_beside, require, require_tensor

MAX_EXPERTS = 8192
MAX_GROUPS = 1024


def _tuning(experts: Any) -> tuple[int, int, int]:
    """Warps per token, experts per thread, and tokens per block."""
    for slots in (1, 2, 4, 8, 12, 16):
        if experts <= 32 * slots:
            return 1, slots, 4
    return next(warps for warps in (2, 4, 8, 16) if experts <= 512 * warps), 16, 1


@forward_only
def moe_route(
    logits: torch.Tensor,
    top_k: int,
    renormalize: bool = True,
    *,
    scoring: str = "softmax",
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp32 weights and int32 ids of each token's `top_k` experts, both `[..., top_k]`.

    `logits` is `[..., experts]` in fp16, bf16 or fp32, with at most 8192 experts. Their scores are
    the `"softmax"` or `"sigmoid"` of the logits, in fp32. The weights are the chosen scores,
    divided by their sum if `renormalize` (a zero sum gives zeros), times `scale`.

    Experts are ranked by logit, or by score plus `bias`, which is `[experts]` in any of those
    dtypes and does not enter the weights. With `top_groups`, the experts form `groups` equal runs
    and only the best runs take part. A run counts as its best expert, or with a bias as the sum of
    its best two. DeepSeek-V3 is `moe_route(logits, 8, scoring="sigmoid", bias=bias, groups=8,
    top_groups=4, scale=2.5)`.

    The ids come best first, and are always distinct and in range. Among equal experts or groups
    the lower index wins, and NaN ranks above infinity. A softmax over a NaN, +inf or only -inf
    gives NaN weights.
    """
    require_tensor("logits", logits)
    require(logits.dim() > 0, "logits must have a dimension of experts")
    require(scoring in ("softmax", "sigmoid"), f"scoring must be softmax or sigmoid, got {scoring}")
    *batch, experts = logits.shape
    require(1 <= experts <= MAX_EXPERTS, f"there must be between 1 and {MAX_EXPERTS} experts")
    require(1 <= groups <= MAX_GROUPS, f"groups must be between 1 and {MAX_GROUPS}")
    require(experts % groups == 0, "groups must divide the number of experts")
    top_groups = groups if top_groups is None else top_groups
    require(1 <= top_groups <= groups, "top_groups must be between 1 and groups")
    require(
        0 <= top_k <= experts // groups * top_groups,
        "top_k must be between 0 and the number of experts that take part",
    )
    if bias is not None:
        require_tensor("bias", bias, shape=[experts])
        bias = bias.contiguous()
    weights = logits.new_empty(*batch, top_k, dtype=torch.float32)
    ids = logits.new_empty(*batch, top_k, dtype=torch.int32)
    tokens = math.prod(batch)
    warps, slots, together = _tuning(experts)
    words = top_k + (experts + 3 * max(groups, 32) if groups > 1 else 0)
    bias_dtype = torch.float32 if bias is None else bias.dtype
    kernel_beside(__file__, "moe_route")[ceil_div(tokens, together), (32 * warps, together)](
        *(logits.contiguous(), bias, weights, ids, tokens, experts, top_k, groups, top_groups),
        *(renormalize, scale, words),
        template=(logits.dtype, bias_dtype, warps, slots, scoring == "softmax", bias is not None),
        shared_bytes=4 * words * together,
    )
    return weights, ids


KERNEL_META = {"name": "moe_route", "category": "moe", "compute_capability": 8}

_DEEPSEEK = {"scoring": "sigmoid", "biased": True, "groups": 8, "top_groups": 4, "scale": 2.5}


def _config(name: str, tokens: int, experts: int, top_k: int, **more: Any) -> dict[str, Any]:
    label = f"{name}-{tokens}x{experts}-top{top_k}"
    return {"label": label, "tokens": tokens, "experts": experts, "top_k": top_k, **more}


CONFIGS = [
    _config("empty", 0, 8, 2),
    _config("none", 3, 8, 0),
    _config("single", 3, 1, 1),
    _config("mixtral", 37, 8, 2),
    _config("qwen", 33, 128, 8),
    _config("plain", 9, 101, 7, renormalize=False),
    _config("all", 5, 100, 100, values="ties"),
    _config("special", 12, 128, 8, values="special"),
    _config("half", 7, 60, 4, dtype="float16", values="special", renormalize=False),
    _config("groups", 21, 160, 6, groups=8, top_groups=3, values="ties", renormalize=False),
    _config("deepseek", 67, 256, 8, dtype="float32", **_DEEPSEEK),
    _config("deepseek-ties", 19, 256, 8, dtype="float32", values="ties", **_DEEPSEEK),
    _config("deepseek-special", 12, 256, 8, dtype="float32", values="special", **_DEEPSEEK),
    _config("odd-groups", 9, 231, 5, dtype="float32", **_DEEPSEEK | {"groups": 7}),
    _config("lone-groups", 9, 200, 3, dtype="float32", **_DEEPSEEK | {"groups": 200}),
    _config("kimi", 11, 384, 8, scoring="sigmoid", biased=True),
    _config("sigmoid", 12, 16, 1, scoring="sigmoid", renormalize=False, values="special"),
    _config("biased-softmax", 6, 768, 12, biased=True, groups=3, top_groups=2),
    _config("wide", 6, 5003, 40, renormalize=False, values="special"),
]

BENCH_CONFIGS = [
    *(_config("qwen", tokens, 128, 8) for tokens in (1, 16, 256, 32768)),
    *(_config("deepseek", n, 256, 8, dtype="float32", **_DEEPSEEK) for n in (1, 16, 256, 32768)),
    _config("mixtral", 16, 8, 2),
    _config("mixtral", 32768, 8, 2),
    _config("wide", 1, 8192, 8),
    _config("wide", 16, 5003, 8),
    _config("wide", 256, 1024, 8),
    _config("wide", 32768, 4096, 8),
]


def _options(cfg: dict[str, Any]) -> dict[str, Any]:
    names = ("top_k", "renormalize", "scoring", "groups", "top_groups", "scale")
    defaults = {"renormalize": True, "scoring": "softmax", "groups": 1, "top_groups": 1}
    return defaults | {"scale": 1.0} | {name: cfg[name] for name in names if name in cfg}


def get_kernel(**cfg: Any) -> Callable[..., Any]:
    options = _options(cfg)

    def run(logits: torch.Tensor, bias: torch.Tensor | None) -> Any:
        return moe_route(logits, bias=bias, **options)

    return run


def prepare_data(
    *,
    tokens: int,
    experts: int,
    dtype: str = "bfloat16",
    biased: bool = False,
    values: str = "normal",
    **cfg: Any,
) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = 2 * torch.randn(tokens, experts, device=device)
    bias = 0.1 * torch.randn(experts, device=device)
    if values == "ties":
        logits, bias = (logits / 2).round(), torch.full_like(bias, 0.25)
    elif values == "special":
        logits[0, experts // 2] = math.nan
        logits[1, [1, -1]] = math.inf
        logits[2] = -math.inf
        logits[3, :-2] = -math.inf
        logits[4] = math.nan
        logits[5] *= 8
    return {"logits": logits.to(getattr(torch, dtype)), "bias": bias if biased else None}


def _scores(logits: torch.Tensor, scoring: str) -> torch.Tensor:
    return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()


def _ranked(values: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The best indices, and the rows in which fp32 may fairly order them otherwise."""
    best, order = (values + 0.0).sort(descending=True, stable=True)
    gaps = -best[:, : count + 1].diff()
    return order[:, :count], ((gaps > 0) & (gaps < 2e-6)).any(1)


def check_correctness(outputs: dict[str, Any], **cfg: Any) -> None:
    options, bias = _options(cfg), outputs["bias"]
    top_k, groups = options["top_k"], options["groups"]
    results = outputs["out0"], outputs["out1"]
    assert all(result.shape == (cfg["tokens"], top_k) for result in results), "wrong shape"
    assert [result.dtype for result in results] == [torch.float32, torch.int32], "wrong dtype"

    def ordered(values: torch.Tensor) -> torch.Tensor:
        return values.nan_to_num(3e300, 2e300, -2e300)

    step = 2**24 // cfg["experts"]
    parts = (tensor.split(step) for tensor in (outputs["logits"], *results))
    for logits, weights, ids in zip(*parts, strict=True):
        scores = _scores(logits.double(), options["scoring"])
        merit = logits.double() if bias is None else scores + bias.double()
        runs = merit.unflatten(1, (groups, cfg["experts"] // groups))
        counted = 1 if bias is None else min(2, runs.shape[2])
        kept, close_groups = _ranked(
            ordered(runs.topk(counted).values.sum(2)), options["top_groups"]
        )
        out = torch.ones_like(runs[:, :, 0], dtype=torch.bool).scatter(1, kept, False)
        merit = ordered(runs).masked_fill(out[:, :, None], -math.inf).flatten(1)
        expected, close = _ranked(merit, top_k)
        excused = (close | close_groups) & (bias is not None)
        assert ((ids == expected).all(1) | excused).all(), "wrong experts"
        assert (ids.sort().values.diff() > 0).all(), "an expert was chosen twice"
        chosen = scores.gather(1, ids.long())
        if options["renormalize"]:
            total = chosen.sum(1, keepdim=True)
            chosen = torch.where(total == 0, 0.0, chosen / total)
        torch.testing.assert_close(
            weights.double(), chosen * options["scale"], rtol=1e-5, atol=1e-30, equal_nan=True
        )


def get_baselines(**cfg: Any) -> dict[str, Callable[..., Any]]:
    options = _options(cfg)
    top_k, renormalize, scoring = options["top_k"], options["renormalize"], options["scoring"]
    groups, top_groups, scale = options["groups"], options["top_groups"], options["scale"]

    def eager(logits: torch.Tensor, bias: torch.Tensor | None) -> Any:
        scores = _scores(logits.float(), scoring)
        merit = scores if bias is None else scores + bias
        if top_groups < groups:
            runs = merit.unflatten(1, (groups, -1))
            worth = runs.amax(2) if bias is None else runs.topk(min(2, runs.shape[2]))[0].sum(2)
            kept = worth.topk(top_groups, sorted=False).indices
            out = torch.ones_like(worth, dtype=torch.bool).scatter(1, kept, False)
            merit = runs.masked_fill(out[:, :, None], -math.inf).flatten(1)
        weights, ids = merit.topk(top_k)
        if bias is not None:
            weights = scores.gather(1, ids)
        if renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        return weights if scale == 1 else weights * scale, ids.int()

    return {"eager": eager, "torch.compile": torch.compile(eager, dynamic=False)}


def get_work(
    *, tokens: int, experts: int, top_k: int, dtype: str = "bfloat16", **cfg: Any
) -> dict[str, int]:
    moved = tokens * (experts * getattr(torch, dtype).itemsize + 8 * top_k)
    return {"bytes": moved + 4 * experts * cfg.get("biased", False), "flops": 4 * tokens * experts}
