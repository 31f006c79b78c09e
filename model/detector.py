"""What every detector has: a backbone before it, and post-processing after it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from config import ModelConfig, Precision
from model.backbones import Backbone
from model.feature_cache import FeatureCache
from model.inference import Predictor, Sighting, run_network
from model.postprocess import select_detections
from utils.boxes import flip_bbox
from utils.preprocess import CAFFE_MEAN, CAFFE_STD, Normalize
from utils.structures import Batch, Detections, LossReport

# Final boxes are predicted as offsets in these units, which makes their targets about 1 in size.
LOC_STD = (0.1, 0.1, 0.2, 0.2)


class Candidates(NamedTuple):
    """R boxes for each picture, scored for each of the K classes other than background."""

    boxes: Tensor  # [B, R, K, 4], or [B, R, 1, 4] where the classes share one
    probs: Tensor  # [B, R, K]
    proposals: Tensor  # [B, R, 4], which they were made from; [B, 0, 4] with only one stage


class Detector(nn.Module, Predictor):
    """`losses` trains it and `detect` runs it, both on batches. `predict` takes any pictures."""

    loc_std: Tensor

    def __init__(self, backbone: Backbone, label_names: Sequence[str], config: ModelConfig):
        super().__init__()
        self.label_names, self.config = tuple(label_names), config
        self.register_buffer("loc_std", torch.tensor(LOC_STD, device="cpu"), persistent=False)
        caffe = (CAFFE_MEAN, CAFFE_STD, True)
        self.normalize = Normalize(*(caffe if config.caffe_pretrain else backbone.statistics))
        self.extractor, self.multiple = backbone.extractor, backbone.multiple
        self.feature_cache = FeatureCache(self.extractor)

    def train(self, mode: bool = True) -> Self:
        """Frozen batch norm keeps its statistics in either mode."""
        for layer in super().train(mode).modules():
            if isinstance(layer, nn.BatchNorm2d) and not any(
                parameter.requires_grad for parameter in layer.parameters()
            ):
                layer.eval()
        return self

    def losses(self, batch: Batch) -> LossReport:
        raise NotImplementedError

    def candidates(self, batch: Batch) -> Candidates:
        raise NotImplementedError

    def class_layers(self) -> dict[str, int]:
        """The layers that have rows for each class, and how many sets of such rows they have."""
        raise NotImplementedError

    def canvas(self, height: int, width: int) -> tuple[int, int]:
        """The size that the backbone needs for pictures of this size."""
        rows, columns = ((side + self.multiple - 1) // self.multiple for side in (height, width))
        return rows * self.multiple, columns * self.multiple

    def extract(self, batch: Batch) -> list[Tensor]:
        """The backbone's feature maps, the finest first."""
        return self.feature_cache(self._run_backbone, batch)

    def _run_backbone(self, batch: Batch) -> list[Tensor]:
        # Padding becomes zero, which is what a convolution sees beyond any other edge.
        height, width = batch.images.shape[2:]
        ys, xs = (torch.arange(n, device=batch.images.device) for n in (height, width))
        heights, widths = batch.sizes.T[..., None, None, None]
        padding = (ys[:, None] >= heights) | (xs >= widths)
        images = self.normalize(batch.images).masked_fill_(padding, 0)
        rows, columns = self.canvas(height, width)
        return self.extractor(F.pad(images, (0, columns - width, 0, rows - height)))

    def detect(self, batch: Batch, score_thresh: float) -> Detections:
        """Padded detections, in the pixels of the batch's resized pictures."""
        return self.detect_and_propose(batch, score_thresh)[0]

    def detect_and_propose(self, batch: Batch, score_thresh: float) -> tuple[Detections, Tensor]:
        boxes, probs, proposals = own = self.candidates(batch)
        if self.config.flip_test:
            both = zip(own, self._mirrored_candidates(batch), strict=True)
            boxes, probs, proposals = (torch.cat(pair, 1) for pair in both)
        return select_detections(boxes, probs, batch.sizes, score_thresh, self.config), proposals

    def _mirrored_candidates(self, batch: Batch) -> Candidates:
        widths = batch.sizes[:, 1, None, None, None]
        columns = torch.arange(batch.images.shape[3], device=widths.device)
        mirror = (widths.long() - 1 - columns).clamp(min=0).expand_as(batch.images)
        boxes, probs, proposals = self.candidates(
            batch._replace(images=batch.images.gather(3, mirror))
        )
        sizes = batch.sizes.T[..., None]
        return Candidates(
            flip_bbox(boxes, sizes[..., None], x_flip=True),
            probs,
            flip_bbox(proposals, sizes, x_flip=True),
        )

    def look(self, image: Tensor, score_thresh: float, precision: Precision) -> Sighting:
        return run_network(self, image, score_thresh, precision)
