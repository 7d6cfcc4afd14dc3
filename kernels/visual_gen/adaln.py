"""Adaptive layer normalisation, as in diffusion transformers."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from .._shared import row_cases as cases
from .._shared.jitting import forward_only
from .._shared.launching import refuse, require, require_tensor
from .._shared.row_plans import Work
from .._shared.rows import as_rows, dense_rows, launch_rows
from ..normalization.layernorm import normalised

KERNEL_META = cases.meta("adaln", "visual_gen")
CONFIGS = [
    *cases.configs(),
    cases.config(4, 0),
    cases.config(38, 1001, ungated=True),
    cases.config(38, 1000, samples=2),
    cases.config(3000, 3072, samples=3, ungated=True),
]
BENCH_CONFIGS = [*cases.bench_configs(), cases.config(32768, 3072, samples=2, ungated=True)]


@forward_only
def adaln(
    x: torch.Tensor,
    scale: torch.Tensor,
    shift: torch.Tensor,
    gate: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    eps: float = 1e-6,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """layer_norm(x) * (1 + scale) + shift over the last dimension, with no weights of its own.

    Given `gate` and `residual`, total = residual + gate * x takes the place of x, and the result is
    (normalised, total). `scale`, `shift` and `gate` are per token, or broadcast to `x`.
    """
    rows = as_rows("x", x)
    require((gate is None) == (residual is None), "gate and residual go together")
    others, total, y = None, None, x.new_empty(x.shape)
    if residual is not None:
        require_tensor("residual", residual, x.dtype, x.shape)
        others, total = as_rows("residual", residual), x.new_empty(x.shape)
    tokens = x.shape[-2] if x.dim() > 1 else 1
    named = {"scale": scale, "shift": shift, "gate": gate}
    modulations = [item for pair in named.items() for item in _modulation(*pair, x, tokens)]
    stride = 0 if others is None else others.stride(0)
    launch_rows(
        __file__,
        "adaln",
        Work.WEIGH,
        rows,
        (rows, rows.stride(0), others, stride, *modulations, y, total, tokens, float(eps)),
        streams=1 + (total is not None) + sum(bool(step != 0) for step in modulations[2::3]),
        template=[total is not None],
        multiples=[stride, *modulations[1::3], *modulations[2::3]],
        aligned=() if total is None else (13, 14),
    )
    return y if total is None else (y, total)


def _modulation(name: str, tensor: Any, x: torch.Tensor, tokens: Any) -> tuple[Any, Any, Any]:
    """The tensor, and its strides between samples and between tokens."""
    if tensor is None and name == "gate":
        return None, 0, 0
    require_tensor(name, tensor, x.dtype)
    sizes = [*zip(reversed(tensor.shape), reversed(x.shape), strict=False)]
    if not (
        0 < tensor.dim() <= x.dim()
        and tensor.shape[-1] == x.shape[-1]
        and all(ours == theirs or ours == 1 for ours, theirs in sizes)
    ):
        refuse(f"{name} of shape {[*tensor.shape]} does not broadcast to {[*x.shape]}")
    spread = dense_rows(tensor).expand(x.shape)
    spread = spread.reshape(math.prod(x.shape[:-2]), tokens, x.shape[-1])
    return spread, spread.stride(0), spread.stride(1)


def get_kernel(**_: Any) -> Any:
    return adaln


def prepare_data(samples: int = 0, ungated: bool = False, **cfg: Any) -> cases.Data:
    """With `samples`, tokens share their modulation. The three are slices of one tensor."""
    rows, width = cfg["rows"], cfg["width"]
    batch = samples or 1
    x = cases.matrix(**cfg).unflatten(0, (batch, rows // batch))
    shape = (batch, 1 if samples else rows, 3 * width)
    scale, shift, gate = cases.random(shape, **cfg).split([width] * 3, -1)
    gated = {} if ungated else {"gate": gate, "residual": cases.random(x.shape, cfg["dtype"])}
    return {"x": x, "scale": scale, "shift": shift, "gate": None, "residual": None} | gated


def check_correctness(outputs: cases.Data, width: int, **_: Any) -> None:
    x, gated = outputs["x"], outputs["gate"] is not None
    for part in cases.chunks(x.shape[1], len(x) * width):

        def exact(name: str, part: slice = part) -> torch.Tensor:
            tensor: torch.Tensor = outputs[name]
            return tensor.expand(x.shape)[:, part].double()

        if gated:
            total = exact("residual") + exact("gate") * exact("x")
            cases.assert_rounded(outputs["out1"][:, part], total, 0)
        values = exact("out1" if gated else "x")
        result = normalised(values, 1e-6) * (1 + exact("scale")) + exact("shift")
        slack = cases.centring_slack(values, 1e-6)
        cases.assert_rounded(outputs["out0" if gated else "out"][:, part], result, slack)


def get_baselines(width: int, **_: Any) -> dict[str, Any]:
    def eager(x: Any, scale: Any, shift: Any, gate: Any, residual: Any) -> Any:
        total = x if gate is None else torch.addcmul(residual, gate, x)
        y = torch.addcmul(shift, F.layer_norm(total, (width,), eps=1e-6), 1 + scale)
        return y if gate is None else (y, total)

    return cases.baselines(eager)
