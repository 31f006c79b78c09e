"""A run that is stopped, in any way, goes on to the very end that it would have had."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import ROOT, eventually, voc_xml

from model.storage import load_checkpoint
from trainer import FasterRCNNTrainer, TrainingRun
from utils.messages import UserError
from utils.run_folder import RunFolder, read_metrics

KILLS = int(os.environ.get("FRCNN_TEST_KILLS", 3))
MODELS = {
    "adam": "--model=fast --max-size=96 --augment=flip,colour,mosaic --batch-size=1 --accumulate=4",
    "sgd": "--model=demo --use-adam=False --min-size=64 --use-drop --deterministic",
    "cached": "--model=dino --backbone=vit_tiny_patch16_224 --min-size=48 --tile=300",
}
QUICK = "--model=demo --min-size=48 --epoch=2"


def words(data, flags, out="run"):
    common = f"--pretrained=False --visdom=False --plot-every=2 --out={out}"
    return ["train", f"--data={data}", *common.split(), *flags.split()]


def start(*arguments):
    command = [sys.executable, ROOT / "train.py", *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def assert_same_end(a="run", b="whole"):
    for name in ("last.pt", "best.pt"):
        first, second = (load_checkpoint(Path(folder, name)) for folder in (a, b))
        torch.testing.assert_close(first.weights, second.weights, atol=0, rtol=0)
        assert (first.epoch, first.thresholds) == (second.epoch, second.thresholds)
    first, second = ([{**x, "seconds": 0} for x in read_metrics(Path(f))] for f in (a, b))
    assert first == second
    seconds = [line["seconds"] for line in read_metrics(Path(a))]
    assert seconds == sorted(seconds)
    assert {path.name for path in Path(a).iterdir()} == {path.name for path in Path(b).iterdir()}


def signal_in_every(monkeypatch, count, number=signal.SIGINT):
    step, calls = FasterRCNNTrainer.train_step, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) % count == 0:
            signal.raise_signal(number)
        return step(*arguments)

    monkeypatch.setattr(FasterRCNNTrainer, "train_step", interrupted)


def changed_at(path):
    return path.exists() and path.stat().st_mtime_ns


def has_changed(path, before):
    return changed_at(path) != before


def group_is_gone(process):
    states = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True)
    rows = map(str.split, states.stdout.splitlines())
    return all(int(group) != process.pid or state[0] == "Z" for group, state in rows)


@pytest.mark.parametrize("model", MODELS)
def test_ctrl_c_and_resume_with_any_number_of_workers(frcnn, tiny_data, monkeypatch, model):
    flags = f"{MODELS[model]} --epoch=2"
    assert frcnn(*words(tiny_data, flags, "whole")).code == 0
    signal_in_every(monkeypatch, 2 if model == "sgd" else 4)
    codes = [frcnn(*words(tiny_data, flags), "--resume").code]
    while codes[-1] == 130:
        codes.append(
            frcnn("train", "--out=run", "--resume", f"--num-workers={len(codes) % 3}").code
        )
    assert (codes[-1], len(codes) > 2) == (0, True)
    assert_same_end()


def test_kills_at_random_moments(frcnn, tiny_data):
    flags, rng = f"--model=demo --min-size=64 --average=0.2 --epoch={2 * KILLS}", random.Random(0)
    assert frcnn(*words(tiny_data, flags, "whole")).code == 0
    for kill in range(KILLS):
        # The first is killed as it starts, and the others some time after they have saved.
        more = f"{flags} --resume --save-every=0 --num-workers={kill % 3}"
        sign = Path("run/last.pt" if kill else "run/config.json")
        with start(*words(tiny_data, more)) as process:
            eventually(partial(has_changed, sign, changed_at(sign)))
            time.sleep(rng.uniform(0, 0.3))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        if Path("run/last.pt").exists():
            assert load_checkpoint("run/last.pt").weights
    assert frcnn("train", "--out=run", "--resume").code == 0  # while dead runs' workers may linger
    assert_same_end()
    eventually(lambda: group_is_gone(process))


def test_sigterm_to_the_whole_group_saves_and_leaves_nothing_running(frcnn, tiny_data, tmp_path):
    with start(
        *words(tiny_data, f"{QUICK} --epoch=9999 --eval-every=9999 --num-workers=2")
    ) as process:
        eventually(lambda: read_metrics(tmp_path / "run"))
        for more in ("", "--resume"):
            assert "still going" in frcnn(*words(tiny_data, more)).err
        os.killpg(process.pid, signal.SIGTERM)
        err = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in err) == (143, False)
    saved = torch.load("run/last.pt", weights_only=True)["training"]["progress"]["step"]
    assert saved >= read_metrics(tmp_path / "run")[-1]["step"]
    assert group_is_gone(process)


def test_a_full_disk_keeps_the_last_checkpoint(frcnn, tiny_data, monkeypatch):
    assert frcnn(*words(tiny_data, QUICK, "whole")).code == 0
    save, calls = torch.save, []

    def filling(content, file):
        calls.append(1)
        with open("/dev/full", "wb", buffering=0) as full:
            save(content, full if len(calls) == 3 else file)

    monkeypatch.setattr(torch, "save", filling)
    code, _, err = frcnn(*words(tiny_data, QUICK))
    assert (code, "No space left" in err.splitlines()[-1]) == (1, True)
    assert frcnn("train", "--out=run", "--resume").code == 0
    assert_same_end()


def test_a_picture_that_goes_bad_in_a_worker_gets_one_line(frcnn, tiny_data, monkeypatch):
    shutil.copytree(tiny_data, "data")
    spoil = lambda *_: Path("data/JPEGImages/train_003.jpg").write_text("gone")  # noqa: E731
    monkeypatch.setattr(TrainingRun, "_introduce", spoil)
    code, _, err = frcnn(*words("data", f"{QUICK} --num-workers=1"))
    assert (code, "Traceback" in err) == (1, False)
    assert err.endswith("train_003.jpg: not a picture, or a damaged one\n")


def test_what_may_not_change_is_named(frcnn, tiny_data, tmp_path, monkeypatch):
    for name in ("moved", "fewer", "boxes", "classes", "pixels"):
        shutil.copytree(tiny_data, name)
    Path("fewer/ImageSets/Main/train.txt").write_text("train_000\ntrain_001\ntrain_002\ntrain_003")
    xml = Path("boxes/Annotations/train_000.xml")
    xml.write_text(xml.read_text().replace("<xmax>", "<xmax>1", 1))
    Path("classes/Annotations/val_000.xml").write_text(voc_xml(size=None))
    shutil.copy("pixels/JPEGImages/train_000.jpg", "pixels/JPEGImages/train_001.jpg")
    with monkeypatch.context() as patch:
        signal_in_every(patch, 5, signal.SIGTERM)
        assert frcnn(*words(tiny_data, QUICK)).code == 143

    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    for flag, message in {
        "--model=fast": "--model=fast: the run has --model=demo",
        "--min-size=99": "the run has --min-size=48",
        "--batch-size=3": "the run has --batch-size=2",
        "--epoch=1": "the run has done 1",
        "--data=fewer": "training pictures were 6, and are 4",
        "--data=boxes": "training boxes differ",
        "--data=classes": "'dog'",
        "--data=pixels": "training pictures' files differ",
    }.items():
        code, _, err = frcnn("train", "--out=run", "--resume", flag)
        assert (code, message in err.splitlines()[-1]) == (1, True), err
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}

    assert frcnn("train", "--out=run", "--resume", "--data=moved").code == 0
    assert frcnn("train", "--out=run", "--resume", "--epoch=3", "--lr=1e-5").code == 0
    assert load_checkpoint("run/last.pt").epoch == 3


def test_which_folder_is_reopened(tmp_path):
    def run(out, env, resume=False, job=None):
        with RunFolder(out, env, resume, job) as folder:
            (folder.begin({"env": env}, {}) / "last.pt").touch()
            return folder.path.name, folder.reopened

    assert [run(None, "a", resume=True), run(None, "a")] == [("a", False), ("a-2", False)]
    assert [run(None, "a-3"), run(None, "a", resume=True)] == [("a-3", False), ("a-2", True)]
    shutil.rmtree("checkpoints/a")
    assert run(None, "a", resume=True) == ("a-2", True)
    time.sleep(0.02)  # the clock of files is coarse
    assert [run(None, "a"), run(None, "a", resume=True)] == [("a", False), ("a", True)]
    assert [run("b", "x", job="1"), run("b", "x", job="1")] == [("b", False), ("b", True)]
    with pytest.raises(UserError, match="continue it with --resume"):
        run("b", "x", job="2")

    (tmp_path / "b/last.pt").rename("b/best.pt")
    (tmp_path / "config.json").write_text('{"mine": 1}')
    for out in ("b", "."):
        with pytest.raises(UserError, match="holds an earlier run"):
            run(out, "x", resume=True)
    assert (tmp_path / "config.json").read_text() == '{"mine": 1}'
