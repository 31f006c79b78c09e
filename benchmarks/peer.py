"""torchvision's FasterRCNN, configured as our VGG16 model is."""

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from config import ModelConfig


class _RoIPool(torchvision.ops.MultiScaleRoIAlign):
    """The paper's pooling, in the one class that FasterRCNN accepts."""

    def forward(self, features: dict[str, Tensor], boxes: list[Tensor], sizes: object) -> Tensor:
        return torchvision.ops.roi_pool(features["0"], boxes, 7, 1 / 16)


def torchvision_vgg16(n_classes: int, config: ModelConfig, score_thresh: float) -> nn.Module:
    extractor = torchvision.models.vgg16().features[:-1]
    extractor[:10].requires_grad_(False)
    extractor.out_channels = 512
    model = FasterRCNN(
        extractor,
        min_size=config.min_size,
        max_size=config.max_size,
        size_divisible=1,  # its default of 32 would give it a larger picture than ours
        rpn_anchor_generator=AnchorGenerator((config.anchor_sizes,), (config.anchor_ratios,)),
        rpn_pre_nms_top_n_train=12000,
        rpn_post_nms_top_n_train=config.train_proposals,
        rpn_pre_nms_top_n_test=6000,
        rpn_post_nms_top_n_test=config.test_proposals,
        box_roi_pool=_RoIPool(["0"], 7, 0),
        box_head=TwoMLPHead(512 * 7 * 7, 4096),
        box_predictor=FastRCNNPredictor(4096, n_classes + 1),
        box_batch_size_per_image=config.rois,
        box_score_thresh=score_thresh,
        box_nms_thresh=config.nms_thresh,
        box_detections_per_img=config.test_proposals,
    )
    model.rpn.min_size = config.min_proposal_size
    return model


def reference_sgd(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    """As torchvision's training script makes it."""
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.SGD(trained, lr, momentum=0.9, weight_decay=5e-4)
