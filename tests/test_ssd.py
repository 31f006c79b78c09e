import pytest
import torch
from helpers import preset_model, random_sample
from torchvision.models.detection import ssd300_vgg16

from config import PRESETS, ModelConfig
from model import load_model
from model.detector import Candidates
from model.matching import match
from model.ssd import default_boxes, extra_maps, hard_negatives
from utils.boxes import centre_and_extent
from utils.flags import fill
from utils.structures import IGNORE, make_batch


@pytest.mark.parametrize(
    ("preset", "count", "steps"),
    [
        ("ssd300", 8732, (8, 16, 32, 64, 100, 300)),
        ("ssd512", 24564, (8, 16, 32, 64, 128, 256, 512)),
    ],
)
def test_the_papers_default_boxes(preset, count, steps):
    with torch.device("meta"):
        model = preset_model(preset).to("meta")
    anchors, locs, scores = model.multibox(make_batch([random_sample()]).to("meta"))
    assert (anchors.shape, locs.shape, scores.shape) == ((count, 4), (1, count, 4), (1, count, 4))
    assert model.anchors.strides == steps


def test_the_first_default_boxes_by_hand():
    config = fill(ModelConfig, PRESETS["ssd300"])
    anchors = default_boxes(config, [8, 16, *(step for step, _ in extra_maps(config, 16))])
    centres, extents = centre_and_extent(anchors([(1, 1)] * 6)[0])
    torch.testing.assert_close(centres, torch.full((4, 2), 4.0))
    expected = [[30, 30], [42.426, 42.426], [42.426, 21.213], [21.213, 42.426]]
    torch.testing.assert_close(extents, torch.tensor(expected), atol=1e-3, rtol=0)


def test_the_loss_agrees_with_torchvisions():
    peer = ssd300_vgg16(weights=None, weights_backbone=None, num_classes=4).train()
    peer.backbone.features[0].weight.data /= 20
    torch.save(peer.state_dict(), "ssd.pth")
    samples = [random_sample(300, 300, boxes=count) for count in (3, 1)]
    # Each of these has one best default box, so that ties do not matter.
    samples[0].boxes[:] = torch.tensor([[9, 21, 151, 133], [101, 93, 287, 281], [203, 7, 270, 99]])
    samples[1].boxes[:] = torch.tensor([31, 45, 222, 260])
    truth = [{"boxes": sample.boxes, "labels": sample.labels + 1} for sample in samples]
    with torch.no_grad():
        expected = peer([sample.image / 255 for sample in samples], truth)
        losses = load_model("ssd.pth", alpha=2).losses(make_batch(samples)).losses
    classification = losses["pos_cls_loss"] + losses["neg_cls_loss"]
    assert classification == pytest.approx(expected["classification"].item(), rel=1e-4)
    assert losses["loc_loss"] == pytest.approx(2 * expected["bbox_regression"].item(), rel=1e-4)


def test_a_small_object_claims_a_box_that_overlaps_a_larger_one_more():
    anchors = torch.tensor([[[0.0, 0, 30, 30], [8, 0, 38, 30], [90, 90, 99, 99]]])
    truth = torch.tensor([[[6.0, 0, 34, 28], [1, 5, 13, 17], [0, 0, 0, 0]]])
    thresholds = {"pos_iou": 0.5, "neg_iou": 0.5, "claim_best": True}
    labels, _ = match(
        anchors, torch.ones(1, 3).bool(), truth, torch.tensor([[1, 2, 0]]), **thresholds
    )
    assert labels.tolist() == [[2, 1, 0]]


@pytest.mark.parametrize("preset", ["ssd300", "ssd512"])
def test_any_size_of_square(preset):
    with torch.device("meta"):
        models = [preset_model(preset, min_size=side).to("meta") for side in (17, 130, 260, 515)]
    for model in models:
        anchors, locs, _ = model.multibox(make_batch([random_sample()]).to("meta"))
        assert len(anchors) == locs.shape[1]


def test_hard_negatives_by_hand():
    errors = torch.tensor([[9.0, 8, 1, 5, 4, 3, 2]] * 3)
    labels = torch.tensor([[1, IGNORE, 0, 0, 0, 0, 0], [0] * 7, [1, 2, 3, 0, 0, IGNORE, IGNORE]])
    chosen = [row.nonzero()[:, 0].tolist() for row in hard_negatives(errors, labels)]
    assert chosen == [[3, 4, 5], [0, 1, 3], [3, 4]]


@pytest.mark.parametrize("mode", ["warp", "pad", "crop"])
@pytest.mark.parametrize("size", [(200, 320), (330, 190)])
def test_boxes_map_back_from_each_kind_of_square(mode, size):
    model, seen = preset_model("ssd300", backbone="resnet18", min_size=96, resize=mode), []

    def where_it_is_white(batch):
        seen.append(model.extract(batch)[0].shape[2:])
        ys, xs = (batch.images[0, 0] > 127).nonzero().T
        box = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float()
        return Candidates(box.view(1, 1, 1, 4), torch.tensor([[[0.9, 0, 0]]]), torch.zeros(1, 0, 4))

    model.candidates = where_it_is_white
    image = torch.zeros(3, *size, dtype=torch.uint8)
    image[:, 90:150, 100:170] = 255
    (found,) = model.predict(image)
    torch.testing.assert_close(found.boxes, torch.tensor([[100.0, 90, 170, 150]]), atol=2, rtol=0)
    assert seen == [(12, 12)]


def test_blank_padding_gives_no_huge_gradient():
    """Untrained layers have no bias, so all that they make of the padding is rounding error."""
    model = preset_model("ssd300", min_size=192).train()
    batch = make_batch([random_sample(height=192, width=24) for _ in range(2)])
    sum(model.losses(batch).losses.values()).backward()
    assert max(p.grad.norm() for p in model.parameters() if p.grad is not None) < 1e3
