"""Resident memory along 2,000 training steps and 2,000 predicted pictures, on Linux."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from data.sources import Sources

COUNT = 2000


def watch(*words: str) -> None:
    """Run a command, and print its largest size in each fifth of its time."""
    command, sizes = [sys.executable, str(Path(__file__).parent.with_name("train.py")), *words], []
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes += [int(size) / 1024 for size in re.findall(r"VmRSS:\s*(\d+)", status)]
            time.sleep(0.2)
    assert process.returncode == 0, command
    print(
        f"{words[0]}:",
        *(f"{part.max():.0f}" for part in np.array_split(sizes, 5)),
        "MB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    data = parser.parse_args().data
    files = Sources(data).for_training().train.files()
    with tempfile.TemporaryDirectory() as scratch:
        small = [
            "--model=fast",
            "--max-size=160",
            "--batch-size=1",
            "--test-num=20",
            "--visdom=False",
        ]
        watch(
            "train",
            f"--data={data}",
            f"--out={scratch}/run",
            f"--epoch={-(-COUNT // len(files))}",
            *small,
        )
        for number in range(COUNT):
            shutil.copy(str(files[number % len(files)]), f"{scratch}/{number}.jpg")
        shutil.move(f"{scratch}/run/best.pt", scratch)
        shutil.rmtree(f"{scratch}/run")
        watch("predict", scratch, f"--load-path={scratch}/best.pt", f"--out={scratch}/found")
