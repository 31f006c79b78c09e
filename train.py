"""The command line: `python train.py COMMAND` in a checkout, `frcnn COMMAND` once installed.

Each command imports PyTorch itself, so that help and a mistyped flag answer at once.
"""

import io
import json
import re
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from config import (
    PRESETS,
    CheckOptions,
    ConvertOptions,
    EvalOptions,
    Hardware,
    Inference,
    ModelConfig,
    PredictOptions,
    Recipe,
    Scoring,
    TrainOptions,
)
from utils.allocator import tune_allocator
from utils.flags import command, fill, run
from utils.messages import UserError, first_line, log, show_messages
from utils.run_folder import RunFolder, check_free

if TYPE_CHECKING:
    from model.detector import Detector

OUT_OF_MEMORY = re.compile("out of memory|allocate memory|bad_alloc")
TRAIN_GROUPS: tuple[Any, ...] = (TrainOptions, Scoring, Recipe, ModelConfig, Hardware)


@command(*TRAIN_GROUPS)
def train(**flags: Any) -> None:
    """Train a detector, score it, and write the run folder. Defaults are the vgg16 preset's."""
    import torch

    from data.loader import training_transform
    from data.sources import Sources
    from model.build import check_config
    from model.storage import starting_checkpoint, starting_model
    from trainer import FasterRCNNTrainer, TrainingRun
    from utils.dashboard.panes import Dashboard
    from utils.hardware import pick_device
    from utils.settings import fit_to_data, room_for_crowds, training_settings

    check_free(flags.get("out"))
    device = pick_device(fill(Hardware, flags).device)
    start = starting_checkpoint(flags)
    inherited = start.config if start else {}
    settings = training_settings(flags, inherited, start.preset if start else None)
    check_config(fill(ModelConfig, settings))
    training_transform(fill(ModelConfig, settings), fill(Recipe, settings))  # checks --augment
    sources = Sources(flags.get("data"))
    data = sources.for_training(flags.get("test_num"))
    sources.refuse_to_write_in(flags.get("out") or "checkpoints")
    settings["metric"] = settings.get("metric") or sources.default_metric
    settings |= fit_to_data(settings, inherited | flags, len(data.train), data.train.objects())
    settings |= room_for_crowds(settings, flags, data.train.most_boxes())
    options, scoring, recipe, config, hardware = groups = [fill(g, settings) for g in TRAIN_GROUPS]

    torch.manual_seed(recipe.seed)
    model = starting_model(data.train.label_names, config, options, start).to(device)
    del start, sources
    trainer = FasterRCNNTrainer(model, recipe, hardware.precision)

    folder = RunFolder(
        options.out, options.env, {k: v for g in groups for k, v in asdict(g).items()}
    )
    env = options.env if options.out and "env" in flags else folder.path.resolve().name
    with folder, Dashboard(env, options.port, folder.path / "visdom", options.visdom) as dashboard:
        TrainingRun(trainer, data, options, scoring, folder, dashboard).fit()


@command(EvalOptions, Inference, Scoring, Hardware)
def eval(**flags: Any) -> None:
    """Score a checkpoint (--load-path) or saved detections (--detections) on a split of --data."""
    from data.detections import read_detections, write_results
    from data.scoring import compare_classes, score_detections
    from data.sources import Sources

    options, scoring = fill(EvalOptions, flags), fill(Scoring, flags)
    weights = flags.get("load_path") or flags.get("pretrained")
    if not scoring.data or bool(options.detections) == bool(weights):
        raise UserError("eval needs --data, and either --load-path or --detections")
    sources = Sources(scoring.data)
    split = sources.for_scoring(options.split, scoring.test_num, decode=not options.detections)
    index = split.pictures.head(scoring.test_num)
    if options.out:
        sources.refuse_to_write_in(options.out)

    if options.detections:
        found, names = read_detections(Path(options.detections), split)
    else:
        from trainer import detect_split

        model, precision = _trained_model(flags), fill(Hardware, flags).precision
        compare_classes(names := list(model.label_names), index, str(weights))
        found = detect_split(model, index, precision, scoring.test_num_workers)
    if options.out:
        write_results(found, names, split, Path(options.out))
    scores = score_detections(found, names, index, scoring.metric or sources.default_metric)
    print(json.dumps(scores.as_dict()) if options.json else scores.table())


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
    done = len(pictures) - len(unreadable)
    log.info(f"Wrote {out / 'detections.json'}, and {done} drawn picture(s) beside it")
    if unreadable:
        sys.exit(1)


@command(CheckOptions)
def check(**flags: Any) -> None:
    """Say what --data holds and what is wrong with it. The exit is 0 if it can be trained on."""
    from data.check import describe, draw_sheet, survey
    from data.sources import Sources

    options = fill(CheckOptions, flags)
    if not options.data:
        raise UserError("check needs --data")
    sources = Sources(options.data)
    report, pictures = survey(sources)
    if options.model:
        from model.coverage import anchor_coverage
        from utils.settings import fit_to_data

        preset, objects = PRESETS[options.model], pictures.objects()
        config = fill(ModelConfig, preset | fit_to_data(preset, {}, len(pictures), objects))
        report["unmatched_share"], _ = anchor_coverage(config, objects)

    if "out" in flags:
        sources.refuse_to_write_in(options.out)
    out = tempfile.mkdtemp(prefix="frcnn-") if sources.holds(options.out) else options.out
    if pictures:
        draw_sheet(pictures, sheet := Path(out, "contact-sheet.jpg"))
        log.info(f"See the boxes in {sheet}")
    print(json.dumps(report) if options.json else describe(report))
    if sources.problems.errors:
        sys.exit(1)


@command(ConvertOptions)
def convert(**flags: Any) -> None:
    """Write --data in another format, with its pictures, splits, class names and flags."""
    from data.convert import write_converted
    from data.sources import Sources

    options = fill(ConvertOptions, flags)
    if not (options.data and options.to and options.out):
        raise UserError("convert needs --data, --to and --out")
    write_converted(Sources(options.data), options.to, Path(options.out))


def _trained_model(flags: dict[str, Any]) -> "Detector":
    from model.storage import coco_model, load_model
    from utils.hardware import pick_device
    from utils.settings import check_sizes

    changes = {name: x for name, x in asdict(fill(Inference, flags)).items() if x is not None}
    path, coco = changes.pop("load_path", None), changes.pop("pretrained", None)
    if bool(path) == bool(coco):
        raise UserError("name the checkpoint with --load-path, or else pass --pretrained=coco")
    if path and "model" in changes:
        raise UserError("a checkpoint says which model it is; leave out --model")
    device = pick_device(fill(Hardware, flags).device)
    model = load_model(path, device, **changes) if path else coco_model(device=device, **changes)
    check_sizes(changes.get("min_size"), model.config)
    return model


def main() -> None:
    tune_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name that the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    show_messages()
    try:
        run({c.function.__name__: c for c in (train, eval, predict, check, convert)}, sys.argv[1:])
    except (UserError, OSError) as error:
        file = getattr(error, "filename", None)
        log.error(f"{file}: {first_line(error)}" if file else str(error))
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        log.error("out of memory; if a model was running, lower --batch-size or --min-size")
        sys.exit(1)
    except KeyboardInterrupt:
        log.info("Interrupted")
        sys.exit(130)


if __name__ == "__main__":
    main()
