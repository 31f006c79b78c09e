"""The research switches, and the page that shows how to add more."""

import math
import re
import subprocess
import sys

import pytest
import torch
import torchvision
from helpers import ROOT, random_batch, random_boxes, random_sample, small_model

from config import ModelConfig
from model.losses import GIOU_WEIGHT, class_errors, giou
from model.postprocess import select_detections
from utils.boxes import bbox2loc, flip_bbox
from utils.structures import make_batch


def test_giou_agrees_with_torchvision():
    source, found, truth = random_boxes(3, 50)
    std = torch.tensor([0.1, 0.1, 0.2, 0.2])
    errors = giou(bbox2loc(source, found) / std, bbox2loc(source, truth), std, sigma=1)
    expected = torchvision.ops.generalized_box_iou_loss(found, truth)
    torch.testing.assert_close(errors / GIOU_WEIGHT, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("boxes", [0, 3])
def test_giou_has_finite_gradients(boxes):
    model = small_model(box_loss="giou")
    loss = model.losses(random_batch(boxes=boxes)).losses["roi_loc_loss"]
    (gradient,) = torch.autograd.grad(loss, model.head.cls_loc.weight)
    assert gradient.isfinite().all()
    assert gradient.any() == bool(boxes)


def test_label_smoothing_by_hand():
    scores = torch.tensor([[[0.25, 0.75], [0.5, 0.5]]]).log()
    errors = class_errors(scores, torch.tensor([[1, -1]]), smoothing=0.2)
    assert errors[0].tolist() == pytest.approx([-0.9 * math.log(0.75) - 0.1 * math.log(0.25), 0])


def test_class_agnostic_boxes_are_shared_by_the_classes():
    model = small_model(class_agnostic=True)
    assert model.head.cls_loc.out_features == 4
    assert model.losses(random_batch()).losses["roi_loc_loss"].isfinite()
    (found,) = model.predict(random_sample().image, 0)
    assert model.candidates(random_batch(1)).boxes.shape[2] == 1 <= len(found.boxes)


def test_soft_nms_agrees_with_the_papers_loop():
    boxes, probs = random_boxes(1, 40, 1), torch.rand(1, 40, 2)
    config = ModelConfig(soft_nms=True)
    found = select_detections(boxes, probs, torch.tensor([[200.0, 300]]), 0.1, config)

    iou, expected = torchvision.ops.box_iou(boxes[0, :, 0], boxes[0, :, 0]), []
    for scores in probs[0].T.tolist():
        left = dict(enumerate(scores))
        while left:
            best = max(left, key=left.get)
            expected.append(left.pop(best))
            left = {i: s * math.exp(-(iou[best, i] ** 2) / 0.5) for i, s in left.items()}
    expected = sorted((score for score in expected if score > 0.1), reverse=True)
    assert found.scores[found.scores.isfinite()].tolist() == pytest.approx(expected, abs=1e-5)


def test_box_voting_by_hand():
    boxes = torch.tensor([[0.0, 0, 10, 10], [2, 0, 12, 10], [5, 0, 15, 10], [1, 0, 11, 10]])
    probs = torch.tensor([[0.6, 0], [0.2, 0], [0.3, 0], [0, 0.9]])
    config, sizes = ModelConfig(box_voting=0.6), torch.tensor([[99.0, 99]])
    # The second votes though it is under the threshold. The third is too far, the last no peer.
    found = select_detections(boxes[None, :, None], probs[None], sizes, 0.25, config)
    expected = torch.tensor([[1, 0, 11, 10], [0.5, 0, 10.5, 10]])
    torch.testing.assert_close(found.boxes[found.scores.isfinite()], expected)


def test_with_the_flip_test_a_mirrored_picture_gives_mirrored_detections():
    model, sample = small_model(flip_test=True).eval(), random_sample(96, 120)
    mirrored = sample._replace(image=sample.image.flip(2))
    found = model.detect(make_batch([sample, mirrored], multiple=32), 0.05)
    real = found.scores[0].isfinite()
    assert real.sum() > 5
    flipped_back = flip_bbox(found.boxes[1, real], (96, 120), x_flip=True)
    torch.testing.assert_close(flipped_back, found.boxes[0, real], atol=1e-2, rtol=0)


def test_the_examples_of_extending(tiny_data, tmp_path):
    page = (ROOT / "docs/extending.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    (tmp_path / "mine.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{code}")
    for line in re.findall(r"^python (mine\.py .*)", page, re.M):
        words = line.replace("DATA", str(tiny_data)).split()
        quick = ["--epoch=1", "--visdom=False"] * (words[1] == "train")
        subprocess.run([sys.executable, *words, *quick], check=True)
    config = torch.load("checkpoints/mine/last.pt")["config"]
    assert (config["backbone"], config["box_loss"]) == ("tiny", "l1")
