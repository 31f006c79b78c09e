"""Real processes on loopback, with gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, free_port, read_split

from config import Recipe
from data import Transform
from data.loader import AspectBatches
from model.storage import load_checkpoint
from utils import ranks
from utils.run_folder import read_metrics

# The command line, with each rank's weights noted, and the second rank killed once if asked.
WATCHED = """
import os, sys, torch, train, trainer
step, calls = trainer.FasterRCNNTrainer.train_step, []
def watched(self, *arguments):
    calls.append(1)
    if os.environ["RANK"] == "1" and len(calls) == 4 and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), 9)
    report = step(self, *arguments)
    torch.save(self.model.head.score.weight, f"rank{os.environ['RANK']}.pt")
    return report
trainer.FasterRCNNTrainer.train_step = watched
train.main()
"""


def torchrun(script, *words, processes=2, restarts=0):
    place = [
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        f"--nproc-per-node={processes}",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *place, f"--max-restarts={restarts}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": environment, "capture_output": True, "text": True, "timeout": 240}
    return subprocess.run([*command, script, *words], **options)


def test_ranks_stay_in_step_and_a_restart_resumes(frcnn, tiny_data):
    Path("watched.py").write_text(WATCHED)
    flags = "--model=demo --min-size=64 --pretrained=False --visdom=False --epoch=3 --save-every=0"
    words = ["train", f"--data={tiny_data}", *flags.split(), "--batch-size=1", "--accumulate=2"]
    whole = torchrun("watched.py", *words, "--out=whole", processes=3)
    assert (whole.returncode, whole.stderr.count("3 processes")) == (0, 1), whole.stderr
    assert all(torch.equal(torch.load("rank0.pt"), torch.load(f"rank{n}.pt")) for n in (1, 2))

    Path("kill").touch()
    broken = torchrun("watched.py", *words, "--out=run", processes=3, restarts=1)
    assert broken.returncode == 0, broken.stderr
    assert "Resuming from step 1" in broken.stderr
    weights = [load_checkpoint(f"{folder}/last.pt").weights for folder in ("whole", "run")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    first, second = ([{**x, "seconds": 0} for x in read_metrics(Path(f))] for f in ("whole", "run"))
    assert first == second
    assert "processes were 3, and are 1" in frcnn("train", "--out=run", "--resume").err


def test_two_ranks_score_as_one_process_does(frcnn, trained_run):
    words = ["eval", "--data=demo", "--test-num=21", "--json", f"--load-path={trained_run}/last.pt"]
    alone = json.loads(frcnn(*words, "--precision=fp32", "--out=alone").out)
    shared = json.loads(
        torchrun(ROOT / "train.py", *words, "--precision=fp32", "--out=shared").stdout
    )
    assert shared["map"] == pytest.approx(alone["map"], abs=1e-6)
    found = [json.loads(Path(f, "detections.json").read_text()) for f in ("alone", "shared")]
    assert [entry["image"] for entry in found[0]] == [entry["image"] for entry in found[1]]


@pytest.mark.parametrize(("world", "batch_size"), [(2, 1), (4, 1), (2, 4), (5, 6)])
def test_the_ranks_share_out_an_epoch_evenly(monkeypatch, tiny_data, world, batch_size):
    batches = AspectBatches(
        read_split(tiny_data, "train"), Recipe(batch_size=batch_size), Transform()
    )
    monkeypatch.setattr(ranks, "world_size", lambda: world)
    plans = []
    for rank in range(world):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        plans.append(batches.plan())
    assert {len(plan) for plan in plans} == {len(batches)}
    seen = np.concatenate([batch[:, 0] for plan in plans for batch in plan])
    assert set(seen.tolist()) == set(range(6))
    assert len(seen) < 6 + world * batch_size
