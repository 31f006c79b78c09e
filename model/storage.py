"""Models to and from checkpoints."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from config import ModelConfig, TrainOptions
from model.faster_rcnn import FasterRCNN, build_model
from utils.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from utils.labels import match_names
from utils.messages import UserError, log

PER_CLASS = ("head.score.", "head.cls_loc.")


def save_model(model: FasterRCNN, path: str | Path, epoch: int = 0) -> None:
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    save_checkpoint(Checkpoint(asdict(model.config), list(model.label_names), weights, epoch), path)


def load_model(path: str | Path, device: str | torch.device = "cpu", **changes: Any) -> FasterRCNN:
    """The model that a checkpoint describes. `changes` replace fields of its ModelConfig."""
    checkpoint = load_checkpoint(path)
    try:
        config = ModelConfig(**checkpoint.config | changes)
        with torch.device("meta"):  # shapes alone: the checkpoint has the values
            model = build_model(checkpoint.label_names, config, pretrained=False)
        model.load_state_dict(checkpoint.weights, assign=True)
    except (TypeError, KeyError, RuntimeError):
        raise UserError(f"{path}: its weights do not fit the model that it describes") from None
    return model.to(device).eval()


def starting_model(
    label_names: Sequence[str], config: ModelConfig, options: TrainOptions, start: Checkpoint | None
) -> FasterRCNN:
    """A model to train, from a checkpoint if there is one, and else from ImageNet."""
    pretrained = not start and options.pretrained and (options.pretrained_path or True)
    model = build_model(label_names, config, pretrained)
    if start:
        _inherit_weights(model, start)
    return model


def _inherit_weights(model: FasterRCNN, checkpoint: Checkpoint) -> None:
    """The head keeps the rows of the classes that both know by name."""
    places = match_names(model.label_names, checkpoint.label_names)
    rows = [0, *(row + 1 for row, place in enumerate(places) if place >= 0)]
    old_rows = [0, *(place + 1 for place in places if place >= 0)]

    for name, tensor in model.state_dict().items():
        old = checkpoint.weights.get(name)
        if old is not None and name.startswith(PER_CLASS):
            by_class = tensor.view(len(places) + 1, -1)
            by_class[rows] = old.reshape(len(checkpoint.label_names) + 1, -1)[old_rows]
        elif old is not None and old.shape == tensor.shape:
            tensor.copy_(old)
        else:
            raise UserError(
                f"the checkpoint has no weights of the right shape for {name}: "
                "keep its backbone and its number of anchors, or leave out --load-path"
            )

    if new := [name for name, place in zip(model.label_names, places, strict=True) if place < 0]:
        log.info(f"Classes that the checkpoint lacks start afresh: {', '.join(new)}")
