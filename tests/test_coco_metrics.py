"""Our COCO files and figures against pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import shared, small_model, voc_xml, write_voc
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from model import save_model


def assert_scores_like_pycocotools(frcnn, data, split, labels, results):
    Path("results.json").write_text(json.dumps(results))
    out = frcnn(
        "eval",
        f"--data={data}",
        f"--split={split}",
        "--detections=results.json",
        "--metric=coco",
        "--json",
    ).out
    scores, truth = json.loads(out), COCO(labels)
    evaluation = COCOeval(truth, truth.loadRes(results) if results else COCO(), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()

    ours = [-1 if value is None else value for value in scores["summary"].values()]
    np.testing.assert_allclose(ours, evaluation.stats, atol=1e-6, rtol=0)
    per_class = evaluation.eval["precision"][:, :, :, 0, -1].mean((0, 1))
    names = [truth.cats[number]["name"] for number in evaluation.params.catIds]
    expected = {name: ap for name, ap in zip(names, per_class, strict=True) if ap >= 0}
    assert scores["ap"] == pytest.approx(expected, abs=1e-6)
    return scores["map"]


def noisy_results(labels, rng):
    entries = json.loads(Path(labels).read_text())["annotations"]
    return [
        {
            "image_id": entry["image_id"],
            "category_id": (entry if rng.random() < 0.8 else rng.choice(entries))["category_id"],
            "bbox": (
                entry["bbox"] + rng.normal(0, 0.08, 4) * np.tile(entry["bbox"][2:], 2)
            ).tolist(),
            "score": round(rng.random(), 1),  # with many ties
        }
        for entry in entries * 2
    ]


@pytest.mark.parametrize("seed", range(5))
def test_crowds_areas_and_unordered_ids(frcnn, seed):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(50)[:12].tolist()
    bboxes = np.hstack([rng.uniform(0, 300, (150, 2)), rng.uniform(5, 200, (150, 2))]).round(2)
    content = {
        "info": {},
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": 500, "height": 500} for i in ids],
        "categories": [{"id": i, "name": f"class {9 - i}"} for i in (0, 7, 90, 91)],
        "annotations": [
            {
                "id": number,
                "image_id": int(rng.choice(ids[:-1])),
                "category_id": int(rng.choice([0, 7, 90])),
                "bbox": bbox,
                "area": bbox[2] * bbox[3] * rng.uniform(0.3, 1),
                "iscrowd": int(rng.random() < 0.15),
            }
            for number, bbox in enumerate(bboxes.tolist(), 1)
        ],
    }
    Path("truth.json").write_text(json.dumps(content))
    results = noisy_results("truth.json", rng) if seed else []
    score = assert_scores_like_pycocotools(frcnn, "truth.json", "all", "truth.json", results)
    assert (score > 0.1) == bool(seed)


def test_the_chess_set(frcnn):
    data = shared("data/chess-coco")
    # pycocotools takes a match with the annotation numbered 0 for no match, so they count from 1.
    content, labels = json.loads((data / "valid/_annotations.coco.json").read_text()), "truth.json"
    for entry in content["annotations"]:
        entry["id"] += 1
    Path(labels).write_text(json.dumps(content))
    results = noisy_results(labels, np.random.default_rng(0))
    assert assert_scores_like_pycocotools(frcnn, data, "val", labels, results) > 0.1


def test_pycocotools_reads_what_convert_writes(frcnn):
    data = shared("data/voc-sample")
    assert frcnn("convert", f"--data={data}", "--to=coco", "--out=coco").code == 0
    labels = "coco/annotations/instances_val.json"
    results = noisy_results(labels, np.random.default_rng(0))
    for source in (data, "coco"):
        assert assert_scores_like_pycocotools(frcnn, source, "val", labels, results) > 0.1


def test_written_detections_score_as_the_model_does(frcnn, tiny_data):
    # Anchors of the objects' own size, and no NMS, let an untrained model hit some.
    sizes = {"min_size": 240, "anchor_sizes": (50, 90), "test_proposals": 2000, "nms_thresh": 1}
    save_model(small_model(("cup", "../x", "cat", "Coin"), detections=2000, **sizes), "a.pt")
    common = ["eval", f"--data={tiny_data}", "--json", "--metric=voc12"]
    expected = json.loads(frcnn(*common, "--load-path=a.pt", "--out=out").out)
    assert expected["map"] > 0
    for name in ("detections.json", "coco-results.json", "voc-results"):
        scores = json.loads(frcnn(*common, f"--detections=out/{name}").out)
        assert scores["ap"] == pytest.approx(expected["ap"], abs=1e-6)


def test_numbered_pictures_are_their_own_coco_ids(frcnn, tmp_path):
    xml = {str(n): voc_xml([("dog", 1 + 6 * n, 1, 6 + 6 * n, 9)]) for n in (1, 2, 10)}
    write_voc(tmp_path / "d", xml, {"test": xml})
    found = [
        {"image_id": n, "category_id": 1, "bbox": [6 * n, 0, 6, 9], "score": 1} for n in (1, 2, 10)
    ]
    Path("found.json").write_text(json.dumps(found))
    _, out, err = frcnn("eval", "--data=d", "--detections=found.json", "--json")
    assert (json.loads(out)["map"], err) == (1, "")
