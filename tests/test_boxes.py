import torch
import torchvision
from helpers import random_boxes
from torchvision.models.detection._utils import BoxCoder

from config import ModelConfig
from model.anchors import pyramid_anchors
from model.detector import LOC_STD
from utils.boxes import bbox2loc, bbox_iou, clip_bbox, flip_bbox, loc2bbox, resize_bbox


def test_iou_matches_torchvision():
    a, b = random_boxes(2, 40), random_boxes(2, 7)
    expected = torch.stack([torchvision.ops.box_iou(a[i], b[i]) for i in range(2)])
    torch.testing.assert_close(bbox_iou(a, b), expected)


def test_box_coding_matches_torchvision():
    source, target = random_boxes(200), random_boxes(200)
    coder, std = BoxCoder((10, 10, 5, 5)), torch.tensor(LOC_STD)
    torch.testing.assert_close(bbox2loc(source, target) / std, coder.encode_single(target, source))

    locs = torch.randn(200, 4) * 15  # some pass the limit on growth
    expected = coder.decode_single(locs, source)
    torch.testing.assert_close(loc2bbox(source, locs * std), expected, atol=1e-2, rtol=1e-5)
    torch.testing.assert_close(
        loc2bbox(source, bbox2loc(source, target)), target, atol=1e-3, rtol=0
    )


def test_padding_gives_finite_numbers():
    padding = torch.zeros(1, 4)
    assert bbox_iou(padding, padding).item() == 0
    assert bbox2loc(padding, padding).isfinite().all()


def test_worked_examples():
    box = torch.tensor([[10.0, 20, 30, 50]])
    assert resize_bbox(box, (100, 200), (50, 400)).tolist() == [[20, 10, 60, 25]]
    assert flip_bbox(box, (100, 200), x_flip=True).tolist() == [[170, 20, 190, 50]]
    assert flip_bbox(box, (100, 200), y_flip=True).tolist() == [[10, 50, 30, 80]]
    assert clip_bbox(box[None] - 15, torch.tensor([[30.0, 12]])).tolist() == [[[0, 5, 12, 30]]]


def test_the_papers_anchors():
    anchors = pyramid_anchors(ModelConfig(), [16])([(2, 3)])[0].view(2, 3, 3, 3, 4)
    assert anchors[0, 0, 1, 0].tolist() == [-56, -56, 72, 72]
    assert anchors[1, 2, 1, 2].tolist() == [40 - 256, 24 - 256, 40 + 256, 24 + 256]
    width, height = (anchors[0, 0, :, :, 2:] - anchors[0, 0, :, :, :2]).unbind(-1)
    torch.testing.assert_close(height / width, torch.tensor([[0.5], [1], [2]]).expand(3, 3))
    torch.testing.assert_close((height * width).sqrt(), torch.tensor([[128.0, 256, 512]] * 3))
