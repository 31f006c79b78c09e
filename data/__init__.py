"""Labelled pictures: finding them, reading them, and feeding them to a model."""

from typing import TYPE_CHECKING, Any

from utils.labels import VOC_BBOX_LABEL_NAMES

if TYPE_CHECKING:
    from data.dataset import BboxDataset, VOCBboxDataset
    from data.transforms import Transform

__all__ = ["VOC_BBOX_LABEL_NAMES", "BboxDataset", "Transform", "VOCBboxDataset"]


def __getattr__(name: str) -> Any:
    """These need PyTorch, which `check` and `convert` should not have to wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from data.dataset import BboxDataset, VOCBboxDataset
    from data.transforms import Transform

    return {kind.__name__: kind for kind in (BboxDataset, VOCBboxDataset, Transform)}[name]
