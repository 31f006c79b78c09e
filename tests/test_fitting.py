import numpy as np
import pytest

from config import PRESETS, ModelConfig
from model.coverage import anchor_coverage
from utils.fitting import Objects, fit_epochs
from utils.flags import fill
from utils.settings import fit_to_data


def objects(side, ratio, picture, count=300):
    rng = np.random.default_rng(0)
    extents = side * rng.uniform(0.6, 1.4, (count, 2)) * [ratio**-0.5, ratio**0.5]
    corners = rng.random((count, 2)) * (np.array(picture[::-1]) - extents)
    boxes = np.hstack([corners, corners + extents]).astype(np.float32)
    return Objects(boxes, np.zeros(count, int), np.tile(picture, (count, 1)))


def fitted(data, **flags):
    settings = PRESETS["fast"] | flags
    return fill(ModelConfig, settings | fit_to_data(settings, flags, 100, data))


@pytest.mark.parametrize(
    "kind",
    [
        (300, 1, (600, 800)),
        (13, 0.5, (1080, 1920)),
        (6, 1, (128, 128)),
        (60, 12, (900, 700)),
        (20, 0.1, (100, 2000)),
    ],
)
def test_fitted_anchors_cover_the_boxes(kind):
    data = objects(*kind)
    assert anchor_coverage(fitted(data), data)[0] < 0.05


def test_small_objects_get_larger_pictures_and_a_finer_map():
    large, small, tiny = (fitted(objects(side, 1, (1000, 1000))) for side in (400, 60, 8))
    assert large.max_size < small.max_size < tiny.max_size
    assert (large.strides, small.strides, tiny.strides) == ((16,), (8,), (4,))


def test_flags_are_never_overruled():
    config = fitted(objects(30, 1, (500, 500)), min_size=200, anchor_sizes=(9,))
    assert (config.min_size, config.anchor_sizes) == (200, (9,))
    assert config.max_size >= 400


def test_few_pictures_get_more_epochs():
    assert fit_epochs(3) > fit_epochs(200) > fit_epochs(5000) == fit_epochs(50000) > 1
