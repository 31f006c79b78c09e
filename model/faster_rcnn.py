"""Faster R-CNN (the paper's figure 2): an extractor, an RPN and a head on shared features."""

from collections.abc import Sequence

from torch import Tensor, nn

from config import ModelConfig
from model.anchors import pyramid_anchors
from model.backbones import Backbone, nominal_stride, vgg16
from model.detector import Candidates, Detector
from model.fpn import FeaturePyramid
from model.imagenet import Pretrained
from model.losses import box_errors, class_errors, cls_loss, confusion_matrix, loc_loss, per_sample
from model.ops.layers import use_fast_layers
from model.roi_head import RoIHead
from model.rpn import ProposalCreator, RegionProposalNetwork
from model.targets import AnchorTargetCreator, ProposalTargetCreator
from utils.boxes import loc2bbox, take
from utils.messages import UserError
from utils.structures import Batch, LossReport


class FasterRCNN(Detector):
    """The paper's model reads one feature map. With a pyramid, it reads several in the same way."""

    def __init__(self, backbone: Backbone, label_names: Sequence[str], config: ModelConfig):
        super().__init__(backbone, label_names, config)
        self.pyramid: nn.Module = nn.Identity()
        channels, strides = backbone.channels[-1], backbone.strides
        if config.pyramid_width:
            self.pyramid = pyramid = FeaturePyramid(backbone, config)
            channels, strides = config.pyramid_width, pyramid.strides
        elif (own := nominal_stride(strides[-1])) != config.strides[0]:
            raise UserError(
                f"{config.backbone}'s map has stride {own}; others need a --pyramid-width"
            )

        self.rpn = RegionProposalNetwork(channels, pyramid_anchors(config, strides))
        self.head = RoIHead(backbone.top, channels, strides, len(label_names) + 1, config)

        self.train_proposal_creator = ProposalCreator(
            config.train_candidates, config.train_proposals, config.min_proposal_size
        )
        self.test_proposal_creator = ProposalCreator(
            config.test_candidates, config.test_proposals, config.min_proposal_size
        )
        self.anchor_target_creator = AnchorTargetCreator(border_anchors=config.border_anchors)
        self.proposal_target_creator = ProposalTargetCreator(
            config.rois, pos_ratio=config.positive_rois
        )
        use_fast_layers(self)

    def losses(self, batch: Batch) -> LossReport:
        """Approximate joint training (section 3.2): no gradient flows through the proposals."""
        features = self.pyramid(self.extract(batch))

        rpn = self.rpn(features)
        anchors = self.anchor_target_creator(rpn.anchors, batch)
        rpn_locs, rpn_scores = take(rpn.locs, anchors.indices), take(rpn.scores, anchors.indices)

        proposals = self.train_proposal_creator(rpn, batch.sizes, batch.scales)
        rois = self.proposal_target_creator(proposals, batch)
        class_locs, roi_scores = self.head(features, rois.boxes)
        roi_locs = _of_true_class(class_locs, rois.labels)
        roi_loc = box_errors(roi_locs, rois.locs, rois.labels, self.loc_std, self.config)
        roi_cls = class_errors(roi_scores, rois.labels, self.config.label_smoothing)

        losses = {
            "rpn_loc_loss": loc_loss(rpn_locs, anchors.locs, anchors.labels, self.config.rpn_sigma),
            "rpn_cls_loss": cls_loss(rpn_scores, anchors.labels),
            "roi_loc_loss": per_sample(roi_loc, rois.labels),
            "roi_cls_loss": per_sample(roi_cls, rois.labels),
        }
        confusion = {
            "rpn": confusion_matrix(rpn_scores, anchors.labels),
            "roi": confusion_matrix(roi_scores, rois.labels),
        }
        return LossReport(losses, confusion)

    def candidates(self, batch: Batch) -> Candidates:
        features = self.pyramid(self.extract(batch))
        proposals = self.test_proposal_creator(self.rpn(features), batch.sizes, batch.scales)
        locs, scores = self.head(features, proposals.boxes)

        locs = locs if self.config.class_agnostic else locs[:, :, 1:]
        boxes = loc2bbox(proposals.boxes[:, :, None], locs * self.loc_std)
        probs = scores.softmax(-1)[..., 1:].where(proposals.valid[..., None], 0)
        return Candidates(boxes, probs, proposals.boxes)

    def class_layers(self) -> dict[str, int]:
        return {"head.score": 1} | ({} if self.config.class_agnostic else {"head.cls_loc": 1})


def _of_true_class(class_locs: Tensor, labels: Tensor) -> Tensor:
    """Of each RoI's boxes, only the one for its true class is trained."""
    column = labels.clamp(0, class_locs.shape[2] - 1)
    return class_locs.gather(2, column[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]


class FasterRCNNVGG16(FasterRCNN):
    """The paper's model."""

    def __init__(
        self,
        label_names: Sequence[str],
        config: ModelConfig = ModelConfig(),
        pretrained: Pretrained = True,
    ):
        super().__init__(vgg16(config, pretrained), label_names, config)
