"""The two terms of the paper's equation 1. Both stages use them, averaged over their samples."""

import torch
from torch import Tensor
from torch.nn import functional as F

from utils.structures import BACKGROUND, IGNORE


def _per_sample(total: Tensor, labels: Tensor) -> Tensor:
    return total / (labels != IGNORE).sum().clamp(min=1)


def cls_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """Cross entropy of logits `[B, S, n_class]` against labels `[B, S]`."""
    total = F.cross_entropy(
        scores.flatten(0, 1), labels.flatten(), ignore_index=IGNORE, reduction="sum"
    )
    return _per_sample(total, labels)


def loc_loss(locs: Tensor, target_locs: Tensor, labels: Tensor, sigma: float) -> Tensor:
    """Smooth L1 on the positives' offsets `[B, S, 4]`: quadratic below 1 / sigma^2, then linear."""
    errors = F.smooth_l1_loss(locs, target_locs, beta=1 / sigma**2, reduction="none")
    return _per_sample(errors.where(labels[..., None] > BACKGROUND, 0).sum(), labels)


def confusion_matrix(scores: Tensor, labels: Tensor) -> Tensor:
    """Counts of [true label, predicted label] over the samples."""
    n_class = scores.shape[-1]
    cells = (labels.clamp(min=0) * n_class + scores.argmax(-1)).flatten()
    counts = torch.zeros(n_class**2, dtype=torch.int64, device=labels.device)
    return counts.scatter_add_(0, cells, (labels != IGNORE).flatten().long()).view(n_class, -1)
