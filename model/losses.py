"""The two terms of the paper's equation 1, which both detectors use.

Scores are logits `[B, S, n_class]`, offsets are `[B, S, 4]`, and labels and errors are `[B, S]`.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from config import ModelConfig
from utils.boxes import generalized_iou, loc2bbox
from utils.structures import BACKGROUND, IGNORE

GIOU_WEIGHT = 5  # brings it to about the size of smooth L1


def class_errors(scores: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    """Cross entropy, and zero for what is ignored."""
    flat = (scores.flatten(0, 1), labels.flatten())
    errors = F.cross_entropy(
        *flat, ignore_index=IGNORE, reduction="none", label_smoothing=smoothing
    )
    return errors.view_as(labels)


def smooth_l1(locs: Tensor, targets: Tensor, std: Tensor | float, sigma: float) -> Tensor:
    """Quadratic below 1 / sigma^2, then linear. `locs` are in units of `std`; `targets` are not."""
    return F.smooth_l1_loss(locs, targets / std, beta=1 / sigma**2, reduction="none").sum(-1)


def giou(locs: Tensor, targets: Tensor, std: Tensor | float, sigma: float) -> Tensor:
    # Moving and stretching both boxes leaves it as it is, so any source box will do.
    unit = F.pad(torch.ones_like(targets[..., 2:]), (2, 0))
    return GIOU_WEIGHT * (1 - generalized_iou(loc2bbox(unit, locs * std), loc2bbox(unit, targets)))


# By the name that --box-loss gives.
BOX_LOSSES: dict[str, Callable[..., Tensor]] = {"smooth_l1": smooth_l1, "giou": giou}


def box_errors(
    locs: Tensor, targets: Tensor, labels: Tensor, std: Tensor, config: ModelConfig
) -> Tensor:
    """The final boxes' weighted loss, and zero for all but the positives."""
    errors = BOX_LOSSES[config.box_loss](locs, targets, std, config.roi_sigma)
    return config.alpha * errors.where(labels > BACKGROUND, 0)


def per_sample(errors: Tensor, labels: Tensor) -> Tensor:
    return errors.sum() / (labels != IGNORE).sum().clamp(min=1)


def cls_loss(scores: Tensor, labels: Tensor) -> Tensor:
    return per_sample(class_errors(scores, labels), labels)


def loc_loss(locs: Tensor, targets: Tensor, labels: Tensor, sigma: float) -> Tensor:
    return per_sample(smooth_l1(locs, targets, 1, sigma).where(labels > BACKGROUND, 0), labels)


def confusion_matrix(scores: Tensor, labels: Tensor) -> Tensor:
    """Counts of [true label, predicted label] over the samples."""
    n_class = scores.shape[-1]
    cells = (labels.clamp(min=0) * n_class + scores.argmax(-1)).flatten()
    counts = torch.zeros(n_class**2, dtype=torch.int64, device=labels.device)
    return counts.scatter_add_(0, cells, (labels != IGNORE).flatten().long()).view(n_class, -1)
