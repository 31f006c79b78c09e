"""Tiles: their geometry, the merging across seams, and the pictures that training gets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import read_split, voc_xml, write_voc
from PIL import Image
from skimage.measure import label, regionprops

from config import ModelConfig
from data.tiles import cut_tiles
from model import load_model
from model.inference import Predictor, Sighting
from utils.images import read_image
from utils.structures import Detections
from utils.tiling import tiles_of


@pytest.mark.parametrize("size", [(100, 100), (101, 100), (90, 1000), (1777, 2050)])
def test_some_tile_answers_for_every_box(size):
    rng, extent = np.random.default_rng(0), np.array(size[::-1])
    sides = extent * np.exp(rng.uniform(-6, 0, (3000, 1)) + rng.uniform(-1, 0, (3000, 2)))
    corners = rng.choice([0, 1, *rng.random(200)], (3000, 2)) * (extent - sides)
    boxes, answered = np.concatenate([corners, corners + sides], 1), np.zeros(3000, bool)
    for tile in tiles_of(size, 100):
        inside = (boxes[:, :2] >= tile.window[:2]) & (boxes[:, 2:] <= np.add(tile.window[2:], 1e-6))
        answered |= inside.all(1) & tile.answers_for(boxes)
    assert answered.all()


class Blobs(Predictor):
    """Finds every bright patch that it is shown, cut or whole, the smaller ones more surely."""

    label_names, config = ("blob",), replace(ModelConfig(), tile=100)

    def look(self, image, score_thresh, precision):
        regions = regionprops(label(image[0].numpy() > 128))
        boxes = torch.tensor([region.bbox for region in regions]).view(-1, 4)[:, [1, 0, 3, 2]]
        scores = torch.tensor([0.6 + 0.3 / region.area for region in regions])
        found = Detections(boxes.float(), torch.zeros(len(boxes), dtype=torch.int64), scores)
        return Sighting(found, torch.zeros(0, 4))


def test_an_object_on_a_seam_gives_one_whole_box():
    boxes = [[x, y, x + 9, y + 12] for x in range(0, 890, 31) for y in (0, 67, 95)]
    boxes += [[50, 130, 120, 190], [200, 150, 560, 500], [600, 120, 900, 126]]
    image = torch.zeros(3, 500, 900, dtype=torch.uint8)
    for x1, y1, x2, y2 in boxes:
        image[:, y1:y2, x1:x2] = 255
    (found,) = Blobs().predict(image)
    assert sorted(found.boxes.int().tolist()) == sorted(boxes)


def test_training_tiles_show_their_boxes(tmp_path):
    boxes = [(11, 11, 20, 20), (91, 41, 130, 80)]
    write_voc(tmp_path / "d", {"x": voc_xml([("a", *box) for box in boxes], (175, 100))})
    picture = Image.new("RGB", (175, 100))
    for x1, y1, x2, y2 in boxes:
        picture.paste("white", (x1 - 1, y1 - 1, x2, y2))
    picture.save("d/JPEGImages/x.jpg", quality=100)

    tiles = cut_tiles(read_split("d", "trainval"), 100, tmp_path / "tiles")
    assert tiles.sizes.tolist() == [[100, 100], [100, 100], [100, 175]]
    assert tiles.owners.tolist() == [0, 0, 1, 2, 2]
    assert tiles.crowd.tolist() == [False, True, False, True, False]  # a sliver, and a small one
    for tile in range(3):
        regions = regionprops(label(read_image(tiles.file(tile))[..., 0] > 128))
        shown = [[x1, y1, x2, y2] for y1, x1, y2, x2 in (region.bbox for region in regions)]
        assert shown == tiles.boxes[tiles.rows(tile)].tolist()


def test_the_checkpoint_remembers_the_tiles(frcnn, tiny_data):
    flags = "--model=demo --min-size=48 --epoch=1 --pretrained=False --visdom=False --tile=240"
    code, _, err = frcnn("train", f"--data={tiny_data}", "--out=run", *flags.split())
    assert (code, "6 pictures in 18 tiles" in err) == (0, True)
    assert load_model("run/last.pt").config.tile == 240
