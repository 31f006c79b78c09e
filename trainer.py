"""Training and evaluating a detector."""

import json
import sys
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from config import Precision, Recipe, Scoring, TrainOptions
from data.index import Index
from data.loader import training_loader, training_transform
from data.scoring import compare_classes, score_detections
from data.sources import TrainingData
from model.coverage import anchor_coverage
from model.detector import Detector
from model.ops.graphs import Replayer
from model.storage import save_model
from utils.averaging import WeightAverage
from utils.dashboard.panes import Dashboard
from utils.drawing import contact_sheet, draw_boxes
from utils.hardware import autocast, pick_dtype, pick_workers
from utils.messages import log
from utils.meters import StepMeter
from utils.metrics import Found, Scores
from utils.optimizers import learning_rate, make_optimizer, set_learning_rate
from utils.prefetch import prefetch
from utils.preprocess import Picture, to_tensor
from utils.run_folder import RunFolder
from utils.structures import BACKGROUND, Batch, LossReport

PROGRESS_SECONDS = 0.5  # reading the losses waits for the GPU, so the bar does so only this often
SHEET_PICTURES = 6
MOST_UNMATCHED = 0.05
UNSCORED = -1.0  # below any mAP


class FasterRCNNTrainer:
    """Trains any detector: `train_step` learns from a batch. Put the model on its device first."""

    def __init__(
        self, model: Detector, recipe: Recipe = Recipe(), precision: Precision = "auto"
    ) -> None:
        self.model, self.recipe, self.precision = model.train(), recipe, precision
        self.device = next(model.parameters()).device
        self.dtype = pick_dtype(precision, self.device)
        self.optimizer = make_optimizer(model, recipe)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.average = WeightAverage(model, recipe.average)
        self.replayer = Replayer()

    def train_step(self, batch: Batch) -> LossReport:
        """The model's losses and their sum, `total_loss`, as they were before the update."""
        report = self.replayer(self.model, self._step, batch.to(self.device), *self._rates())
        self.average.update()
        return report

    def _rates(self) -> list[object]:
        # A recording follows a rate that is changed in place, but not one that is replaced.
        return [(g["lr"], g["weight_decay"]) for g in self.optimizer.param_groups]

    def _step(self, batch: Batch) -> LossReport:
        with autocast(self.device, self.dtype):
            losses, confusion = self.model.losses(batch)
        losses["total_loss"] = torch.stack(list(losses.values())).sum()

        self.scaler.scale(losses["total_loss"]).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return LossReport({name: loss.detach() for name, loss in losses.items()}, confusion)


class TrainingRun:
    """A trainer taken through its epochs, with the logging, scoring and saving between them."""

    def __init__(
        self,
        trainer: FasterRCNNTrainer,
        data: TrainingData,
        options: TrainOptions,
        scoring: Scoring,
        folder: RunFolder,
        dashboard: Dashboard,
    ) -> None:
        self.trainer, self.model, self.recipe = trainer, trainer.model, trainer.recipe
        self.data, self.options, self.scoring = data, options, scoring
        self.folder, self.dashboard = folder, dashboard
        workers = pick_workers(options.num_workers, trainer.device)
        self.transform = training_transform(self.model.config, self.recipe)
        self.loader = training_loader(
            data.train, self.transform, self.recipe, trainer.device, workers
        )
        self.step, self.best_map, self.best_epoch = 0, UNSCORED, 0

    def fit(self) -> None:
        train, val, test = self.data[:3]
        self._introduce()
        with self._feature_cache():
            for epoch in range(1, self.recipe.epoch + 1):
                self._train_epoch(epoch)
                with self.trainer.average.applied():
                    scores = self._save_and_score(epoch)
            with self.trainer.average.applied():
                sheet = self._save_sheet(test or val or train)

        if scores:
            log.info(f"last.pt on the {'test' if test else 'validation'} split:\n{scores.table()}")
        best = f"{self.folder.path / 'best.pt'} (epoch {self.best_epoch})"
        log.info(f"Checkpoints: {best} and last.pt")
        log.info(f"See the detections in {sheet}")

    def _feature_cache(self) -> AbstractContextManager[None]:
        cache, views = self.model.feature_cache, self.transform.views
        if cache.applies and not views:
            log.warning("This --augment never repeats a view, so the backbone must run every epoch")
        if not views or self.recipe.epoch == 1:
            return nullcontext()
        count = len(self.data.train) * min(views, self.recipe.epoch)
        count += sum(len(index.head(self.scoring.test_num)) for index in self.data[1:3] if index)
        return cache.kept_in(self.folder.path, count)

    def _save_and_score(self, epoch: int) -> Scores | None:
        val, test, last = self.data.val, self.data.test, epoch == self.recipe.epoch
        due = last or epoch % self.options.eval_every == 0
        save_model(self.model, self.folder.path / "last.pt", epoch, self.options.model)
        scores = self._score("val", val, epoch) if val and due else None
        # Only validation may choose. Until it has, the best is the latest.
        val_map = scores.map if scores else UNSCORED
        if val_map >= self.best_map:
            self.best_map, self.best_epoch = val_map, epoch
            save_model(self.model, self.folder.path / "best.pt", epoch, self.options.model)
        if test and (last or (due and not val)):
            scores = self._score("test", test, epoch)
        return scores

    def _introduce(self) -> None:
        train, val, test, train_name, made = self.data
        hardware = f"{self.trainer.device}, {str(self.trainer.dtype).removeprefix('torch.')}"
        name = f"{self.options.model} ({self.model.config.backbone})"
        log.info(f"Training {name} on {train_name}: {len(train)} pictures, {hardware}")
        if made:
            splits = {"train": train, "val": val, "test": test}
            listed = {role: index.images.tolist() for role, index in splits.items() if index}
            (self.folder.path / "split.json").write_text(json.dumps(listed, indent=1))
            log.info("The data has no splits, so some were made; split.json lists their pictures")
        if not (val or test):
            log.warning("There is no validation or test split, so nothing will be scored")

        unmatched, advice = anchor_coverage(self.model.config, train.objects())
        if unmatched > MOST_UNMATCHED:
            log.warning(
                f"{unmatched:.0%} of the boxes match no anchor, and will be learnt slowly; "
                f"try {advice}"
            )

    def _train_epoch(self, epoch: int) -> None:
        total_steps = self.recipe.epoch * len(self.loader)
        meter, shown = StepMeter(), 0.0
        title = f"epoch {epoch}/{self.recipe.epoch}"
        layout = "{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}"
        count, pause = len(self.data.train), 0.5 if sys.stderr.isatty() else 10
        with tqdm(
            desc=title, total=count, unit=" images", bar_format=layout, mininterval=pause
        ) as bar:
            for batch in self.loader:
                lr = learning_rate(self.recipe, self.step, total_steps)
                set_learning_rate(self.trainer.optimizer, lr)
                meter.add(self.trainer.train_step(batch))
                self.step += 1

                if time.monotonic() - shown > PROGRESS_SECONDS:
                    shown = time.monotonic()
                    bar.set_postfix_str(_brief(meter.means()), refresh=False)
                bar.update(len(batch.images))
                due = self.step % self.options.plot_every == 0
                if due or self.step in (1, epoch * len(self.loader)):
                    self._report(meter, epoch, lr, batch)
                    meter = StepMeter()

    def _report(self, meter: StepMeter, epoch: int, lr: float, batch: Batch) -> None:
        values = {**meter.means(), "lr": lr}
        self.folder.record(epoch=epoch, step=self.step, **values)
        if not self.dashboard.connection:
            return

        names = self.model.label_names
        height, width = batch.sizes[0].int().tolist()
        image, real = batch.images[0, :, :height, :width], batch.labels[0] > BACKGROUND
        truth = draw_boxes(image, names, batch.boxes[0, real], batch.labels[0, real] - 1)
        self.dashboard.picture("ground truth", truth)
        self.dashboard.picture("prediction", self._draw_prediction(image))
        for name, value in values.items():
            self.dashboard.plot(name, self.step, value)
        self.dashboard.text("classes", names)
        for stage, counts in meter.confusion.items():
            classes = names if len(counts) == len(names) + 1 else ["object"]
            self.dashboard.confusion(
                f"{stage} confusion", counts.cpu().numpy(), ["(background)", *classes]
            )

    def _score(self, split: str, index: Index, epoch: int) -> Scores:
        scores = evaluate(self.model, index, self.scoring, self.trainer.precision)
        self.folder.record(epoch=epoch, step=self.step, split=split, **scores.as_dict())
        self.dashboard.plot(f"{split} mAP", epoch, scores.map, xlabel="epoch")
        log.info(f"epoch {epoch}: {split} mAP {scores.map:.4f}")
        return scores

    def _draw_prediction(self, picture: Picture) -> Image.Image:
        image = to_tensor(picture)
        (detections,) = self.model.predict(image, precision=self.trainer.precision)
        return draw_boxes(image, self.model.label_names, *detections)

    def _save_sheet(self, index: Index) -> Path:
        path = self.folder.path / "detections.jpg"
        pictures = [self._draw_prediction(image) for image in index.head(SHEET_PICTURES).files()]
        contact_sheet(pictures).save(path, quality=90)
        return path


def _brief(losses: dict[str, float]) -> str:
    """The total first, as a narrow terminal cuts off the end."""
    parts = sorted(losses.items(), key=lambda item: item[0] != "total_loss")
    return " ".join(f"{name.removesuffix('_loss')} {value:.3f}" for name, value in parts)


def detect_split(
    model: Detector, index: Index, precision: Precision = "auto", threads: int | None = None
) -> Found:
    """Labels are places in the model's `label_names`."""
    threads = pick_workers(threads, next(model.parameters()).device)
    images: Iterable[Picture] = prefetch(to_tensor, index.files(), threads)
    images = tqdm(images, "scoring", len(index), leave=False, unit=" images", mininterval=0.5)
    results = model.predict(images, model.config.min_score, precision)

    pictures = np.repeat(np.arange(len(index)), [len(result.scores) for result in results])
    boxes, labels, scores = (torch.cat(column).numpy() for column in zip(*results, strict=True))
    return Found(pictures, labels, boxes, scores)


def evaluate(
    model: Detector, index: Index, scoring: Scoring = Scoring(), precision: Precision = "auto"
) -> Scores:
    """Score a model on a split. Their classes are matched by name."""
    index = index.head(scoring.test_num)
    compare_classes(model.label_names, index, "the model")
    found = detect_split(model, index, precision, scoring.test_num_workers)
    return score_detections(found, model.label_names, index, scoring.metric or "voc07")
