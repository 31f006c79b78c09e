"""What every preset and every backbone must be able to do."""

import numpy as np
import pytest
import timm
import torch
from helpers import preset_model, random_batch, random_sample, read_split, shared

from config import PRESETS, Recipe
from data import BboxDataset, Transform
from model import load_model, save_model
from trainer import FasterRCNNTrainer, evaluate
from utils.structures import make_batch

TINY = {"min_size": 64, "max_size": 96, "rois": 8, "test_proposals": 10, "min_proposal_size": 0}
# Narrow heads keep it quick. The C4 model is the same on any ResNet, so it takes a small one.
QUICK = {
    "vgg16": {"head_width": 256},
    "resnet101": {"backbone": "resnet18.tv_in1k", "roi_size": 6},
    "dino": {"anchor_sizes": (24, 32, 48, 64)},
    "resnet50_fpn": {"anchor_sizes": (8, 16, 40, 64, 96), "pyramid_width": 64, "head_width": 256},
}


def assert_round_trips(model):
    image = random_sample().image
    save_model(model, "a.pt")
    (expected,), (found,) = model.predict(image, 0), load_model("a.pt").predict(image, 0)
    assert len(expected.boxes)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_overfits_survives_an_empty_batch_and_round_trips(preset):
    index = read_split(shared("data/voc-sample"), "train")
    large = np.prod(index.boxes[:, 2:] - index.boxes[:, :2], 1) > 50_000
    alone = np.bincount(index.owners)[index.owners] == 1
    index = index.select(np.isin(np.arange(len(index)), index.owners[large & alone])).head(4)
    changes = TINY | {"anchor_sizes": (32, 48, 64)} | QUICK.get(preset, {})
    model = preset_model(preset, index.label_names, pretrained=True, **changes)

    config = model.config
    transform = Transform(config.min_size, config.max_size, config.resize, augment=())
    batch = make_batch([transform(example) for example in BboxDataset(index)])
    trainer = FasterRCNNTrainer(model, Recipe(lr=3e-4, backbone_lr=0.05, use_adam=True), "fp32")

    def after_more_steps():
        for _ in range(10):
            trainer.train_step(batch)
        return evaluate(model, index, precision="fp32").map

    assert len(index) == 4
    assert any(after_more_steps() >= 0.9 for _ in range(20))

    losses = trainer.train_step(random_batch(height=64, width=64, boxes=0)).losses
    assert 0 < losses["total_loss"] < 100
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert_round_trips(model)


@pytest.mark.parametrize("preset", ["vgg16", "resnet50_fpn", "fast", "ssd300"])
@pytest.mark.parametrize(
    "backbone",
    [
        "resnet18",
        "convnext_atto",
        "mobilenetv3_small_050",
        "vit_tiny_patch16_224",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_any_timm_backbone(preset, backbone):
    model = preset_model(preset, backbone=backbone, head_width=32, **TINY)
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    before = [{name: t.clone() for name, t in norm.state_dict().items()} for norm in norms]
    sum(model.train().losses(random_batch(height=50, width=61)).losses.values()).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert not any(p.requires_grad for norm in norms for p in norm.parameters())
    torch.testing.assert_close([norm.state_dict() for norm in norms], before, atol=0, rtol=0)

    own = timm.get_pretrained_cfg(backbone)
    expected = (1 - torch.tensor(own.mean)) / torch.tensor(own.std)
    torch.testing.assert_close(model.normalize(torch.full((3, 1, 1), 255)).flatten(), expected)
    assert_round_trips(model)


def test_resnet101_is_c4():
    with torch.device("meta"):
        model = preset_model("resnet101")
    resnet = model.extractor.network
    assert (len(resnet.layer3), len(model.head.top[0]), "layer4" in resnet) == (23, 3, False)
    trained = {name.split(".")[0] for name, p in resnet.named_parameters() if p.requires_grad}
    assert trained == {"layer2", "layer3"}
    assert (model.rpn.conv1.in_channels, model.head.score.in_features) == (1024, 2048)
