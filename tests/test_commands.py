"""The command line, as scripts and people use it."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from helpers import ROOT, small_model, voc_xml, write_voc
from PIL import Image

import train
from model import FasterRCNN, save_model
from model.storage import load_checkpoint
from utils.flags import command, run

QUICK = ["--model=demo", "--min-size=64", "--epoch=1", "--pretrained=False", "--visdom=False"]


@pytest.fixture
def checkpoint(tmp_path):
    save_model(small_model(("astronaut", "Cat", "coin", "cup")), tmp_path / "model.pt")
    return "--load-path=model.pt"


def parsed(*words):
    seen = []
    run({"x": command(*train.TRAIN_GROUPS)(lambda *p, **f: seen.append((p, f)))}, ["x", *words])
    return seen[0]


@pytest.mark.parametrize("name", ["007", "000", "1e3", "1.10", "None", "run#1", "a,b", "'", "-"])
def test_text_stays_as_typed(name):
    assert parsed(f"--env={name}", name.strip("-") or "x") == (
        (name.strip("-") or "x",),
        {"env": name},
    )
    assert parsed("--env", name) == ((), {"env": name})


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        (["--use-Adam"], {"use_adam": True}),
        (["--use_adam", "--epoch", "3"], {"use_adam": True, "epoch": 3}),
        (["--data=voc", "--voc-data-dir=d"], {"data": "d"}),
        (["--out=~/a", "--env=~"], {"out": str(Path.home() / "a"), "env": "~"}),
        (["--augment=flip, colour"], {"augment": ("flip", "colour")}),
        (["--pretrained", "coco", "--no-fit"], {"pretrained": "coco", "fit": False}),
        (["--visdom=false"], {"visdom": False}),
        (["--visdom", "False"], {"visdom": False}),
        (["--no-visdom", "--nouse-adam"], {"visdom": False, "use_adam": False}),
        (["--anchor-sizes=8,16", "--", "--lr=1e-2"], {"anchor_sizes": (8, 16), "lr": 0.01}),
        (["--voc-data-dir=d", "--pretrained-model=vgg16"], {"data": "d", "model": "vgg16"}),
    ],
)
def test_ways_to_write_flags(words, flags):
    assert parsed(*words) == ((), flags)


@pytest.mark.parametrize(
    "name", ["train", "eval", "predict", "export", "compare", "dashboard", "check", "convert"]
)
def test_help_lists_every_flag_with_its_default(frcnn, name):
    code, out, _ = frcnn(name, "--lr=1", "--help")
    assert code == 0
    for field in (field for group in getattr(train, name).groups for field in fields(group)):
        default = re.sub(r"[() ']|,\)", "", str(field.default))
        assert f"--{field.name.replace('_', '-')}={default} " in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "did you mean train?"),
        ("train --evn=x", "no flag --evn; did you mean --env?"),
        ("train --epochs 3", "did you mean --epoch?"),
        ("train --epoch=three", "--epoch takes a whole number, not 'three'"),
        ("train --epoch=0", "at least 1"),
        ("train --lr=nan", "--lr takes a number"),
        ("train --lr -1", "above 0"),
        ("train --env", "--env takes a value"),
        ("train --visdom=maybe", "True or False"),
        ("train --model=yolo", "one of vgg16, resnet101"),
        ("train --data=good --voc-data-dir=broken", "given twice"),
        ("train --pretrained-path=a.pth --pretrained=False", "would not be used"),
        ("train --data=good --pretrained=voc", "True, False or coco"),
        ("train --data=good --pretrained=coco --model=fast", "resnet50_fpn or ssd300, not fast"),
        ("train --data=good --pretrained=coco --load-path=a.pt", "not from both"),
        ("train --data=good --augment=flip,blur", "not 'blur'"),
        ("train --data=good --model=ssd300 --augment=multi-scale", "try jitter"),
        ("train --data=good --model=ssd300 --resize=keep", "warp, pad or crop"),
        ("train --data=good --backbone=resnet_18", "did you mean resnet18?"),
        ("train --data=good --box-loss=l2", "smooth_l1, giou"),
        ("train --data=good --strides=8,32", "powers of two in a row"),
        ("train --data=good --strides=8", "need a --pyramid-width"),
        ("train --data=good --model=resnet50_fpn --anchor-sizes=8,16", "among 5 maps"),
        ("train --data=good --strides=8 --deepest-stride=8 --pretrained=False", "has stride 16"),
        ("train --data=good --backbone=cait_xxs24_224 --pretrained=False", "only some sizes"),
        ("train good", "unexpected word 'good'"),
        ("train --data=absent", "absent: no such folder"),
        ("train --data=good/JPEGImages", "has no VOC XML, COCO JSON"),
        ("train --data=broken", "x.xml: broken XML"),
        ("train --data=corrupt", "x.jpg: cannot read the picture"),
        ("train --data=pictureless", "x.jpg: cannot read the picture: No such file"),
        ("train --data=boxless", "no boxes to learn from"),
        ("train --data=good --min-size=1200", "--max-size"),
        ("train --data=good --caffe-pretrain", "vgg16_caffe.pth: no such file"),
        ("train --data=good --load-path=notes.txt", "notes.txt: not a checkpoint of frcnn"),
        ("train --data=good --out=notes.txt", "is a file"),
        ("train --data=good --device=tpu", "auto, cpu, cuda"),
        ("train --data=good --device=cuda", "no CUDA GPU"),
        ("eval --data=good", "--load-path or --detections"),
        ("eval --data=good --load-path=notes.txt --split=x", "no split 'x', only trainval"),
        ("train --data=good --out=good/run", "inside the data's folder"),
        ("convert --data=good --to=coco --out=good/coco", "inside the data's folder"),
        ("convert --data=good --to=coco --out=broken", "not an empty folder"),
        ("convert --data=corrupt --to=coco --out=new", "x.jpg: cannot read"),
        ("convert --data=good --out=new", "--to"),
        ("predict --load-path=notes.txt", "at least one picture"),
        ("predict good", "--load-path"),
        ("predict good --load-path=absent.onnx", "absent.onnx: No such file"),
        ("train --data=good --patience=2", "needs a validation split"),
        ("train --data=good --tile=2", "at least 64"),
        ("export --load-path=notes.txt --out=notes.txt", "ends in .onnx"),
        ("export --load-path=notes.txt --int8", "--data"),
        ("export --load-path=notes.txt", "notes.txt: not a checkpoint of frcnn"),
        ("compare good", "two run folders"),
        ("compare good broken", "good: not a folder that train or eval --out wrote"),
        ("dashboard good", "good: not a run folder"),
        ("predict absent.jpg --load-path=notes.txt", "absent.jpg: no such file"),
        ("predict good --load-path=notes.txt", "notes.txt: not a checkpoint of frcnn"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(frcnn, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "notes.txt").write_text("hello")
    for name in ("good", "broken", "corrupt", "pictureless", "boxless"):
        xml = {"broken": "<annotation><object>", "boxless": voc_xml([])}.get(name, voc_xml())
        write_voc(tmp_path / name, {"x": xml})
    (tmp_path / "pictureless/JPEGImages/x.jpg").unlink()
    picture = tmp_path / "corrupt/JPEGImages/x.jpg"
    picture.write_bytes(picture.read_bytes()[:-400])
    before = set(tmp_path.rglob("*"))

    code, out, err = frcnn(*line.split())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert set(tmp_path.rglob("*")) == before


def test_train_eval_and_predict_agree(frcnn, tiny_data, tmp_path):
    data = f"--data={tiny_data}"
    flags = [
        "--model=demo",
        "--min-size=120",
        "--anchor-sizes=20,40",
        "--epoch=8",
        "--visdom=False",
    ]
    code, out, err = frcnn("train", data, "--out=run", *flags)
    assert (code, out) == (0, "")
    assert re.search(r"images/s, [\d:]+ left, total [\d.]+ rpn_loc", err)
    assert json.loads((tmp_path / "run/config.json").read_text())["min_size"] == 120
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["epoch"], last["split"]) == (8, "test")
    assert last["seconds"] > 0
    assert last["map"] > 0

    scores = json.loads(frcnn("eval", data, "--load-path=run/last.pt", "--json").out)
    assert scores == {key: last[key] for key in ("map", "metric", "ap")}
    pictures = sorted(tiny_data.glob("JPEGImages/test*"))
    frcnn("predict", *pictures, "--load-path=run/last.pt", "--out=found", "--score-thresh=0.05")
    table = frcnn("eval", data, "--detections=found/detections.json").out
    assert table.splitlines()[-1].split() == ["mAP", f"{scores['map']:.4f}"]


def test_a_new_run_never_overwrites_an_earlier_one(frcnn, tiny_data, tmp_path):
    for _ in range(2):
        assert frcnn("train", f"--data={tiny_data}", "--env=../a", *QUICK).code == 0
    first, second = sorted((tmp_path / "checkpoints").iterdir())
    assert second.name == f"{first.name}-2"
    # With one seed, the two runs are the same run.
    weights = [load_checkpoint(folder / "last.pt").weights for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)

    before = (first / "last.pt").read_bytes()
    code, _, err = frcnn("train", f"--data={tiny_data}", f"--out={first}", "--seed=1", *QUICK)
    assert (code, "earlier run" in err) == (1, True)
    assert (first / "last.pt").read_bytes() == before


@pytest.mark.parametrize(("size", "count"), [((1000, 60), 3), ((400, 400), 900)])
def test_thin_and_crowded_pictures_train(frcnn, tmp_path, size, count):
    corners = [(1 + i % 30 * 13, 1 + i // 30 * 13) for i in range(count)]
    splits = {"train": ["x", "empty"], "test": ["empty"]}
    xml = voc_xml([("a", x, y, x + 11, y + 11) for x, y in corners], size)
    write_voc(tmp_path / "data", {"x": xml, "empty": voc_xml([], size)}, splits, size)
    assert frcnn("train", "--data=data", "--out=run", *QUICK, "--min-size=400").code == 0
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert 0 < last["total_loss"] < 100
    assert load_checkpoint("run/last.pt").config["test_proposals"] > count


def test_a_diverged_run_saves_no_checkpoint(frcnn, tiny_data, tmp_path):
    code, _, err = frcnn("train", f"--data={tiny_data}", "--out=run", "--lr=1e30", *QUICK)
    assert code == 1
    assert re.search(r"no longer finite, on \S+train_00\d.jpg, \S+train_00\d.jpg;", err)
    assert not list(tmp_path.glob("run/[!.]*"))


def test_eval_reports_classes_that_the_model_lacks(frcnn, tmp_path, checkpoint):
    write_voc(tmp_path / "dogs", {"x": voc_xml()}, {"test": "x"})
    assert "but the data has dog" in frcnn("eval", "--data=dogs", checkpoint).err
    write_voc(tmp_path / "both", {"x": voc_xml([("cat", 1, 1, 9, 9), ("dog", 1, 1, 9, 9)])})
    code, out, err = frcnn("eval", "--data=both", "--split=trainval", "--json", checkpoint)
    assert (code, json.loads(out)["ap"]["dog"], "score 0: dog" in err) == (0, 0, True)


def test_predict_loses_nothing(frcnn, tiny_data, tmp_path, checkpoint):
    for folder in ("in/a", "in/b"):
        (tmp_path / folder).mkdir(parents=True)
        shutil.copy(tiny_data / "JPEGImages/test_000.jpg", tmp_path / folder / "x.jpg")
    (tmp_path / "in/a/bad.jpg").write_text("no picture")
    original = (tmp_path / "in/a/x.jpg").read_bytes()

    for _ in range(2):
        code, out, err = frcnn("predict", "in", checkpoint, "--out=in/a", "--score-thresh=0.1")
        assert (code, out, "in/a/bad.jpg: not a picture" in err) == (1, "", True)
    assert frcnn("predict", "in/a/bad.jpg", checkpoint, "--out=in/a").code == 1
    assert (tmp_path / "in/a/x.jpg").read_bytes() == original
    drawn = sorted(tmp_path.glob("in/a/*.boxes.jpg"))
    assert [path.name for path in drawn] == ["x-2.boxes.jpg", "x.boxes.jpg"]
    assert Image.open(drawn[0]).size == (320, 240)
    entries = json.loads((tmp_path / "in/a/detections.json").read_text())
    assert {entry["image"] for entry in entries} == {"in/a/x.jpg", "in/b/x.jpg"}
    assert all(list(e) == ["image", "label", "score", "box"] and e["score"] > 0.1 for e in entries)


def test_running_out_of_memory_names_the_flags(frcnn, tiny_data, monkeypatch):
    monkeypatch.setattr(FasterRCNN, "losses", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    code, _, err = frcnn("train", f"--data={tiny_data}", *QUICK)
    assert (code, "lower --batch-size" in err) == (1, True)


def test_an_operation_that_cannot_be_deterministic_is_named(frcnn, tiny_data, monkeypatch):
    place = torch.tensor([0])
    monkeypatch.setattr(FasterRCNN, "losses", lambda *_: torch.ones(1).put_(place, torch.ones(1)))
    code, _, err = frcnn("train", f"--data={tiny_data}", "--deterministic", *QUICK)
    assert (code, "PyTorch's put_ varies" in err) == (1, True)


@pytest.mark.parametrize(
    "line", ["--help", "check --data={}", "convert --data={} --to=coco --out=new"]
)
def test_light_commands_do_not_import_torch(tiny_data, line):
    command = [
        sys.executable,
        "-X",
        "importtime",
        ROOT / "train.py",
        *line.format(tiny_data).split(),
    ]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert re.search(r"\| +config$", imports, re.M)
    assert not re.search(r"\| +torch$", imports, re.M)


def test_predict_uses_the_thresholds_that_validation_chose(frcnn, trained_run, tiny_data, tmp_path):
    last = load_checkpoint(trained_run / "last.pt")
    own = dict(zip(last.label_names, last.thresholds, strict=True))
    assert len(set(own.values())) > 1

    def found(*flags):
        frcnn("predict", tiny_data, f"--load-path={trained_run / 'last.pt'}", *flags)
        return json.loads((tmp_path / "predictions/detections.json").read_text())

    every = found("--score-thresh=0.01")
    assert (
        every != found() == [entry for entry in every if entry["score"] > own[entry["label"]]] != []
    )
