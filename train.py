"""The command line: `python train.py COMMAND` in a checkout, `frcnn COMMAND` once installed.

Each command imports PyTorch itself, so that help and a mistyped flag answer at once.
"""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from config import (
    EvalOptions,
    Hardware,
    Inference,
    ModelConfig,
    PredictOptions,
    Recipe,
    Scoring,
    TrainOptions,
)
from utils.flags import command, fill, run
from utils.messages import UserError, first_line, log, show_messages
from utils.run_folder import RunFolder, check_free
from utils.settings import check_sizes, room_for_crowds, training_settings

if TYPE_CHECKING:
    from model.faster_rcnn import FasterRCNN

TRAIN_GROUPS = (TrainOptions, Scoring, Recipe, ModelConfig, Hardware)


@command(*TRAIN_GROUPS)
def train(**flags: Any) -> None:
    """Train a detector, score it, and write the run folder. Defaults are the vgg16 preset's."""
    import torch

    from data.sources import training_data
    from model.storage import starting_model
    from trainer import FasterRCNNTrainer, TrainingRun
    from utils.checkpoint import load_checkpoint
    from utils.dashboard.panes import Dashboard
    from utils.hardware import pick_device

    check_free(flags.get("out"))
    device = pick_device(fill(Hardware, flags).device)
    start = load_checkpoint(flags["load_path"]) if flags.get("load_path") else None
    settings = training_settings(flags, start.config if start else {})
    data = training_data(settings["data"])
    settings |= room_for_crowds(settings, flags, data.train.most_boxes())
    options, scoring, recipe, config, hardware = groups = [fill(g, settings) for g in TRAIN_GROUPS]

    torch.manual_seed(recipe.seed)
    model = starting_model(data.train.label_names, config, options, start).to(device)
    del start
    trainer = FasterRCNNTrainer(model, recipe, hardware.precision)

    folder = RunFolder(
        options.out, options.env, {k: v for g in groups for k, v in asdict(g).items()}
    )
    env = options.env if options.out else folder.path.name
    with Dashboard(env, options.port, folder.path / "visdom", options.visdom) as dashboard:
        TrainingRun(trainer, data, options, scoring, folder, dashboard).fit()


@command(EvalOptions, Inference, Scoring, Hardware)
def eval(**flags: Any) -> None:
    """Score a checkpoint (--load-path) or saved detections (--detections) on a split of --data."""
    from data.detections import read_detections, score_detections
    from data.sources import read_split, verify_images
    from trainer import evaluate

    options, scoring = fill(EvalOptions, flags), fill(Scoring, flags)
    if not scoring.data or bool(options.detections) == bool(flags.get("load_path")):
        raise UserError("eval needs --data, and either --load-path or --detections")

    index = read_split(scoring.data, options.split)
    if options.detections:
        found = read_detections(Path(options.detections), index, options.split)
        scores = score_detections(found, index.head(scoring.test_num), scoring.metric)
    else:
        model = _trained_model(flags)
        verify_images(index.head(scoring.test_num))
        scores = evaluate(model, index, scoring, fill(Hardware, flags).precision)
    print(json.dumps(scores._asdict()) if options.json else scores.table())


@command(PredictOptions, Inference, Hardware)
def predict(*paths: str, **flags: Any) -> None:
    """Find objects in pictures, or in folders of them. Writes detections.json and the drawings."""
    from data.detections import write_detections
    from utils.predictions import draw_predictions, list_pictures

    options, precision = fill(PredictOptions, flags), fill(Hardware, flags).precision
    pictures, model, out = list_pictures(paths), _trained_model(flags), Path(options.out)
    out.mkdir(parents=True, exist_ok=True)

    def detect(image: Any) -> Any:
        return model.predict(image, options.score_thresh, precision)[0]

    unreadable: list[str] = []
    records = draw_predictions(pictures, detect, model.label_names, out, unreadable)
    write_detections(records, out / "detections.json")
    if done := len(pictures) - len(unreadable):
        log.info(f"Wrote {out / 'detections.json'}, and {done} drawn picture(s) beside it")
    if unreadable:
        sys.exit(1)


def _trained_model(flags: dict[str, Any]) -> "FasterRCNN":
    from model.storage import load_model
    from utils.hardware import pick_device

    changes = {name: value for name, value in asdict(fill(Inference, flags)).items() if value}
    if "load_path" not in changes:
        raise UserError("name the checkpoint with --load-path")
    device = pick_device(fill(Hardware, flags).device)
    model = load_model(changes.pop("load_path"), device, **changes)
    check_sizes(changes.get("min_size"), model.config.max_size)
    return model


def main() -> None:
    # Huge pages spare PyTorch most of its page faults on a CPU. It reads this as it starts.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    show_messages()
    try:
        run({"train": train, "eval": eval, "predict": predict}, sys.argv[1:])
    except (UserError, OSError) as error:
        file = getattr(error, "filename", None)
        log.error(f"{file}: {first_line(error)}" if file else str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        log.info("Interrupted")
        sys.exit(130)


if __name__ == "__main__":
    main()
