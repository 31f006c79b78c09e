"""Choosing splits, batching them, and the data that is downloaded or generated."""

import hashlib
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_split, voc_xml, write_voc
from torchvision.datasets.voc import DATASET_YEAR_DICT

from config import Recipe
from data import Transform, VOCBboxDataset
from data.annotations import Annotation, build_index
from data.demo import write_demo
from data.loader import AspectBatches, training_loader
from data.problems import Problems
from data.sources import Sources
from utils.boxes import bbox_iou
from utils.messages import UserError
from utils.structures import make_batch

CPU = torch.device("cpu")


def training_data(data):
    return Sources(str(data)).for_training()


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({"train": "a", "val": "b", "trainval": "ab", "test": "c"}, ["ab", None, "c"]),
        ({"train": "a", "val": "b", "trainval": "ab"}, ["a", "b", None]),
        ({"train": "a", "valid": "b", "test": "c"}, ["a", "b", "c"]),
        ({"train": "a", "val": "abc", "test": "c"}, ["a", "b", "c"]),
        ({"train": "ab", "val": "c", "test": "c"}, ["ab", None, "c"]),
        ({"trainval": "ab", "val": "b"}, ["ab", None, None]),
        ({"train2014": "a", "train2017": "b", "Validation": "c"}, ["b", "c", None]),
    ],
)
def test_validation_is_never_trained_or_tested_on(tmp_path, splits, expected):
    write_voc(tmp_path, dict.fromkeys("abc", voc_xml()), splits)
    data = training_data(str(tmp_path))[:3]
    assert [index and "".join(Path(p).stem for p in index.images) for index in data] == expected


def test_joined_data_sets_share_their_classes(tmp_path):
    first = {"a": voc_xml([("dog", 1, 1, 9, 9)]), "b": voc_xml([("dog", 1, 1, 9, 9)])}
    write_voc(tmp_path / "07", first, {"trainval": "a", "test": "b"})
    write_voc(tmp_path / "12", {"a": voc_xml([("Dog", 1, 1, 9, 9), ("cat", 1, 1, 9, 9)])})
    train, _, test, *_ = training_data("07,12")
    assert train.label_names == test.label_names == ("cat", "dog")
    assert (train.owners.tolist(), train.labels.tolist()) == ([0, 1, 1], [1, 1, 0])
    assert len(read_split("07,12", "test")) == len(test) == 1


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"trainval": "a", "test": "b"}, {"train": "c", "val": "d", "trainval": "cd"}, "acd b"),
        ({"trainval": "ab"}, {"test": "cd"}, "ab cd"),
        ({"train": "a", "test": "b"}, {}, "acd b"),
        ({"train": "a", "val": "b", "test": ["unlabelled"]}, {}, "acd b"),
    ],
)
def test_joined_data_sets_choose_their_splits_together(tmp_path, first, second, expected):
    write_voc(tmp_path / "one", dict.fromkeys("ab", voc_xml()), first)
    write_voc(tmp_path / "two", dict.fromkeys("cd", voc_xml()), second)
    splits = filter(None, training_data("one,two")[:3])
    assert " ".join("".join(sorted(stems(index))) for index in splits) == expected


def test_a_data_sets_examples_make_the_batches_that_the_loader_does(tiny_data):
    dataset, transform = VOCBboxDataset(tiny_data, "train"), Transform(48, augment="none")
    (expected,) = training_loader(dataset.index.head(1), transform, Recipe(), CPU, 0)
    batch = make_batch([transform(dataset.get_example(0))])
    torch.testing.assert_close(batch, expected)
    assert torch.equal(batch.labels[0], dataset.get_example(0)[2] + 1)


def test_batches_hold_like_shapes_and_each_picture_once():
    sizes = [(100, 200), (200, 100)] * 8 + [(100, 200)]
    pictures = (Annotation("", str(i), size, []) for i, size in enumerate(sizes))
    batches = AspectBatches(build_index(pictures, Problems()), Recipe(batch_size=4), Transform())
    first, second = (
        [[int(draw.pictures[0].image) for draw in batch] for batch in batches] for _ in range(2)
    )
    assert sorted(picture for batch in first for picture in batch) == list(range(17))
    assert all(len({picture % 2 for picture in batch}) == 1 for batch in first)
    assert first != second


@pytest.mark.parametrize(("use_difficult", "labels"), [(False, [-1, 1]), (True, [2, 1])])
def test_difficult_boxes_reach_the_model_as_ignored(tmp_path, use_difficult, labels):
    xml = voc_xml([("b", 1, 1, 9, 9, "<difficult>1</difficult>"), ("a", 2, 2, 8, 8)])
    index = read_split(str(write_voc(tmp_path, {"x": xml})), "trainval")
    (batch,) = training_loader(index, Transform(), Recipe(use_difficult=use_difficult), CPU, 0)
    assert batch.labels.tolist() == [labels]


@pytest.fixture
def archives(tmp_path, web_server, monkeypatch):
    """Stand-ins for VOC2007's two archives, on loopback."""
    folder, port = web_server
    for year, split in (("2007", "trainval"), ("2007-test", "test")):
        root = write_voc(tmp_path / split, {split: voc_xml()}, {split: [split]})
        with tarfile.open(folder / f"{split}.tar", "w") as archive:
            archive.add(root, "VOCdevkit/VOC2007")
        md5 = hashlib.md5((folder / f"{split}.tar").read_bytes()).hexdigest()
        url = f"http://127.0.0.1:{port}/{split}.tar"
        entry = {"url": url, "filename": f"{split}.tar", "md5": md5}
        monkeypatch.setitem(DATASET_YEAR_DICT, year, entry)
    return folder


def test_voc2007_is_fetched_once(archives):
    assert [index and len(index) for index in training_data("voc2007")[:3]] == [1, None, 1]
    (archives / "test.tar").unlink()
    assert len(read_split("voc2007", "test")) == 1


@pytest.mark.parametrize("fault", [Path.unlink, lambda path: path.write_bytes(b"cut short")])
def test_a_failed_download_leaves_no_half_data_set(archives, fault):
    whole = (archives / "test.tar").read_bytes()
    fault(archives / "test.tar")
    with pytest.raises(UserError, match=r"cannot fetch .*test\.tar"):
        training_data("voc2007")
    (archives / "test.tar").write_bytes(whole)
    assert training_data("voc2007").test


def test_the_demo_data_is_varied_and_repeats(tmp_path):
    for name in ("a", "b"):
        write_demo(tmp_path / name, {"train": 20})
    index, again = (read_split(name, "train") for name in ("a", "b"))
    np.testing.assert_array_equal(index.boxes, again.boxes)
    assert len(index.label_names) == 4
    widths = index.boxes[:, 2] - index.boxes[:, 0]
    assert widths.max() > 3 * widths.min()
    boxes = [torch.from_numpy(index.boxes[index.rows(i)]) for i in range(20)]
    assert sum(bool(bbox_iou(b, b).triu(1).any()) for b in boxes) >= 5


def stems(index):
    return {Path(path).stem for path in index.images}


@pytest.mark.parametrize("lone", [{}, {"test": None}, {"default": None}])
def test_made_splits_stay_put_when_pictures_are_added(tmp_path, lone):
    made = []
    for count in (100, 150):
        names = dict.fromkeys((f"p{i}" for i in range(count)), voc_xml())
        root = write_voc(tmp_path / str(count), names, dict.fromkeys(lone, names))
        made.append([stems(index) for index in training_data(root)[:3]])
        assert stems(read_split(root, "made-test")) == made[-1][2]
    assert all(before < after for before, after in zip(*made, strict=True))
    assert sum(map(len, made[1])) == len(set.union(*made[1])) == 150
    assert 105 < len(made[1][0]) < 135


def test_a_few_pictures_all_train(tmp_path):
    for i in range(12):
        assert len(training_data(write_voc(tmp_path / str(i), {str(i): voc_xml()})).train) == 1


def test_a_copy_under_another_name_is_still_shared(tmp_path, caplog):
    write_voc(tmp_path, dict.fromkeys("abcd", voc_xml()), {"train": "a", "val": "bc", "test": "d"})
    for name in "bd":
        shutil.copy("JPEGImages/a.jpg", f"JPEGImages/{name}.jpg")
    assert [stems(index) for index in training_data(tmp_path)[:3]] == [{"a"}, {"c"}, {"d"}]
    assert "1 test picture(s) are trained on too" in caplog.text


def test_workers_get_no_copy_of_the_index(tiny_data):
    loader = training_loader(read_split(tiny_data, "train"), Transform(), Recipe(), CPU, 0)
    assert len(pickle.dumps((loader.dataset, loader.collate_fn))) < 500
