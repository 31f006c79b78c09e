"""Models to and from checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from config import ModelConfig, TrainOptions
from model.build import build_model
from model.detector import Detector
from model.foreign import convert, fetch_coco
from utils.checkpoint import Checkpoint, own_checkpoint, read_weights_file, save_checkpoint
from utils.labels import match_names
from utils.messages import UserError, log


def save_model(
    model: Detector,
    path: str | Path,
    epoch: int = 0,
    preset: str | None = None,
    training: dict[str, Any] | None = None,
) -> None:
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    config, names = asdict(model.config), list(model.label_names)
    thresholds = list(model.thresholds) if model.thresholds else None
    save_checkpoint(Checkpoint(config, names, weights, epoch, preset, thresholds, training), path)


def load_checkpoint(path: str | Path, caffe_pretrain: bool | None = None) -> Checkpoint:
    """Ours, or another program's. `caffe_pretrain` is for a file that does not record it."""
    content = read_weights_file(path)
    checkpoint = own_checkpoint(content, path) or convert(content, path, caffe_pretrain)
    if checkpoint is None:
        raise UserError(
            f"{path}: not a checkpoint of frcnn, simple-faster-rcnn, or torchvision's "
            "fasterrcnn_resnet50_fpn or ssd300_vgg16; or else a damaged one"
        )
    return _with_preprocessing(checkpoint, path, caffe_pretrain)


def _coco_checkpoint(model: str, caffe_pretrain: bool | None) -> Checkpoint:
    return _with_preprocessing(fetch_coco(model), "--pretrained=coco", caffe_pretrain)


def _with_preprocessing(checkpoint: Checkpoint, source: object, caffe: bool | None) -> Checkpoint:
    if caffe not in (None, checkpoint.config.get("caffe_pretrain")):
        raise UserError(f"{source}: has other preprocessing; leave out --caffe-pretrain")
    return checkpoint


def load_model(path: str | Path, device: str | torch.device = "cpu", **changes: Any) -> Detector:
    """The model that a checkpoint describes. `changes` replace fields of its ModelConfig."""
    return _restore(load_checkpoint(path, changes.get("caffe_pretrain")), path, device, changes)


def coco_model(
    model: str = "resnet50_fpn", device: str | torch.device = "cpu", **changes: Any
) -> Detector:
    """torchvision's detector of COCO's classes: `resnet50_fpn` or `ssd300`."""
    return _restore(_coco_checkpoint(model, changes.get("caffe_pretrain")), model, device, changes)


def _restore(
    checkpoint: Checkpoint, source: str | Path, device: str | torch.device, changes: dict[str, Any]
) -> Detector:
    try:
        config = ModelConfig(**checkpoint.config | changes)
        with torch.device("meta"):  # shapes alone: the checkpoint has the values
            model = build_model(checkpoint.label_names, config, pretrained=False)
        model.load_state_dict(checkpoint.weights, assign=True)
    except (TypeError, KeyError, RuntimeError):
        raise UserError(f"{source}: its weights do not fit the model that it describes") from None
    if any(buffer.is_meta for buffer in model.buffers()):  # some backbones compute tables
        model = build_model(checkpoint.label_names, config, pretrained=False)
        model.load_state_dict(checkpoint.weights)
    model.thresholds = tuple(checkpoint.thresholds or ()) or None
    return model.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def starting_checkpoint(flags: Mapping[str, Any]) -> Checkpoint | None:
    """What `train`'s flags ask to start from."""
    path, coco = flags.get("load_path"), flags.get("pretrained") == "coco"
    if path and coco:
        raise UserError("start from --load-path or from --pretrained=coco, not from both")
    if coco:
        return _coco_checkpoint(flags.get("model", "resnet50_fpn"), flags.get("caffe_pretrain"))
    return load_checkpoint(path, flags.get("caffe_pretrain")) if path else None


def starting_model(
    label_names: Sequence[str], config: ModelConfig, options: TrainOptions, start: Checkpoint | None
) -> Detector:
    """A model to train, from a checkpoint if there is one, and else from ImageNet."""
    pretrained = not start and bool(options.pretrained) and (options.pretrained_path or True)
    model = build_model(label_names, config, pretrained)
    if start:
        _inherit_weights(model, start)
    if start and start.training and start.thresholds:  # a resumed run
        model.thresholds = tuple(start.thresholds)
    return model


def _inherit_weights(model: Detector, checkpoint: Checkpoint) -> None:
    """The head keeps the rows of the classes that both know by name."""
    places = match_names(model.label_names, checkpoint.label_names)
    rows = [0, *(row + 1 for row, place in enumerate(places) if place >= 0)]
    old_rows = [0, *(place + 1 for place in places if place >= 0)]
    n_class, n_old = len(places) + 1, len(checkpoint.label_names) + 1

    class_layers = model.class_layers()
    for name, tensor in model.state_dict().items():
        old = checkpoint.weights.get(name, torch.empty(0))
        sets = class_layers.get(name.rpartition(".")[0])
        if sets and old.shape == (len(tensor) // n_class * n_old, *tensor.shape[1:]):
            by_class = tensor.unflatten(0, (sets, n_class, -1))
            by_class[:, rows] = old.unflatten(0, (sets, n_old, -1))[:, old_rows]
        elif not sets and old.shape == tensor.shape:
            tensor.copy_(old)
        else:
            raise UserError(
                f"the checkpoint has no weights of the right shape for {name}: keep its backbone, "
                "its layers' sizes and its number of anchors, or start without it"
            )

    kept = [name for name, place in zip(model.label_names, places, strict=True) if place >= 0]
    if kept and tuple(checkpoint.label_names) != model.label_names:
        log.info(f"Classes that keep the checkpoint's weights: {', '.join(kept)}")
    if new := [name for name in model.label_names if name not in kept]:
        log.info(f"Classes that the checkpoint lacks start afresh: {', '.join(new)}")
