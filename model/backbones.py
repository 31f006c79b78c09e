"""Feature extractors, each with the two fully connected layers that the head puts after it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from model.imagenet import Pretrained, imagenet_network
from model.roi_head import ROI_SIZE

STRIDE = 16


class Backbone(NamedTuple):
    extractor: nn.Module  # [B, 3, H, W] to [B, channels, H / stride, W / stride]
    channels: int
    stride: int
    fc6: nn.Linear
    fc7: nn.Linear


def vgg16(pretrained: Pretrained) -> Backbone:
    """The paper's: conv1_1 to conv5_3, and ImageNet's own fc6 and fc7."""
    vgg = imagenet_network("vgg16.tv_in1k", pretrained)
    extractor = vgg.features[:-1]  # without the last pooling
    extractor[:10].requires_grad_(False)  # conv1_1 to conv2_2
    fc6, fc7 = _as_linear(vgg.pre_logits.fc1), _as_linear(vgg.pre_logits.fc2)
    return Backbone(extractor, 512, STRIDE, fc6, fc7)


def resnet18(pretrained: Pretrained) -> Backbone:
    """A small one: ResNet-18 to stride 16, and two narrow new layers."""
    resnet = imagenet_network("resnet18.tv_in1k", pretrained, norm_layer=FixedBatchNorm2d)
    stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1)
    extractor = nn.Sequential(stem.requires_grad_(False), resnet.layer2, resnet.layer3)
    return Backbone(extractor, 256, STRIDE, nn.Linear(256 * ROI_SIZE**2, 256), nn.Linear(256, 256))


BACKBONES: dict[str, Callable[[Pretrained], Backbone]] = {"vgg16": vgg16, "resnet18": resnet18}


class FixedBatchNorm2d(nn.BatchNorm2d):
    """Always uses ImageNet's statistics: a batch of one or two pictures gives poor ones."""

    def forward(self, x: Tensor) -> Tensor:
        statistics = (self.running_mean, self.running_var)
        return F.batch_norm(x, *statistics, self.weight, self.bias, training=False, eps=self.eps)


def _as_linear(conv: nn.Conv2d) -> nn.Linear:
    """timm keeps VGG's fully connected layers as convolutions."""
    weight = conv.weight.detach().flatten(1)
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), conv.get_parameter("bias")
    return linear
