"""Does more augmentation help? Trains `fast` with each kind, for equal steps, and prints a table.

Flags that it does not know go to `train`. Finished runs in --out are not run again.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KINDS = (
    "none",
    "flip",
    *(f"flip,{k}" for k in ("multi-scale", "colour", "crop", "jitter", "mosaic")),
)
TRAIN = Path(__file__).resolve().parent.parent / "train.py"


def scores(out: Path, flags: list[str], threads: int) -> tuple[float, float]:
    """COCO's AP and AP50 of the last weights: the mean over the splits that were not trained on."""
    if not (out / "detections.jpg").exists():
        fixed = ["--model=fast", "--metric=coco", "--eval-every=9999", "--visdom=False"]
        command = [sys.executable, str(TRAIN), "train", f"--out={out}", *fixed, *flags]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": str(threads)})
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    figures = [list(line["summary"].values())[:2] for line in lines if "map" in line]
    ap, ap50 = (sum(column) / len(column) for column in zip(*figures, strict=True))
    return ap, ap50


def spread(values: tuple[float, ...]) -> str:
    """The mean, and half the range."""
    return f"{100 * sum(values) / len(values):.1f} ± {50 * (max(values) - min(values)):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options, flags = parser.parse_known_args()
    threads = max((os.cpu_count() or 1) // options.jobs, 1)

    def run(kind: str, seed: int) -> tuple[float, float]:
        own = [f"--augment={kind}", f"--seed={seed}"]
        return scores(options.out / f"{kind}-{seed}", flags + own, threads)

    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {k: [pool.submit(run, k, seed) for seed in range(options.seeds)] for k in KINDS}
        print("| `--augment` | AP | AP50 |\n|---|---|---|")
        for kind, futures in runs.items():
            ap, ap50 = zip(*(future.result() for future in futures), strict=True)
            print(f"| `{kind}` | {spread(ap)} | {spread(ap50)} |", flush=True)


if __name__ == "__main__":
    main()
