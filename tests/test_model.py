import copy

import numpy as np
import pytest
import torch
import torchvision
from helpers import random_batch, random_boxes, random_sample, small_model
from PIL import Image

from benchmarks.peer import torchvision_vgg16
from config import ModelConfig
from model import FasterRCNNVGG16, ProposalCreator
from model.postprocess import select_detections
from model.rpn import RPNOutput
from utils.labels import VOC_BBOX_LABEL_NAMES
from utils.messages import UserError
from utils.structures import make_batch


@pytest.fixture(scope="module")
def vgg():
    torch.manual_seed(0)
    config = ModelConfig(min_size=192, max_size=256, test_proposals=40, detections=40)
    return FasterRCNNVGG16(VOC_BBOX_LABEL_NAMES, config, pretrained=False)


def test_vgg16_is_the_papers_network(vgg):
    assert sum(p.numel() for p in vgg.parameters()) == 137_078_239
    frozen = {name.rpartition(".")[0] for name, p in vgg.named_parameters() if not p.requires_grad}
    assert frozen == {"extractor.0", "extractor.2", "extractor.5", "extractor.7"}
    assert vgg.extract(random_batch(1, height=100, width=130))[0].shape == (1, 512, 6, 8)


def test_vgg16_detects_what_torchvision_does_with_the_same_weights(vgg):
    model = copy.deepcopy(vgg)
    for layer in model.extractor:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.nn.init.normal_(model.head.cls_loc.weight, std=0.01)

    peer = torchvision_vgg16(20, model.config).eval()
    rpn, heads = peer.rpn.head, peer.roi_heads
    for theirs, ours in [
        (peer.backbone, model.extractor),
        (rpn.conv[0][0], model.rpn.conv1),
        (rpn.bbox_pred, model.rpn.loc),
        (heads.box_head.fc6, model.head.top.fc6),
        (heads.box_head.fc7, model.head.top.fc7),
        (heads.box_predictor.cls_score, model.head.score),
        (heads.box_predictor.bbox_pred, model.head.cls_loc),
    ]:
        theirs.load_state_dict(ours.state_dict())
    fc6 = heads.box_head.fc6.weight.data
    fc6.copy_(fc6.view(-1, 49, 512).mT.flatten(1))  # it reads a RoI channel by channel
    score = model.rpn.score.state_dict()
    rpn.cls_logits.load_state_dict({name: t[1::2] - t[::2] for name, t in score.items()})
    # torchvision rounds its anchors, and centres them on the cells' corners.
    peer.rpn.anchor_generator.cell_anchors = [model.rpn.anchors.base + 8]

    image = random_sample(192, 256).image
    with torch.no_grad():
        (expected,) = peer([image / 255])
    (found,) = model.predict(image, 0.05, "fp32")
    assert len(found.boxes) > 10
    assert torch.equal(found.labels + 1, expected["labels"])
    torch.testing.assert_close(found.boxes, expected["boxes"], atol=0.05, rtol=0)
    torch.testing.assert_close(found.scores, expected["scores"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "picture",
    [
        {"height": 60, "width": 1000},
        {"height": 1, "width": 300},
        {"height": 200, "width": 260, "boxes": 900, "largest": 0.1},
        {"boxes": 0},
    ],
)
def test_awkward_pictures_give_finite_losses_and_gradients(vgg, picture):
    total = sum(vgg.losses(random_batch(1, **picture)).losses.values())
    gradients = torch.autograd.grad(total, [p for p in vgg.parameters() if p.requires_grad])
    assert 0 < total < 100
    assert all(gradient.sum().isfinite() for gradient in gradients)


@pytest.mark.parametrize(("scale", "kept"), [(1, [0]), (0.5, [0, 2])])
def test_proposals_are_clipped_distinct_and_large_enough(scale, kept):
    anchors = torch.tensor([[-9.0, 0, 50, 50], [0, 0, 50, 52], [60, 0, 70, 50], [99, 0, 200, 50]])
    scores = torch.tensor([[[0.0, 4], [0, 3], [0, 2], [0, 1]]])
    rpn = RPNOutput(anchors, torch.zeros(1, 4, 4), scores, [4])
    boxes, valid = ProposalCreator()(rpn, torch.tensor([[80.0, 100]]), torch.tensor([scale]))
    assert torch.equal(boxes[valid], anchors[kept].clamp(min=0))


@pytest.mark.parametrize("limit", [7, 500])
def test_postprocessing_matches_torchvisions_per_class_nms(limit):
    boxes, probs = random_boxes(2, 60, 5), torch.rand(2, 60, 5)
    sizes = torch.tensor([[200.0, 300]] * 2)
    found = select_detections(boxes, probs, sizes, 0.4, ModelConfig(detections=limit))
    for i in range(2):
        rois, labels = (probs[i] > 0.4).nonzero().T
        candidates, scores = boxes[i, rois, labels], probs[i, rois, labels]
        kept = torchvision.ops.batched_nms(candidates, scores, labels, 0.3)[:limit]
        real = found.scores[i].isfinite()
        assert torch.equal(found.boxes[i, real], candidates[kept])
        assert torch.equal(found.labels[i, real], labels[kept])


def test_a_picture_is_detected_alike_alone_and_in_a_batch():
    model = small_model().eval()
    samples = [random_sample(), random_sample(), random_sample(300, 100)]
    together = model.predict([sample.image for sample in samples], 0.05)
    alone = [model.predict(sample.image, 0.05)[0] for sample in samples]
    torch.testing.assert_close(together, alone, atol=0, rtol=0)

    batched = model.detect(make_batch(samples[:2]), 0.05)
    for i in range(2):
        single = model.detect(make_batch([samples[i]]), 0.05)
        torch.testing.assert_close(
            [t[i] for t in batched], [t[0] for t in single], atol=1e-2, rtol=0
        )


def test_every_kind_of_input_gives_the_same_detections(tmp_path):
    model, image = small_model(), random_sample(50, 70).image
    array = image.permute(1, 2, 0).numpy()
    Image.fromarray(array).save(tmp_path / "a.png")
    (expected,) = model.predict(image, 0.05)
    assert len(expected.boxes)
    for picture in [
        tmp_path / "a.png",
        "a.png",
        Image.fromarray(array).convert("RGBA"),
        array,
        array[..., ::-1].copy()[..., ::-1],
        array / 255,
        array.astype(np.uint16) * 257,
        array.transpose(2, 0, 1).astype(np.float32),
        image / 255,
        image[None],
    ]:
        torch.testing.assert_close(model.predict(picture, 0.05), [expected], atol=0, rtol=0)


@pytest.mark.parametrize(
    "picture", [np.zeros((5, 6, 7)), np.zeros((0, 4, 3)), torch.randn(3, 9, 9)]
)
def test_what_is_no_picture_is_refused(picture):
    with pytest.raises(UserError, match=r"channels|normalise"):
        small_model().predict(picture)


def test_boxes_come_back_in_the_original_pixels():
    model = small_model(min_proposal_size=0)
    grey = torch.full((3, 96, 128), 90, dtype=torch.uint8)
    doubled = grey.repeat_interleave(2, 1).repeat_interleave(2, 2)
    small, large = model.predict([grey, doubled], 0.05)
    assert len(small.boxes)
    torch.testing.assert_close(large.boxes, small.boxes * 2)


@pytest.mark.parametrize("size", [(1, 1), (2, 3000), (1500, 2100)])
def test_pictures_of_any_size(size):
    (found,) = small_model().predict(np.full(size, 128, np.uint8), 0)
    assert (found.boxes >= 0).all()
    assert (found.boxes[:, 2:] <= torch.tensor(size[::-1])).all()


def test_predict_leaves_the_model_alone():
    model, image = small_model(use_drop=True).train(), random_sample().image
    model.rpn.eval()
    modes, weights = [m.training for m in model.modules()], copy.deepcopy(model.state_dict())
    rng = torch.get_rng_state()
    first = model.predict(image, 0.05)
    with pytest.raises(UserError):
        model.predict("absent.jpg")
    torch.testing.assert_close(model.predict(image, 0.05), first, atol=0, rtol=0)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert [m.training for m in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), rng)


def test_geometry_stays_fp32_under_bf16():
    (found,) = small_model().predict(random_sample().image, 0.05, "bf16")
    assert found.boxes.dtype == found.scores.dtype == torch.float32
    assert not torch.equal(found.boxes, found.boxes.bfloat16().float())
