"""The Fast R-CNN head (Girshick 2015): what is in each proposal, and exactly where?"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from config import ModelConfig
from model.ops.roi import roi_pool
from model.ops.roi_align import MAX_LEVELS, roi_align

DEFAULT_WIDTH = 1024  # where the backbone has no layers of its own to give


class Top(NamedTuple):
    layers: nn.Module  # [N, C, size, size] to [N, width]
    width: int


class TwoLayers(nn.Module):
    """fc6 and fc7. fc6 reads a RoI by row, then column, then channel, as it lies in memory."""

    def __init__(self, fc6: nn.Linear, fc7: nn.Linear, drop: bool) -> None:
        super().__init__()
        self.fc6, self.fc7, self.dropout = fc6, fc7, nn.Dropout(0.5 if drop else 0.0)

    def forward(self, pooled: Tensor) -> Tensor:
        hidden = self.dropout(self.fc6(pooled.permute(0, 2, 3, 1).flatten(1)).relu())
        return self.dropout(self.fc7(hidden).relu())


class RoIHead(nn.Module):
    """Pooling, a few layers, then a score and a box for each class, background included."""

    def __init__(
        self,
        top: Top | None,
        channels: int,
        strides: Sequence[float],
        n_class: int,
        config: ModelConfig,
    ) -> None:
        super().__init__()
        self.stride, self.size, self.pooling = strides[0], config.roi_size, config.roi_pooling
        if top is None:
            width = config.head_width or DEFAULT_WIDTH
            fc6, fc7 = nn.Linear(channels * self.size**2, width), nn.Linear(width, width)
            top = Top(TwoLayers(fc6, fc7, config.use_drop), width)
        self.top = top.layers
        self.cls_loc = nn.Linear(top.width, 4 if config.class_agnostic else n_class * 4)
        self.score = nn.Linear(top.width, n_class)
        for layer, std in ((self.cls_loc, 0.001), (self.score, 0.01)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Sequence[Tensor], rois: Tensor) -> tuple[Tensor, Tensor]:
        """For `[B, R, 4]` RoIs: offsets `[B, R, n_class or 1, 4]` and logits `[B, R, n_class]`."""
        if self.pooling == "max":
            pooled = roi_pool(features[0], rois, self.size, 1 / self.stride)
        else:
            aligned = self.pooling == "align"
            pooled = roi_align(features[:MAX_LEVELS], rois, self.size, 1 / self.stride, aligned)
        hidden = self.top(pooled).unflatten(0, rois.shape[:2])
        return self.cls_loc(hidden).unflatten(-1, (-1, 4)).float(), self.score(hidden).float()
