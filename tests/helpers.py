"""What several test files need."""

import os
import shutil
import socket
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from config import PRESETS, ModelConfig
from data.annotations import annotations_of
from data.sources import Sources
from model import build_model
from utils.flags import fill
from utils.structures import Sample, make_batch

ROOT = Path(__file__).resolve().parent.parent
SMALL = {"min_size": 96, "anchor_sizes": (16, 32, 64), "min_proposal_size": 2, "rois": 16}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def require(present, what):
    """Skip a test for want of something, except in CI, which must have it."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def shared(name):
    path = ROOT.parent / "shared" / name
    require(path.exists(), f"../shared/{name}")
    return path


def eventually(condition):
    for _ in range(6000):
        if result := condition():
            return result
        time.sleep(0.02)
    pytest.fail("it never happened")


@contextmanager
def chromium_page():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    require(path and find_spec("playwright"), "chromium and playwright")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags).new_page()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def random_boxes(*shape, height=200, width=300, largest=0.6):
    extent = torch.tensor([width, height])
    size = (0.03 + torch.rand(*shape, 2) * (largest - 0.03)) * extent
    corner = torch.rand(*shape, 2) * (extent - size)
    return torch.cat([corner, corner + size], -1)


def random_sample(height=96, width=128, boxes=3, largest=0.6):
    image = torch.randint(256, (3, height, width), dtype=torch.uint8)
    truth = random_boxes(boxes, height=height, width=width, largest=largest)
    return Sample(image, truth, torch.randint(3, (boxes,)), 1.0)


def random_batch(count=2, **options):
    return make_batch([random_sample(**options) for _ in range(count)])


def small_model(names=("a", "b", "c"), **changes):
    caps = {"test_proposals": 30, "detections": 30}
    return preset_model("demo", names, **caps | SMALL | changes)


def preset_model(preset, names=("a", "b", "c"), pretrained=False, **changes):
    return build_model(names, fill(ModelConfig, PRESETS[preset] | changes), pretrained)


def assert_has_detections(found, expected, pixels=0.1, score=1e-3):
    """Each expected one has a twin. Order is not compared, as near ties may swap."""
    (boxes, labels, scores), (their_boxes, their_labels, their_scores) = found, expected
    assert len(their_boxes)
    twins = (their_boxes[:, None] - boxes).abs().amax(-1) <= pixels
    twins &= (their_labels[:, None] == labels) & ((their_scores[:, None] - scores).abs() <= score)
    assert twins.any(1).all(), f"{(~twins.any(1)).sum()} of {len(twins)} are missing"


def voc_xml(objects=(("dog", 11, 21, 40, 50),), size=(80, 60), head=""):
    """Objects are (name, xmin, ymin, xmax, ymax), and perhaps more XML. Size is width, height."""
    if size:
        head += f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    items = "".join(
        f"<object><name>{name}</name>{''.join(more)}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2, *more in objects
    )
    return f"<annotation>{head}\n{items}</annotation>"


def write_noise(path, size=(80, 60)):
    """A picture that is like no other of another name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(
        list(f"{path.parent.parent.name}/{path.parent.name}/{path.name}".encode())
    )
    Image.fromarray(rng.integers(256, size=(size[1], size[0], 3), dtype=np.uint8)).save(path)


def read_split(data, split):
    return Sources(str(data)).for_scoring(split).pictures


def contents(data):
    """{split: {picture's stem: [(class, x1, y1, x2, y2), ...]}}, to a hundredth of a pixel."""
    sources = Sources(str(data))
    indexes = {split: sources.for_scoring(split).pictures for split in sources.splits}
    return {
        split: {
            Path(str(a.image)).stem: [(b.name, *(round(x, 2) for x in b[1:5])) for b in a.boxes]
            for a in annotations_of(index)
        }
        for split, index in indexes.items()
    }


def write_voc(root, annotations, splits=None, size=(80, 60)):
    """A VOC folder from {id: XML text}, with noise for pictures."""
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for name, xml in annotations.items():
        (root / f"Annotations/{name}.xml").write_text(xml, encoding="utf-8")
        write_noise(root / f"JPEGImages/{name}.jpg", size)
    for split, ids in ({"trainval": annotations} if splits is None else splits).items():
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(ids), encoding="utf-8")
    return root
