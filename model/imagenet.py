"""Classification networks and their ImageNet weights, through timm."""

import difflib
import inspect
import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import EfficientNetFeatures, MobileNetV3Features
from timm.models._features import FeatureGetterNet

from utils.messages import UserError, first_line

# True downloads the weights, False leaves them random, and a path reads them from that file.
Pretrained = bool | str | os.PathLike[str]

# What transformers need to be told before they accept pictures of another size than ImageNet's.
ANY_SIZE = {"dynamic_img_size": True, "strict_img_size": False, "always_partition": True}

# It warns of the classifier's weights, which a feature extractor has no use for.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


def imagenet_network(name: str, pretrained: Pretrained, **options: Any) -> Any:
    if pretrained is False:
        return timm.create_model(name, **options)

    if pretrained is True:
        try:
            return timm.create_model(name, pretrained=True, **options)
        except Exception as error:  # the hub's client has no common base for its errors
            raise UserError(
                f"cannot fetch the ImageNet weights timm/{name} from huggingface.co "
                f"({first_line(error)[:120]}). Connect and try again, set HF_ENDPOINT to a mirror, "
                "pass a copy as --pretrained-path=FILE, or do without: --pretrained=False"
            ) from None

    if not Path(pretrained).is_file():
        raise UserError(f"{pretrained}: no such file of ImageNet weights")
    try:
        source = {"file": os.fspath(pretrained)}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **options)
    except Exception:  # unpickling arbitrary bytes can raise anything
        raise UserError(
            f"{pretrained}: not the ImageNet weights of {name.partition('.')[0]}, "
            "as a state dict in torchvision's or timm's naming"
        ) from None


@cache
def map_info(name: str) -> tuple[type, list[dict[str, Any]]]:
    """A timm model's class, and each of its feature maps' `module`, `reduction` and `num_chs`."""
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=1)
        hint = f"did you mean {close[0]}?" if close else "timm.list_models() has their names"
        raise UserError(f"--backbone={name} is no timm model; {hint}")
    try:
        with torch.device("meta"):
            kind = type(timm.create_model(name))
            network: Any = timm.create_model(name, features_only=True)
        return kind, network.feature_info.info
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--backbone={name} gives no feature maps: {first_line(error)}") from None


def feature_network(name: str, pretrained: Pretrained, taps: Sequence[int]) -> Any:
    """The model as far as the last of `taps`, which gives those maps for pictures of any size."""
    kind, maps = map_info(name)
    accepted = inspect.signature(kind).parameters
    options = {option: value for option, value in ANY_SIZE.items() if option in accepted}
    if len({info["reduction"] for info in maps}) > 1:
        network = imagenet_network(
            name, pretrained, features_only=True, out_indices=taps, **options
        )
        if isinstance(network, EfficientNetFeatures | MobileNetV3Features):  # these are not cut
            network.blocks = network.blocks[: int(maps[taps[-1]]["module"].split(".")[1]) + 1]
        return network
    # A plain transformer's blocks give unnormalised sums, so they pass through its last norm.
    whole = imagenet_network(name, pretrained, **options)
    network = FeatureGetterNet(whole, tuple(taps), norm=True)
    network.pretrained_cfg = whole.pretrained_cfg
    return network
