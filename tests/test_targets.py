"""Matching, sampling and the four losses, against torchvision where it defines them alike."""

import pytest
import torch
import torchvision
from helpers import random_batch, random_boxes, random_sample, small_model
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.rpn import RegionProposalNetwork

from config import ModelConfig
from model import AnchorTargetCreator, ProposalTargetCreator, matching
from model.anchors import pyramid_anchors
from model.losses import confusion_matrix, loc_loss
from model.rpn import Proposals
from utils.boxes import bbox_iou, take
from utils.structures import IGNORE, Sample, make_batch

PAPER_ANCHORS = pyramid_anchors(ModelConfig(), [16])


def paper_anchors(height, width):
    return PAPER_ANCHORS([(height, width)])[0]


def blank_batch(height, width, boxes, labels):
    image = torch.zeros(3, height, width, dtype=torch.uint8)
    return make_batch([Sample(image, torch.tensor(boxes).view(-1, 4), torch.tensor(labels), 1)])


@pytest.mark.parametrize("pairs", [2**22, 3000])
@pytest.mark.parametrize(("high", "low", "best"), [(0.7, 0.3, True), (0.5, 0.5, False)])
def test_matching_agrees_with_torchvision(monkeypatch, pairs, high, low, best):
    monkeypatch.setattr(matching, "MAX_PAIRS", (pairs, pairs))
    batch = make_batch([random_sample(200, 300, boxes=count) for count in (11, 4)])
    candidates, usable = random_boxes(2, 500), torch.ones(2, 500, dtype=torch.bool)
    thresholds = {"pos_iou": high, "neg_iou": low, "best_for_each_box": best}
    labels, boxes = matching.match(candidates, usable, batch.boxes, batch.labels, **thresholds)

    for i, count in enumerate((11, 4)):
        iou = torchvision.ops.box_iou(batch.boxes[i, :count], candidates[i])
        expected = Matcher(high, low, best)(iou)
        positive = expected >= 0
        assert positive.any()
        assert torch.equal(boxes[i, positive], expected[positive])
        assert torch.equal(labels[i, positive], batch.labels[i, expected[positive]])
        assert torch.equal(labels[i] == 0, expected == Matcher.BELOW_LOW_THRESHOLD)
        assert torch.equal(labels[i] == IGNORE, expected == Matcher.BETWEEN_THRESHOLDS)


@pytest.mark.parametrize(
    ("positives", "negatives", "drawn"),
    [(100, 300, (8, 24)), (3, 300, (3, 29)), (0, 300, (0, 32)), (20, 5, (8, 5)), (0, 0, (0, 0))],
)
def test_sample_counts(positives, negatives, drawn):
    labels = torch.tensor([[2] * positives + [0] * negatives + [IGNORE] * 40])
    indices, sampled = matching.sample(labels, 32, 0.25)
    assert ((sampled > 0).sum(), (sampled == 0).sum()) == drawn
    assert len(indices.unique()) == 32
    assert torch.equal(take(labels, indices)[sampled != IGNORE], sampled[sampled != IGNORE])


def test_sampling_is_uniform():
    indices, _ = matching.sample(torch.tensor([1] * 10 + [0] * 30).expand(4000, -1), 8, 0.5)
    expected = torch.tensor([4 / 10] * 10 + [4 / 30] * 30)
    torch.testing.assert_close(indices.flatten().bincount() / 4000, expected, atol=0.03, rtol=0)


def test_anchor_targets_use_only_anchors_inside_each_picture():
    batch = make_batch([random_sample(600, 800, 60), random_sample(400, 500, 2)])
    targets = AnchorTargetCreator()(paper_anchors(37, 50), batch)
    assert (targets.labels != IGNORE).sum(1).tolist() == [256, 256]
    assert (targets.labels[0] == 1).sum() == 128
    assert targets.boxes.min() >= 0
    assert (targets.boxes[1, :, 2:] <= torch.tensor([500, 400])).all()


def test_a_box_that_no_anchor_touches_makes_none_positive():
    batch = blank_batch(600, 800, [0.0, 0, 0.5, 0.5], [0])
    assert (AnchorTargetCreator()(paper_anchors(37, 50), batch).labels == 0).all()


def test_a_picture_that_no_anchor_fits_still_trains_the_rpn():
    batch = blank_batch(60, 1000, [400.0, 5, 520, 55], [0])
    labels = AnchorTargetCreator()(paper_anchors(3, 62), batch).labels
    assert 0 < (labels == 1).sum() < (labels == 0).sum()


def test_an_ignored_box_is_neither_object_nor_background():
    region = [100.0, 100, 360, 360]
    batch = blank_batch(600, 800, region, [IGNORE])
    anchors = AnchorTargetCreator(n_sample=20000)(paper_anchors(37, 50), batch)
    near = torch.tensor([[region, [110, 110, 350, 350], [500, 0, 700, 90]]])
    rois = ProposalTargetCreator()(Proposals(near, torch.ones(1, 3, dtype=torch.bool)), batch)
    for targets in (anchors, rois):
        on_it = bbox_iou(targets.boxes, batch.boxes)[..., 0] >= 0.5
        assert set(targets.labels[on_it].tolist()) == {IGNORE}
        assert targets.labels.max() == 0


def test_an_object_in_a_crowd_is_learnt_and_the_rest_of_the_crowd_is_not():
    batch = blank_batch(600, 800, [0.0, 0, 500, 500, 10, 10, 60, 60], [IGNORE, 1])
    rois = torch.tensor([[[11.0, 11, 60, 60], [200, 200, 230, 230], [490, 0, 600, 90]]])
    usable = torch.ones(1, 3, dtype=torch.bool)
    labels, _ = matching.match(rois, usable, batch.boxes, batch.labels, pos_iou=0.5, neg_iou=0.5)
    assert labels.tolist() == [[2, IGNORE, 0]]


def test_an_anchors_best_overlap_is_the_best_of_the_whole_grid():
    boxes = random_boxes(200, height=592, width=800)
    expected = torchvision.ops.box_iou(boxes, paper_anchors(37, 50)).amax(1)
    torch.testing.assert_close(PAPER_ANCHORS.best_iou(boxes), expected)


def test_proposal_targets_have_the_true_boxes_and_no_padding():
    batch = random_batch(1)
    nothing = Proposals(random_boxes(1, 200), torch.zeros(1, 200, dtype=torch.bool))
    targets = ProposalTargetCreator()(nothing, batch)
    real = targets.labels != IGNORE
    assert sorted(targets.boxes[real].tolist()) == sorted(batch.boxes[0].tolist())
    assert not targets.locs.any()


def test_all_four_losses_agree_with_torchvision():
    model, batch, seen = small_model(roi_sigma=3), random_batch(), {}  # torchvision's is 3 twice
    for name in ("rpn", "head"):
        getattr(model, name).register_forward_hook(lambda _, x, y, n=name: seen.update({n: y}))
    for name in ("anchor_target_creator", "proposal_target_creator"):
        create = getattr(model, name)
        setattr(model, name, lambda *a, n=name, create=create: seen.setdefault(n, create(*a)))
    for layer in (model.rpn.loc, model.rpn.score, model.head.cls_loc, model.head.score):
        torch.nn.init.normal_(layer.weight, std=0.1)
    losses = model.losses(batch).losses

    def regression_targets(targets, weights):
        best = bbox_iou(targets.boxes, batch.boxes).argmax(2)
        truth = take(batch.boxes, best).flatten(0, 1)
        return BoxCoder(weights).encode_single(truth, targets.boxes.flatten(0, 1))

    rpn, anchors = seen["rpn"], seen["anchor_target_creator"]
    reference = RegionProposalNetwork(None, None, 0.7, 0.3, 10**6, 0.5, {}, {}, 0.7)
    rpn_cls, rpn_loc = reference.compute_loss(
        take(rpn.scores, anchors.indices).diff().flatten(),  # two-way softmax is a sigmoid of this
        take(rpn.locs, anchors.indices).flatten(0, 1),
        list(anchors.labels.float()),
        [regression_targets(anchors, (1, 1, 1, 1))],
    )
    (locs, scores), rois = seen["head"], seen["proposal_target_creator"]
    real = (rois.labels != IGNORE).flatten()
    roi_cls, roi_loc = fastrcnn_loss(
        scores.flatten(0, 1)[real],
        locs.flatten(0, 1).flatten(1)[real],
        [rois.labels.flatten()[real]],
        [regression_targets(rois, (10, 10, 5, 5))[real]],
    )
    expected = {"rpn_loc": rpn_loc, "rpn_cls": rpn_cls, "roi_loc": roi_loc, "roi_cls": roi_cls}
    assert min(expected.values()) > 0
    torch.testing.assert_close(losses, {f"{name}_loss": loss for name, loss in expected.items()})


def test_smooth_l1_by_hand():
    locs = torch.tensor([[[0.5, 2, 0, 0], [9, 9, 9, 9], [9, 9, 9, 9]]])
    labels, zeros = torch.tensor([[1, 0, IGNORE]]), torch.zeros(1, 3, 4)
    assert loc_loss(locs, zeros, labels, sigma=1) == pytest.approx((0.125 + 1.5) / 2)
    assert loc_loss(locs, zeros, labels, sigma=3) == pytest.approx((2.5 - 2 / 18) / 2)


def test_confusion_by_hand():
    scores, labels = torch.eye(3)[[0, 2, 2, 1]][None], torch.tensor([[0, 1, 2, IGNORE]])
    assert confusion_matrix(scores, labels).tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 1]]
