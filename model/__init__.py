"""Faster R-CNN and SSD. docs/architecture.md maps their papers to these files."""

from model.build import build_model
from model.detector import Detector
from model.faster_rcnn import FasterRCNN, FasterRCNNVGG16
from model.roi_head import RoIHead
from model.rpn import ProposalCreator, RegionProposalNetwork
from model.ssd import SSD
from model.storage import coco_model, load_model, save_model
from model.targets import AnchorTargetCreator, ProposalTargetCreator

__all__ = [
    "SSD",
    "AnchorTargetCreator",
    "Detector",
    "FasterRCNN",
    "FasterRCNNVGG16",
    "ProposalCreator",
    "ProposalTargetCreator",
    "RegionProposalNetwork",
    "RoIHead",
    "build_model",
    "coco_model",
    "load_model",
    "save_model",
]
