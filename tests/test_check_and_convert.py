import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, contents, read_split, shared, voc_xml, write_noise, write_voc
from PIL import Image
from test_formats import coco, write

from data.sources import Sources
from utils.images import read_image

QUICK = [
    "--model=demo",
    "--min-size=32",
    "--epoch=1",
    "--batch-size=32",
    "--rois=4",
    "--test-num=3",
]


@pytest.mark.parametrize(
    ("name", "kind", "classes", "splits"),
    [
        ("bccd", "voc", 3, "test 72 945, train 205 2804, trainval 292 3941, val 87 1137"),
        ("raccoon", "voc", 1, "all 200 217"),
        ("raccoon-tfrecord", "tfrecord", 1, "test 40 44"),
        ("chess-coco", "coco", 13, "test 29 376, train 202 2108, valid 58 386"),
        ("voc-sample", "voc", 20, "train 120 379, trainval 180 611, val 60 232"),
        ("voc-yolo", "yolo", 20, "train 53 200, val 7 32"),
    ],
)
def test_every_real_data_set_is_counted_and_trains(frcnn, tmp_path, name, kind, classes, splits):
    data = f"--data={shared(f'data/{name}')}"
    code, out, _ = frcnn("check", data, "--json")
    report = json.loads(out)
    assert (code, report["format"], len(report["classes"])) == (0, kind, classes)
    assert (
        ", ".join(f"{n} {s['images']} {s['boxes']}" for n, s in report["splits"].items()) == splits
    )

    assert (
        frcnn("train", data, "--out=run", "--pretrained=False", "--visdom=False", *QUICK).code == 0
    )
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["metric"] == ("coco" if kind == "coco" else "voc07")
    assert (tmp_path / "run/split.json").exists() == ("," not in splits)


def test_check_lists_every_problem_in_one_pass(frcnn, tmp_path):
    xml = dict.fromkeys(["fine", "copy", "cut", "gone"], voc_xml())
    xml |= {"broken": "<annotation>", "edge": voc_xml([("cat", 5, 5, 300, 30)])}
    write_voc(tmp_path / "d", xml, {"train": [*xml.keys() - {"copy"}, "unknown"], "test": ["copy"]})
    shutil.copy("d/JPEGImages/fine.jpg", "d/JPEGImages/copy.jpg")
    write("d/JPEGImages/cut.jpg", Path("d/JPEGImages/cut.jpg").read_bytes()[:-300])
    Path("d/JPEGImages/gone.jpg").unlink()

    code, out, _ = frcnn("check", "--data=d", "--json")
    report = json.loads(out)
    assert code == 1
    assert {Path(p["file"]).name: p["level"] for p in report["problems"]} == {
        **dict.fromkeys(["broken.xml", "cut.jpg", "gone.jpg", "train.txt"], "error"),
        **dict.fromkeys(["edge.xml", "copy.jpg"], "note"),
    }
    assert report["splits"]["train"]["classes"] == {"cat": 1, "dog": 3}
    assert Image.open("checks/contact-sheet.jpg").size == (960, 360)
    assert frcnn("check", "--data=d").out.endswith("4 error(s) to mend before training\n")
    assert "(and 3 more; the check command lists them)" in frcnn("train", "--data=d").err


def test_check_counts_boxes_that_no_anchor_matches_and_keeps_out_of_the_data(frcnn, tmp_path):
    boxes = [("a", 1, 1, 3, 3), *[("a", 11, 11, 30, 30)] * 3]  # 30 and 200 pixels, once resized
    write_voc(tmp_path, {"x": voc_xml(boxes)})
    before = set(tmp_path.rglob("*"))
    code, out, err = frcnn("check", "--data=.", "--model=vgg16", "--json")
    assert (code, json.loads(out)["unmatched_share"]) == (0, 0.25)
    assert set(tmp_path.rglob("*")) == before
    shutil.rmtree(Path(err.split()[-1]).parent)


@pytest.mark.parametrize("line", ["--help", "check --data=d", "convert --data=d --to=coco --out=o"])
def test_what_needs_no_model_does_not_wait_for_pytorch(tmp_path, line):
    write_voc(tmp_path / "d", {"x": voc_xml()})
    code = (
        f"import sys; sys.path[0] = {str(ROOT)!r}; import train; train.main(); print(*sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, *line.split()], capture_output=True, check=True
    )
    assert b"torch" not in result.stdout.splitlines()[-1].split()


def convert_through(frcnn, data, formats):
    for number, target in enumerate(formats):
        outcome = frcnn(
            "convert", f"--data={data}", f"--to={target}", f"--out={(data := f'{number}')}"
        )
        assert outcome.code == 0, outcome.err
        yield data, outcome.err


def assert_same_boxes(data, original):
    ours, theirs = Sources(str(data)), Sources(str(original))
    assert sorted(ours.splits) == sorted(theirs.splits)
    for split in theirs.splits:
        rows = []
        for index in (ours.read(split), theirs.read(split)):
            stems = np.array([Path(path).stem for path in index.images])
            order = np.argsort(stems[index.owners], kind="stable")
            names = np.array(index.label_names)[index.labels[order]].tolist()
            rows.append(((sorted(stems), names), index.boxes[order]))
        assert rows[0][0] == rows[1][0]
        np.testing.assert_allclose(rows[0][1], rows[1][1], atol=0.01, rtol=0)


def test_real_voc_survives_all_four_formats(frcnn):
    original = shared("data/voc-sample")
    for data, said in convert_through(frcnn, original, ["coco", "yolo", "tfrecord", "voc"]):
        assert_same_boxes(data, original)
        assert ("no difficult or crowd flag" in said) == (data == "1")


@pytest.mark.parametrize("seed", range(6))
def test_boxes_stay_on_their_objects_through_any_conversions(frcnn, tmp_path, seed):
    rng, names = random.Random(seed), ["red cell", "細胞", "no", "007", "a<b>&'c'"]
    (tmp_path / "d").mkdir()
    for i in range(6):
        width, height = rng.randint(40, 3000), rng.randint(40, 90)
        x, y = rng.randint(0, width - 20), rng.randint(0, height - 20)
        pixels = np.zeros((height, width), np.uint8)
        pixels[y : y + 12, x : x + 17] = 255
        Image.fromarray(pixels).save(f"d/é {i}.v2.png")
        a, b = rng.uniform(1, 30), rng.uniform(1, 30)
        slivers = [(names[0], a, b, a + rng.choice([-0.5, 0.001, 7.25]), b + 3)]
        name = rng.choice(names).replace("&", "&amp;").replace("<", "&lt;")
        xml = voc_xml([(name, x + 1, y + 1, x + 17, y + 12), *slivers], (width, height))
        write(f"d/é {i}.v2.xml", xml)

    for data, _ in convert_through(
        frcnn, "d", rng.choices(["voc", "coco", "yolo", "tfrecord"], k=5)
    ):
        assert_same_boxes(data, "d")
        index = read_split(data, "all")
        for i, file in enumerate(index.files()):
            ys, xs = np.nonzero(read_image(file)[..., 0])
            seen = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            np.testing.assert_allclose(index.boxes[index.rows(i)][0], seen, atol=0.01)


def test_flags_and_one_pixel_boxes_survive_where_they_can(frcnn, tmp_path):
    for split, flag in (("train", "iscrowd"), ("valid", "difficult"), ("test", "plain")):
        write(f"d/{split}/a.json", coco(f"{split}.jpg", bbox=[4, 4, 1, 1], **{flag: 1}))
        write_noise(tmp_path / f"d/{split}/{split}.jpg")
    for data, said in convert_through(frcnn, "d", ["tfrecord", "coco", "voc"]):
        assert_same_boxes(data, "d")
        indexes = [read_split(data, split) for split in ("train", "valid", "test")]
        assert [index.difficult[0] for index in indexes] == [True, True, False]
        assert [index.crowd[0] for index in indexes] == [data != "2", False, False]
        assert ("no crowd flag" in said) == (data == "2")


@pytest.mark.parametrize("target", ["voc", "coco", "yolo", "tfrecord"])
def test_names_in_the_data_neither_escape_nor_clash(frcnn, tmp_path, target):
    for split, width in (("train", 40), ("test", 30)):
        labels = coco("../../up/x.jpg", [(7, "../../dog")], bbox=[10, 15, width, 30])
        write(f"in/d/{split}/a.json", labels)
        write_noise(tmp_path / f"in/d/{split}/x.jpg")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    (tmp_path / "out").mkdir()
    assert frcnn("convert", "--data=in/d", f"--to={target}", "--out=out").code == 0

    outside = [path for path in tmp_path.rglob("*") if not path.is_relative_to(tmp_path / "out")]
    assert {path: path.is_file() and path.read_bytes() for path in outside} == before
    assert contents("out") == {
        "test": {"x": [("../../dog", 10, 15, 40, 45)]},
        "train": {"x-2": [("../../dog", 10, 15, 50, 45)]},
    }


def test_coco_keeps_its_ids_and_nothing_is_written_beside_a_named_file(frcnn, tmp_path):
    write("d/a.json", coco().replace('id": 5', f'id": {2**70}'))
    write_noise(tmp_path / "d/images/x.jpg")
    assert (
        "inside the data's" in frcnn("convert", "--data=d/a.json", "--to=coco", "--out=d/new").err
    )
    assert frcnn("convert", "--data=d/a.json", "--to=coco", "--out=new").code == 0
    (entry,) = json.loads(Path("new/annotations/instances_all.json").read_text())["annotations"]
    assert (entry["image_id"], entry["category_id"]) == (str(2**70), 7)
