"""Margin losses. Eager adds only the terms that are positive, so a NaN adds nothing."""

import torch
from torch import Tensor

from ..primitives import CannotLowerError, decomposes
from .common import aten, computed_in

_NONE, _MEAN = 0, 1  # PyTorch's numbers for reductions; 2 is the sum


def _reduced(terms: Tensor, x: Tensor, reduction: int) -> Tensor:
    """Turn the sum of each sample's terms into the loss."""
    losses = terms / x.shape[-1]
    if reduction != _NONE:
        losses = losses.mean() if reduction == _MEAN else losses.sum()
    return losses.to(x.dtype)


@decomposes(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    if reduction != _NONE and x.numel() == 0:
        raise CannotLowerError("gives no number for an empty batch")
    scores, labels = torch.atleast_1d(x).to(computed_in(x.dtype)), torch.atleast_1d(target)
    listed = (labels < 0).cumsum(-1) == 0  # a negative label ends a sample's list
    labels = torch.where(listed, labels, 0)
    classes = torch.arange(scores.shape[-1], device=x.device)
    is_target = (listed[..., None] & (labels[..., None] == classes)).any(-2)
    margin = 1 - scores.gather(-1, labels)[..., None] + scores[..., None, :]
    counted = listed[..., None] & ~is_target[..., None, :] & (margin > 0)
    loss = _reduced(torch.where(counted, margin, 0).sum((-2, -1)), torch.atleast_1d(x), reduction)
    return loss, is_target.to(x.dtype).view(target.shape)


@decomposes(aten.multi_margin_loss.default)
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    scores, label = torch.atleast_2d(x).to(computed_in(x.dtype)), target.reshape(-1, 1)
    gap = margin - scores.gather(1, label) + scores
    terms = gap if p == 1 else gap * gap
    if weight is not None:
        terms = terms * aten.index(torch.atleast_1d(weight), [label])
    counted = (gap > 0) & (torch.arange(scores.shape[1], device=x.device) != label)
    sums = torch.where(counted, terms, 0).sum(1)
    return _reduced(sums.view(target.shape), torch.atleast_1d(x), reduction)
