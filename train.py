"""The command line: `python train.py COMMAND` in a checkout, `frcnn COMMAND` once installed.

Each command imports PyTorch itself, so that help and a mistyped flag answer at once.
"""

import io
import json
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from config import (
    PRESETS,
    CheckOptions,
    CompareOptions,
    ConvertOptions,
    DashboardOptions,
    EvalOptions,
    ExportOptions,
    Hardware,
    Inference,
    ModelConfig,
    PredictOptions,
    Recipe,
    Scoring,
    TrainOptions,
)
from utils import signals
from utils.allocator import tune_allocator
from utils.flags import command, fill, run
from utils.labels import match_names
from utils.messages import UserError, first_line, is_out_of_memory, log, show_messages
from utils.run_folder import RunFolder, read_config

if TYPE_CHECKING:
    from model.inference import Predictor

INT8_CHECK_PICTURES = 100
TRAIN_GROUPS: tuple[Any, ...] = (TrainOptions, Scoring, Recipe, ModelConfig, Hardware)


@command(*TRAIN_GROUPS)
def train(**flags: Any) -> None:
    """Train a detector, score it, and write the run folder. Defaults are the vgg16 preset's."""
    from utils import ranks
    from utils.hardware import pick_device

    options = fill(TrainOptions, flags)
    with ranks.joined(pick_device(fill(Hardware, flags).device)), ExitStack() as stack:
        if not ranks.rank():
            folder = RunFolder(options.out, options.env, options.resume, ranks.job_id())
            stack.enter_context(folder)
        earlier, stopped = ranks.on_first(lambda: (folder.earlier_flags, folder.checkpoint))
        # A run that was killed before it saved starts again as it was asked to.
        flags = flags if stopped or "data" in flags else earlier | flags
        _train(
            flags, stopped, lambda settings: ranks.on_first(lambda: folder.begin(settings, flags))
        )


def _train(flags: dict[str, Any], stopped: Path | None, begin: Callable[[Any], Path]) -> None:
    import torch

    from data.loader import training_transform
    from data.sources import Sources
    from data.tiles import plan_tiles
    from model.build import check_config
    from model.storage import starting_checkpoint, starting_model
    from trainer import FasterRCNNTrainer, TrainingRun
    from utils import ranks
    from utils.checkpoint import read_stopped_run
    from utils.dashboard.panes import Dashboard
    from utils.hardware import make_deterministic, pick_device
    from utils.resuming import check_same, resumed_settings
    from utils.settings import fit_to_data, room_for_crowds, training_settings

    if stopped and not stopped.exists():
        raise UserError(f"{stopped}: every machine of the job must see this file")
    start = read_stopped_run(stopped) if stopped else starting_checkpoint(flags)
    state, inherited = (start.training, start.config) if start else (None, {})
    if state:
        settings = resumed_settings(state, flags)
    else:
        settings = training_settings(flags, inherited, start.preset if start else None)
    check_config(config := fill(ModelConfig, settings))
    training_transform(config, fill(Recipe, settings))  # checks --augment

    sources = Sources(settings.get("data"))
    data = sources.for_training(settings.get("test_num"))
    sources.refuse_to_write_in(flags.get("out") or "checkpoints")
    facts = sources.facts(data) | {"processes": ranks.world_size()}
    if settings.get("patience") and not data.val:
        raise UserError("--patience needs a validation split, and the data has none")
    if state:
        check_same(state["facts"], facts)
    else:
        seen = plan_tiles(data.train, config.tile)
        settings["metric"] = settings.get("metric") or sources.default_metric
        settings |= fit_to_data(settings, inherited | flags, len(seen), seen.objects())
        settings |= room_for_crowds(settings, flags, seen.most_boxes())
    options, _, recipe, config, hardware = groups = [fill(g, settings) for g in TRAIN_GROUPS]
    settings = {name: value for group in groups for name, value in asdict(group).items()}

    if options.deterministic:
        make_deterministic()
    torch.manual_seed(recipe.seed)
    model = starting_model(data.train.label_names, config, options, start)
    trainer = FasterRCNNTrainer(model.to(pick_device(hardware.device)), recipe, hardware.precision)
    del start, sources

    path = begin(settings)
    if (config.tile or trainer.model.feature_cache.applies) and not read_config(path):
        raise UserError(f"{path}: every machine of the job must see this folder")
    env = options.env if options.out and options.env != TrainOptions.env else path.resolve().name
    shown = options.visdom and not ranks.rank()
    with Dashboard(env, options.port, path / "visdom", shown) as dashboard:
        training = TrainingRun(trainer, data, settings, facts, path, dashboard, state)
        del state  # it may hold a second copy of the weights
        training.fit()


@command(EvalOptions, Inference, Scoring, Hardware)
def eval(**flags: Any) -> None:
    """Score a checkpoint (--load-path) or saved detections (--detections) on a split of --data."""
    from data.detections import read_detections, write_results
    from data.scoring import scored
    from data.sources import Sources

    options, scoring = fill(EvalOptions, flags), fill(Scoring, flags)
    weights = flags.get("load_path") or flags.get("pretrained")
    if not scoring.data or bool(options.detections) == bool(weights):
        raise UserError("eval needs --data, and either --load-path or --detections")
    if options.out and read_config(Path(options.out)):
        raise UserError(f"--out={options.out} holds a training run's report; name another folder")
    sources = Sources(scoring.data)
    split = sources.for_scoring(options.split, scoring.test_num, decode=not options.detections)
    index, metric = split.pictures.head(scoring.test_num), scoring.metric or sources.default_metric
    settings = {"data": scoring.data, "source": weights or options.detections}
    if options.out:
        sources.refuse_to_write_in(options.out)

    if options.detections:
        found, names = read_detections(Path(options.detections), split)
        result = scored(found, names, index, split.name, metric)
    else:
        from trainer import examine
        from utils import ranks
        from utils.hardware import pick_device

        hardware = fill(Hardware, flags)
        with ranks.joined(pick_device(hardware.device)):
            model, scoring = _trained_model(flags), replace(scoring, metric=metric)
            result, found = examine(
                model, index, split.name, scoring, hardware.precision, str(weights)
            )
            if ranks.rank():
                return
        names, settings = list(model.label_names), settings | asdict(model.config)
    if options.out:
        from utils.report.evaluation import write_report

        given = Path(options.detections or "").resolve()
        out = Path(options.out).resolve()
        if not (options.detections and out in (given, given.parent)):  # never over the input
            write_results(found, names, split, Path(options.out))
        report = write_report(Path(options.out), str(settings["source"]), result, settings)
        log.info(f"See the errors in {report}")
    print(json.dumps(result.scores.as_dict()) if options.json else result.scores.table())


@command(PredictOptions, Inference, Hardware)
def predict(*paths: str, **flags: Any) -> None:
    """Find objects in pictures, videos, or folders of them. Writes detections.json and drawings."""
    from data.detections import write_entries
    from utils.predictions import draw_predictions, list_inputs

    options, precision = fill(PredictOptions, flags), fill(Hardware, flags).precision
    inputs, model, out = list_inputs(paths), _trained_model(flags), Path(options.out)
    out.mkdir(parents=True, exist_ok=True)

    def detect(image: Any) -> Any:
        return model.predict(image, options.score_thresh, precision)[0]

    unreadable: list[str] = []
    entries = draw_predictions(inputs, detect, model.label_names, out, unreadable)
    write_entries(entries, out / "detections.json")
    done = len(inputs) - len(unreadable)
    log.info(f"Wrote {out / 'detections.json'}, and {done} drawing(s) beside it")
    if unreadable:
        sys.exit(1)


@command(ExportOptions, Inference)
def export(**flags: Any) -> None:
    """Write one ONNX file: a uint8 picture of any size in, and boxes, labels and scores out."""
    from data.sources import Sources
    from model.detector import Detector
    from model.onnx.export import export_onnx
    from model.onnx.runtime import load_onnx
    from trainer import evaluate

    options = fill(ExportOptions, flags)
    if not is_onnx(options.out) or Path(options.out).is_dir():
        raise UserError(f"--out={options.out} must name a file that ends in .onnx")
    if options.int8 != bool(options.data):
        raise UserError("--int8 and --data go together: the data's pictures calibrate it")
    model = _trained_model(flags | {"device": "cpu"})
    if not isinstance(model, Detector):
        raise UserError("export needs a checkpoint, not an ONNX file")
    if not options.data:
        export_onnx(model, options.out, options.score_thresh)
        return

    sources = Sources(options.data)
    data = sources.for_training()
    export_onnx(model, options.out, options.score_thresh, data.train.files())
    held_out = (data.val or data.test or data.train).spread(INT8_CHECK_PICTURES)
    if max(match_names(held_out.label_names, model.label_names)) >= 0:
        scoring = fill(Scoring, {"metric": sources.default_metric})
        before, after = (
            evaluate(m, held_out, scoring, "fp32").map for m in (model, load_onnx(options.out))
        )
        say = log.warning if after < before - 0.01 else log.info
        say(f"On {len(held_out)} pictures, the mAP is {after:.4f} in int8 and {before:.4f} in fp32")


@command(CompareOptions)
def compare(*runs: str, **flags: Any) -> None:
    """Compare two folders of train or eval --out: settings, curves, and whether the mAPs differ."""
    from utils.report.comparison import compare_runs, describe, write_comparison

    options = fill(CompareOptions, flags)
    if len(runs) != 2:
        raise UserError("compare takes two run folders")
    comparison = compare_runs([Path(folder) for folder in runs])
    write_comparison(comparison, Path(options.out))
    print(json.dumps(comparison) if options.json else describe(comparison))
    log.info(f"See the curves in {options.out}")


@command(DashboardOptions)
def dashboard(*runs: str, **flags: Any) -> None:
    """Show finished runs in visdom."""
    from utils.dashboard.replay import replay

    if not runs:
        raise UserError("name at least one run folder")
    replay([Path(folder) for folder in runs], fill(DashboardOptions, flags).port)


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


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def _trained_model(flags: dict[str, Any]) -> "Predictor":
    from model.storage import coco_model, load_model
    from utils.hardware import pick_device
    from utils.settings import check_sizes

    changes = {name: x for name, x in asdict(fill(Inference, flags)).items() if x is not None}
    path, coco = changes.pop("load_path", None), changes.pop("pretrained", None)
    if bool(path) == bool(coco):
        raise UserError("name the checkpoint with --load-path, or else pass --pretrained=coco")
    if path and "model" in changes:
        raise UserError("a checkpoint says which model it is; leave out --model")
    if path and is_onnx(path):
        from model.onnx.runtime import load_onnx

        return load_onnx(path, **changes)
    device = pick_device(fill(Hardware, flags).device)
    model = load_model(path, device, **changes) if path else coco_model(device=device, **changes)
    check_sizes(changes.get("min_size"), model.config)
    return model


def main() -> None:
    tune_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name that the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    show_messages()
    commands = (train, eval, predict, export, compare, dashboard, check, convert)
    try:
        with signals.raising():
            run({each.function.__name__: each for each in commands}, sys.argv[1:])
    except (UserError, OSError) as error:
        file = getattr(error, "filename", None)
        log.error(f"{file}: {first_line(error)}" if file else str(error))
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        operation, lacking, _ = str(error).partition(" does not have a deterministic")
        if lacking:
            log.error(f"--deterministic cannot train this model here: PyTorch's {operation} varies")
            sys.exit(1)
        if not is_out_of_memory(error):
            raise
        log.error(
            "out of memory; if a model was running, lower --batch-size (--accumulate makes up for "
            "it), --min-size, --max-size or --num-workers"
        )
        sys.exit(1)
    except KeyboardInterrupt as stop:
        log.info("Interrupted")
        sys.exit(128 + getattr(stop, "number", signal.SIGINT))


if __name__ == "__main__":
    main()
