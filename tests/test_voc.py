import numpy as np
import pytest
import torch
from helpers import contents, shared, voc_xml, write_noise, write_voc
from PIL import Image

from data import VOC_BBOX_LABEL_NAMES, VOCBboxDataset
from data.sources import Sources
from utils.messages import UserError

CLEAN = voc_xml()
PART = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin></bndbox></part>"


def assert_reads_as_clean(root):
    dataset = VOCBboxDataset(root)
    assert (len(dataset), dataset.label_names) == (1, ("dog",))
    image, boxes, labels = dataset.get_example(0)
    assert (image.shape, image.dtype, boxes.dtype) == ((3, 60, 80), torch.uint8, torch.float32)
    assert (boxes.tolist(), labels.tolist()) == ([[10, 20, 40, 50]], [0])


def test_every_split_of_voc_has_the_usual_classes():
    root = shared("data/voc-sample")
    assert Sources(str(root)).splits == ["train", "trainval", "val"]
    assert VOCBboxDataset(root, "val").label_names == VOC_BBOX_LABEL_NAMES
    assert VOCBboxDataset(root).index.difficult.sum() == 106


def test_difficult_boxes_and_empty_pictures(tmp_path):
    xml = voc_xml([("b", 1, 1, 9, 9, "<difficult>1</difficult>"), ("a", 2, 2, 8, 8)])
    write_voc(tmp_path, {"x": xml, "y": voc_xml([])})
    assert VOCBboxDataset(tmp_path).get_example(0)[2].tolist() == [0]
    assert VOCBboxDataset(tmp_path)[-1][1].shape == (0, 4)
    *_, labels, difficult = VOCBboxDataset(tmp_path, use_difficult=True, return_difficult=True)[0]
    assert (labels.tolist(), difficult.tolist()) == ([1, 0], [True, False])


def test_class_names(tmp_path):
    names = ["Red cell", "red  CELL", "Red cell", "細胞", "ant"]
    write_voc(tmp_path, {"x": voc_xml([(name, 1, 1, 9, 9) for name in names])})
    assert VOCBboxDataset(tmp_path).label_names == ("ant", "Red cell", "細胞")
    chosen = VOCBboxDataset(tmp_path, label_names=["細胞", "other", "RED CELL", "Ant"])
    assert chosen[0][2].tolist() == [2, 2, 2, 0, 3]
    with pytest.raises(UserError, match=r"x\.jpg: its class 'ant'"):
        VOCBboxDataset(tmp_path, label_names=["Red cell", "細胞"])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        f'\n<?xml version="1.0"?>{CLEAN}'.encode(),
        CLEAN.replace("<annotation>", '<annotation xmlns="urn:voc" verified="yes">').encode(),
        voc_xml([("\n dog ", " 11.0", "21.00", "4e1", 50, "<difficult/>", PART)]).encode(),
        voc_xml([("dog", 40, 50, 11, 21)]).encode(),
        voc_xml([("dog", 11, 21, 40, 50), ("dog", 5, 5, 5, 5), ("dog", 90, 5, 99, 9)]).encode(),
        voc_xml(size=None).encode(),
        voc_xml(size=(0, 0)).encode(),
        voc_xml(size=(30, 30), head="<filename>old.png</filename>").encode(),
    ],
)
def test_xml_as_people_save_it(tmp_path, content):
    write_voc(tmp_path, {"x": ""})
    (tmp_path / "Annotations/x.xml").write_bytes(content)
    assert_reads_as_clean(tmp_path)


@pytest.mark.parametrize(
    "line", ["\ufeffa b.1\r\n\r\n", "a b.1  1", "a b.1\na b.1", "C:\\pictures\\a b.1.jpg"]
)
def test_folders_as_people_save_them(tmp_path, line):
    root = write_voc(tmp_path / "é [1]/VOCdevkit/Mine", {"a b.1": CLEAN}, {"trainval": [line]})
    (root / "JPEGImages/a b.1.jpg").rename(root / "JPEGImages/a b.1.JPEG")
    for stray in ("Annotations/._a b.1.xml", "JPEGImages/.DS_Store", "ImageSets/Main/._val.txt"):
        (root / stray).write_bytes(b"\0\5\26\xff")
    assert_reads_as_clean(tmp_path / "é [1]")


def test_repairs_are_reported_once(tmp_path, caplog):
    xml = voc_xml([("dog", 0, 0, 200, 30)])
    write_voc(tmp_path, {"x": xml, "y": xml})
    assert VOCBboxDataset(tmp_path)[0][1].tolist() == [[0, 0, 80, 30]]
    assert [message.split(":")[0] for message in caplog.messages] == [
        "2 box(es) past the edge were clipped"
    ]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled_upright", [False, True])
def test_boxes_land_on_objects_in_rotated_photographs(tmp_path, orientation, labelled_upright):
    stored = np.zeros((60, 80), np.uint8)
    stored[20:50, 10:30] = 255
    upright = {5: stored.T, 6: np.rot90(stored, -1), 7: np.rot90(stored, 2).T, 8: np.rot90(stored)}

    def bounds(pixels):
        ys, xs = np.nonzero(pixels > 127)
        return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]

    seen = upright[orientation] if labelled_upright else stored
    x1, y1, x2, y2 = bounds(seen)
    write_voc(tmp_path, {"x": voc_xml([("dog", x1 + 1, y1 + 1, x2, y2)], seen.shape[::-1])})
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / "JPEGImages/x.jpg", exif=exif)

    image, boxes, _ = VOCBboxDataset(tmp_path)[0]
    assert boxes[0].tolist() == bounds(image[0].numpy()) == bounds(upright[orientation])


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        (CLEAN[:-20], "broken XML"),
        ("", "broken XML"),
        ("<annotations><image/></annotations>", "not a VOC annotation"),
        (voc_xml([("dog", "1,5", 2, 30, 40)]), "<xmin> of a 'dog' is '1,5'"),
        (voc_xml([("dog", 1, 2, "nan", 40)]), "<xmax> of a 'dog' is 'nan'"),
        (voc_xml([("dog", 1, "", 30, 40)]), "<ymin> of a 'dog' is missing"),
        (voc_xml([("dog", 0.1, 0.2, 0.6, 1)]), "in shares of the picture"),
        (voc_xml([("", 1, 2, 30, 40)]), "no <name>"),
        (voc_xml([("dog", 1, 2, 30, 40, "<difficult>maybe</difficult>")]), "'maybe'"),
    ],
)
def test_bad_xml_names_the_file_and_the_cause(tmp_path, xml, cause):
    write_voc(tmp_path, {"fine": CLEAN, "x": xml})
    with pytest.raises(UserError, match=rf"x\.xml: .*{cause}"):
        VOCBboxDataset(tmp_path)


def test_what_is_ambiguous_or_absent_is_named(tmp_path):
    root = write_voc(tmp_path / "one", {"x": CLEAN}, {"train": ["x"], "val": ["gone"]})
    with pytest.raises(UserError, match="no split 'test', only train, val"):
        VOCBboxDataset(root, "test")
    with pytest.raises(UserError, match=r"val\.txt: lists 'gone'"):
        VOCBboxDataset(root, "val")
    Image.new("RGB", (9, 9)).save(root / "JPEGImages/x.png")
    with pytest.raises(UserError, match=r"could label .*x\.jpg or .*x\.png"):
        VOCBboxDataset(root, "train")
    write_voc(tmp_path / "two", {"x": CLEAN})
    with pytest.raises(UserError, match="several data sets"):
        VOCBboxDataset(tmp_path)


@pytest.mark.parametrize(
    ("xml", "picture", "data", "splits"),
    [
        ("d/{}.xml", "d/{}.jpg", "d", ["all"]),
        ("d/labels/{}.xml", "d/Photos/{}.PNG", "d", ["all"]),
        ("d/boxes/{}.xml", "d/day one/{}.jpeg", "d", ["all"]),
        ("d/annotations/{}.xml", "d/images/{}.jpg", "d/annotations", ["all"]),
        ("d/{}/x.xml", "d/{}/x.jpg", "d", ["train", "valid"]),
        ("d/xmls/{}/x.xml", "d/images/{}/x.jpg", "d", ["train", "valid"]),
    ],
)
def test_xml_beside_or_near_its_picture(tmp_path, xml, picture, data, splits):
    for name, width in (("train", 30), ("valid", 35)):  # each box is clipped by its own picture
        write_noise(tmp_path / picture.format(name), (width, 60))
        (tmp_path / xml.format(name)).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / xml.format(name)).write_text(voc_xml(size=None))
    found = contents(data)
    assert list(found) == splits
    boxes = [box for split in found.values() for boxes in split.values() for box in boxes]
    assert boxes == [("dog", 10, 20, 30, 50), ("dog", 10, 20, 35, 50)]


def test_a_stated_filename_serves_where_the_names_differ(tmp_path):
    write_voc(tmp_path, {"x": voc_xml(head="<filename>C:\\old\\photo.jpg</filename>")})
    (tmp_path / "JPEGImages/x.jpg").rename(tmp_path / "JPEGImages/photo.JPG")
    write_noise(tmp_path / "SegmentationClass/x.png")
    assert contents(tmp_path) == {"trainval": {"photo": [("dog", 10, 20, 40, 50)]}}


def test_a_picture_shrunk_after_labelling_is_not_guessed_at(tmp_path):
    write_voc(tmp_path, {"x": voc_xml([("dog", 50, 50, 150, 110)], (160, 120))})
    with pytest.raises(UserError, match=r"x\.xml: its boxes fit the 160x120"):
        VOCBboxDataset(tmp_path)
