"""Pictures a second that one core decodes, augments, resizes and batches, for each preset."""

import argparse
import time

import torch

from benchmarks.timing import describe
from config import PRESETS, ModelConfig, Recipe
from data.loader import training_loader, training_transform
from data.sources import Sources
from utils.flags import fill

PICTURES = 300

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    index = Sources(parser.parse_args().data).for_training().train.spread(PICTURES)
    torch.set_num_threads(1)
    print(describe(cpu := torch.device("cpu")))
    for name, preset in PRESETS.items():
        recipe = fill(Recipe, preset)
        loader = training_loader(
            index, training_transform(fill(ModelConfig, preset), recipe), recipe, cpu, 0
        )
        count, start = 0, time.perf_counter()
        while count < PICTURES:
            count += sum(len(batch.images) for batch in loader)
        print(f"  {name:<14}{count / (time.perf_counter() - start):6.0f} pictures/s")
