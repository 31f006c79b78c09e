"""Indexing generated data sets of growing size, and scoring detections beside a plain loop."""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from data.annotations import Annotation, Box
from data.formats import WRITERS
from data.sources import Sources
from utils.metrics import Found, Truth, average_precision, voc_scores

CLASSES = [f"class{number}" for number in range(20)]
BOXES = 7


def random_boxes(count: int, rng: np.random.Generator) -> np.ndarray:
    corner = rng.uniform(0, 30, (count, 2))
    return np.hstack([corner, corner + rng.uniform(4, 18, (count, 2))]).round(2)


def generate(target: str, count: int, out: Path) -> None:
    rng, picture = np.random.default_rng(0), str(out.with_suffix(".jpg"))
    Image.new("RGB", (64, 48)).save(picture)
    pictures = {}
    for number in range(count):
        labels, corners = rng.integers(20, size=BOXES), random_boxes(BOXES, rng).tolist()
        boxes = [
            Box(CLASSES[k], *box)._replace(area=99) for k, box in zip(labels, corners, strict=True)
        ]
        pictures[f"{number:012}.jpg"] = Annotation("", picture, (48, 64), boxes, id=number)
    out.mkdir()
    WRITERS[target]({"train": pictures}, {name: i for i, name in enumerate(CLASSES, 1)}, out)


def index(folder: Path) -> str:
    start = time.perf_counter()
    boxes = len(Sources(str(folder)).for_scoring("train").pictures.boxes)
    seconds = time.perf_counter() - start
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return f"{boxes:>7} boxes {seconds:6.1f} s {int(peak) * 1024 / 1e9:6.2f} GB"


def plain_loop(found: list[Found], truth: list[Truth]) -> float:
    """Picture by picture and class by class, as evaluators are usually written."""
    scores: dict[int, list[float]] = defaultdict(list)
    right: dict[int, list[bool]] = defaultdict(list)
    for detections, objects in zip(found, truth, strict=True):
        for label in np.unique(np.concatenate([detections.labels, objects.labels])):
            mine = np.flatnonzero(detections.labels == label)
            mine = mine[np.argsort(-detections.scores[mine])]
            scores[label].extend(detections.scores[mine])
            a, b = detections.boxes[mine, None], objects.boxes[objects.labels == label]
            if not len(mine) or not len(b):
                right[label].extend([False] * len(mine))
                continue
            shared = (np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])).clip(0)
            areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[:, 2:] - b[:, :2]).prod(-1)
            iou, taken = shared.prod(-1) / (areas - shared.prod(-1)), set()
            for best, overlap in zip(iou.argmax(1), iou.max(1), strict=True):
                right[label].append(overlap >= 0.5 and best not in taken)
                taken |= {best} if overlap >= 0.5 else set()

    counts = np.bincount(np.concatenate([objects.labels for objects in truth])).tolist()
    ranked = {k: np.array(right[k])[np.argsort(-np.array(scores[k]))] for k in scores}
    return float(np.mean([average_precision(ranked[k], counts[k], "voc07") for k in ranked]))


def time_scoring(pictures: int = 5000, each: int = 100) -> None:
    rng, no = np.random.default_rng(0), np.zeros(BOXES, bool)
    truth, found = [], []
    for i in range(pictures):
        labels, boxes = rng.integers(20, size=BOXES), random_boxes(BOXES, rng)
        truth.append(Truth(np.full(BOXES, i), labels, boxes, no, no))
        near = rng.integers(BOXES, size=each)
        guesses = np.where(rng.random(each) < 0.3, labels[near], rng.integers(20, size=each))
        jittered = boxes[near] + rng.uniform(-1.9, 1.9, (each, 4))
        found.append(Found(np.full(each, i), guesses, jittered, rng.random(each)))

    flat_found = Found(*map(np.concatenate, zip(*found, strict=True)))
    flat_truth = Truth(*map(np.concatenate, zip(*truth, strict=True)))
    contenders = {
        "frcnn": lambda: voc_scores(flat_found, flat_truth, CLASSES, "voc07").map,
        "plain loop": lambda: plain_loop(found, truth),
    }
    print(f"scoring {pictures} pictures x {each} detections")
    for name, work in [*contenders.items()] * 3:
        start = time.perf_counter()
        print(f"  {name:<12} mAP {work():.6f} {time.perf_counter() - start:7.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="*", default=list(WRITERS), choices=list(WRITERS))
    parser.add_argument("--pictures", nargs="+", type=int, default=[12_000, 120_000])
    options = parser.parse_args()

    time_scoring()
    for target in options.formats:
        for count in options.pictures:
            # A fresh process, so that the peak memory is the reader's alone.
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory() as scratch, pool:
                generate(target, count, folder := Path(scratch, "data"))
                print(f"{target:<9}{count:>7} pictures {pool.submit(index, folder).result()}")


if __name__ == "__main__":
    main()
