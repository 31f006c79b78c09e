import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from helpers import read_split
from torchvision import tv_tensors
from torchvision.transforms import v2

from config import Recipe
from data import Transform
from data.augment import AUGMENTATIONS, View, _overlapping_window
from data.loader import training_loader
from utils.messages import FileError
from utils.preprocess import to_tensor
from utils.sizing import Sizing
from utils.structures import IGNORE


def white_square(height=150, width=220):
    image = torch.zeros(3, height, width, dtype=torch.uint8)
    image[:, 30:90, 40:120] = 255
    return image, torch.tensor([[40.0, 30, 120, 90]]), torch.tensor([2])


@pytest.mark.parametrize(
    ("size", "resized", "scale"),
    [((375, 500), (600, 800), 1.6), ((100, 500), (200, 1000), 2), ((200, 8000), (25, 1000), 0.125)],
)
def test_sizes(size, resized, scale):
    sample = Transform()(white_square(*size))
    assert (sample.image.shape[1:], sample.scale) == (resized, scale)


@pytest.mark.parametrize("resize", ["keep", "warp"])
@pytest.mark.parametrize("augment", [*AUGMENTATIONS, "mosaic,crop,jitter,flip-both"])
def test_boxes_follow_the_pixels(augment, resize):
    transform = Transform(
        200, 400, "keep" if augment == "multi-scale" else resize, augment.split(",")
    )
    checked = 0
    for _ in range(30):
        image, boxes, labels, _ = transform(white_square())
        assert image.dtype == torch.uint8
        assert transform.resize == "keep" or image.shape == (3, 200, 200)
        assert labels.tolist() == [2] * len(boxes)
        for x1, y1, x2, y2 in boxes.round().int().tolist():
            assert 0 <= x1 < x2 <= image.shape[2]
            assert 0 <= y1 < y2 <= image.shape[1]
            assert (image[:, y1 + 3 : y2 - 3, x1 + 3 : x2 - 3] > 130).all()
            checked += 1
        if len(boxes) == 1 and "mosaic" not in augment:
            area = (boxes[0, 2:] - boxes[0, :2]).prod().item()
            assert (image[0] > image[0].max() * 0.6).sum().item() == pytest.approx(area, rel=0.15)
    assert checked > 15


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_the_number_of_views_is_as_stated(name):
    transform = Transform(60, 100, augment=[name])
    views = {transform(white_square()).image.numpy().tobytes() for _ in range(60)}
    assert len(views) == transform.views if transform.views else len(views) > 20


@pytest.mark.parametrize("name", AUGMENTATIONS)
@pytest.mark.parametrize(("size", "count"), [((1, 1), 1), ((3, 900), 1), ((50, 40), 0)])
def test_awkward_pictures(name, size, count):
    boxes = torch.tensor([[0.0, 0, size[1], size[0]]])[:count]
    example = (torch.zeros(1, *size, dtype=torch.uint8).expand(3, -1, -1), boxes, torch.ones(count))
    for _ in range(10):
        sample = Transform(32, 64, augment=[name])(example)
        assert sample.image.numel()
        assert (sample.boxes[:, 2:] > sample.boxes[:, :2]).all()


def test_a_crop_drops_what_it_mostly_cuts_off():
    boxes = torch.tensor([[0.0, 0, 30, 10], [0, 0, 14, 10], [0, 0, 14, 10], [0, 0, 9, 10]])
    view = View(white_square()[0], boxes, torch.tensor([0, 1, IGNORE, IGNORE]), Sizing())
    part = view.window(-5, 10, 50, 50)
    assert part.labels.tolist() == [0, IGNORE]
    assert part.boxes.tolist() == [[0, 5, 20, 15], [0, 5, 4, 15]]


def test_batches_depend_on_the_seed_alone(tiny_data):
    def batches(workers, seed):
        transform = Transform(48, augment=["mosaic", "crop", "colour", "flip"])
        recipe, cpu = Recipe(seed=seed, batch_size=2), torch.device("cpu")
        loader = training_loader(read_split(tiny_data, "train"), transform, recipe, cpu, workers)
        return [batch.images.numpy().tobytes() for _ in range(2) for batch in loader]

    state = torch.get_rng_state()
    assert batches(0, seed=1) == batches(2, seed=1) != batches(0, seed=2)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_names_a_picture_that_has_gone_bad(tiny_data, tmp_path, workers):
    index = read_split(shutil.copytree(tiny_data, tmp_path / "data"), "train")
    (picture := Path(index.file(2))).write_bytes(b"no picture")
    with pytest.raises(FileError, match=picture.name):
        list(training_loader(index, Transform(48), Recipe(), torch.device("cpu"), workers))


@pytest.mark.parametrize(
    ("name", "factor"),
    [("brightness", 1.12), ("contrast", 0.6), ("saturation", 1.4), ("hue", 0.05)],
)
def test_colour_follows_torchvision(monkeypatch, name, factor):
    image = to_tensor(skimage.data.chelsea())
    choice = defaultdict(lambda: None, {f"{name}_factor": factor})
    monkeypatch.setattr(v2.RandomPhotometricDistort, "make_params", lambda *_: choice)
    found = Transform(300, 451, augment="colour")((image, torch.zeros(0, 4), torch.zeros(0))).image
    three = (found, getattr(v2.functional, f"adjust_{name}")(image, factor), image)
    if name == "hue":  # ours keeps a pixel's mean, and torchvision's its largest value
        three = [
            to_tensor(np.array(v2.functional.to_pil_image(x).convert("HSV")))[0] for x in three
        ]
    found, expected, image = (x.float() for x in three)
    assert (found - expected).abs().median() <= (image - expected).abs().median() / 5


def test_crops_are_drawn_as_torchvisions_are():
    objects = torch.tensor([[20.0, 30, 120, 150], [200, 10, 230, 50]])
    boxes = tv_tensors.BoundingBoxes(objects, format="XYXY", canvas_size=(200, 300))
    whole = {"top": 0, "left": 0, "height": 200, "width": 300}
    theirs = [whole | v2.RandomIoUCrop().make_params([boxes]) for _ in range(300)]
    theirs = torch.tensor([[choice[key] for key in whole] for choice in theirs]).float()
    ours = torch.tensor([_overlapping_window(objects, 200, 300) for _ in range(1000)]).float()
    assert ((ours.mean(0) - theirs.mean(0)).abs() < 0.2 * theirs.std(0)).all()
