"""The decoding step of Mamba and Mamba-2."""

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

MAX_STATE_SIZE = 1024


def _tuning(size: int, width: int, tied: bool, several: bool) -> tuple[int, int, int]:
    """Lanes per channel, channels per thread, and threads, for runs of `width` elements."""
    lanes = min(32, 1 << (size // width - 1).bit_length())
    held = ceil_div(size, lanes * width) * width
    counts = (8, 4, 2) if several else (4, 2)
    rows = next((n for n in counts if n <= lanes and n * held <= (32 if tied else 16)), 1)
    return lanes, rows, 128


def _spread(
    name: str, tensor: torch.Tensor, shape: tuple[Any, ...], last: int | None
) -> tuple[Any, ...]:
    """The strides at which `tensor` covers `shape`. It may stop after `last` dimensions."""
    require_tensor(name, tensor)
    given = last if tensor.dim() == last else len(shape)
    require_tensor(name, tensor, shape=shape[:given])
    return (*tensor.stride(), *[0] * (len(shape) - given))


@forward_only
def selective_state_update(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Advance `state` in place, and return the output, which has `x`'s shape and dtype.

        dt = softplus(dt + dt_bias)
        state = state * exp(dt * A) + dt * x * B
        out = (sum(state * C) + D * x) * silu(z)

    | | with heads | or, once per head | without heads |
    |---|---|---|---|
    | `state` | `[batch, heads, dim, size]` | | `[batch, dim, size]` |
    | `x`, `z` | `[batch, heads, dim]` | | `[batch, dim]` |
    | `dt` | `[batch, heads, dim]` | `[batch, heads]` | `[batch, dim]` |
    | `A` | `[heads, dim, size]` | `[heads]` | `[dim, size]` |
    | `B`, `C` | `[batch, groups, size]` | | `[batch, size]` |
    | `D`, `dt_bias` | `[heads, dim]` | `[heads]` | `[dim]` |

    For several tokens, `x`, `z`, `dt`, `B` and `C` have a dimension of tokens after the batch; the
    state is rounded once, after the last. `size` is at most 1024 and is compiled in, and `groups`
    divides `heads`. Expanded and sliced inputs are read where they are.

    Each tensor is fp16, bf16 or fp32, and `B`, `C` and `z` have `x`'s dtype. The arithmetic is
    fp32 in a fixed order, and NaNs and infinities spread as the formulas say.

    With `state_batch_indices`, int32 or int64 `[batch]`, `state` is a pool and each sequence uses
    the slot that it names. No two may name the same one. A sequence whose index is outside the
    pool, such as -1, changes nothing and gives zeros.
    """
    require_tensor("state", state)
    require_tensor("x", x)
    require(state.dim() in (3, 4), "state must have 3 dimensions, or 4 with heads")
    several = x.dim() == state.dim()
    require(several or x.dim() == state.dim() - 1, "x must have state's rank, or one less")
    headed = state.dim() == 4
    lead, inner = tuple(x.shape[: 1 + several]), tuple(state.shape[1:-1])
    heads, channels = inner if headed else (1, *inner)
    batch, tokens = lead if several else (*lead, 1)
    require(1 <= state.shape[-1] <= MAX_STATE_SIZE, f"the state size must be 1 to {MAX_STATE_SIZE}")
    size = int(state.shape[-1])
    require_tensor("x", x, shape=(*lead, *inner))
    require_tensor("B", B, x.dtype)
    require(B.dim() == x.dim(), "B must have as many dimensions as x")
    groups = B.shape[-2] if headed else 1
    require(groups >= 1 and heads % groups == 0, "B's groups must divide the heads")
    for name, tensor in (("B", B), ("C", C)):
        require_tensor(name, tensor, x.dtype, (*lead, *[groups] * headed, size))
    if z is not None:
        require_tensor("z", z, x.dtype, x.shape)
    slots = checked_slots("state_batch_indices", state_batch_indices, state, batch)
    B, C = unit_stride(B), unit_stride(C)

    def per_channel(name: str, tensor: torch.Tensor | None, *more: int) -> tuple[Any, ...]:
        if tensor is None:
            return 0, 0
        strides = _spread(name, tensor, (*inner, *more), 1 if headed else None)
        return strides if headed else (0, *strides)

    def per_token(strides: tuple[Any, ...]) -> tuple[Any, ...]:
        """As (batch, token, head, last)."""
        return strides[0], strides[1] if several else 0, strides[-2] if headed else 0, strides[-1]

    tied = bool(per_channel("A", A, size)[2] == 0)
    A = A if tied else unit_stride(A)
    a_strides = per_channel("A", A, size)[:2]
    bc_strides = (*per_token(B.stride())[:3], *per_token(C.stride())[:3])
    strides = (
        *a_strides,
        *bc_strides,
        *per_token(x.stride()),
        *per_token(_spread("dt", dt, tuple(x.shape), x.dim() - 1 if headed else None)),
        *((0, 0, 0, 0) if z is None else per_token(z.stride())),
        *per_channel("D", D),
        *per_channel("dt_bias", dt_bias),
    )
    out = x.new_empty(x.shape)
    types = [torch.float32 if t is None else t.dtype for t in (state, x, dt, A, D, dt_bias)]
    types.append(torch.int32 if slots is None else slots.dtype)

    with dense_slots(state) as pool:
        tensors = [
            None if t is None else ks.strided(t) for t in (pool, A, B, C, x, dt, z, D, dt_bias)
        ]

        def case(width: int, **assumptions: Any) -> Any:
            lanes, rows, threads = _tuning(size, width, tied, several)
            tiles = ceil_div(channels, threads // lanes * rows)
            blocks = batch * heads * tiles * torch.sym_min(tokens, 1)
            return kernel_beside(__file__, "selective_state_update")[blocks, threads].case(
                *(*tensors, slots, out, pool.shape[0], pool.stride(0), tokens),
                *(heads, channels, tiles, *map(reciprocal, (tiles, heads, heads // groups))),
                *(dt_softplus, *strides),
                template=(*types, size, tied, several, width, lanes, rows, threads),
                **assumptions,
            )

        cases, width = [case(1)], 16 // state.element_size()
        if size % width == 0:
            steps = (pool.stride(0), *bc_strides, *(() if tied else a_strides))
            aligned = {0: 16, 2: 16, 3: 16} | ({} if tied else {1: 16})
            cases.insert(0, case(width, aligned=aligned, assume=[s % width == 0 for s in steps]))
        ks.first_of(*cases)
    return out


KERNEL_META = {
    "name": "selective_state_update",
    "category": "ssm",
    "compute_capability": 8,
    "bandwidth_target": 0.85,
}


def _config(name: str, batch: int, heads: int, dim: int, size: int, **more: Any) -> dict[str, Any]:
    """Zero heads means Mamba's form, which has none."""
    label = "-".join([name, "x".join(str(n) for n in (batch, *[heads] * (heads > 0), dim, size))])
    return {"label": label, "batch": batch, "heads": heads, "dim": dim, "size": size, **more}


CONFIGS = [
    _config("empty", 0, 4, 64, 128),
    _config("mamba2", 3, 4, 64, 128, groups=2),
    _config("tails", 2, 3, 37, 128),
    _config("special", 3, 4, 16, 128, special=True),
    _config("indexed", 5, 2, 24, 128, layout="indexed"),
    _config("unaligned", 2, 2, 19, 128, layout="unaligned"),
    _config("transposed", 2, 2, 8, 128, layout="transposed"),
    _config("expanded", 2, 4, 32, 128, expanded=True),
    _config("tokens", 4, 4, 40, 64, tokens=5, groups=4, state_dtype="bfloat16", layout="indexed"),
    _config("no-tokens", 2, 4, 40, 64, tokens=0, state_dtype="bfloat16"),
    _config("mamba", 3, 0, 301, 16),
    _config("mamba-half", 2, 0, 130, 16, dtype="float16", state_dtype="float16", special=True),
    _config("odd", 2, 0, 45, 13, dtype="float32", tokens=3, bare=True),
    _config("wide", 2, 2, 9, 200, dtype="float32", bare=True, special=True),
]

BENCH_CONFIGS = [
    *(_config("mamba2", batch, 128, 64, 128, groups=8) for batch in (1, 16, 256)),
    *(_config("mamba2-bf16", n, 80, 64, 128, state_dtype="bfloat16") for n in (1, 16, 256)),
    _config("mamba2-tokens", 64, 128, 64, 128, groups=8, tokens=4),
    _config("mamba", 1, 0, 4096, 16),
    _config("mamba", 16, 0, 5003, 16),
    _config("mamba", 256, 0, 8192, 16),
    _config("mamba-bf16", 32768, 0, 1024, 16, state_dtype="bfloat16"),
]


def get_kernel(*, bare: bool = False, **cfg: Any) -> Callable[..., Any]:
    def run(
        state: Any,
        x: Any,
        dt: Any,
        A: Any,
        B: Any,
        C: Any,
        D: Any,
        z: Any,
        dt_bias: Any,
        slots: Any,
    ) -> Any:
        return selective_state_update(state, x, dt, A, B, C, D, z, dt_bias, not bare, slots)

    return run


def prepare_data(
    *,
    batch: int,
    heads: int,
    dim: int,
    size: int,
    groups: int = 1,
    tokens: int | None = None,
    dtype: str = "bfloat16",
    state_dtype: str = "float32",
    layout: str = "dense",
    bare: bool = False,
    expanded: bool = False,
    special: bool = False,
) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lead = (batch,) if tokens is None else (batch, tokens)
    inner, own = ((heads, dim), heads) if heads else ((dim,), dim)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=getattr(torch, dtype))

    x, dt = normal(*lead, *inner), normal(*lead, own)
    shared = (*lead, groups) if heads else lead
    B, C = normal(*shared, 2 * size).chunk(2, -1)
    A = -4 * torch.rand((heads,) if heads else (dim, size), device=device) - 0.1
    D, dt_bias = torch.randn(own, device=device), torch.randn(own, device=device) - 2
    if special:
        x.view(-1)[3], x.view(-1)[-1], dt.view(-1)[1] = torch.nan, torch.inf, 60
        dt.view(-1)[2] = 0 if bare else -torch.inf
    if expanded:
        dt, A = dt[..., None].expand(x.shape), A[:, None, None].expand(heads, dim, size)
        D, dt_bias = D[:, None].expand(inner), dt_bias[:, None].expand(inner)
    data = {"x": x, "dt": dt.abs() if bare else dt, "A": A, "B": B, "C": C}
    extras = {"D": D, "z": normal(*x.shape), "dt_bias": dt_bias}
    state = make_state((batch, *inner, size), state_dtype, layout, device)
    return data | (dict.fromkeys(extras) if bare else extras) | state


def _in_torch(precision: torch.dtype, softplus: bool) -> Callable[..., torch.Tensor]:
    def update(
        state: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, z: Any, dt_bias: Any
    ) -> torch.Tensor:
        def padded(tensor: torch.Tensor, rank: int) -> torch.Tensor:
            return tensor.to(precision).reshape(*tensor.shape, *[1] * (rank - tensor.dim()))

        rank = state.dim() - 2
        step = padded(dt, x.dim())
        if dt_bias is not None:
            step = step + padded(dt_bias, rank)
        if softplus:
            step = torch.nn.functional.softplus(step)
        if rank == 2:
            B, C = (t.repeat_interleave(state.shape[1] // t.shape[-2], -2) for t in (B, C))
        inputs = [t.to(precision) for t in (x, step, B, C)]
        several = x.dim() == state.dim()
        tokens = zip(*(t.unbind(1) for t in inputs), strict=True) if several else [inputs]
        h, sums = state.to(precision), []
        for x_t, step_t, b_t, c_t in tokens:
            decay = (step_t[..., None] * padded(A, rank + 1)).exp()
            h = h * decay + (step_t * x_t)[..., None] * b_t[..., None, :]
            sums.append((h * c_t[..., None, :]).sum(-1))
        state.copy_(h)
        y = (torch.stack(sums, 1) if several else sums[0]) if sums else inputs[0]
        if D is not None:
            y = y + padded(D, rank) * inputs[0]
        if z is not None:
            y = y * torch.nn.functional.silu(z.to(precision))
        return y if precision == torch.float64 else y.to(x.dtype)

    return update


def check_correctness(outputs: dict[str, Any], *, bare: bool = False, **cfg: Any) -> None:
    def reference(state: torch.Tensor, part: slice) -> torch.Tensor:
        names = ("x", "dt", "B", "C", "z")
        own = {n: outputs[n] if outputs[n] is None else outputs[n][part] for n in names}
        shared = {name: outputs[name] for name in ("A", "D", "dt_bias")}
        return _in_torch(torch.float64, not bare)(state, **own, **shared)

    check_recurrence(outputs, outputs["x"], reference)


def get_baselines(*, bare: bool = False, **cfg: Any) -> dict[str, Callable[..., Any]]:
    if cfg.get("layout") == "indexed":
        return {}
    eager = _in_torch(torch.float32, not bare)
    return {"eager": eager, "torch.compile": torch.compile(eager, dynamic=False)}


def get_work(*, batch: int, heads: int, dim: int, size: int, **cfg: Any) -> dict[str, int]:
    tokens, bare = cfg.get("tokens", 1), cfg.get("bare", False)
    item = getattr(torch, cfg.get("dtype", "bfloat16")).itemsize
    state_item = getattr(torch, cfg.get("state_dtype", "float32")).itemsize
    channels, own = max(heads, 1) * dim, heads or dim
    per_token = (2 if bare else 3) * channels + own + 2 * cfg.get("groups", 1) * size
    weights = 4 * ((heads or dim * size) + (0 if bare else 2 * own))
    moved = batch * (2 * channels * size * state_item + tokens * per_token * item) + weights
    return {"bytes": moved, "flops": 5 * batch * tokens * channels * size}
