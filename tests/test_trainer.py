import copy
import math
import os
import subprocess
import sys

import pytest
import timm
import torch
import torchvision
from helpers import ROOT, free_port, random_batch, random_sample, small_model

from config import PRESETS, Recipe, TrainOptions
from data import scoring
from model import FasterRCNNVGG16, load_model, save_model
from model.storage import load_checkpoint, starting_model
from trainer import FasterRCNNTrainer
from utils.averaging import WeightAverage
from utils.messages import UserError
from utils.optimizers import learning_rate
from utils.run_folder import read_metrics
from utils.settings import room_for_crowds, training_settings
from utils.structures import LossReport


def test_the_papers_schedule():
    rates = [learning_rate(Recipe(), step, 14 * 5011) for step in (0, 10 * 5011 - 1, 10 * 5011)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4])
    rising = [learning_rate(Recipe(lr=1, warmup=0.04), step, 100) for step in range(5)]
    assert rising == [0.25, 0.5, 0.75, 1, 1]


def test_other_schedules():
    cosine, twice = Recipe(lr=1, schedule="cosine"), Recipe(lr=1, lr_steps=(0.5, 0.75))
    assert [learning_rate(cosine, step, 6) for step in (0, 2, 3)] == pytest.approx([1, 0.75, 0.5])
    assert [learning_rate(twice, step, 4) for step in range(4)] == pytest.approx([1, 1, 0.1, 0.01])


def test_averaged_weights_are_lent_and_taken_back():
    layer = torch.nn.Linear(1, 1, bias=False)
    average = WeightAverage(layer, share=1)  # of the whole run, which is the plain mean
    for value in (3, 5, 10):
        layer.weight.data.fill_(value)
        average.update()
    with average.applied():
        assert layer.weight.item() == pytest.approx(6)
    assert layer.weight.item() == 10


@pytest.mark.parametrize("adam", [False, True])
def test_steps_equal_the_plain_optimisers(adam):
    model, batch = small_model(), random_batch()
    plain, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    lr = 1e-5 if adam else 1e-3
    trainer = FasterRCNNTrainer(model, Recipe(lr=lr, use_adam=adam), "fp32")
    groups = [
        {"params": [p], "lr": 2 * lr, "weight_decay": 0}
        if p.ndim == 1
        else {"params": [p], "lr": lr, "weight_decay": 5e-4}
        for name, p in plain.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups) if adam else torch.optim.SGD(groups, momentum=0.9)

    for step in range(2):
        torch.manual_seed(step)
        losses = trainer.train_step(batch).losses
        torch.manual_seed(step)
        total = sum(plain.losses(batch).losses.values())
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        assert losses["total_loss"] == pytest.approx(total.item(), rel=1e-4)
    for name, expected in plain.state_dict().items():
        change = (expected - start[name]).double().norm()
        assert (model.state_dict()[name] - expected).double().norm() <= 0.02 * change, name


def test_the_demo_learns(trained_run):
    log = (trained_run / "log.txt").read_text()
    assert "built-in demo pictures" in log
    assert "See the detections in checkpoints/007/detections.jpg" in log.splitlines()[-1]
    assert read_metrics(trained_run)[-1]["map"] > 0.25  # an untrained model scores under 0.05


def fake_maps(monkeypatch, *values):
    maps, score = iter(values), scoring.score_detections
    monkeypatch.setattr(scoring, "score_detections", lambda *a: score(*a)._replace(map=next(maps)))


def test_patience_counts_validations_with_no_gain(frcnn, tiny_data, tmp_path, monkeypatch):
    fake_maps(monkeypatch, 0.3, 0.2, 0.4, 0.4, 0.1, 0.9)
    flags = ["--model=demo", "--min-size=48", "--pretrained=False", "--visdom=False", "--epoch=9"]
    code, _, err = frcnn("train", f"--data={tiny_data}", "--out=run", "--patience=2", *flags)
    assert (code, "Stopping early" in err) == (0, True)
    assert [load_checkpoint(f"run/{name}.pt").epoch for name in ("best", "last")] == [4, 5]
    scored = [line for line in read_metrics(tmp_path / "run") if "map" in line]
    assert [line["split"] for line in scored] == ["val"] * 5 + ["test"]
    assert all(0 < line["val_loss"] < 100 for line in scored[:5])
    assert "already finished" in frcnn("train", "--out=run", "--resume").err


def test_accumulated_gradients_are_the_mean_of_the_batches():
    model, batches = small_model(), [random_batch(), random_batch()]
    plain, recipe = copy.deepcopy(model), Recipe(weight_decay=0, lr=1)
    trainer = FasterRCNNTrainer(model, recipe, "fp32")
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        trainer.train_step(batch, share=0.5, update=seed == 1)
        torch.manual_seed(seed)
        sum(plain.losses(batch).losses.values()).backward()
    weight = plain.head.score.weight
    torch.testing.assert_close(model.head.score.weight, weight - weight.grad / 2)


@pytest.mark.parametrize("adam", [False, True])
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_loss_that_is_not_finite_changes_nothing(adam, poison):
    model, batch = small_model(), random_batch()
    trainer, losses = FasterRCNNTrainer(model, Recipe(use_adam=adam)), model.losses
    trainer.train_step(batch)
    before = copy.deepcopy((model.state_dict(), trainer.state_dict()["optimizer"]))
    model.losses = lambda b: LossReport(losses(b).losses | {"other": torch.tensor(poison)}, {})
    trainer.train_step(batch)
    after = (model.state_dict(), trainer.state_dict()["optimizer"])
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    model.losses = losses
    trainer.train_step(batch)
    assert not torch.equal(model.head.score.weight, before[0]["head.score.weight"])


def test_more_processes_take_longer_steps():
    rates = [learning_rate(Recipe(lr=1, use_adam=adam), 50, 100, 4) for adam in (False, True)]
    assert rates == [4, 2]
    assert learning_rate(Recipe(lr=1), 0, 1000, 4) == pytest.approx(4 / 20)


@pytest.mark.parametrize(("splits", "best"), [(["val", "test"], 2), (["test"], 3)])
def test_only_validation_picks_the_best(frcnn, tiny_data, tmp_path, monkeypatch, splits, best):
    lists = tmp_path / "data/ImageSets/Main"
    lists.mkdir(parents=True)
    for name in (
        "Annotations",
        "JPEGImages",
        *(f"ImageSets/Main/{s}.txt" for s in ("train", *splits)),
    ):
        (tmp_path / "data" / name).symlink_to(tiny_data / name)
    fake_maps(monkeypatch, 0.2, 0.9, 0.5, 0.1)

    flags = ["--model=demo", "--min-size=48", "--pretrained=False", "--visdom=False"]
    assert frcnn("train", "--data=data", "--out=run", *flags).code == 0
    assert [load_checkpoint(f"run/{name}.pt").epoch for name in ("best", "last")] == [best, 3]


def test_a_checkpoint_describes_itself():
    model, image = small_model(("Ünï", "b"), nms_thresh=0.6), random_sample().image
    save_model(model, "a.pt")
    loaded = load_model("a.pt")
    assert (loaded.label_names, loaded.config) == (model.label_names, model.config)
    torch.testing.assert_close(loaded.predict(image, 0), model.predict(image, 0), atol=0, rtol=0)
    assert torch.load("a.pt", weights_only=True)["format_version"] == 1


def test_a_failed_save_keeps_the_old_checkpoint(tmp_path, monkeypatch):
    save_model(small_model(), "a.pt", epoch=1)

    def full_disk(content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(UserError, match=r"a\.pt: .*No space"):
        save_model(small_model(), "a.pt", epoch=2)
    assert load_checkpoint("a.pt").epoch == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (RunsCode(), "not a checkpoint of frcnn"),
        ({"fc.weight": torch.zeros(1)}, "not a checkpoint of frcnn"),
        ({"format_version": 1}, "not a checkpoint of frcnn"),
        ({"format_version": 2}, "upgrade frcnn"),
    ],
)
def test_other_files_are_refused(tmp_path, content, cause):
    torch.save(content, "a.pt")
    with pytest.raises(UserError, match=cause):
        load_model("a.pt")
    assert not (tmp_path / "ran").exists()


def test_fine_tuning_keeps_the_rows_of_shared_classes(caplog):
    old = small_model(("cat", "dog"))
    save_model(old, "a.pt")
    new = starting_model(("ant", "Dog"), old.config, TrainOptions(), load_checkpoint("a.pt"))
    assert torch.equal(new.rpn.conv1.weight, old.rpn.conv1.weight)
    for layer in ("score", "cls_loc"):
        ours, theirs = (getattr(m.head, layer).weight.view(3, -1) for m in (new, old))
        assert [torch.equal(a, b) for a, b in zip(ours, theirs, strict=True)] == [True, False, True]
    assert caplog.messages[-1].endswith(": ant")

    two_sizes = small_model(anchor_sizes=(8, 16)).config
    with pytest.raises(UserError, match="number of anchors"):
        starting_model(("cat",), two_sizes, TrainOptions(), load_checkpoint("a.pt"))


def test_vgg16_weights_from_a_file_in_torchvisions_naming():
    vgg = torchvision.models.vgg16().eval()
    torch.save(vgg.state_dict(), "vgg.pth")
    model = FasterRCNNVGG16(["a"], pretrained="vgg.pth")
    image, pooled = torch.randn(1, 3, 32, 32), torch.randn(2, 512, 7, 7)
    torch.testing.assert_close(model.extractor(image)[0], vgg.features[:-1](image))
    torch.testing.assert_close(model.head.top(pooled), vgg.classifier[:5](pooled.flatten(1)))

    torch.save(timm.create_model("resnet18").state_dict(), "vgg.pth")
    with pytest.raises(UserError, match="not the ImageNet weights of vgg16"):
        FasterRCNNVGG16(["a"], pretrained="vgg.pth")


def test_unreachable_weights_name_the_ways_on(tiny_data, tmp_path):
    hub = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    command = [sys.executable, ROOT / "train.py", "train", f"--data={tiny_data}", "--model=demo"]
    result = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "--pretrained-path=FILE" in result.stderr.splitlines()[-1]
    assert "--pretrained=False" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "checkpoints").exists()


def test_flags_override_the_checkpoint_and_it_the_preset():
    settings = training_settings({"max_size": 70}, {"min_size": 50, "max_size": 60}, "demo")
    assert [settings[key] for key in ("model", "rois", "min_size", "max_size")] == [
        "demo",
        64,
        50,
        70,
    ]
    assert training_settings({"data": "d", "use_adam": True}, {})["lr"] == 1e-4


def test_a_crowded_picture_raises_the_caps():
    assert room_for_crowds({}, {}, 30)["test_proposals"] == 300
    crowded = room_for_crowds({}, {"train_proposals": 9}, 900)
    assert (crowded["test_proposals"], crowded["detections"]) == (2700, 2700)
    assert "train_proposals" not in crowded


def test_the_preset_and_the_preprocessing_follow_the_weights():
    assert training_settings({"data": "d"}, {"backbone": "convnext_atto"}, "fast")["use_adam"]
    assert training_settings({}, {"detector": "ssd"})["model"] == "ssd300"
    with pytest.raises(UserError, match="is a fast model, not dino"):
        training_settings({"model": "dino"}, PRESETS["fast"], "fast")
    caffe = training_settings({"data": "d", "caffe_pretrain_path": "a.pth"}, {})
    assert (caffe["caffe_pretrain"], caffe["pretrained_path"]) == (True, "a.pth")


def test_flags_that_a_detector_does_not_read_are_named(caplog):
    training_settings({"data": "d", "model": "ssd300", "rois": 8, "max_size": 99, "lr": 1}, {})
    assert caplog.messages == ["ssd300 has no use for --max-size, --rois"]
