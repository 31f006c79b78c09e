"""Labelled pictures: finding them, reading them, and feeding them to a model."""

from data.dataset import BboxDataset, VOCBboxDataset
from data.transforms import Transform
from utils.labels import VOC_BBOX_LABEL_NAMES

__all__ = ["VOC_BBOX_LABEL_NAMES", "BboxDataset", "Transform", "VOCBboxDataset"]
