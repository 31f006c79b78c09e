"""How soon `fast` reaches the best mAP of torchvision's fine-tuning recipe.

That is FasterRCNN with its defaults on a ResNet-18 FPN: three stages that train, short side 320,
batch 2, flip, SGD at 0.005 with 100 warm-up steps, 5 epochs, and a tenth of the rate in the last.
Both are scored after each epoch, and neither's scoring is counted.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import timm
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import train
from benchmarks.peer import reference_sgd
from benchmarks.timing import describe
from data import BboxDataset
from data.scoring import score_detections
from data.sources import Sources
from utils.boxes import flip_bbox
from utils.metrics import Found
from utils.preprocess import to_tensor
from utils.run_folder import read_metrics

EPOCHS, LR, WARMUP_STEPS = 5, 0.005, 100

Curve = Iterator[tuple[float, float]]  # seconds of training so far, and the test mAP


def theirs(data: str, epochs: int) -> Curve:
    torch.manual_seed(0)
    splits = Sources(data).for_training()
    assert splits.test, "the data needs a test split"
    examples, names = BboxDataset(splits.train), splits.train.label_names
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=3)
    weights = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).state_dict()
    backbone.body.load_state_dict(weights)
    model = FasterRCNN(backbone, len(names) + 1, min_size=320)
    optimizer, seconds, steps = reference_sgd(model, LR), 0.0, 0

    for epoch in range(epochs):
        start = time.perf_counter()
        for pair in torch.randperm(len(examples)).split(2):
            images, truth = [], []
            for image, boxes, labels in map(examples.get_example, pair.tolist()):
                flip = bool(torch.rand(()) < 0.5)
                images.append((image.flip(2) if flip else image).contiguous() / 255)
                truth.append(
                    {"boxes": flip_bbox(boxes, image.shape[1:], flip), "labels": labels + 1}
                )
            steps += 1
            drop = 0.1 if epoch >= 0.8 * EPOCHS else 1
            optimizer.param_groups[0]["lr"] = LR * min(steps / WARMUP_STEPS, 1) * drop
            optimizer.zero_grad()
            torch.stack(list(model.train()(images, truth).values())).sum().backward()
            optimizer.step()
        seconds += time.perf_counter() - start

        with torch.inference_mode():
            each = [model.eval()([to_tensor(f).contiguous() / 255])[0] for f in splits.test.files()]
        labels, boxes, scores = (
            torch.cat([d[k] for d in each]) for k in ("labels", "boxes", "scores")
        )
        pictures = np.repeat(np.arange(len(each)), [len(d["scores"]) for d in each])
        found = Found(pictures, labels.numpy() - 1, boxes.numpy(), scores.numpy())
        yield seconds, score_detections(found, names, splits.test, "voc07").map


def ours(data: str) -> Curve:
    with tempfile.TemporaryDirectory() as out:
        train.train(model="fast", data=data, out=out, visdom=False, device="cpu", metric="voc07")
        lines = read_metrics(Path(out))
    scoring = 0.0
    for before, line in itertools.pairwise(lines):
        if "map" in line:
            scoring += line["seconds"] - before["seconds"]
        if line.get("split") == "test":
            yield line["seconds"] - scoring, line["map"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="with trainval and test splits, as BCCD has")
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="stop torchvision's run early")
    options = parser.parse_args()

    print(describe(torch.device("cpu")))
    curves: dict[str, list[tuple[float, float]]] = {"frcnn": [], "torchvision": []}
    for name, curve in zip(
        curves, (ours(options.data), theirs(options.data, options.epochs)), strict=True
    ):
        for seconds, score in curve:
            curves[name].append((seconds, score))
            print(f"{name:<12}{seconds:7.0f} s  mAP {score:.4f}", flush=True)
    their_seconds, best = max(curves["torchvision"], key=lambda point: point[1])
    reached = [seconds for seconds, score in curves["frcnn"] if score >= best]
    print(
        f"{best:.4f} is "
        + (f"reached {their_seconds / reached[0]:.1f}x as soon" if reached else "not reached")
    )


if __name__ == "__main__":
    main()
