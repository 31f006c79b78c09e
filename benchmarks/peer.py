"""torchvision's detectors, configured as ours are."""

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, ssd300_vgg16
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from config import ModelConfig


class _RoIPool(torchvision.ops.MultiScaleRoIAlign):
    """The paper's pooling, in the one class that FasterRCNN accepts."""

    def forward(self, features: dict[str, Tensor], boxes: list[Tensor], sizes: object) -> Tensor:
        # On a CPU it has no bf16 kernel; on a GPU, autocast widens both in the same way.
        boxes = [each.float() for each in boxes]
        return torchvision.ops.roi_pool(features["0"].float(), boxes, 7, 1 / 16)


def torchvision_vgg16(n_classes: int, config: ModelConfig) -> nn.Module:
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
        box_score_thresh=config.min_score,
        box_nms_thresh=config.nms_thresh,
        box_detections_per_img=config.detections,
    )
    model.rpn.min_size = config.min_proposal_size
    return model


def torchvision_resnet50_fpn(n_classes: int, config: ModelConfig) -> nn.Module:
    """As it is with pretrained weights: frozen batch norm, and three stages that train."""
    extractor = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
    for name, buffer in extractor.named_buffers():
        if name.endswith("bn3.weight"):
            buffer.fill_(0.2)  # as in ours: random weights would else overflow
    return FasterRCNN(extractor, n_classes + 1, config.min_size, config.max_size)


def torchvision_ssd300(n_classes: int, config: ModelConfig) -> nn.Module:
    model = ssd300_vgg16(weights=None, weights_backbone=None, num_classes=n_classes + 1)
    model.backbone.features[:10].requires_grad_(False)
    return model


PEERS = {
    "vgg16": torchvision_vgg16,
    "resnet50_fpn": torchvision_resnet50_fpn,
    "ssd300": torchvision_ssd300,
}


def reference_sgd(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    """As torchvision's training script makes it."""
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.SGD(trained, lr, momentum=0.9, weight_decay=5e-4)
