"""A preset's training step and prediction, beside torchvision's same detector if it has one.

Both start from a decoded picture on the CPU. Weights are random, so nothing is downloaded.
"""

import argparse
import resource
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import skimage.data
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.peer import PEERS, reference_sgd
from benchmarks.timing import compare, describe
from config import PRESETS, ModelConfig, Precision, Recipe
from data.loader import GPU_CANVAS_MULTIPLE
from model import build_model
from trainer import FasterRCNNTrainer
from utils.flags import fill
from utils.hardware import autocast, pick_device, pick_dtype
from utils.labels import VOC_BBOX_LABEL_NAMES
from utils.preprocess import to_tensor
from utils.sizing import sizing_of
from utils.structures import Batch, Sample, make_batch

LR = 1e-7  # the update costs the same, and the work stays the same from round to round


class Contender(NamedTuple):
    step: Callable[[], object]
    predict: Callable[[], object]


def example(height: int, width: int) -> Sample:
    photograph = to_tensor(skimage.data.coffee())[None]
    image = F.interpolate(photograph, (height, width), mode="bilinear")[0]
    shares = torch.tensor([[0.1, 0.05, 0.8, 0.95], [0.3, 0.05, 0.7, 0.7], [0.55, 0.15, 0.7, 0.8]])
    return Sample(image, shares * torch.tensor([width, height] * 2), torch.arange(3), 1.0)


def ours(
    samples: list[Sample], config: ModelConfig, device: torch.device, precision: Precision
) -> Contender:
    model = build_model(VOC_BBOX_LABEL_NAMES, config, pretrained=False).to(device)
    trainer = FasterRCNNTrainer(model, Recipe(lr=LR), precision)
    batch = make_batch(samples, GPU_CANVAS_MULTIPLE if device.type == "cuda" else 1)
    if device.type == "cuda":
        batch = Batch(*(tensor.pin_memory() for tensor in batch))
    images = [sample.image for sample in samples]
    return Contender(
        lambda: trainer.train_step(batch),
        lambda: model.predict(images, config.min_score, precision),
    )


def theirs(
    preset: str,
    samples: list[Sample],
    config: ModelConfig,
    device: torch.device,
    tuned: torch.dtype | None,
) -> Contender:
    """As its reference scripts run it or, if `tuned`, channels-last and autocast to that type."""
    model = PEERS[preset](len(VOC_BBOX_LABEL_NAMES), config).to(device)
    if tuned:
        model.to(memory_format=torch.channels_last)
    optimizer = reference_sgd(model, LR)
    images = [sample.image.contiguous() / 255 for sample in samples]

    def step() -> None:
        truth = [{"boxes": s.boxes.to(device), "labels": s.labels.to(device) + 1} for s in samples]
        with autocast(device, tuned or torch.float32):
            losses = model.train()([image.to(device) for image in images], truth)
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()

    def predict() -> list[dict[str, Tensor]]:
        with torch.inference_mode(), autocast(device, tuned or torch.float32):
            found = model.eval()([image.to(device) for image in images])
        return [{name: value.cpu() for name, value in each.items()} for each in found]

    return Contender(step, predict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="vgg16", choices=PRESETS)
    parser.add_argument("--size", type=int, nargs=2, metavar=("H", "W"), help="the preset's own")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto", choices=("auto", "fp32", "bf16"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("frcnn", "torchvision"), help="for its peak memory")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = pick_device(options.device)
    dtype = pick_dtype(options.precision, device)
    config = fill(ModelConfig, PRESETS[options.model])
    height, width = options.size or sizing_of(config).shape((375, 500))
    config = replace(config, min_size=min(height, width), max_size=max(height, width))
    work = ([example(height, width)] * options.batch_size, config, device)
    makers = {
        "frcnn": lambda: ours(*work, options.precision),
        "torchvision": lambda: theirs(options.model, *work, None),
        "torchvision, channels-last, autocast": lambda: theirs(options.model, *work, dtype),
    }
    only = options.only if options.model in PEERS else "frcnn"
    contenders = {name: make() for name, make in makers.items() if only in (None, name)}

    print(describe(device))
    print(f"{options.model}, {options.batch_size} x {height}x{width}, {dtype}")
    compare("training step", {n: c.step for n, c in contenders.items()}, device, options.rounds)
    compare("prediction", {n: c.predict for n, c in contenders.items()}, device, options.rounds)
    if options.only:
        print(
            f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
        )
    if options.only and device.type == "cuda":
        print(f"peak GPU memory: {torch.cuda.max_memory_reserved(device) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
