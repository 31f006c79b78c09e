"""A training run's settings: the preset, under the checkpoint's, under the user's flags."""

import os
from collections.abc import Mapping
from typing import Any

from config import ADAM_LR, CAFFE_WEIGHTS, PRESETS, ModelConfig, TrainOptions
from utils.messages import UserError, log

PROPOSALS_PER_BOX = 3


def _backbone(preset: Mapping[str, Any]) -> str:
    return preset.get("backbone", ModelConfig.backbone)


def training_settings(flags: Mapping[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
    """`inherited` is the model's configuration in the checkpoint that the run starts from."""
    data, backbone = flags.get("data"), inherited.get("backbone")
    fitting = [name for name, preset in PRESETS.items() if _backbone(preset) == backbone]
    model = flags.get("model") or next(iter(fitting), TrainOptions.model if data else "demo")
    settings = {**PRESETS[model], **inherited, **flags, "model": model}
    settings["backbone"] = backbone = flags.get("backbone") or _backbone(PRESETS[model])

    if settings.get("use_adam") and "lr" not in settings:
        settings["lr"] = ADAM_LR
    weights = flags.get("caffe_pretrain_path") or flags.get("pretrained_path")
    needs_weights = not inherited and flags.get("pretrained", True)
    if weights and not needs_weights:
        raise UserError(f"{weights} would not be used beside --load-path or --pretrained=False")
    if flags.get("caffe_pretrain_path"):
        settings.setdefault("caffe_pretrain", True)
    if settings.get("caffe_pretrain") and backbone != "vgg16":
        raise UserError(f"--caffe-pretrain is for the vgg16 backbone, not {backbone}")
    if settings.get("caffe_pretrain") and needs_weights:
        settings["pretrained_path"] = weights or CAFFE_WEIGHTS
        if not weights and not os.path.exists(CAFFE_WEIGHTS):
            raise UserError(f"{CAFFE_WEIGHTS}: no such file; name one with --caffe-pretrain-path")
    check_sizes(flags.get("min_size"), settings.get("max_size", ModelConfig.max_size))

    if not data:
        log.info(f"No --data: training a {backbone} Faster R-CNN on the built-in demo pictures")
    return settings


def check_sizes(asked_min_size: int | None, max_size: int) -> None:
    if asked_min_size and asked_min_size > max_size:
        raise UserError(f"--min-size={asked_min_size} needs a --max-size larger than {max_size}")


def room_for_crowds(
    settings: Mapping[str, Any], flags: Mapping[str, Any], most_boxes: int
) -> dict[str, int]:
    """Proposal counts that do not cut the most crowded picture short, unless the user set them."""
    return {
        name: max(settings.get(name, getattr(ModelConfig, name)), PROPOSALS_PER_BOX * most_boxes)
        for name in ("train_proposals", "test_proposals")
        if name not in flags
    }
