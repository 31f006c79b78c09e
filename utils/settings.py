"""A training run's settings: the preset, under the checkpoint's, under the user's flags."""

from collections.abc import Mapping
from typing import Any

from config import ADAM_LR, CAFFE_WEIGHTS, PRESETS, ModelConfig, TrainOptions
from utils.messages import UserError, log

PROPOSALS_PER_BOX = 3


def training_settings(flags: Mapping[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
    """`inherited` is the model's configuration in the checkpoint that the run starts from."""
    data = flags.get("data")
    model = flags.get("model", TrainOptions.model if data else "demo")
    preset = PRESETS[model]
    settings = {**preset, **inherited, **flags, "model": model, "data": data or "demo"}
    if "model" in flags and "backbone" not in flags:
        settings["backbone"] = preset.get("backbone", ModelConfig.backbone)
    backbone = settings.get("backbone", ModelConfig.backbone)

    if settings.get("use_adam") and "lr" not in settings:
        settings["lr"] = ADAM_LR
    if settings.get("caffe_pretrain"):
        if backbone != "vgg16":
            raise UserError(f"--caffe-pretrain is for the vgg16 backbone, not {backbone}")
        settings["pretrained_path"] = settings.get("pretrained_path") or CAFFE_WEIGHTS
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
