"""Feature extractors: classification networks, cut off before their classifiers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from timm.models import ResNet
from torch import Tensor, nn

from config import ModelConfig
from model.imagenet import Pretrained, feature_network, imagenet_network, map_info
from model.roi_head import Top, TwoLayers
from utils.messages import UserError
from utils.preprocess import IMAGENET_MEAN, IMAGENET_STD

VGG_LAYERS_TO_STRIDE = {0: 0, 1: 4, 2: 9, 4: 16, 8: 23, 16: 30}
TRANSFORMER_TAPS = (0.5, 0.75, 1.0)  # which blocks give maps, as shares of the depth


class Backbone(NamedTuple):
    extractor: nn.Module  # [B, 3, H, W] to a list of [B, channels, H / stride, W / stride]
    channels: Sequence[int]
    strides: Sequence[float]
    multiple: int = 1  # pictures are padded to a multiple of this
    statistics: tuple[Any, ...] = (IMAGENET_MEAN, IMAGENET_STD)
    top: Top | None = None  # its own later layers, where the head is to run them on each RoI


class Tapped(nn.Sequential):
    """Layers in a row. Gives the outputs of those whose places are in `taps`."""

    taps: Sequence[int] = ()

    def forward(self, x: Tensor) -> list[Tensor]:  # type: ignore[override]
        maps = []
        for place, layer in enumerate(self):
            x = layer(x)
            if place in self.taps:
                maps.append(x)
        return maps


def vgg16_layers(config: ModelConfig, pretrained: Pretrained) -> tuple[Tapped, Any]:
    """conv1_1 to conv5_3, and the module that holds fc6 and fc7 as convolutions."""
    if config.caffe_pretrain and pretrained is True:
        raise UserError("Caffe's weights cannot be downloaded: pass their file as `pretrained`")
    vgg = imagenet_network("vgg16.tv_in1k", pretrained)
    frozen = max(n for stride, n in VGG_LAYERS_TO_STRIDE.items() if stride <= config.frozen_stride)
    vgg.features[:frozen].requires_grad_(False)
    return Tapped(*vgg.features[:-1]), vgg.pre_logits


def vgg16(config: ModelConfig, pretrained: Pretrained) -> Backbone:
    """The paper's: conv5_3 at stride 16, and ImageNet's own fc6 and fc7 for the head."""
    extractor, fully_connected = vgg16_layers(config, pretrained)
    extractor.taps = (len(extractor) - 1,)
    if config.head_width or config.roi_size != 7:
        return Backbone(extractor, (512,), (16,))
    fc6, fc7 = _as_linear(fully_connected.fc1), _as_linear(fully_connected.fc2)
    return Backbone(extractor, (512,), (16,), top=Top(TwoLayers(fc6, fc7, config.use_drop), 4096))


def _as_linear(conv: nn.Conv2d) -> nn.Linear:
    weight = conv.weight.detach().permute(0, 2, 3, 1).flatten(1)
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), conv.get_parameter("bias")
    return linear


def nominal_stride(stride: float) -> int:
    """The nearest power of two: patches of 14 pixels stand for a stride of 16."""
    return 2 ** round(math.log2(stride))


def timm_backbone(config: ModelConfig, pretrained: Pretrained) -> Backbone:
    """Any timm model that gives feature maps, with its batch norm frozen."""
    kind, maps = map_info(config.backbone)
    strides = [nominal_stride(info["reduction"]) for info in maps]
    if len(set(strides)) == 1:  # a plain transformer
        taps = sorted({math.ceil(share * len(maps)) - 1 for share in TRANSFORMER_TAPS})
    else:
        last_of_stride = {stride: place for place, stride in enumerate(strides)}
        wanted = range(min(*config.strides, config.deepest_stride), config.deepest_stride + 1)
        taps = [place for stride, place in last_of_stride.items() if stride in wanted]
    if not taps:
        raise UserError(f"{config.backbone} has no map of stride {config.deepest_stride}")
    taps = taps if config.pyramid_width else taps[-1:]

    # As in He et al. 2016, a ResNet's last stage is the head.
    own_top = kind is ResNet and strides[taps[-1]] == 16
    own_top &= not (config.head_width or config.pyramid_width)
    network = feature_network(config.backbone, pretrained, taps + [len(maps) - 1] * own_top)
    frozen = [info for info, s in zip(maps, strides, strict=True) if s <= config.frozen_stride]
    if len(frozen) > taps[-1] and not own_top:
        network.requires_grad_(False)
    elif frozen:
        _freeze_through(network, frozen[-1]["module"])
    _freeze_batch_norm(network, random=pretrained is False)

    top = None
    if own_top:
        pooled = nn.Sequential(network.pop("layer4"), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        top = Top(pooled, maps[-1]["num_chs"])
    real_strides = [maps[tap]["reduction"] for tap in taps]
    multiple = real_strides[-1]  # so that maps halve exactly, and patches are whole
    _try_another_size(network, multiple, config.backbone)
    statistics = (network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    channels = [maps[tap]["num_chs"] for tap in taps]
    return Backbone(ChannelsFirst(network), channels, real_strides, multiple, statistics, top)


class ChannelsFirst(nn.Module):
    """A timm network whose maps are `[B, C, H, W]`, whichever way it gives them."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> list[Tensor]:
        channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return [x.permute(0, 3, 1, 2) if channels_last else x for x in self.network(images)]


def _try_another_size(network: nn.Module, multiple: int, name: str) -> None:
    picture = torch.zeros(1, 3, 3 * multiple, 5 * multiple)
    try:
        if not picture.is_meta:  # else a checkpoint is being opened, and it has run before
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                network(picture)
    except (AssertionError, RuntimeError, ValueError):
        raise UserError(f"--backbone={name} takes pictures of only some sizes") from None


def _freeze_through(network: nn.Module, last: str) -> None:
    """timm lists layers in the order in which they run, with some dots made underscores."""
    for name, layer in network.named_modules():
        if name.removeprefix("model.").replace(".", "_") == last.replace(".", "_"):
            layer.requires_grad_(False)
            return
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)
    raise UserError(f"cannot tell which layers come before {last}; pass --frozen-stride=0")


def _freeze_batch_norm(network: nn.Module, random: bool) -> None:
    """A batch of one or two pictures gives poor statistics, so ImageNet's stay."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False).eval()
            if random and layer.affine:  # a scale that starts at zero would now stay there
                with torch.no_grad():
                    layer.weight.masked_fill_(layer.weight == 0, 0.2)


# Backbones that are not timm's, by the name that --backbone gives.
BACKBONES: dict[str, Callable[[ModelConfig, Pretrained], Backbone]] = {}
