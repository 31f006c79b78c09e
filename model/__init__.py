"""Faster R-CNN (Ren et al. 2015). docs/architecture.md maps the paper to these files."""

from model.faster_rcnn import FasterRCNN, FasterRCNNVGG16, build_model
from model.roi_head import RoIHead
from model.rpn import ProposalCreator, RegionProposalNetwork
from model.storage import load_model, save_model
from model.targets import AnchorTargetCreator, ProposalTargetCreator

__all__ = [
    "AnchorTargetCreator",
    "FasterRCNN",
    "FasterRCNNVGG16",
    "ProposalCreator",
    "ProposalTargetCreator",
    "RegionProposalNetwork",
    "RoIHead",
    "build_model",
    "load_model",
    "save_model",
]
