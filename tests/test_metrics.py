import json
import tarfile

import numpy as np
import pytest
import torch
import torchvision
from helpers import random_boxes, shared, voc_xml, write_voc

from data.detections import read_detections
from data.scoring import score_detections
from data.sources import Sources
from utils.metrics import Found, Truth, average_precision, voc_scores


def test_all_of_voc07_test(tmp_path):
    with tarfile.open(shared("oracles/voc07-test.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    split = Sources("voc07-test/VOC2007").for_scoring("test")
    index = split.pictures
    assert (len(index), len(index.boxes), index.difficult.sum()) == (4952, 14976, 2944)
    found = read_detections(tmp_path / "voc07-test/results", split)
    assert score_detections(*found, index, "voc07").map == pytest.approx(0.539744, abs=2e-4)
    assert score_detections(*found, index, "voc12").map == pytest.approx(0.544145, abs=1e-6)


def test_average_precision_by_hand():
    right = np.array([True, False, True, False])
    assert average_precision(right, 4, "voc12") == pytest.approx((1 + 2 / 3) / 4)
    assert average_precision(right, 4, "voc07") == pytest.approx((3 + 3 * 2 / 3) / 11)
    assert average_precision(np.ones(3, bool), 10, "voc07") == pytest.approx(4 / 11)
    assert average_precision(right[:0], 4, "voc07") == average_precision(right[:0], 4, "voc12") == 0


def outcomes_by_plain_loop(found, truth, label):
    """The devkit's procedure, a detection at a time."""
    iou = torchvision.ops.box_iou(torch.tensor(found.boxes), torch.tensor(truth.boxes)).numpy()
    used, outcomes = set(), []
    for i in sorted(np.flatnonzero(found.labels == label), key=lambda i: -found.scores[i]):
        overlaps = iou[i] * (truth.pictures == found.pictures[i]) * (truth.labels == label)
        best = overlaps.argmax()
        if overlaps[best] < 0.5:
            outcomes.append(False)
        elif not truth.difficult[best]:
            outcomes.append(best not in used)
            used.add(best)
    return np.array(outcomes)


@pytest.mark.parametrize("seed", range(8))
def test_difficult_and_duplicate_boxes_follow_the_devkit(seed):
    rng = np.random.default_rng(seed)
    boxes = random_boxes(60, largest=0.9).double().numpy()
    flags = (rng.random(60) < 0.3, np.zeros(60, bool))
    truth = Truth(rng.integers(4, size=60), rng.integers(2, size=60), boxes, *flags)
    picks = rng.integers(60, size=200)
    near = boxes[picks] + rng.normal(0, 1, (200, 1)) * 12
    found = Found(truth.pictures[picks], rng.integers(3, size=200), near, rng.random(200))

    scores = voc_scores(found, truth, "abc", "voc12")
    assert list(scores.ap) == ["a", "b"]
    for label, name in enumerate("ab"):
        objects = ((truth.labels == label) & ~truth.difficult).sum()
        outcomes = outcomes_by_plain_loop(found, truth, label)
        assert scores.ap[name] == pytest.approx(average_precision(outcomes, objects, "voc12"))


def test_detections_in_a_crowd_are_neither_right_nor_wrong():
    crowd, boxes = np.array([True, False]), np.array([[0, 0, 100, 100], [10, 10, 20, 20]])
    truth = Truth(np.zeros(2, int), np.zeros(2, int), boxes, crowd, crowd)
    boxes = np.array([[50, 50, 60, 60], [95, 0, 120, 9], [10, 10, 20, 20]])
    found = Found(np.zeros(3, int), np.zeros(3, int), boxes, np.array([0.9, 0.8, 0.7]))
    assert voc_scores(found, truth, "a", "voc12").map == 0.5


@pytest.fixture
def score(tmp_path, frcnn):
    xml = {"a.1": voc_xml([("big_dog", 11, 21, 40, 50)]), "b": voc_xml([("dog", 1, 1, 10, 10)])}
    write_voc(tmp_path / "data", xml, {"test": xml})

    def run(entries):
        if entries is not None:
            (tmp_path / "found").write_text(json.dumps(entries))
        return frcnn("eval", "--detections=found", "--data=data", "--json")

    return run


def entry(image="elsewhere/b.png", label="DOG", score=0.9, box=(0, 0, 10, 5)):
    return {"image": image, "label": label, "score": score, "box": box}


def test_detections_json_is_matched_by_stem_and_class_name(score):
    outcome = score([entry(), entry(image="other.jpg"), entry(label="cat")])
    assert json.loads(outcome.out) == {
        "map": 0.5,
        "metric": "voc07",
        "ap": {"big_dog": 0, "dog": 1},
    }
    assert "'other.jpg'" in outcome.err
    assert "'cat'" in outcome.err
    assert json.loads(score([]).out)["map"] == 0


def test_devkit_files_are_matched_by_class_and_split(tmp_path, score):
    (tmp_path / "found").mkdir()
    (tmp_path / "found/comp4_det_test_big_dog.txt").write_text("a.1 0.9 11 21 40 50\r\n\r\n")
    (tmp_path / "found/comp4_det_test_dog.txt").write_text("b 0.9 1 1 10 5\n")
    (tmp_path / "found/comp4_det_val_dog.txt").write_text("b 1 50 50 60 60\n")
    assert json.loads(score(None).out)["ap"] == {"big_dog": 1, "dog": 1}


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"a": 1}, "not a list"),
        ([entry(), entry(box=[1, 2, 3])], "entry 2"),
        ([entry(score=float("nan"))], "entry 1"),
        ([entry(image="x.jpg")], "none of its pictures"),
        ([entry(label="cat")], "none of its classes"),
        ([entry(image="one/b.jpg"), entry(image="two/b.jpg")], "could be"),
    ],
)
def test_detections_that_cannot_be_scored(score, entries, cause):
    code, out, err = score(entries)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err
