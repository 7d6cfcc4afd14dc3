"""The k largest or smallest of each row."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import kernship as ks

from .._shared.jitting import forward_only
from .._shared.launching import ceil_div, kernel_beside, require, require_tensor

MAX_K = 2048
MAX_WIDTH = 2**31 - 2**16
_INTEGERS = (torch.int32, torch.int64)
_LONG_ROW = 65536  # shorter rows are never split


def _tuning(rows: Any, width: Any, k: Any, processors: Any) -> tuple[Any, Any]:
    """Blocks per row, and the widest row for a block of 128 threads rather than 512."""
    parts: Any = 1
    if width >= _LONG_ROW:
        # Parts fill idle multiprocessors, while the merge stays small. Beyond 2^18 elements, the
        # sample would be too sparse to place the threshold.
        useful = torch.sym_min(width // torch.sym_max(16384, 16 * k), 64)
        filling = torch.sym_min(processors // torch.sym_max(rows, 1), useful)
        parts = torch.sym_max(filling, ceil_div(width, 2**18))
    return parts, 1024 + 15360 * torch.sym_min(rows // 512, 1)


@forward_only
def topk(
    x: torch.Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    lengths: torch.Tensor | None = None,
    index_dtype: torch.dtype = torch.int64,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and indices of the `k` best elements along `dim`, like `torch.topk`.

    `x` is fp16, bf16 or fp32, and `k` is at most 2048. Both results have `x`'s shape with `k` at
    `dim`; the indices are int64 or int32. They always come best first, whatever `sorted` is.

    The result is the start of a stable sort: among equals the lower index wins, -0 equals +0, and
    all NaNs are equal and larger than infinity. Values keep their bits.

    `lengths`, int32 or int64 with `x`'s shape less `dim`, limits each row to its first elements,
    and is clamped to [0, width]. A row with fewer than `k` is padded with index -1 and value -inf
    (+inf for the smallest). Without `lengths`, `k` may not exceed the width.
    """
    require_tensor("x", x)
    require(x.dim() > 0, "x must have a dimension")
    require(-x.dim() <= dim < x.dim(), f"dim must be one of x's {x.dim()} dimensions")
    require(index_dtype in _INTEGERS, f"index_dtype must be int32 or int64, got {index_dtype}")
    require(0 <= k <= MAX_K, f"k must be between 0 and {MAX_K}")
    axis = int(dim) % x.dim()
    x = x.movedim(axis, -1)
    *batch, width = x.shape
    require(width <= MAX_WIDTH, f"a row may have at most {MAX_WIDTH} elements")
    if lengths is None:
        require(k <= width, "k may not exceed the width, unless lengths are given")
    else:
        require_tensor("lengths", lengths, _INTEGERS, batch)
        lengths = lengths.contiguous()
    rows = math.prod(batch)
    if x.dim() == 2 and x.stride(1) == 1:
        row_stride = x.stride(0)
    else:
        x, row_stride = x.contiguous(), width
    values, indices = x.new_empty(*batch, k), x.new_empty(*batch, k, dtype=index_dtype)

    parts, narrow = _tuning(rows, width, k, ks.multiprocessors())
    busy_rows, split = rows * torch.sym_min(k, 1), torch.sym_min(parts - 1, 1)
    finalists = x.new_empty(split * rows * parts * k, dtype=torch.int64)
    args = (
        ks.strided(x),
        lengths,
        values,
        indices,
        finalists,
        row_stride,
        width,
        k,
        parts,
        largest,
    )
    types = (x.dtype, index_dtype, torch.int32 if lengths is None else lengths.dtype)

    def case(entry: str, blocks: Any, threads: int, *assume: Any) -> Any:
        return kernel_beside(__file__, entry)[blocks, threads].case(
            *args, template=(*types, threads), shared_bytes=160 * threads + 128, assume=assume
        )

    ks.first_of(
        case("topk", busy_rows * parts, 128, k <= 256, width <= narrow),
        case("topk", busy_rows * parts, 512),
    )
    if width >= _LONG_ROW:
        ks.first_of(case("merge_parts", busy_rows * split, 512))
    return values.movedim(-1, axis).contiguous(), indices.movedim(-1, axis).contiguous()


KERNEL_META = {"name": "topk", "category": "sampling", "compute_capability": 8}


def _config(rows: int, width: int, k: int, dtype: str = "float32", **more: Any) -> dict[str, Any]:
    notes = [value if isinstance(value, str) else name for name, value in more.items()]
    label = "-".join([f"{rows}x{width}", f"k{k}", dtype, *notes])
    return {"label": label, "rows": rows, "width": width, "k": k, "dtype": dtype, **more}


CONFIGS = [
    _config(0, 100, 5),
    _config(3, 100, 0),
    _config(2, 1, 1),
    _config(5, 777, 50),
    _config(3, 1001, 256, values="special"),
    _config(520, 2503, 8),
    _config(3, 2048, 2048, values="special"),
    _config(3, 5003, 300, values="ties"),
    _config(3, 20011, 2048, values="ascending"),
    _config(2, 40001, 1000, values="constant"),
    _config(2, 40001, 2048, values="runs"),
    _config(2, 30011, 120, values="masked"),
    _config(3, 20011, 700, values="special", smallest=True),
    _config(2, 131075, 2048),
    _config(1, 300007, 2048, values="ties"),
    _config(6, 70001, 2048, ragged=True),
    _config(6, 300, 512, ragged=True, smallest=True),
    _config(4, 999, 40, "bfloat16", values="special"),
    _config(3, 50257, 2048, "bfloat16", offset=True),
    _config(2, 100003, 64, "bfloat16", smallest=True),
    _config(4, 1000, 113, "float16", values="special"),
    _config(3, 33333, 1025, "float16", values="special", smallest=True),
]

BENCH_CONFIGS = [
    *(
        _config(rows, width, k, dtype)
        for rows in (1, 16, 256, 32768)
        for width, k, dtype in (
            (1024, 8, "float32"),
            (4096, 256, "bfloat16"),
            (5003, 50, "float16"),
            (8192, 64, "float32"),
        )
    ),
    _config(1, 131072, 2048),
    _config(256, 131072, 2048),
]


def get_kernel(*, smallest: bool = False, **cfg: Any) -> Callable[..., Any]:
    def run(x: torch.Tensor, k: int, lengths: torch.Tensor | None) -> Any:
        return topk(x, k, largest=not smallest, lengths=lengths)

    return run


def prepare_data(
    *,
    rows: int,
    width: int,
    k: int,
    dtype: str,
    values: str = "normal",
    ragged: bool = False,
    offset: bool = False,
    **cfg: Any,
) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(rows, width, device=device)
    if values == "ties":
        x = x.round()
    elif values == "constant":
        x.fill_(-1.5)
    elif values == "ascending":
        x = x.sort().values
    elif values == "masked":
        x[:, k // 2 :] = -math.inf
    elif values == "special":
        specials = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -6e-8]
        places = torch.randint(width, (rows, 40), device=device)
        x.scatter_(1, places, x.new_tensor(specials).repeat(rows, 5))
    elif values == "runs":
        # The first row is high just where the kernel samples and the second is low there, so that
        # one finds too few candidates and the other too many.
        strata, runs = torch.arange(512, device=device), width // 8
        jitter = (strata * strata * 0x9E3779B9 % 2**32 * (runs // 512)) >> 32
        sampled = (strata * runs // 512 + jitter)[:, None] * 8 + torch.arange(8, device=device)
        x[:, sampled.flatten()] += x.new_tensor([[10.0], [-10.0]])
    x = x.to(getattr(torch, dtype))
    if offset:
        x = torch.nn.functional.pad(x, (1, 2), value=math.inf)[:, 1:-2]
    lengths = None
    if ragged:
        edges = [-1, 1, k - 1, k + 1, width * 2 // 3, width + 5]
        lengths = torch.tensor(edges, dtype=torch.int32, device=device)
    return {"x": x, "k": k, "lengths": lengths}


def check_correctness(outputs: dict[str, Any], *, smallest: bool = False, **cfg: Any) -> None:
    x, k, lengths = outputs["x"], outputs["k"], outputs["lengths"]
    values, indices = outputs["out0"], outputs["out1"]
    rows, width = x.shape
    assert values.shape == indices.shape == (rows, k), "wrong shape"
    assert (values.dtype, indices.dtype) == (x.dtype, torch.int64), "wrong dtype"
    bits = torch.int32 if x.dtype == torch.float32 else torch.int16
    step = max(1, 2**24 // max(width, k))
    for start in range(0, rows, step):
        part = slice(start, start + step)
        padded = torch.nn.functional.pad(x[part], (0, max(k - width, 0)))
        # float64 has room for NaN above infinity, and for what is past the length below both.
        rank = (padded.double() + 0.0).nan_to_num(3e300, 2e300, -2e300) * (1 if smallest else -1)
        length = width if lengths is None else lengths[part, None].clamp(0, width)
        beyond = torch.arange(rank.shape[1], device=x.device) >= length
        order = (rank.masked_fill(beyond, math.inf) + 0.0).sort(stable=True).indices[:, :k]
        missing = order >= length
        assert torch.equal(indices[part], order.masked_fill(missing, -1)), "wrong indices"
        filler = x.new_tensor(math.inf if smallest else -math.inf).view(bits)
        expected = torch.where(missing, filler, padded.view(bits).gather(1, order))
        assert torch.equal(values[part].view(bits), expected), "wrong values"


def get_baselines(
    *, smallest: bool = False, ragged: bool = False, **cfg: Any
) -> dict[str, Callable[..., Any]]:
    if ragged:
        return {}
    select = functools.partial(torch.topk, k=cfg["k"], largest=not smallest)

    def eager(x: torch.Tensor) -> Any:
        return tuple(select(x))

    return {"eager": eager, "torch.compile": torch.compile(eager, dynamic=False)}


def get_work(*, rows: int, width: int, k: int, dtype: str, **cfg: Any) -> dict[str, int]:
    size = getattr(torch, dtype).itemsize
    return {"bytes": rows * (width * size + k * (size + 8)), "flops": rows * width}
