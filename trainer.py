"""Training and evaluating a detector."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from config import DEFAULT_THRESHOLD, Precision, Recipe, Scoring, TrainOptions
from data.index import Index
from data.loader import epoch_batches, plain_batches, run_loader, training_transform
from data.scoring import compare_classes, scored
from data.sources import TrainingData
from data.tiles import cut_tiles, objects_in_tiles
from model.coverage import anchor_coverage, unanchored
from model.detector import Detector
from model.evaluation import find_in, mean_loss
from model.inference import Predictor
from model.ops.graphs import Replayer
from model.storage import save_model
from utils import ranks, signals
from utils.averaging import WeightAverage
from utils.dashboard.panes import Dashboard
from utils.dashboard.step import show_step
from utils.drawing import contact_sheet, draw_boxes
from utils.flags import fill
from utils.hardware import autocast, pick_dtype, pick_workers
from utils.messages import log
from utils.meters import ProgressBar, StepMeter
from utils.metrics import Evaluation, Found, Scores
from utils.optimizers import (
    in_memory_order,
    learning_rate,
    make_optimizer,
    set_learning_rate,
    skip_unless_finite,
)
from utils.preprocess import Picture, to_tensor
from utils.report.errors import losing_stages
from utils.report.evaluation import write_report
from utils.resuming import UNSCORED, Progress, random_state, set_random_state
from utils.run_folder import REPORT_FILES, TILES_FILE, Journal, read_metrics
from utils.structures import Batch, LossReport
from utils.thresholds import best_thresholds

SHEET_PICTURES = 6
LOSS_PICTURES = 100  # of the validation split, for its loss
MOST_UNMATCHED = 0.05


class _Losses(nn.Module):
    """DistributedDataParallel only follows `forward`."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model
        self.unused = nn.Parameter(model.loc_std.new_zeros(1))  # or it warns that it found none

    def forward(self, batch: Batch) -> LossReport:
        return self.model.losses(batch)


class FasterRCNNTrainer:
    """Trains any detector: `train_step` learns from a batch. Put the model on its device first."""

    def __init__(
        self, model: Detector, recipe: Recipe = Recipe(), precision: Precision = "auto"
    ) -> None:
        self.model, self.recipe, self.precision = model.train(), recipe, precision
        self.device = next(model.parameters()).device
        self.dtype = pick_dtype(precision, self.device)
        self.losses: nn.Module = _Losses(model)
        if ranks.world_size() > 1:
            # Unless it looks for unused weights, it regroups the gradients after its first step.
            # A resumed run would then add up three ranks' or more in another order.
            self.losses = DistributedDataParallel(self.losses, find_unused_parameters=True)
        self.optimizer = make_optimizer(model, recipe)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.average = WeightAverage(model, recipe.average)
        self.replayer, self.accumulating = Replayer(), False

    def train_step(self, batch: Batch, share: float = 1, update: bool = True) -> LossReport:
        """The model's losses and their sum, `total_loss`, as they were before the update.

        To accumulate, give each batch its `share` of the step, and `update` only with the last.
        A loss that is not finite changes nothing.
        """
        batch, shared = batch.to(self.device), isinstance(self.losses, DistributedDataParallel)
        if share == 1 and update and not (shared or self.accumulating):
            report = self.replayer(self.model, self._step, batch, *self._rates())
        else:
            with self.losses.no_sync() if shared and not update else nullcontext():  # type: ignore[operator]
                report = self._step(batch, share, update)
        self.accumulating = not update
        if update:
            self.average.update()
        return report

    def _rates(self) -> list[object]:
        # A recording follows a rate that is changed in place, but not one that is replaced.
        return [(g["lr"], g["weight_decay"]) for g in self.optimizer.param_groups]

    def _step(self, batch: Batch, share: float = 1, update: bool = True) -> LossReport:
        with autocast(self.device, self.dtype):
            losses, confusion = self.losses(batch)
        losses["total_loss"] = total = torch.stack(list(losses.values())).sum()

        # Zero times infinity is NaN, so a loss that is not finite shows in every rank's gradients.
        self.scaler.scale(total * (share + 0 * total.detach())).backward()
        if update:
            if not self.scaler.is_enabled():  # which makes the same check
                skip_unless_finite(self.optimizer)
            with in_memory_order(self.optimizer):
                self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return LossReport({name: loss.detach() for name, loss in losses.items()}, confusion)

    def state_dict(self) -> dict[str, Any]:
        """All that training needs besides the averaged model."""
        optimizer, scaler = self.optimizer.state_dict()["state"], self.scaler.state_dict()
        return {"optimizer": optimizer, "scaler": scaler, "average": self.average.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        self.scaler.load_state_dict(state["scaler"] or self.scaler.state_dict())
        self.average.load_state_dict(state["average"])


class TrainingRun:
    """A trainer taken through its epochs, with the logging, scoring and saving between them.

    Under torchrun every rank runs this, and only the first writes. `facts` are what must hold
    again for the run to be resumed, and `state` is what it saved when it stopped.
    """

    def __init__(
        self,
        trainer: FasterRCNNTrainer,
        data: TrainingData,
        settings: Mapping[str, Any],
        facts: Mapping[str, Any],
        folder: Path,
        dashboard: Dashboard,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        self.trainer, self.model, self.recipe = trainer, trainer.model, trainer.recipe
        self.data, self.settings, self.facts = data, settings, facts
        self.options, self.scoring = fill(TrainOptions, settings), fill(Scoring, settings)
        self.folder, self.dashboard, self.writes = folder, dashboard, ranks.rank() == 0
        self.transform = training_transform(self.model.config, self.recipe)
        self.progress, self.meter, self.saved_at = Progress(), StepMeter(), time.monotonic()
        self.journal = Journal(folder if self.writes else None, *state["journal"] if state else ())
        if state:
            self._restore(state)
        elif not self.writes:  # the ranks begin with the same weights, but sample for themselves
            torch.manual_seed(self.recipe.seed + ranks.rank())

    def fit(self) -> None:
        if self.progress.concluded and self._is_last(self.progress.epoch):
            return log.info(f"The run has already finished: see {self.folder / 'report.html'}")
        train, val = self.data.train, self.data.val and self.data.val.spread(LOSS_PICTURES)
        side, tiles = self.model.config.tile, self.folder / TILES_FILE
        train = cut_tiles(train, side, tiles)
        self.loss_pictures = val and cut_tiles(val, side, tiles).spread(LOSS_PICTURES)
        self._introduce(train)

        self.progress.concluded = False
        for name in REPORT_FILES if self.writes else ():  # those of a run that is being extended
            (self.folder / name).unlink(missing_ok=True)
        workers = pick_workers(self.options.num_workers, self.trainer.device)
        loading = run_loader(train, self.transform, self.recipe, self.trainer.device, workers)
        with self._feature_cache(len(train)), loading as self.loader:
            while not self.progress.concluded:
                with signals.postponed() as stops:
                    self._train_epoch(self.progress.epoch + 1, len(train), stops)
                self._close_epoch(self.progress.epoch + 1)

    def _is_last(self, epoch: int) -> bool:
        patience = self.options.patience
        return epoch >= self.recipe.epoch or bool(patience and self.progress.stale >= patience)

    def _train_epoch(self, epoch: int, pictures: int, stops: list[int]) -> None:
        """From wherever the run stands in it. A signal in `stops` saves the run and ends it."""
        progress, group, batches = self.progress, self.recipe.accumulate, len(self.loader)
        steps = -(-batches // group)
        done = min((progress.step - (epoch - 1) * steps) * group, batches)
        schedule = partial(learning_rate, self.recipe, total_steps=self.recipe.epoch * steps)
        remaining = enumerate(epoch_batches(self.loader, epoch - 1, done), done)
        with ProgressBar(f"epoch {epoch}/{self.recipe.epoch}", pictures, done / batches) as bar:
            for place, (batch, names) in remaining:
                lr = schedule(progress.step, processes=ranks.world_size())
                set_learning_rate(self.trainer.optimizer, lr)
                first = place // group * group
                size = min(group, batches - first)
                update = place == first + size - 1
                self.meter.add(self.trainer.train_step(batch, 1 / size, update), names)
                bar.advance(len(names), self.meter)
                if not update:
                    continue

                progress.step += 1
                last = progress.step == epoch * steps
                if last or progress.step == 1 or progress.step % self.options.plot_every == 0:
                    self._log_step(epoch, lr, batch)
                overdue = time.monotonic() - self.saved_at >= 60 * self.options.save_every
                stop, overdue = ranks.on_any(bool(stops), overdue)
                if stop or overdue or last:
                    self._save()
                if stop:
                    log.info(f"Saved step {progress.step}; go on with --resume --out={self.folder}")
                    raise signals.Stopped(*stops[:1])

    def _close_epoch(self, epoch: int) -> None:
        """last.pt moves on only at the end, so a run that is stopped in here does it again."""
        val, test, progress = self.data.val, self.data.test, self.progress
        due = epoch >= self.recipe.epoch or epoch % self.options.eval_every == 0
        with self.trainer.average.applied():
            result = self._score("val", val, epoch) if val and due else None
            if result:
                classes, floor = len(result.label_names), self.model.config.min_score
                self.model.thresholds = tuple(
                    best_thresholds(result.found, result.truth, classes, floor)
                )
                result = result._replace(saved_thresholds=_thresholds_by_name(self.model))
            if progress.is_best(result.scores.map if result else UNSCORED, epoch) and self.writes:
                save_model(self.model, self.folder / "best.pt", epoch, self.options.model)
            progress.epoch, progress.concluded = epoch, due and self._is_last(epoch)
            if test and (progress.concluded or (due and not val)):
                result = self._score("test", test, epoch)
            if progress.concluded and self.writes:
                self._conclude(result)
        self._save()

    def _save(self) -> None:
        own = {"random": random_state(self.trainer.device), "meter": self.meter.state_dict()}
        state = {"ranks": ranks.gather(own), "journal": [self.journal.size, self.journal.seconds]}
        if self.writes:
            state |= self.trainer.state_dict() | {"progress": asdict(self.progress)}
            state |= {"settings": self.settings, "facts": self.facts}  # type: ignore[dict-item]
            with self.trainer.average.applied():
                path, epoch = self.folder / "last.pt", self.progress.epoch
                save_model(self.model, path, epoch, self.options.model, state)
        self.saved_at = time.monotonic()

    def _restore(self, state: Mapping[str, Any]) -> None:
        self.trainer.load_state_dict(state)
        self.progress, own = Progress(**state["progress"]), state["ranks"][ranks.rank()]
        self.meter.load_state_dict(own["meter"])
        set_random_state(own["random"], self.trainer.device)
        for line in read_metrics(self.folder) if self.dashboard.connection else ():
            self.dashboard.record(line)

    def _feature_cache(self, pictures: int) -> AbstractContextManager[None]:
        cache, views = self.model.feature_cache, self.transform.views
        if cache.applies and not views:
            log.warning("This --augment never repeats a view, so the backbone must run every epoch")
        if not views or self.recipe.epoch == 1:
            return nullcontext()
        count = pictures * min(views, self.recipe.epoch)
        held_out = sum(len(index.head(self.scoring.test_num)) for index in self.data[1:3] if index)
        count += held_out * (1 + self.model.config.flip_test)
        return cache.kept_in(self.folder, count)

    def _introduce(self, pictures: Index) -> None:
        train, val, test, train_name, made = self.data
        hardware = f"{self.trainer.device}, {str(self.trainer.dtype).removeprefix('torch.')}"
        hardware += f", {ranks.world_size()} processes" * (ranks.world_size() > 1)
        name = f"{self.options.model} ({self.model.config.backbone})"
        amount = f"{len(train)} pictures" + f" in {len(pictures)} tiles" * (pictures is not train)
        log.info(f"Training {name} on {train_name}: {amount}, {hardware}")
        if self.progress.step:
            log.info(f"Resuming from step {self.progress.step}")
        if made and self.writes:
            splits = {"train": train, "val": val, "test": test}
            listed = {role: index.images.tolist() for role, index in splits.items() if index}
            (self.folder / "split.json").write_text(json.dumps(listed, indent=1))
            log.info("The data has no splits, so some were made; split.json lists their pictures")
        if not (val or test):
            log.warning("There is no validation or test split, so nothing will be scored")

        unmatched, advice = anchor_coverage(self.model.config, pictures.objects())
        if unmatched > MOST_UNMATCHED:
            log.warning(
                f"{unmatched:.0%} of the boxes match no anchor, and will be learnt slowly; "
                f"try {advice}"
            )

    def _log_step(self, epoch: int, lr: float, batch: Batch) -> None:
        meter, self.meter = self.meter, StepMeter()
        each = ranks.gather(meter.means())
        losses = {name: sum(own[name] for own in each) / len(each) for name in each[0]}
        self._record(epoch, **losses, lr=lr)
        if self.dashboard.connection:
            look = partial(
                self.model.look, score_thresh=DEFAULT_THRESHOLD, precision=self.trainer.precision
            )
            names = self.model.label_names
            show_step(self.dashboard, names, batch, lambda x: look(x).detections, meter.confusion)

    def _record(self, epoch: int, **values: Any) -> None:
        self.dashboard.record(self.journal.record(epoch=epoch, step=self.progress.step, **values))

    def _score(self, split: str, index: Index, epoch: int) -> Evaluation:
        result, _ = examine(self.model, index, split, self.scoring, self.trainer.precision)
        values = result.scores.as_dict()
        if split == "val" and self.loss_pictures:
            batches = plain_batches(self.loss_pictures, self.model.config, self.recipe)
            loss = mean_loss(self.model, batches, self.trainer.precision)
            values |= {"val_loss": loss} if math.isfinite(loss) else {}  # JSON has no NaN
        self._record(epoch, split=split, **values)
        also = f", loss {values['val_loss']:.3f}" if "val_loss" in values else ""
        log.info(f"epoch {epoch}: {split} mAP {result.scores.map:.4f}{also}")
        return result

    def _conclude(self, result: Evaluation | None) -> None:
        train, val, test = self.data[:3]
        if self.progress.epoch < self.recipe.epoch:
            log.info(f"Stopping early: no gain in {self.options.patience} validation(s)")
        if result:
            log.info(f"last.pt on the {result.split} split:\n{result.scores.table()}")
        pictures = map(self._draw_prediction, (test or val or train).head(SHEET_PICTURES).files())
        contact_sheet(list(pictures)).save(sheet := self.folder / "detections.jpg", quality=90)
        title = f"{self.folder.resolve().name}: {self.options.model}, last.pt"
        report = write_report(self.folder, title, result, self.settings, read_metrics(self.folder))
        log.info(
            f"Checkpoints: {self.folder / 'best.pt'} (epoch {self.progress.best_epoch}) and last.pt"
        )
        log.info(f"See the detections in {sheet}, and the errors in {report}")

    def _draw_prediction(self, picture: Picture) -> Image.Image:
        image = to_tensor(picture)
        (detections,) = self.model.predict(image, precision=self.trainer.precision)
        return draw_boxes(image, self.model.label_names, *detections)


def _thresholds_by_name(model: Predictor) -> dict[str, float]:
    return dict(zip(model.label_names, model.thresholds or (), strict=False))


def examine(
    model: Predictor,
    index: Index,
    split: str,
    scoring: Scoring,
    precision: Precision = "auto",
    whose: str = "the model",
) -> tuple[Evaluation, Found]:
    """All that a report needs, and the detections with the model's own labels."""
    index = index.head(scoring.test_num)
    compare_classes(model.label_names, index, whose)
    device = model.loc_std.device if isinstance(model, Detector) else torch.device("cpu")
    threads = pick_workers(scoring.test_num_workers, device)
    found, proposal_iou = find_in(model, index.files(), index.truth(), precision, threads)
    result = scored(found, model.label_names, index, split, scoring.metric or "voc07")
    if proposal_iou is not None:
        lacking = unanchored(model.config, objects_in_tiles(index, model.config.tile))
        result = result._replace(stages=losing_stages(lacking, proposal_iou))
    return result._replace(saved_thresholds=_thresholds_by_name(model)), found


def evaluate(
    model: Predictor, index: Index, scoring: Scoring = Scoring(), precision: Precision = "auto"
) -> Scores:
    """Score a model on a split. Their classes are matched by name."""
    return examine(model, index, "", scoring, precision)[0].scores
