"""For each operator that can treat rows separately, the dimension in which its results hold them.

A rule is asked about one tensor argument that has the rows in one of its dimensions. It answers
None if the operator may combine positions along that dimension, or treat them differently.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...support import trees
from ..listed.calls import TensorOperand


@dataclass(frozen=True)
class RowUse:
    """A tensor with rows in dimension `dim`, given to an operator as its argument `name`."""

    arguments: dict[str, Any]
    name: str
    tensor: TensorOperand
    dim: int
    result_rank: int  # of the first result

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def rank(self) -> int:
        return self.tensor.rank

    def dims(self, name: str) -> set[int]:
        """An argument that lists dimensions of the tensor. An empty list stands for all of them."""
        given = [dim for dim in trees.leaves(self.arguments.get(name)) if dim is not None]
        return {int(dim) % self.rank for dim in given} or {*range(self.rank)}

    def kept_if(self, condition: object) -> int | None:
        return self.dim if condition else None


# One dimension for all results, or one for each.
type RowRule = Callable[[RowUse], int | tuple[int, ...] | None]


def _broadcast(use: RowUse) -> int:
    return use.dim + use.result_rank - use.rank


def _reduction(use: RowUse) -> int | None:
    if use.dim in (reduced := use.dims("dim")):
        return None
    return use.dim if use.arguments.get("keepdim") else use.dim - sum(d < use.dim for d in reduced)


def _along(use: RowUse) -> int | None:
    return use.kept_if(use.dim not in use.dims("dims" if "dims" in use.arguments else "dim"))


def _stack(use: RowUse) -> int:
    return use.dim + (use.dim >= int(use["dim"]) % use.result_rank)


def _before_last(count: int, use: RowUse) -> int | None:
    """For an operator that works on the last `count` dimensions of its first argument."""
    return use.kept_if(use.name in ("self", "input") and use.dim < use.rank - count)


def _convolution(use: RowUse) -> int | None:
    return _before_last(use["weight"].rank - 1, use)


def _batch_norm(use: RowUse) -> tuple[int, ...] | None:
    """Instance norm is batch norm in training mode, with the rows among the channels."""
    if not use["training"] or use.arguments.get("running_mean") is not None:
        return None
    return (1, 0, 0) if use.dim == (1 if use.name == "input" else 0) else None


def _product(left: str, right: str, use: RowUse) -> int | None:
    """For the matrix product of two arguments, to which a third may be added."""
    if use.name not in (left, right):
        return _broadcast(use)
    summed = use.rank - 1 if use.name == left else max(use.rank - 2, 0)
    if use.dim == summed:
        return None
    if use[right if use.name == left else left].rank == 1:
        return use.dim - (use.dim > summed)
    return _broadcast(use)


def _einsum(use: RowUse) -> int | None:
    given, arrow, result = use["equation"].replace(" ", "").partition("->")
    position = next(i for i, tensor in enumerate(use["tensors"]) if tensor is use.tensor)
    label = _labels(given.split(",")[position], use.rank)[use.dim]
    labels = _labels(result, use.result_rank)
    return labels.index(label) if arrow and label in labels else None


def _labels(term: str, rank: int) -> list[str | int]:
    """A label for each dimension. Those of an ellipsis are numbered from its end."""
    before, ellipsis, after = term.partition("...")
    return [*before, *range(len(before + after) - rank if ellipsis else 0, 0), *after]


def _attention(use: RowUse) -> int | None:
    return _broadcast(use) if use.dim < use.rank - (3 if use["enable_gqa"] else 2) else None


def _recurrent(use: RowUse) -> tuple[int, ...] | None:
    batch = 0 if use["batch_first"] else 1
    separate = use.rank == 3 and (use.name, use.dim) in (("input", batch), ("hx", 1))
    return (batch, 1, 1) if separate else None


def _lookup(use: RowUse, dim: int, index: TensorOperand) -> int | None:
    """For an operator that puts the dimensions of `index` in place of a table's dimension `dim`."""
    if use.tensor is index:
        return dim + use.dim
    return None if use.dim == dim else use.dim + (index.rank - 1) * (use.dim > dim)


def _index(use: RowUse) -> int | None:
    indices = [(dim, index) for dim, index in enumerate(use["indices"]) if index is not None]
    return _lookup(use, *indices[0]) if len(indices) == 1 else None


def _index_select(use: RowUse) -> int | None:
    if use["self"].rank == 0 or use["index"].rank == 0:
        return None
    return _lookup(use, int(use["dim"]) % use["self"].rank, use["index"])


def _gather_or_scatter(use: RowUse) -> int | None:
    """These do not broadcast: row r of the index uses row r of a larger tensor."""
    tensors = (item for item in use.arguments.values() if isinstance(item, TensorOperand))
    alike = len({tensor.sizes[use.dim : use.dim + 1] for tensor in tensors}) == 1
    return _along(use) if alike else None


def _repeat(use: RowUse) -> int | None:
    return _broadcast(use) if use["repeats"][_broadcast(use)] == 1 else None


def _spatial(*patterns: str) -> dict[str, RowRule]:
    return {
        pattern.format(count): functools.partial(_before_last, count)
        for pattern in patterns
        for count in (1, 2, 3)
    }


def _each(rule: RowRule, names: str) -> dict[str, RowRule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, RowRule] = {
    # Elementwise operators that lack PyTorch's tag.
    **_each(_broadcast, "hardswish leaky_relu log_sigmoid_forward _prelu_kernel floor_divide"),
    **_each(_broadcast, "masked_fill rsub"),
    **_each(_reduction, "sum nansum mean prod all any count_nonzero logsumexp median kthvalue"),
    **_each(_reduction, "max min amax amin aminmax argmax argmin"),
    **_each(_reduction, "var std var_mean std_mean norm linalg_vector_norm"),
    **_each(_along, "_softmax _safe_softmax _log_softmax glu sort topk cat flip roll"),
    **_each(_along, "cumsum cumprod cummax cummin logcumsumexp"),
    **_each(_gather_or_scatter, "gather scatter scatter_add scatter_reduce"),
    **_each(_recurrent, "lstm gru"),
    **_each(_batch_norm, "native_batch_norm _native_batch_norm_legit"),
    **_spatial("avg_pool{}d", "max_pool{}d_with_indices"),
    **_spatial("_adaptive_avg_pool{}d", "adaptive_max_pool{}d"),
    **_spatial("reflection_pad{}d", "replication_pad{}d"),
    **_spatial("upsample_nearest{}d", "_upsample_nearest_exact{}d"),
    **_each(functools.partial(_before_last, 1), "linear upsample_linear1d"),
    **_each(functools.partial(_before_last, 2), "tril triu upsample_bilinear2d upsample_bicubic2d"),
    **_each(functools.partial(_before_last, 3), "upsample_trilinear3d im2col"),
    **_each(functools.partial(_before_last, 3), "pixel_shuffle pixel_unshuffle"),
    **_each(
        lambda use: _before_last(len(use["normalized_shape"]), use),
        "native_layer_norm _fused_rms_norm",
    ),
    "constant_pad_nd": lambda use: _before_last(len(use["pad"]) // 2, use),
    "native_group_norm": lambda use: _before_last(use.rank - 1, use),
    "_native_batch_norm_legit_no_training": lambda use: _before_last(use.rank - 1, use),
    "convolution": _convolution,
    "matmul": functools.partial(_product, "self", "other"),
    **_each(functools.partial(_product, "self", "mat2"), "mm bmm"),
    "mv": functools.partial(_product, "self", "vec"),
    "addmm": functools.partial(_product, "mat1", "mat2"),
    "addmv": functools.partial(_product, "mat", "vec"),
    "baddbmm": functools.partial(_product, "batch1", "batch2"),
    "einsum": _einsum,
    "scaled_dot_product_attention": _attention,
    "embedding": lambda use: use.kept_if(use.name == "indices"),
    "index": _index,
    "index_select": _index_select,
    "stack": _stack,
    "repeat": _repeat,
}
# Arguments that only state a shape, so they may depend on the number of rows.
SHAPE_ARGUMENTS = {"native_group_norm": "N", "repeat": "repeats"}


def rule_for(operator: Any) -> RowRule | None:
    if operator.namespace != "aten":
        return None
    is_elementwise = torch.Tag.pointwise in operator.tags
    return _broadcast if is_elementwise else _RULES.get(operator.overloadpacket.__name__)
