"""An exported file against the model that it came from."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import skimage.data
import torch
import torchvision
from helpers import ROOT, preset_model, small_model

from config import PRESETS
from model import save_model
from model.onnx.export import export_onnx
from model.onnx.pooling import TablePooling
from model.onnx.runtime import load_onnx, open_session
from utils.messages import UserError
from utils.preprocess import resize, to_tensor
from utils.sizing import sizing_of

SMALL = {"min_size": 96, "max_size": 160, "test_proposals": 40, "detections": 20}
QUICK = {
    "vgg16": {"head_width": 64, "anchor_sizes": (16, 32, 64)},
    "resnet101": {"backbone": "resnet18", "roi_size": 6},
    "resnet50_fpn": {"backbone": "resnet18", "pyramid_width": 32, "head_width": 64},
}
SWITCHES = [
    ("demo", {"soft_nms": True, "flip_test": True}),
    ("ssd300", {"backbone": "resnet18", "resize": "pad"}),
    ("ssd300", {"backbone": "resnet18", "resize": "crop"}),
    ("resnet50_fpn", {"corner_anchors": True, "roi_pooling": "align-shifted"}),
]


def opinionated(preset, **changes):
    """Scores that are far apart, so that rounding does not decide their order."""
    model = preset_model(preset, **SMALL | QUICK.get(preset, {}) | changes)
    for name, parameter in model.named_parameters():
        if "score" in name:
            torch.nn.init.normal_(parameter, std=0.1 if parameter.ndim > 1 else 1e-3)
    return model.eval()


def share_with_twins(found, expected, pixels, score):
    twins = (expected.boxes[:, None] - found.boxes).abs().amax(-1) <= pixels
    twins &= expected.labels[:, None] == found.labels
    return (
        (twins & ((expected.scores[:, None] - found.scores).abs() <= score)).any(1).float().mean()
    )


@pytest.mark.parametrize(("preset", "changes"), [*((preset, {}) for preset in PRESETS), *SWITCHES])
def test_every_preset_gives_the_same_detections_at_any_size(preset, changes):
    model, photograph = opinionated(preset, **changes), to_tensor(skimage.data.coffee())
    export_onnx(model, "a.onnx")
    exported = load_onnx("a.onnx")
    assert (exported.label_names, exported.config) == (model.label_names, model.config)

    for size in ((400, 600), (301, 170), (100, 900)):
        image = resize(photograph, sizing_of(model.config).shape(size))
        (found,), (expected,) = (m.predict(image, 0.01, "fp32") for m in (exported, model))
        assert len(found.boxes) == len(expected.boxes) > 0
        assert share_with_twins(found, expected, 0.1, 1e-3) >= 0.9
    (found,), (expected,) = (
        m.predict(resize(photograph, (150, 221)), 0.01, "fp32") for m in (exported, model)
    )
    assert share_with_twins(found, expected, 2, 0.03) >= 0.5  # an untrained model is touchy
    for size in ((1, 1), (2, 700), (30, 30)):
        (found,) = exported.predict(np.zeros((*size, 3), np.uint8), 0.01)
        assert ((found.boxes >= 0) & (found.boxes <= torch.tensor(size[::-1] * 2))).all()


def test_the_files_own_interface(frcnn, tmp_path):
    model = small_model(("Ünï", "b"))
    model.thresholds = (0.3, 0.6)
    save_model(model, "a.pt")
    for flags, thresholds in (([], [0.3, 0.6]), (["--score-thresh=0.9"], [0.9, 0.9])):
        assert frcnn("export", "--load-path=a.pt", "--out=new/a.onnx", *flags).code == 0
        session = open_session((tmp_path / "new/a.onnx").read_bytes())
        metadata = session.get_modelmeta().custom_metadata_map
        assert [json.loads(metadata[k]) for k in ("label_names", "thresholds")] == [
            ["Ünï", "b"],
            thresholds,
        ]
    ((name, kind, shape),) = ((i.name, i.type, i.shape) for i in session.get_inputs())
    assert (name, kind, shape) == ("image", "tensor(uint8)", ["height", "width", 3])
    scores = session.run(["boxes", "labels", "scores"], {"image": skimage.data.coffee()})[2]
    assert 0.01 < scores.min() < 0.9
    assert "is fixed" in frcnn("predict", "a.pt", "--load-path=new/a.onnx", "--min-size=99").err
    (tmp_path / "bad.onnx").write_bytes((tmp_path / "new/a.onnx").read_bytes()[:5000])
    assert "bad.onnx: not an ONNX file" in frcnn("predict", "a.pt", "--load-path=bad.onnx").err


def test_a_trained_model_scores_the_same_in_fp32_and_nearly_in_int8(frcnn, trained_run):
    weights = f"--load-path={trained_run / 'last.pt'}"
    assert frcnn("export", weights, "--out=a.onnx").code == 0
    outcome = frcnn("export", weights, "--out=b.onnx", "--int8", "--data=demo")
    assert (outcome.code, "in int8" in outcome.err) == (0, True)
    own, fp32, int8 = (
        json.loads(frcnn("eval", "--data=demo", "--json", "--precision=fp32", path).out)["map"]
        for path in (weights, "--load-path=a.onnx", "--load-path=b.onnx")
    )
    assert own > 0.25
    assert (fp32, int8) == (pytest.approx(own, abs=0.015), pytest.approx(own, abs=0.04))


@pytest.mark.parametrize(
    ("cells", "size"), [((37, 63), 7), ((1, 1), 7), ((16, 5), 1), ((9, 30), 14)]
)
def test_pooling_by_table_is_torchvisions(cells, size):
    x = torch.randint(256, (1, 5, *cells), dtype=torch.uint8)
    whole = 16 * torch.tensor(cells[::-1] * 2)
    shares = torch.rand(300, 2, 2).sort(1).values.flatten(1)
    shares[:3] = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]])
    rois = torch.nn.functional.pad(shares * whole, (1, 0))
    pooled = TablePooling(size, 1 / 16, max(cells))(x, rois, torch.tensor(9, dtype=torch.uint8))
    assert torch.equal(pooled - 9.0, torchvision.ops.roi_pool(x - 9.0, rois, size, 1 / 16))


@pytest.mark.parametrize(("preset", "flip_test"), [("vgg16", True), ("resnet101", False)])
def test_pooling_in_8_bits_changes_no_detection(monkeypatch, tiny_data, preset, flip_test):
    model = opinionated(preset, roi_pooling="max", flip_test=flip_test)
    pictures = sorted(map(str, tiny_data.rglob("*.jpg")))[:2]
    export_onnx(model, "table.onnx", calibration=pictures)
    monkeypatch.setattr("model.onnx.int8.pool_in_8_bits", lambda *_: None)
    export_onnx(model, "plain.onnx", calibration=pictures)
    onnx.checker.check_model("table.onnx", full_check=True)
    nodes = onnx.load("table.onnx").graph.node
    assert "MaxRoiPool" not in {node.op_type for node in nodes}
    assert sum(node.output[0].endswith("/planes") for node in nodes) == 1 + flip_test
    images = [skimage.data.coffee(), skimage.data.astronaut()[:, :90]]
    found, expected = (load_onnx(f"{n}.onnx").predict(images, 0.01) for n in ("table", "plain"))
    assert len(found[0].boxes)
    torch.testing.assert_close(found, expected)


def test_a_graph_that_is_wrong_at_other_sizes_is_not_written(tmp_path, monkeypatch):
    model = opinionated("demo")
    forward = model.normalize.forward
    monkeypatch.setattr(
        model.normalize, "forward", lambda x: forward(x) * (1 if x.shape[3] == 128 else -3)
    )
    with pytest.raises(UserError, match="other boxes"):
        export_onnx(model, "a.onnx")
    assert not list(tmp_path.iterdir())


def test_telemetry_is_off_before_the_runtime_is_imported():
    program = """
import os, sys
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(watch)
import model.onnx.export, model.onnx.int8
model.onnx.runtime.quiet_runtime()
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split() == [b"1"]
