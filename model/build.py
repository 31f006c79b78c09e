"""From a configuration to a detector."""

from collections.abc import Sequence
from dataclasses import replace

from config import ModelConfig
from model.backbones import BACKBONES, timm_backbone
from model.detector import Detector
from model.faster_rcnn import FasterRCNN, FasterRCNNVGG16
from model.imagenet import Pretrained
from model.losses import BOX_LOSSES
from model.ssd import FIRST_STRIDES, SSD
from model.ssd_vgg import ssd_vgg16
from utils.messages import UserError
from utils.tiling import check_tile


def build_model(
    label_names: Sequence[str], config: ModelConfig = ModelConfig(), pretrained: Pretrained = True
) -> Detector:
    """The detector that `config` describes, with its backbone pretrained and the rest random."""
    check_config(config)
    make_backbone = BACKBONES.get(config.backbone, timm_backbone)
    if config.detector == "ssd":
        own_maps = config.backbone == "vgg16"
        width = config.pyramid_width or (0 if own_maps else 256)
        config = replace(config, strides=FIRST_STRIDES, pyramid_width=width)
        backbone = (ssd_vgg16 if own_maps else make_backbone)(config, pretrained)
        return SSD(backbone, label_names, config)
    if config.backbone == "vgg16" and not config.pyramid_width:
        return FasterRCNNVGG16(label_names, config, pretrained)
    return FasterRCNN(make_backbone(config, pretrained), label_names, config)


def check_config(config: ModelConfig) -> None:
    strides = list(config.strides)
    if config.box_loss not in BOX_LOSSES:
        raise UserError(f"--box-loss takes one of {', '.join(BOX_LOSSES)}, not {config.box_loss!r}")
    check_tile(config.tile)
    if strides != [2 ** (strides[0].bit_length() - 1 + i) for i in range(len(strides))]:
        raise UserError("--strides takes powers of two in a row, such as 8,16,32")
    if config.detector == "ssd":
        if config.resize == "keep":
            raise UserError("SSD looks at squares: its --resize is warp, pad or crop")
        if len(config.box_scales) < 4:
            raise UserError("--box-scales needs at least four numbers, for three maps")
    elif not config.pyramid_width and strides != [config.deepest_stride]:
        raise UserError("--strides other than the --deepest-stride need a --pyramid-width")
    elif len(config.anchor_sizes) % len(strides):
        raise UserError(f"--anchor-sizes must share out evenly among {len(strides)} maps")
    elif config.roi_pooling == "max" and len(strides) > 1:
        raise UserError("several --strides need --roi-pooling=align")
