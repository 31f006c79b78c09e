"""The same weights give the same detections as in the programs that they come from."""

import argparse
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_has_detections, shared
from torch import nn
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

from model import coco_model, foreign, load_model
from model.storage import load_checkpoint
from utils.checkpoint import read_weights_file
from utils.labels import VOC_BBOX_LABEL_NAMES
from utils.messages import UserError
from utils.preprocess import resize, to_tensor

UNTRAINED = {"weights": None, "weights_backbone": None}


@pytest.fixture(scope="module")
def old_checkpoint():
    return runpy.run_path(str(shared("oracles/seeded_checkpoint.py")))["checkpoint"](1)


def blood(height=480, width=640):
    return resize(to_tensor(shared("data/bccd/JPEGImages/BloodImage_00001.jpg")), (height, width))


def as_columns(entries):
    boxes, scores = (torch.tensor([entry[key] for entry in entries]) for key in ("box", "score"))
    return boxes, torch.tensor([VOC_BBOX_LABEL_NAMES.index(e["label"]) for e in entries]), scores


def test_simple_faster_rcnns_own_detections(frcnn, old_checkpoint):
    torch.save(old_checkpoint, "fasterrcnn_12211511_0.70", _use_new_zipfile_serialization=False)
    picture = shared("data/bccd/JPEGImages/BloodImage_00001.jpg")
    flags = ["--min-size=480", "--precision=fp32", "--score-thresh=0.05", "--out=."]
    assert frcnn("predict", picture, "--load-path=fasterrcnn_12211511_0.70", *flags).code == 0
    found = as_columns(json.loads(Path("detections.json").read_text())[:32])
    expected = as_columns(json.loads(shared("oracles/seeded_checkpoint_1.json").read_text()))
    assert_has_detections(found, expected)


def test_its_other_layouts(old_checkpoint):
    def converted(content, caffe=None):
        return foreign.convert(content, "old.pth", caffe)

    # Few rows of fc6 are enough to tell how a file is read.
    weights = old_checkpoint["model"] | {"head.classifier.0.weight": torch.randn(2, 25088)}
    plain = converted(old_checkpoint | {"model": weights})
    dropped = {f"faster_rcnn.{n.replace('ifier.2', 'ifier.3')}": t for n, t in weights.items()}
    bare = converted(dropped, caffe=False)
    torch.testing.assert_close(bare.weights, plain.weights)
    assert (bare.config["use_drop"], plain.config["use_drop"]) == (True, False)

    caffe = converted({"model": weights, "config": {}}, caffe=True)
    assert caffe.config["caffe_pretrain"]
    means = caffe.weights["normalize.mean"].flatten().tolist()
    assert means == pytest.approx([122.7717, 115.9465, 102.9801])
    for content in (weights, {"model": weights, "config": {"milestone": 1}}):
        with pytest.raises(UserError, match="--caffe-pretrain"):
            converted(content)
    assert not converted({"model": weights, "config": {"caffe_pretrain": 0}}, True).config[
        "caffe_pretrain"
    ]


def test_a_score_that_numpy_1_saved():
    torch.save({"best_map": np.float64(0.7)}, "a.pth", _use_new_zipfile_serialization=False)
    content = Path("a.pth").read_bytes()
    assert b"numpy._core" in content
    Path("a.pth").write_bytes(content.replace(b"numpy._core", b"numpy.core"))
    assert read_weights_file("a.pth") == {"best_map": 0.7}


def seeded_fpn(classes, frozen=False, **sizes):
    peer = detection.fasterrcnn_resnet50_fpn(num_classes=classes, **UNTRAINED, **sizes).eval()
    for name, norm in list(peer.named_modules()):
        if isinstance(norm, nn.BatchNorm2d):
            if frozen:
                peer.set_submodule(name, norm := FrozenBatchNorm2d(norm.num_features, eps=0))
            norm.running_var.uniform_(1e-5, 1e-4)  # so small that the epsilon matters
            norm.weight.data = norm.running_var.sqrt() * (0.3 if name.endswith("bn3") else 1)
            norm.bias.data.normal_(0, 0.1)
    nn.init.normal_(peer.rpn.head.cls_logits.weight, std=0.2)
    nn.init.normal_(peer.roi_heads.box_predictor.cls_score.weight, std=0.2)
    peer.roi_heads.score_thresh = 0.02
    return peer


def seeded_ssd(classes):
    peer = detection.ssd300_vgg16(num_classes=classes, **UNTRAINED).eval()
    peer.backbone.features[0].weight.data /= 20
    return peer


def assert_detects_like(model, peer, image):
    with torch.no_grad():
        (theirs,) = peer([image / 255])
    (found,) = model.predict(image, peer_threshold(peer), "fp32")
    assert len(found.boxes) == len(theirs["boxes"]) > 20
    # The very last may lose its place to a near tie.
    expected = (theirs["boxes"][:-2], theirs["labels"][:-2] - 1, theirs["scores"][:-2])
    assert_has_detections(found, expected)


def peer_threshold(peer):
    return getattr(peer, "roi_heads", peer).score_thresh


@pytest.mark.parametrize(("classes", "size"), [(21, (270, 333)), (91, (800, 810))])
def test_torchvisions_faster_rcnn(classes, size):
    peer = seeded_fpn(classes, min_size=size[0])
    torch.save(peer.state_dict(), "fpn.pth")
    model = load_model("fpn.pth", **({} if size[0] == 800 else {"min_size": size[0]}))
    assert_detects_like(model, peer, blood(*size))


def test_torchvisions_ssd_as_its_training_script_saves_it(caplog):
    peer = seeded_ssd(4)
    torch.save(
        {"model": peer.state_dict(), "args": argparse.Namespace(lr=1), "epoch": 3}, "ssd.pth"
    )
    model = load_model("ssd.pth")
    assert model.label_names == ("class1", "class2", "class3")
    assert "does not name" in caplog.text
    assert_detects_like(model, peer, blood(300, 300))


@pytest.fixture
def publish(web_server, tmp_path, monkeypatch):
    """Serves weights where torchvision's weights API will look for them."""
    folder, port = web_server
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    for name, source in foreign.COCO_WEIGHTS.items():
        monkeypatch.setattr(source.value, "url", f"http://127.0.0.1:{port}/{name}.pth")
    return lambda name, weights: torch.save(weights, folder / f"{name}.pth")


def test_coco_weights_run_with_no_epsilon_under_their_old_names(publish):
    peer = seeded_fpn(91, frozen=True, min_size=200)
    old_name = r"(blocks\.\d|head\.conv)(\.0)+\."
    publish("resnet50_fpn", {re.sub(old_name, r"\1.", n): t for n, t in peer.state_dict().items()})
    model = coco_model(min_size=200)
    assert model.label_names[17] == "dog"
    assert_detects_like(model, peer, blood(200, 250))


def test_predicting_and_fine_tuning_from_coco(frcnn, publish, tiny_data):
    coco = ["--pretrained=coco", "--model=ssd300"]
    picture = tiny_data / "JPEGImages/test_000.jpg"
    code, _, err = frcnn("predict", picture, *coco)
    assert (code, "cannot fetch" in err, "--load-path" in err) == (1, True, True)

    peer = seeded_ssd(91)
    publish("ssd300", peer.state_dict())
    assert frcnn("predict", picture, *coco, "--score-thresh=0.01").code == 0
    assert "other preprocessing" in frcnn("predict", picture, *coco, "--caffe-pretrain").err
    assert json.loads(Path("predictions/detections.json").read_text())

    flags = ["--epoch=1", "--lr=1e-20", "--min-size=64", "--visdom=False", "--out=run"]
    code, _, err = frcnn("train", f"--data={tiny_data}", *coco, *flags)
    assert code == 0, err
    assert "keep the checkpoint's weights: cat, cup\n" in err
    tuned = load_checkpoint("run/last.pt")
    ours = tuned.weights["score.1.weight"].unflatten(0, (6, -1))
    theirs = peer.head.classification_head.module_list[1].weight.unflatten(0, (6, -1))
    torch.testing.assert_close(ours[:, 1 + tuned.label_names.index("cat")], theirs[:, 17])


def test_other_torchvision_detectors_are_refused():
    torch.save(detection.fasterrcnn_mobilenet_v3_large_fpn(**UNTRAINED).state_dict(), "a.pth")
    with pytest.raises(UserError, match=r"a\.pth: "):
        load_model("a.pth")
