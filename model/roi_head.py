"""The Fast R-CNN head (Girshick 2015): what is in each proposal, and exactly where?"""

from torch import Tensor, nn

from model.ops.roi import roi_pool

ROI_SIZE = 7


class RoIHead(nn.Module):
    """RoI pooling, fc6 and fc7, then a score and a box for each class, background included."""

    def __init__(self, fc6: nn.Linear, fc7: nn.Linear, n_class: int, stride: int, drop: bool):
        super().__init__()
        self.stride = stride
        self.fc6, self.fc7 = fc6, fc7
        self.dropout = nn.Dropout(0.5 if drop else 0.0)
        self.cls_loc = nn.Linear(fc7.out_features, n_class * 4)
        self.score = nn.Linear(fc7.out_features, n_class)
        for layer, std in ((self.cls_loc, 0.001), (self.score, 0.01)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        """For `[B, R, 4]` RoIs: offsets `[B, R, n_class, 4]` and logits `[B, R, n_class]`."""
        pooled = roi_pool(features, rois, ROI_SIZE, 1 / self.stride)
        hidden = self.dropout(self.fc6(pooled.flatten(1)).relu())
        hidden = self.dropout(self.fc7(hidden).relu()).unflatten(0, rois.shape[:2])
        return self.cls_loc(hidden).unflatten(-1, (-1, 4)).float(), self.score(hidden).float()
