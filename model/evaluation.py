"""Running a detector over a split. Under torchrun, each rank takes its own share of it."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from config import Precision
from model.detector import Detector
from model.inference import Predictor, evaluating
from utils import ranks
from utils.boxes import bbox_iou
from utils.hardware import autocast, pick_dtype
from utils.images import ImageFile
from utils.metrics import Found, Truth
from utils.prefetch import prefetch
from utils.preprocess import to_tensor
from utils.structures import Batch

BOXES_AT_ONCE = 256


class Findings(NamedTuple):
    found: Found  # labels are places in the model's `label_names`
    proposal_iou: np.ndarray | None  # [M], each true box's best overlap, if there are proposals


def find_in(
    model: Predictor, files: Sequence[ImageFile], truth: Truth, precision: Precision, threads: int
) -> Findings:
    own = range(ranks.rank(), len(files), ranks.world_size())
    images = prefetch(to_tensor, (files[picture] for picture in own), threads)
    bar = tqdm(images, "scoring", len(own), leave=False, unit=" images", disable=ranks.rank() > 0)
    rows, overlaps = {}, np.full(len(truth.boxes), -1.0)
    for picture, image in zip(own, bar, strict=True):
        (boxes, labels, scores), proposals = model.search(image, model.config.min_score, precision)
        rows[picture] = np.full(len(labels), picture), labels.numpy(), boxes.numpy(), scores.numpy()
        objects = slice(*np.searchsorted(truth.pictures, [picture, picture + 1]))
        if len(proposals):
            parts = torch.from_numpy(truth.boxes[objects]).split(BOXES_AT_ONCE)
            overlaps[objects] = torch.cat([bbox_iou(part, proposals).amax(1) for part in parts])

    shares = ranks.gather((rows, overlaps))
    rows = {picture: row for share, _ in shares for picture, row in share.items()}
    columns = zip(*(rows[picture] for picture in range(len(files))), strict=True)
    overlaps = np.max([share for _, share in shares], 0)
    return Findings(
        Found(*map(np.concatenate, columns)), overlaps if (overlaps >= 0).any() else None
    )


def mean_loss(model: Detector, batches: Iterable[tuple[int, Batch]], precision: Precision) -> float:
    """The total loss. Each batch comes with a seed, so its anchors are drawn alike every time."""
    device, totals = model.loc_std.device, []
    devices = [device] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(devices),
        evaluating(model),
        autocast(device, pick_dtype(precision, device)),
    ):
        for seed, batch in batches:
            torch.default_generator.manual_seed(seed)
            if devices:
                torch.cuda.default_generators[device.index].manual_seed(seed)
            totals.append(
                sum(loss.item() for loss in model.losses(batch.to(device)).losses.values())
            )
    return statistics.fmean(total for share in ranks.gather(totals) for total in share)
