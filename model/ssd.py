"""SSD (Liu et al. 2016): classes and boxes straight from default boxes on several maps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from config import ModelConfig
from model.anchors import Anchors, extent_of, per_anchor
from model.backbones import Backbone
from model.detector import Candidates, Detector
from model.fpn import FeaturePyramid
from model.losses import box_errors, class_errors, confusion_matrix
from model.matching import match
from model.ops.layers import use_fast_layers
from model.targets import target_locs
from utils.boxes import loc2bbox
from utils.structures import BACKGROUND, IGNORE, Batch, LossReport

FIRST_STRIDES = (8, 16)
MATCH_IOU = 0.5
NEGATIVES_PER_POSITIVE = 3
BACKGROUND_ODDS = 3  # at the start: as among the boxes that the loss counts


class SSD(Detector):
    """The backbone gives the first two maps, at strides 8 and 16, and extra layers the others."""

    def __init__(self, backbone: Backbone, label_names: Sequence[str], config: ModelConfig):
        super().__init__(backbone, label_names, config)
        self.pyramid: nn.Module = nn.Identity()
        channels, strides = list(backbone.channels), list(backbone.strides)
        if config.pyramid_width:
            self.pyramid = pyramid = FeaturePyramid(backbone, config)
            channels, strides = [config.pyramid_width] * 2, list(pyramid.strides)

        self.extras = nn.ModuleList()
        for stride, halves in extra_maps(config, strides[-1]):
            width = 256 if self.extras else 512
            self.extras.append(_extra_layers(channels[-1], width, halves))
            channels.append(width)
            strides.append(stride)

        self.anchors = default_boxes(config, strides)
        heads = list(zip(channels, self.anchors.per_cell, strict=True))
        n_class = len(label_names) + 1
        self.loc = nn.ModuleList(nn.Conv2d(c, boxes * 4, 3, padding=1) for c, boxes in heads)
        self.score = nn.ModuleList(
            nn.Conv2d(c, boxes * n_class, 3, padding=1) for c, boxes in heads
        )
        self._initialise(n_class)
        use_fast_layers(self)

    @torch.no_grad()
    def _initialise(self, n_class: int) -> None:
        """Each default box starts as it is, and as background, which nearly all of them are."""
        for layer in self.extras.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.get_parameter("bias"))
        for layer in (*self.loc, *self.score):
            layer.get_parameter("weight").normal_(std=0.001)
            layer.get_parameter("bias").zero_()
        for layer in self.score:
            layer.get_parameter("bias")[::n_class] = math.log(BACKGROUND_ODDS * (n_class - 1))

    def canvas(self, height: int, width: int) -> tuple[int, int]:
        return super().canvas(self.config.min_size, self.config.min_size)

    def multibox(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Default boxes `[N, 4]`, their offsets `[B, N, 4]` and their logits `[B, N, n_class]`."""
        maps = list(self.pyramid(self.extract(batch)))
        for layers in self.extras:
            maps.append(layers(maps[-1]))
        locs = [layer(x) for layer, x in zip(self.loc, maps, strict=True)]
        scores = [layer(x) for layer, x in zip(self.score, maps, strict=True)]
        anchors = torch.cat(self.anchors([x.shape[2:] for x in maps]))
        return anchors, per_anchor(locs, 4), per_anchor(scores, len(self.label_names) + 1)

    def losses(self, batch: Batch) -> LossReport:
        """Equations 1 to 3, each term divided by the number of positives."""
        anchors, locs, scores = self.multibox(batch)
        anchors = anchors.expand_as(locs)
        labels, best_box = match(
            anchors,
            torch.ones_like(anchors[..., 0], dtype=torch.bool),
            batch.boxes,
            batch.labels,
            pos_iou=MATCH_IOU,
            neg_iou=MATCH_IOU,
            claim_best=True,
        )
        targets = target_locs(anchors, labels, best_box, batch.boxes)

        errors = class_errors(scores, labels, self.config.label_smoothing)
        positive, negative = labels > BACKGROUND, hard_negatives(errors.detach(), labels)
        terms = {
            "pos_cls_loss": errors.where(positive, 0),
            "neg_cls_loss": errors.where(negative, 0),
            "loc_loss": box_errors(locs, targets, labels, self.loc_std, self.config),
        }
        count = positive.sum().clamp(min=1)
        confusion = confusion_matrix(scores, labels.where(positive | negative, IGNORE))
        return LossReport({n: term.sum() / count for n, term in terms.items()}, {"ssd": confusion})

    def candidates(self, batch: Batch) -> Candidates:
        anchors, locs, scores = self.multibox(batch)
        boxes = loc2bbox(anchors, locs * self.loc_std)
        return Candidates(boxes[:, :, None], scores.softmax(-1)[..., 1:], boxes[:, :0])

    def class_layers(self) -> dict[str, int]:
        return {f"score.{level}": boxes for level, boxes in enumerate(self.anchors.per_cell)}


def hard_negatives(errors: Tensor, labels: Tensor) -> Tensor:
    """Each picture's worst background boxes. A picture with no objects still teaches a few."""
    background = labels == BACKGROUND
    rank = errors.where(background, -1).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    positives = (labels > BACKGROUND).sum(1, keepdim=True).clamp(min=1)
    return background & (rank < NEGATIVES_PER_POSITIVE * positives)


def extra_maps(config: ModelConfig, stride: float) -> list[tuple[float, bool]]:
    """The step of each map after the one at `stride`, and whether its layer halves the map.

    SSD300's last two take a cell off each edge instead, and their boxes spread over the picture.
    """
    cells, maps = math.ceil(config.min_size / stride), []
    count = len(config.box_scales) - 3
    for level in range(count):
        halves = count > 4 or level < 2 or cells < 3
        cells = math.ceil(cells / 2) if halves else cells - 2
        stride = min(2 * stride, config.min_size) if halves else config.min_size / cells
        maps.append((stride, halves))
    return maps


def _extra_layers(inputs: int, outputs: int, halves: bool) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs // 2, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs // 2, outputs, 3, stride=1 + halves, padding=int(halves)),
        nn.ReLU(inplace=True),
    )


def default_boxes(config: ModelConfig, steps: Sequence[float]) -> Anchors:
    """Section 2.2: two squares, ratios of 2, and of 3 except on the first and last two maps."""
    side, extents = config.min_size, []
    for level in range(len(steps)):
        size, next_size = (scale * side for scale in config.box_scales[level : level + 2])
        ratios = (1 / 2, 2, 1 / 3, 3) if 0 < level < len(steps) - 2 else (1 / 2, 2)
        squares = [extent_of(size, 1), extent_of(math.sqrt(size * next_size), 1)]
        shapes = squares + [extent_of(size, ratio) for ratio in ratios]
        extents.append([(min(width, side), min(height, side)) for width, height in shapes])
    return Anchors(extents, steps)
