"""Faster R-CNN (the paper's figure 2): an extractor, an RPN and a head on shared features."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from config import ModelConfig, Precision
from model.anchors import Anchors
from model.backbones import BACKBONES, Backbone, vgg16
from model.imagenet import Pretrained
from model.inference import predict_pictures
from model.losses import cls_loss, confusion_matrix, loc_loss
from model.ops.cpu_layers import use_fast_cpu_layers
from model.postprocess import select_detections
from model.roi_head import RoIHead
from model.rpn import ProposalCreator, RegionProposalNetwork
from model.targets import AnchorTargetCreator, ProposalTargetCreator
from utils.boxes import loc2bbox, take
from utils.messages import UserError
from utils.preprocess import Normalize, Picture
from utils.structures import Batch, Detections, LossReport

PAPER = ModelConfig()
# The head predicts offsets in these units, which makes its targets about as large as 1.
LOC_STD = (0.1, 0.1, 0.2, 0.2)


class FasterRCNN(nn.Module):
    """`losses` trains it and `detect` runs it, both on batches. `predict` takes any pictures."""

    loc_std: Tensor

    def __init__(self, backbone: Backbone, label_names: Sequence[str], config: ModelConfig):
        super().__init__()
        self.label_names, self.config = tuple(label_names), config
        self.register_buffer("loc_std", torch.tensor(LOC_STD, device="cpu"), persistent=False)

        self.normalize = Normalize(caffe=config.caffe_pretrain)
        self.extractor = backbone.extractor
        anchors = Anchors(config.anchor_sizes, config.anchor_ratios, backbone.stride)
        self.rpn = RegionProposalNetwork(backbone.channels, anchors)
        n_class = len(label_names) + 1
        self.head = RoIHead(backbone.fc6, backbone.fc7, n_class, backbone.stride, config.use_drop)

        n_train, n_test = config.train_proposals, config.test_proposals
        smallest = config.min_proposal_size
        self.train_proposal_creator = ProposalCreator(max(12000, n_train), n_train, smallest)
        self.test_proposal_creator = ProposalCreator(max(6000, 4 * n_test), n_test, smallest)
        self.anchor_target_creator = AnchorTargetCreator()
        self.proposal_target_creator = ProposalTargetCreator(config.rois)

        use_fast_cpu_layers(self)
        self.to(memory_format=torch.channels_last)

    def extract(self, batch: Batch) -> Tensor:
        """The feature map that both stages read."""
        # Padding becomes zero, which is what a convolution sees beyond any other edge.
        ys, xs = (torch.arange(n, device=batch.images.device) for n in batch.images.shape[2:])
        heights, widths = batch.sizes.T[..., None, None, None]
        padding = (ys[:, None] >= heights) | (xs >= widths)
        return self.extractor(self.normalize(batch.images).masked_fill_(padding, 0))

    def losses(self, batch: Batch) -> LossReport:
        """Approximate joint training (section 3.2): no gradient flows through the proposals."""
        features = self.extract(batch)

        rpn = self.rpn(features)
        anchors = self.anchor_target_creator(rpn.anchors, batch)
        rpn_locs, rpn_scores = take(rpn.locs, anchors.indices), take(rpn.scores, anchors.indices)

        proposals = self.train_proposal_creator(rpn, batch.sizes, batch.scales)
        rois = self.proposal_target_creator(proposals, batch)
        class_locs, roi_scores = self.head(features, rois.boxes)
        # Of each RoI's boxes, only the one for its true class is trained.
        true_class = rois.labels.clamp(min=0)[..., None, None].expand(-1, -1, 1, 4)
        roi_locs, roi_targets = class_locs.gather(2, true_class)[:, :, 0], rois.locs / self.loc_std

        losses = {
            "rpn_loc_loss": loc_loss(rpn_locs, anchors.locs, anchors.labels, self.config.rpn_sigma),
            "rpn_cls_loss": cls_loss(rpn_scores, anchors.labels),
            "roi_loc_loss": loc_loss(roi_locs, roi_targets, rois.labels, self.config.roi_sigma),
            "roi_cls_loss": cls_loss(roi_scores, rois.labels),
        }
        confusion = {
            "rpn": confusion_matrix(rpn_scores, anchors.labels),
            "roi": confusion_matrix(roi_scores, rois.labels),
        }
        return LossReport(losses, confusion)

    def detect(self, batch: Batch, score_thresh: float) -> Detections:
        """Padded detections, in the pixels of the batch's resized pictures."""
        features = self.extract(batch)
        proposals = self.test_proposal_creator(self.rpn(features), batch.sizes, batch.scales)
        locs, scores = self.head(features, proposals.boxes)

        boxes = loc2bbox(proposals.boxes[:, :, None], locs[:, :, 1:] * self.loc_std)
        probs = scores.softmax(-1)[..., 1:].where(proposals.valid[..., None], 0)
        nms_thresh, limit = self.config.nms_thresh, self.config.test_proposals
        return select_detections(boxes, probs, batch.sizes, score_thresh, nms_thresh, limit)

    def predict(
        self,
        images: Picture | Iterable[Picture],
        score_thresh: float = 0.5,
        precision: Precision = "auto",
    ) -> list[Detections]:
        """Detections for each picture, in its own pixels, on the CPU. The model is left as it was.

        A picture is a path, a PIL image, an array or a tensor, of any size.
        """
        return predict_pictures(self, images, score_thresh, precision)


class FasterRCNNVGG16(FasterRCNN):
    """The paper's model."""

    def __init__(
        self, label_names: Sequence[str], config: ModelConfig = PAPER, pretrained: Pretrained = True
    ):
        if config.caffe_pretrain and pretrained is True:
            raise UserError("Caffe's weights cannot be downloaded: pass their file as `pretrained`")
        super().__init__(vgg16(pretrained), label_names, config)


def build_model(
    label_names: Sequence[str], config: ModelConfig = PAPER, pretrained: Pretrained = True
) -> FasterRCNN:
    """The model on the backbone that `config` names."""
    if config.backbone == "vgg16":
        return FasterRCNNVGG16(label_names, config, pretrained)
    return FasterRCNN(BACKBONES[config.backbone](pretrained), label_names, config)
