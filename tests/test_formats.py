"""COCO, YOLO and TFRecord, as tools and people really lay them out."""

import gzip
import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, read_split, shared, voc_xml, write_noise, write_voc
from PIL import Image

from data.sources import Sources
from data.tfrecord import encode_example, frame, read_records
from utils.messages import UserError

DOG = ("dog", 10, 15, 50, 45)
ROW = "1 0.375 0.5 0.5 0.5"


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def coco(file_name="x.jpg", categories=((0, "animals"), (7, "dog")), **entry):
    annotation = {"id": 1, "image_id": 5, "category_id": 7, "bbox": [10, 15, 40, 30], **entry}
    content = {
        "images": [{"id": 5, "file_name": file_name, "width": 80, "height": 60}],
        "annotations": [annotation],
        "categories": [{"id": number, "name": name} for number, name in categories],
    }
    return json.dumps(content)


@pytest.mark.parametrize(
    ("labels", "picture", "name", "data", "split"),
    [
        ("annotations/instances_val2017.json", "val2017/x.jpg", "x.jpg", ".", "val2017"),
        ("annotations/instances_val2017.json", "images/val2017/x.jpg", "x.jpg", None, "val2017"),
        ("annotations/instances_default.json", "images/default/x.jpg", "x.jpg", ".", "default"),
        ("valid/_annotations.coco.json", "valid/x.jpg", "x.jpg", ".", "valid"),
        ("labels.json", "data/x.JPG", "x.jpg", None, "all"),
        ("result.json", "images/b/x.png", "C:\\Users\\me\\images\\b\\x.png", ".", "all"),
    ],
)
def test_coco_layouts(tmp_path, labels, picture, name, data, split):
    write(labels, coco(name))
    write("annotations/captions_val2017.json" if "instances" in labels else "notes.json", "{}")
    write_noise(tmp_path / picture)
    if split != "all":  # another split's picture of the same name would clip the box
        write_noise(tmp_path / "train2017/x.jpg", (20, 20))
    assert contents(data or labels) == {split: {"x": [DOG]}}
    assert read_split(data or labels, split).images.tolist() == [os.path.join(".", picture)]


@pytest.mark.parametrize(
    "content",
    [
        coco().encode("utf-8-sig"),
        coco().encode("utf-16"),
        coco(categories=[(7, " dog\0")]),
        coco(image_id="5", category_id=7.0, bbox=["10", "15", "40.0", "30"], iscrowd=False),
        coco(bbox=[50, 45, -40, -30], segmentation={"counts": "abc"}, area=None),
        coco(categories=[(0, "dog"), (90, "cat")], category_id=0),
    ],
)
def test_coco_as_people_save_it(tmp_path, content):
    write("a.json", content)
    write_noise(tmp_path / "x.jpg")
    assert contents(".") == {"all": {"x": [DOG]}}


def test_coco_splits_that_number_their_classes_differently(tmp_path):
    write("train/a.json", coco(categories=[(1, "cat"), (7, "dog")], category_id=1, iscrowd=1))
    write("test/a.json", coco(categories=[(1, "Dog")], category_id=1))
    train, test = (read_split(".", split) for split in ("train", "test"))
    assert (train.label_names, test.label_names) == (("cat",), ("Dog",))
    assert (train.crowd.tolist(), train.difficult.tolist()) == ([True], [True])


def test_a_missing_picture_is_not_taken_from_another_split(tmp_path):
    for split in ("train", "test"):
        write(f"{split}/a.json", coco())
    write_noise(tmp_path / "train/x.jpg")
    with pytest.raises(UserError, match=r"test/x\.jpg: .*No such file"):
        Sources(".").for_training()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (coco()[:-30], "broken JSON"),
        (coco(category_id=3), "x.jpg: category_id 3 has no name"),
        (coco(categories=[(7, None)]), "category_id 7 has no name"),
        (coco(bbox=[1, 2, 3]), "bbox of four numbers"),
        (coco(bbox=[1, 2, 3, float("nan")]), "bbox of four numbers"),
        (coco(categories=[(7, "a"), (7, "b")]), "the same id"),
        ('{"categories": []}', "'images' is missing"),
        ('{"categories": ' + "[" * 200_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_bad_coco_names_the_file_and_the_cause(content, cause):
    write("a.json", content)
    with pytest.raises(UserError, match=rf"a\.json: .*{cause}"):
        contents("a.json")


@pytest.mark.parametrize(
    "settings",
    [
        "train: train/images\nval: valid/images\nnames: [no, dog]",
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [no, dog]",
        "path: E:\\sets\\mine\ntrain: train\\images\nval: [valid]\ntest:\nnames: {1: dog, 0: no}",
        "\ufefftrain: /content/mine/train/images\r\nval: list.txt\r\nnames:\r\n- no\r\n- dog\r\n",
        "path: ../original\ntrain: train/images\nval: valid/images\nnames: [no, dog]",
    ],
)
@pytest.mark.parametrize("data", ["mine", "mine/any.yml"])
def test_yolo_yaml_files(tmp_path, settings, data):
    write("mine/any.yml", settings)
    write("mine/list.txt", "./valid/images/b.jpg\n\n")
    for split, name in (("train", "a"), ("valid", "b")):
        write_noise(tmp_path / f"mine/{split}/images/{name}.jpg")
        write_noise(tmp_path / f"original/{split}/images/other.jpg")
        write(f"mine/{split}/labels/{name}.txt", ROW)
    assert contents(data) == {"train": {"a": [DOG]}, "val": {"b": [DOG]}}
    assert read_split(data, "val").label_names == ("no", "dog")


@pytest.mark.parametrize(
    "rows",
    [
        f"\ufeff{ROW}\r\n\r\n",
        "1.0\t.375  5e-1 0.5 0.5 ",
        "1 0.125 0.5 0.3 0.25 0.625 0.6 0.4 0.75",
        f"{ROW}\n0 0.5 0.5 0 0",
    ],
)
@pytest.mark.parametrize(
    ("pictures", "labels"), [(".", "."), ("images", "labels"), ("Imgs", "Labels")]
)
def test_yolo_rows_and_classes_txt(tmp_path, rows, pictures, labels):
    write(f"{labels}/classes.txt", "cat\r\ndog\r\n\r\n")
    write(f"{labels}/a.b.txt", rows)
    for name in ("a.b.png", "nothing.jpg"):
        write_noise(tmp_path / pictures / name)
    assert contents(".") == {"all": {"a.b": [DOG], "nothing": []}}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2, which has no name"),
        ("1 30 30 40 30", "not in shares"),
        ("1 0,5 0,5 0,1 0,1", "not all numbers"),
        ("1 0.5 0.5 0.1 0.1 0.9", "6 numbers"),
        ("1 nan 0.5 0.1 0.1", "not in shares"),
    ],
)
def test_bad_yolo_names_the_line(tmp_path, row, cause):
    write("classes.txt", "cat\ndog")
    write("a.txt", f"{ROW}\n{row}")
    write_noise(tmp_path / "a.jpg")
    with pytest.raises(UserError, match=rf"a\.txt: line 2 .*{cause}"):
        contents(".")


def record(tmp_path, name, texts, numbers):
    write_noise(tmp_path / "scratch.jpg")
    corners = {"xmin": 0.125, "ymin": 0.25, "xmax": 0.625, "ymax": 0.75}
    picture = {"image/encoded": [(tmp_path / "scratch.jpg").read_bytes()], "image/filename": name}
    floats = {f"image/object/bbox/{key}": [value] for key, value in corners.items()}
    return frame(encode_example(bytes=picture | texts, floats=floats, ints=numbers))


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        ({"image/object/class/text": [b"dog"]}, {"image/object/difficult": [1]}),
        ({}, {"image/object/class/label": [2], "image/object/is_crowd": [1]}),
        ({"image/object/bbox/label_text": [b"dog"]}, {"image/object/bbox/difficult": [1]}),
    ],
)
def test_tfrecord_schemas_and_shards(tmp_path, texts, numbers):
    write("d/map.pbtxt", "item { name: '/m/0' id: 2 display_name: \"dog\" }")
    for i, name in enumerate([b"a.jpg", b"../b.jpg"]):
        write(f"d/pets_train.record-0000{i}-of-00002", record(tmp_path, [name], texts, numbers))
    write("d/voc_2007_test_000.tfrecord", record(tmp_path, [], texts, numbers))
    expected = {"train": {"a": [DOG], "b": [DOG]}, "test": {"voc_2007_test_000-1": [DOG]}}
    assert contents("d") == expected
    assert contents("d/pets_train.record-00001-of-00002") == {"train": expected["train"]}
    assert read_split("d", "train").difficult.all()


def test_our_framing_is_tensorflows():
    path = shared("data/raccoon-tfrecord/test.record")
    assert b"".join(frame(each) for _, each in read_records(path)) == path.read_bytes()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda whole: whole[:-9], "cut short"),
        (lambda whole: whole[:500] + bytes(9) + whole[509:], "damaged"),
        (gzip.compress, "compressed"),
        (lambda whole: frame(b"\xff\xff"), "record 1: needs image/encoded"),
    ],
)
def test_bad_tfrecords(tmp_path, spoil, cause):
    write("a.record", spoil(record(tmp_path, [], {"image/object/class/text": [b"dog"]}, {})))
    with pytest.raises(UserError, match=rf"a\.record: .*{cause}"):
        contents("a.record")


@pytest.mark.parametrize(
    ("data", "split", "xml", "xml_split"),
    [("voc-yolo", "train", "voc-sample", "val"), ("raccoon-tfrecord", "test", "raccoon", "all")],
)
def test_two_formats_of_the_same_real_pictures_agree(data, split, xml, xml_split):
    expected = contents(shared(f"data/{xml}"))[xml_split]
    for stem, boxes in contents(shared(f"data/{data}"))[split].items():
        for name, *corners in boxes:
            same_class = [box[1:] for box in expected[stem] if box[0] == name]
            assert np.abs(np.subtract(same_class, corners)).max(1).min() <= 1.01


def test_input_past_the_limits_is_refused_unread(tmp_path):
    def refused(cause):
        with pytest.raises(UserError, match=cause):
            Sources("d").for_training()

    xml = write_voc(tmp_path / "d", {"x": voc_xml()}) / "Annotations/x.xml"
    os.truncate(xml, 2**33)
    refused("over the limit of 8 MB")
    xml.rename(labels := xml.with_suffix(".json"))
    refused("over the limit of 2048 MB")
    labels.unlink()
    xml.write_text("<annotation>" + "<a>" * 5000 + "</a>" * 5000 + "</annotation>")
    refused("nested over the limit")
    xml.write_text('<!DOCTYPE annotation [<!ENTITY a "b">]><annotation>&a;</annotation>')
    refused("entities")

    xml.write_text(voc_xml())
    Image.new("L", (1, 1)).save(picture := tmp_path / "d/JPEGImages/x.jpg", "PNG")
    png = picture.read_bytes()
    header = b"IHDR" + struct.pack(">II", 17000, 17000) + png[24:29]
    picture.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    refused("over the limit of 256,000,000 pixels")
    (tmp_path / ("d/" * 15)).mkdir(parents=True)
    refused("12 folders deep")


@pytest.mark.parametrize(
    ("name", "present"),
    [("cam1/x.jpg", ["cam1/y.jpg", "cam2/x.jpg"]), ("x.jpg", ["images/y.jpg", "masks/x.png"])],
)
def test_a_namesake_never_stands_in_for_a_missing_picture(tmp_path, name, present):
    write("a.json", coco(name))
    for picture in present:
        write_noise(tmp_path / picture)
    with pytest.raises(UserError, match="No such file"):
        Sources(".").for_training()


def test_official_coco_is_not_paired_with_its_masks(tmp_path):
    write("annotations/instances_val2017.json", coco())
    write_noise(tmp_path / "val2017/x.jpg")
    write_noise(tmp_path / "annotations/panoptic_val2017/x.png", (20, 20))
    assert contents("annotations/instances_val2017.json") == {"val2017": {"x": [DOG]}}


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        (["train.json", "dev.json"], ["dev", "train"]),
        (["batch1.json", "batch2.json"], ["all"]),
        (["trainset/a.json", "testset/a.json"], ["testset", "trainset"]),
        (["train/test-strips.json", "valid/test-strips.json"], ["train", "valid"]),
        (["training_demo/train/a.json", "training_demo/test/a.json"], ["test", "train"]),
        (["instances_train.json", "val.json", "captions_val.json"], ["train", "val"]),
        (["cat/a.json", "train/a.json"], ["all"]),
    ],
)
def test_splits_from_names(files, splits):
    for file in files:
        write(file, coco())
    assert Sources(".").splits == splits


def test_darknet_lists_and_label_studios_notes(tmp_path, caplog):
    write("obj.names", "cat\ndog")
    write("notes.json", '{"categories": [], "info": {}}')
    write("obj/lost.txt", ROW)
    for split, name in (("train", "a"), ("test", "b")):
        write(f"{split}.txt", f"data/obj/{name}.jpg")
        write(f"obj/{name}.txt", ROW)
        write_noise(tmp_path / f"obj/{name}.jpg")
    assert contents(".") == {"train": {"a": [DOG]}, "test": {"b": [DOG]}}
    assert "no picture were passed over: ./obj/lost.txt" in caplog.text


@pytest.mark.parametrize(
    "paths",
    [
        "train: ../train/images\ntest: ../test/images",
        "train: /day/train/images\nval: /night/train/images",
        "train: /content/mine/train",
    ],
)
def test_a_yolo_path_never_lands_on_other_data(tmp_path, paths):
    write("mine/data.yaml", f"{paths}\nnames: [dog]")
    for picture in ("mine/train/images/a.jpg", "test/images/b.jpg"):
        write_noise(tmp_path / picture)
    assert contents("mine") == {"train": {"a": []}}


def test_a_rotated_box_becomes_the_box_around_it(tmp_path):
    write("coco/a.json", coco(attributes={"rotation": 90}))
    turn = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    write_voc(tmp_path / "voc", {"x": voc_xml([("dog", 11, 16, 50, 45, turn)])}, {})
    assert contents("coco") == contents("voc") == {"all": {"x": [("dog", 15, 10, 45, 50)]}}


def test_two_label_maps_are_not_guessed_between(tmp_path):
    write("d/a-00000-of-00001", record(tmp_path, [], {}, {"image/object/class/label": [1]}))
    for name in ("cat", "person"):
        write(f"d/{name}.pbtxt", f"item {{ id: 1 name: '{name}' }}")
    with pytest.raises(UserError, match=r"cat\.pbtxt or .*person\.pbtxt"):
        contents("d")


def test_lists_for_single_classes_alone_and_whatever_is_left_out(tmp_path, caplog):
    lists = {"cat_train": ["a 1", "b -1"], "dog_train": "c", "val": "d", "extra": "e"}
    write_voc(tmp_path, dict.fromkeys("abcdef", voc_xml()), lists)
    assert len(Sources(".").for_training().train) == 3
    assert "'extra', has no role" in caplog.text
    assert "are in no split: ./Annotations/f.xml" in caplog.text
