"""The decoding step of Gated DeltaNet and of Kimi Delta Attention."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch

import kernship as ks

from .._shared.jitting import forward_only
from .._shared.launching import ceil_div, kernel_beside, require, require_tensor
from ._recurrence import (
    check_recurrence,
    checked_slots,
    dense_slots,
    make_state,
    reciprocal,
    unit_stride,
)

MAX_KEY_SIZE = 512
_FEW_HEADS = 256  # over the batch; up to here, latency matters more than bandwidth


def _tuning(
    key_size: int, width: int, v_first: bool, few: bool, several: bool
) -> tuple[int, int, int, int]:
    """Elements per access, lanes across the columns, columns per thread, and warps per block."""
    columns = min(width, 2 if few else 4) if v_first else width
    held = 32 if (few and columns <= 4) or width == 1 else 64 if several or width > 4 else 128
    across = 4 if v_first else 8
    while across > 1 and key_size * across * columns > 32 * held:
        across //= 2
    return width, across, columns, 4


@forward_only
def gated_delta_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    *,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
    use_beta_sigmoid: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    state_v_first: bool = False,
    state_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Advance `state` in place by each token, and return the outputs, in `v`'s shape and dtype.

        state = exp(g) * state
        state = state + outer(k, beta * (v - k @ state))
        out = scale * q @ state

    | | |
    |---|---|
    | `q`, `k` | `[batch, tokens, key_heads, K]`; `key_heads` divides `heads` |
    | `v` | `[batch, tokens, heads, V]` |
    | `g`, the logarithm of the decay | `[batch, tokens, heads]`, or `[batch, tokens, heads, K]` |
    | `beta` | `[batch, tokens, heads]` |
    | `state` | `[batch, heads, K, V]`, or `[batch, heads, V, K]` with `state_v_first` |

    These are the layouts of FLA's `fused_recurrent_gated_delta_rule` and `fused_recurrent_kda`.
    `K` is at most 512, and `K` and `V` are compiled in. `scale` defaults to `K ** -0.5`.

    `use_qk_l2norm` first divides `q` and `k` by `sqrt(sum of squares + 1e-6)`, and
    `use_beta_sigmoid` takes the sigmoid of `beta`. With `A_log`, `[heads]`, the gate is
    `-exp(A_log) * softplus(g + dt_bias)`, where the optional `dt_bias` has the shape of one token's
    `g`, or is that flattened.

    Each tensor is fp16, bf16 or fp32, and `q`, `k` and `v` agree. The arithmetic is fp32 in a fixed
    order, and the state is rounded once, after the last token. A gate of -inf forgets a finite
    state. A NaN or infinity in `v` or `state` stays within its channel of `v`.

    With `state_indices`, int32 or int64 `[batch]`, `state` is a pool and each sequence uses the
    slot that it names. No two may name the same one. A sequence whose index is outside the pool,
    such as -1, changes nothing and gives zeros.
    """
    for name, tensor in (("q", q), ("v", v), ("state", state)):
        require_tensor(name, tensor)
        require(tensor.dim() == 4, f"{name} must have 4 dimensions, got {tensor.dim()}")
    batch, tokens, key_heads, _ = q.shape
    require(1 <= q.shape[3] <= MAX_KEY_SIZE, f"the key size must be 1 to {MAX_KEY_SIZE}")
    heads, key_size, value_size = v.shape[2], int(q.shape[3]), int(v.shape[3])
    require(value_size >= 1, "the value size must be at least 1")
    require_tensor("k", k, q.dtype, q.shape)
    require_tensor("v", v, q.dtype, (batch, tokens, heads, value_size))
    require(key_heads >= 1 and heads % key_heads == 0, "q's heads must divide v's")
    require_tensor("g", g)
    per_channel, v_first = g.dim() == 4, bool(state_v_first)
    gates = (heads, key_size) if per_channel else (heads,)
    require_tensor("g", g, shape=(batch, tokens, *gates))
    require_tensor("beta", beta, shape=(batch, tokens, heads))
    matrix = (value_size, key_size) if v_first else (key_size, value_size)
    require_tensor("state", state, shape=(state.shape[0], heads, *matrix))
    slots = checked_slots("state_indices", state_indices, state, batch)
    if A_log is not None:
        require_tensor("A_log", A_log, shape=[heads])
    if dt_bias is not None:
        require(A_log is not None, "dt_bias needs A_log")
        require_tensor("dt_bias", dt_bias)
        flat = [heads * key_size if per_channel else heads]
        require_tensor("dt_bias", dt_bias, shape=flat if dt_bias.dim() == 1 else gates)

    out = v.new_empty(v.shape)
    q, k, v = unit_stride(q), unit_stride(k), unit_stride(v)
    small = [None if t is None else t.contiguous() for t in (g, beta, A_log, dt_bias)]
    types = [torch.float32 if t is None else t.dtype for t in (state, q, *small)]
    types.append(torch.int32 if slots is None else slots.dtype)
    fixed = (*types, key_size, value_size, v_first, per_channel)
    scale = key_size**-0.5 if scale is None else scale

    with dense_slots(state) as pool:

        def case(widest: int, few: bool, several: bool, *assume: Any) -> Any:
            width, across, columns, warps = _tuning(key_size, widest, v_first, few, several)
            tiles = ceil_div(value_size, warps * across * columns)
            blocks = batch * heads * tiles * torch.sym_min(tokens, 1)
            return kernel_beside(__file__, "gated_delta_decode")[blocks, 32 * warps].case(
                *(*map(ks.strided, (pool, q, k, v)), *small, slots, out),
                *(pool.shape[0], pool.stride(0), tokens, heads),
                *(reciprocal(heads), reciprocal(heads // key_heads), scale),
                *(use_qk_l2norm, use_beta_sigmoid, *(s for t in (q, k, v) for s in t.stride()[:3])),
                template=(*fixed, several, width, across, columns, warps),
                aligned={0: width * pool.element_size()} if width > 1 else {},
                assume=[pool.stride(0) % width == 0, *assume],
            )

        cases, widest = [case(1, False, True)], 16 // state.element_size()
        if matrix[1] % widest == 0:
            several = bool(tokens > 1)
            few = case(widest, True, several, batch * heads <= _FEW_HEADS)
            cases = [few, case(widest, False, several), *cases]
        ks.first_of(*cases)
    return out


KERNEL_META = {
    "name": "gated_delta_decode",
    "category": "ssm",
    "compute_capability": 8,
    "bandwidth_target": 0.85,
}


def _config(
    name: str, batch: int, tokens: int, heads: int, sizes: tuple[int, int] = (128, 128), **more: Any
) -> dict[str, Any]:
    shape = {"batch": batch, "tokens": tokens, "heads": heads}
    shape |= {"key_size": sizes[0], "value_size": sizes[1]}
    return {"label": f"{name}-{'x'.join(map(str, shape.values()))}", **shape, **more}


_KDA: dict[str, Any] = {"per_channel": True}
_BF16: dict[str, Any] = {"state_dtype": "bfloat16"}

CONFIGS = [
    _config("empty", 0, 1, 2),
    _config("no-tokens", 2, 0, 2),
    _config("gdn", 2, 1, 4, shared=2),
    _config("special", 2, 1, 2, special=True),
    _config("indexed", 4, 1, 2, layout="indexed"),
    _config("unaligned", 1, 1, 2, layout="unaligned"),
    _config("transposed", 2, 1, 2, layout="transposed"),
    _config("many", 33, 1, 8),
    _config("kda-tokens", 4, 5, 2, raw=True, layout="indexed", **_KDA),
    _config("v-first", 2, 3, 3, (96, 50), v_first=True, raw=True, dtype="float16", **_BF16),
    _config("v-first-many", 65, 1, 4, (64, 20), v_first=True, special=True, **_KDA),
    _config("half-state", 2, 2, 2, (72, 40), dtype="float16", state_dtype="float16"),
    _config("odd", 2, 3, 3, (37, 45), dtype="float32", plain=True, special=True, **_KDA),
    _config("odd-v-first", 2, 2, 2, (301, 7), dtype="float32", v_first=True),
]

BENCH_CONFIGS = [
    *(_config("gdn", batch, 1, 32, shared=2) for batch in (1, 16, 256)),
    *(_config("kda", batch, 1, 32, **_KDA) for batch in (1, 16, 256)),
    *(_config("gdn-tokens", batch, 4, 32, shared=2) for batch in (1, 128)),
    *(_config("gdn-v-first", batch, 1, 32, shared=2, v_first=True) for batch in (1, 256)),
    _config("gdn-bf16", 256, 1, 32, shared=2, **_BF16),
]


def get_kernel(
    *, plain: bool = False, raw: bool = False, v_first: bool = False, **cfg: Any
) -> Callable[..., Any]:
    options = {"use_qk_l2norm": not plain, "use_beta_sigmoid": raw, "state_v_first": v_first}

    def run(
        q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, A_log: Any, dt_bias: Any, slots: Any
    ) -> Any:
        return gated_delta_decode(
            q, k, v, g, beta, state, A_log=A_log, dt_bias=dt_bias, state_indices=slots, **options
        )

    return run


def prepare_data(
    *,
    batch: int,
    tokens: int,
    heads: int,
    key_size: int,
    value_size: int,
    shared: int = 1,
    dtype: str = "bfloat16",
    state_dtype: str = "float32",
    layout: str = "dense",
    per_channel: bool = False,
    v_first: bool = False,
    plain: bool = False,
    raw: bool = False,
    special: bool = False,
) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(batch, tokens, *shape, device=device, dtype=getattr(torch, dtype))

    q, k = normal(heads // shared, key_size), normal(heads // shared, key_size)
    v, beta = normal(heads, value_size), normal(heads)
    gates = (heads, key_size) if per_channel else (heads,)
    g, A_log, dt_bias = normal(*gates), None, None
    if plain:
        k *= key_size**-0.5
    if raw:
        A_log, dt_bias = torch.randn(heads, device=device), torch.randn(gates, device=device) - 2
        q, k = torch.cat([q, k], 2).chunk(2, 2)
    else:
        g, beta = torch.nn.functional.logsigmoid(g.float() + 2), beta.sigmoid()
    if special:
        v[0, 0, 0, 1], g[1, 0, 0], k[1, 0, 1] = torch.nan, -torch.inf, 0
        v[0, -1, 1, 2] = torch.inf
    matrix = (value_size, key_size) if v_first else (key_size, value_size)
    data = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "A_log": A_log, "dt_bias": dt_bias}
    return data | make_state((batch, heads, *matrix), state_dtype, layout, device)


def _in_torch(
    precision: torch.dtype, *, plain: bool = False, v_first: bool = False, **cfg: Any
) -> Callable[..., torch.Tensor]:
    def decode(
        q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, A_log: Any, dt_bias: Any
    ) -> torch.Tensor:
        dtype = precision if precision == torch.float64 else v.dtype
        q, k, v, g, beta = (t.to(precision) for t in (q, k, v, g, beta))
        if not plain:
            q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
        q, k = (t.repeat_interleave(v.shape[2] // t.shape[2], 2) for t in (q, k))
        g = g if g.dim() == 4 else g[..., None]
        if A_log is not None:
            rate = A_log.to(precision).exp()[:, None]
            g = -rate * torch.nn.functional.softplus(g + dt_bias.view(g.shape[2:]))
            beta = beta.sigmoid()
        matrix = state.mT if v_first else state
        h, results = matrix.to(precision), []
        for t in range(q.shape[1]):
            key = k[:, t, :, :, None]
            h = h * g[:, t, :, :, None].exp()
            h = h + key * (beta[:, t, :, None] * (v[:, t] - (key * h).sum(2)))[:, :, None]
            results.append((q[:, t, :, :, None] * h).sum(2) * q.shape[3] ** -0.5)
        matrix.copy_(h)
        return (torch.stack(results, 1) if results else v).to(dtype)

    return decode


def check_correctness(outputs: dict[str, Any], **cfg: Any) -> None:
    def reference(state: torch.Tensor, part: slice) -> torch.Tensor:
        own = (outputs[name][part] for name in ("q", "k", "v", "g", "beta"))
        return _in_torch(torch.float64, **cfg)(*own, state, outputs["A_log"], outputs["dt_bias"])

    check_recurrence(outputs, outputs["v"], reference)


def _fla(*, per_channel: bool = False, **cfg: Any) -> Callable[..., Any]:
    """It writes a new fp32 state rather than the old one, which moves as many bytes."""
    name = "kda" if per_channel else "gated_delta_rule"
    rule = getattr(importlib.import_module(f"fla.ops.{name}"), f"fused_recurrent_{name}")
    options = {
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": not cfg.get("plain", False),
        "state_v_first": cfg.get("v_first", False),
    }

    def run(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
        return rule(q, k, v, g=g, beta=beta, initial_state=state, **options)[0]

    return run


def get_baselines(**cfg: Any) -> dict[str, Callable[..., Any]]:
    if cfg.get("layout") == "indexed":
        return {}
    eager = _in_torch(torch.float32, **cfg)
    baselines = {"eager": eager, "torch.compile": torch.compile(eager, dynamic=False)}
    if not cfg.get("raw"):
        with contextlib.suppress(ImportError):
            baselines["FLA"] = _fla(**cfg)
    return baselines


def get_work(
    *, batch: int, tokens: int, heads: int, key_size: int, value_size: int, **cfg: Any
) -> dict[str, int]:
    item = getattr(torch, cfg.get("dtype", "bfloat16")).itemsize
    state_item = getattr(torch, cfg.get("state_dtype", "float32")).itemsize
    gates = heads * (key_size if cfg.get("per_channel") else 1) * (item if cfg.get("raw") else 4)
    vectors = 2 * heads // cfg.get("shared", 1) * key_size + 2 * heads * value_size + heads
    elements = heads * key_size * value_size
    moved = batch * (2 * elements * state_item + tokens * (vectors * item + gates))
    return {"bytes": moved, "flops": 7 * batch * tokens * elements}
