"""The error breakdown on cases with known answers, the intervals, and the pages in a browser."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import chromium_page, random_boxes, small_model, voc_xml, write_voc

from model import save_model
from utils.coco_metrics import coco_scores
from utils.metrics import Found, Truth, voc_scores
from utils.preprocess import to_tensor
from utils.report.bootstrap import Resampler
from utils.report.errors import KINDS, STAGES, Errors, losing_stages
from utils.thresholds import best_thresholds

NAMES = ("a", "b")
HOSTILE = "<img src=x onerror=alert(1)>"


def square(x, shift=0):
    return [100 * x + shift, 0, 100 * x + 10 + shift, 10]


def truth_of(*objects, difficult=()):
    """Each is a label and a box, in picture 0."""
    labels, boxes = zip(*objects, strict=True)
    hard = np.isin(np.arange(len(labels)), difficult)
    return Truth(
        np.zeros(len(labels), int), np.array(labels), np.array(boxes, float), hard, hard & False
    )


def found_of(*detections):
    """Each is a label and a box, in picture 0, from the best down."""
    labels, boxes = (
        np.array([d[0] for d in detections], int),
        np.array([d[1] for d in detections], float),
    )
    return Found(labels * 0, labels, boxes.reshape(-1, 4), 0.9 - 0.1 * np.arange(len(labels)))


TRUTH = truth_of((0, square(0)), (0, square(1)), (1, square(2)))
FIRST, SECOND, OTHER = (0, square(0)), (0, square(1)), (1, square(2))


@pytest.mark.parametrize(
    ("kind", "detections", "before"),
    [
        ("wrong class", [(1, square(1)), FIRST, OTHER], (1 / 2 + 1 / 2) / 2),
        ("poor box", [(0, square(1, shift=5)), FIRST, OTHER], (1 / 4 + 1) / 2),
        ("duplicate", [FIRST, FIRST, SECOND, OTHER], (5 / 6 + 1) / 2),
        ("background", [(0, square(7)), FIRST, SECOND, OTHER], (2 / 3 + 1) / 2),
        ("missed", [FIRST, OTHER], (1 / 2 + 1) / 2),
        ("missed", [FIRST, SECOND], (1 + 0) / 2),
    ],
)
def test_one_error_explains_the_whole_loss(kind, detections, before):
    errors = Errors(found_of(*detections), TRUTH, NAMES)
    assert errors.map_without(None, "voc12") == pytest.approx(before)
    for number, name in enumerate(KINDS):
        assert errors.count(number) == (name == kind)
        assert errors.map_without(number, "voc12") == pytest.approx(1 if name == kind else before)


def test_an_object_is_credited_once_and_a_difficult_one_never():
    truth = truth_of(FIRST, SECOND, OTHER, difficult=[2])
    tries = [(0, square(0, 5)), (0, square(1, 5)), (0, square(1, 6)), FIRST, OTHER, (0, square(2))]
    errors = Errors(found_of(*tries), truth, NAMES)
    assert [errors.count(kind) for kind in range(5)] == [0, 3, 0, 1, 0]
    assert errors.map_without(KINDS.index("poor box"), "voc12") == 1
    assert Errors(found_of(), truth, NAMES).count(KINDS.index("missed")) == 2


def test_the_confusion_matrix_counts_each_object_and_each_kept_detection_once():
    errors = Errors(found_of(FIRST, (1, square(1)), (1, square(1)), FIRST, OTHER), TRUTH, NAMES)
    assert errors.confusion(np.arange(5) < 4).tolist() == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]


def test_the_stage_that_lost_an_object():
    stages = losing_stages(np.array([True, False, False, True]), np.array([0.1, 0.4, 0.5, 0.6]))
    assert [STAGES[s] for s in stages] == [
        "no matching anchor",
        "no proposal",
        "the head",
        "the head",
    ]


def test_stages_of_a_real_model(frcnn, tmp_path):
    model = small_model(
        ("a",),
        min_size=128,
        anchor_sizes=(32,),
        anchor_ratios=(1,),
        test_proposals=1,
        min_score=0.99,
    )
    torch.nn.init.zeros_(model.rpn.loc.weight)
    save_model(model, "a.pt")
    write_voc(tmp_path / "blank", {"x": voc_xml(size=(128, 128))}, size=(128, 128))
    (proposed,) = (
        model.look(to_tensor("blank/JPEGImages/x.jpg"), 0, "fp32").proposals.int().tolist()
    )
    elsewhere = (9, 9, 40, 40) if proposed[0] > 48 else (73, 73, 104, 104)
    boxes = [(60, 60, 63, 63), elsewhere, (proposed[0] + 1, proposed[1] + 1, *proposed[2:])]
    Path("blank/Annotations/x.xml").write_text(voc_xml([("a", *box) for box in boxes], (128, 128)))
    frcnn(
        "eval",
        "--data=blank",
        "--split=trainval",
        "--load-path=a.pt",
        "--out=out",
        "--precision=fp32",
    )
    assert [x["stage"] for x in json.loads(Path("out/report.json").read_text())["unfound"]] == list(
        STAGES
    )


def test_the_best_threshold():
    truth = truth_of(*((0, square(x)) for x in range(5)), (1, square(5)))
    found = found_of(*((0, square(x)) for x in (0, 9, 1, 2, 9, 9)), (1, square(5)))
    # a's F1 is 6/9 after four detections. b has one object, so it takes the pooled 8/13 after all.
    assert best_thresholds(found, truth, 2, floor=0.1) == pytest.approx([0.55, 0.2])
    assert best_thresholds(found_of(), truth, 2) == [0.5, 0.5]


def noisy_case(pictures=12, count=60):
    rng, boxes = np.random.default_rng(0), random_boxes(count).numpy()
    hard = rng.random(count) < 0.15
    truth = Truth(
        np.sort(rng.integers(pictures, size=count)), rng.integers(2, size=count), boxes, hard, hard
    )
    rows = rng.integers(count, size=4 * count)
    labels = truth.labels[rows] ^ (rng.random(len(rows)) < 0.2)
    moved = boxes[rows] + np.tile(rng.normal(0, 5, (len(rows), 2)), 2)
    return Found(truth.pictures[rows], labels, moved, rng.random(len(rows))), truth


@pytest.mark.parametrize("metric", ["voc07", "voc12", "coco"])
def test_weights_score_as_repeated_pictures_do(metric):
    found, truth = noisy_case()
    draw = np.random.default_rng(1).integers(12, size=12)

    def repeated(table):
        rows = [np.flatnonzero(table.pictures == picture) for picture in draw]
        copy = type(table)(*(column[np.concatenate(rows)] for column in table))
        return copy._replace(pictures=np.repeat(np.arange(12), list(map(len, rows))))

    pair = repeated(found), repeated(truth)
    if metric == "coco":
        expected = coco_scores(*pair, np.ones(len(pair[1].boxes)), NAMES).map
    else:
        expected = voc_scores(*pair, NAMES, metric).map
    (weighted,) = Resampler(found, truth, 2, metric).maps(np.bincount(draw, minlength=12)[None])
    assert weighted == pytest.approx(expected, abs=1e-3 if metric == "coco" else 1e-9)


@pytest.fixture
def scored(frcnn, tmp_path):
    """Scores detections that find the one object of the first `count` of 100 pictures."""
    name = HOSTILE.replace("<", "&lt;")
    xml = voc_xml([(name, 11, 21, 40, 50)])
    write_voc(
        tmp_path / "data", {f"{HOSTILE[1:-1]}&amp{i:02}".replace(" ", ""): xml for i in range(100)}
    )

    def score(out, count, *flags):
        images = sorted(map(str, Path("data/JPEGImages").iterdir()))[:count]
        entries = [
            {"image": i, "label": HOSTILE, "score": 0.9, "box": [10, 20, 40, 50]} for i in images
        ]
        Path("d.json").write_text(json.dumps(entries))
        words = ["--data=data", "--split=trainval", "--detections=d.json", f"--out={out}", *flags]
        assert frcnn("eval", *words, *([] if flags else ["--metric=voc12"])).code == 0
        return json.loads(Path(out, "report.json").read_text())

    return score


def test_eval_never_rewrites_the_detections_that_it_reads(scored):
    assert scored(".", 3)["map"] == pytest.approx(0.03)
    assert not Path("detections.json").exists()


def test_intervals_and_their_pairing(frcnn, scored):
    # Here the mAP is a share of 100 pictures, whose interval is 1.96 * 0.05 to either side.
    assert scored("a", 50)["interval"] == pytest.approx([0.402, 0.598], abs=0.015)
    scored("b", 57), scored("c", 51), scored("d", 50, "--metric=voc07")
    clear, unclear, unlike = (json.loads(frcnn("compare", "a", x, "--json").out) for x in "bcd")
    assert clear["interval"] == pytest.approx([0.025, 0.12], abs=0.011)
    assert (clear["difference"], "B is better" in clear["verdict"]) == (pytest.approx(0.07), True)
    assert "cannot tell" in unclear["verdict"]
    assert (unlike["interval"], "different metrics" in unlike["verdict"]) == (None, True)


def test_the_pages_in_chromium(frcnn, scored, trained_run, tmp_path):
    scored(HOSTILE, 50)
    outcome = frcnn("compare", trained_run, HOSTILE)
    assert (outcome.code, "min_size" in outcome.out) == (0, True)
    pages = {
        trained_run / "report.html": ["Why mAP was lost", "no proposal", "val_loss", "Confusion"],
        tmp_path / HOSTILE / "report.html": [HOSTILE, "&amp50"],
        tmp_path / "comparison.html": [HOSTILE, "total_loss"],
    }
    complaints = []
    with chromium_page() as page:
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda complaint: complaints.append(complaint))
        for path, texts in pages.items():
            page.goto(path.as_uri())
            page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
            assert all(text in page.inner_text("body") for text in texts), path
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            for width in (1366, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not complaints
