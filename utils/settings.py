"""A training run's settings: the preset, under the checkpoint's, under the user's flags."""

import os
from collections.abc import Mapping
from typing import Any

from config import ADAM_LR, CAFFE_WEIGHTS, PRESETS, ModelConfig, Recipe, TrainOptions
from utils.fitting import Objects, fit_epochs, fit_model
from utils.flags import dashed, fill, show_flag
from utils.messages import UserError, log

PROPOSALS_PER_BOX = 3
# The flags that only one of the detectors reads.
OWN_FLAGS = {
    "ssd": {"box_scales"},
    "faster_rcnn": {
        *("strides", "max_size", "anchor_sizes", "anchor_ratios", "corner_anchors"),
        *("border_anchors", "min_proposal_size", "train_candidates", "train_proposals"),
        *("test_proposals", "rois", "positive_rois", "roi_pooling", "roi_size", "head_width"),
        *("use_drop", "class_agnostic", "rpn_sigma"),
    },
}


def training_settings(
    flags: Mapping[str, Any], inherited: Mapping[str, Any], preset: str | None = None
) -> dict[str, Any]:
    """`inherited` and `preset` are those of the checkpoint that the run starts from."""
    data = flags.get("data")
    usual = "ssd300" if inherited.get("detector") == "ssd" else TrainOptions.model
    model = flags.get("model") or preset or (usual if data or inherited else "demo")
    if preset not in (None, model):
        raise UserError(f"the checkpoint is a {preset} model, not {model}; leave out --model")
    settings = {**PRESETS[model], **inherited, **flags, "model": model}
    for detector, own in OWN_FLAGS.items():
        if detector != fill(ModelConfig, settings).detector and (unread := own & flags.keys()):
            log.warning(f"{model} has no use for {', '.join(map(dashed, sorted(unread)))}")
    backbone = settings.get("backbone", ModelConfig.backbone)

    # The preset's rate and decay are for the preset's optimiser.
    if settings.get("use_adam", False) != PRESETS[model].get("use_adam", False):
        settings["lr"] = flags.get("lr", ADAM_LR if settings["use_adam"] else Recipe.lr)
        settings["weight_decay"] = flags.get("weight_decay", Recipe.weight_decay)
    if "schedule" not in flags and flags.keys() & {"lr_steps", "lr_decay"}:
        settings["schedule"] = "step"

    weights = flags.get("caffe_pretrain_path") or flags.get("pretrained_path")
    needs_weights = not inherited and flags.get("pretrained", True)
    if weights and not needs_weights:
        raise UserError(f"{weights} would not be used beside --load-path or --pretrained")
    if flags.get("caffe_pretrain_path"):
        settings.setdefault("caffe_pretrain", True)
    if settings.get("caffe_pretrain") and backbone != "vgg16":
        raise UserError(f"--caffe-pretrain is for the vgg16 backbone, not {backbone}")
    if settings.get("caffe_pretrain") and needs_weights:
        settings["pretrained_path"] = weights or CAFFE_WEIGHTS
        if not weights and not os.path.exists(CAFFE_WEIGHTS):
            raise UserError(f"{CAFFE_WEIGHTS}: no such file; name one with --caffe-pretrain-path")
    if not settings.get("fit") or inherited or "max_size" in flags:
        check_sizes(flags.get("min_size"), fill(ModelConfig, settings))

    if not data:
        log.info(f"No --data: training the {model} model on the built-in demo pictures")
    return settings


def check_sizes(asked_min_size: int | None, config: ModelConfig) -> None:
    if asked_min_size and asked_min_size > config.max_size and config.resize == "keep":
        limit = config.max_size
        raise UserError(f"--min-size={asked_min_size} needs a --max-size larger than {limit}")


def fit_to_data(
    settings: Mapping[str, Any], fixed: Mapping[str, Any], pictures: int, objects: Objects
) -> dict[str, Any]:
    """What `--fit` changes, of all that is not `fixed`."""
    if not settings.get("fit") or not len(objects.boxes):
        return {}
    config, changes = fill(ModelConfig, settings), {}
    if config.detector == "faster_rcnn":
        changes = fit_model(config, objects, fixed)
    if "epoch" not in fixed:
        changes["epoch"] = fit_epochs(pictures)
    if changes:
        log.info(f"Fitted to the data: {' '.join(show_flag(*item) for item in changes.items())}")
    return changes


def room_for_crowds(
    settings: Mapping[str, Any], flags: Mapping[str, Any], most_boxes: int
) -> dict[str, int]:
    """Caps that do not cut the most crowded picture short, unless the user set them."""
    proposals = PROPOSALS_PER_BOX * most_boxes
    needed = dict.fromkeys(("train_proposals", "test_proposals", "detections"), proposals)
    needed |= dict.fromkeys(("train_candidates", "test_candidates"), 4 * proposals)
    return {
        name: max(settings.get(name, getattr(ModelConfig, name)), count)
        for name, count in needed.items()
        if name not in flags
    }
