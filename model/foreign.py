"""Other programs' weights, turned into our checkpoints: simple-faster-rcnn's and torchvision's."""

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights, SSD300_VGG16_Weights

from config import PRESETS, ModelConfig
from utils.checkpoint import Checkpoint
from utils.labels import VOC_BBOX_LABEL_NAMES
from utils.messages import UserError, first_line, log
from utils.preprocess import CAFFE_MEAN, CAFFE_STD, Normalize

Weights = dict[str, Tensor]

COCO_WEIGHTS = {
    "resnet50_fpn": FasterRCNN_ResNet50_FPN_Weights.COCO_V1,
    "ssd300": SSD300_VGG16_Weights.COCO_V1,
}
NORM_EPS = 1e-5  # of our ResNets' batch norm

# Patterns at the start of their names, and ours for them. The first that fits is used.
OLD_NAMES = {
    r"head\.classifier\.0": "head.top.fc6",
    r"head\.classifier\.[23]": "head.top.fc7",
}
FPN_NAMES = {
    r"backbone\.body": "extractor.network",
    r"backbone\.fpn\.inner_blocks\.(\d)(\.0)?": r"pyramid.lateral.\1",
    **{
        rf"backbone\.fpn\.layer_blocks\.{level}(\.0)?": f"pyramid.output.{4 << level}"
        for level in range(4)
    },
    r"rpn\.head\.conv(\.0\.0)?": "rpn.conv1",
    r"rpn\.head\.cls_logits": "rpn.score",
    r"rpn\.head\.bbox_pred": "rpn.loc",
    r"roi_heads\.box_head": "head.top",
    r"roi_heads\.box_predictor\.cls_score": "head.score",
    r"roi_heads\.box_predictor\.bbox_pred": "head.cls_loc",
}
SSD_NAMES = {
    r"backbone\.scale_weight": "extractor.scale",
    r"backbone\.features": "extractor.layers",
    **{rf"backbone\.extra\.0\.{i}": f"extractor.layers.{23 + i}" for i in (1, 3, 5)},
    **{rf"backbone\.extra\.0\.7\.{i}": f"extractor.layers.{30 + i}" for i in (1, 3)},
    **{rf"backbone\.extra\.{i}": f"extras.{i - 1}" for i in range(1, 5)},
    r"head\.classification_head\.module_list": "score",
    r"head\.regression_head\.module_list": "loc",
}


def convert(content: Any, path: str | Path, caffe: bool | None) -> Checkpoint | None:
    """The checkpoint for a file's content, or None if it is of no layout that is known here."""
    if not isinstance(content, Mapping):
        return None
    inner = content.get("model", content)
    if not isinstance(inner, Mapping) or not all(isinstance(t, Tensor) for t in inner.values()):
        return None
    weights = {
        re.sub(r"^(module\.|faster_rcnn\.)+", "", str(name)): t.float() for name, t in inner.items()
    }
    try:
        if "head.classifier.0.weight" in weights:
            return _simple_faster_rcnn(weights, content.get("config") or {}, path, caffe)
        if "backbone.fpn" in {name[:12] for name in weights}:
            return _torchvision_fpn(weights)
        if "backbone.scale_weight" in weights:
            return _torchvision_ssd(weights)
    except (KeyError, RuntimeError):
        pass
    return None


def fetch_coco(model: str) -> Checkpoint:
    if model not in COCO_WEIGHTS:
        raise UserError(
            f"--pretrained=coco is for --model={' or '.join(COCO_WEIGHTS)}, not {model}"
        )
    source = COCO_WEIGHTS[model]
    try:
        weights = source.get_state_dict(check_hash=True, weights_only=True, map_location="cpu")
    except Exception as error:  # of the network, or of unpickling whatever arrived
        raise UserError(
            f"cannot fetch {source.url} ({first_line(error)[:120]}). "
            "Connect and try again, or pass a copy of that file as --load-path"
        ) from None
    # Only files that were saved with ordinary batch norm count batches, and these never were.
    weights = {n: t for n, t in weights.items() if not n.endswith("num_batches_tracked")}
    if checkpoint := convert(weights, source.url, None):
        return checkpoint
    raise UserError(f"{source.url}: not torchvision's {model}")


def _simple_faster_rcnn(
    weights: Weights, recorded: Mapping[str, Any], path: str | Path, caffe: bool | None
) -> Checkpoint:
    was_caffe = recorded.get("caffe_pretrain", caffe)
    if was_caffe is None:
        raise UserError(
            f"{path}: does not record its preprocessing; pass --caffe-pretrain if it was trained "
            "from Caffe's VGG16, and --caffe-pretrain=False if from torchvision's"
        )

    use_drop = "head.classifier.3.weight" in weights
    weights = _renamed(weights, OLD_NAMES)
    _channels_last_fc6(weights, 512)
    for name in ("rpn.loc.weight", "rpn.loc.bias", "head.cls_loc.weight", "head.cls_loc.bias"):
        weights[name] = weights[name].unflatten(0, (-1, 2)).flip(1).flatten(0, 1)  # y was first
    rows = len(weights["head.score.bias"])
    settings = {"caffe_pretrain": bool(was_caffe), "use_drop": use_drop, "detections": 300 * rows}
    normalize = Normalize(CAFFE_MEAN, CAFFE_STD) if was_caffe else Normalize()
    return _checkpoint("vgg16", settings, rows, weights, normalize)


def _torchvision_fpn(weights: Weights) -> Checkpoint:
    rows = len(weights["roi_heads.box_predictor.cls_score.bias"])
    # Its COCO model runs with an epsilon of 0, which a change of scale makes up for.
    zero_eps = rows == 91 and "backbone.body.bn1.num_batches_tracked" not in weights
    weights = _renamed(weights, FPN_NAMES)
    for layer in [n.removesuffix("running_var") for n in weights if n.endswith("running_var")]:
        weights[f"{layer}num_batches_tracked"] = torch.tensor(0)
        if zero_eps:
            variance = weights[f"{layer}running_var"].double()
            factor = (1 + NORM_EPS / variance).sqrt()
            weights[f"{layer}weight"] = (weights[f"{layer}weight"] * factor).float()
    _channels_last_fc6(weights, 256)
    for name in ("rpn.score.weight", "rpn.score.bias"):  # a sigmoid is a softmax against zero
        weights[name] = torch.stack([torch.zeros_like(weights[name]), weights[name]], 1).flatten(
            0, 1
        )
    settings = {
        "min_size": 800,
        "max_size": 1333,
        "corner_anchors": True,
        "roi_pooling": "align-shifted",
    }
    return _checkpoint("resnet50_fpn", settings, rows, weights, Normalize())


def _torchvision_ssd(weights: Weights) -> Checkpoint:
    weights = _renamed(weights, SSD_NAMES)
    settings = {"box_scales": (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05)}
    normalize = Normalize((0.48235, 0.45882, 0.40784), (1 / 255,) * 3)
    return _checkpoint("ssd300", settings, len(weights["score.0.bias"]) // 4, weights, normalize)


def _renamed(weights: Weights, names: Mapping[str, str]) -> Weights:
    def ours(name: str) -> str:
        for pattern, replacement in names.items():
            if found := re.match(rf"{pattern}(?=\.|$)", name):
                return found.expand(replacement) + name[found.end() :]
        return name

    return {ours(name): tensor for name, tensor in weights.items()}


def _channels_last_fc6(weights: Weights, channels: int) -> None:
    name = "head.top.fc6.weight"
    weights[name] = weights[name].unflatten(1, (channels, -1)).transpose(1, 2).flatten(1)


def _checkpoint(
    preset: str, settings: dict[str, Any], rows: int, weights: Weights, normalize: Normalize
) -> Checkpoint:
    config = {f.name: PRESETS[preset].get(f.name, f.default) for f in fields(ModelConfig)}
    weights |= normalize.state_dict(prefix="normalize.")
    return Checkpoint(config | settings, _label_names(rows), weights, 0, preset)


def _label_names(rows: int) -> list[str]:
    """The files do not name their classes."""
    if rows == 21:
        return list(VOC_BBOX_LABEL_NAMES)
    if rows == 91:
        return list(COCO_WEIGHTS["ssd300"].meta["categories"][1:])
    log.warning(
        f"The file does not name its {rows - 1} class(es), so they are called class1 and on"
    )
    return [f"class{number}" for number in range(1, rows)]
